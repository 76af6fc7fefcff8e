//! What is left of the machine's memory, disks and process ids, and the wait for memory to run short.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use ferrolet_storage::{During, Result, blocking};
use tokio::time::{sleep, timeout};

use crate::{
    Enforcement, Host,
    cgroups::MemoryEvents,
    machine::{self, Disk, Supply},
};

/// The bytes a second for which a poll of memory is in time. One thread touches new pages at about this rate.
const FASTEST_GROWTH: f64 = (1 << 30) as f64;
const SHORTEST_POLL: Duration = Duration::from_millis(25);
const LONGEST_POLL: Duration = Duration::from_secs(10);
/// Cgroup v1 counts usage, and compares it with thresholds, in batches for each processor.
const COUNTER_SLACK: i64 = 8 << 20;

/// What a node has a pressure condition for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resource {
    /// Memory.
    Memory,
    /// Space and inodes.
    Disk,
    /// Process ids.
    Pids,
}

/// Something that can run short.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Signal {
    /// `memory.available`.
    Memory,
    /// `allocatableMemory.available`.
    PodsMemory,
    /// `nodefs.available`.
    NodeBytes,
    /// `nodefs.inodesFree`.
    NodeInodes,
    /// `imagefs.available`.
    ImageBytes,
    /// `imagefs.inodesFree`.
    ImageInodes,
    /// `pid.available`.
    Pids,
}

impl Signal {
    /// Its name in the kubelet's settings and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory.available",
            Self::PodsMemory => "allocatableMemory.available",
            Self::NodeBytes => "nodefs.available",
            Self::NodeInodes => "nodefs.inodesFree",
            Self::ImageBytes => "imagefs.available",
            Self::ImageInodes => "imagefs.inodesFree",
            Self::Pids => "pid.available",
        }
    }

    /// The resource that it is a signal of.
    pub fn resource(self) -> Resource {
        match self {
            Self::Memory | Self::PodsMemory => Resource::Memory,
            Self::NodeBytes | Self::NodeInodes | Self::ImageBytes | Self::ImageInodes => Resource::Disk,
            Self::Pids => Resource::Pids,
        }
    }
}

/// What is left of one resource, at one moment.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Readings {
    /// By signal.
    pub supplies: Vec<(Signal, Supply)>,
    /// For disks, whether images and writable layers are on another file system than the agent's directory.
    pub images_apart: bool,
}

impl Readings {
    /// One of the readings. What has no fixed capacity has none, and never runs short.
    pub fn of(&self, signal: Signal) -> Option<Supply> {
        self.supplies.iter().find(|(own, supply)| *own == signal && supply.capacity > 0).map(|(_, supply)| *supply)
    }
}

/// Measures the machine for a runtime.
#[derive(Debug, Clone)]
pub struct Sensors {
    /// The machine.
    pub host: Arc<Host>,
    /// Its pods' cgroups.
    pub enforcement: Arc<Enforcement>,
    /// Where the runtime keeps its images.
    pub images: PathBuf,
}

impl Sensors {
    /// Reads each signal of a resource.
    pub async fn read(self, resource: Resource) -> Result<Readings> {
        blocking(move || match resource {
            Resource::Memory => self.memory(),
            Resource::Disk => self.disks(),
            Resource::Pids => {
                let supply = left(self.enforcement.policy.size.pids, machine::process_count()?);
                Ok(Readings { supplies: vec![(Signal::Pids, supply)], images_apart: false })
            }
        })
        .await
    }

    /// Waits until less than `floor` is left by a memory signal.
    ///
    /// The working set is no more than the usage, so on cgroup v1 nothing is done until the kernel says that the usage
    /// is high enough. From there on, and on v2, which has no such threshold, it is polled: sooner the smaller the
    /// margin, and sooner still when the kernel reports that it is reclaiming.
    pub async fn memory_below(self, signal: Signal, floor: i64) -> Result<()> {
        let Some((cgroup, capacity)) = self.memory_pool(signal) else { return std::future::pending().await };
        let (cgroup, most) = (Arc::<str>::from(cgroup), capacity.saturating_sub(floor));
        let threshold = most.saturating_sub(COUNTER_SLACK).max(0);
        let events = MemoryEvents::open(&self.host.cgroups, &cgroup, threshold).await;
        loop {
            let (host, cgroup) = (self.host.clone(), cgroup.clone());
            let (usage, working_set) = blocking(move || host.cgroups.usage_and_working_set(&cgroup)).await?;
            if working_set > most {
                return Ok(());
            }
            if events.has_threshold() && usage < threshold - COUNTER_SLACK {
                events.next().await;
                continue;
            }
            let pause = Duration::from_secs_f64((most - working_set) as f64 / FASTEST_GROWTH).min(LONGEST_POLL);
            // A cgroup that is full of cache reclaims all the time, so even its reports are paced.
            let least = (pause / 4).max(SHORTEST_POLL);
            sleep(least).await;
            let _ = timeout(pause.saturating_sub(least), events.next()).await;
        }
    }

