//! What containers ask for, and what they have been given.

use std::collections::BTreeMap;

use crate::{Bytes, CpuSet, NumaMask};

/// What a pod's containers are to have for themselves.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodRequest {
    /// The pod's UID.
    pub uid: String,
    /// The init containers, then the regular ones.
    pub containers: Vec<Request>,
}

/// What one container is to have for itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Request {
    /// The container's name.
    pub name: String,
    /// False for an init container that ends before the next container starts.
    pub lasting: bool,
    /// Exclusive CPUs.
    pub cpus: usize,
    /// Memory that is pinned to NUMA nodes.
    pub memory: Bytes,
}

impl PodRequest {
    /// The most of something that the pod needs at one time.
    pub(crate) fn peak(&self, amount: &dyn Fn(&Request) -> u64) -> u64 {
        let (mut peak, mut lasting) = (0, 0_u64);
        for container in &self.containers {
            let now = lasting.saturating_add(amount(container));
            peak = now.max(peak);
            if container.lasting {
                lasting = now;
            }
        }
        peak
    }

    /// The containers that may run at the same time as the one at `index`.
    pub(crate) fn beside(&self, index: usize) -> impl Iterator<Item = &Request> {
        let overlaps = move |other: usize| other != index && self.containers[other.min(index)].lasting;
        self.containers.iter().enumerate().filter(move |(other, _)| overlaps(*other)).map(|(_, container)| container)
    }
}

/// What one container has been given.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    /// Its exclusive CPUs. An init container shares them with those that start after it has ended.
    pub cpus: CpuSet,
    /// Its memory. An init container's blocks shrink by what later containers take over.
    pub memory: Vec<Block>,
}

impl Grant {
    /// The nodes of its memory.
    pub fn memory_nodes(&self) -> NumaMask {
        self.memory.iter().fold(NumaMask::default(), |nodes, block| nodes | block.nodes)
    }
}

/// So much of one kind of memory, somewhere on these nodes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    /// Where it is.
    pub nodes: NumaMask,
    /// `memory`, or a size of huge page.
    pub resource: String,
    /// How much.
    pub bytes: u64,
}

/// Every grant on a node, by pod UID and container name. None is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Assignments(BTreeMap<String, BTreeMap<String, Grant>>);

impl Assignments {
    /// What a container has.
    pub fn get(&self, pod: &str, container: &str) -> Option<&Grant> {
        self.0.get(pod)?.get(container)
    }

    /// Changes what a container has.
    pub fn edit(&mut self, pod: &str, container: &str, change: &mut dyn FnMut(&mut Grant)) {
        let grants = self.0.entry(pod.into()).or_default();
        change(grants.entry(container.into()).or_default());
        grants.retain(|_, grant| *grant != Grant::default());
        if grants.is_empty() {
            self.0.remove(pod);
        }
    }

    /// Gives back all that a pod has, and says whether there was anything.
    pub fn release(&mut self, pod: &str) -> bool {
        self.0.remove(pod).is_some()
    }

    /// The pods that have anything.
    pub fn pods(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// What each of a pod's containers has.
    pub fn of_pod(&self, pod: &str) -> impl Iterator<Item = (&str, &Grant)> + use<'_> {
        self.0.get(pod).into_iter().flatten().map(|(container, grant)| (container.as_str(), grant))
    }

    /// Every grant.
    pub fn grants(&self) -> impl Iterator<Item = &Grant> {
        self.0.values().flat_map(BTreeMap::values)
    }

    /// The CPUs that any container has for itself.
    pub fn exclusive_cpus(&self) -> CpuSet {
        self.grants().map(|grant| &grant.cpus).collect()
    }

    /// The CPUs that any container of this pod has for itself.
    pub(crate) fn cpus_of(&self, pod: &str) -> CpuSet {
        self.of_pod(pod).map(|(_, grant)| &grant.cpus).collect()
    }
}
