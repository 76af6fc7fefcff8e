//! The value of every setting as the layers are applied, with where each came from.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::kind::Kind;
use crate::table::{self, Class, Setting};
use crate::{ConfigError, gates};

/// Words where a value was given, for a key of a map or for `""`, the value as a whole.
type Locate<'a> = &'a dyn Fn(&str) -> String;

#[derive(Default)]
pub(crate) struct Values {
    /// Canonical values, by [`Setting::name`].
    values: BTreeMap<&'static str, Value>,
    /// Where each value that is not a default was given, by setting and key.
    places: BTreeMap<(&'static str, String), String>,
    pub warnings: Vec<String>,
}

impl Values {
    pub(crate) fn defaults() -> Result<Self, ConfigError> {
        let mut values = Self::default();
        table::settings().try_for_each(|setting| values.reset(setting))?;
        Ok(values)
    }

    pub(crate) fn reset(&mut self, setting: &'static Setting) -> Result<(), ConfigError> {
        self.values.insert(setting.name(), default_of(setting)?);
        self.places.retain(|(name, _), _| *name != setting.name());
        Ok(())
    }

    pub(crate) fn replace(&mut self, setting: &'static Setting, value: Value, locate: Locate<'_>) {
        self.values.insert(setting.name(), setting.kind.unset());
        self.merge(setting, value, locate);
    }

    /// Replaces the value, or for a map only the keys that `value` has, removing those that are `null`.
    pub(crate) fn merge(&mut self, setting: &'static Setting, value: Value, locate: Locate<'_>) {
        let name = setting.name();
        self.places.insert((name, String::new()), locate(""));
        match (self.values.entry(name).or_default(), value) {
            (Value::Object(entries), Value::Object(patch)) if setting.kind.is_map() => {
                self.places.extend(patch.keys().map(|key| ((name, key.clone()), locate(key))));
                entries.extend(patch);
                entries.retain(|_, value| !value.is_null());
            }
            (current, value) => *current = value,
        }
    }

    fn get(&self, name: &str) -> &Value {
        self.values.get(name).unwrap_or(&Value::Null)
    }

    /// Whether a setting that has no default has a value.
    pub(crate) fn is_set(&self, name: &str) -> bool {
        !self.get(name).is_null()
    }

    /// Whether a feature gate is on.
    pub(crate) fn gate(&self, name: &str) -> bool {
        self.get("featureGates")[name].as_bool().or_else(|| gates::find(name)?.default) == Some(true)
    }

    fn was_given(&self, name: &'static str) -> bool {
        self.places.contains_key(&(name, String::new()))
    }

    /// Where a setting, or one key of it, was given; its name if it was left to the default.
    fn place(&self, name: &'static str, key: &str) -> String {
        let find = |key: &str| self.places.get(&(name, key.to_owned()));
        find(key).or_else(|| find("")).map_or(name, String::as_str).to_owned()
    }

    /// An error that blames a setting.
    pub(crate) fn invalid(&self, name: &'static str, cause: impl ToString) -> ConfigError {
        self.invalid_key(name, "", cause)
    }

    /// An error that blames one key of a map.
    pub(crate) fn invalid_key(&self, name: &'static str, key: &str, cause: impl ToString) -> ConfigError {
        ConfigError::invalid(self.place(name, key), cause)
    }

