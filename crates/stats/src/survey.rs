//! One pass over all that an answer needs from the kernel. It blocks, and touches no disk that a pod can hang.

use std::{
    collections::BTreeMap,
    fmt::Display,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Duration,
};

use ferrolet_backend::{Timestamp, api::NodeSystemInfo, stats::FsStats};
use ferrolet_linux::{
    Host,
    cgroups::cgroup_of,
    machine::{self, Size},
};
use ferrolet_storage::{During, FileError};
use rustix::{
    fs::{major, minor},
    time::{ClockId, clock_gettime},
};
use tokio::time::Instant;

use crate::{
    MeterSettings,
    cgroup::{Cgroup, Depth, Hierarchies, Sample, Trails},
    disks::{DiskUsage, Store, Stores},
    kernel::{Reader, fields},
    network::{self, Interface},
    rate::Rate,
    roster::{PodEntry, Role, RunEntry},
    walk::file_system,
};

/// The kernel's CPU settings for a cgroup that has none of its own.
const DEFAULT_SHARES: u64 = 1024;
const DEFAULT_PERIOD: u64 = 100_000;

pub(crate) struct Survey {
    pub depth: Depth,
    pub machine: Arc<Machine>,
    pub root: Group,
    /// The system containers, and for the series also the parents of pods' cgroups.
    pub groups: Vec<Group>,
    pub pods: Vec<PodReading>,
    pub interfaces: Vec<Interface>,
    pub file_systems: FileSystems,
    pub process_count: Option<u64>,
    /// Paths by `major:minor`, for the series.
    pub device_names: BTreeMap<String, String>,
    /// Whether a file that exists could not be read.
    pub incomplete: bool,
}

pub(crate) struct Machine {
    pub size: Size,
    pub system: NodeSystemInfo,
}

/// A cgroup that is not a pod's.
pub(crate) struct Group {
    /// Its name as a system container.
    pub name: Option<&'static str>,
    pub cgroup: String,
    pub started: Timestamp,
    pub sample: Sample,
}

pub(crate) struct PodReading {
    pub entry: Arc<PodEntry>,
    /// Its sandbox, or else its oldest container.
    pub first: Arc<RunEntry>,
    pub sample: Option<Sample>,
    pub containers: Vec<ContainerReading>,
    pub interfaces: Vec<Interface>,
}

pub(crate) struct ContainerReading {
    pub entry: Arc<RunEntry>,
    pub sample: Sample,
}

impl ContainerReading {
    pub fn name(&self) -> &str {
        self.entry.run.role.container_name()
    }
}

#[derive(Default)]
pub(crate) struct FileSystems {
    pub node: Option<FileSystem>,
    pub logs: Option<FileSystem>,
    pub images: Option<FileSystem>,
    pub containers: Option<FileSystem>,
}

pub(crate) struct FileSystem {
    /// As `major:minor`.
    pub device: String,
    pub whole: FsStats,
    /// The runtime's part.
    pub store: Option<DiskUsage>,
}

/// What is kept of a [`Group`] between surveys.
#[derive(Default)]
struct Memo {
    started: OnceLock<Timestamp>,
    rate: Rate,
}

pub(crate) struct Surveyor {
    hierarchies: Hierarchies,
    machine: Arc<Machine>,
    root_dir: PathBuf,
    pod_logs: PathBuf,
    root: Memo,
    /// The system containers other than `pods`, each with its cgroup.
    system: Vec<(&'static str, String, Memo)>,
    parents: [Memo; 3],
}

impl Surveyor {
    pub fn new(settings: MeterSettings, host: &Host, pod_logs: PathBuf) -> Result<Self, FileError> {
        let (now, uptime) = (Timestamp::now(), clock_gettime(ClockId::Boottime));
        let since = |started: Timestamp| Memo { started: started.into(), rate: Rate::default() };
        let system = [
            ("kubelet", cgroup_of("self")?, since(now)),
            ("runtime", settings.runtime_cgroup, Memo::default()),
            ("misc", settings.system_cgroup, Memo::default()),
        ];
        Ok(Self {
            hierarchies: Hierarchies::open(&host.cgroups)?,
            machine: Arc::new(Machine { size: host.size().clone(), system: host.system().clone() }),
            root_dir: host.settings.root_dir.clone(),
            pod_logs,
            root: since(now - Duration::try_from(uptime).unwrap_or_default()),
            system: system.into_iter().filter_map(|(name, cgroup, memo)| Some((name, cgroup?, memo))).collect(),
            parents: Default::default(),
        })
    }

