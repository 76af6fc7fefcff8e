//! In-place resize. A pod's resources are desired (in its spec), allocated (granted by the ledger) and actuated (in
//! force in the runtime). The rest of the node only ever sees a pod with its allocated resources.

use ferrolet_backend::{
    ContainerFacts, OrEmpty, PodExt,
    api::{Container, Pod, ResourceRequirements},
};

use crate::{
    resources::{Bound, CPU, MEMORY},
    status::{RESIZE_PENDING, container_statuses},
};

/// What it takes to bring a run to its container's resources.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Actuation {
    /// It has them.
    None,
    /// The runtime can change them under it.
    InPlace,
    /// Its resize policy asks for a new run.
    Restart,
}

/// Why desired resources are not allocated.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pending {
    /// `Deferred` if room may turn up, or `Infeasible`.
    pub reason: &'static str,
    /// What is lacking.
    pub message: String,
}

impl Pending {
    /// A resize that can never be granted here.
    pub fn infeasible(message: impl Into<String>) -> Self {
        Self { reason: "Infeasible", message: message.into() }
    }
}

fn differs(one: Option<&ResourceRequirements>, other: Option<&ResourceRequirements>, resource: &str) -> bool {
    [Bound::Request, Bound::Limit].into_iter().any(|bound| bound.of(one, resource) != bound.of(other, resource))
}

/// Compares a run with its container's allocated resources.
pub fn actuation(container: &Container, run: &ContainerFacts) -> Actuation {
    let Some(in_force) = run.resources.as_deref() else { return Actuation::None };
    let changed =
        [CPU, MEMORY].into_iter().filter(|resource| differs(container.resources.as_ref(), Some(in_force), resource));
    changed.map(|resource| actuation_of(container, resource)).max().unwrap_or(Actuation::None)
}

/// What a change to one of a container's resources takes, by its resize policy.
pub fn actuation_of(container: &Container, resource: &str) -> Actuation {
    let policy = container.resize_policy.or_empty().iter().find(|policy| policy.resource_name == resource);
    if policy.is_some_and(|policy| policy.restart_policy == "RestartContainer") {
        Actuation::Restart
    } else {
        Actuation::InPlace
    }
}

/// Whether two versions of a pod ask for different resources.
pub fn is_resized(one: &Pod, other: &Pod) -> bool {
    one.declared_containers()
        .zip(other.declared_containers())
        .any(|(one, other)| sizes_differ(one.resources.as_ref(), other.resources.as_ref()))
}

/// Whether two sets of resources differ in what can be resized, which is CPU and memory.
pub fn sizes_differ(one: Option<&ResourceRequirements>, other: Option<&ResourceRequirements>) -> bool {
    one != other && [CPU, MEMORY].into_iter().any(|resource| differs(one, other, resource))
}

/// `desired`, with the resources that `allocated` has.
pub fn keep_allocation(desired: &Pod, allocated: &Pod) -> Pod {
    with_resources(desired, |container| {
        Some(allocated.declared_containers().find(|same| same.name == container.name)?.resources.clone())
    })
}

/// The pod with the resources that an earlier agent granted, if its spec may since have asked for others.
pub fn recall_allocation(pod: &Pod) -> Option<Pod> {
    let status = pod.status.as_ref()?;
    let pending = status.conditions.or_empty().iter().any(|condition| condition.type_ == RESIZE_PENDING);
    let unseen = status.observed_generation.is_some() && status.observed_generation < pod.metadata.generation;
    let published = |container: &Container| {
        let shown = container_statuses(status).find(|each| each.name == container.name)?;
        // Of a container that has not run, only the requests are on record.
        let requested = || ResourceRequirements {
            requests: shown.allocated_resources.clone(),
            ..container.resources.clone().unwrap_or_default()
        };
        Some(Some(shown.resources.clone().unwrap_or_else(requested)))
    };
    (pending || unseen).then(|| with_resources(pod, published))
}

fn with_resources(pod: &Pod, resources: impl Fn(&Container) -> Option<Option<ResourceRequirements>>) -> Pod {
    let mut pod = pod.clone();
    let spec = pod.spec.get_or_insert_default();
    for container in spec.init_containers.iter_mut().flatten().chain(&mut spec.containers) {
        if let Some(resources) = resources(container) {
            container.resources = resources;
        }
    }
    pod
}

#[cfg(test)]
mod tests;
