//! The node's pods, by UID.
//!
//! A decoded pod and its task take some 25 KiB, and its JSON takes three. So where that JSON is kept anyway, as in a
//! fleet, a pod to which nothing is happening *rests*: its task ends and only the JSON stays. Whatever concerns it next
//! wakes it, and a new task takes it up as a restarted agent would.

use std::{collections::HashMap, sync::Arc};

use ferrolet_api::{Json, decode_pod};
use ferrolet_backend::{PodExt, PodRef, PodUid, SEEN_ANNOTATION};
use ferrolet_rules::status::is_terminal;
use futures_util::FutureExt;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

use super::{
    PodCell, Published, Report, Wish,
    cell::{API, annotate},
};

#[derive(Default)]
pub(crate) struct PodTable {
    entries: RwLock<HashMap<PodUid, Entry>>,
    /// Pods that have been woken, and have no task yet.
    woken: Mutex<Vec<Arc<PodCell>>>,
    waking: Notify,
}

enum Entry {
    Awake(Arc<PodCell>),
    Resting(Box<Resting>),
}

struct Resting {
    id: PodRef,
    json: Json,
    seen: String,
}

impl Entry {
    fn id(&self) -> &PodRef {
        match self {
            Self::Awake(cell) => &cell.id,
            Self::Resting(resting) => &resting.id,
        }
    }

    fn awake(&self) -> Option<Arc<PodCell>> {
        match self {
            Self::Awake(cell) => Some(Arc::clone(cell)),
            Self::Resting(_) => None,
        }
    }

    /// The JSON has been decoded before, so there is always a cell.
    fn cell(&self) -> Option<Arc<PodCell>> {
        let Self::Resting(resting) = self else { return self.awake() };
        let mut pod = decode_pod(&resting.json).ok()?.pod;
        annotate(&mut pod, resting.seen.clone());
        let published = Published::of(&pod, Some(resting.json.clone()));
        let status = published.status.clone();
        let cell = PodCell::new(API, Wish::new(Arc::new(pod), Some(published)));
        cell.report.send_replace(Report { status, informed: false, finished: false });
        Some(Arc::new(cell))
    }
}

impl PodTable {
    /// A pod to act on. One that rests is woken.
    pub fn get(&self, uid: &str) -> Option<Arc<PodCell>> {
        let mut entries = self.entries.write();
        let entry = entries.get_mut(uid)?;
        let cell = entry.cell()?;
        if let Entry::Resting(_) = entry {
            *entry = Entry::Awake(Arc::clone(&cell));
            self.woken.lock().push(Arc::clone(&cell));
            self.waking.notify_one();
        }
        Some(cell)
    }

    pub fn contains(&self, uid: &str) -> bool {
        self.entries.read().contains_key(uid)
    }

    pub fn uids(&self) -> Vec<PodUid> {
        self.entries.read().keys().cloned().collect()
    }

    /// The pods that do not rest.
    pub fn awake(&self) -> Vec<Arc<PodCell>> {
        self.entries.read().values().filter_map(Entry::awake).collect()
    }

    /// The pods, to be read only: the cell of one that rests is a copy.
    pub fn all(&self) -> Vec<Arc<PodCell>> {
        self.entries.read().values().filter_map(Entry::cell).collect()
    }

    /// Those of [`all`](Self::all) that have this name.
    pub fn named(&self, namespace: &str, name: &str) -> Vec<Arc<PodCell>> {
        let entries = self.entries.read();
        let named = entries.values().filter(|entry| entry.id().name == name && entry.id().namespace == namespace);
        named.filter_map(Entry::cell).collect()
    }

    /// Lets a pod rest whose task found it settled at this published version, unless something has concerned it since.
    pub fn rest(&self, cell: &Arc<PodCell>, settled: &Arc<Published>) -> bool {
        let (mut entries, wish) = (self.entries.write(), cell.wish.borrow());
        // Whoever holds the cell, beside the table and the task, may be about to change it.
        let untouched = Arc::strong_count(cell) == 2
            && wish.published.as_ref().is_some_and(|published| Arc::ptr_eq(published, settled))
            && (wish.eviction.is_none() || settled.status.as_deref().is_some_and(is_terminal))
            && cell.hint.notified().now_or_never().is_none();
        let Some(json) = settled.json.clone().filter(|_| untouched) else { return false };
        let seen = wish.pod.annotation(SEEN_ANNOTATION).unwrap_or_default().to_owned();
        entries.insert(cell.id.uid.clone(), Entry::Resting(Box::new(Resting { id: cell.id.clone(), json, seen })));
        true
    }

    pub fn wake_all(&self) {
        self.uids().iter().for_each(|uid| drop(self.get(uid)));
    }

    /// Waits for pods that need a task again. It is safe to cancel.
    pub(super) async fn woken(&self) -> Vec<Arc<PodCell>> {
        self.waking.notified().await;
        std::mem::take(&mut self.woken.lock())
    }

    pub(super) fn insert(&self, cell: Arc<PodCell>) {
        self.entries.write().insert(cell.id.uid.clone(), Entry::Awake(cell));
    }

    pub(super) fn remove(&self, uid: &str) {
        self.entries.write().remove(uid);
    }
}
