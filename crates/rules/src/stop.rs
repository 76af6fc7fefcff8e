//! Why a pod stops, and how long it may take.

use std::time::Duration;

use ferrolet_backend::{PodExt, api::Pod};

use crate::time::{Now, seconds};

/// A request that a pod stop for good.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stop {
    /// How long its containers have to exit.
    pub grace: Duration,
    /// Set if the node itself chose this. The pod is then unready at once, and ends as `Failed`.
    pub failure: Option<Failure>,
    /// Whether nobody wants the pod any more, so that its ended runs and their logs go too.
    pub forget: bool,
}

/// The node's reason for failing a pod.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failure {
    /// The reason in the pod's status and event, such as `Evicted`.
    pub reason: String,
    /// The message there.
    pub message: String,
    /// Whether the cause lies with the node, so that the pod gets the condition `DisruptionTarget`.
    pub disruption: bool,
}

impl Failure {
    /// The reason of an eviction, after which the pod's runs are removed to free their disk space.
    pub const EVICTED: &str = "Evicted";

    /// A failure that the pod brought on itself.
    pub fn new(reason: impl Into<String>, message: impl Into<String>) -> Self {
        Self { reason: reason.into(), message: message.into(), disruption: false }
    }

    /// The failure of a pod that has outlived `activeDeadlineSeconds`.
    pub fn deadline_exceeded() -> Self {
        Self::new("DeadlineExceeded", "Pod was active on the node longer than the specified deadline")
    }
}

impl Stop {
    /// A stop within the pod's own grace period.
    pub fn of(pod: &Pod) -> Self {
        let grace = pod.metadata.deletion_grace_period_seconds.or(pod.spec().termination_grace_period_seconds);
        Self { grace: seconds(grace.unwrap_or(30)), failure: None, forget: false }
    }

    /// A stop by the node's choice, within the pod's own grace period.
    pub fn failing(pod: &Pod, failure: Failure) -> Self {
        Self { failure: Some(failure), ..Self::of(pod) }
    }

    /// Folds in a later request. The first failure stands, and one is only taken while `open` holds.
    pub fn merge(&mut self, later: &Self, open: bool) {
        self.grace = self.grace.min(later.grace);
        self.forget |= later.forget;
        if open && self.failure.is_none() {
            self.failure.clone_from(&later.failure);
        }
    }
}

/// How long a pod that started at `start` has until its `activeDeadlineSeconds`, if it has any.
pub fn time_to_deadline(pod: &Pod, start: ferrolet_backend::Timestamp, now: Now) -> Option<Duration> {
    Some(seconds(pod.spec().active_deadline_seconds?).saturating_sub(now.since(start)))
}
