//! Taking in facts: from the runtime, and from the status that an earlier agent published.

use std::{sync::Arc, time::Duration};

use ferrolet_backend::{
    ContainerFacts, ContainerState, OrEmpty, PodExt, PodFacts,
    api::{ContainerStatus, PodStatus},
};

use super::{
    Action, Lifecycle, Sandbox, Slot, Stray,
    member::{Hook, Run, crashes_by_gap},
};
use crate::{
    status::{container_statuses, published_runs},
    stop::Stop,
    time::Now,
};

impl Lifecycle {
    /// Starts from the runs that `status` shows. Those that the runtime turns out not to hold count as lost.
    pub(super) fn recall(&mut self, status: &PodStatus, now: Now) {
        self.ips = status.pod_ips.or_empty().iter().filter_map(|ip| ip.ip.parse().ok()).collect();
        for published in container_statuses(status) {
            let Some(slot) = self.slot_of(&published.name) else { continue };
            let mut runs = published_runs(published).map(|facts| Run::new(facts, 0, now));
            self.members[slot].latest = runs.next();
            self.members[slot].previous = runs.next().map(Box::new);
        }
        self.take_verdicts(status);
    }

    /// Takes what an earlier agent published in a static pod's mirror, which may turn up before or after the facts.
    pub fn inherit(&mut self, status: Arc<PodStatus>) {
        if self.observed {
            self.take_verdicts(&status);
        } else {
            self.inheritance = Some(status);
        }
    }

    /// Takes over what an earlier agent's hooks and probes found about runs that are still going.
    fn take_verdicts(&mut self, status: &PodStatus) {
        for published in container_statuses(status) {
            let Some(slot) = self.slot_of(&published.name) else { continue };
            if let Some(run) = self.members[slot].latest.as_mut().filter(|run| shows_running(published, run)) {
                run.post_start = Hook::Over;
                run.passed_startup |= published.started == Some(true);
                run.ready = run.ready.or(published.ready.then_some(true));
            }
        }
    }

    /// Takes the runtime's present facts.
    pub fn observe(&mut self, facts: PodFacts, now: Now) {
        let PodFacts { mut sandboxes, mut containers } = facts;
        sandboxes.sort_by_key(|sandbox| sandbox.attempt);
        let was_usable = self.usable_sandbox();
        let stopped = |id| self.sandboxes.iter().any(|known| known.stopped && known.facts.id == id);
        self.sandboxes =
            sandboxes.into_iter().map(|facts| Sandbox { stopped: stopped(facts.id.clone()), facts }).collect();
        match (self.usable_sandbox(), self.sandboxes.last()) {
            (Some(_), Some(sandbox)) => self.ips.clone_from(&sandbox.facts.ips),
            (None, _) if was_usable.is_some() && self.ending.is_none() => {
                self.inform(None, "SandboxChanged", "Pod sandbox changed, it will be killed and re-created.".into());
            }
            _ => {}
        }

        containers.sort_by_key(|run| std::cmp::Reverse(run.attempt));
        for slot in self.slots() {
            let name = &self.container(slot).name;
            let own: Vec<_> = containers.extract_if(.., |run| run.name == *name).collect();
            containers.extend(self.observe_runs(slot, own, now));
        }
        let kill_at = now.instant + Stop::of(&self.pod).grace.max(Duration::from_secs(1));
        let strays = containers.into_iter().map(|run| Stray {
            kill_at: self.strays.iter().find(|known| known.id == run.id).map_or(kill_at, |known| known.kill_at),
            may_run: matches!(run.state, ContainerState::Running { .. } | ContainerState::Unknown),
            id: run.id,
            sandbox: run.sandbox,
        });
        self.strays = strays.collect();
        // Collecting reuses the room of all the runs.
        self.strays.shrink_to_fit();
        self.observed = true;
        if let Some(status) = self.inheritance.take() {
            self.take_verdicts(&status);
        }
    }

    /// Matches a container's runs, newest first, with those remembered, and gives back the ones not worth keeping.
    fn observe_runs(&mut self, slot: Slot, held: Vec<ContainerFacts>, now: Now) -> Vec<ContainerFacts> {
        let (adopting, is_static) = (!self.observed, self.pod.is_static());
        let member = &mut self.members[slot];
        let crashes = if adopting {
            held.first().map_or(0, |latest| crashes_by_gap(latest, held.get(1), now))
        } else {
            member.crashes_before_next()
        };
        let begun_before = member.begun().cloned();
        let mut known: Vec<Run> =
            member.latest.take().into_iter().chain(member.previous.take().map(|run| *run)).collect();

        let mut runs = Vec::with_capacity(held.len());
        for facts in held {
            let position = known.iter().position(|run| run.facts.id == facts.id);
            runs.push(match position.map(|position| known.swap_remove(position)) {
                Some(mut run) => {
                    if adopting {
                        (run.crashes, run.back_off) = (crashes, None);
                    }
                    run.held = true;
                    run.update(facts, now);
                    run
                }
                // No status tells whether a static pod's hook ran, and a long-running one nearly always did.
                None if adopting && is_static => Run { post_start: Hook::Over, ..Run::new(facts, crashes, now) },
                None => Run::new(facts, crashes, now),
            });
        }
        for mut run in known {
            let superseded = runs.iter().any(|held: &Run| held.facts.attempt == run.facts.attempt);
            if run.facts.state != ContainerState::Created && !superseded {
                run.lose(now);
                runs.push(run);
            }
        }
        // What runs is never ranked below a mere memory.
        runs.sort_by_key(|run| std::cmp::Reverse((run.facts.is_running(), run.facts.attempt)));

        let mut runs = runs.into_iter().peekable();
        member.latest = runs.next();
        member.previous = runs.next_if(|run| run.facts.ended().is_some()).map(Box::new);
        if member.begun() != begun_before.as_ref() {
            // Whatever stood in the new run's way is past.
            (member.image, member.waiting) = (None, None);
            let passed =
                |action: &Action| action.slot() == Some(slot) || matches!(action, Action::CreateSandbox { .. });
            self.holds.retain(|hold| !passed(&hold.action));
        }
        runs.filter(|run| run.held).map(|run| run.facts).collect()
    }
}

fn shows_running(published: &ContainerStatus, run: &Run) -> bool {
    published_runs(published).next().is_some_and(|shown| shown.is_running() && shown.id == run.facts.id)
}
