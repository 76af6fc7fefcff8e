//! The `static` CPU policy: some containers have CPUs to themselves, and the others share the rest.

use std::sync::Arc;

use crate::{
    Assignments, CpuOptions, CpuSet, CpuSettings, Hint, Machine, NumaMask, PodRequest, Refusal, ReservedCpus,
    SettingsError, Supply, pick::pick,
};

/// The `static` CPU policy on one machine.
#[derive(Debug)]
pub struct CpuPolicy {
    machine: Arc<Machine>,
    reserved: CpuSet,
    pub(crate) options: CpuOptions,
}

impl CpuPolicy {
    pub(crate) fn new(machine: Arc<Machine>, settings: &CpuSettings) -> Result<Self, SettingsError> {
        let (online, options) = (machine.cpus(), settings.options);
        if options.by_socket && machine.sockets.len() > machine.node_cpus().len() {
            return Err(SettingsError::SharedNodes);
        }
        let reserved = match settings.reserved.clone() {
            ReservedCpus::Listed(reserved) if reserved.is_subset(&online) => reserved,
            ReservedCpus::Listed(reserved) => return Err(SettingsError::OfflineCpus { reserved, online }),
            ReservedCpus::Count(count) if count <= online.len() => pick(&machine, options, &online, count),
            ReservedCpus::Count(count) => return Err(SettingsError::TooManyCpus(count)),
        };
        Ok(Self { machine, reserved, options })
    }

    /// The CPUs that are kept for the system.
    pub fn reserved(&self) -> &CpuSet {
        &self.reserved
    }

    /// The CPUs that containers may have for themselves.
    pub fn allocatable(&self) -> CpuSet {
        &self.machine.cpus() - &self.reserved
    }

    /// The CPUs of the containers that have none of their own. Only a strict reservation lets it become empty.
    pub fn shared_pool(&self, assignments: &Assignments) -> CpuSet {
        let usable = if self.options.strict_reservation { self.allocatable() } else { self.machine.cpus() };
        &usable - &assignments.exclusive_cpus()
    }

    /// What the container at `index` asks of the nodes, or with `None` the whole pod.
    pub(crate) fn hint(&self, assignments: &Assignments, pod: &PodRequest, index: Option<usize>) -> Option<Hint> {
        let (wanted, reusable) = match index {
            Some(index) => (pod.containers[index].cpus as u64, reusable(assignments, pod, index)),
            None => (pod.peak(&|container| container.cpus as u64), assignments.cpus_of(&pod.uid)),
        };
        let free = &self.free(assignments) | &reusable;
        let supplies = self.machine.nodes.iter().map(|node| Supply {
            nodes: NumaMask::of(node.id),
            total: node.cpus.len() as u64,
            free: node.cpus.overlap(&free) as u64,
            reused: node.cpus.overlap(&reusable) > 0,
        });
        (wanted > 0).then(|| Hint { wanted, supplies: supplies.collect() })
    }

    /// The CPUs for the container at `index`.
    pub(crate) fn choose(
        &self,
        assignments: &Assignments,
        pod: &PodRequest,
        index: usize,
        affinity: Option<NumaMask>,
    ) -> Result<CpuSet, Refusal> {
        let (wanted, reusable) = (pod.containers[index].cpus, reusable(assignments, pod, index));
        let free = &self.free(assignments) | &reusable;
        let (available, threads) = (free.len(), self.machine.threads_per_core());
        if self.options.whole_cores && !wanted.is_multiple_of(threads) {
            return Err(Refusal::SplitCore { wanted, threads });
        } else if self.options.whole_cores && wanted > available {
            return Err(Refusal::TooFewCores { wanted, available, threads });
        } else if wanted > available {
            return Err(Refusal::TooFewCpus { wanted, available });
        }

        // The scheduler counts a pod's peak, so it must not hold more by passing over what an init container left.
        let best = self.aligned(&free, wanted, affinity);
        if best.overlap(&reusable) == wanted.min(reusable.len()) {
            return Ok(best);
        }
        let reused = self.aligned(&reusable, wanted, affinity);
        Ok(&reused | &self.aligned(&(&free - &reusable), wanted - reused.len(), affinity))
    }

    fn free(&self, assignments: &Assignments) -> CpuSet {
        let free = &self.allocatable() - &assignments.exclusive_cpus();
        if self.options.whole_cores {
            self.machine.cores.iter().filter(|core| core.is_subset(&free)).collect()
        } else {
            free
        }
    }

    /// Up to `count` of the `free` CPUs, as many as possible from the given nodes.
    fn aligned(&self, free: &CpuSet, count: usize, affinity: Option<NumaMask>) -> CpuSet {
        let mut near = self.machine.cpus_of(affinity.unwrap_or_default());
        if self.options.by_socket {
            near = self.machine.sockets.iter().filter(|socket| socket.overlap(&near) > 0).collect();
        }
        let first = pick(&self.machine, self.options, &(free & &near), count);
        &first | &pick(&self.machine, self.options, &(free - &first), count - first.len())
    }
}

/// The pod's CPUs that nobody uses while the container at `index` runs.
fn reusable(assignments: &Assignments, pod: &PodRequest, index: usize) -> CpuSet {
    let busy = pod.beside(index).filter_map(|other| assignments.get(&pod.uid, &other.name));
    &assignments.cpus_of(&pod.uid) - &busy.map(|grant| &grant.cpus).collect()
}
