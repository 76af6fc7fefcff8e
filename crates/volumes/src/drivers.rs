//! The seam to volumes that a CSI driver mounts.

use std::{sync::Arc, time::Duration};

use ferrolet_backend::{
    PodUid, Result,
    api::{PersistentVolume, Pod, Volume},
    async_trait,
    stats::FsStats,
};

/// One pod's wish for a CSI volume.
#[derive(Clone, Copy)]
pub struct DriverVolume<'a> {
    /// The pod.
    pub pod: &'a Arc<Pod>,
    /// The volume as the pod declares it.
    pub volume: &'a Volume,
    /// Its persistent volume, unless it is inline.
    pub persistent: Option<&'a PersistentVolume>,
    /// Its name in the pod's directory.
    pub name: &'a str,
    /// Whether no use of it in the pod writes.
    pub read_only: bool,
}

/// Puts CSI volumes where [`HostVolumes`](crate::HostVolumes) expects them. The methods follow those of `PodStorage`.
#[async_trait]
pub trait VolumeDrivers: Send + Sync + 'static {
    /// Mounts a volume, or brings it up to date.
    async fn set_up(self: Arc<Self>, volume: DriverVolume<'_>) -> Result<()>;

    /// Whether the runtime may give the volume's files a container's SELinux label.
    fn may_relabel(&self, pod: &PodUid, volume: &str) -> bool;

    /// How soon the volume should be set up again.
    fn refresh_period(&self, pod: &PodUid, volume: &str) -> Option<Duration>;

    /// The volume's usage, if its driver tells.
    async fn usage(&self, pod: &PodUid, volume: &str) -> Result<Option<FsStats>>;

    /// Whether the pod has anything to tear down.
    fn serve(&self, pod: &PodUid) -> bool;

    /// Unmounts the pod's volumes, once no sub-path of them is mounted.
    async fn tear_down(self: Arc<Self>, pod: &PodUid) -> Result<()>;
}
