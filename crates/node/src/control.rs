//! Acting on a running node from outside its core.

use std::{sync::Arc, time::Duration};

use ferrolet_api::{Recorder, Subject};
use ferrolet_backend::api::Pod;
use ferrolet_formats::prometheus::Page;
use ferrolet_heartbeat::NodeHandle;
use ferrolet_rules::{
    stop::{Failure, Stop},
    timeline::Account,
};
use futures_util::{StreamExt, stream::BoxStream};

use crate::{shared::Shared, trace};

/// A handle on a node.
#[derive(Clone)]
pub struct NodeControl(pub(crate) Arc<Shared>);

/// One of a node's pods at one moment.
#[derive(Debug, Clone)]
pub struct PodSnapshot {
    /// The pod, with the node's latest status for it.
    pub pod: Arc<Pod>,
    /// Whether it is admitted and has not ended.
    pub active: bool,
}

impl NodeControl {
    /// The Node object's side: its view, its taints and its pressure.
    pub fn node(&self) -> &NodeHandle {
        &self.0.node
    }

    /// The node's event recorder.
    pub fn recorder(&self) -> &Recorder {
        &self.0.recorder
    }

    /// The pods that some source wants.
    pub fn pods(&self) -> Vec<PodSnapshot> {
        self.pods_where(|_| true)
    }

    /// Those of [`pods`](Self::pods) whose spec or metadata is `chosen`. The rest are not copied.
    pub fn pods_where(&self, chosen: impl Fn(&Pod) -> bool) -> Vec<PodSnapshot> {
        let wanted = self.0.pods.all().into_iter().filter(|cell| !cell.wish.borrow().removed && chosen(&cell.pod()));
        wanted
            .map(|cell| PodSnapshot { active: self.0.ledger.lock().holds(&cell.id.uid), pod: cell.with_status() })
            .collect()
    }

    /// A pod that the node has, with its status: now, and then at each change. A slow reader sees only the latest.
    pub fn follow(&self, uid: &str) -> BoxStream<'static, Arc<Pod>> {
        let Some(cell) = self.0.pods.get(uid) else { return futures_util::stream::empty().boxed() };
        let mut reports = cell.report.subscribe();
        reports.mark_changed();
        let statuses = futures_util::stream::unfold((reports, Arc::downgrade(&cell)), async |(mut reports, cell)| {
            reports.changed().await.ok()?;
            Some((cell.upgrade()?.with_status(), (reports, cell)))
        });
        statuses.boxed()
    }

    /// The pod of this name with its status, and what else the node can tell of it if it
    /// [`explains`](crate::NodeSettings::explains). Of two, it is the one that is still wanted.
    pub fn account(&self, namespace: &str, name: &str) -> Option<(Arc<Pod>, Account)> {
        let cell = self.0.pods.named(namespace, name).into_iter().min_by_key(|cell| cell.wish.borrow().removed)?;
        Some((cell.with_status(), trace::account(&cell)))
    }

    /// Stops a pod by the node's choice, within `grace` if that is shorter than its own period. It is unready at once
    /// and ends as `Failed`. This returns when its volumes are gone; dropping the future does not spare the pod.
    pub async fn evict(&self, uid: &str, failure: Failure, grace: Duration) {
        let Some(cell) = self.0.pods.get(uid) else { return };
        let mut reports = cell.report.subscribe();
        self.0.fail_pod(uid, failure, Some(grace));
        drop(cell);
        // An error means that the pod has gone altogether.
        let _ = reports.wait_for(|report| report.finished).await;
    }

    /// Counts an eviction for `/metrics`, under a signal such as `memory.available`.
    pub fn count_eviction(&self, signal: &'static str) {
        self.0.metrics.count_eviction(signal);
    }

    /// Adds what `write` writes to each answer of `/metrics`.
    pub fn add_metrics(&self, write: impl Fn(&mut Page) + Send + 'static) {
        self.0.metrics.add(Box::new(write));
    }

    /// Waits until no sandbox or container is being created, and lets none begin while the result lives. An agent that
    /// exits then leaves no call cut in half.
    pub async fn quiesce(&self) -> impl Drop + '_ {
        self.0.creating.write().await
    }
}

impl Shared {
    /// Makes a pod's task stop it as a failure.
    pub(crate) fn fail_pod(&self, uid: &str, failure: Failure, grace: Option<Duration>) {
        let Some(cell) = self.pods.get(uid) else { return };
        let pod = cell.pod();
        self.recorder.warning(&Subject::pod(&pod), &failure.reason, &failure.message);
        let mut stop = Stop::failing(&pod, failure);
        stop.grace = grace.map_or(stop.grace, |grace| grace.min(stop.grace));
        self.ledger.lock().mark_leaving(uid);
        cell.wish.send_modify(|wish| wish.eviction.get_or_insert_with(|| Box::new(stop.clone())).merge(&stop, true));
    }
}
