//! The background rounds that measure volumes, logs and writable layers.
//!
//! A round begins one period after the last has ended, so slow disks are measured less often instead of constantly.
//! Between rounds, a scrape that meets a new container has that pod alone measured.

use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};

use ferrolet_backend::{Result, Timestamp, async_trait, stats::FsStats};
use ferrolet_storage::FileError;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, sleep, timeout_at},
};

use crate::{
    roster::{PodEntry, Role, Roster},
    walk::Tally,
};

pub(crate) const USUAL_PERIOD: Duration = Duration::from_secs(60);
/// However often scrapers ask, new pods are measured no more often than this.
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);

/// The room that some files take.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DiskUsage {
    /// When it was measured.
    pub time: Timestamp,
    /// Bytes.
    pub bytes: u64,
    /// Inodes.
    pub inodes: u64,
}

impl DiskUsage {
    /// As a part of this file system.
    pub(crate) fn on(self, whole: FsStats) -> FsStats {
        FsStats { time: self.time, used_bytes: Some(self.bytes), inodes_used: Some(self.inodes), ..whole }
    }
}

/// Where a runtime keeps images or writable layers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Store {
    /// A directory on the file system.
    pub directory: PathBuf,
    /// How much of the file system the runtime takes.
    pub usage: DiskUsage,
}

/// What only the runtime knows of its disks.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct RuntimeUsage {
    /// Its images.
    pub images: Option<Store>,
    /// Its writable layers, if they are not kept with the images.
    pub containers: Option<Store>,
    /// Each writable layer, by [`Run::id`](crate::Run::id).
    pub layers: HashMap<String, DiskUsage>,
}

/// A runtime's part in a round. It is never asked during a scrape.
#[async_trait]
pub trait RuntimeDisks: Send + Sync + 'static {
    /// The latest figures, with the layers of at least these `containers`. It must not wait without a limit.
    async fn usage(&self, containers: &[String]) -> Result<RuntimeUsage>;
}

/// The runtime's stores of images and of writable layers.
#[derive(Clone, Default)]
pub(crate) struct Stores {
    pub images: Option<Store>,
    pub containers: Option<Store>,
}

/// The figure whose measurement began last. Measurements can overlap.
pub(crate) struct Latest<T>(Mutex<Option<(Instant, T)>>);

impl<T> Default for Latest<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T: Copy> Latest<T> {
    pub fn get(&self) -> Option<T> {
        self.0.lock().map(|(_, figure)| figure)
    }

    pub fn set(&self, begun: Instant, figure: T) {
        let mut latest = self.0.lock();
        if latest.is_none_or(|(other, _)| other <= begun) {
            *latest = Some((begun, figure));
        }
    }
}

pub(crate) struct Disks {
    roster: Arc<Roster>,
    runtime: Box<dyn RuntimeDisks>,
    volume_period: Option<Duration>,
    stores: Mutex<Stores>,
    new_pods: Notify,
}

impl Disks {
    pub fn new(roster: Arc<Roster>, runtime: Box<dyn RuntimeDisks>, volume_period: Option<Duration>) -> Self {
        Self { roster, runtime, volume_period, stores: Mutex::default(), new_pods: Notify::new() }
    }

    pub fn stores(&self) -> Stores {
        self.stores.lock().clone()
    }

    pub fn measure_new_pods(&self) {
        self.new_pods.notify_one();
    }

    pub async fn keep_measuring(self: Arc<Self>) {
        loop {
            self.measure(self.roster.all()).await;
            let next_round = Instant::now() + self.volume_period.unwrap_or(USUAL_PERIOD);
            while timeout_at(next_round, self.new_pods.notified()).await.is_ok() {
                self.measure(self.roster.all().into_iter().filter(|pod| pod.is_new()).collect()).await;
                sleep(SHORTEST_PAUSE).await;
                if Instant::now() >= next_round {
                    break;
                }
            }
        }
    }

    pub async fn measure(&self, pods: Vec<Arc<PodEntry>>) {
        let (done, walked) = oneshot::channel::<()>();
        if !pods.is_empty() {
            let (pods, with_volumes) = (pods.clone(), self.volume_period.is_some());
            // A walk can take minutes, which the shared blocking pool cannot spare.
            on_own_thread(Box::new(move || {
                pods.iter().for_each(|pod| walk(pod, with_volumes));
                drop(done);
            }));
        } else {
            drop(done);
        }
        self.ask_runtime(&pods).await;
        // The only message is that the sender has gone.
        walked.await.ok();
    }

    async fn ask_runtime(&self, pods: &[Arc<PodEntry>]) {
        let mut runs: Vec<_> = pods.iter().flat_map(|pod| pod.runs()).collect();
        runs.retain(|run| matches!(run.run.role, Role::Container { .. }));
        let (begun, ids) = (Instant::now(), runs.iter().map(|run| run.run.id.clone()).collect::<Vec<_>>());
        match self.runtime.usage(&ids).await {
            Ok(RuntimeUsage { images, containers, layers }) => {
                *self.stores.lock() = Stores { containers: containers.or_else(|| images.clone()), images };
                for run in runs {
                    layers.get(&run.run.id).into_iter().for_each(|usage| run.layer.set(begun, *usage));
                }
            }
            Err(error) => tracing::info!(%error, "images and writable layers keep their old figures"),
        }
    }
}

fn walk(pod: &PodEntry, with_volumes: bool) {
    let report = |outcome: Result<(), FileError>| {
        if let Err(error) = outcome {
            tracing::warn!(%error, pod = %pod.id, "a pod's files keep their old figures");
        }
    };
    let begun = Instant::now();
    report(Tally::new().itself(&pod.directory.etc_hosts()).map(|tally| pod.hosts_file.set(begun, tally.finish())));
    for run in pod.runs() {
        if let Role::Container { logs, .. } = &run.run.role {
            report(Tally::new().content(logs).map(|tally| run.logs.set(begun, tally.finish())));
        }
    }
    if with_volumes {
        pod.volumes().iter().for_each(|volume| report(volume.measure()));
    }
}

/// Whether the work has begun.
pub(crate) fn on_own_thread(work: Box<dyn FnOnce() + Send>) -> bool {
    let spawned = std::thread::Builder::new().name("disk usage".into()).spawn(work);
    spawned.inspect_err(|error| tracing::warn!(%error, "no thread to measure a disk with")).is_ok()
}
