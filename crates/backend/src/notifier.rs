//! How a backend wakes its node.

use std::sync::Arc;

/// Receives what a [`Notifier`] is told. The node implements it, and so can a test of a backend.
pub trait Listener: Send + Sync + 'static {
    /// See [`Notifier::pod_changed`].
    fn pod_changed(&self, uid: &str);
    /// See [`Notifier::all_pods_changed`].
    fn all_pods_changed(&self);
    /// See [`Notifier::node_changed`].
    fn node_changed(&self);
    /// See [`Notifier::warn`].
    fn warn(&self, uid: &str, reason: &str, message: String);
}

/// A backend's line to its node. A change is a hint that carries no data: the node reads the facts again. No call
/// blocks, and any thread may make one.
#[derive(Clone)]
pub struct Notifier(Arc<dyn Listener>);

impl Notifier {
    /// A notifier that tells `listener`.
    pub fn new(listener: Arc<dyn Listener>) -> Self {
        Self(listener)
    }

    /// Something about this pod changed, such as the exit of a container.
    pub fn pod_changed(&self, uid: &str) {
        self.0.pod_changed(uid);
    }

    /// Changes may have been missed, as after an outage.
    pub fn all_pods_changed(&self) {
        self.0.all_pods_changed();
    }

    /// The node's description or health changed, and should be published now.
    pub fn node_changed(&self) {
        self.0.node_changed();
    }

    /// Records a warning event on the pod.
    pub fn warn(&self, uid: &str, reason: &str, message: impl Into<String>) {
        self.0.warn(uid, reason, message.into());
    }
}
