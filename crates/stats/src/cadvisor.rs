//! A survey under cAdvisor's names. The text is megabytes long, so it is written one family at a time.

use std::collections::BTreeMap;

use bytes::Bytes;
use ferrolet_backend::{ByteStream, PodRef, Timestamp, stats::FsStats};
use ferrolet_formats::prometheus::{
    Family,
    Kind::{self, Counter, Gauge},
    Labels, Page, SharedLabels, Value,
};
use futures_util::stream;

use self::Source::*;
use crate::{
    cgroup::{Counters, Device, Pressure, Quota, Sample},
    network::Interface,
    roster::Run,
    survey::{PodReading, Survey},
};

/// Where the samples of a family come from.
enum Source {
    /// One for each cgroup, with the time of its reading.
    Reading(fn(&Sample) -> Option<Value>),
    /// One for each cgroup, with no time.
    Setting(fn(&Row<'_>) -> Option<Value>),
    /// cAdvisor once counted each core apart, and this family keeps the label.
    AllCores,
    Throttling(fn(&Quota) -> Value),
    /// In microseconds.
    Stall(fn(&Pressure) -> u64),
    BlockIo(fn(&Device) -> u64),
    Traffic(fn(&Interface) -> u64),
    Space(fn(&FsStats) -> Option<u64>),
    Machine(fn(&Survey) -> i64),
    Failure,
}

fn counter<T: Into<Value>>(sample: &Sample, figure: fn(&Counters) -> Option<T>) -> Option<Value> {
    figure(sample.counters.as_ref()?).map(Into::into)
}

fn seconds(time: Timestamp) -> Option<Value> {
    u64::try_from(time.as_second()).ok().map(Into::into)
}

#[rustfmt::skip]
const FAMILIES: &[(&str, Kind, &str, Source)] = &[
    ("container_cpu_cfs_periods_total", Counter, "Periods in which the CPU limit was enforced.",
        Throttling(|it| it.periods.into())),
    ("container_cpu_cfs_throttled_periods_total", Counter, "Periods in which the CPU limit was reached.",
        Throttling(|it| it.throttled_periods.into())),
    ("container_cpu_cfs_throttled_seconds_total", Counter, "Time held back by the CPU limit.",
        Throttling(|it| it.throttled_seconds.into())),
    ("container_cpu_system_seconds_total", Counter, "Processor time used in the kernel.",
        Reading(|it| counter(it, |it| it.system_seconds))),
    ("container_cpu_usage_seconds_total", Counter, "Processor time used, over all cores.", AllCores),
    ("container_cpu_user_seconds_total", Counter, "Processor time used outside the kernel.",
        Reading(|it| counter(it, |it| it.user_seconds))),
    ("container_fs_limit_bytes", Gauge, "The size of a file system.", Space(|it| it.capacity_bytes)),
    ("container_fs_reads_bytes_total", Counter, "Bytes read from a device.", BlockIo(|it| it.read_bytes)),
    ("container_fs_reads_total", Counter, "Reads from a device.", BlockIo(|it| it.reads)),
    ("container_fs_usage_bytes", Gauge, "Space in use on a file system.", Space(|it| it.used_bytes)),
    ("container_fs_writes_bytes_total", Counter, "Bytes written to a device.", BlockIo(|it| it.written_bytes)),
    ("container_fs_writes_total", Counter, "Writes to a device.", BlockIo(|it| it.writes)),
    ("container_last_seen", Gauge, "When the cgroup was read, in Unix time.", Reading(|it| seconds(it.time))),
    ("container_memory_cache", Gauge, "Bytes of page cache.", Reading(|it| it.memory.cache.map(Into::into))),
    ("container_memory_failcnt", Counter, "Times that the memory limit was reached.",
        Reading(|it| counter(it, |it| it.limit_hits))),
    ("container_memory_rss", Gauge, "Bytes of anonymous memory.", Reading(|it| it.memory.rss.map(Into::into))),
    ("container_memory_swap", Gauge, "Bytes of swap in use.", Reading(|it| Some(it.memory.swap.into()))),
    ("container_memory_usage_bytes", Gauge, "All memory that is charged, caches included.",
        Reading(|it| Some(it.memory.usage.into()))),
    ("container_memory_working_set_bytes", Gauge, "Memory in active use.",
        Reading(|it| Some(it.memory.working_set.into()))),
    ("container_network_receive_bytes_total", Counter, "Bytes received.", Traffic(|it| it.received.bytes)),
    ("container_network_receive_errors_total", Counter, "Errors in receiving.", Traffic(|it| it.received.errors)),
    ("container_network_receive_packets_dropped_total", Counter, "Packets dropped on the way in.",
        Traffic(|it| it.received.dropped)),
    ("container_network_receive_packets_total", Counter, "Packets received.", Traffic(|it| it.received.packets)),
    ("container_network_transmit_bytes_total", Counter, "Bytes sent.", Traffic(|it| it.sent.bytes)),
    ("container_network_transmit_errors_total", Counter, "Errors in sending.", Traffic(|it| it.sent.errors)),
    ("container_network_transmit_packets_dropped_total", Counter, "Packets dropped on the way out.",
        Traffic(|it| it.sent.dropped)),
    ("container_network_transmit_packets_total", Counter, "Packets sent.", Traffic(|it| it.sent.packets)),
    ("container_oom_events_total", Counter, "Processes killed for want of memory.",
        Reading(|it| counter(it, |it| it.oom_kills))),
    ("container_pressure_cpu_stalled_seconds_total", Counter, "Time in which all tasks waited for a core.",
        Stall(|it| it.cpu.full.total)),
    ("container_pressure_cpu_waiting_seconds_total", Counter, "Time in which some task waited for a core.",
        Stall(|it| it.cpu.some.total)),
    ("container_pressure_io_stalled_seconds_total", Counter, "Time in which all tasks waited for a disk.",
        Stall(|it| it.io.full.total)),
    ("container_pressure_io_waiting_seconds_total", Counter, "Time in which some task waited for a disk.",
        Stall(|it| it.io.some.total)),
    ("container_pressure_memory_stalled_seconds_total", Counter, "Time in which all tasks waited for memory.",
        Stall(|it| it.memory.full.total)),
    ("container_pressure_memory_waiting_seconds_total", Counter, "Time in which some task waited for memory.",
        Stall(|it| it.memory.some.total)),
    ("container_processes", Gauge, "Processes in the container.", Reading(|it| it.processes.map(Into::into))),
    ("container_scrape_error", Gauge, "1 if some readings could not be taken, else 0.", Failure),
    ("container_spec_cpu_period", Gauge, "Microseconds in a period of the CPU limit.",
        Setting(|it| counter(it.sample, |it| it.period))),
    ("container_spec_cpu_quota", Gauge, "Microseconds of processor time allowed in each period.",
        Setting(|it| counter(it.sample, |it| Some(it.quota.as_ref()?.microseconds)))),
    ("container_spec_cpu_shares", Gauge, "The weight in a contest for the CPU.",
        Setting(|it| counter(it.sample, |it| it.shares))),
    ("container_spec_memory_limit_bytes", Gauge, "The memory limit, or 0 for none.",
        Setting(|it| Some(it.sample.memory.limit.unwrap_or(0).into()))),
    ("container_start_time_seconds", Gauge, "When it started, in Unix time.", Setting(|it| seconds(it.started))),
    ("container_threads", Gauge, "Threads in the cgroup.", Reading(|it| counter(it, |it| it.threads))),
    ("machine_cpu_cores", Gauge, "Logical processors.", Machine(|it| it.machine.size.cpus)),
    ("machine_memory_bytes", Gauge, "The machine's memory.", Machine(|it| it.machine.size.memory)),
    ("machine_swap_bytes", Gauge, "The machine's swap.", Machine(|it| it.machine.size.swap)),
];

pub(crate) fn stream(survey: Survey) -> ByteStream {
    let labels = Labelled::new(&survey);
    let texts = FAMILIES.iter().map(move |(name, kind, help, source)| {
        let mut page = Page::default();
        write(&mut page.family(name, *kind, help), source, &survey, &labels);
        page.finish()
    });
    Box::pin(stream::iter(texts.filter(|text| !text.is_empty()).map(|text| Ok(Bytes::from(text)))))
}

/// Whose a sample is.
#[derive(Clone, Copy)]
struct Owner<'a> {
    cgroup: &'a str,
    pod: Option<&'a PodRef>,
    run: Option<&'a Run>,
}

impl Owner<'_> {
    const NODE: Self = Self { cgroup: "/", pod: None, run: None };

