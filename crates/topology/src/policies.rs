//! The three policies together.

use std::sync::Arc;

use crate::{
    Alignment, Assignments, CpuPolicy, CpuSet, Grant, Hint, Machine, MemoryPolicy, NumaMask, PodRequest, Settings,
    SettingsError, affinity::Demands, search::Demand,
};

/// The policies that are in force on one machine. The default is none.
#[derive(Debug, Default)]
pub struct Policies {
    /// The machine.
    pub machine: Arc<Machine>,
    /// The `static` CPU policy.
    pub cpu: Option<CpuPolicy>,
    /// The `Static` memory policy.
    pub memory: Option<MemoryPolicy>,
    /// The topology policy.
    pub alignment: Option<Alignment>,
}

/// Why a container cannot have what it asks for, in the stock kubelet's words.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Refusal {
    #[error("Resources cannot be allocated with Topology locality")]
    Affinity,
    #[error("SMT Alignment Error: requested {wanted} cpus not multiple cpus per core = {threads}")]
    SplitCore { wanted: usize, threads: usize },
    #[error(
        "SMT Alignment Error: not enough free physical CPUs: available physical CPUs = {available}, \
         requested CPUs = {wanted}, CPUs per core = {threads}"
    )]
    TooFewCores { wanted: usize, available: usize, threads: usize },
    #[error(
        "Allocate failed due to not enough cpus available to satisfy request: requested={wanted}, \
         available={available}, which is unexpected"
    )]
    TooFewCpus { wanted: usize, available: usize },
    #[error("Allocate failed due to no NUMA nodes with enough memory being available, which is unexpected")]
    TooLittleMemory,
}

impl Refusal {
    /// The reason in the pod's status.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Affinity => "TopologyAffinityError",
            Self::SplitCore { .. } | Self::TooFewCores { .. } => "SMTAlignmentError",
            Self::TooFewCpus { .. } | Self::TooLittleMemory => "UnexpectedAdmissionError",
        }
    }
}

impl Policies {
    /// Applies the settings to a machine.
    pub fn new(machine: Machine, settings: &Settings) -> Result<Self, SettingsError> {
        if settings.alignment.is_some_and(|alignment| machine.nodes.len() > alignment.max_nodes) {
            return Err(SettingsError::TooManyNodes(machine.nodes.len()));
        }
        let machine = Arc::new(machine);
        Ok(Self {
            cpu: settings.cpu.as_ref().map(|cpu| CpuPolicy::new(machine.clone(), cpu)).transpose()?,
            memory: settings.memory.as_ref().map(|memory| MemoryPolicy::new(machine.clone(), memory)).transpose()?,
            alignment: settings.alignment,
            machine,
        })
    }

    /// The nodes for the container at `index`, or with `None` for the whole pod, given the hints of its devices.
    /// The answer is `None` if any nodes will do.
    pub fn affinity(
        &self,
        assignments: &Assignments,
        pod: &PodRequest,
        index: Option<usize>,
        devices: Vec<Hint>,
    ) -> Result<Option<NumaMask>, Refusal> {
        let Some(alignment) = &self.alignment else { return Ok(None) };
        let mut demands = Demands { by_node: devices.into_iter().map(Demand::from).collect(), by_socket: None };
        demands.by_node.extend(self.memory.as_ref().and_then(|memory| memory.demand(assignments, pod, index)));
        if let Some(cpu) = &self.cpu {
            let demand = cpu.hint(assignments, pod, index).map(Demand::from);
            if cpu.options.by_socket {
                demands.by_socket = demand;
            } else {
                demands.by_node.extend(demand);
            }
        }
        alignment.affinity(&self.machine, &demands)
    }

    /// Gives the container at `index` the CPUs and memory that it does not have yet. A refusal changes nothing.
    pub fn grant(
        &self,
        assignments: &mut Assignments,
        pod: &PodRequest,
        index: usize,
        affinity: Option<NumaMask>,
    ) -> Result<(), Refusal> {
        let request = &pod.containers[index];
        let held = assignments.get(&pod.uid, &request.name).cloned().unwrap_or_default();
        let cpus = match &self.cpu {
            Some(cpu) if request.cpus > 0 && held.cpus.is_empty() => cpu.choose(assignments, pod, index, affinity)?,
            _ => held.cpus,
        };
        if let Some(memory) = self.memory.as_ref().filter(|_| !request.memory.is_empty() && held.memory.is_empty()) {
            memory.grant(assignments, pod, index, affinity)?;
        }
        assignments.edit(&pod.uid, &request.name, &mut |grant| grant.cpus.clone_from(&cpus));
        Ok(())
    }

    /// Records what a container was found to have, as far as it lacks a record and these policies could have given
    /// it that. The rest is given anew, when its pod is granted.
    pub fn restore(&self, assignments: &mut Assignments, pod: &str, container: &str, found: &Grant) {
        let of_others = &assignments.exclusive_cpus() - &assignments.cpus_of(pod);
        let cpus_valid = self.cpu.as_ref().is_some_and(|cpu| found.cpus.is_subset(&(&cpu.allocatable() - &of_others)));
        let memory_valid = self.memory.as_ref().is_some_and(|memory| found.memory.iter().all(|it| memory.knows(it)));
        assignments.edit(pod, container, &mut |grant| {
            if cpus_valid && grant.cpus.is_empty() {
                grant.cpus.clone_from(&found.cpus);
            }
            if memory_valid && grant.memory.is_empty() {
                grant.memory.clone_from(&found.memory);
            }
        });
    }

    /// The CPUs that a container is to run on, if a policy says.
    pub fn cpus(&self, assignments: &Assignments, pod: &str, container: &str) -> Option<CpuSet> {
        let policy = self.cpu.as_ref()?;
        let own = assignments.get(pod, container).map(|grant| grant.cpus.clone()).filter(|cpus| !cpus.is_empty());
        // An empty set would mean every CPU, the exclusive ones too.
        let cpus = own.unwrap_or_else(|| policy.shared_pool(assignments));
        Some(if cpus.is_empty() { policy.reserved().clone() } else { cpus })
    }
}