    /// An error for two settings that disagree, which blames the one that was given.
    pub(crate) fn conflict(&self, names: [&'static str; 2], cause: &str) -> ConfigError {
        self.invalid(if self.was_given(names[0]) { names[0] } else { names[1] }, cause)
    }

    /// The kubelet's rule from before leases, when every status update was also a report.
    pub(crate) fn derive_report_frequency(&mut self) {
        if self.was_given("nodeStatusUpdateFrequency") && !self.was_given("nodeStatusReportFrequency") {
            self.values.insert("nodeStatusReportFrequency", self.get("nodeStatusUpdateFrequency").clone());
        }
    }

    pub(crate) fn derive_pull_order(&mut self) {
        if !self.was_given("serializeImagePulls") && self.get("maxParallelImagePulls").as_i64() > Some(1) {
            self.values.insert("serializeImagePulls", false.into());
        }
    }

    pub(crate) fn merge_default_eviction(&mut self) -> Result<(), ConfigError> {
        if self.get("mergeDefaultEvictionSettings") == true
            && let Some(setting) = table::settings().find(|setting| setting.field == "evictionHard")
            && let Value::Object(mut merged) = default_of(setting)?
            && let Some(Value::Object(given)) = self.values.get_mut(setting.field)
        {
            merged.append(given);
            *given = merged;
        }
        Ok(())
    }

    /// Warns of, or refuses, each setting and gate that asks for something not built.
    pub(crate) fn screen(&mut self) -> Result<(), ConfigError> {
        let mut changed = Vec::new();
        for setting in table::settings() {
            if *self.get(setting.name()) != default_of(setting)? {
                changed.push((setting.class, self.place(setting.name(), ""), setting.note));
            }
        }
        for (name, enabled) in self.get("featureGates").as_object().into_iter().flatten() {
            let gates =
                gates::find(name).ok_or_else(|| self.invalid_key("featureGates", name, "unknown feature gate"))?;
            if gates.default != enabled.as_bool() {
                changed.push((gates.class, self.place("featureGates", name), gates.note));
            }
        }
        let mut refusals = Vec::new();
        for (class, place, note) in changed {
            match class {
                Class::Honoured | Class::Harmless => {}
                Class::Warned => self.warnings.push(format!("{place}: not carried out. {note}")),
                Class::Refused => refusals.push(format!("{place}: only the default is supported. {note}")),
            }
        }
        if refusals.is_empty() { Ok(()) } else { Err(ConfigError::Refused(refusals)) }
    }

    /// What `/configz` shows: the defaulted `KubeletConfiguration`, with header values masked.
    pub(crate) fn configz(&self) -> String {
        let mut config = json!({});
        for setting in table::settings().filter(|setting| !setting.field.is_empty()) {
            let mut value = self.get(setting.field).clone();
            if value == setting.kind.unset() {
                continue;
            }
            if let (Kind::Headers, Value::Object(headers)) = (setting.kind, &mut value) {
                headers.values_mut().for_each(|values| *values = json!(["<masked>"]));
            }
            *setting.field.split('.').fold(&mut config, |parent, name| &mut parent[name]) = value;
        }
        config.to_string()
    }

    /// Takes a setting's value out, as a `T`. An unset one is `null`, or an empty list or map.
    pub(crate) fn take<T: DeserializeOwned>(&mut self, name: &'static str) -> Result<T, ConfigError> {
        let value = self.values.remove(name).ok_or_else(|| self.invalid(name, "not in the table, or read twice"))?;
        let is_unset = value.is_null();
        T::deserialize(value).map_err(|error| {
            self.invalid(name, if is_unset { "must not be empty".to_owned() } else { error.to_string() })
        })
    }
}

fn default_of(setting: &Setting) -> Result<Value, ConfigError> {
    setting.default_value().map_err(|cause| ConfigError::invalid(setting.name(), cause))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;

    #[test]
    fn every_honoured_setting_reaches_the_node() {
        let mut values = Values::defaults().unwrap();
        Settings::take(&mut values).unwrap();
        let left: Vec<_> = table::settings()
            .filter(|setting| setting.class == Class::Honoured && values.values.contains_key(setting.name()))
            .map(Setting::name)
            .collect();
        assert_eq!(left, ["config", "config-dir", "featureGates", "mergeDefaultEvictionSettings"], "spent on loading");
    }

    #[test]
    fn no_name_is_in_the_table_twice() {
        let settings = table::settings().flat_map(|setting| [setting.field.to_owned(), format!("--{}", setting.flag)]);
        let gates = gates::GATES.iter().flat_map(|gates| gates.names.split_whitespace().map(str::to_owned));
        let mut seen = std::collections::BTreeSet::new();
        for name in settings.chain(gates).filter(|name| !matches!(name.as_str(), "" | "--")) {
            assert!(seen.insert(name.clone()), "{name}");
        }
    }
}
