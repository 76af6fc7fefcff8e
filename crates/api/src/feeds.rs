//! Many nodes on one watch of Nodes and one of pods.

use std::{
    sync::Arc,
    task::{Poll, ready},
};

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::Node;

use crate::{
    Change, Client, Watch, path,
    watch::{Decode, RawObject},
};

/// One object, as JSON.
pub type Json = Arc<[u8]>;

/// Tells each node what its own watches would. See [`Client::fed_by`].
pub trait Feeds: Send + Sync {
    /// The Node of this name.
    fn node(&self, name: &str) -> Watch<Json>;
    /// The pods that are bound to it.
    fn pods(&self, node_name: &str) -> Watch<Json>;
}

impl Client {
    /// Watches one Node.
    pub fn watch_node(&self, name: &str) -> Watch<Node> {
        let decode: Decode<Node> = |json| serde_json::from_slice(json);
        match &self.feeds {
            Some(feeds) => decoded(feeds.node(name), decode, |_, _| {}),
            None => {
                self.watch_with(&path::core_collection("nodes", None), &path::field_is("metadata.name", name), decode)
            }
        }
    }
}

/// `note` is shown each object beside its JSON.
pub(crate) fn decoded<T: Send + 'static>(
    mut feed: Watch<Json>,
    decode: Decode<T>,
    note: fn(&mut T, &Json),
) -> Watch<T> {
    let one = move |json: &Json| {
        let mut object = RawObject::parse(json).ok()?.decode(decode);
        object.iter_mut().for_each(|object| note(object, json));
        Some(object)
    };
    let list = move |objects: Vec<Json>, mut unreadable: Vec<_>| {
        let readable = objects.iter().filter_map(|json| one(json)?.map_err(|it| unreadable.push(it)).ok()).collect();
        Change::list(readable, unreadable)
    };
    let change = move |change| match change {
        Change::Listed(objects) => Some(list(objects, Vec::new())),
        Change::PartlyListed { readable, unreadable } => Some(list(readable, unreadable)),
        Change::Applied(json) => Some(one(&json)?.map_or_else(Change::Unreadable, Change::Applied)),
        Change::Unreadable(object) => Some(Change::Unreadable(object)),
        Change::Deleted(json) => RawObject::parse(&json).ok()?.decode_last(decode).map(Change::Deleted),
    };
    // `filter_map` would keep room for a decoded object, which is kilobytes.
    let next = stream::poll_fn(move |context| {
        while let Some(news) = ready!(feed.poll_next_unpin(context)) {
            if let Some(change) = change(news) {
                return Poll::Ready(Some(change));
            }
        }
        Poll::Ready(None)
    });
    next.boxed()
}
