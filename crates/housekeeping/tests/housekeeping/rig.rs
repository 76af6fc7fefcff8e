//! A node and its runtime in one, which writes down what is done to it.

use std::{collections::HashMap, fs::File, path::PathBuf, sync::Arc, time::Duration};

use ferrolet_backend::{
    ContainerFacts, ContainerId, ContainerRuntime, ContainerSpec, ContainerState, Error, Exit, HeldPod, NodeBackend,
    NodeDescription, PodExt, PodFacts, PodRef, PodUid, Pressure, Result, Timestamp,
    api::Pod,
    async_trait,
    stats::{Detail, FsStats, MemoryStats, PodStats, Summary, VolumeStats},
};
use ferrolet_formats::Quantity;
use ferrolet_housekeeping::*;
use ferrolet_linux::{
    machine::Supply,
    pressure::{Readings, Resource, Signal},
};
use ferrolet_rules::stop::Failure;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

pub const SECOND: Duration = Duration::from_secs(1);
/// How much there is of everything.
const CAPACITY: i64 = 1000;

#[derive(Default)]
pub struct World {
    /// What each pod uses, of memory and of its volume `v` alike.
    pub pods: Vec<(Arc<Pod>, i64)>,
    pub ended: Vec<Arc<Pod>>,
    pub images: Vec<StoredImage>,
    /// Evicted pods never go.
    pub stuck: bool,
    pub refuses_reopen: bool,
    pub hangs_on_disks: bool,
    /// How long the removal of an image takes.
    pub removal_time: Duration,
}

pub struct Rig {
    pub world: watch::Sender<World>,
    pub live: LiveLogs,
    pub log_paths: Mutex<HashMap<ContainerId, PathBuf>>,
    pub measurements: Mutex<Vec<String>>,
    journal: Mutex<Vec<String>>,
    start: Instant,
}

pub fn settings(thresholds: &[(Signal, i64, Option<Duration>)]) -> Settings {
    let threshold = |&(signal, minimum, patience): &_| Threshold {
        signal,
        minimum: Level::Amount(Quantity::decimal(minimum)),
        patience,
        min_reclaim: None,
    };
    let thresholds = thresholds.iter().map(threshold).collect();
    Settings {
        eviction: EvictionSettings { thresholds, soft_grace: None, transition: 30 * SECOND, storage_limits: true },
        images: ImagePolicy { high_percent: 100, low_percent: 80, min_age: Duration::ZERO, max_age: None },
        logs: None,
        enforce_allocatable: false,
    }
}

pub fn pod(name: &str, priority: i32, empty_dir: Value) -> Arc<Pod> {
    let spec = json!({"priority": priority, "containers": [], "volumes": [{"name": "v", "emptyDir": empty_dir}]});
    serde_json::from_value(json!({"metadata": {"uid": name}, "spec": spec})).expect("a valid pod")
}

pub fn image(id: &str, size: u64, in_use: bool) -> StoredImage {
    StoredImage { id: id.into(), size, in_use, asked_for: None }
}

impl Rig {
    /// Pods by name, priority and use.
    pub fn new(pods: &[(&str, i32, i64)]) -> Self {
        let pods = pods.iter().map(|(name, priority, used)| (pod(name, *priority, json!({})), *used)).collect();
        let (live, log_paths, measurements, journal) = Default::default();
        let world = watch::Sender::new(World { pods, ..World::default() });
        Self { world, live, log_paths, measurements, journal, start: Instant::now() }
    }

    /// Keeps house while `script` runs, and gives what was done, each line with its second.
    pub async fn play(&self, settings: &Settings, shown: Pressure, script: impl Future<Output = ()>) -> Vec<String> {
        tokio::select! {
            biased;
            () = run(settings, self, self, shown) => unreachable!("housekeeping never ends"),
            () = script => std::mem::take(&mut self.journal.lock()),
        }
    }

    pub fn set_use(&self, name: &str, used: i64) {
        self.world
            .send_modify(|world| world.pods.iter_mut().filter(|it| it.0.uid() == name).for_each(|it| it.1 = used));
    }

    fn note(&self, what: String) {
        self.journal.lock().push(format!("{} {what}", self.start.elapsed().as_secs()));
    }

    fn end(&self, uid: &str) {
        self.world.send_if_modified(|world| {
            world.pods.retain(|(pod, _)| world.stuck || pod.uid() != uid);
            true
        });
    }
}

impl World {
    fn left(&self, signal: Signal) -> i64 {
        let images = self.images.iter().filter(|_| signal != Signal::Memory).map(|image| image.size.cast_signed());
        CAPACITY - self.pods.iter().map(|(_, used)| *used).chain(images).sum::<i64>()
    }
}

#[async_trait]
impl Tenants for Rig {
    fn active(&self, wanted: fn(&Pod) -> bool) -> Vec<Arc<Pod>> {
        self.world.borrow().pods.iter().map(|(pod, _)| pod.clone()).filter(|pod| wanted(pod)).collect()
    }

    fn ended(&self) -> Vec<Arc<Pod>> {
        self.world.borrow().ended.clone()
    }

