//! The checksum of the stock kubelet's checkpoints, which hashes a Go value as `dump.ForHash` prints it.

use std::fmt::{self, Display};

/// A Go value as the dump shows it. A type's name is shown only at the top and on a struct's fields.
#[derive(Clone, Debug)]
pub struct GoValue(String);

impl GoValue {
    /// A string or a number.
    pub fn plain(value: impl Display) -> Self {
        Self(value.to_string())
    }

    /// A nil slice or map, which JSON shows as `null`.
    pub fn nil() -> Self {
        Self("<nil>".to_owned())
    }

    /// A slice of strings, numbers, bytes or other values.
    pub fn slice(items: impl IntoIterator<Item: Display>) -> Self {
        Self(format!("[{}]", spaced(&mut items.into_iter().map(|item| item.to_string()))))
    }

    /// A map, whose entries must come in the order of their keys.
    pub fn map(entries: impl IntoIterator<Item = (impl Display, impl Display)>) -> Self {
        Self(format!("map[{}]", spaced(&mut entries.into_iter().map(|(key, value)| format!("{key}:{value}")))))
    }

    /// A struct, from the name, Go type and value of each field. `[]byte` is spelled `[]uint8`.
    pub fn structure(fields: &[(&str, &str, Self)]) -> Self {
        let mut fields = fields.iter().map(|(name, go_type, value)| format!("{name}:({go_type}){value}"));
        Self(format!("{{{}}}", spaced(&mut fields)))
    }

    /// A pointer to this value, as an element of a map or a slice.
    pub fn pointer(self) -> Self {
        Self(format!("<*>{self}"))
    }

    /// The checksum of this value as a `go_type`, such as `*state.CPUManagerCheckpoint`.
    pub fn checksum(&self, go_type: &str) -> u32 {
        ferrolet_formats::fnv1a32(format!("({go_type}){self}").as_bytes())
    }
}

impl Display for GoValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn spaced(items: &mut dyn Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(" ")
}
