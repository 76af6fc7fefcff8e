//! What a Linux node, its pods and their containers use: the Summary API and `/metrics/cadvisor`.
//!
//! A runtime tells the [`Meter`] what runs, and routes its volumes through [`Meter::watch_storage`]. Cgroup files and
//! `/proc` are read only when someone asks, in one hop off the runtime's thread and with no call to the runtime. Disks
//! are slow and can hang, so they are measured in the background, and an answer carries the latest figures.

mod cadvisor;
mod cgroup;
mod disks;
mod kernel;
mod network;
mod rate;
mod roster;
mod storage;
mod summary;
mod survey;
mod volumes;
mod walk;

use std::{path::PathBuf, sync::Arc, time::Duration};

use ferrolet_backend::{
    ByteStream, PodRef, PodStorage, PodUid, Result,
    api::Pod,
    stats::{Detail, Summary},
};
use ferrolet_formats::prometheus::Page;
use ferrolet_linux::{Enforcement, Host};
use ferrolet_storage::{FileError, PodDirs, blocking};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    cgroup::Depth,
    disks::Disks,
    roster::Roster,
    storage::{Operations, WatchedStorage},
    survey::{Survey, Surveyor},
};
pub use crate::{
    disks::{DiskUsage, RuntimeDisks, RuntimeUsage, Store},
    roster::{Role, Run, Tracked},
    walk::disk_usage,
};

/// The kubelet's settings that concern stats. The default is the kubelet's.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MeterSettings {
    /// `--runtime-cgroups`.
    pub runtime_cgroup: Option<String>,
    /// `systemCgroups`.
    pub system_cgroup: Option<String>,
    /// `volumeStatsAggPeriod`. With none, volumes are not measured.
    pub volume_period: Option<Duration>,
}

impl Default for MeterSettings {
    fn default() -> Self {
        Self { runtime_cgroup: None, system_cgroup: None, volume_period: Some(disks::USUAL_PERIOD) }
    }
}

/// Measures one node. Its background work ends when it is dropped.
pub struct Meter {
    roster: Arc<Roster>,
    disks: Arc<Disks>,
    surveyor: Arc<Surveyor>,
    storage_operations: Arc<Mutex<Operations>>,
    _rounds: AbortOnDropHandle<()>,
}

impl Meter {
    /// `pod_logs` is `podLogsDir`. It blocks briefly, and must be called inside tokio.
    pub fn new(
        settings: MeterSettings,
        host: &Host,
        pod_logs: PathBuf,
        runtime: Box<dyn RuntimeDisks>,
    ) -> Result<Self, FileError> {
        let roster = Arc::new(Roster::new(PodDirs::new(&host.settings.root_dir)));
        let disks = Arc::new(Disks::new(roster.clone(), runtime, settings.volume_period));
        Ok(Self {
            surveyor: Arc::new(Surveyor::new(settings, host, pod_logs)?),
            _rounds: AbortOnDropHandle::new(tokio::spawn(disks.clone().keep_measuring())),
            storage_operations: Arc::default(),
            roster,
            disks,
        })
    }

    /// Counts a sandbox or container until the result is dropped.
    pub fn track(&self, pod: &PodRef, run: Run) -> Result<Tracked, FileError> {
        self.roster.track(pod, run)
    }

    /// The same storage, whose volumes are measured from their set-up to their tear-down.
    pub fn watch_storage(&self, storage: Arc<dyn PodStorage>) -> Arc<dyn PodStorage> {
        Arc::new(WatchedStorage { storage, roster: self.roster.clone(), operations: self.storage_operations.clone() })
    }

    /// What the node and those of `pods` that run use now. `enforcement` names their cgroups, once it is known.
    pub async fn summary(
        &self,
        pods: &[Arc<Pod>],
        enforcement: Option<&Enforcement>,
        detail: Detail,
    ) -> Result<Summary> {
        let depth = if detail == Detail::Full { Depth::Summary } else { Depth::Usage };
        let survey = self.survey(pods, enforcement, depth).await?;
        let unmeasured = || survey.file_systems.images.is_none() || survey.pods.iter().any(|pod| pod.entry.is_new());
        if detail == Detail::Full && unmeasured() {
            self.disks.measure_new_pods();
        }
        Ok(summary::of(&survey))
    }

    /// The text of `/metrics/cadvisor`, written as it is sent.
    pub async fn container_metrics(&self, pods: &[Arc<Pod>], enforcement: Option<&Enforcement>) -> Result<ByteStream> {
        Ok(cadvisor::stream(self.survey(pods, enforcement, Depth::Series).await?))
    }

    /// Writes the series of `/metrics` that are about volumes.
    pub fn write_volume_metrics(&self, page: &mut Page) {
        self.storage_operations.lock().write(page);
        let pods = self.roster.all();
        if pods.iter().any(|pod| pod.is_new()) {
            self.disks.measure_new_pods();
        }
        volumes::write_claim_metrics(page, &pods);
    }

    /// Measures these pods' local volumes, logs and writable layers now, for the summaries that follow. Claims and
    /// network volumes, which can hang, are not waited for.
    pub async fn measure_disks(&self, pods: &[PodUid]) {
        self.disks.measure(pods.iter().filter_map(|uid| self.roster.get(uid)).collect()).await;
    }

    async fn survey(&self, pods: &[Arc<Pod>], enforcement: Option<&Enforcement>, depth: Depth) -> Result<Survey> {
        let cgroups = enforcement.and_then(|enforcement| enforcement.cgroups.as_ref());
        let (surveyor, pods) = (self.surveyor.clone(), self.roster.running(pods, cgroups));
        let (parents, stores) = (cgroups.map(|cgroups| cgroups.parents()), self.disks.stores());
        Ok(blocking(move || surveyor.survey(pods, parents, stores, depth)).await?)
    }
}
