//! The meeting point of each pod's task and the rest of the node.

use std::{collections::HashMap, sync::Arc};

use ferrolet_backend::{
    PodExt, PodRef, PodUid,
    api::{Pod, PodStatus},
};
use ferrolet_rules::stop::Stop;
use parking_lot::RwLock;
use tokio::sync::{Notify, watch};

use crate::metrics::PodMetrics;

/// The latest that is wanted of a pod. Earlier wishes are overwritten, never queued.
#[derive(Clone)]
pub(crate) struct Wish {
    /// The pod as its source last gave it.
    pub pod: Arc<Pod>,
    /// The API object that holds its status: the pod itself, or a static pod's mirror.
    pub published: Option<Arc<Pod>>,
    /// Whether its source has dropped it.
    pub removed: bool,
    /// Set if the node has chosen to stop it.
    pub eviction: Option<Box<Stop>>,
}

/// The latest that a pod's task has to say.
#[derive(Clone, Default)]
pub(crate) struct Report {
    /// The node's part of the status.
    pub status: Option<Arc<PodStatus>>,
    /// Whether the status takes what was published before into account, so that it may be written.
    pub informed: bool,
    /// Whether the pod has stopped and given everything back, so that its API object may go.
    pub finished: bool,
}

pub(crate) struct PodCell {
    pub id: PodRef,
    /// The name of its source; empty for a pod that only the backend knows.
    pub source: &'static str,
    pub wish: watch::Sender<Wish>,
    pub report: watch::Sender<Report>,
    /// The backend's facts may have changed.
    pub hint: Notify,
    /// The backend is back after an outage.
    pub recovered: Notify,
    pub metrics: PodMetrics,
}

impl PodCell {
    pub fn new(source: &'static str, wish: Wish) -> Self {
        let (report, hint, recovered, metrics) = Default::default();
        Self { id: wish.pod.to_ref(), source, wish: watch::Sender::new(wish), report, hint, recovered, metrics }
    }

    pub fn pod(&self) -> Arc<Pod> {
        Arc::clone(&self.wish.borrow().pod)
    }

    /// The pod with the node's latest status, which the API server may not have yet.
    pub fn with_status(&self) -> Arc<Pod> {
        let pod = self.pod();
        let Some(status) = self.report.borrow().status.clone() else { return pod };
        Arc::new(Pod {
            metadata: pod.metadata.clone(),
            spec: pod.spec.clone(),
            status: Some(PodStatus::clone(&status)),
        })
    }
}

#[derive(Default)]
pub(crate) struct PodTable(RwLock<HashMap<PodUid, Arc<PodCell>>>);

impl PodTable {
    pub fn get(&self, uid: &str) -> Option<Arc<PodCell>> {
        self.0.read().get(uid).cloned()
    }

    pub fn all(&self) -> Vec<Arc<PodCell>> {
        self.0.read().values().cloned().collect()
    }

    pub(super) fn insert(&self, cell: Arc<PodCell>) {
        self.0.write().insert(cell.id.uid.clone(), cell);
    }

    pub(super) fn remove(&self, uid: &str) {
        self.0.write().remove(uid);
    }
}
