//! What a pod's spec asks of the static policies.

use ferrolet_backend::{
    PodExt,
    api::{Container, Pod},
    is_sidecar,
};
use ferrolet_rules::resources::{Bound, CPU, MEMORY, Qos, amount, can_be_pinned, exclusive_cpus};
use ferrolet_topology::{Bytes, PodRequest, Policies, Request};

pub(crate) fn of(policies: &Policies, pod: &Pod) -> PodRequest {
    let pins_memory = policies.memory.is_some() && can_be_pinned(pod);
    let request = |(index, container): (usize, &Container)| Request {
        name: container.name.clone(),
        lasting: index >= pod.init_containers().len() || is_sidecar(container),
        cpus: if policies.cpu.is_some() { exclusive_cpus(pod, container) } else { 0 },
        memory: if pins_memory { memory(container) } else { Bytes::new() },
    };
    PodRequest { uid: pod.uid().into(), containers: pod.declared_containers().enumerate().map(request).collect() }
}

fn memory(container: &Container) -> Bytes {
    let requests = container.resources.iter().flat_map(|resources| &resources.requests).flatten();
    let kinds = requests.filter(|(name, _)| *name == MEMORY || name.starts_with("hugepages-"));
    let sizes = kinds.map(|(name, quantity)| (name.clone(), u64::try_from(amount(name, quantity)).unwrap_or(0)));
    sizes.filter(|(_, bytes)| *bytes > 0).collect()
}

pub(crate) fn resize_obstacle(policies: &Policies, granted: &Pod, desired: &Pod) -> Option<String> {
    let changes = |resource| {
        let request = move |container: &Container| Bound::Request.of(container.resources.as_ref(), resource);
        Qos::of(granted) == Qos::Guaranteed
            && !granted.declared_containers().map(request).eq(desired.declared_containers().map(request))
    };
    let policy = if policies.cpu.is_some() && changes(CPU) {
        r#"CPU Manager policy "static""#
    } else if policies.memory.is_some() && changes(MEMORY) {
        r#"Memory Manager policy "Static""#
    } else {
        return None;
    };
    Some(format!("Resize is infeasible for Guaranteed Pods alongside {policy}"))
}
