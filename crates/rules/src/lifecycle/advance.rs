//! The decisions that are made once and then stand: that a run must stop, and that the pod is over.

use std::time::Duration;

use ferrolet_backend::{ContainerState, PodExt, ProbeKind, RestartPolicy};
use ferrolet_formats::go_quote;
use tokio::time::Instant;

use super::{
    Action, Lane, Lifecycle, Slot, Stage,
    member::{Doom, Hook},
};
use crate::{
    probing::probe_of,
    resize::{Actuation, actuation},
    roster::Role,
    stop::Stop,
    time::seconds,
};

impl Lifecycle {
    /// Draws the conclusions from fresh facts and the passing of time.
    pub fn advance(&mut self, now: Instant) {
        self.holds.retain(|hold| hold.failures > 0 || now < hold.until);
        if self.ending.is_none() && self.has_nothing_left_to_run() {
            self.stop(&Stop::of(&self.pod), now);
        }
        for slot in self.slots() {
            self.judge(slot, now);
            if self.ending.is_none() {
                self.announce_back_off(slot, now);
            }
        }
        let sandboxes_stopped =
            self.sandboxes.iter().all(|sandbox| sandbox.stopped) && !self.is_under_way(&Lane::Sandbox);
        if self.stage == Stage::Active && self.ending.is_some() && !self.may_run() && sandboxes_stopped {
            self.stage = Stage::Ended;
        }
    }

    fn has_nothing_left_to_run(&self) -> bool {
        let policy = self.pod.restart_policy();
        let over = |slot: Slot| self.members[slot].exit().is_some() && !self.members[slot].restarts(policy);
        let sandbox_lost =
            self.usable_sandbox().is_none() && self.members.iter().any(|member| member.begun().is_some());
        self.slots_of(Role::Regular).all(over)
            || self.slots_of(Role::Init).any(|slot| over(slot) && !self.members[slot].succeeded())
            || (policy == RestartPolicy::Never && sandbox_lost)
    }

    /// Whether any container runs, or might.
    pub(super) fn may_run(&self) -> bool {
        self.slots().any(|slot| self.slot_may_run(slot)) || self.strays.iter().any(|stray| stray.may_run)
    }

    pub(super) fn slot_may_run(&self, slot: Slot) -> bool {
        let starting = |action: &Action| matches!(action, Action::Start { slot: starting, .. } if *starting == slot);
        self.members[slot].live().is_some() || self.under_way.iter().any(starting)
    }

    /// Dooms the container's run if it must not go on.
    fn judge(&mut self, slot: Slot, now: Instant) {
        let member = &self.members[slot];
        let Some(run) = member.live().filter(|run| run.facts.state != ContainerState::Created) else { return };
        let (container, grace) = (self.container(slot), Stop::of(&self.pod).grace);
        let name = &container.name;
        let unless_never = self.pod.restart_policy() != RestartPolicy::Never;
        let (deadline, restart, message) = if let Some(ending) = &self.ending {
            (ending.deadline, false, format!("Stopping container {name}"))
        } else if run.doom.is_some() {
            return;
        } else if self.usable_sandbox().is_none_or(|usable| usable != run.facts.sandbox) {
            (now + grace, unless_never, format!("Stopping container {name}"))
        } else if run.facts.state == ContainerState::Unknown {
            (
                now + grace,
                unless_never,
                format!("Container is in {} state, try killing it before restart", go_quote("unknown")),
            )
        } else if member.is_outdated() {
            (now + grace, true, format!("Container {name} definition changed, will be restarted"))
        } else if actuation(container, &run.facts) == Actuation::Restart {
            (now + grace, true, format!("Container {name} resize requires restart"))
        } else if run.post_start == Hook::Failed {
            (now + grace, false, "FailedPostStartHook".into())
        } else {
            return;
        };
        self.doom(slot, Doom { deadline, restart }, message);
    }

    /// Dooms a run whose liveness or startup probe has failed.
    pub(super) fn doom_by_probe(&mut self, slot: Slot, kind: ProbeKind, now: Instant) {
        let container = self.container(slot);
        let own_grace = probe_of(container, kind).and_then(|probe| probe.termination_grace_period_seconds);
        let grace: Duration = own_grace.map_or_else(|| Stop::of(&self.pod).grace, seconds);
        let restart = self.members[slot].role == Role::Sidecar || self.pod.restart_policy() != RestartPolicy::Never;
        let probe = if kind == ProbeKind::Startup { "startup" } else { "liveness" };
        let sequel = if restart { ", will be restarted" } else { "" };
        let message = format!("Container {} failed {probe} probe{sequel}", container.name);
        self.doom(slot, Doom { deadline: now + grace, restart }, message);
    }

    fn doom(&mut self, slot: Slot, doom: Doom, message: String) {
        let Some(run) = &mut self.members[slot].latest else { return };
        match &mut run.doom {
            Some(earlier) => earlier.deadline = earlier.deadline.min(doom.deadline),
            None => {
                run.doom = Some(doom);
                self.inform(Some(slot), "Killing", message);
            }
        }
    }

    fn announce_back_off(&mut self, slot: Slot, now: Instant) {
        let restarts = self.members[slot].restarts(self.pod.restart_policy());
        if restarts && self.members[slot].back_off(now).is_some_and(|back_off| !back_off.announced) {
            if let Some(back_off) = self.members[slot].latest.as_mut().and_then(|run| run.back_off.as_mut()) {
                back_off.announced = true;
            }
            let (name, pod) = (&self.container(slot).name, self.pod.to_ref());
            self.warn(Some(slot), "BackOff", format!("Back-off restarting failed container {name} in pod {pod}"));
        }

        let due = |at: Instant| at <= now;
        if let Some(mut waiting) = self.members[slot].waiting.take_if(|waiting| waiting.backs_off_at.is_some_and(due)) {
            let image = go_quote(self.container(slot).image.as_deref().unwrap_or_default());
            let message = format!("Back-off pulling image {image}");
            waiting.message = format!("{message}: {}: {}", waiting.reason, waiting.message);
            (waiting.reason, waiting.backs_off_at) = ("ImagePullBackOff", None);
            self.members[slot].waiting = Some(waiting);
            self.inform(Some(slot), "BackOff", message);
            self.warn(Some(slot), "Failed", "Error: ImagePullBackOff".into());
        }
    }
}
