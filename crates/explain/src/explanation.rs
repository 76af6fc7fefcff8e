//! All that is said of a pod, which is also the shape of `--json`.

use ferrolet_backend::{OrEmpty, PodExt, Timestamp, api::PodStatus};
use ferrolet_rules::{
    status::{is_ready, is_terminal},
    timeline::{Span, Stage, Timeline, VERSION, span_of_time},
};
use serde::Serialize;

use crate::{
    Evidence, Source, estimate,
    waits::{Wait, ms_between, running_containers, waits},
};

/// Creation times are in whole seconds and by another clock, so a shorter delay means nothing.
const NOTABLE_DELAY_MS: u64 = 3000;

/// What a pod is waiting for, and how its start went.
#[derive(Debug, Serialize)]
pub struct Explanation {
    version: u32,
    pub(crate) source: Source,
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) node: Option<String>,
    pub(crate) phase: String,
    pub(crate) waits: Vec<Wait>,
    pub(crate) timeline: Option<Timeline>,
    /// Whether the timeline is made from the status and the events.
    pub(crate) estimated: bool,
    /// What is missing or uncertain.
    pub(crate) notes: Vec<String>,
}

impl Explanation {
    /// Explains the pod as of `now`.
    pub fn new(evidence: Evidence, now: Timestamp) -> Self {
        let Evidence { source, pod, mut account, gaps: mut notes } = evidence;
        let status = pod.status.clone().unwrap_or_default();
        if source == Source::Api && account.timeline.take_if(|timeline| is_overtaken(timeline, &status)).is_some() {
            notes.push("The event's timeline is behind the status: it is too soon, or its agent has gone.".into());
        }
        if account.timeline.is_none() && notes.is_empty() && !status.container_statuses.or_empty().is_empty() {
            notes.push(String::from(match source {
                Source::Agent => "The pod started before this agent did, so the agent has no timeline of it.",
                Source::Api => {
                    "No event holds a timeline: it is too soon, it has expired, or the node is no ferrolet kubelet."
                }
            }));
        }
        let waits = waits(&pod, &account, now);
        let estimate = account.timeline.is_none().then(|| estimate::timeline(&pod, &account.remarks)).flatten();
        let estimated = estimate.is_some();
        let mut timeline = account.timeline.or(estimate);
        if let Some(timeline) = &mut timeline {
            // An agent has just measured the time itself, on a clock that is never set.
            if timeline.outcome.is_none() && (source == Source::Api || estimated) {
                timeline.elapsed_ms = timeline.elapsed_ms.max(ms_between(timeline.began, now));
            }
            let created = pod.metadata.creation_timestamp.as_ref().filter(|_| !timeline.resumed);
            let delay = created.map_or(0, |created| ms_between(created.0, timeline.began));
            let late = format!("The pod reached its node {} after it was created.", span_of_time(delay));
            let caveats = [
                (
                    estimated,
                    "The stages are estimated in whole seconds: sandbox includes volumes, and readiness any relapse.",
                ),
                (timeline.resumed, "The stages count from a restart of the agent."),
                (timeline.truncated, "The pod has more volumes or containers than are timed."),
                (delay >= NOTABLE_DELAY_MS, &late),
            ];
            notes.extend(caveats.into_iter().filter(|(holds, _)| *holds).map(|(_, note)| note.to_owned()));
        }
        Self {
            version: VERSION,
            source,
            namespace: pod.namespace().into(),
            name: pod.name().into(),
            node: pod.spec().node_name.clone(),
            phase: status.phase.unwrap_or_else(|| "Pending".into()),
            waits,
            timeline,
            estimated,
            notes,
        }
    }
}

/// Whether the pod has got past something that the timeline still waits for.
fn is_overtaken(timeline: &Timeline, status: &PodStatus) -> bool {
    let running = running_containers(status);
    let is_past = |span: &Span| match span.stage {
        Stage::Admission | Stage::Prepare | Stage::Volume | Stage::Sandbox => !running.is_empty(),
        Stage::Pull | Stage::Start => span.name.as_deref().is_some_and(|name| running.contains(&name)),
        _ => false,
    };
    timeline.outcome.is_none() && (is_ready(status) || is_terminal(status) || timeline.open().any(is_past))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{at, container, evidence, timeline};

    /// A pod whose container has run since second 2, with these conditions and the seconds of their last changes.
    fn running(conditions: &[(&str, &str, i64)]) -> Value {
        let condition =
            |&(kind, status, second): &_| json!({"type": kind, "status": status, "lastTransitionTime": at(second)});
        let app = container("app", json!({"running": {"startedAt": at(2)}}), false);
        json!({
            "spec": {"containers": [{"name": "app", "readinessProbe": {}}]},
            "status": {
                "phase": "Running",
                "startTime": at(0),
                "conditions": Vec::from_iter(conditions.iter().map(condition)),
                "containerStatuses": [app],
            },
        })
    }

    #[test]
    fn a_timeline_that_an_earlier_agent_left_gives_way_to_the_status() {
        for (stage, name, estimated) in [
            (Stage::Volume, "data", true),
            (Stage::Pull, "app", true),
            (Stage::Pull, "other", false),
            (Stage::Readiness, "app", false),
        ] {
            let left = evidence(running(&[]), Vec::new(), Some(timeline(&[(stage, name, 0, None)])));
            assert_eq!(Explanation::new(left, at(60)).estimated, estimated, "{stage:?} {name}");
        }
    }

    #[test]
    fn a_step_of_the_clock_does_not_stretch_an_agents_timeline() {
        let told = Timeline { elapsed_ms: 7000, ..timeline(&[(Stage::Readiness, "app", 0, None)]) };
        let evidence = Evidence { source: Source::Agent, ..evidence(running(&[]), Vec::new(), Some(told)) };
        assert_eq!(Explanation::new(evidence, at(86_400)).timeline.unwrap().elapsed_ms, 7000);
    }

    #[test]
    fn trouble_in_later_life_is_not_taken_for_a_slow_start() {
        let estimate = |conditions| {
            let timeline = Explanation::new(evidence(running(conditions), Vec::new(), None), at(90_000)).timeline;
            timeline.map(|timeline| timeline.elapsed_ms / 1000)
        };
        assert_eq!(estimate(&[("ContainersReady", "True", 5), ("Ready", "True", 80_000)]), Some(5), "a silent node");
        assert_eq!(estimate(&[("ContainersReady", "True", 5), ("Ready", "False", 80_000)]), Some(5), "still silent");
        assert_eq!(estimate(&[("ContainersReady", "False", 80_000), ("Ready", "False", 80_000)]), None, "a relapse");
        assert_eq!(estimate(&[("ContainersReady", "False", 0), ("Ready", "False", 0)]), Some(90_000), "never ready");
    }
}
