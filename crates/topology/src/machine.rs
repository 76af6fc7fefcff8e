//! How a machine's CPUs and memory are laid out.

use std::collections::BTreeMap;

use crate::{CpuSet, NumaMask};

/// The name of memory that is not in huge pages.
pub const MEMORY: &str = "memory";

/// Bytes by resource name: `memory`, or a size of huge page such as `hugepages-2Mi`.
pub type Bytes = BTreeMap<String, u64>;

/// A machine. Each list holds every online CPU once, and is in ascending order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Machine {
    /// Its NUMA nodes.
    pub nodes: Vec<NumaNode>,
    /// The CPUs of each socket.
    pub sockets: Vec<CpuSet>,
    /// The CPUs that share each last-level cache.
    pub caches: Vec<CpuSet>,
    /// The hardware threads of each core.
    pub cores: Vec<CpuSet>,
}

/// One NUMA node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NumaNode {
    /// Its number, below [`NumaMask::CAPACITY`].
    pub id: u32,
    /// Its CPUs, if any.
    pub cpus: CpuSet,
    /// Its memory, in which `memory` includes the huge pages.
    pub memory: Bytes,
    /// How far each of the machine's nodes is, in their order.
    pub distances: Vec<u32>,
}

impl Machine {
    /// Every CPU.
    pub fn cpus(&self) -> CpuSet {
        self.nodes.iter().map(|node| &node.cpus).collect()
    }

    /// Every node.
    pub fn mask(&self) -> NumaMask {
        self.nodes.iter().map(|node| node.id).collect()
    }

    /// The CPUs of these nodes.
    pub fn cpus_of(&self, mask: NumaMask) -> CpuSet {
        self.nodes.iter().filter(|node| mask.contains(node.id)).map(|node| &node.cpus).collect()
    }

    /// The nodes of these CPUs.
    pub fn nodes_of(&self, cpus: &CpuSet) -> NumaMask {
        self.nodes.iter().filter(|node| node.cpus.overlap(cpus) > 0).map(|node| node.id).collect()
    }

    /// The CPUs of each node that has some.
    pub(crate) fn node_cpus(&self) -> Vec<CpuSet> {
        self.nodes.iter().map(|node| node.cpus.clone()).filter(|cpus| !cpus.is_empty()).collect()
    }

    /// Rounded down where cores differ, as by the stock kubelet.
    pub(crate) fn threads_per_core(&self) -> usize {
        (self.cpus().len() / self.cores.len().max(1)).max(1)
    }

    /// The sum of the distances between all pairs of these nodes.
    pub(crate) fn spread(&self, mask: NumaMask) -> u64 {
        let chosen = self.nodes.iter().filter(|node| mask.contains(node.id));
        let pairs = chosen.flat_map(|from| self.nodes.iter().zip(&from.distances));
        pairs.filter(|(to, _)| mask.contains(to.id)).map(|(_, distance)| u64::from(*distance)).sum()
    }
}
