//! A record of every version of a collection's objects, for what polling would miss or time badly.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::Client;
use crate::object::text;
use crate::wait::patience;

/// One version of an object.
#[derive(Clone, Debug)]
pub struct Change {
    /// When it reached us.
    pub at: Instant,
    /// Whether this was its deletion.
    pub deleted: bool,
    /// The object.
    pub object: Value,
}

/// A running watch. It does not outlive the API server's process: its methods then fail.
pub struct Watch {
    shared: Arc<Shared>,
    patience: Duration,
}

#[derive(Default)]
struct Shared {
    record: Mutex<Record>,
    changed: Condvar,
}

#[derive(Default)]
struct Record {
    changes: HashMap<String, Vec<Change>>,
    /// Nothing once the watch is dropped.
    socket: Option<TcpStream>,
    ended: bool,
}

impl Shared {
    fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add(&self, change: Change) {
        let name = text(&change.object["metadata"]["name"]).to_owned();
        self.record().changes.entry(name).or_default().push(change);
        self.changed.notify_all();
    }

    /// Records what `stream` brings, and gives the last version if the server closed it in good order.
    fn follow(&self, stream: impl Read) -> Option<String> {
        let mut version = None;
        for line in BufReader::new(stream).lines() {
            let at = Instant::now();
            let mut event = serde_json::from_str::<Value>(&line.ok()?).ok().filter(|event| event["type"] != "ERROR")?;
            version = Some(text(&event["object"]["metadata"]["resourceVersion"]).to_owned());
            self.add(Change { at, deleted: event["type"] == "DELETED", object: event["object"].take() });
        }
        version
    }
}

impl Watch {
    pub(super) fn start(client: Client, path: &str, version: &str, existing: &[Value]) -> Result<Self> {
        let request = format!("{path}?watch=1&timeoutSeconds=86400&resourceVersion=");
        let open = move |version: &str| client.stream(&format!("{request}{version}"));
        let (mut stream, socket) = open(version)?;
        let shared = Arc::new(Shared::default());
        shared.record().socket = Some(socket);
        for object in existing {
            shared.add(Change { at: Instant::now(), deleted: false, object: object.clone() });
        }
        let follower = Arc::clone(&shared);
        thread::spawn(move || {
            // The API server closes a watch that falls behind a burst of changes.
            while let Some(Ok((next, socket))) = follower.follow(stream).as_deref().map(&open) {
                let Some(current) = &mut follower.record().socket else { break };
                (stream, *current) = (next, socket);
            }
            follower.record().ended = true;
            follower.changed.notify_all();
        });
        Ok(Self { shared, patience: patience() })
    }

    /// Waits this long for a version, in place of [`crate::PATIENCE`].
    pub fn with_patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// Every version so far of the objects called `name`.
    pub fn history(&self, name: &str) -> Result<Vec<Change>> {
        let record = self.shared.record();
        ensure!(!record.ended, "the watch has ended, so versions of {name} may be missing");
        Ok(record.changes.get(name).cloned().unwrap_or_default())
    }

    /// The first version of `name`, past or to come, for which `test` holds.
    pub fn first(&self, name: &str, test: impl Fn(&Value) -> bool) -> Result<Change> {
        self.wait(name, |change| test(&change.object))
    }

    /// The deletion of `name`, past or to come.
    pub fn deletion(&self, name: &str) -> Result<Change> {
        self.wait(name, |change| change.deleted)
    }

    fn wait(&self, name: &str, test: impl Fn(&Change) -> bool) -> Result<Change> {
        let began = Instant::now();
        let mut record = self.shared.record();
        loop {
            let versions = record.changes.get(name).map_or(&[][..], Vec::as_slice);
            if let Some(change) = versions.iter().find(|change| test(change)) {
                return Ok(change.clone());
            }
            ensure!(!record.ended, "the watch ended while we waited for {name}");
            let Some(left) = self.patience.checked_sub(began.elapsed()) else {
                let status = versions.last().map_or(&Value::Null, |change| &change.object["status"]);
                bail!("waited {:?} for a change to {name}, whose status is {status}", self.patience);
            };
            record = self.shared.changed.wait_timeout(record, left).unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.shared.record().socket.take().map(|socket| socket.shutdown(Shutdown::Both));
    }
}
