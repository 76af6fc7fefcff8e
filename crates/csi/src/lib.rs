//! Volumes that CSI drivers provide.
//!
//! A pod's volume is entered in the [`book`], waits for its driver and its attachment, and is then staged and published.
//! Each step is recorded on the disk before it is taken, as the stock kubelet records it, so the disk alone says what may
//! be mounted. The book is read back from there at each start, and the Node's `volumesInUse` follows the book.
//!
//! Work on one volume takes turns, and work on different volumes shares nothing that waits. A call that changes a mount
//! runs to its end, even if its pod is deleted meanwhile.

pub mod api;
mod book;
mod csi_node;
mod disk;
mod drivers;
mod expand;
mod in_use;
mod inputs;
mod selinux;
mod set_up;
mod spec;
mod tear_down;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::{Arc, OnceLock},
    time::Duration,
};

use ferrolet_api::{Client, Recorder};
use ferrolet_backend::{PodUid, Result, Timestamp, async_trait, stats::FsStats};
use ferrolet_grpc::Socket;
use ferrolet_heartbeat::NodeHandle;
use ferrolet_plugins::{Registry, Roster};
use ferrolet_storage::Turns;
use ferrolet_volumes::{DriverVolume, VolumeDrivers};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{
    api::{Ability, CALL_LIMIT, NodeGetVolumeStatsRequest, Unit},
    book::Book,
    disk::Disk,
    drivers::Registrar,
    set_up::Published,
};

/// How often a volume is published again or checked for growth, if its driver wants that. A node may not watch claims.
const REFRESH_PERIOD: Duration = Duration::from_secs(60);

/// A node's CSI volumes and drivers.
pub struct Csi {
    client: Client,
    node_name: String,
    disk: Disk,
    drivers: Roster<Socket>,
    book: watch::Sender<Book>,
    /// The volumes that the Node is known to list both as in use and as attached.
    usable: watch::Sender<BTreeSet<String>>,
    /// By pod, and the pod's name for the volume.
    published: Mutex<BTreeMap<(PodUid, String), Arc<Published>>>,
    turns: Turns,
    recorder: OnceLock<Recorder>,
}

impl Csi {
    /// Reads what is mounted under the agent's root directory. This blocks.
    pub fn new(client: Client, node_name: &str, root: &Path) -> Result<Arc<Self>> {
        let disk = Disk::new(root)?;
        Ok(Arc::new(Self {
            client,
            node_name: node_name.to_owned(),
            book: watch::Sender::new(disk.recover()?),
            disk,
            drivers: Roster::default(),
            usable: watch::Sender::default(),
            published: Mutex::default(),
            turns: Turns::default(),
            recorder: OnceLock::new(),
        }))
    }

    /// Takes drivers from `plugins`, and keeps the Node and the CSINode true from now on.
    pub fn start(self: Arc<Self>, node: &NodeHandle, recorder: &Recorder, plugins: &mut Registry) {
        self.recorder.get_or_init(|| recorder.clone());
        let registrar = Arc::new(Registrar::new(self.clone(), node.clone()));
        plugins.handle("CSIPlugin", registrar.clone());
        tokio::spawn(csi_node::keep_true(registrar));
        let left_staged = self.book.borrow().unused();
        left_staged.into_iter().for_each(|id| self.retire(id));
        tokio::spawn(in_use::keep_true(self, node.clone()));
    }

    fn published(&self, pod: &PodUid, volume: &str) -> Option<Arc<Published>> {
        self.published.lock().get(&(pod.clone(), volume.to_owned())).cloned()
    }
}

#[async_trait]
impl VolumeDrivers for Csi {
    async fn set_up(self: Arc<Self>, volume: DriverVolume<'_>) -> Result<()> {
        self.provide(volume).await
    }

    fn may_relabel(&self, pod: &PodUid, volume: &str) -> bool {
        self.published(pod, volume).is_some_and(|published| published.relabel)
    }

    fn refresh_period(&self, pod: &PodUid, volume: &str) -> Option<Duration> {
        let published = self.published(pod, volume)?;
        (published.order.policy.requires_republish || published.can_grow()).then_some(REFRESH_PERIOD)
    }

    async fn usage(&self, pod: &PodUid, volume: &str) -> Result<Option<FsStats>> {
        let published = self.published(pod, volume).filter(|it| it.abilities.has(Ability::GetVolumeStats));
        let Some(order) = published.as_ref().map(|published| &published.order) else { return Ok(None) };
        let Some(driver) = self.drivers.get(&order.spec.id.driver) else { return Ok(None) };
        let request = NodeGetVolumeStatsRequest {
            volume_id: order.spec.id.handle.clone(),
            volume_path: order.place.target_text(),
        };
        let mut stats = FsStats { time: Timestamp::now(), ..FsStats::default() };
        for usage in driver.call(request, CALL_LIMIT).await?.usage {
            let figures = [usage.available, usage.total, usage.used].map(|figure| figure.try_into().ok());
            match usage.unit() {
                Unit::Bytes => [stats.available_bytes, stats.capacity_bytes, stats.used_bytes] = figures,
                Unit::Inodes => [stats.inodes_free, stats.inodes, stats.inodes_used] = figures,
                Unit::None => {}
            }
        }
        Ok(Some(stats))
    }

    fn serve(&self, pod: &PodUid) -> bool {
        !self.book.borrow().of_pod(pod).is_empty()
    }

    async fn tear_down(self: Arc<Self>, pod: &PodUid) -> Result<()> {
        self.withdraw(pod).await
    }
}
