//! The pod conditions that the node owns.

use ferrolet_backend::{
    OrEmpty, PodExt,
    api::{PodCondition, PodStatus},
};
use ferrolet_formats::go_quote;

use super::{ContainerView, Phase, PodView, Surroundings, text};
use crate::{roster::Role, time::api_time};

/// The condition of a resize that is not granted.
pub const RESIZE_PENDING: &str = "PodResizePending";
/// The condition of a resize that is granted and not yet in force.
pub const RESIZE_IN_PROGRESS: &str = "PodResizeInProgress";
/// Others write this one too, so the node adds it and never removes it.
pub(super) const DISRUPTION_TARGET: &str = "DisruptionTarget";
/// Its message keeps a provider's name for the pod. An annotation would let the pod's owner name another's job.
const SUBMITTED: &str = "ProviderAccepted";
pub(super) const OWN: [&str; 8] = [
    SUBMITTED,
    RESIZE_PENDING,
    RESIZE_IN_PROGRESS,
    "PodReadyToStartContainers",
    "Initialized",
    "Ready",
    "ContainersReady",
    "PodScheduled",
];

/// A condition's truth, reason and message.
#[derive(Clone)]
struct Finding(bool, &'static str, String);

const FINE: Finding = Finding(true, "", String::new());

pub(super) fn conditions(view: &PodView<'_>, phase: Phase, around: Surroundings<'_>) -> Vec<PodCondition> {
    let containers_ready = containers_ready(view, phase);
    let ready = if containers_ready.0 { gates(view, around.published) } else { containers_ready.clone() };
    let disruption = view.failure.filter(|failure| failure.disruption && view.ended);
    let findings = [
        (DISRUPTION_TARGET, disruption.map(|failure| Finding(true, "TerminationByKubelet", failure.message.clone()))),
        (SUBMITTED, view.handle.map(|handle| Finding(true, "", handle.to_owned()))),
        (RESIZE_PENDING, around.resize_pending.map(|pending| Finding(true, pending.reason, pending.message.clone()))),
        (
            RESIZE_IN_PROGRESS,
            view.resizing.map(|error| error.map_or(FINE, |error| Finding(true, "Error", error.into()))),
        ),
        ("PodReadyToStartContainers", Some(Finding(view.sandbox_ready, "", String::new()))),
        ("Initialized", Some(initialized(view, phase))),
        ("Ready", Some(ready)),
        ("ContainersReady", Some(containers_ready)),
        ("PodScheduled", Some(FINE)),
    ];
    let mut conditions: Vec<_> = findings
        .into_iter()
        .filter_map(|(kind, finding)| {
            let Finding(holds, reason, message) = finding?;
            let status = if holds { "True" } else { "False" };
            let unchanged = find(around.previous, kind).filter(|previous| previous.status == status);
            let since = unchanged.and_then(|previous| previous.last_transition_time.clone());
            Some(PodCondition {
                type_: kind.to_owned(),
                status: status.to_owned(),
                reason: text(reason),
                message: text(&message),
                last_transition_time: since.or_else(|| Some(api_time(around.now))),
                last_probe_time: None,
                observed_generation: view.pod.metadata.generation,
            })
        })
        .collect();
    conditions.shrink_to_fit();
    conditions
}

fn names<'a>(containers: impl Iterator<Item = &'a ContainerView<'a>>) -> Option<String> {
    let names: Vec<&str> = containers.map(|view| view.container.name.as_str()).collect();
    (!names.is_empty()).then(|| format!("[{}]", names.join(" ")))
}

fn initialized(view: &PodView<'_>, phase: Phase) -> Finding {
    let incomplete = view.containers.iter().filter(|container| match container.role {
        Role::Init => !container.ready,
        Role::Sidecar => !container.started,
        Role::Regular | Role::Ephemeral => false,
    });
    match names(incomplete) {
        _ if phase == Phase::Succeeded => Finding(true, "PodCompleted", String::new()),
        Some(names) if !view.of_role(Role::Regular).any(ContainerView::has_run) => {
            Finding(false, "ContainersNotInitialized", format!("containers with incomplete status: {names}"))
        }
        _ => FINE,
    }
}

fn containers_ready(view: &PodView<'_>, phase: Phase) -> Finding {
    let counted = view.of_role(Role::Sidecar).chain(view.of_role(Role::Regular));
    match (phase, names(counted.filter(|container| !container.ready || view.failure.is_some()))) {
        (Phase::Succeeded, _) => Finding(false, "PodCompleted", String::new()),
        (Phase::Failed, _) => Finding(false, "PodFailed", String::new()),
        (_, Some(names)) => Finding(false, "ContainersNotReady", format!("containers with unready status: {names}")),
        (_, None) => FINE,
    }
}

fn gates(view: &PodView<'_>, published: Option<&PodStatus>) -> Finding {
    let closed = view.pod.spec().readiness_gates.or_empty().iter().filter_map(|gate| {
        let name = go_quote(&gate.condition_type);
        match published.and_then(|status| find(status, &gate.condition_type)).map(|condition| condition.status.as_str())
        {
            Some("True") => None,
            Some(other) => Some(format!("the status of pod readiness gate {name} is not \"True\", but {other}")),
            None => Some(format!("corresponding condition of pod readiness gate {name} does not exist.")),
        }
    });
    let closed: Vec<String> = closed.collect();
    if closed.is_empty() { FINE } else { Finding(false, "ReadinessGatesNotReady", closed.join(", ")) }
}

pub(super) fn find<'a>(status: &'a PodStatus, kind: &str) -> Option<&'a PodCondition> {
    status.conditions.or_empty().iter().find(|condition| condition.type_ == kind)
}

/// Whether a status has this condition, and it is true.
pub fn has_condition(status: &PodStatus, kind: &str) -> bool {
    find(status, kind).is_some_and(|condition| condition.status == "True")
}

/// Whether a status says that the pod should get traffic.
pub fn is_ready(status: &PodStatus) -> bool {
    has_condition(status, "Ready")
}

/// The provider's own name for the pod, as an earlier agent published it.
pub fn published_handle(status: &PodStatus) -> Option<String> {
    find(status, SUBMITTED)?.message.clone()
}
