//! A timeline for a pod that has none, from the whole seconds in its status and its events.

use ferrolet_backend::{
    OrEmpty, PodExt, Timestamp,
    api::{Pod, PodStatus},
    is_sidecar,
};
use ferrolet_rules::{
    status::{container_statuses, is_terminal},
    timeline::{Outcome, Remark, Span, Stage, Timeline, VERSION},
};

use crate::waits::{condition, ms_between};

/// A pod's first status may be made after its first container has started.
const REPORT_LAG_SECONDS: i64 = 2;

/// There is none before a node has reported on the pod's containers, or once a restart or a loss of readiness has
/// overwritten the first times.
pub fn timeline(pod: &Pod, remarks: &[Remark]) -> Option<Timeline> {
    let status = pod.status.as_ref().filter(|status| !status.container_statuses.or_empty().is_empty())?;
    let began = status.start_time.as_ref()?.0;
    if container_statuses(status).any(|container| container.restart_count > 0) || has_relapsed(status) {
        return None;
    }
    let mut stages = Vec::new();
    let mut add = |stage, name: Option<&String>, begin, end: Option<Timestamp>| {
        let end_ms = end.map(|end| ms_between(began, end.max(begin)));
        stages.push(Span { stage, name: name.cloned(), begin_ms: ms_between(began, begin), end_ms });
    };

    // The kubelet reports the sandbox only after the pulls, which need it.
    let first_pull = remarks.iter().find(|remark| ["Pulling", "Pulled"].contains(&remark.reason.as_str()));
    let sandbox = [true_since(status, "PodReadyToStartContainers"), first_pull.map(|remark| remark.time)];
    let sandbox = sandbox.into_iter().flatten().min();
    if sandbox.is_some() || !is_terminal(status) {
        add(Stage::Sandbox, None, began, sandbox);
    }
    let mut last_end = None;
    for (slot, spec) in pod.declared_containers().enumerate() {
        let name = Some(&spec.name);
        let told =
            |reason| remarks.iter().find(|it| it.reason == reason && it.container.as_ref() == name).map(|it| it.time);
        let Some(container) = container_statuses(status).find(|container| container.name == spec.name) else {
            continue;
        };
        let (running, end) =
            container.state.as_ref().map_or((None, None), |it| (it.running.as_ref(), it.terminated.as_ref()));
        let started = running.map(|it| &it.started_at).or(end.map(|it| &it.started_at)).and_then(Option::as_ref);
        let (started, finished) = (started.map(|time| time.0), end.and_then(|end| Some(end.finished_at.as_ref()?.0)));
        last_end = last_end.max(finished);
        if let Some(begin) = told("Pulling") {
            add(Stage::Pull, name, begin, told("Pulled").or(started));
        }
        if let Some(begin) = [told("Pulled"), started].into_iter().flatten().min() {
            add(Stage::Start, name, begin, started);
        }
        let Some(started) = started else { continue };
        if slot < pod.init_containers().len() && !is_sidecar(spec) {
            add(Stage::Init, name, started, finished);
        } else if running.is_some() && spec.readiness_probe.as_ref().or(spec.startup_probe.as_ref()).is_some() {
            // Only the pod's readiness has a time, so a container that is ready before the pod has no span.
            let ready = true_since(status, "ContainersReady");
            if ready.is_some() || !container.ready {
                add(Stage::Readiness, name, started, ready);
            }
        }
    }
    stages.sort_by_key(|span| span.begin_ms);

    // `Ready` also changes whenever the node goes silent.
    let last_step = if pod.spec().readiness_gates.or_empty().is_empty() { "ContainersReady" } else { "Ready" };
    let (outcome, end) = match (status.phase.as_deref(), true_since(status, last_step)) {
        (Some("Succeeded"), _) => (Some(Outcome::Succeeded), last_end),
        (Some("Failed"), _) => (Some(Outcome::Failed), last_end),
        (_, ready) => (ready.map(|_| Outcome::Ready), ready),
    };
    let elapsed_ms = stages.iter().filter_map(|span| span.end_ms).chain(end.map(|end| ms_between(began, end))).max();
    let elapsed_ms = elapsed_ms.unwrap_or_default();
    Some(Timeline { version: VERSION, began, elapsed_ms, outcome, resumed: false, truncated: false, stages })
}

/// Whether the containers became unready after one of them had started, so that they were ready before.
fn has_relapsed(status: &PodStatus) -> bool {
    let unready = condition(status, "ContainersReady").filter(|it| it.status != "True" && !is_terminal(status));
    let since = unready.and_then(|it| it.last_transition_time.as_ref());
    let mut starts =
        container_statuses(status).filter_map(|it| it.state.as_ref()?.running.as_ref()?.started_at.as_ref());
    starts.any(|started| since.is_some_and(|since| since.0.duration_since(started.0).as_secs() > REPORT_LAG_SECONDS))
}

fn true_since(status: &PodStatus, kind: &str) -> Option<Timestamp> {
    Some(condition(status, kind).filter(|condition| condition.status == "True")?.last_transition_time.as_ref()?.0)
}
