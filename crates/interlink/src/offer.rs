//! The resources and taints that a plugin may put in its answer to a ping.

use ferrolet_backend::{ApiQuantity, OrEmpty, ResourceList, api::Taint};
use ferrolet_formats::{Quantity, names};
use serde::Deserialize;

#[derive(Default, Deserialize)]
struct Answer {
    resources: Option<Resources>,
    taints: Option<Vec<OfferedTaint>>,
}

#[derive(Default, Deserialize)]
struct Resources {
    cpu: Option<String>,
    memory: Option<String>,
    pods: Option<String>,
    accelerators: Option<Vec<Accelerator>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Accelerator {
    resource_type: String,
    available: String,
}

#[derive(Deserialize)]
struct OfferedTaint {
    key: String,
    value: Option<String>,
    effect: String,
}

/// What one answer says. Whatever it leaves out stays as it was.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Offer {
    pub capacity: ResourceList,
    pub taints: Option<Vec<Taint>>,
}

impl Offer {
    /// Any text but a JSON object offers nothing. One bad value would make the API server refuse the whole Node.
    pub(crate) fn read(reply: &[u8]) -> Result<Self, String> {
        let answer = match serde_json::from_slice(reply) {
            Ok(object @ serde_json::Value::Object(_)) => {
                Answer::deserialize(object).map_err(|error| error.to_string())?
            }
            _ => Answer::default(),
        };
        let Resources { cpu, memory, pods, accelerators } = answer.resources.unwrap_or_default();
        let usual = [("cpu", &cpu), ("memory", &memory), ("pods", &pods)];
        let usual = usual.into_iter().filter_map(|(name, amount)| Some((name, amount.as_ref()?)));
        let special = accelerators.or_empty().iter().map(|device| (&*device.resource_type, &device.available));
        let mut capacity = ResourceList::new();
        for (name, amount) in usual.chain(special).filter(|(_, amount)| !amount.is_empty()) {
            names::qualified_name(name).map_err(|error| error.to_string())?;
            let quantity = Quantity::parse(amount).ok().filter(|quantity| quantity.milli() >= 0);
            let quantity = quantity.ok_or_else(|| format!("{amount:?} is not an amount of {name}"))?;
            capacity.insert(name.to_owned(), ApiQuantity(quantity.to_string()));
        }
        let taints = answer.taints.map(|taints| taints.into_iter().map(OfferedTaint::checked).collect()).transpose()?;
        Ok(Self { capacity, taints })
    }
}

impl OfferedTaint {
    fn checked(self) -> Result<Taint, String> {
        let Self { key, value, effect } = self;
        let value = value.filter(|value| !value.is_empty());
        names::qualified_name(&key)
            .and(value.as_deref().map_or(Ok(()), names::label_value))
            .map_err(|error| error.to_string())?;
        if !matches!(&*effect, "NoSchedule" | "PreferNoSchedule" | "NoExecute") {
            return Err(format!("{effect:?} is not the effect of a taint"));
        }
        Ok(Taint { key, value, effect, time_added: None })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_answers_offer_nothing_and_bad_offers_are_refused() {
        for (reply, expected) in [
            ("PARTITION AVAIL", Ok(Offer::default())),
            ("[]", Ok(Offer::default())),
            (r#"{"status": "ok", "resources": {"cpu": ""}, "taints": null}"#, Ok(Offer::default())),
            (r#"{"resources": {"cpu": "-1"}}"#, Err(r#""-1" is not an amount of cpu"#.into())),
            (r#"{"taints": [{"key": "a", "effect": "Never"}]}"#, Err(r#""Never" is not the effect of a taint"#.into())),
        ] {
            assert_eq!(Offer::read(reply.as_bytes()), expected);
        }
    }
}