    fn labels(self) -> SharedLabels {
        SharedLabels::new(&[
            ("container", self.run.map_or("", |run| run.role.container_name())),
            ("id", self.cgroup),
            ("image", self.run.map_or("", |run| &run.image)),
            ("name", self.run.map_or("", |run| &run.id)),
            ("namespace", self.pod.map_or("", |pod| &pod.namespace)),
            ("pod", self.pod.map_or("", |pod| &pod.name)),
        ])
    }
}

/// The labels of a survey's owners, which are most of each line.
struct Labelled {
    node: SharedLabels,
    /// In the order of [`rows`].
    rows: Vec<SharedLabels>,
    /// In the order of the survey's pods.
    sandboxes: Vec<SharedLabels>,
}

impl Labelled {
    fn new(survey: &Survey) -> Self {
        let sandbox = |pod: &PodReading| {
            let run = &pod.first.run;
            Owner { cgroup: &run.cgroup, pod: Some(&pod.entry.id), run: Some(run) }.labels()
        };
        Self {
            node: Owner::NODE.labels(),
            rows: rows(survey).iter().map(|row| row.owner.labels()).collect(),
            sandboxes: survey.pods.iter().map(sandbox).collect(),
        }
    }
}

struct Row<'a> {
    owner: Owner<'a>,
    started: Timestamp,
    sample: &'a Sample,
}

