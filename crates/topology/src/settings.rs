//! What the kubelet's configuration asks of the three policies.

use std::collections::BTreeMap;

use crate::{Bytes, CpuSet};

/// The policies that are in force. The default is none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// The `static` CPU policy.
    pub cpu: Option<CpuSettings>,
    /// The `Static` memory policy, with what is reserved on each NUMA node.
    pub memory: Option<BTreeMap<u32, Bytes>>,
    /// A topology policy other than `none`.
    pub alignment: Option<Alignment>,
}

/// The `static` CPU policy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CpuSettings {
    /// The CPUs that no container gets for itself.
    pub reserved: ReservedCpus,
    /// `cpuManagerPolicyOptions`.
    pub options: CpuOptions,
}

/// The CPUs that are kept for the system.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReservedCpus {
    /// These.
    Listed(CpuSet),
    /// So many, chosen as for a container.
    Count(usize),
}

/// `cpuManagerPolicyOptions`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CpuOptions {
    /// `full-pcpus-only`: a core is never split.
    pub whole_cores: bool,
    /// `distribute-cpus-across-numa`: CPUs that need several nodes are spread evenly over them.
    pub across_nodes: bool,
    /// `align-by-socket`: a socket counts as aligned, however many nodes it has.
    pub by_socket: bool,
    /// `distribute-cpus-across-cores`: each core gives one thread before any gives two.
    pub across_cores: bool,
    /// `strict-cpu-reservation`: the shared pool leaves out the reserved CPUs.
    pub strict_reservation: bool,
    /// `prefer-align-cpus-by-uncorecache`: as few last-level caches as possible are used.
    pub by_cache: bool,
}

/// A topology policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Alignment {
    /// `topologyManagerPolicy`.
    pub strictness: Strictness,
    /// `topologyManagerScope`.
    pub scope: Scope,
    /// `prefer-closest-numa-nodes`.
    pub prefer_closest: bool,
    /// `max-allowable-numa-nodes`.
    pub max_nodes: usize,
}

/// What becomes of a pod that cannot be aligned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strictness {
    /// It runs anyway.
    BestEffort,
    /// It is refused unless it gets the fewest nodes that it could ever have.
    Restricted,
    /// It is refused unless it gets one node.
    SingleNode,
}

/// What is aligned as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Each container.
    Container,
    /// Each pod.
    Pod,
}

/// Settings that do not suit the machine.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum SettingsError {
    #[error("reservedSystemCPUs: {reserved} is not a subset of the online CPUs, {online}")]
    OfflineCpus { reserved: CpuSet, online: CpuSet },
    #[error("{0} CPUs are reserved, which is more than the machine has")]
    TooManyCpus(usize),
    #[error("cpuManagerPolicyOptions: align-by-socket does not suit a machine with more sockets than NUMA nodes")]
    SharedNodes,
    #[error("reservedMemory: this machine has no NUMA node {0}")]
    NoSuchNode(u32),
    #[error("reservedMemory: NUMA node {node} has less {resource} than is reserved")]
    TooMuchMemory { node: u32, resource: String },
    #[error("topologyManagerPolicy: this machine has {0} NUMA nodes, which is more than max-allowable-numa-nodes")]
    TooManyNodes(usize),
}
