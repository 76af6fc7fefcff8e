//! What is remembered of one container and its last two runs.

use std::{borrow::Cow, time::Duration};

use ferrolet_backend::{ContainerFacts, ContainerId, ContainerState, Exit, Image, RestartPolicy, api::Container};
use tokio::time::Instant;

use crate::{
    roster::{Role, container_hash},
    time::{Backoff, Now},
};

/// A run that lasts this long ends a crash loop.
const HEALTHY_RUN: Duration = Duration::from_secs(600);
/// How long a status goes on showing a run that was stopped for a new image, while its successor is on its way.
const HANDOVER: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Member {
    pub role: Role,
    /// The container, if the pod does not hold it in this form.
    pub ephemeral: Option<Box<Container>>,
    pub hash: u32,
    pub latest: Option<Run>,
    pub previous: Option<Box<Run>>,
    /// The image for the next run.
    pub image: Option<Box<Image>>,
    /// Why the next run has not started.
    pub waiting: Option<Waiting>,
}

#[derive(Debug)]
pub(super) struct Waiting {
    pub reason: &'static str,
    pub message: String,
    /// When a failed pull begins to show as a back-off.
    pub backs_off_at: Option<Instant>,
}

#[derive(Debug, Clone)]
pub(super) struct Run {
    pub facts: ContainerFacts,
    /// False once the runtime has lost or removed it, and it lives on here alone.
    pub held: bool,
    /// When it started, on the monotonic clock.
    pub since: Instant,
    /// How many runs in a row ended early before this one.
    pub crashes: u32,
    pub post_start: Hook,
    pub pre_stop: Hook,
    pub passed_startup: bool,
    /// The readiness probe's verdict, once there is one.
    pub ready: Option<bool>,
    pub doom: Option<Doom>,
    /// Set at the exit, for the case that the container runs again.
    pub back_off: Option<BackOff>,
    /// When its end was first seen.
    pub ended_at: Option<Instant>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Hook {
    Due,
    Over,
    Failed,
}

/// The decision to stop a run.
#[derive(Debug, Clone, Copy)]
pub(super) struct Doom {
    pub deadline: Instant,
    /// Whether the container runs again whatever its exit code.
    pub restart: bool,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct BackOff {
    pub delay: Duration,
    pub until: Instant,
    pub announced: bool,
}

impl Member {
    pub fn new(role: Role, container: Cow<'_, Container>) -> Self {
        Self {
            role,
            hash: container_hash(&container),
            ephemeral: (role == Role::Ephemeral).then(|| Box::new(container.into_owned())),
            latest: None,
            previous: None,
            image: None,
            waiting: None,
        }
    }

    /// Takes the container's present definition, and says whether it is a new one. That gets a clean slate.
    pub fn redefine(&mut self, container: &Container) -> bool {
        let hash = container_hash(container);
        let changed = std::mem::replace(&mut self.hash, hash) != hash;
        if changed {
            (self.image, self.waiting) = (None, None);
        }
        changed
    }

    pub fn forgive_crashes(&mut self) {
        if let Some(run) = &mut self.latest {
            (run.crashes, run.back_off) = (0, None);
        }
    }

    /// Whether the latest run was started from another definition.
    pub fn is_outdated(&self) -> bool {
        self.latest.as_ref().and_then(|run| run.facts.hash).is_some_and(|hash| hash != self.hash)
    }

    pub fn running(&self) -> Option<&Run> {
        self.latest.as_ref().filter(|run| run.facts.is_running())
    }

    /// The latest run, unless it is known to be over.
    pub fn live(&self) -> Option<&Run> {
        self.latest.as_ref().filter(|run| run.facts.ended().is_none())
    }

    pub fn exit(&self) -> Option<&Exit> {
        self.latest.as_ref()?.facts.ended()
    }

    pub fn succeeded(&self) -> bool {
        self.exit().is_some_and(|exit| exit.code == 0)
    }

    /// Whether the latest run is over and another is to follow, as long as the pod goes on.
    pub fn restarts(&self, policy: RestartPolicy) -> bool {
        let Some((run, exit)) = self.latest.as_ref().zip(self.exit()) else { return false };
        let forced = run.doom.is_some_and(|doom| doom.restart);
        match (self.role, policy) {
            (Role::Ephemeral, _) => false,
            (Role::Sidecar, _) | (Role::Regular, RestartPolicy::Always) => true,
            (_, RestartPolicy::Never) => forced,
            _ => forced || exit.code != 0,
        }
    }

    /// The wait before the next run, while it lasts.
    pub fn back_off(&self, now: Instant) -> Option<BackOff> {
        self.latest.as_ref()?.back_off.filter(|back_off| !self.starts_afresh() && now < back_off.until)
    }