/// Every cgroup once, although several system containers may share one.
fn rows(survey: &Survey) -> Vec<Row<'_>> {
    let mut rows = Vec::<Row<'_>>::new();
    for group in [&survey.root].into_iter().chain(&survey.groups) {
        if !rows.iter().any(|row| row.owner.cgroup == group.cgroup) {
            let owner = Owner { cgroup: &group.cgroup, ..Owner::NODE };
            rows.push(Row { owner, started: group.started, sample: &group.sample });
        }
    }
    for reading in &survey.pods {
        let pod = Some(&reading.entry.id);
        if let Some((cgroup, sample)) = reading.entry.cgroup.get().zip(reading.sample.as_ref()) {
            rows.push(Row { owner: Owner { cgroup, pod, run: None }, started: reading.first.run.started, sample });
        }
        for container in &reading.containers {
            let (run, sample) = (&container.entry.run, &container.sample);
            rows.push(Row { owner: Owner { cgroup: &run.cgroup, pod, run: Some(run) }, started: run.started, sample });
        }
    }
    rows
}

fn write(family: &mut Family<'_>, source: &Source, survey: &Survey, labels: &Labelled) {
    let time = |sample: &Sample| Some(sample.time.as_millisecond());
    let rows = || rows(survey).into_iter().zip(&labels.rows);
    let device = |number| survey.device_names.get(number).map(|name| ("device", name.as_str()));
    let mut each_sample = |extra: Labels<'_>, figure: &dyn Fn(&Sample) -> Option<Value>| {
        for (Row { sample, .. }, owner) in rows() {
            figure(sample).into_iter().for_each(|value| family.sample_of(owner, extra, value, time(sample)));
        }
    };
    match source {
        Reading(figure) => each_sample(&[], figure),
        AllCores => each_sample(&[("cpu", "total")], &|it| Some((it.cpu_nanoseconds as f64 / 1e9).into())),
        Throttling(figure) => each_sample(&[], &|it| it.counters.as_ref()?.quota.as_ref().map(figure)),
        Stall(figure) => each_sample(&[], &|it| Some((figure(it.pressure.as_ref()?) as f64 / 1e6).into())),
        Setting(figure) => {
            for (row, owner) in rows() {
                figure(&row).into_iter().for_each(|value| family.sample_of(owner, &[], value, None));
            }
        }
        BlockIo(figure) => {
            for (Row { sample, .. }, owner) in rows() {
                for used in sample.counters.iter().flat_map(|counters| &counters.devices) {
                    family.sample_of(owner, device(&used.number).as_slice(), figure(used).into(), time(sample));
                }
            }
        }
        Traffic(figure) => {
            let of_pods = labels.sandboxes.iter().zip(survey.pods.iter().map(|pod| &pod.interfaces));
            for (owner, interfaces) in [(&labels.node, &survey.interfaces)].into_iter().chain(of_pods) {
                for interface in interfaces {
                    let name = [("interface", interface.name.as_str())];
                    family.sample_of(owner, &name, figure(interface).into(), time(&survey.root.sample));
                }
            }
        }
        Space(figure) => {
            let each = survey.file_systems.each().filter_map(|it| Some((&it.device, figure(&it.whole)?)));
            for (number, value) in each.collect::<BTreeMap<_, _>>() {
                family.sample_of(&labels.node, device(number).as_slice(), value.into(), time(&survey.root.sample));
            }
        }
        Machine(figure) => {
            let system = &survey.machine.system;
            let labels = [
                ("boot_id", &*system.boot_id),
                ("machine_id", &system.machine_id),
                ("system_uuid", &system.system_uuid),
            ];
            family.sample(&labels, figure(survey).unsigned_abs());
        }
        Failure => {
            family.sample(&[], u64::from(survey.incomplete));
        }
    }
}
