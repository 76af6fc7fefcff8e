//! Choosing objects by their labels and by their names.

use std::{collections::BTreeMap, str::FromStr};

use ferrolet_formats::names;
use serde::Deserialize;

/// A label selector of the terms `KEY=VALUE`, `KEY!=VALUE`, `KEY` and `!KEY`. An empty one selects everything.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(try_from = "String")]
pub struct Selector(Vec<Term>);

#[derive(Debug, Clone)]
struct Term {
    key: String,
    /// None for any.
    value: Option<String>,
    negated: bool,
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let term = |term: &str| {
            let (key, value, negated) = match (term.split_once("!="), term.split_once('=')) {
                (Some((key, value)), _) => (key, Some(value), true),
                (None, Some((key, value))) => (key, Some(value.strip_prefix('=').unwrap_or(value)), false),
                (None, None) => (term.strip_prefix('!').unwrap_or(term), None, term.starts_with('!')),
            };
            let (key, value) = (key.trim(), value.map(str::trim));
            names::qualified_name(key)
                .and_then(|()| value.map_or(Ok(()), names::label_value))
                .map_err(|error| format!("expected KEY=VALUE, KEY!=VALUE, KEY or !KEY: {error}"))?;
            Ok(Term { key: key.to_owned(), value: value.map(str::to_owned), negated })
        };
        text.split(',').map(str::trim).filter(|it| !it.is_empty()).map(term).collect::<Result<_, _>>().map(Self)
    }
}

impl TryFrom<String> for Selector {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl Selector {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn selects(&self, labels: Option<&BTreeMap<String, String>>) -> bool {
        self.0.iter().all(|Term { key, value, negated }| {
            let own = labels.and_then(|labels| labels.get(key));
            own.is_some_and(|own| value.as_ref().is_none_or(|value| value == own)) != *negated
        })
    }
}

/// A name in which `*` stands for any text. The default is `*`.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(transparent)]
pub(crate) struct Pattern(Option<String>);

impl Pattern {
    pub fn matches(&self, name: &str) -> bool {
        let Some(pattern) = &self.0 else { return true };
        let mut parts = pattern.split('*');
        let Some(rest) = parts.next().and_then(|first| name.strip_prefix(first)) else { return false };
        let Some(last) = parts.next_back() else { return rest.is_empty() };
        parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)).is_some_and(|rest| rest.ends_with(last))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors() {
        let labels = [("a".to_owned(), "1".to_owned()), ("x.io/b".to_owned(), String::new())].into();
        let selected = ["", "a", "a=1", "a == 1", "a!=2", "c!=1", "!c", "a=1, x.io/b="].map(|text| (text, true));
        for (text, expected) in
            selected.into_iter().chain(["c", "!a", "a=2", "a!=1", "a=1,c"].map(|text| (text, false)))
        {
            assert_eq!(text.parse::<Selector>().unwrap().selects(Some(&labels)), expected, "{text}");
        }
        for text in ["a in (1,2)", "=1", "a=b c", "!"] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }

    #[test]
    fn patterns() {
        for (pattern, expected) in [
            ("web-1", true),
            ("web", false),
            ("*", true),
            ("web-*", true),
            ("*-1", true),
            ("w*b*1", true),
            ("web-1*1", false),
        ] {
            assert_eq!(Pattern(Some(pattern.into())).matches("web-1"), expected, "{pattern}");
        }
    }
}
