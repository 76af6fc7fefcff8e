//! Which steps should be under way now.

use ferrolet_backend::{ContainerState, Feature, OrEmpty, PodExt, ProbeKind, SandboxId};
use tokio::time::Instant;

use super::{
    Action, Lane, Lifecycle, Plan, Slot, Stage, VolumeState,
    member::{Hook, Run},
};
use crate::{
    admission::is_token_volume,
    probing::probe_of,
    resize::{Actuation, actuation},
    roster::Role,
    stop::Failure,
};

impl Lifecycle {
    /// The steps that should be under way, and when to ask again.
    pub fn plan(&self, now: Instant) -> Plan {
        let mut plan = Plan::default();
        if !self.observed {
            return plan;
        }
        if self.stage == Stage::Active {
            self.plan_volumes(&mut plan);
            for slot in self.slots() {
                self.plan_run(slot, now, &mut plan);
            }
            if self.ending.is_none() {
                self.plan_growth(now, &mut plan);
            }
            self.plan_sandbox_stops(&mut plan);
        }
        self.plan_removals(&mut plan);

        if let Some(until) = self.handover_until(now) {
            plan.wake(until);
        }
        for at in self.members.iter().filter_map(|member| member.waiting.as_ref()?.backs_off_at) {
            if at > now {
                plan.wake(at);
            }
        }
        for action in std::mem::take(&mut plan.actions) {
            match self.held_until(&action, now) {
                Some(until) => plan.wake(until),
                None => plan.actions.push(action),
            }
        }
        plan
    }

    fn held_until(&self, action: &Action, now: Instant) -> Option<Instant> {
        self.holds.iter().find(|hold| now < hold.until && hold.covers(action)).map(|hold| hold.until)
    }

    /// The places of the volumes that some container mounts, and that the runtime has a use for.
    fn used_volumes(&self) -> impl Iterator<Item = usize> {
        let has_files = self.capabilities.features.contains(&Feature::FileVolumes);
        let mounts = self.slots().flat_map(|slot| self.container(slot).volume_mounts.or_empty());
        let devices = self.slots().flat_map(|slot| self.container(slot).volume_devices.or_empty());
        let mounted: std::collections::BTreeSet<&str> =
            mounts.map(|mount| mount.name.as_str()).chain(devices.map(|device| device.name.as_str())).collect();
        let volumes = self.pod.volumes().iter().enumerate();
        volumes
            .filter(move |(_, volume)| {
                mounted.contains(volume.name.as_str()) && (has_files || !is_token_volume(volume))
            })
            .map(|(index, _)| index)
    }

    fn plan_volumes(&self, plan: &mut Plan) {
        // A container that drains for an hour still needs its token renewed.
        if self.ending.is_none() || self.may_run() {
            let unsettled = self.used_volumes().filter(|index| self.volumes[*index] != VolumeState::Settled);
            plan.actions.extend(unsettled.map(Action::Volume));
        }
    }

    /// What a run that exists needs: its hooks, its probes, or its end.
    fn plan_run(&self, slot: Slot, now: Instant, plan: &mut Plan) {
        let Some(run) = self.members[slot].live() else { return };
        let (container, id) = (self.container(slot), run.facts.id.clone());
        let hooks = container.lifecycle.as_ref();
        if run.facts.state == ContainerState::Created {
            let wanted =
                self.ending.is_none() && self.usable_sandbox().is_some_and(|usable| usable == run.facts.sandbox);
            plan.actions.push(if wanted {
                Action::Resume { slot, id }
            } else {
                Action::Remove { slot: Some(slot), id }
            });
            return;
        }
        self.plan_probes(slot, run, plan);
        let Some(doom) = run.doom else {
            if run.post_start == Hook::Due && hooks.is_some_and(|hooks| hooks.post_start.is_some()) {
                plan.actions.push(Action::PostStart { slot, id });
            }
            return;
        };

        let in_time = now < doom.deadline;
        let hook_due = run.pre_stop == Hook::Due && hooks.is_some_and(|hooks| hooks.pre_stop.is_some());
        if in_time && hook_due && run.facts.is_running() {
            plan.actions.push(Action::PreStop { slot, id });
            plan.wake(doom.deadline);
        } else if in_time && self.outlives_others(slot) {
            plan.wake(doom.deadline);
        } else {
            plan.actions.push(Action::Stop { slot: Some(slot), id, deadline: doom.deadline });
        }
    }

