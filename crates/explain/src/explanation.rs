//! All that is said of a pod, which is also the shape of `--json`.

use ferrolet_backend::{OrEmpty, PodExt, Timestamp};
use ferrolet_rules::{
    status::{is_ready, is_terminal},
    timeline::{Timeline, VERSION, span_of_time},
};
use serde::Serialize;

use crate::{
    Evidence, Source, estimate,
    waits::{Wait, ms_between, waits},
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
        let unfinished = |timeline: &mut Timeline| timeline.outcome.is_none();
        if (is_ready(&status) || is_terminal(&status)) && account.timeline.take_if(unfinished).is_some() {
            notes.push("The end of the start has not been reported, or the agent was restarted before it.".into());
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
            if timeline.outcome.is_none() {
                timeline.elapsed_ms = timeline.elapsed_ms.max(ms_between(timeline.began, now));
            }
            let created = pod.metadata.creation_timestamp.as_ref().filter(|_| !timeline.resumed);
            let delay = created.map_or(0, |created| ms_between(created.0, timeline.began));
            let late = format!("The pod reached its node {} after it was created.", span_of_time(delay));
            let caveats = [
                (
                    estimated,
                    "The stages are estimated in whole seconds from status and events; sandbox includes volumes.",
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
