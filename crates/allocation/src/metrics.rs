//! The series of the CPU, memory and topology managers. Each appears only under its policy.

use ferrolet_formats::prometheus::{Kind, Page};
use ferrolet_topology::{PodRequest, Refusal};

use crate::Allocation;

/// What has been asked since the agent started.
#[derive(Default)]
pub(crate) struct Tallies {
    cpu: Tally,
    memory: Tally,
    topology: Tally,
}

#[derive(Default)]
struct Tally {
    requests: u64,
    errors: u64,
}

impl Tallies {
    /// Counts a new pod that has got its answer.
    pub(crate) fn count(&mut self, pod: &PodRequest, refusal: Option<&Refusal>) {
        for container in &pod.containers {
            self.cpu.requests += u64::from(container.cpus > 0);
            self.memory.requests += u64::from(!container.memory.is_empty());
        }
        self.topology.requests += 1;
        self.topology.errors += u64::from(refusal.is_some());
        match refusal {
            Some(Refusal::SplitCore { .. } | Refusal::TooFewCores { .. } | Refusal::TooFewCpus { .. }) => {
                self.cpu.errors += 1;
            }
            Some(Refusal::TooLittleMemory) => self.memory.errors += 1,
            Some(Refusal::Affinity) | None => {}
        }
    }
}

impl Tally {
    fn write(&self, page: &mut Page, stem: &str, what: &str) {
        for (suffix, outcome, count) in
            [("requests", "asked for", self.requests), ("errors", "were refused", self.errors)]
        {
            let (name, help) = (format!("kubelet_{stem}_{suffix}_total"), format!("Those that {outcome} {what}."));
            page.family(&name, Kind::Counter, &help).sample(&[], count);
        }
    }
}

impl Allocation {
    /// Adds the managers' and the device plugins' series to a page.
    pub fn write_metrics(&self, page: &mut Page) {
        self.devices.write_metrics(page);
        let state = self.state.lock();
        if let Some(cpu) = &self.policies.cpu {
            state.tallies.cpu.write(page, "cpu_manager_pinning", "exclusive CPUs");
            let exclusive = state.assignments.exclusive_cpus();
            page.family(
                "kubelet_cpu_manager_shared_pool_size_millicores",
                Kind::Gauge,
                "Shared CPUs, less the reserved.",
            )
            .sample(&[], (&cpu.allocatable() - &exclusive).len() as u64 * 1000);
            page.family("kubelet_cpu_manager_exclusive_cpu_allocation_count", Kind::Gauge, "Exclusive CPUs.")
                .sample(&[], exclusive.len() as u64);
            let mut by_node =
                page.family("kubelet_cpu_manager_allocation_per_numa", Kind::Gauge, "Exclusive CPUs by node.");
            for node in &self.policies.machine.nodes {
                by_node.sample(&[("numa_node", &node.id.to_string())], node.cpus.overlap(&exclusive) as u64);
            }
        }
        if self.policies.memory.is_some() {
            state.tallies.memory.write(page, "memory_manager_pinning", "pinned memory");
        }
        if self.policies.alignment.is_some() {
            state.tallies.topology.write(page, "topology_manager_admission", "admission");
        }
    }
}
