//! A record of every version of a collection's objects, for what polling would miss or time badly.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde_json::Value;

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
    socket: TcpStream,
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

    fn follow(&self, stream: impl Read) {
        for line in BufReader::new(stream).lines().map_while(Result::ok) {
            let at = Instant::now();
            match serde_json::from_str::<Value>(&line) {
                Ok(mut event) if event["type"] != "ERROR" => {
                    self.add(Change { at, deleted: event["type"] == "DELETED", object: event["object"].take() });
                }
                _ => break,
            }
        }
        self.record().ended = true;
        self.changed.notify_all();
    }
}

impl Watch {
    pub(super) fn start(existing: &[Value], stream: impl Read + Send + 'static, socket: TcpStream) -> Self {
        let shared = Arc::new(Shared::default());
        for object in existing {
            shared.add(Change { at: Instant::now(), deleted: false, object: object.clone() });
        }
        let follower = Arc::clone(&shared);
        thread::spawn(move || follower.follow(stream));
        Self { shared, socket, patience: patience() }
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
        self.socket.shutdown(Shutdown::Both).ok();
    }
}
