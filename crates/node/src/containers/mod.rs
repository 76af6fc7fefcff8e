//! Drives one pod on a container runtime: reads its facts, asks the lifecycle for a plan, and keeps exactly the
//! plan's steps under way. Every wake-up leads to the same pass, so start-up, retry and update are one path.

mod probes;
mod pull;
mod steps;
mod volumes;

use std::{collections::BTreeSet, sync::Arc};

use ferrolet_api::Subject;
use ferrolet_backend::{ContainerRuntime, PodFacts, Result};
use ferrolet_resolve::References;
use ferrolet_rules::{
    lifecycle::{Action, Done, Lifecycle, Notice, Slot, Stage},
    time::Backoff,
};
use futures_util::future::{BoxFuture, OptionFuture};
pub(crate) use pull::PullQueue;
use steps::{Progress, Site};
use tokio::{task::JoinSet, time::Instant};
use tokio_util::sync::CancellationToken;

use crate::{
    clock::{jittered, sleep_until},
    metrics,
    pod::Tenancy,
    pods::Published,
};

/// The node's listing of all pods is the safety net on a runtime that compares then, and a pod's own is a second one.
const COMPARED_RESYNC_PERIODS: u32 = 10;

struct Worker {
    tenancy: Tenancy,
    site: Arc<Site>,
    life: Lifecycle,
    /// Keeps the ConfigMaps and Secrets that the pod names at hand, until it stops.
    references: Option<References>,
    steps: JoinSet<(Action, Progress)>,
    cancels: Vec<(Action, CancellationToken)>,
    /// How many of the steps only keep a volume current.
    upkeeps: usize,
    /// Whether something may have changed since the last read of the facts began.
    stale: bool,
    reading: Option<BoxFuture<'static, Result<PodFacts>>>,
    read_failures: u32,
    /// The reasons of the warnings that have been logged, for the pod or one of its containers.
    logged: BTreeSet<(Option<Slot>, String)>,
    /// When the facts are read again if nothing happens.
    read_at: Option<Instant>,
}

/// Resolves when nothing is left of the pod, or with the published version at which it may rest.
pub(crate) fn drive(
    runtime: Arc<dyn ContainerRuntime>,
    tenancy: Tenancy,
) -> BoxFuture<'static, Option<Arc<Published>>> {
    let shared = &tenancy.shared;
    let mut worker = Worker {
        site: Arc::new(Site::new(Arc::clone(shared), runtime, tenancy.pod.subscribe())),
        life: Lifecycle::new(tenancy.granted(), Arc::clone(shared.capabilities()), shared.clock.now()),
        tenancy,
        references: None,
        steps: JoinSet::new(),
        cancels: Vec::new(),
        upkeeps: 0,
        stale: true,
        reading: None,
        read_failures: 0,
        logged: BTreeSet::new(),
        read_at: None,
    };
    Box::pin(async move {
        worker.follow_wish();
        while worker.life.stage() != Stage::Forgotten {
            let wake_at = worker.pass();
            if wake_at.is_none()
                && worker.is_idle()
                && let Some(version) = worker.tenancy.settled()
            {
                return Some(version);
            }
            worker.wait(wake_at).await;
        }
        None
    })
}

impl Worker {
    fn follow_wish(&mut self) {
        let orders = self.tenancy.refresh();
        self.life.update(orders.pod);
        self.life.set_network_problem(self.tenancy.node.network_problem.as_deref());
        if let Some(status) = orders.inherited {
            self.life.inherit(status);
        }
        if let Some(stop) = orders.stop {
            // A stop needs fresh facts, and does not wait for a read that hangs.
            if !self.life.is_ending() && self.reading.is_some() {
                self.read();
            }
            self.life.stop(&stop, Instant::now());
        }
    }

    /// Acts on what is known, and says when the plan will change by itself.
    fn pass(&mut self) -> Option<Instant> {
        let now = Instant::now();
        if self.stale && self.reading.is_none() && self.read_failures == 0 {
            self.read();
        }
        let fresh = !self.stale && self.reading.is_none();
        if fresh {
            self.life.advance(now);
        }
        let plan = self.life.plan(now);
        // Old facts are good enough to go on probing, and to give up what a pod that stops no longer needs.
        for (action, cancel) in &self.cancels {
            if (fresh || self.life.is_ending()) && !plan.actions.contains(action) {
                cancel.cancel();
            }
        }
        for action in plan.actions {
            if (fresh || matches!(action, Action::Probe { .. })) && self.life.begin(&action) {
                self.tenancy.cell.trace.step_began(&action);
                let cancel = CancellationToken::new();
                self.cancels.push((action.clone(), cancel.clone()));
                let step = self.site.step(&action, &self.life, cancel);
                let step = metrics::timed(&self.site.shared, &self.tenancy.cell, &action, step);
                self.steps.spawn(async move { (action, step.await) });
            }
        }

        if self.life.is_ending() {
            self.references = None;
            self.tenancy.mark_leaving();
        } else if self.references.is_none() {
            self.references = Some(self.site.shared.resolver.references(self.life.pod()));
        }
        self.record_notices();
        if let Some(view) = self.life.view(now) {
            self.tenancy.publish(&view, None, self.life.stage() >= Stage::Released);
        }
        plan.wake_at
    }

