//! What a pod is waiting for, as a function of the pod, its events and its timeline.
//!
//! The status decides where the pod stands. Events outlive what they tell of, so they only supply the cause.

mod containers;
#[cfg(test)]
mod tests;

use ferrolet_backend::{
    OrEmpty, PodExt, Timestamp,
    api::{ContainerStateTerminated, Pod, PodCondition, PodStatus},
};
use ferrolet_rules::{
    status::{container_statuses, has_condition, is_ready, is_terminal},
    timeline::{Account, Remark, Span, Stage, span_of_time},
};
use serde::Serialize;

/// One thing that a pod waits for, or the fact that it waits for nothing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Wait {
    pub reason: Reason,
    pub container: Option<String>,
    /// A sentence of ours.
    pub summary: String,
    /// The words of the node, the runtime or the scheduler.
    pub detail: Option<String>,
    /// What to look at next.
    pub next: Option<String>,
}

/// These names are part of the JSON.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Reason {
    Ready,
    Succeeded,
    Failed,
    Evicted,
    Rejected,
    Terminating,
    Finalizers,
    SchedulingGates,
    Scheduling,
    Node,
    Admission,
    Volume,
    Sandbox,
    Pulling,
    PullFailed,
    Configuration,
    Starting,
    StartFailed,
    InitContainer,
    Crashing,
    StartupProbe,
    ReadinessProbe,
    ReadinessGates,
    Exited,
}

impl Wait {
    fn new(reason: Reason, summary: impl Into<String>) -> Self {
        Self { reason, container: None, summary: summary.into(), detail: None, next: None }
    }

    fn detail(self, detail: Option<&String>) -> Self {
        Self { detail: detail.filter(|detail| !detail.is_empty()).cloned().or(self.detail), ..self }
    }

    fn told_by(self, remark: Option<&Remark>) -> Self {
        self.detail(remark.map(|remark| &remark.message))
    }

    fn next(self, next: impl Into<String>) -> Self {
        Self { next: Some(next.into()), ..self }
    }
}

struct Case<'a> {
    pod: &'a Pod,
    status: &'a PodStatus,
    account: &'a Account,
    now: Timestamp,
}

/// At least one, the most telling first.
pub fn waits(pod: &Pod, account: &Account, now: Timestamp) -> Vec<Wait> {
    let blank = PodStatus::default();
    let case = Case { pod, status: pod.status.as_ref().unwrap_or(&blank), account, now };
    if pod.metadata.deletion_timestamp.is_some() || account.removed {
        return case.deletion();
    }
    let whole = case.end().or_else(|| case.scheduling()).or_else(|| case.arrival()).or_else(|| case.running());
    whole.map_or_else(|| case.containers(), |wait| vec![wait])
}

/// Milliseconds from one time to another, and none if it is earlier.
pub fn ms_between(from: Timestamp, to: Timestamp) -> u64 {
    to.duration_since(from).as_millis().try_into().unwrap_or(0)
}

pub fn condition<'a>(status: &'a PodStatus, kind: &str) -> Option<&'a PodCondition> {
    status.conditions.or_empty().iter().find(|condition| condition.type_ == kind)
}

/// Their names.
pub fn running_containers(status: &PodStatus) -> Vec<&str> {
    let running = container_statuses(status).filter(|it| it.state.as_ref().is_some_and(|it| it.running.is_some()));
    running.map(|container| container.name.as_str()).collect()
}

/// Such as `137 (OOMKilled)`.
fn exit_code(end: &ContainerStateTerminated) -> String {
    match end.reason.as_deref().filter(|reason| !["Error", "Completed"].contains(reason)) {
        Some(reason) => format!("{} ({reason})", end.exit_code),
        None => end.exit_code.to_string(),
    }
}

