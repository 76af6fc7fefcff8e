//! What a request's path and query ask for.

use percent_encoding::percent_decode_str;
use serde_json::Value;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Target {
    pub resource: String,
    pub namespace: Option<String>,
    pub name: Option<String>,
    pub subresource: Option<String>,
}

impl Target {
    pub fn parse(path: &str) -> Self {
        let prefix = if path.starts_with("/apis/") { 4 } else { 3 };
        let decode = |segment| percent_decode_str(segment).decode_utf8_lossy().into_owned();
        let mut segments: Vec<String> = path.split('/').skip(prefix).map(decode).collect();
        let namespaced = segments.len() > 2 && segments[0] == "namespaces";
        let namespace = namespaced.then(|| segments.drain(..2).next_back()).flatten();
        let mut rest = segments.into_iter();
        Self { resource: rest.next().unwrap_or_default(), namespace, name: rest.next(), subresource: rest.next() }
    }

    /// The object itself, whichever of its subresources this names.
    pub fn object(&self) -> Self {
        Self { subresource: None, ..self.clone() }
    }

    /// As the server's messages put it: `pods "web"`.
    pub fn described(&self) -> String {
        format!("{} {:?}", self.resource, self.name.as_deref().unwrap_or_default())
    }
}

/// The objects that a list or a watch is about.
#[derive(Clone)]
pub(super) struct Selection {
    pub collection: Target,
    pub field_selector: String,
}

impl Selection {
    pub fn contains(&self, key: &Target, object: &Value) -> bool {
        key.resource == self.collection.resource
            && (self.collection.namespace.is_none() || key.namespace == self.collection.namespace)
            && self.field_selector.split(',').filter_map(|term| term.split_once('=')).all(|(field, value)| {
                let (field, negated) = field.strip_suffix('!').map_or((field, false), |field| (field, true));
                let actual = field.split('.').fold(object, |parent, name| &parent[name]).as_str().unwrap_or_default();
                (actual == value.trim_start_matches('=')) != negated
            })
    }
}
