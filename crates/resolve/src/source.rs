//! ConfigMaps and Secrets, read in one way.

use std::{collections::BTreeMap, sync::Arc};

use ferrolet_backend::api::{ConfigMap, Secret};

/// The two kinds of object that a pod takes values from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    ConfigMap,
    Secret,
}

/// A pod's reference to an object of its namespace.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Source<'a> {
    pub kind: Kind,
    pub name: &'a str,
    pub optional: bool,
}

impl<'a> Source<'a> {
    pub(crate) fn new(kind: Kind, name: &'a str, optional: Option<bool>) -> Self {
        Self { kind, name, optional: optional == Some(true) }
    }
}

/// An object that exists.
#[derive(Clone)]
pub(crate) enum Object {
    ConfigMap(Arc<ConfigMap>),
    Secret(Arc<Secret>),
}

impl Object {
    /// What variables can be made of, which leaves out a ConfigMap's `binaryData`.
    pub(crate) fn variables(&self) -> BTreeMap<&str, &[u8]> {
        match self {
            Self::ConfigMap(map) => map.data.iter().flatten().map(|(key, text)| (&**key, text.as_bytes())).collect(),
            Self::Secret(secret) => secret.data.iter().flatten().map(|(key, bytes)| (&**key, &*bytes.0)).collect(),
        }
    }

    /// What files can be made of.
    pub(crate) fn files(&self) -> BTreeMap<&str, &[u8]> {
        let mut files = self.variables();
        if let Self::ConfigMap(map) = self {
            files.extend(map.binary_data.iter().flatten().map(|(key, bytes)| (&**key, &*bytes.0)));
        }
        files
    }
}

/// Those of the wanted objects that exist.
#[derive(Default)]
pub(crate) struct Found(Vec<(String, Object)>);

impl Found {
    pub(crate) fn insert(&mut self, name: &str, object: Object) {
        self.0.push((name.to_owned(), object));
    }

    /// The object, or nothing if it is missing and optional.
    pub(crate) fn get(&self, source: Source<'_>) -> Result<Option<&Object>, String> {
        let is_wanted = |(name, object): &&(String, Object)| {
            name == source.name && matches!(object, Object::Secret(_)) == (source.kind == Kind::Secret)
        };
        match (self.0.iter().find(is_wanted), source.kind) {
            (Some((_, object)), _) => Ok(Some(object)),
            (None, _) if source.optional => Ok(None),
            (None, Kind::ConfigMap) => Err(format!("configmap \"{}\" not found", source.name)),
            (None, Kind::Secret) => Err(format!("secret \"{}\" not found", source.name)),
        }
    }
}