    /// Until when the gap between a run that was stopped for a new image and its successor goes unreported.
    pub fn handover_until(&self) -> Option<Instant> {
        let run = self.runs().find(|run| run.facts.state != ContainerState::Created)?;
        let replaced = run.doom.is_some() && run.facts.hash.is_some_and(|hash| hash != self.hash);
        run.ended_at.filter(|_| replaced && self.waiting.is_none()).map(|at| at + HANDOVER)
    }

    /// How many early ends count against the run after the latest.
    pub fn crashes_before_next(&self) -> u32 {
        self.latest.as_ref().filter(|_| !self.starts_afresh()).map_or(0, |run| run.crashes_at_exit().saturating_add(1))
    }

    fn starts_afresh(&self) -> bool {
        self.is_outdated() || (self.role == Role::Init && self.succeeded())
    }

    /// The newest run that got beyond being created.
    pub fn begun(&self) -> Option<&ContainerId> {
        self.runs().find(|run| run.facts.state != ContainerState::Created).map(|run| &run.facts.id)
    }

    pub fn runs(&self) -> impl Iterator<Item = &Run> {
        self.latest.iter().chain(self.previous.as_deref())
    }
}

impl Run {
    pub fn new(facts: ContainerFacts, crashes: u32, now: Now) -> Self {
        let mut run = Self {
            facts: ContainerFacts::default(),
            held: true,
            since: now.instant,
            crashes,
            post_start: Hook::Due,
            pre_stop: Hook::Due,
            passed_startup: false,
            ready: None,
            doom: None,
            back_off: None,
            ended_at: None,
        };
        run.update(facts, now);
        run
    }

    /// Takes newer facts. Wall times become monotonic ones here, once, so that a later clock step moves nothing.
    pub fn update(&mut self, facts: ContainerFacts, now: Now) {
        if let (ContainerState::Running { started }, false) = (&facts.state, self.facts.is_running()) {
            self.since = now.instant.checked_sub(now.since(*started)).unwrap_or(now.instant);
        }
        self.facts = facts;
        self.ended_at = self.facts.ended().map(|_| self.ended_at.unwrap_or(now.instant));
        self.back_off = self.facts.ended().map(|exit| {
            let delay = Backoff::CONTAINER.after(self.crashes_at_exit());
            let until = now.instant + delay.saturating_sub(now.since(exit.finished));
            self.back_off.unwrap_or(BackOff { delay, until, announced: false })
        });
    }

    /// Notes that the runtime no longer has this run.
    pub fn lose(&mut self, now: Now) {
        self.held = false;
        if self.facts.ended().is_none() {
            let started = match self.facts.state {
                ContainerState::Running { started } => Some(started),
                _ => None,
            };
            let message =
                "The container could not be located when the pod was deleted.  The container used to be Running";
            let state = ContainerState::Exited(Exit::unknown(message, started, now.wall));
            self.update(ContainerFacts { state, ..self.facts.clone() }, now);
        }
    }

    fn crashes_at_exit(&self) -> u32 {
        let lasted = |exit: &Exit| Duration::try_from(exit.finished.duration_since(exit.started?)).ok();
        if self.facts.ended().and_then(lasted).is_some_and(|lasted| lasted > HEALTHY_RUN) { 0 } else { self.crashes }
    }

    /// Whether the run is up and past its `postStart` hook.
    pub fn is_up(&self, container: &Container) -> bool {
        let has_hook = container.lifecycle.as_ref().is_some_and(|hooks| hooks.post_start.is_some());
        self.facts.is_running() && (!has_hook || self.post_start == Hook::Over)
    }

    pub fn is_started(&self, container: &Container) -> bool {
        self.is_up(container) && (container.startup_probe.is_none() || self.passed_startup)
    }

    pub fn is_ready(&self, container: &Container) -> bool {
        self.is_started(container) && (container.readiness_probe.is_none() || self.ready == Some(true))
    }
}

/// The crashes before `run`, for an agent that did not see them, judged by how long the run had to wait.
pub(super) fn crashes_by_gap(run: &ContainerFacts, previous: Option<&ContainerFacts>, now: Now) -> u32 {
    let began = match &run.state {
        ContainerState::Running { started } => *started,
        ContainerState::Exited(exit) => exit.started.unwrap_or(exit.finished),
        ContainerState::Created => now.wall,
        ContainerState::Unknown => return 0,
    };
    let Some(before) = previous.and_then(ContainerFacts::ended) else { return 0 };
    let gap = Duration::try_from(began.duration_since(before.finished)).unwrap_or_default();
    let waited = (1..=6).take_while(|crashes| Backoff::CONTAINER.after(*crashes) <= gap).last().unwrap_or(0);
    (waited + 1).min(run.attempt)
}
