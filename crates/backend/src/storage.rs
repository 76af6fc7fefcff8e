//! Where a runtime keeps its pods' volumes. The node works out what they hold; storage puts that in place.

use std::{fmt, sync::Arc, time::Duration};

use bytes::Bytes;

use crate::{
    BlockDevice, Error, Mount, OrEmpty, PodUid, Result,
    api::{Container, PersistentVolume, Pod, Volume},
    async_trait,
    stats::FsStats,
};

/// One file of a ConfigMap, Secret, downward API or projected volume.
#[derive(Clone, PartialEq, Eq)]
pub struct VolumeFile {
    /// Relative to the volume.
    pub path: String,
    /// The content.
    pub data: Bytes,
    /// The permission bits, before any `fsGroup`.
    pub mode: u32,
    /// The user who must own it, as for a token in a pod that runs as one user.
    pub owner: Option<i64>,
}

impl fmt::Debug for VolumeFile {
    /// The content may be a secret.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("VolumeFile").field("path", &self.path).field("mode", &self.mode).finish_non_exhaustive()
    }
}

/// What the API server knows about a volume beyond the pod's own words.
#[derive(Debug, Clone, PartialEq)]
pub enum VolumeContent {
    /// Nothing, as for `emptyDir` and `hostPath`.
    Declared,
    /// All of its files.
    Files(Vec<VolumeFile>),
    /// The persistent volume that its claim is bound to, or the CSI volume that stands for an in-tree cloud disk.
    Claimed(Arc<PersistentVolume>),
}

/// The volumes of a node's pods. Calls for one pod may overlap, and one that is dropped may still be at work: a
/// tear-down waits for whatever else is being done for its pod.
#[async_trait]
pub trait PodStorage: Send + Sync + 'static {
    /// Makes a volume ready, or brings its files up to date. A volume that containers may hold is never made anew.
    async fn set_up(&self, pod: &Arc<Pod>, volume: &Volume, content: VolumeContent) -> Result<()>;

    /// Prepares a container's mounts, in its order, once their volumes are set up. `sub_paths` is
    /// [`Process::sub_paths`](crate::Process::sub_paths).
    async fn mounts(&self, pod: &Arc<Pod>, container: &Container, sub_paths: &[String]) -> Result<Vec<Mount>>;

    /// A container's `volumeDevices`, once their volumes are set up.
    fn devices(&self, _pod: &Pod, container: &Container) -> Result<Vec<BlockDevice>> {
        match container.volume_devices.or_empty() {
            [] => Ok(Vec::new()),
            _ => Err(Error::waiting("CreateContainerConfigError", "this node has no block volumes")),
        }
    }

    /// How soon a volume that is set up should be set up again, for changes that no watch can see.
    fn refresh_period(&self, _pod: &PodUid, _volume: &str) -> Option<Duration> {
        None
    }

    /// A volume's usage, if it has a driver that tells.
    async fn usage(&self, _pod: &PodUid, _volume: &str) -> Result<Option<FsStats>> {
        Ok(None)
    }

    /// Removes the volumes of a pod that has stopped, knowing only what is on the disk.
    async fn tear_down(&self, pod: &PodUid) -> Result<()>;

    /// Removes all that is left of a pod, volumes included.
    async fn remove(&self, pod: &PodUid) -> Result<()>;

    /// The pods of which anything is left.
    async fn pods(&self) -> Result<Vec<PodUid>>;
}
