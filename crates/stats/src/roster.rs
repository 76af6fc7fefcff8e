//! What there is to measure: each pod's runs and volumes, with the figures that outlast one reading.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Duration,
};

use ferrolet_backend::{PodExt, PodRef, PodUid, Timestamp, api::Pod};
use ferrolet_linux::cgroups::PodCgroups;
use ferrolet_storage::{FileError, PodDir, PodDirs};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    disks::{DiskUsage, Latest},
    rate::Rate,
    volumes::Volume,
};

/// A runtime that has no figure for a writable layer after this long is not expected to have one soon.
const NEW_FOR: Duration = Duration::from_secs(60);

/// A sandbox or container that runs.
#[derive(Debug, Clone)]
pub struct Run {
    /// The runtime's name for it.
    pub id: String,
    /// Which of the two it is.
    pub role: Role,
    /// Its image.
    pub image: String,
    /// When it started.
    pub started: Timestamp,
    /// Its cgroup, by its path from the root.
    pub cgroup: String,
    /// One of its processes, which leads to the pod's network. A sandbox need not have any.
    pub pid: Option<i32>,
}

/// What a [`Run`] is to its pod.
#[derive(Debug, Clone)]
pub enum Role {
    /// It holds the namespaces, and gives the pod its start time and network figures.
    Sandbox,
    /// One of the pod's containers.
    Container {
        /// Its name in the pod.
        name: String,
        /// The directory of its log files.
        logs: PathBuf,
    },
}

impl Role {
    /// Empty for a sandbox.
    pub(crate) fn container_name(&self) -> &str {
        match self {
            Self::Sandbox => "",
            Self::Container { name, .. } => name,
        }
    }
}

/// Keeps a [`Run`] in the stats.
pub struct Tracked {
    roster: Arc<Roster>,
    pod: PodUid,
    run: Arc<RunEntry>,
}

impl Drop for Tracked {
    fn drop(&mut self) {
        self.roster.take_from(&self.pod, &|parts| parts.runs.retain(|run| !Arc::ptr_eq(run, &self.run)));
    }
}

pub(crate) struct RunEntry {
    pub run: Run,
    pub rate: Rate,
    pub layer: Latest<DiskUsage>,
    pub logs: Latest<DiskUsage>,
    tracked: Instant,
}

pub(crate) struct PodEntry {
    pub id: PodRef,
    pub directory: PodDir,
    pub cgroup: OnceLock<String>,
    pub rate: Rate,
    pub hosts_file: Latest<DiskUsage>,
    parts: Mutex<Parts>,
}

#[derive(Default)]
pub(crate) struct Parts {
    pub runs: Vec<Arc<RunEntry>>,
    pub volumes: Vec<Arc<Volume>>,
}

impl PodEntry {
    pub fn runs(&self) -> Vec<Arc<RunEntry>> {
        self.parts.lock().runs.clone()
    }

    pub fn volumes(&self) -> Vec<Arc<Volume>> {
        self.parts.lock().volumes.clone()
    }

    /// Whether a container has come whose disks are yet to be measured.
    pub fn is_new(&self) -> bool {
        let unmeasured = |run: &RunEntry| run.layer.get().is_none() || run.logs.get().is_none();
        self.parts.lock().runs.iter().any(|run| {
            matches!(run.run.role, Role::Container { .. }) && unmeasured(run) && run.tracked.elapsed() < NEW_FOR
        })
    }
}

/// A pod is listed while it has a run or a volume.
pub(crate) struct Roster {
    directories: PodDirs,
    pods: Mutex<BTreeMap<PodUid, Arc<PodEntry>>>,
}

impl Roster {
    pub fn new(directories: PodDirs) -> Self {
        Self { directories, pods: Mutex::default() }
    }

    pub fn track(self: &Arc<Self>, pod: &PodRef, run: Run) -> Result<Tracked, FileError> {
        let (rate, layer, logs) = Default::default();
        let run = Arc::new(RunEntry { run, rate, layer, logs, tracked: Instant::now() });
        self.add_to(pod, &mut |_, parts| parts.runs.push(run.clone()))?;
        Ok(Tracked { roster: self.clone(), pod: pod.uid.clone(), run })
    }

    pub fn add_to(&self, pod: &PodRef, add: &mut dyn FnMut(&PodDir, &mut Parts)) -> Result<(), FileError> {
        let (directory, mut pods) = (self.directories.pod(&pod.uid)?, self.pods.lock());
        let entry = pods.entry(pod.uid.clone()).or_insert_with(|| {
            let (cgroup, rate, hosts_file, parts) = Default::default();
            Arc::new(PodEntry { id: pod.clone(), directory, cgroup, rate, hosts_file, parts })
        });
        add(&entry.directory, &mut entry.parts.lock());
        Ok(())
    }

    pub fn take_from(&self, pod: &str, take: &dyn Fn(&mut Parts)) {
        let mut pods = self.pods.lock();
        let emptied = pods.get(pod).is_some_and(|entry| {
            let mut parts = entry.parts.lock();
            take(&mut parts);
            parts.runs.is_empty() && parts.volumes.is_empty()
        });
        if emptied {
            pods.remove(pod);
        }
    }

    pub fn get(&self, pod: &str) -> Option<Arc<PodEntry>> {
        self.pods.lock().get(pod).cloned()
    }

    pub fn all(&self) -> Vec<Arc<PodEntry>> {
        self.pods.lock().values().cloned().collect()
    }

    /// Those of `pods` in which something runs, each knowing its cgroup if it has one.
    pub fn running(&self, pods: &[Arc<Pod>], cgroups: Option<&PodCgroups>) -> Vec<Arc<PodEntry>> {
        let running = |pod: &Arc<Pod>| {
            let entry = self.get(pod.uid()).filter(|entry| !entry.parts.lock().runs.is_empty())?;
            if let Some(cgroups) = cgroups {
                entry.cgroup.get_or_init(|| cgroups.path(pod));
            }
            Some(entry)
        };
        pods.iter().filter_map(running).collect()
    }
}
