//! ConfigMaps and Secrets, read in one way.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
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

    /// One of [`Self::variables`].
    pub(crate) fn variable(&self, key: &str) -> Option<&[u8]> {
        match self {
            Self::ConfigMap(map) => map.data.as_ref()?.get(key).map(String::as_bytes),
            Self::Secret(secret) => secret.data.as_ref()?.get(key).map(|bytes| &*bytes.0),
        }
    }

    /// One of [`Self::files`], without a copy: a hundred pods may be writing it at once.
    pub(crate) fn shared_file(&self, key: &str) -> Option<Bytes> {
        struct Value(Object, Box<str>);
        impl AsRef<[u8]> for Value {
            fn as_ref(&self) -> &[u8] {
                self.0.file(&self.1).unwrap_or_default()
            }
        }
        self.file(key).map(|_| Bytes::from_owner(Value(self.clone(), key.into())))
    }

    fn file(&self, key: &str) -> Option<&[u8]> {
        let binary = match self {
            Self::ConfigMap(map) => map.binary_data.as_ref().and_then(|data| data.get(key)),
            Self::Secret(_) => None,
        };
        binary.map(|bytes| &*bytes.0).or_else(|| self.variable(key))
    }

    /// What files can be made of.
    pub(crate) fn files(&self) -> impl Iterator<Item = (&str, Bytes)> {
        let mut keys: Vec<&str> = self.variables().into_keys().collect();
        if let Self::ConfigMap(map) = self {
            keys.extend(map.binary_data.iter().flatten().map(|(key, _)| &**key));
        }
        keys.into_iter().filter_map(|key| Some((key, self.shared_file(key)?)))
    }
}

/// Those of the wanted objects that exist.
#[derive(Default)]
pub(crate) struct Found(BTreeMap<(Kind, String), Object>);

impl Found {
    pub(crate) fn insert(&mut self, name: &str, object: Object) {
        let kind = if matches!(object, Object::Secret(_)) { Kind::Secret } else { Kind::ConfigMap };
        self.0.insert((kind, name.to_owned()), object);
    }

    /// The object, or nothing if it is missing and optional.
    pub(crate) fn get(&self, source: Source<'_>) -> Result<Option<&Object>, String> {
        match (self.0.get(&(source.kind, source.name.to_owned())), source.kind) {
            (Some(object), _) => Ok(Some(object)),
            (None, _) if source.optional => Ok(None),
            (None, Kind::ConfigMap) => Err(format!("configmap \"{}\" not found", source.name)),
            (None, Kind::Secret) => Err(format!("secret \"{}\" not found", source.name)),
        }
    }
}
