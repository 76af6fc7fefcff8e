//! `/metrics` and `/metrics/probes`, under the kubelet's names.
//!
//! A node without a server counts nothing. What is counted for a pod lives in its cell, and goes with it.

use std::{collections::BTreeMap, fs, sync::Arc, time::Duration};

use ferrolet_backend::{
    ProbeKind, Timestamp,
    api::{ContainerState, PodStatus},
};
use ferrolet_formats::prometheus::{Histogram, Kind, Page};
use ferrolet_rules::{lifecycle::Action, status::container_statuses, timeline::Stage};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{pods::PodCell, shared::Shared};

const START_BOUNDS: &[f64] = &[
    0.5, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 8.0, 10.0, 20.0, 30.0, 45.0, 60.0, 120.0, 180.0, 240.0, 300.0, 360.0, 480.0,
    600.0, 900.0, 1200.0, 1800.0, 2700.0, 3600.0,
];

const STAGE_BOUNDS: &[f64] =
    &[0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0];

/// A family of histograms.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timing {
    PodStart,
    PodStartWithoutPulls,
    PodStartInAll,
    Stage,
    Step,
    Cgroup,
    Look,
}

impl Timing {
    const ALL: [(Self, &str, &str); 7] = [
        (Self::PodStart, "kubelet_pod_start_duration_seconds", "From the node's first sight of a pod until it runs."),
        (
            Self::PodStartWithoutPulls,
            "kubelet_pod_start_sli_duration_seconds",
            "From a pod's creation until it runs, less its pulls, for pods without init containers.",
        ),
        (Self::PodStartInAll, "kubelet_pod_start_total_duration_seconds", "From a pod's creation until it runs."),
        (Self::Stage, "ferrolet_pod_start_stage_duration_seconds", "How long one stage of a pod's start took."),
        (Self::Step, "kubelet_pod_worker_duration_seconds", "How long one step in a pod's life took."),
        (Self::Cgroup, "kubelet_cgroup_manager_duration_seconds", "How long it took to prepare or release a pod."),
        (
            Self::Look,
            "kubelet_pleg_relist_duration_seconds",
            "How long it took to read a pod's state from the runtime.",
        ),
    ];

    fn bounds(self) -> &'static [f64] {
        match self {
            Self::PodStart | Self::PodStartWithoutPulls | Self::PodStartInAll => START_BOUNDS,
            Self::Stage => STAGE_BOUNDS,
            Self::Step | Self::Cgroup | Self::Look => Histogram::DEFAULT_BOUNDS,
        }
    }
}

/// The node's own counts.
pub(crate) struct Metrics(Option<Box<Mutex<Counts>>>);

#[derive(Default)]
struct Counts {
    version: String,
    /// With the `operation_type` or the `stage`, if the family has one.
    timings: BTreeMap<(Timing, Option<&'static str>), Histogram>,
    evictions: BTreeMap<&'static str, u64>,
    sources: Vec<Source>,
}

/// Writes series that the core does not know.
type Source = Box<dyn Fn(&mut Page) + Send>;

/// One pod's counts.
pub(crate) struct PodMetrics(Mutex<PodCounts>);

struct PodCounts {
    seen: Instant,
    /// From the start of its first pull to the end of its last.
    pulling: Option<(Instant, Instant)>,
    probes: Vec<ProbeCounts>,
}

struct ProbeCounts {
    container: String,
    kind: ProbeKind,
    /// As in [`PROBE_RESULTS`].
    results: [u64; 3],
    durations: Histogram,
}

const PROBE_RESULTS: [(Option<bool>, &str); 3] =
    [(Some(true), "successful"), (Some(false), "failed"), (None, "unknown")];

impl Default for PodMetrics {
    fn default() -> Self {
        Self(Mutex::new(PodCounts { seen: Instant::now(), pulling: None, probes: Vec::new() }))
    }
}

/// What a step's time counts towards.
#[derive(Clone, Copy)]
enum StepKind {
    Pull,
    Work(&'static str),
    Cgroup(&'static str),
}

impl StepKind {
    /// Nothing for steps that mostly wait, such as probes and the upkeep of volumes.
    fn of(action: &Action) -> Option<Self> {
        Some(match action {
            Action::Pull { .. } => Self::Pull,
            Action::Prepare => Self::Cgroup("create"),
            Action::Release => Self::Cgroup("destroy"),
            Action::CreateSandbox { .. } | Action::Start { .. } | Action::Resume { .. } => Self::Work("create"),
            Action::Resize(_) => Self::Work("update"),
            Action::Stop { .. } | Action::StopSandbox(_) => Self::Work("kill"),
            _ => return None,
        })
    }
}

/// The same step, whose time is counted when it ends.
pub(crate) fn timed<T: 'static>(
    shared: &Arc<Shared>,
    pod: &Arc<PodCell>,
    action: &Action,
    step: BoxFuture<'static, T>,
) -> BoxFuture<'static, T> {
    let Some(kind) = StepKind::of(action).filter(|_| shared.metrics.0.is_some()) else { return step };
    let (shared, pod, begun) = (Arc::clone(shared), Arc::clone(pod), Instant::now());
    Box::pin(async move {
        let outcome = step.await;
        shared.metrics.stepped(&pod, kind, begun);
        outcome
    })
}

impl Metrics {
    pub fn new(served: bool, version: &str) -> Self {
        Self(served.then(|| Box::new(Mutex::new(Counts { version: version.into(), ..Counts::default() }))))
    }