    /// `parents` are the cgroups of the classes of service, that of all pods first.
    pub fn survey(
        &self,
        pods: Vec<Arc<PodEntry>>,
        parents: Option<[String; 3]>,
        stores: Stores,
        depth: Depth,
    ) -> Result<Survey, FileError> {
        let mut pass =
            Pass { hierarchies: &self.hierarchies, reader: Reader::default(), trails: Trails::default(), depth };
        let Some(mut root) = pass.group(None, "/", &self.root) else {
            return Err(pass.reader.failure.unwrap_or(FileError::Invalid("the root cgroup has no figures".into())));
        };
        self.fit_to_machine(&mut root.sample, &mut pass.reader);

        let mut groups = Vec::new();
        for (name, cgroup, memo) in &self.system {
            groups.extend(pass.group(Some(name), cgroup, memo));
        }
        for (index, (cgroup, memo)) in parents.iter().flatten().zip(&self.parents).enumerate() {
            if index == 0 || depth == Depth::Series {
                groups.extend(pass.group((index == 0).then_some("pods"), cgroup, memo));
            }
        }
        let mut survey = Survey {
            depth,
            machine: self.machine.clone(),
            root,
            groups,
            pods: pods.into_iter().filter_map(|pod| pass.pod(pod)).collect(),
            interfaces: pass.interfaces(&"self"),
            file_systems: FileSystems::default(),
            process_count: None,
            device_names: BTreeMap::new(),
            incomplete: false,
        };
        if depth >= Depth::Summary {
            survey.file_systems = self.file_systems(stores)?;
            survey.process_count = machine::process_count()?.try_into().ok();
        }
        if depth == Depth::Series {
            survey.device_names = device_names(&survey);
        }
        if let Some(error) = pass.reader.failure {
            tracing::warn!(%error, "the stats are incomplete");
            survey.incomplete = true;
        }
        Ok(survey)
    }

    /// The root cgroup is limited by the machine alone, and on version 2 it has few files of its own.
    fn fit_to_machine(&self, root: &mut Sample, reader: &mut Reader) {
        let info = rustix::system::sysinfo();
        let [total, free] = [info.totalswap, info.freeswap].map(|units| units * u64::from(info.mem_unit));
        root.memory.limit = self.machine.size.memory.try_into().ok();
        (root.memory.swap, root.memory.swap_limit) = (total.saturating_sub(free), Some(total));
        let Some(counters) = &mut root.counters else { return };
        let machine_kills = || fields(reader.text("/proc/vmstat")?, ["oom_kill"])[0];
        counters.oom_kills = counters.oom_kills.or_else(machine_kills);
        counters.threads = counters.threads.or_else(|| machine::process_count().ok()?.try_into().ok());
        counters.limit_hits.get_or_insert(0);
        counters.shares.get_or_insert(DEFAULT_SHARES);
        counters.period.get_or_insert(DEFAULT_PERIOD);
    }

    fn file_systems(&self, stores: Stores) -> Result<FileSystems, FileError> {
        let read = |path: &Path, store| -> Result<_, FileError> {
            let device = path.metadata().during("measure", path)?.dev();
            Ok(FileSystem { device: format!("{}:{}", major(device), minor(device)), whole: file_system(path)?, store })
        };
        // The logs' directory comes with the first pod, and an agent in a container may not see the runtime's.
        let or_node = |path: &Path, store| read(path, store).or_else(|_| read(&self.root_dir, store));
        let store = |store: Option<Store>| store.map(|it| or_node(&it.directory, Some(it.usage))).transpose();
        Ok(FileSystems {
            node: Some(read(&self.root_dir, None)?),
            logs: Some(or_node(&self.pod_logs, None)?),
            images: store(stores.images)?,
            containers: store(stores.containers)?,
        })
    }
}

struct Pass<'a> {
    hierarchies: &'a Hierarchies,
    reader: Reader,
    trails: Trails,
    depth: Depth,
}

