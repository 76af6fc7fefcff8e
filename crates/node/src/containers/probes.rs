//! The step that runs one probe of one container on its schedule.

use std::{pin::pin, time::Duration};

use ferrolet_backend::{ContainerId, ProbeKind, Result, api::Probe};
use ferrolet_probe::Outcome;
use ferrolet_rules::{
    lifecycle::{Action, Done},
    probing::{Schedule, Streak, lag, probe_of},
};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until},
};

use super::steps::RunSite;

/// A probe that cannot be run at all is tried this often, and then counts for nothing.
const TRIES: usize = 3;

/// The probes that the runtime has passed since its last hint. They do not keep a pod from resting, because a runtime
/// whose pods rest gives a hint when one of its answers changes.
#[derive(Default)]
pub(super) struct Passing {
    probes: Mutex<Vec<(ContainerId, ProbeKind)>>,
    pub grown: Notify,
}

impl Passing {
    pub fn note(&self, id: &ContainerId, kind: ProbeKind, passed: bool) {
        let (mut probes, probe) = (self.probes.lock(), (id.clone(), kind));
        if !passed {
            probes.retain(|other| *other != probe);
        } else if !probes.contains(&probe) {
            probes.push(probe);
            self.grown.notify_one();
        }
    }

    pub fn forget(&self) {
        self.probes.lock().clear();
    }

    /// Whether `action` is a probe that will go on as it is until the next hint.
    pub fn covers(&self, action: &Action) -> bool {
        let Action::Probe { id, kind, verdict, .. } = action else { return false };
        (*kind == ProbeKind::Liveness || *verdict == Some(true)) && self.probes.lock().contains(&(id.clone(), *kind))
    }
}

/// Probes until the verdict is other than `verdict`. A container that was never ready has none until it is.
pub(super) async fn until_change(run: RunSite, kind: ProbeKind, since: Instant, verdict: Option<bool>) -> Result<Done> {
    let now = run.site.shared.clock.now();
    let started = now.wall.checked_sub(now.instant - since).unwrap_or(now.wall);
    let timing = |probe: &Probe| (Schedule::of(probe), since + lag(probe, started));
    let timing = run.target(&run.site.pod()).and_then(|target| probe_of(target.container, kind).map(timing));
    let Some((schedule, origin)) = timing else { return std::future::pending().await };
    let standing = verdict.or((kind == ProbeKind::Readiness).then_some(false));
    let eager = verdict.is_none() && schedule.allows_early();
    let mut early = pin!(passes_early(&run, kind, since, schedule));
    let mut streak = Streak::default();
    loop {
        tokio::select! {
            () = &mut early, if eager => return Ok(Done::Verdict(true)),
            () = sleep_until(origin + schedule.next_after(origin.elapsed())) => {}
        }
        let (begun, passed) = (Instant::now(), counted(&run, kind).await);
        run.count_probe(kind, passed, begun);
        let Some(passed) = passed else { continue };
        if let Some(verdict) = streak.add(passed, schedule).filter(|verdict| Some(*verdict) != standing) {
            return Ok(Done::Verdict(verdict));
        }
    }
}

/// Resolves if the probe passes ahead of its schedule. Failures here count for nothing, and the tries thin out.
async fn passes_early(run: &RunSite, kind: ProbeKind, since: Instant, schedule: Schedule) {
    sleep_until(since + schedule.initial_delay).await;
    let address = run
        .target(&run.site.pod())
        .and_then(|target| ferrolet_probe::address(&target, probe_of(target.container, kind)?));
    // A command costs far more than a request.
    let (mut pause, growth) =
        if address.is_some() { (Duration::from_millis(50), 2) } else { (Duration::from_millis(250), 4) };
    loop {
        if let Some(address) = address {
            while !ferrolet_probe::accepts(address).await {
                sleep(schedule.connect_pause(since.elapsed())).await;
            }
        }
        let begun = Instant::now();
        if matches!(attempt(run, kind).await, Outcome::Passed | Outcome::Warning(_)) {
            return run.count_probe(kind, Some(true), begun);
        }
        if pause >= schedule.period {
            return std::future::pending().await;
        }
        sleep(pause).await;
        pause *= growth;
    }
}

/// One scheduled probe, with its event.
async fn counted(run: &RunSite, kind: ProbeKind) -> Option<bool> {
    let mut outcome = attempt(run, kind).await;
    for _ in 1..TRIES {
        if matches!(outcome, Outcome::Error(_)) {
            outcome = attempt(run, kind).await;
        }
    }
    let (passed, reason, message) = match outcome {
        Outcome::Passed => return Some(true),
        Outcome::Warning(output) => (Some(true), "ProbeWarning", format!("{kind:?} probe warning: {output}")),
        Outcome::Failed(output) => (Some(false), "Unhealthy", format!("{kind:?} probe failed: {output}")),
        Outcome::Error(error) => {
            (None, "Unhealthy", format!("{kind:?} probe errored and resulted in unknown state: {error}"))
        }
    };
    run.site.shared.recorder.warning(&run.subject, reason, message);
    passed
}

/// Boxed, so that a probe at rest is small.
fn attempt(run: &RunSite, kind: ProbeKind) -> futures_util::future::BoxFuture<'_, Outcome> {
    Box::pin(async move {
        let pod = run.site.pod();
        match run.target(&pod).and_then(|target| Some((probe_of(target.container, kind)?, target))) {
            Some((probe, target)) => ferrolet_probe::probe(&target, kind, probe).await,
            None => Outcome::Error("the container no longer has this probe".into()),
        }
    })
}
