//! The core's side of housekeeping.

use std::{sync::Arc, time::Duration};

use ferrolet_backend::{Pressure, api::Pod, async_trait};
use ferrolet_node::{Failure, NodeControl, Subject};
use ferrolet_rules::status::is_terminal;

use crate::Tenants;

/// The pods of a running node.
pub struct NodeTenants {
    node: NodeControl,
    subject: Subject,
}

impl NodeTenants {
    /// Those of the node that has this name.
    pub fn new(node: NodeControl, name: &str) -> Self {
        Self { node, subject: Subject::node(name) }
    }
}

#[async_trait]
impl Tenants for NodeTenants {
    fn active(&self, wanted: fn(&Pod) -> bool) -> Vec<Arc<Pod>> {
        self.node.pods_where(wanted).into_iter().filter(|it| it.active).map(|it| it.pod).collect()
    }

    fn ended(&self) -> Vec<Arc<Pod>> {
        let inactive = self.node.pods().into_iter().filter(|it| !it.active).map(|it| it.pod);
        inactive.filter(|pod| pod.status.as_ref().is_some_and(is_terminal)).collect()
    }

    async fn evict(&self, uid: &str, failure: Failure, grace: Duration) {
        self.node.evict(uid, failure, grace).await;
    }

    fn count_eviction(&self, signal: &'static str) {
        self.node.count_eviction(signal);
    }

    fn set_pressure(&self, pressure: Pressure) {
        self.node.node().set_pressure(pressure);
    }

    fn inform(&self, reason: &str, message: String) {
        self.node.recorder().normal(&self.subject, reason, message);
    }

    fn warn(&self, reason: &str, message: String) {
        self.node.recorder().warning(&self.subject, reason, message);
    }
}
