//! One object as the server sent it, before anyone has decoded it.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::{json, value::RawValue};

use crate::{Error, Unreadable};

/// Turns an object's JSON into what the watcher keeps of it.
pub type Decode<T> = fn(&[u8]) -> serde_json::Result<T>;

pub(crate) struct RawObject<'a> {
    json: &'a [u8],
    metadata: Metadata<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata<'a> {
    namespace: String,
    name: String,
    uid: String,
    resource_version: String,
    #[serde(borrow)]
    managed_fields: Option<&'a RawValue>,
}

impl<'a> RawObject<'a> {
    pub fn parse(json: &'a [u8]) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Object<'a> {
            #[serde(borrow)]
            metadata: Metadata<'a>,
        }
        let Object { metadata } = serde_json::from_slice(json).map_err(Error::bad_reply)?;
        Ok(Self { json, metadata })
    }

    pub fn resource_version(&self) -> &str {
        &self.metadata.resource_version
    }

    pub fn decode<T>(&self, decode: Decode<T>) -> Result<T, Unreadable> {
        decode(&self.without_managed_fields()).map_err(|error| self.unreadable(&error))
    }

    /// Decodes a deleted object. If that fails its names will do, which is all that the news of a deletion needs.
    pub fn decode_last<T>(&self, decode: Decode<T>) -> Option<T> {
        self.decode(decode).or_else(|_| self.decode_identity(decode)).ok()
    }

    fn decode_identity<T>(&self, decode: Decode<T>) -> Result<T, Unreadable> {
        let Metadata { namespace, name, uid, .. } = &self.metadata;
        let identity = json!({"metadata": {"namespace": namespace, "name": name, "uid": uid}});
        decode(identity.to_string().as_bytes()).map_err(|error| self.unreadable(&error))
    }

    /// `managedFields` is often half of an object, and would decode into a tree of small allocations that nobody reads.
    fn without_managed_fields(&self) -> Cow<'a, [u8]> {
        let Some(fields) = self.metadata.managed_fields.map(RawValue::get) else { return self.json.into() };
        // A borrowed `RawValue` is a slice of the input.
        let start = fields.as_ptr().addr() - self.json.as_ptr().addr();
        [&self.json[..start], b"null", &self.json[start + fields.len()..]].concat().into()
    }

    fn unreadable(&self, error: &serde_json::Error) -> Unreadable {
        let Metadata { namespace, name, uid, .. } = &self.metadata;
        tracing::warn!(namespace, name, %error, "cannot decode an object from the API server");
        Unreadable { namespace: namespace.clone(), name: name.clone(), uid: uid.clone(), error: error.to_string() }
    }
}
