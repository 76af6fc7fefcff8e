//! `$(NAME)` references in values, commands and paths.

/// Linux starts no program with more arguments and environment than this.
const LIMIT: usize = 6 << 20;

/// How many more bytes a series of expansions may produce. Values that each repeat the one before grow without bound.
#[derive(Debug)]
pub struct Budget(usize);

impl Default for Budget {
    fn default() -> Self {
        Self(LIMIT)
    }
}

impl Budget {
    pub(crate) fn spend(&mut self, bytes: usize) -> Result<(), TooLong> {
        self.0 = self.0.checked_sub(bytes).ok_or(TooLong)?;
        Ok(())
    }
}

/// The [`Budget`] ran out.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the command and environment exceed {} MiB once $(NAME) references are expanded", LIMIT >> 20)]
pub struct TooLong;

/// Replaces each `$(NAME)` that `lookup` knows, and `$$` with `$`, in one pass (`expansion.Expand`).
pub fn expand<'a>(
    text: &str,
    lookup: &mut dyn FnMut(&str) -> Option<&'a [u8]>,
    budget: &mut Budget,
) -> Result<Vec<u8>, TooLong> {
    let mut expanded = Vec::new();
    let mut push = |bytes: &[u8]| budget.spend(bytes.len()).map(|()| expanded.extend_from_slice(bytes));
    // Knowing where references can no longer close keeps a run of `$(` linear.
    let unclosed_tail = text.rfind(')').map_or(text.len(), |last| text.len() - last - 1);
    let mut rest = text;
    while let Some(start) = rest.find('$') {
        let (plain, operator) = rest.split_at(start);
        push(plain.as_bytes())?;
        let reference = operator.strip_prefix("$(").filter(|inner| inner.len() > unclosed_tail);
        rest = if let Some((name, after)) = reference.and_then(|inner| inner.split_once(')')) {
            match lookup(name) {
                Some(value) => push(value)?,
                None => push(&operator.as_bytes()[..operator.len() - after.len()])?,
            }
            after
        } else {
            push(b"$")?;
            operator.strip_prefix("$$").unwrap_or(&operator[1..])
        };
    }
    push(rest.as_bytes())?;
    Ok(expanded)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn expanded(text: &str) -> String {
        let variables = [("A", "a"), ("REF", "$(A)"), ("EMPTY", "")];
        let mut lookup = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.as_bytes());
        String::from_utf8(expand(text, &mut lookup, &mut Budget::default()).unwrap()).unwrap()
    }

    #[test]
    fn follows_the_kubelet() {
        for (text, expected) in [
            ("$(A)-$(A)é", "a-aé"),
            ("$(REF)", "$(A)"),
            ("x$(EMPTY)y", "xy"),
            ("$(UNKNOWN)$()", "$(UNKNOWN)$()"),
            ("$$(A)", "$(A)"),
            ("$$$(A)", "$a"),
            ("$$$$$", "$$$"),
            ("$A ${A} $é", "$A ${A} $é"),
            ("$(A", "$(A"),
            ("$(A) $(A $$", "a $(A $"),
            ("$(X$(A))", "$(X$(A))"),
            ("$(X$$)", "$(X$$)"),
        ] {
            assert_eq!(expanded(text), expected, "{text}");
        }
    }

    #[test]
    fn a_long_run_of_open_references_stays_as_written() {
        let text = "$(".repeat(200_000);
        assert_eq!(expanded(&text), text);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn doubling_each_dollar_escapes_any_text(text in "[$()Aé ]{0,20}") {
            prop_assert_eq!(expanded(&text.replace('$', "$$")), text);
        }
    }
}
