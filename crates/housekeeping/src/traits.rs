//! What housekeeping needs of the node and of its runtime.

use std::{sync::Arc, time::Duration};

use ferrolet_backend::{ContainerId, ContainerRuntime, PodUid, Pressure, Result, api::Pod, async_trait};
use ferrolet_linux::pressure::{Readings, Resource, Signal};
use ferrolet_rules::stop::Failure;
use tokio::time::Instant;

use crate::LiveLogs;

/// The node's core.
#[async_trait]
pub trait Tenants: Send + Sync {
    /// The pods that are admitted, have not ended, and whose spec is `wanted`, each with its latest status.
    fn active(&self, wanted: fn(&Pod) -> bool) -> Vec<Arc<Pod>>;

    /// The pods that have ended and have not been deleted.
    fn ended(&self) -> Vec<Arc<Pod>>;

    /// Fails a pod within `grace`, and returns when it has given back its processes and volumes. A later call can
    /// shorten the grace. Dropping the future does not spare the pod.
    async fn evict(&self, uid: &str, failure: Failure, grace: Duration);

    /// Counts an eviction in the metrics, by the kubelet's name for its signal.
    fn count_eviction(&self, signal: &'static str);

    /// Publishes the pressure conditions.
    fn set_pressure(&self, pressure: Pressure);

    /// Records a normal event about the node.
    fn inform(&self, reason: &str, message: String);

    /// Records a warning about the node.
    fn warn(&self, reason: &str, message: String);
}

/// A runtime on a real machine.
pub trait Runtime: ContainerRuntime + Machine + Store + Logs {}

impl<T: ContainerRuntime + Machine + Store + Logs> Runtime for T {}

/// The machine as a whole. [`Sensors`](ferrolet_linux::pressure::Sensors) have the answers.
#[async_trait]
pub trait Machine: Send + Sync {
    /// What is left now by each signal of one resource.
    async fn read(&self, resource: Resource) -> Result<Readings>;

    /// Waits until a memory signal has fallen below `floor`.
    async fn memory_below(&self, signal: Signal, floor: i64) -> Result<()>;

    /// Limits all pods together to what is allocatable.
    async fn limit_pods(&self) -> Result<()>;
}

/// What the runtime keeps on disk.
#[async_trait]
pub trait Store: Send + Sync {
    /// Every image.
    async fn images(&self) -> Result<Vec<StoredImage>>;

    /// Removes an image under all its names.
    async fn remove_image(&self, id: &str) -> Result<()>;

    /// Measures these pods' files now, so that the stats that follow are not a round old.
    async fn measure_disks(&self, pods: &[PodUid]);

    /// Removes what the core cannot know of: whatever has ended and belongs to no pod, and logs and links whose
    /// containers have gone.
    async fn remove_leftovers(&self) -> Result<()>;
}

/// One of the runtime's images.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StoredImage {
    /// The runtime's name for its content.
    pub id: String,
    /// Its size in bytes.
    pub size: u64,
    /// Whether the runtime pins it, or a container, running or not, was made from it.
    pub in_use: bool,
    /// When the node last pulled it or looked it up for a container.
    pub asked_for: Option<Instant>,
}

/// The runtime as the writer of containers' logs.
#[async_trait]
pub trait Logs: Send + Sync {
    /// The logs that are being written.
    fn live_logs(&self) -> &LiveLogs;

    /// Makes a running container's log anew at its path, and writes there from now on.
    async fn reopen_log(&self, id: &ContainerId) -> Result<()>;
}
