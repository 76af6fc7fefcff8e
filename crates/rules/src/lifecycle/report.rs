//! What a lifecycle shows in the pod's status.

use ferrolet_backend::{ContainerState, Exit, PodExt};
use ferrolet_formats::GoDuration;
use tokio::time::Instant;

use super::{
    Lifecycle, Slot, Stage,
    member::{Member, Run},
};
use crate::{
    resize::{Actuation, actuation},
    roster::Role,
    status::{ContainerView, PodView, Shown},
};

impl Lifecycle {
    /// The pod as its status should show it, once the runtime has been heard and unless the last status stands.
    pub fn view(&self, now: Instant) -> Option<PodView<'_>> {
        let failure = self.ending.as_ref().and_then(|ending| ending.stop.failure.as_ref());
        let resizing = self.slots().any(|slot| {
            self.members[slot]
                .running()
                .is_some_and(|run| actuation(self.container(slot), &run.facts) != Actuation::None)
        });
        // The cluster gives a pod's claims to others as soon as it reads of the pod's end.
        let has_claims = self.pod.spec().resource_claims.as_ref().is_some_and(|claims| !claims.is_empty());
        (self.observed && self.handover_until(now).is_none()).then(|| PodView {
            pod: &self.pod,
            runtime_name: &self.capabilities.runtime_name,
            containers: self.slots().map(|slot| self.container_view(slot, now)).collect(),
            sandbox_ready: self.usable_sandbox().is_some(),
            ips: self.own_ips(),
            ended: self.stage >= if has_claims { Stage::Released } else { Stage::Ended },
            failure,
            handle: None,
            resizing: (resizing && self.ending.is_none()).then_some(self.resize_error.as_deref()),
        })
    }

    /// The kubelet stops and replaces a container within one sync, so a new image does not show as a loss of readiness
    /// there, and clients count on that. Here it does not either, unless the successor is slow or fails.
    pub(super) fn handover_until(&self, now: Instant) -> Option<Instant> {
        let until = self.members.iter().filter_map(Member::handover_until).max();
        until.filter(|until| now < *until && self.ending.is_none())
    }

    fn container_view(&self, slot: Slot, now: Instant) -> ContainerView<'_> {
        let (member, container) = (&self.members[slot], self.container(slot));
        // Until its hook is over a run shows as being created, as it does under the kubelet.
        let visible = |run: &&Run| match run.facts.state {
            ContainerState::Created => false,
            ContainerState::Running { .. } => run.is_up(container),
            ContainerState::Exited(_) | ContainerState::Unknown => true,
        };
        let current = member.latest.as_ref().filter(visible);
        let previous = member.previous.as_deref().map(|run| &run.facts);
        let waiting = member.waiting.as_ref().filter(|_| self.stage == Stage::Active);
        let mut waiting = waiting.map(|waiting| (waiting.reason.to_owned(), waiting.message.clone()));

        let again = self.ending.is_none() && member.restarts(self.pod.restart_policy());
        if let Some(back_off) = member.back_off(now).filter(|_| again) {
            let (delay, name, pod) = (GoDuration(back_off.delay), &container.name, self.pod.to_ref());
            waiting = Some((
                "CrashLoopBackOff".into(),
                format!("back-off {delay} restarting failed container={name} pod={pod}"),
            ));
        }
        let shown = match current {
            None => Shown::Waiting { why: waiting, last: previous },
            Some(run) if run.facts.state == ContainerState::Unknown => {
                Shown::Waiting { why: Some((Exit::UNKNOWN_REASON.into(), String::new())), last: previous }
            }
            Some(run) if again && waiting.is_some() => Shown::Waiting { why: waiting, last: Some(&run.facts) },
            Some(run) => Shown::Run { run: &run.facts, previous },
        };
        ContainerView {
            role: member.role,
            container,
            shown,
            started: current.is_some_and(|run| run.is_started(container)),
            ready: match member.role {
                Role::Init => member.succeeded(),
                Role::Ephemeral => false,
                // A run whose sandbox has died has no network, however long it takes to stop.
                Role::Sidecar | Role::Regular => current.is_some_and(|run| {
                    run.is_ready(container) && self.usable_sandbox().is_some_and(|usable| usable == run.facts.sandbox)
                }),
            },
        }
    }
}
