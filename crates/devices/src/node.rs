//! What is asked of the rest of the node, and what it is told.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering},
};

use ferrolet_backend::{
    Error, Notifier, PodExt, Timestamp,
    api::{ContainerStateRunning, Pod},
};
use ferrolet_rules::status::container_statuses;
use ferrolet_topology::{CpuSet, NumaMask};

/// The node's pods, and their CPUs and memory.
pub trait NodeState: Send + Sync + 'static {
    /// The `chosen` pods that are admitted and have not ended, each with the node's latest status for it.
    fn active_pods(&self, chosen: &dyn Fn(&Pod) -> bool) -> Vec<Arc<Pod>>;
    /// When the Node object was made, once that is known.
    fn created(&self) -> Option<Timestamp>;
    /// What one container has to itself.
    fn pinned(&self, pod: &str, container: &str) -> Pinned;
    /// All that containers could have to themselves.
    fn pinnable(&self) -> Pinned;
}

/// CPUs and memory that are not shared.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Pinned {
    /// The CPUs.
    pub cpus: CpuSet,
    /// The memory and huge pages.
    pub memory: Vec<MemoryBlock>,
}

/// An amount of memory on certain NUMA nodes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MemoryBlock {
    /// `memory`, or a size of huge pages such as `hugepages-2Mi`.
    pub resource: String,
    /// How much.
    pub bytes: u64,
    /// Where.
    pub nodes: NumaMask,
}

#[derive(Default)]
pub(crate) struct Node {
    pub state: OnceLock<Arc<dyn NodeState>>,
    pub notifier: OnceLock<Notifier>,
    /// Whether a pod has been told to wait since the last wake-up.
    awaited: AtomicBool,
}

impl Node {
    pub fn active_pods(&self, chosen: &dyn Fn(&Pod) -> bool) -> Vec<Arc<Pod>> {
        self.state.get().map(|state| state.active_pods(chosen)).unwrap_or_default()
    }

    pub fn created(&self) -> Option<Timestamp> {
        self.state.get()?.created()
    }

    /// Whether any container of the pod runs. The pod's own status can be from before a reboot.
    pub fn is_running(&self, pod: &Pod) -> bool {
        self.active_pods(&|other| other.uid() == pod.uid()).iter().any(|pod| running(pod).next().is_some())
    }

    /// An error that [`wake_waiting`](Self::wake_waiting) cuts short.
    pub fn wait(&self, reason: &'static str, message: String) -> Error {
        self.awaited.store(true, Ordering::Relaxed);
        Error::waiting(reason, message)
    }

    pub fn wake_waiting(&self) {
        if let Some(notifier) = self.notifier.get()
            && self.awaited.swap(false, Ordering::Relaxed)
        {
            notifier.all_pods_changed();
        }
    }

    pub fn capacity_changed(&self) {
        if let Some(notifier) = self.notifier.get() {
            notifier.node_changed();
        }
    }
}

/// The containers that a pod's status shows as running, by name.
pub(crate) fn running(pod: &Pod) -> impl Iterator<Item = (&str, &ContainerStateRunning)> {
    let statuses = pod.status.iter().flat_map(container_statuses);
    statuses.filter_map(|status| Some((status.name.as_str(), status.state.as_ref()?.running.as_ref()?)))
}
