//! What a node tells of one pod beyond its status: the stages of its start, and its latest warnings.
//!
//! Other versions of the program read these as JSON. A field may be added; any other change needs a new [`VERSION`].

use ferrolet_backend::Timestamp;
use serde::{Deserialize, Serialize};

/// The version of the JSON.
pub const VERSION: u32 = 1;
/// The reason of the event that carries a timeline.
pub const EVENT_REASON: &str = "StartTimeline";
/// The annotation of that event which holds it.
pub const ANNOTATION: &str = "explain.ferrolet/timeline";

/// The stages of one pod's start. Times are milliseconds since it began.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Timeline {
    /// [`VERSION`].
    pub version: u32,
    /// When the agent first saw the pod.
    pub began: Timestamp,
    /// How long the start took, or has taken so far.
    pub elapsed_ms: u64,
    /// How it ended, if it has.
    pub outcome: Option<Outcome>,
    /// Whether an earlier agent had the pod first, so that what happened before is not here.
    pub resumed: bool,
    /// Whether the pod has more volumes or containers than are timed.
    pub truncated: bool,
    /// In the order in which they began.
    pub stages: Vec<Span>,
}

/// How a start ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    /// The pod became ready.
    Ready,
    /// It succeeded before it was seen to be ready.
    Succeeded,
    /// It failed or was stopped before it was ready.
    Failed,
}

/// One stage, from its first try until it worked.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Span {
    /// What was being done.
    pub stage: Stage,
    /// The volume or container that it was done for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// When it began.
    pub begin_ms: u64,
    /// When it ended, if it has.
    pub end_ms: Option<u64>,
}

/// A part of a pod's start.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    /// Until the node has room for the pod.
    Admission,
    /// Its cgroup, devices and runtime class.
    Prepare,
    /// One volume.
    Volume,
    /// Its sandbox and network.
    Sandbox,
    /// Finding or fetching a container's image.
    Pull,
    /// Resolving, creating and starting a container.
    Start,
    /// A container's `postStart` hook.
    PostStart,
    /// From an init container's start until it has succeeded.
    Init,
    /// Until a container's startup probe passes.
    StartupProbe,
    /// From a container's start until it is ready.
    Readiness,
    /// From when all containers are ready until the pod's gates are open.
    ReadinessGates,
}

impl Stage {
    /// Its name in JSON, in text and in metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Admission => "admission",
            Self::Prepare => "prepare",
            Self::Volume => "volume",
            Self::Sandbox => "sandbox",
            Self::Pull => "pull",
            Self::Start => "start",
            Self::PostStart => "post-start",
            Self::Init => "init",
            Self::StartupProbe => "startup-probe",
            Self::Readiness => "readiness",
            Self::ReadinessGates => "readiness-gates",
        }
    }
}

impl Span {
    /// Such as `sandbox` or `pull web`.
    pub fn label(&self) -> String {
        self.name.as_ref().map_or_else(|| self.stage.name().into(), |name| format!("{} {name}", self.stage.name()))
    }
}

impl Timeline {
    /// The stages that have not ended.
    pub fn open(&self) -> impl Iterator<Item = &Span> {
        self.stages.iter().filter(|span| span.end_ms.is_none())
    }

    /// One line on how it went.
    pub fn summary(&self) -> String {
        let elapsed = span_of_time(self.elapsed_ms);
        let opening = match self.outcome {
            Some(Outcome::Ready) => format!("Became ready in {elapsed}"),
            Some(Outcome::Succeeded) => format!("Succeeded in {elapsed}"),
            Some(Outcome::Failed) => format!("Ended after {elapsed}, before it was ready"),
            None => format!("Not ready after {elapsed}"),
        };
        if let Some(open) = self.open().next() {
            let others = self.open().count() - 1;
            let others = if others > 0 { format!(" and {others} more") } else { String::new() };
            return format!("{opening}; unfinished: {}{others}", open.label());
        }
        let took = |span: &Span| span.end_ms.unwrap_or_default().saturating_sub(span.begin_ms);
        match self.stages.iter().max_by_key(|span| took(span)) {
            Some(longest) => format!("{opening}; longest: {} ({})", longest.label(), span_of_time(took(longest))),
            None => opening,
        }
    }
}

/// Milliseconds, to about three digits.
pub fn span_of_time(ms: u64) -> String {
    let seconds = ms / 1000;
    match seconds {
        0 => format!("{ms}ms"),
        1..60 => format!("{seconds}.{}s", ms % 1000 / 100),
        60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        _ => format!("{}h{:02}m", seconds / 3600, seconds % 3600 / 60),
    }
}

/// One event of a pod.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remark {
    /// When it last happened.
    pub time: Timestamp,
    /// The container that it is about.
    pub container: Option<String>,
    /// Such as `FailedMount`.
    pub reason: String,
    /// The rest.
    pub message: String,
}

/// What an agent knows of one of its pods beside the status.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    /// The start, unless the pod was running before this agent was.
    pub timeline: Option<Timeline>,
    /// The latest warnings since the pod last became ready, the oldest first.
    pub remarks: Vec<Remark>,
    /// Whether its source has dropped it.
    pub removed: bool,
}
