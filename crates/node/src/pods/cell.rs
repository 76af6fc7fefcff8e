//! The meeting point of each pod's task and the rest of the node.

use std::sync::Arc;

use ferrolet_api::Json;
use ferrolet_backend::{
    PodExt, PodRef, PodUid, SEEN_ANNOTATION, SOURCE_ANNOTATION,
    api::{Pod, PodStatus},
};
use ferrolet_rules::stop::Stop;

use tokio::sync::{Notify, watch};

use crate::{metrics::PodMetrics, trace::Trace};

/// The name of the API server as a source of pods.
pub(super) const API: &str = "api";

/// The latest that is wanted of a pod. Earlier wishes are overwritten, never queued.
#[derive(Clone)]
pub(crate) struct Wish {
    /// The pod as its source last gave it. An echo of the node's own status does not replace it, so its status and its
    /// version may be older than those of `published`.
    pub pod: Arc<Pod>,
    /// The API object that holds its status: the pod itself, or a static pod's mirror.
    pub published: Option<Arc<Published>>,
    /// Whether an outdated mirror still has the name that a static pod's mirror needs.
    pub name_taken: bool,
    /// Whether its source has dropped it.
    pub removed: bool,
    /// Set if the node has chosen to stop it.
    pub eviction: Option<Box<Stop>>,
}

impl Wish {
    /// The wish that `pod` should run.
    pub fn new(pod: Arc<Pod>, published: Option<Published>) -> Self {
        Self { pod, published: published.map(Arc::new), name_taken: false, removed: false, eviction: None }
    }
}

/// The API object that holds a pod's status.
pub(crate) struct Published {
    pub uid: PodUid,
    pub version: Option<u64>,
    /// Whether its deletion has been asked for.
    pub deleting: bool,
    pub status: Option<Arc<PodStatus>>,
    /// The whole object, if it is kept anyway. Such a pod may rest.
    pub json: Option<Json>,
}

impl Published {
    pub fn of(pod: &Pod, json: Option<Json>) -> Self {
        Self {
            uid: pod.uid().into(),
            version: pod.metadata.resource_version.as_deref().and_then(|version| version.parse().ok()),
            deleting: pod.metadata.deletion_timestamp.is_some(),
            status: pod.status.clone().map(Arc::new),
            json,
        }
    }
}

/// Gives an API pod the annotations that the kubelet adds.
pub(super) fn annotate(pod: &mut Pod, seen: String) {
    let annotations = pod.metadata.annotations.get_or_insert_default();
    annotations.extend([(SOURCE_ANNOTATION.into(), API.into()), (SEEN_ANNOTATION.into(), seen)]);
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
    pub trace: Trace,
}

impl PodCell {
    pub fn new(source: &'static str, wish: Wish) -> Self {
        let (report, hint, recovered, metrics, trace) = Default::default();
        Self { id: wish.pod.to_ref(), source, wish: watch::Sender::new(wish), report, hint, recovered, metrics, trace }
    }

    pub fn pod(&self) -> Arc<Pod> {
        Arc::clone(&self.wish.borrow().pod)
    }

    /// The pod with the node's latest status, which the API server may not have yet.
    pub fn with_status(&self) -> Arc<Pod> {
        let pod = self.pod();
        let Some(status) = self.report.borrow().status.clone() else { return pod };
        restated(&pod, &status)
    }

    /// Puts the published status into an API pod, for a task that starts over as a new agent's would.
    pub fn start_over(&self) {
        self.wish.send_modify(|wish| {
            if let Some(status) =
                wish.published.as_ref().filter(|_| self.source == API).and_then(|it| it.status.as_ref())
            {
                wish.pod = restated(&wish.pod, status);
            }
        });
    }
}

fn restated(pod: &Pod, status: &PodStatus) -> Arc<Pod> {
    Arc::new(Pod { metadata: pod.metadata.clone(), spec: pod.spec.clone(), status: Some(status.clone()) })
}