impl Case<'_> {
    fn node(&self) -> Option<&str> {
        self.pod.spec().node_name.as_deref().filter(|name| !name.is_empty())
    }

    fn describe_node(&self) -> String {
        format!("kubectl describe node {}", self.node().unwrap_or_default())
    }

    fn logs(&self, container: &str) -> String {
        format!("kubectl logs -n {} {} -c {container}", self.pod.namespace(), self.pod.name())
    }

    fn latest(&self, test: &dyn Fn(&Remark) -> bool) -> Option<&Remark> {
        self.account.remarks.iter().rfind(|remark| test(remark))
    }

    fn latest_of(&self, reasons: &[&str]) -> Option<&Remark> {
        self.latest(&|remark| reasons.contains(&remark.reason.as_str()))
    }

    /// The spans of one stage that are under way.
    fn open(&self, stage: Stage) -> impl Iterator<Item = &Span> {
        let under_way = self.account.timeline.iter().filter(|timeline| timeline.outcome.is_none());
        under_way.flat_map(|timeline| timeline.open()).filter(move |span| span.stage == stage)
    }

    fn deletion(&self) -> Vec<Wait> {
        let finalizers = self.pod.metadata.finalizers.or_empty();
        let held = (!finalizers.is_empty()).then(|| {
            Wait::new(Reason::Finalizers, format!("It is deleted, and kept by finalizers: {}.", finalizers.join(", ")))
                .next("See whether the controller that owns each finalizer runs.")
        });
        let node_is_done = self.node().is_none()
            || (is_terminal(self.status) && self.pod.metadata.deletion_grace_period_seconds == Some(0));
        match held {
            Some(held) if node_is_done => vec![held],
            held => [self.termination()].into_iter().chain(held).collect(),
        }
    }

    fn termination(&self) -> Wait {
        let running = running_containers(self.status).join(", ");
        let trouble = self.latest_of(&["FailedKillPod", "FailedPreStopHook", "FailedSync"]);
        let wait = |summary: String| Wait::new(Reason::Terminating, summary).told_by(trouble);
        let ask_the_node = format!("See whether the node is up, and then its agent's log: {}", self.describe_node());
        // This time is the end of the grace period.
        match self.pod.metadata.deletion_timestamp.as_ref().map(|time| time.0) {
            _ if running.is_empty() => {
                wait("It is deleted, and waits for its node to remove its sandbox and volumes.".into())
                    .next(ask_the_node)
            }
            Some(end) if end <= self.now => {
                let late = span_of_time(ms_between(end, self.now));
                wait(format!("Its grace period ended {late} ago, and these still show as running: {running}."))
                    .next(ask_the_node)
            }
            end => {
                let left = end.map(|end| format!(", with {} of grace left", span_of_time(ms_between(self.now, end))));
                wait(format!("It is stopping{}, and waits for these to exit: {running}.", left.unwrap_or_default()))
                    .next("A container that uses up its grace period has a slow preStop hook, or ignores its stop signal.")
            }
        }
    }

    fn end(&self) -> Option<Wait> {
        let PodStatus { phase, reason, message, .. } = self.status;
        if phase.as_deref() == Some("Succeeded") {
            return Some(Wait::new(Reason::Succeeded, "It has succeeded, and waits for nothing."));
        } else if !is_terminal(self.status) {
            return None;
        }
        let rejected = message.as_ref().is_some_and(|message| message.starts_with("Pod was rejected"));
        let wait = match reason.as_deref() {
            Some(reason) if rejected => Wait::new(Reason::Rejected, format!("Its node refused it for good: {reason}."))
                .next(self.describe_node()),
            Some(reason @ ("Evicted" | "Preempting" | "Terminated")) => {
                Wait::new(Reason::Evicted, format!("Its node stopped it for good: {reason}."))
                    .next(self.describe_node())
            }
            Some(reason) => Wait::new(Reason::Failed, format!("It has failed: {reason}.")),
            None => self.failed_container().unwrap_or_else(|| Wait::new(Reason::Failed, "It has failed.")),
        };
        Some(wait.detail(message.as_ref()))
    }

    fn failed_container(&self) -> Option<Wait> {
        let is_sidecar = |name: &str| {
            self.pod.init_containers().iter().any(|it| it.name == name && ferrolet_backend::is_sidecar(it))
        };
        // A sidecar is stopped at the pod's end, and its code says nothing about the pod.
        container_statuses(self.status).filter(|status| !is_sidecar(&status.name)).find_map(|status| {
            let (name, end) =
                (&status.name, status.state.as_ref()?.terminated.as_ref().filter(|end| end.exit_code != 0)?);
            let wait = Wait::new(Reason::Failed, format!("It has failed: {name} exited with {}.", exit_code(end)));
            Some(Wait { container: Some(name.clone()), ..wait.detail(end.message.as_ref()).next(self.logs(name)) })
        })
    }

    fn scheduling(&self) -> Option<Wait> {
        if self.node().is_some() {
            return None;
        }
        let gates = Vec::from_iter(self.pod.spec().scheduling_gates.or_empty().iter().map(|gate| gate.name.as_str()));
        if !gates.is_empty() {
            let summary = format!("It is not scheduled until these gates are removed: {}.", gates.join(", "));
            return Some(Wait::new(Reason::SchedulingGates, summary).next("See the controller that owns each gate."));
        }
        Some(match condition(self.status, "PodScheduled").and_then(|condition| condition.message.as_ref()) {
            Some(message) => Wait::new(Reason::Scheduling, "The scheduler finds no node for it.")
                .detail(Some(message))
                .next("Compare its requests, selectors and tolerations with: kubectl describe nodes"),
            None => {
                let scheduler = self.pod.spec().scheduler_name.as_deref().unwrap_or("default-scheduler");
                Wait::new(Reason::Scheduling, "No scheduler has looked at it yet.")
                    .next(format!("See whether the scheduler named {scheduler} runs."))
            }
        })
    }

    /// From the pod's binding until its node reports on its containers.
    fn arrival(&self) -> Option<Wait> {
        let PodStatus { reason, message, container_statuses, .. } = self.status;
        let (node, unreported) = (self.node().unwrap_or_default(), container_statuses.or_empty().is_empty());
        let wait = match reason.as_deref() {
            Some("NotAdmitted") => Wait::new(Reason::Admission, format!("Node {node} will not admit it for now.")),
            Some(reason) => Wait::new(Reason::Node, format!("It is held up on node {node}: {reason}.")),
            None if !unreported => return None,
            None if self.open(Stage::Admission).next().is_some() => Wait::new(
                Reason::Admission,
                format!("It waits for pods that are stopping to make room on node {node}."),
            ),
            None if self.account.timeline.is_some() => {
                Wait::new(Reason::Node, format!("Node {node} has admitted it, and waits to hear from its runtime."))
            }
            None => Wait::new(Reason::Node, format!("Node {node} has not picked it up.")),
        };
        Some(wait.detail(message.as_ref()).next(self.describe_node()))
    }

    /// What concerns the whole of a pod whose containers run.
    fn running(&self) -> Option<Wait> {
        if is_ready(self.status) {
            return Some(Wait::new(Reason::Ready, "It is ready, and waits for nothing."));
        }
        if let Some(remark) = self.latest_of(&["Evicted", "Preempting", "DeadlineExceeded"]) {
            let wait = Wait::new(Reason::Terminating, format!("Its node is stopping it: {}.", remark.reason));
            return Some(wait.told_by(Some(remark)).next(self.describe_node()));
        }
        let ready = condition(self.status, "Ready").filter(|_| has_condition(self.status, "ContainersReady"))?;
        Some(if ready.reason.as_deref() == Some("ReadinessGatesNotReady") {
            Wait::new(Reason::ReadinessGates, "Its containers are ready, and its readiness gates are not.")
                .detail(ready.message.as_ref())
                .next("See the controller that sets each gate's condition.")
        } else {
            Wait::new(Reason::Node, "The control plane has marked it unready, as it does when a node goes silent.")
                .next(self.describe_node())
        })
    }
}