    pub fn count_eviction(&self, signal: &'static str) {
        if let Some(counts) = &self.0 {
            *counts.lock().evictions.entry(signal).or_default() += 1;
        }
    }

    pub fn add(&self, source: Source) {
        if let Some(counts) = &self.0 {
            counts.lock().sources.push(source);
        }
    }

    pub fn looked(&self, begun: Instant) {
        self.time(Timing::Look, None, begun.elapsed());
    }

    pub fn staged(&self, stage: Stage, took: Duration) {
        self.time(Timing::Stage, Some(stage.name()), took);
    }

    fn stepped(&self, pod: &PodCell, kind: StepKind, begun: Instant) {
        match kind {
            StepKind::Work(operation) => self.time(Timing::Step, Some(operation), begun.elapsed()),
            StepKind::Cgroup(operation) => self.time(Timing::Cgroup, Some(operation), begun.elapsed()),
            StepKind::Pull => {
                let pulling = &mut pod.metrics.0.lock().pulling;
                *pulling = Some((pulling.map_or(begun, |(first, _)| first.min(begun)), Instant::now()));
            }
        }
    }

    /// Counts the pod's start if this change of status is that.
    pub fn status_changed(&self, cell: &PodCell, old: &PodStatus, new: &PodStatus, now: Timestamp) {
        if old.phase.as_deref() != Some("Pending") || new.phase.as_deref() != Some("Running") {
            return;
        }
        let (pod, counts) = (cell.pod(), cell.metrics.0.lock());
        self.time(Timing::PodStart, None, counts.seen.elapsed());
        let Some(created) = &pod.metadata.creation_timestamp else { return };
        let in_all: Duration = now.duration_since(created.0).try_into().unwrap_or_default();
        self.time(Timing::PodStartInAll, None, in_all);
        if new.init_container_statuses.as_ref().is_none_or(Vec::is_empty) {
            let pulling = counts.pulling.map(|(first, last)| last - first).unwrap_or_default();
            self.time(Timing::PodStartWithoutPulls, None, in_all.saturating_sub(pulling));
        }
    }

    /// `passed` is nothing for a probe that could not be run.
    pub fn probed(&self, pod: &PodCell, container: &str, kind: ProbeKind, passed: Option<bool>, begun: Instant) {
        if self.0.is_none() {
            return;
        }
        let probes = &mut pod.metrics.0.lock().probes;
        let index = probes.iter().position(|it| it.kind == kind && it.container == container).unwrap_or_else(|| {
            probes.reserve_exact(1);
            let (results, durations) = Default::default();
            probes.push(ProbeCounts { container: container.into(), kind, results, durations });
            probes.len() - 1
        });
        let ProbeCounts { results, durations, .. } = &mut probes[index];
        for (count, (result, _)) in results.iter_mut().zip(PROBE_RESULTS) {
            *count += u64::from(result == passed);
        }
        // As under the kubelet, a failure's time is not counted: it is often just the time limit.
        if passed != Some(false) {
            durations.observe(begun.elapsed().as_secs_f64());
        }
    }

