//! How a simulated container behaves.

use std::time::Duration;

use ferrolet_backend::ProbeKind;

use crate::Usage;

/// The causes in one run of a container; what follows from them is the node's business. By default it starts at once,
/// passes every probe, and runs until it is asked to stop.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Script {
    /// How long the pull of its image takes.
    pub pull_time: Duration,
    /// Why the pull fails.
    pub pull_error: Option<String>,
    /// The time from created to running.
    pub start_time: Duration,
    /// Why its program cannot be started. That leaves a run that exited with 128.
    pub start_error: Option<String>,
    /// The lines that it prints when it starts.
    pub output: Vec<String>,
    /// How long it runs before it exits by itself.
    pub run_time: Option<Duration>,
    /// The code that it then exits with.
    pub exit_code: i32,
    /// The reason that is then given, such as `OOMKilled`.
    pub exit_reason: String,
    /// How long it takes to obey SIGTERM. With [`Duration::MAX`] it never does.
    pub stop_time: Duration,
    /// The code that it then exits with.
    pub stop_code: i32,
    /// How long each hook runs.
    pub hook_time: Duration,
    /// The code that each hook exits with.
    pub hook_code: i32,
    /// The answers to its startup probe.
    pub startup: Verdicts,
    /// The answers to its liveness probe.
    pub liveness: Verdicts,
    /// The answers to its readiness probe.
    pub readiness: Verdicts,
    /// What it uses while it runs.
    pub usage: Usage,
}

impl Script {
    /// A container that exits by itself.
    pub fn exits(after: Duration, code: i32) -> Self {
        Self { run_time: Some(after), exit_code: code, ..Self::default() }
    }

    /// The ages at which the answer to a probe may change.
    pub(crate) fn turns(&self) -> impl Iterator<Item = Duration> {
        [&self.startup, &self.liveness, &self.readiness].into_iter().flat_map(|it| &it.0).map(|(age, _)| *age)
    }

    pub(crate) fn passes(&self, kind: ProbeKind, age: Duration) -> bool {
        let Verdicts(changes) = match kind {
            ProbeKind::Startup => &self.startup,
            ProbeKind::Liveness => &self.liveness,
            ProbeKind::Readiness => &self.readiness,
        };
        changes.iter().filter(|(from, _)| *from <= age).max_by_key(|(from, _)| from).is_none_or(|(_, passes)| *passes)
    }
}

/// A probe's answers over the life of a run. By default it always passes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Verdicts(Vec<(Duration, bool)>);

impl Verdicts {
    /// It fails from the start.
    pub fn failing() -> Self {
        Self::default().then(Duration::ZERO, false)
    }

    /// From this age of the run on, it gives this answer.
    #[must_use]
    pub fn then(mut self, age: Duration, passes: bool) -> Self {
        self.0.push((age, passes));
        self
    }
}