    /// Whether the facts are fresh, and they call for no step but the upkeep of volumes and probes that pass.
    fn is_idle(&self) -> bool {
        let busy = match self.life.is_ending() {
            true => self.life.stage() != Stage::Released || !self.cancels.is_empty(),
            false => {
                self.cancels.iter().filter(|(action, _)| !self.site.passing.covers(action)).count() != self.upkeeps
            }
        };
        !busy && !self.stale && self.reading.is_none() && self.site.shared.capabilities().notifies
    }

    fn read(&mut self) {
        let (site, id) = (Arc::clone(&self.site), self.tenancy.cell.id.clone());
        self.reading = Some(Box::pin(async move {
            let begun = Instant::now();
            let facts = site.shared.ask(site.runtime.observe(&id)).await;
            site.shared.metrics.looked(begun);
            facts
        }));
        (self.stale, self.read_at) = (false, None);
    }

    async fn wait(&mut self, wake_at: Option<Instant>) {
        let cell = Arc::clone(&self.tenancy.cell);
        tokio::select! {
            biased;
            () = self.tenancy.changed() => self.follow_wish(),
            Some(first) = self.steps.join_next() => {
                // One pass serves all steps that have ended, which for a pod with many volumes are dozens.
                let mut next = Some(first);
                while let Some(joined) = next {
                    match joined {
                        Ok((action, progress)) => self.take_progress(action, progress),
                        Err(failure) if failure.is_panic() => std::panic::resume_unwind(failure.into_panic()),
                        Err(_) => std::future::pending().await, // the async runtime is shutting down
                    }
                    next = self.steps.try_join_next();
                }
            }
            Some(facts) = OptionFuture::from(self.reading.as_mut()) => self.take_facts(facts),
            () = cell.hint.notified() => {
                self.stale = true;
                self.site.passing.forget();
            }
            () = self.site.passing.grown.notified() => {}
            () = cell.recovered.notified() => {
                self.life.retry_now();
                (self.stale, self.read_failures) = (true, 0);
            }
            Some(()) = OptionFuture::from(self.references.as_mut().map(References::changed)) => self.life.retry_now(),
            () = sleep_until(self.read_at) => self.read(),
            () = sleep_until(wake_at) => {}
        }
    }

    fn take_progress(&mut self, action: Action, progress: Progress) {
        if !matches!(
            progress,
            Progress::VolumeFound(..) | Progress::Over(Err(_) | Ok(Done::Cancelled | Done::Verdict(false)))
        ) {
            self.tenancy.cell.trace.step_worked(&self.site.shared, self.life.pod(), &action);
        }
        match progress {
            Progress::Over(outcome) => {
                if let Err(error) = &outcome {
                    tracing::debug!(pod = %self.tenancy.cell.id, ?action, %error, "a step failed");
                }
                self.cancels.retain(|(other, _)| *other != action);
                self.stale |= action.changes_facts();
                self.life.finish(action, outcome, Instant::now());
            }
            Progress::VolumeFound(index, rest) => {
                self.life.volume_is_found(index);
                self.steps.spawn(async move { (action, rest.await) });
            }
            Progress::VolumeReady(index, upkeep) => {
                self.life.volume_is_ready(index);
                self.upkeeps += 1;
                self.steps.spawn(async move { (action, upkeep.await) });
            }
        }
    }

    fn take_facts(&mut self, facts: Result<PodFacts>) {
        let shared = &self.site.shared;
        let now = shared.clock.now();
        self.reading = None;
        let pause = match facts {
            Ok(facts) => {
                self.life.observe(facts, now);
                self.read_failures = 0;
                let polled = !shared.capabilities().notifies && self.life.stage() == Stage::Active;
                let periods = if self.site.runtime.compares_when_listing() { COMPARED_RESYNC_PERIODS } else { 1 };
                if polled { shared.poll_period } else { jittered(shared.resync_period.saturating_mul(periods)) }
            }
            Err(error) => {
                if self.read_failures == 0 {
                    tracing::warn!(pod = %self.tenancy.cell.id, %error, "cannot read a pod's state from the runtime");
                }
                (self.stale, self.read_failures) = (true, self.read_failures.saturating_add(1));
                jittered(Backoff::OUTAGE.after(self.read_failures))
            }
        };
        self.read_at = Some(now.instant + pause);
    }

    fn record_notices(&mut self) {
        for Notice { slot, warning, reason, message } in self.life.take_notices() {
            let (recorder, subject) = (&self.site.shared.recorder, Subject::pod(self.life.pod()));
            let subject =
                slot.into_iter().fold(subject, |subject, slot| subject.field_path(self.life.field_path(slot)));
            if warning {
                // A trouble that lasts is repeated in events, and logged once.
                if self.logged.insert((slot, reason.to_string())) {
                    tracing::info!(pod = %self.tenancy.cell.id, reason, "{message}");
                }
                recorder.warning(&subject, &reason, message);
            } else {
                recorder.normal(&subject, &reason, message);
            }
        }
    }
}
