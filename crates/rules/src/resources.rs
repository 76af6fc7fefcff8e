//! What a pod asks for, and its quality of service.

use std::collections::BTreeMap;

use ferrolet_backend::{
    ApiQuantity, PodExt, ResourceList,
    api::{Container, Pod, ResourceRequirements},
    is_sidecar,
};
use ferrolet_formats::Quantity;

/// The name of the CPU resource.
pub const CPU: &str = "cpu";
/// The name of the memory resource.
pub const MEMORY: &str = "memory";

/// Amounts by resource name: millicores for CPU, whole units for the rest.
pub type Amounts = BTreeMap<String, i64>;

/// One quantity in the unit of [`Amounts`]. Sources have validated it, so one that does not parse counts as zero.
pub fn amount(resource: &str, quantity: &ApiQuantity) -> i64 {
    Quantity::parse(&quantity.0).map_or(0, |parsed| if resource == CPU { parsed.milli() } else { parsed.value() })
}

/// A whole list in the units of [`Amounts`].
pub fn amounts(list: &ResourceList) -> Amounts {
    list.iter().map(|(name, quantity)| (name.clone(), amount(name, quantity))).collect()
}

/// One of the two lists of a container's or pod's resources.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Bound {
    /// What is set aside for it.
    Request,
    /// What it may use at most.
    Limit,
}

impl Bound {
    fn list(self, resources: Option<&ResourceRequirements>) -> Option<&ResourceList> {
        match self {
            Self::Request => resources?.requests.as_ref(),
            Self::Limit => resources?.limits.as_ref(),
        }
    }

    /// The amount that is set for one resource, unless it is zero.
    pub fn of(self, resources: Option<&ResourceRequirements>, resource: &str) -> Option<i64> {
        self.list(resources)?.get(resource).map(|quantity| amount(resource, quantity)).filter(|amount| *amount > 0)
    }

    fn all(self, resources: Option<&ResourceRequirements>) -> Amounts {
        self.list(resources).map(amounts).unwrap_or_default()
    }

    /// The most that the pod needs at one time, with its overhead (`resourcehelper.PodRequests` and `PodLimits`).
    /// A sum of limits is a real limit only where [`is_limited`] holds.
    pub fn of_pod(self, pod: &Pod) -> Amounts {
        let (mut peak, mut lasting) = (Amounts::new(), Amounts::new());
        for container in pod.init_containers() {
            let mut own = self.all(container.resources.as_ref());
            if is_sidecar(container) {
                add(&mut lasting, &own);
            } else {
                add(&mut own, &lasting);
                raise(&mut peak, own);
            }
        }
        for container in pod.containers() {
            add(&mut lasting, &self.all(container.resources.as_ref()));
        }
        raise(&mut peak, lasting);
        peak.extend(self.all(pod.spec().resources.as_ref()));

        let mut overhead = pod.spec().overhead.as_ref().map(amounts).unwrap_or_default();
        overhead.retain(|name, _| self == Self::Request || peak.get(name).is_some_and(|limit| *limit > 0));
        add(&mut peak, &overhead);
        peak
    }
}

/// Whether the pod as a whole has a limit on the resource: its own, or one on every container.
pub fn is_limited(pod: &Pod, resource: &str) -> bool {
    Bound::Limit.of(pod.spec().resources.as_ref(), resource).is_some()
        || pod.declared_containers().all(|container| Bound::Limit.of(container.resources.as_ref(), resource).is_some())
}

/// Whether the static CPU and memory policies apply to the pod. They leave out one with resources of its own.
pub fn can_be_pinned(pod: &Pod) -> bool {
    let shared = pod.spec().resources.as_ref();
    Qos::of(pod) == Qos::Guaranteed && [Bound::Request, Bound::Limit].iter().all(|bound| bound.all(shared).is_empty())
}

/// How many CPUs the static policy gives a container for itself (`guaranteedCPUs`).
pub fn exclusive_cpus(pod: &Pod, container: &Container) -> usize {
    let millicores = Bound::Request.of(container.resources.as_ref(), CPU);
    let whole = millicores.filter(|millicores| millicores % 1000 == 0 && can_be_pinned(pod));
    whole.map_or(0, |millicores| usize::try_from(millicores / 1000).unwrap_or(usize::MAX))
}

/// Adds `more` to `total`.
pub fn add(total: &mut Amounts, more: &Amounts) {
    for (name, amount) in more {
        let sum = total.entry(name.clone()).or_default();
        *sum = sum.saturating_add(*amount);
    }
}

fn raise(peak: &mut Amounts, other: Amounts) {
    for (name, amount) in other {
        let highest = peak.entry(name).or_default();
        *highest = amount.max(*highest);
    }
}

/// A pod's quality of service, from the first to be evicted to the last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Qos {
    /// It asks for no CPU and no memory.
    BestEffort,
    /// It asks for some.
    Burstable,
    /// Every container is limited to exactly what it asks for.
    Guaranteed,
}

impl Qos {
    /// The pod's class. It never changes, so the one that the API server recorded wins.
    pub fn of(pod: &Pod) -> Self {
        let recorded = pod.status.as_ref().and_then(|status| status.qos_class.as_deref());
        let known = [Self::BestEffort, Self::Burstable, Self::Guaranteed];
        known.into_iter().find(|class| Some(class.name()) == recorded).unwrap_or_else(|| Self::computed(pod))
    }

    fn computed(pod: &Pod) -> Self {
        let pairs = |resources| {
            [CPU, MEMORY].map(|name| (Bound::Request.of(resources, name), Bound::Limit.of(resources, name)))
        };
        let mut bounds = pairs(pod.spec().resources.as_ref()).to_vec();
        let unset = |bounds: &[_]| bounds.iter().all(|pair| *pair == (None, None));
        if unset(&bounds) {
            bounds = pod.declared_containers().flat_map(|container| pairs(container.resources.as_ref())).collect();
        }
        if unset(&bounds) {
            Self::BestEffort
        } else if bounds.iter().all(|(request, limit)| limit.is_some() && request == limit) {
            Self::Guaranteed
        } else {
            Self::Burstable
        }
    }

    /// The name in the API.
    pub fn name(self) -> &'static str {
        match self {
            Self::BestEffort => "BestEffort",
            Self::Burstable => "Burstable",
            Self::Guaranteed => "Guaranteed",
        }
    }
}

#[cfg(test)]
mod tests;
