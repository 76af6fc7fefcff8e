//! The host's size, and what it and its containers use. All of it blocks, briefly.

use std::{collections::BTreeMap, fs, io, sync::Arc, time::Duration};

use ferrolet_backend::{
    NodeDescription, PodUid, Timestamp,
    api::{NodeSystemInfo, Taint},
    stats::{ContainerStats, CpuStats, Detail, MemoryStats, NodeStats, PodStats, ProcessStats, Summary},
};
use ferrolet_formats::Quantity;
use ferrolet_supervisor::procfs::{Process, boot_id};

use crate::{
    ProcessSettings,
    run::{Run, State},
};

pub(crate) const PROVIDER: &str = "process";
const MOST_PODS: u32 = 110;

pub(crate) fn describe(settings: &ProcessSettings) -> io::Result<NodeDescription> {
    let memory = number(&fs::read_to_string("/proc/meminfo")?, "MemTotal:")? * 1024;
    let (cpus, memory) = (std::thread::available_parallelism()?, Quantity::binary(memory.cast_signed()));
    let mut node = NodeDescription::sized(&cpus.to_string(), &memory.to_string(), MOST_PODS);
    node.capacity.extend(settings.capacity.clone());
    // Workloads that were written for virtual-kubelet select and tolerate these.
    let labels = [
        ("type", "virtual-kubelet"),
        ("virtual-kubelet.io/provider", PROVIDER),
        ("node.kubernetes.io/exclude-from-external-load-balancers", "true"),
    ];
    node.labels = labels.map(|(key, value)| (key.into(), value.into())).into();
    node.taints.extend(settings.tainted.then(|| Taint {
        key: "virtual-kubelet.io/provider".into(),
        value: Some(PROVIDER.into()),
        effect: "NoSchedule".into(),
        time_added: None,
    }));
    node.system = NodeSystemInfo {
        boot_id: boot_id()?,
        kernel_version: rustix::system::uname().release().to_string_lossy().into(),
        container_runtime_version: format!("{PROVIDER}://{}", env!("CARGO_PKG_VERSION")),
        ..NodeSystemInfo::default()
    };
    Ok(node)
}

pub(crate) fn summary(runs: &[Arc<Run>], detail: Detail) -> io::Result<Summary> {
    let (now, mut processes) = (Timestamp::now(), Process::all()?);
    processes.sort_unstable_by_key(|process| process.parent);
    let mut pods = BTreeMap::<PodUid, (PodStats, Usage)>::new();
    for run in runs {
        let State::Running { pid, started } = *run.state.borrow() else { continue };
        let Some(usage) = Usage::of_container(pid, &processes) else { continue };
        let fresh = || PodStats { pod_ref: run.record.pod.clone(), start_time: started, ..PodStats::default() };
        let (pod, total) = pods.entry(run.record.pod.uid.clone()).or_insert_with(|| (fresh(), Usage::default()));
        total.add(usage);
        let (cpu, memory) = usage.stats(now);
        let name = run.record.container.clone();
        pod.containers.push(ContainerStats { name, start_time: started, cpu, memory, ..ContainerStats::default() });
        pod.start_time = pod.start_time.min(started);
        (pod.cpu, pod.memory) = total.stats(now);
        pod.processes = (detail == Detail::Full).then_some(ProcessStats { process_count: Some(total.processes) });
    }
    Ok(Summary { node: node_stats(now)?, pods: pods.into_values().map(|(pod, _)| pod).collect() })
}

#[derive(Debug, Clone, Copy, Default)]
struct Usage {
    ticks: u64,
    resident_pages: u64,
    processes: u64,
}

impl Usage {
    /// Init's time counts, since it includes that of the processes that have ended. `processes` is sorted by parent.
    fn of_container(init: i32, processes: &[Process]) -> Option<Self> {
        let mut usage = Self { ticks: processes.iter().find(|process| process.pid == init)?.ticks, ..Self::default() };
        let mut parents = vec![init];
        // The list was not read at one moment, so reused ids could form a circle.
        while let Some(parent) = parents.pop().filter(|_| usage.processes < processes.len() as u64) {
            let first = processes.partition_point(|process| process.parent < parent);
            for child in processes[first..].iter().take_while(|process| process.parent == parent) {
                usage.add(Self { ticks: child.ticks, resident_pages: child.resident_pages, processes: 1 });
                parents.push(child.pid);
            }
        }
        Some(usage)
    }

    fn add(&mut self, more: Self) {
        self.ticks += more.ticks;
        self.resident_pages += more.resident_pages;
        self.processes += more.processes;
    }

    fn stats(self, now: Timestamp) -> (Option<CpuStats>, Option<MemoryStats>) {
        let bytes = self.resident_pages * rustix::param::page_size() as u64;
        (Some(CpuStats::used(now, duration(self.ticks))), Some(MemoryStats::used(now, bytes)))
    }
}

fn node_stats(now: Timestamp) -> io::Result<NodeStats> {
    let (stat, memory) = (fs::read_to_string("/proc/stat")?, fs::read_to_string("/proc/meminfo")?);
    // user, nice, system, irq and softirq; the columns between are idle and iowait.
    let busy = numbers(&stat, "cpu ").enumerate().filter(|(column, _)| matches!(column, 0..=2 | 5..=6));
    let (total, available) = (number(&memory, "MemTotal:")? * 1024, number(&memory, "MemAvailable:")? * 1024);
    Ok(NodeStats {
        start_time: Timestamp::from_second(number(&stat, "btime ")?.cast_signed()).map_err(io::Error::other)?,
        cpu: Some(CpuStats::used(now, duration(busy.map(|(_, ticks)| ticks).sum()))),
        memory: Some(MemoryStats {
            available_bytes: Some(available),
            ..MemoryStats::used(now, total.saturating_sub(available))
        }),
        ..NodeStats::default()
    })
}

fn duration(ticks: u64) -> Duration {
    Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second())
}

fn numbers<'a>(text: &'a str, key: &str) -> impl Iterator<Item = u64> + use<'a> {
    let line = text.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default();
    line.split_whitespace().map_while(|word| word.parse().ok())
}

fn number(text: &str, key: &str) -> io::Result<u64> {
    numbers(text, key).next().ok_or_else(|| io::Error::other(format!("/proc does not give {key:?}")))
}
