//! Giving a pod its CPUs, memory and devices together, making it wait for them, or refusing it.

use ferrolet_backend::{Error, PodExt, Result, api::Pod};
use ferrolet_topology::{Assignments, CpuSet, PodRequest, Refusal, Scope};

use crate::{Allocation, State, request};

enum Setback {
    Refused(Refusal),
    /// A device is not to be had yet.
    Late(Error),
}

impl Allocation {
    /// A new pod gets everything or nothing. One that already holds something never loses it.
    pub(crate) fn claim(&self, pod: &Pod) -> Result<()> {
        let (uid, request) = (pod.uid(), request::of(&self.policies, pod));
        let state = &mut *self.state.lock();
        let is_new = !self.holders(state).contains(uid);
        self.settle(state, uid);

        let mut draft = state.assignments.clone();
        drop_unwanted(&mut draft, &request);
        let placed = self.place(&mut draft, pod, &request, is_new);
        if is_new && placed.is_err() {
            self.devices.unreserve(uid);
        } else if draft != state.assignments {
            state.assignments = draft;
            self.note_change(state);
        }

        let refusal = match placed {
            Ok(()) => None,
            Err(Setback::Refused(refusal)) => Some(refusal),
            Err(Setback::Late(error)) => return Err(error),
        };
        if let Some(wait) = refusal.as_ref().and_then(|refusal| wait_for_room(state, refusal)) {
            return Err(wait);
        }
        if is_new {
            state.tallies.count(&request, refusal.as_ref());
        }
        refusal.map_or(Ok(()), |refusal| Err(Error::rejected(refusal.reason(), format!("Pod was rejected: {refusal}"))))
    }

    fn place(&self, draft: &mut Assignments, pod: &Pod, request: &PodRequest, is_new: bool) -> Result<(), Setback> {
        let scope = self.policies.alignment.map(|alignment| alignment.scope);
        let align = |draft: &Assignments, index, container| {
            let hints = self.devices.hints(pod, container).map_err(Setback::Late)?;
            match self.policies.affinity(draft, request, index, hints) {
                // Only a new pod is judged.
                Err(_) if !is_new => Ok(None),
                affinity => affinity.map_err(Setback::Refused),
            }
        };
        let of_pod = if scope == Some(Scope::Pod) { align(draft, None, None)? } else { None };
        for (index, container) in pod.declared_containers().enumerate() {
            let affinity =
                if scope == Some(Scope::Container) { align(draft, Some(index), Some(container))? } else { of_pod };
            self.policies.grant(draft, request, index, affinity).map_err(Setback::Refused)?;
            self.devices.reserve(pod, container, affinity).map_err(Setback::Late)?;
        }
        Ok(())
    }
}

/// Takes away what the record shows for a container that does not ask for it.
fn drop_unwanted(assignments: &mut Assignments, pod: &PodRequest) {
    for container in &pod.containers {
        assignments.edit(&pod.uid, &container.name, &mut |grant| {
            if grant.cpus.len() != container.cpus {
                grant.cpus = CpuSet::default();
            }
            grant.memory.retain(|block| container.memory.contains_key(&block.resource));
        });
    }
}

/// A shortage is not final while a holder may be about to go.
fn wait_for_room(state: &mut State, refusal: &Refusal) -> Option<Error> {
    let holder = state.in_doubt.first().filter(|_| !matches!(refusal, Refusal::SplitCore { .. }))?;
    state.awaited = true;
    let message = format!("waiting for pod {holder}, which may be about to give back CPUs, memory or devices");
    Some(Error::waiting("WaitingForResources", message))
}