    /// When the whole pod stops, a sidecar waits for every container that started after it, except those for debugging.
    fn outlives_others(&self, slot: Slot) -> bool {
        let all_stop = self.ending.is_some() || self.usable_sandbox().is_none();
        let awaited = |later: Slot| self.members[later].role != Role::Ephemeral && self.slot_may_run(later);
        all_stop && self.members[slot].role == Role::Sidecar && self.slots().skip(slot + 1).any(awaited)
    }

    fn plan_probes(&self, slot: Slot, run: &Run, plan: &mut Plan) {
        let container = self.container(slot);
        let (started, spared) = (run.is_started(container), run.doom.is_none());
        let probes = [
            (ProbeKind::Startup, spared && run.is_up(container) && !started, None),
            (ProbeKind::Liveness, spared && started, Some(true)),
            // Proxies drain a deleted pod by its readiness, so that probe goes on to the end.
            (ProbeKind::Readiness, started, run.ready),
        ];
        for (kind, due, verdict) in probes {
            if due && probe_of(container, kind).is_some() {
                plan.actions.push(Action::Probe { slot, id: run.facts.id.clone(), kind, since: run.since, verdict });
            }
        }
    }

    /// All that makes more of the pod: its cgroup, its sandbox, new runs and new sizes.
    fn plan_growth(&self, now: Instant, plan: &mut Plan) {
        if !self.prepared {
            plan.actions.push(Action::Prepare);
            return;
        }
        self.plan_resize(plan);
        let missing: Vec<usize> = self
            .used_volumes()
            .filter(|index| matches!(self.volumes[*index], VolumeState::Missing | VolumeState::Found))
            .collect();
        let sandbox = self.usable_sandbox();
        if sandbox.is_none() {
            // A pod that cannot start holds no address, so the sandbox waits for each volume that may never come.
            let certain = |index: &usize| {
                let volume = &self.pod.volumes()[*index];
                self.volumes[*index] == VolumeState::Found || volume.empty_dir.is_some() || is_token_volume(volume)
            };
            let old_is_gone = self.sandboxes.iter().all(|sandbox| sandbox.stopped) && !self.may_run();
            if !old_is_gone || self.network_problem.is_some() || !missing.iter().all(certain) {
                return;
            }
            let attempt = self.sandboxes.last().map_or(0, |newest| newest.facts.attempt.saturating_add(1));
            plan.actions.push(Action::CreateSandbox { attempt });
        }

        let can_start = sandbox.is_some() && missing.is_empty();
        let mut turn = true;
        for slot in self.due(sandbox.as_ref()) {
            let member = &self.members[slot];
            if member.live().is_none() {
                // The order matters for first starts only: a restart does not queue behind a slow neighbour.
                let in_order = turn || member.role != Role::Regular || self.has_run_in(slot, sandbox.as_ref());
                self.plan_start(slot, can_start && in_order, now, plan);
            }
            let coming = match member.live() {
                Some(run) => run.doom.is_none() && !run.is_up(self.container(slot)),
                None => {
                    let put_off = member.waiting.is_some() || member.back_off(now).is_some();
                    !put_off && !self.has_run_in(slot, sandbox.as_ref())
                }
            };
            turn &= !(coming && member.role == Role::Regular);
        }
    }

    fn has_run_in(&self, slot: Slot, sandbox: Option<&SandboxId>) -> bool {
        self.members[slot].latest.as_ref().is_some_and(|run| Some(&run.facts.sandbox) == sandbox)
    }

    /// The containers that should be running in this sandbox by now, in order.
    fn due(&self, sandbox: Option<&SandboxId>) -> Vec<Slot> {
        let policy = self.pod.restart_policy();
        let reached = self
            .slots()
            .rev()
            .find(|slot| self.members[*slot].role != Role::Ephemeral && self.has_run_in(*slot, sandbox));
        let mut due = Vec::new();
        let mut initialized = true;
        for (slot, member) in self.members.iter().enumerate() {
            let passed = reached.is_some_and(|reached| slot < reached);
            let here = self.has_run_in(slot, sandbox);
            let unfinished = member.exit().is_none() || member.restarts(policy);
            match member.role {
                Role::Ephemeral if member.latest.is_none() => due.push(slot),
                Role::Ephemeral => {}
                _ if !initialized => {}
                Role::Init if passed || (here && !unfinished && member.succeeded()) => {}
                Role::Init => {
                    due.push(slot);
                    initialized = false;
                }
                Role::Sidecar => {
                    due.push(slot);
                    initialized =
                        passed || (here && member.running().is_some_and(|run| run.is_started(self.container(slot))));
                }
                Role::Regular if unfinished => due.push(slot),
                Role::Regular => {}
            }
        }
        due
    }