impl Pass<'_> {
    fn cgroup<'a>(&'a mut self, path: &'a str) -> Cgroup<'a> {
        self.hierarchies.cgroup(&mut self.reader, &mut self.trails, path)
    }

    fn sample(&mut self, cgroup: &str, rate: &Rate, started: Timestamp) -> Option<Sample> {
        let depth = self.depth;
        let mut sample = self.cgroup(cgroup).sample(depth)?;
        let age = sample.time.duration_since(started).unsigned_abs();
        sample.nano_cores = Some(rate.update(Instant::now(), sample.cpu_nanoseconds, age));
        Some(sample)
    }

    fn group(&mut self, name: Option<&'static str>, cgroup: &str, memo: &Memo) -> Option<Group> {
        let started = memo.started.get().copied().or_else(|| {
            let created = self.cgroup(cgroup).created()?;
            Some(*memo.started.get_or_init(|| created))
        })?;
        Some(Group { name, cgroup: cgroup.into(), started, sample: self.sample(cgroup, &memo.rate, started)? })
    }

    fn pod(&mut self, entry: Arc<PodEntry>) -> Option<PodReading> {
        let is_container = |run: &RunEntry| matches!(run.run.role, Role::Container { .. });
        let mut runs = entry.runs();
        let first = runs.iter().min_by_key(|run| (is_container(run), run.run.started))?.clone();
        let member = first.run.pid.or_else(|| runs.iter().find_map(|run| run.run.pid));
        // While a container is being replaced, only its new run is shown.
        runs.retain(|run| is_container(run));
        runs.sort_by(|one, other| {
            let names = one.run.role.container_name().cmp(other.run.role.container_name());
            names.then(other.run.started.cmp(&one.run.started))
        });
        runs.dedup_by(|one, other| one.run.role.container_name() == other.run.role.container_name());
        Some(PodReading {
            containers: runs.into_iter().filter_map(|run| self.container(run)).collect(),
            sample: entry.cgroup.get().and_then(|cgroup| self.sample(cgroup, &entry.rate, first.run.started)),
            interfaces: member.map(|pid| self.interfaces(&pid)).unwrap_or_default(),
            entry,
            first,
        })
    }

    fn container(&mut self, entry: Arc<RunEntry>) -> Option<ContainerReading> {
        let mut sample = self.sample(&entry.run.cgroup, &entry.rate, entry.run.started)?;
        if self.depth >= Depth::Summary {
            sample.processes = self.cgroup(&entry.run.cgroup).processes();
        }
        Some(ContainerReading { entry, sample })
    }

    fn interfaces(&mut self, process: &dyn Display) -> Vec<Interface> {
        if self.depth < Depth::Summary {
            return Vec::new();
        }
        network::interfaces(self.reader.text(&format!("/proc/{process}/net/dev")).unwrap_or_default())
    }
}

/// A device that the kernel does not name goes by its number.
fn device_names(survey: &Survey) -> BTreeMap<String, String> {
    let of_pods = survey.pods.iter().flat_map(|pod| pod.containers.iter().map(|it| &it.sample).chain(&pod.sample));
    let samples = survey.groups.iter().chain([&survey.root]).map(|group| &group.sample).chain(of_pods);
    let used = samples.flat_map(|sample| &sample.counters).flat_map(|it| &it.devices).map(|device| &device.number);
    let mut names = BTreeMap::new();
    for number in used.chain(survey.file_systems.each().map(|it| &it.device)) {
        if !names.contains_key(number) {
            let link = std::fs::read_link(format!("/sys/dev/block/{number}")).unwrap_or_default();
            let name = link.file_name().map_or(number.clone(), |name| format!("/dev/{}", name.display()));
            names.insert(number.clone(), name);
        }
    }
    names
}

impl FileSystems {
    /// With repeats.
    pub fn each(&self) -> impl Iterator<Item = &FileSystem> {
        [&self.node, &self.logs, &self.images, &self.containers].into_iter().flatten()
    }
}
