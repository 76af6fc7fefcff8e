//! What device plugins and the pod-resources API see of the node.

use std::sync::Arc;

use ferrolet_allocation::Allocation;
use ferrolet_devices::{NodeState, Pinned};
use ferrolet_node::{NodeControl, Timestamp, api::Pod};

pub struct Holdings {
    pub control: NodeControl,
    pub allocation: Arc<Allocation>,
}

impl NodeState for Holdings {
    fn active_pods(&self, chosen: &dyn Fn(&Pod) -> bool) -> Vec<Arc<Pod>> {
        self.control.pods_where(chosen).into_iter().filter(|it| it.active).map(|it| it.pod).collect()
    }

    fn created(&self) -> Option<Timestamp> {
        Some(self.control.node().object().latest()?.metadata.creation_timestamp.as_ref()?.0)
    }

    fn pinned(&self, pod: &str, container: &str) -> Pinned {
        self.allocation.pinned(pod, container)
    }

    fn pinnable(&self) -> Pinned {
        self.allocation.pinnable()
    }
}