    fn plan_start(&self, slot: Slot, can_start: bool, now: Instant, plan: &mut Plan) {
        let member = &self.members[slot];
        let attempt = member.latest.as_ref().map(|run| run.facts.attempt.saturating_add(1));
        let start = Action::Start { slot, attempt, hash: member.hash };
        if let Some(until) =
            member.back_off(now).map(|back_off| back_off.until).or_else(|| self.held_until(&start, now))
        {
            plan.wake(until);
        } else if self.capabilities.images && member.image.is_none() {
            plan.actions.push(Action::Pull { slot, hash: member.hash });
        } else if can_start {
            plan.actions.push(start);
        }
    }

    fn plan_resize(&self, plan: &mut Plan) {
        let resizable = self.slots().filter_map(|slot| {
            let (container, run) = (self.container(slot), self.members[slot].running()?);
            let due = run.doom.is_none() && actuation(container, &run.facts) == Actuation::InPlace;
            due.then(|| (container.name.clone(), run.facts.id.clone()))
        });
        let containers: Vec<_> = resizable.collect();
        if !containers.is_empty() {
            plan.actions.push(Action::Resize(containers));
        }
    }

    fn plan_sandbox_stops(&self, plan: &mut Plan) {
        let kept = self.usable_sandbox().filter(|_| self.ending.is_none());
        let in_use = |id: &SandboxId| match &kept {
            None => self.may_run(),
            Some(kept) => {
                kept == id
                    || self.members.iter().any(|member| member.live().is_some_and(|run| run.facts.sandbox == *id))
            }
        };
        let spent = self.sandboxes.iter().find(|sandbox| !sandbox.stopped && !in_use(&sandbox.facts.id));
        plan.actions.extend(spent.map(|sandbox| Action::StopSandbox(sandbox.facts.id.clone())));
    }

    /// Garbage is what exists minus what is wanted.
    fn plan_removals(&self, plan: &mut Plan) {
        for stray in &self.strays {
            let (slot, id) = (None, stray.id.clone());
            let deadline = self.ending.as_ref().map_or(stray.kill_at, |ending| ending.deadline.min(stray.kill_at));
            plan.actions.push(if stray.may_run {
                Action::Stop { slot, id, deadline }
            } else {
                Action::Remove { slot, id }
            });
        }
        let stop = self.ending.as_ref().map(|ending| &ending.stop).filter(|_| self.stage >= Stage::Released);
        let forget = stop.is_some_and(|stop| stop.forget);
        let purge = forget
            || stop.and_then(|stop| stop.failure.as_ref()).is_some_and(|failure| failure.reason == Failure::EVICTED);
        let held = || self.members.iter().flat_map(|member| member.runs()).filter(|run| run.held).map(|run| &run.facts);
        if purge {
            plan.actions.extend(held().map(|run| Action::Remove { slot: None, id: run.id.clone() }));
        }

        let occupied = |id: &SandboxId| {
            held().any(|run| run.sandbox == *id) || self.strays.iter().any(|stray| stray.sandbox == *id)
        };
        let spare = self.sandboxes.iter().rev().skip(usize::from(!purge));
        let mut empty = spare.filter(|sandbox| (sandbox.stopped || purge) && !occupied(&sandbox.facts.id));
        if !plan.actions.iter().any(|action| action.lane() == Lane::Sandbox) {
            plan.actions.extend(empty.next().map(|sandbox| Action::RemoveSandbox(sandbox.facts.id.clone())));
        }

        let volumes_at_rest = !self.under_way.iter().any(|action| matches!(action, Action::Volume(_)));
        let nothing_held = self.sandboxes.is_empty() && self.strays.is_empty() && held().next().is_none();
        match self.stage {
            Stage::Ended if volumes_at_rest => plan.actions.push(Action::Release),
            Stage::Released if forget && nothing_held => plan.actions.push(Action::Forget),
            _ => {}
        }
    }
}
