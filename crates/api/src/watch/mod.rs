//! Watches that never end: each lists, follows the changes, resumes after a break, and lists again when it must.

mod object;
mod protocol;

use std::{mem, time::Duration};

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use serde::de::DeserializeOwned;
use tokio::time::Instant;
use tracing::{debug, warn};

pub use self::object::Decode;
pub(crate) use self::object::RawObject;
use self::protocol::{Sink, Watcher};
use crate::{Client, Error};

/// Failures are routine at first: versions expire, servers restart, and the Node authorizer hears of a new pod a little
/// after the node does. One that lasts this long is reported.
pub(crate) const PATIENCE: Duration = Duration::from_secs(2);

/// News from a watch. The first is always a list.
#[derive(Clone, Debug, PartialEq)]
pub enum Change<T> {
    /// Everything that matches now. Whatever is missing from it has gone.
    Listed(Vec<T>),
    /// A list in which some objects could not be decoded. Those still exist.
    PartlyListed {
        /// The objects that were decoded.
        readable: Vec<T>,
        /// The others.
        unreadable: Vec<Unreadable>,
    },
    /// An object was created or changed.
    Applied(T),
    /// An object was created or changed, and cannot be decoded. It still exists.
    Unreadable(Unreadable),
    /// An object was deleted, or no longer matches. If it cannot be decoded, this holds only its names and UID.
    Deleted(T),
}

impl<T> Change<T> {
    pub(crate) fn list(readable: Vec<T>, unreadable: Vec<Unreadable>) -> Self {
        if unreadable.is_empty() { Self::Listed(readable) } else { Self::PartlyListed { readable, unreadable } }
    }
}

/// An object that could not be decoded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unreadable {
    /// Its namespace, if its kind has them.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Its UID.
    pub uid: String,
    /// What was wrong with it.
    pub error: String,
}

/// An endless stream of changes. It works only while polled, and a poll can be abandoned without losing anything.
pub type Watch<T> = BoxStream<'static, Change<T>>;

impl Client {
    /// Watches the objects of a collection that match `field_selector`, which may be empty. Failures are logged and retried.
    /// `managedFields` is left out.
    pub fn watch<T: DeserializeOwned + Send + 'static>(&self, collection: &str, field_selector: &str) -> Watch<T> {
        self.watch_with(collection, field_selector, |json| serde_json::from_slice(json))
    }

    /// As [`watch`](Self::watch), with a decoder of the caller's own.
    pub fn watch_with<T: Send + 'static>(&self, collection: &str, selector: &str, decode: Decode<T>) -> Watch<T> {
        let changes = stream::unfold(Changes::new(self, collection, selector, decode), async |mut changes| {
            loop {
                if let Ok(change) = changes.next().await {
                    return Some((change, changes));
                }
            }
        });
        changes.boxed()
    }
}

/// A watch that also tells of its failures.
pub(crate) struct Changes<T> {
    watcher: Watcher,
    decoder: Decoder<T>,
    outage: Outage,
}

impl<T: Send> Changes<T> {
    pub fn new(client: &Client, collection: &str, selector: &str, decode: Decode<T>) -> Self {
        Self {
            watcher: Watcher::new(client.clone(), collection.to_owned(), selector.to_owned()),
            decoder: Decoder { decode, readable: Vec::new(), unreadable: Vec::new(), ready: None },
            outage: Outage { watched: format!("{collection} {selector}"), since: None, reported: None },
        }
    }

    /// The next change, or a failure that has outlasted [`PATIENCE`].
    pub async fn next(&mut self) -> Result<Change<T>, Error> {
        loop {
            let result = self.watcher.step(&mut self.decoder).await;
            self.outage.note(result)?;
            if let Some(change) = self.decoder.ready.take() {
                return Ok(change);
            }
        }
    }
}

/// Keeps a failing watch from filling the log.
struct Outage {
    watched: String,
    since: Option<Instant>,
    reported: Option<Instant>,
}

impl Outage {
    const REPORT_INTERVAL: Duration = Duration::from_secs(60);

    /// Passes a failure on once there has been nothing else for [`PATIENCE`].
    fn note(&mut self, result: Result<(), Error>) -> Result<(), Error> {
        let Err(error) = result else {
            self.since = None;
            return Ok(());
        };
        debug!(watched = self.watched, %error, "retrying a watch");
        if self.since.get_or_insert_with(Instant::now).elapsed() < PATIENCE {
            return Ok(());
        }
        if self.reported.is_none_or(|reported| reported.elapsed() >= Self::REPORT_INTERVAL) {
            self.reported = Some(Instant::now());
            warn!(watched = self.watched, %error, "cannot watch; still trying");
        }
        Err(error)
    }
}

struct Decoder<T> {
    decode: Decode<T>,
    readable: Vec<T>,
    unreadable: Vec<Unreadable>,
    ready: Option<Change<T>>,
}

impl<T: Send> Sink for Decoder<T> {
    fn begin_list(&mut self) {
        self.readable.clear();
        self.unreadable.clear();
    }

    fn listed(&mut self, object: &RawObject) {
        match object.decode(self.decode) {
            Ok(object) => self.readable.push(object),
            Err(unreadable) => self.unreadable.push(unreadable),
        }
    }

    fn end_list(&mut self) {
        self.ready = Some(Change::list(mem::take(&mut self.readable), mem::take(&mut self.unreadable)));
    }

    fn applied(&mut self, object: &RawObject) {
        self.ready = Some(object.decode(self.decode).map_or_else(Change::Unreadable, Change::Applied));
    }

    fn deleted(&mut self, object: &RawObject) {
        self.ready = object.decode_last(self.decode).map(Change::Deleted);
    }
}