    /// Every pod takes all of its grace period, and has 20 seconds of its own.
    async fn evict(&self, uid: &str, _: Failure, grace: Duration) {
        let (grace, mut world) = (grace.min(20 * SECOND), self.world.subscribe());
        self.note(format!("evict {uid} in {}", grace.as_secs()));
        let has_gone = |world: &World| world.pods.iter().all(|(pod, _)| pod.uid() != uid);
        if timeout(grace, world.wait_for(has_gone)).await.is_err() {
            self.end(uid);
        }
        drop(world.wait_for(has_gone).await);
    }

    fn count_eviction(&self, _: &'static str) {}

    fn set_pressure(&self, pressure: Pressure) {
        self.note(format!("memory {} disk {}", pressure.memory, pressure.disk));
    }

    fn inform(&self, reason: &str, _: String) {
        self.note(reason.into());
    }

    fn warn(&self, reason: &str, _: String) {
        self.note(reason.into());
    }
}

#[async_trait]
impl Machine for Rig {
    async fn read(&self, resource: Resource) -> Result<Readings> {
        if resource == Resource::Disk && self.world.borrow().hangs_on_disks {
            sleep(Duration::MAX).await;
        }
        let supply = |signal| (signal, Supply { capacity: CAPACITY, available: self.world.borrow().left(signal) });
        Ok(Readings {
            supplies: [Signal::Memory, Signal::NodeBytes, Signal::ImageBytes].map(supply).into(),
            images_apart: false,
        })
    }

    async fn memory_below(&self, signal: Signal, floor: i64) -> Result<()> {
        self.world.subscribe().wait_for(|world| world.left(signal) < floor).await.map(drop).map_err(Error::failed)
    }

    /// As cgroup v1, with a limit of half the machine.
    async fn limit_pods(&self) -> Result<()> {
        if self.world.borrow().left(Signal::Memory) < CAPACITY / 2 { Err(Error::failed("busy")) } else { Ok(()) }
    }
}

#[async_trait]
impl Store for Rig {
    async fn images(&self) -> Result<Vec<StoredImage>> {
        Ok(self.world.borrow().images.clone())
    }

    async fn remove_image(&self, id: &str) -> Result<()> {
        if id == "locked" {
            return Err(Error::failed("it is locked"));
        }
        self.note(format!("remove image {id}"));
        self.world.send_modify(|world| world.images.retain(|image| image.id != id));
        let removal_time = self.world.borrow().removal_time;
        if !removal_time.is_zero() {
            sleep(removal_time).await;
        }
        Ok(())
    }

    async fn measure_disks(&self, _: &[PodUid]) {}

    async fn remove_leftovers(&self) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl Logs for Rig {
    fn live_logs(&self) -> &LiveLogs {
        &self.live
    }

    async fn reopen_log(&self, id: &ContainerId) -> Result<()> {
        self.note("reopen".into());
        if self.world.borrow().refuses_reopen {
            return Err(Error::failed("the container is not running"));
        }
        Ok(File::create(&self.log_paths.lock()[id]).map(drop)?)
    }
}

#[async_trait]
impl NodeBackend for Rig {
    async fn describe(&self) -> Result<NodeDescription> {
        Err(Error::Unsupported)
    }

    async fn stats(&self, pods: &[Arc<Pod>], _: Detail) -> Result<Summary> {
        self.measurements.lock().extend(pods.iter().map(|pod| pod.uid().to_owned()));
        let stats = |(pod, used): &(Arc<Pod>, i64)| {
            let fs = FsStats { used_bytes: Some(used.cast_unsigned()), ..FsStats::default() };
            PodStats {
                pod_ref: pod.to_ref(),
                memory: Some(MemoryStats::used(Timestamp::UNIX_EPOCH, used.cast_unsigned())),
                volumes: vec![VolumeStats { name: "v".into(), fs, ..VolumeStats::default() }],
                ..PodStats::default()
            }
        };
        Ok(Summary { pods: self.world.borrow().pods.iter().map(stats).collect(), ..Summary::default() })
    }
}

/// Each pod has one container, whose id is the pod's.
#[async_trait]
impl ContainerRuntime for Rig {
    async fn start(&self, _: &ContainerSpec) -> Result<()> {
        Err(Error::Unsupported)
    }

    async fn stop(&self, id: &ContainerId, grace: Duration) -> Result<()> {
        self.note(format!("stop {id} in {}", grace.as_secs()));
        self.end(id);
        Ok(())
    }

    async fn remove(&self, id: &ContainerId) -> Result<()> {
        self.note(format!("remove container {id}"));
        self.world.send_modify(|world| world.ended.retain(|pod| pod.uid() != &**id));
        Ok(())
    }

    async fn observe(&self, pod: &PodRef) -> Result<PodFacts> {
        if &*pod.uid == "unreadable" {
            return Err(Error::failed("its record is damaged"));
        }
        let state = match self.ended().iter().any(|ended| ended.uid() == &*pod.uid) {
            true => ContainerState::Exited(Exit::unknown("", None, Timestamp::UNIX_EPOCH)),
            false => ContainerState::Running { started: Timestamp::UNIX_EPOCH },
        };
        let run = ContainerFacts { id: (*pod.uid).into(), state, ..ContainerFacts::default() };
        Ok(PodFacts { containers: vec![run], ..PodFacts::default() })
    }

    async fn pods(&self) -> Result<Vec<HeldPod>> {
        Err(Error::Unsupported)
    }
}
