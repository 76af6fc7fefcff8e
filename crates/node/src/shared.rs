//! What the tasks of one node have in common. No lock here is held across a wait.

use std::{
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use ferrolet_api::{Client, Recorder, Subject};
use ferrolet_backend::{Capabilities, Error, Listener, Result};
use ferrolet_heartbeat::{NodeHandle, NodeView};
use ferrolet_resolve::Resolver;
use ferrolet_rules::admission::{Host, Ledger};
use parking_lot::Mutex;
use tokio::sync::{RwLock, watch};

use crate::{Backend, Clock, containers::PullQueue, metrics::Metrics, pods::PodTable};

pub(crate) struct Shared {
    pub name: String,
    pub backend: Backend,
    /// Asked once the backend has first answered.
    pub capabilities: OnceLock<Arc<Capabilities>>,
    pub client: Option<Client>,
    pub recorder: Recorder,
    pub explains: bool,
    pub resolver: Resolver,
    pub node: NodeHandle,
    pub pods: PodTable,
    pub metrics: Metrics,
    pub ledger: Mutex<Ledger>,
    /// Changes when a pod gives something back to the ledger.
    pub room: watch::Sender<()>,
    pub pulls: PullQueue,
    /// Shared by the calls that must not be cut, and taken whole by an agent that is about to exit.
    pub creating: RwLock<()>,
    pub clock: Clock,
    pub resync_period: Duration,
    pub poll_period: Duration,
    pub backend_timeout: Duration,
}

impl Shared {
    pub fn capabilities(&self) -> &Arc<Capabilities> {
        self.capabilities.get_or_init(|| Arc::new(self.backend.capabilities()))
    }

    /// The node as it is now. Pods only get their tasks once there is such a view.
    pub fn view(&self) -> Arc<NodeView> {
        self.node.view().borrow().clone().unwrap_or_default()
    }

    /// Gives a question to the backend its deadline.
    pub async fn ask<T>(&self, question: impl Future<Output = Result<T>>) -> Result<T> {
        within(self.backend_timeout, question).await
    }

    pub fn release(&self, uid: &str) {
        if self.ledger.lock().release(uid).is_some() {
            self.room.send_replace(());
        }
    }
}

/// The node, for the rules of placement.
pub(crate) fn as_host(node: &NodeView) -> Host<'_> {
    Host {
        name: &node.name,
        labels: &node.labels,
        taints: &node.taints,
        supplemental_groups_policy: node.supplemental_groups_policy,
    }
}

/// No answer in time means that the outcome is unknown.
pub(crate) async fn within<T>(limit: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
    let silent = |_| Error::Unavailable(format!("no answer within {} s", limit.as_secs()));
    tokio::time::timeout(limit, call).await.map_err(silent)?
}

/// The node's end of a backend's notifier. The backend is the node's, so the way back is weak.
pub(crate) struct Ear(pub Weak<Shared>);

impl Listener for Ear {
    fn pod_changed(&self, uid: &str) {
        if let Some(cell) = self.0.upgrade().and_then(|shared| shared.pods.get(uid)) {
            cell.hint.notify_one();
        }
    }

    fn all_pods_changed(&self) {
        let Some(shared) = self.0.upgrade() else { return };
        shared.pods.wake_all();
        shared.pods.awake().iter().for_each(|cell| cell.recovered.notify_one());
    }

    fn node_changed(&self) {
        if let Some(shared) = self.0.upgrade() {
            shared.node.refresh();
        }
    }

    fn warn(&self, uid: &str, reason: &str, message: String) {
        let Some(shared) = self.0.upgrade() else { return };
        if let Some(cell) = shared.pods.get(uid) {
            shared.recorder.warning(&Subject::pod(&cell.pod()), reason, message);
        }
    }
}