    /// Limits all pods together to what is allocatable.
    pub async fn limit_pods(self) -> Result<()> {
        blocking(move || {
            let Enforcement { cgroups, policy } = &*self.enforcement;
            cgroups.as_ref().map_or(Ok(()), |cgroups| cgroups.limit(&policy.node(&self.host.settings.reserved)))
        })
        .await
    }

    /// The cgroup that a memory signal measures, and how much it may have.
    fn memory_pool(&self, signal: Signal) -> Option<(String, i64)> {
        let Enforcement { cgroups, policy } = &*self.enforcement;
        match signal {
            Signal::PodsMemory => Some((cgroups.as_ref()?.top(), policy.node(&self.host.settings.reserved).memory?)),
            _ => Some(("/".into(), policy.size.memory)),
        }
    }

    fn memory(&self) -> Result<Readings> {
        let mut readings = Readings::default();
        for signal in [Signal::Memory, Signal::PodsMemory] {
            if let Some((cgroup, capacity)) = self.memory_pool(signal) {
                readings.supplies.push((signal, left(capacity, self.host.cgroups.working_set(&cgroup)?)));
            }
        }
        Ok(readings)
    }

    fn disks(&self) -> Result<Readings> {
        let root = &self.host.settings.root_dir;
        let device = |path: &Path| path.metadata().map(|directory| directory.dev()).during("inspect", path);
        let (node, images) = (Disk::read(root)?, Disk::read(&self.images)?);
        let supplies = vec![
            (Signal::NodeBytes, node.bytes),
            (Signal::NodeInodes, node.inodes),
            (Signal::ImageBytes, images.bytes),
            (Signal::ImageInodes, images.inodes),
        ];
        Ok(Readings { supplies, images_apart: device(root)? != device(&self.images)? })
    }
}

fn left(capacity: i64, used: i64) -> Supply {
    Supply { capacity, available: (capacity - used).max(0) }
}

#[cfg(test)]
mod tests {
    use std::{fs, pin::pin};

    use super::*;
    use crate::{HostSettings, cgroups::CgroupDriver, machine::Size};

    #[tokio::test(start_paused = true)]
    async fn on_cgroup_v2_the_pods_memory_is_read_and_its_fall_is_noticed() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name: &str| directory.path().join(name);
        fs::write(path("cgroup.controllers"), "cpu memory").unwrap();
        fs::write(path("memory.stat"), "anon 1\nfile 1\ninactive_file 0\n").unwrap();
        let reserved = [("memory".into(), Size::read().unwrap().memory - 1000)].into();
        let settings = HostSettings { root_dir: path("root"), cgroup_mount: path(""), reserved, ..Default::default() };
        let host = Arc::new(Host::new(settings).unwrap());
        let enforcement = Arc::new(host.enforce(CgroupDriver::Cgroupfs).unwrap());
        let sensors = Sensors { host, enforcement, images: path("") };
        let set = |name: &str, content: &str| {
            fs::write(path("draft"), content).unwrap();
            fs::rename(path("draft"), path("kubepods").join(name)).unwrap();
        };
        set("memory.current", "990");
        set("memory.stat", "inactive_file 90\n");

        let readings = sensors.clone().read(Resource::Memory).await.unwrap();
        assert_eq!(readings.of(Signal::PodsMemory), Some(Supply { capacity: 1000, available: 100 }));
        assert!(!sensors.clone().read(Resource::Disk).await.unwrap().images_apart);

        let mut below = pin!(sensors.memory_below(Signal::PodsMemory, 100));
        assert!(timeout(Duration::from_secs(1), &mut below).await.is_err());
        set("memory.stat", "inactive_file 89\n");
        timeout(2 * SHORTEST_POLL, below).await.unwrap().unwrap();
    }
}
