//! An API server for tests. It has no sockets or threads, so it works on a paused clock.
//!
//! It stores any resource as JSON and follows the real server where a node can tell: versions, UIDs, watches, the status
//! subresource, strategic merge patch and graceful deletion. It does no defaulting, validation or authorization; a test that
//! wants a refusal asks for one with [`FakeApi::set_faults`].

mod merge;
mod serve;
mod store;
mod target;

use std::{sync::Arc, time::Duration};

pub use http::Method;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use self::{
    store::Store,
    target::{Selection, Target},
};
use crate::{Client, ClientOptions, Error};

/// How long [`FakeApi::wait_for`] waits. On a paused clock that takes no time.
const WAIT_LIMIT: Duration = Duration::from_secs(3600);

/// A request that a client made.
#[derive(Clone, Debug)]
pub struct Call {
    /// When it arrived.
    pub at: Instant,
    /// Its method.
    pub method: Method,
    /// Its path, without the query.
    pub path: String,
    /// Whether it opens a watch.
    pub is_watch: bool,
    /// Its body, or null.
    pub body: Value,
}

/// What becomes of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Nothing goes wrong.
    Serve,
    /// It is answered with this status code, and not applied.
    Refuse(u16),
    /// The connection breaks before it is applied.
    DropRequest,
    /// It is applied, and then the connection breaks.
    LoseReply,
    /// It is served late, unless the client has given up by then.
    Delay(Duration),
    /// It is never applied or answered.
    Hang,
}

/// One state that an object has been in.
#[derive(Clone, Debug)]
pub struct Revision {
    /// When it was stored.
    pub at: Instant,
    /// The object.
    pub object: Value,
    /// Whether this is its removal.
    pub deleted: bool,
    before: Option<Value>,
}

/// The server. Clones are the same server. Its own methods act as another writer would, and meet no faults.
#[derive(Clone)]
pub struct FakeApi(Arc<Shared>);

type Hook = Box<dyn FnMut(&Call) -> Fault + Send>;

struct Shared {
    store: watch::Sender<Store>,
    cuts: watch::Sender<()>,
    hook: Mutex<Hook>,
    calls: Mutex<Vec<Call>>,
}

impl Default for FakeApi {
    fn default() -> Self {
        Self::new()
    }
}

impl FakeApi {
    /// A server with no objects.
    pub fn new() -> Self {
        Self(Arc::new(Shared {
            store: watch::Sender::new(Store::new()),
            cuts: watch::Sender::new(()),
            hook: Mutex::new(Box::new(|_| Fault::Serve)),
            calls: Mutex::default(),
        }))
    }

    /// A new client with the default options.
    pub fn client(&self) -> Client {
        Client::new(Arc::new(self.clone()), ClientOptions::default())
    }

    /// Stores `object` at `path` as it is, status included. Its name and namespace come from the path. It keeps the UID of
    /// what it replaces, unless it has its own.
    pub fn put(&self, path: &str, object: Value) -> Value {
        self.change(|store| store.put(&Target::parse(path), object))
    }

    /// The object at `path`.
    pub fn get(&self, path: &str) -> Option<Value> {
        self.0.store.borrow().get(&Target::parse(path)).ok()
    }

    /// The objects of the collection at `path`, by namespace and name.
    pub fn list(&self, path: &str) -> Vec<Value> {
        let all = Selection { collection: Target::parse(path), field_selector: String::new() };
        let store = self.0.store.borrow();
        store.objects.iter().filter(|(key, object)| all.contains(key, object)).map(|(_, o)| o.clone()).collect()
    }

    /// Applies a strategic merge patch. Only a `path` that ends in `/status` changes the status.
    pub fn patch(&self, path: &str, patch: &Value) -> Result<Value, Error> {
        self.change(|store| store.patch(&Target::parse(path), patch))
    }

    /// Deletes as kubectl does: a pod that is running on a node is only marked, unless `grace` is zero.
    pub fn delete(&self, path: &str, grace: Option<i64>) -> Result<(), Error> {
        self.change(|store| store.delete(&Target::parse(path), &json!({"gracePeriodSeconds": grace}))).map(drop)
    }

    /// Every state that objects at `path` have been in, oldest first.
    pub fn history(&self, path: &str) -> Vec<Revision> {
        let wanted = Target::parse(path);
        let store = self.0.store.borrow();
        store.log.iter().filter(|(key, _)| *key == wanted).map(|(_, revision)| revision.clone()).collect()
    }

    /// Waits until `done` accepts the object at `path`, which is null while there is none, and returns it.
    ///
    /// # Panics
    /// If that takes an hour.
    pub async fn wait_for(&self, path: &str, mut done: impl FnMut(&Value) -> bool) -> Value {
        let mut changes = self.0.store.subscribe();
        let deadline = Instant::now() + WAIT_LIMIT;
        loop {
            let object = self.get(path).unwrap_or_default();
            if done(&object) {
                return object;
            }
            let changed = timeout(deadline - Instant::now(), changes.changed()).await;
            assert!(changed.is_ok(), "{path} never came to the expected state; it is {object:#}");
        }
    }

    /// Every request that clients have made, oldest first.
    pub fn calls(&self) -> Vec<Call> {
        self.0.calls.lock().clone()
    }

    /// Lets `hook` decide the fate of each request from now on.
    pub fn set_faults(&self, hook: impl FnMut(&Call) -> Fault + Send + 'static) {
        *self.0.hook.lock() = Box::new(hook);
    }

    /// Serves every request from now on.
    pub fn clear_faults(&self) {
        self.set_faults(|_| Fault::Serve);
    }

    /// Ends every open watch.
    pub fn cut_watches(&self) {
        self.0.cuts.send_replace(());
    }

    /// Forgets the changes so far, so that a watch that resumes from among them must list again.
    pub fn compact(&self) {
        self.change(|store| store.oldest_version = store.log.len());
    }

    /// How many watches are open.
    pub fn open_watches(&self) -> usize {
        self.0.cuts.receiver_count()
    }

    fn change<T>(&self, change: impl FnOnce(&mut Store) -> T) -> T {
        let mut outcome = None;
        self.0.store.send_if_modified(|store| {
            let version = store.log.len();
            outcome = Some(change(store));
            store.log.len() != version
        });
        outcome.expect("send_if_modified calls its closure")
    }
}
