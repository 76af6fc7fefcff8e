//! What a resource tells the topology policy.
//!
//! The stock kubelet lists every set of NUMA nodes that would do, and so doubles its work with each node. A hint here
//! says what is wanted and where it is to be had, and the policy searches.

use crate::NumaMask;

/// So much of one resource, and where that resource is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hint {
    /// How many CPUs, bytes or devices are wanted.
    pub wanted: u64,
    /// All that the machine has, free or not.
    pub supplies: Vec<Supply>,
}

/// A part of a resource in one place: a device, or the CPUs or memory of one NUMA node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Supply {
    /// A set of nodes has this supply if it includes any of these.
    pub nodes: NumaMask,
    /// How much there is. The fewest nodes that could ever do are the preferred number.
    pub total: u64,
    /// How much the container may take, with what it can take over from an init container.
    pub free: u64,
    /// Whether the container takes some of it over, so that the chosen nodes must have it.
    pub reused: bool,
}