    fn time(&self, timing: Timing, operation: Option<&'static str>, took: Duration) {
        let Some(counts) = &self.0 else { return };
        let timings = &mut counts.lock().timings;
        timings
            .entry((timing, operation))
            .or_insert_with(|| Histogram::new(timing.bounds()))
            .observe(took.as_secs_f64());
    }
}

/// The text of `/metrics`.
pub(crate) fn node_page(shared: &Shared) -> String {
    let mut page = Page::default();
    page.family("kubelet_node_name", Kind::Gauge, "The node's name, as a label.")
        .sample(&[("node", &shared.name)], 1_u64);
    write_running(&mut page, shared);
    if let Some(counts) = &shared.metrics.0 {
        counts.lock().write(&mut page);
    }
    if let Some(client) = &shared.client {
        client.write_metrics(&mut page);
    }
    write_process(&mut page);
    page.finish() + &shared.backend.node().metrics()
}

impl Counts {
    fn write(&self, page: &mut Page) {
        let mut numbers = self.version.trim_start_matches('v').split('.');
        let [major, minor] = [numbers.next(), numbers.next()].map(Option::unwrap_or_default);
        page.family("kubernetes_build_info", Kind::Gauge, "The version of Kubernetes that the node speaks, as labels.")
            .sample(&[("git_version", &self.version), ("major", major), ("minor", minor)], 1_u64);
        for (timing, name, help) in Timing::ALL {
            let mut family = page.family(name, Kind::Histogram, help);
            let label = if timing == Timing::Stage { "stage" } else { "operation_type" };
            for ((_, operation), histogram) in self.timings.iter().filter(|((other, _), _)| *other == timing) {
                family.histogram(operation.map(|operation| (label, operation)).as_slice(), histogram);
            }
        }
        let mut family = page.family("kubelet_evictions", Kind::Counter, "Pods that the node has evicted.");
        for (signal, count) in &self.evictions {
            family.sample(&[("eviction_signal", signal)], *count);
        }
        self.sources.iter().for_each(|write| write(page));
    }
}

fn write_running(page: &mut Page, shared: &Shared) {
    let (mut pods, mut running, mut exited) = (0_u64, 0, 0);
    for cell in shared.pods.all() {
        let Some(status) = cell.report.borrow().status.clone() else { continue };
        let count = |test: fn(&ContainerState) -> bool| {
            let states = container_statuses(&status).flat_map(|it| [&it.state, &it.last_state]).flatten();
            states.filter(|state| test(state)).count()
        };
        let (own, mut conditions) = (count(|state| state.running.is_some()), status.conditions.iter().flatten());
        let has_sandbox = conditions.any(|it| it.type_ == "PodReadyToStartContainers" && it.status == "True");
        pods += u64::from(has_sandbox || own > 0);
        running += own;
        exited += count(|state| state.terminated.is_some());
    }
    page.family("kubelet_running_pods", Kind::Gauge, "Pods in which something runs.").sample(&[], pods);
    page.family("kubelet_running_containers", Kind::Gauge, "Containers, by their state.")
        .sample(&[("container_state", "exited")], exited)
        .sample(&[("container_state", "running")], running);
}

/// The process's own figures. These files are made in memory, and reading them never waits.
fn write_process(page: &mut Page) {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let (stat, machine) = (read("/proc/self/stat"), read("/proc/stat"));
    // Numbered as in proc(5). The program's name, which is the second, may hold anything.
    let field = |number: usize| stat.rsplit_once(')')?.1.split_whitespace().nth(number - 3)?.parse::<f64>().ok();
    let seconds = |number| Some(field(number)? / rustix::param::clock_ticks_per_second() as f64);
    let boot = machine.lines().find_map(|line| line.strip_prefix("btime ")?.parse::<f64>().ok());
    let sum = |one: Option<f64>, other: Option<f64>| Some(one? + other?);
    let resident = field(24).map(|pages| pages * rustix::param::page_size() as f64);
    let open = fs::read_dir("/proc/self/fd").ok().map(|entries| entries.count() as f64);
    let most = rustix::process::getrlimit(rustix::process::Resource::Nofile).current.map(|limit| limit as f64);
    for (name, kind, help, value) in [
        ("process_cpu_seconds_total", Kind::Counter, "Processor time used.", sum(seconds(14), seconds(15))),
        ("process_max_fds", Kind::Gauge, "The most files that may be open.", most),
        ("process_open_fds", Kind::Gauge, "Open files.", open),
        ("process_resident_memory_bytes", Kind::Gauge, "Resident memory.", resident),
        ("process_start_time_seconds", Kind::Gauge, "When it started, in Unix time.", sum(boot, seconds(22))),
        ("process_virtual_memory_bytes", Kind::Gauge, "Address space in use.", field(23)),
    ] {
        if let Some(value) = value {
            page.family(name, kind, help).sample(&[], value);
        }
    }
}

/// The text of `/metrics/probes`.
pub(crate) fn probes_page(shared: &Shared) -> String {
    let (mut page, cells) = (Page::default(), shared.pods.awake());
    let mut totals = page.family("prober_probe_total", Kind::Counter, "Probes that were run, by their result.");
    for cell in &cells {
        for probe in &cell.metrics.0.lock().probes {
            let [container, namespace, pod, kind] = probe.labels(cell);
            for (count, (_, result)) in probe.results.into_iter().zip(PROBE_RESULTS).filter(|(count, _)| *count > 0) {
                totals.sample(&[container, namespace, pod, ("pod_uid", &cell.id.uid), kind, ("result", result)], count);
            }
        }
    }
    let mut durations = page.family("prober_probe_duration_seconds", Kind::Histogram, "How long probes took.");
    for cell in &cells {
        for probe in &cell.metrics.0.lock().probes {
            durations.histogram(&probe.labels(cell), &probe.durations);
        }
    }
    page.finish()
}

impl ProbeCounts {
    fn labels<'a>(&'a self, cell: &'a PodCell) -> [(&'a str, &'a str); 4] {
        let kind = match self.kind {
            ProbeKind::Startup => "Startup",
            ProbeKind::Liveness => "Liveness",
            ProbeKind::Readiness => "Readiness",
        };
        [
            ("container", &self.container),
            ("namespace", &cell.id.namespace),
            ("pod", &cell.id.name),
            ("probe_type", kind),
        ]
    }
}
