//! The `Static` memory policy: a guaranteed container's memory and huge pages come from a fixed set of NUMA nodes.
//!
//! The kernel may take from any node of such a set, so two sets in use are either the same or share no node.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    Assignments, Block, Bytes, Hint, MEMORY, Machine, NumaMask, PodRequest, Refusal, Request, SettingsError, Supply,
    search::{Demand, Search},
};

/// The `Static` memory policy on one machine.
#[derive(Debug)]
pub struct MemoryPolicy {
    machine: Arc<Machine>,
    idle: Vec<Usage>,
}

/// One kind of memory on one node, in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Usage {
    /// The node.
    pub node: u32,
    /// `memory`, or a size of huge page.
    pub resource: String,
    /// All of it.
    pub total: u64,
    /// What is kept for the system.
    pub reserved: u64,
    /// What containers may have.
    pub allocatable: u64,
    /// What they have not been given. A block fills its nodes in ascending order.
    pub free: u64,
}

impl MemoryPolicy {
    pub(crate) fn new(machine: Arc<Machine>, reservations: &BTreeMap<u32, Bytes>) -> Result<Self, SettingsError> {
        let too_much = |node, resource: &str| SettingsError::TooMuchMemory { node, resource: resource.into() };
        for (id, reserved) in reservations {
            let node = machine.nodes.iter().find(|node| node.id == *id).ok_or(SettingsError::NoSuchNode(*id))?;
            if let Some(resource) = reserved.keys().find(|resource| !node.memory.contains_key(*resource)) {
                return Err(too_much(*id, resource));
            }
        }
        let mut idle = Vec::new();
        for node in &machine.nodes {
            let huge: u64 = node.memory.iter().filter(|(name, _)| *name != MEMORY).map(|(_, bytes)| bytes).sum();
            for (resource, &total) in &node.memory {
                let reserved = reservations.get(&node.id).and_then(|all| all.get(resource)).copied().unwrap_or(0);
                let usable = if resource == MEMORY { total.saturating_sub(huge) } else { total };
                let allocatable = usable.checked_sub(reserved).ok_or_else(|| too_much(node.id, resource))?;
                let resource = resource.clone();
                idle.push(Usage { node: node.id, resource, total, reserved, allocatable, free: allocatable });
            }
        }
        Ok(Self { machine, idle })
    }

    /// Each kind of memory on each node, in the order of the nodes.
    pub fn usage(&self, assignments: &Assignments) -> Vec<Usage> {
        let mut table = self.idle.clone();
        for block in assignments.grants().flat_map(|grant| &grant.memory) {
            let mut left = block.bytes;
            for usage in table.iter_mut().filter(|usage| usage.is_part_of(block)) {
                let taken = left.min(usage.free);
                (usage.free, left) = (usage.free - taken, left - taken);
            }
        }
        table
    }

    /// Whether each of a block's nodes has its kind of memory.
    pub(crate) fn knows(&self, block: &Block) -> bool {
        let nodes = self.idle.iter().filter(|usage| usage.is_part_of(block)).map(|usage| usage.node);
        !block.nodes.is_empty() && nodes.collect::<NumaMask>() == block.nodes
    }

    /// What the container at `index` asks of the nodes, or with `None` the whole pod. Nothing if no nodes will do,
    /// so that the refusal names memory and not alignment, as the stock kubelet's does.
    pub(crate) fn demand(&self, assignments: &Assignments, pod: &PodRequest, index: Option<usize>) -> Option<Demand> {
        let (wanted, donors) = match index {
            Some(index) => (pod.containers[index].memory.clone(), donors(pod, index).collect()),
            None => {
                let peak = |name: &String| pod.peak(&|container| container.memory.get(name).copied().unwrap_or(0));
                let names = pod.containers.iter().flat_map(|container| container.memory.keys());
                (names.map(|name| (name.clone(), peak(name))).collect(), Vec::from_iter(&pod.containers))
            }
        };
        let table = self.usage(assignments);
        let hint = |(resource, wanted): (String, u64)| {
            let own = table.iter().filter(|usage| usage.resource == resource);
            let own = own.map(|usage| (NumaMask::of(usage.node), usage.allocatable, usage.free));
            let left = donors.iter().filter_map(|donor| assignments.get(&pod.uid, &donor.name));
            let left = left.flat_map(|grant| &grant.memory).filter(|block| block.resource == resource);
            let supplies = own.chain(left.map(|block| (block.nodes, 0, block.bytes)));
            let supplies = supplies.map(|(nodes, total, free)| Supply { nodes, total, free, reused: false });
            Hint { wanted, supplies: supplies.collect() }
        };
        let groups = assignments.grants().map(|grant| grant.memory_nodes()).filter(|nodes| !nodes.is_empty());
        let demand = Demand { hints: wanted.into_iter().map(hint).collect(), groups: groups.collect() };
        (!demand.hints.is_empty() && Search::new(&self.machine, &demand).narrowest().is_some()).then_some(demand)
    }

    /// Gives the container at `index` its memory, beginning with what ended init containers have left.
    pub(crate) fn grant(
        &self,
        assignments: &mut Assignments,
        pod: &PodRequest,
        index: usize,
        affinity: Option<NumaMask>,
    ) -> Result<(), Refusal> {
        let container = &pod.containers[index];
        let block =
            |nodes, (resource, bytes): (&String, &u64)| Block { nodes, resource: resource.clone(), bytes: *bytes };
        let later = pod.containers[index + 1..].iter().filter_map(|later| assignments.get(&pod.uid, &later.name));
        let heirs = later.map(|grant| grant.memory_nodes()).find(|nodes| !nodes.is_empty());
        let blocks: Vec<Block> = match heirs.filter(|_| !container.lasting) {
            // The stock kubelet forgets an init container's memory once it has ended. A rerun borrows its heirs'.
            Some(nodes) => vec![block(nodes, (&MEMORY.into(), &0))],
            None => {
                let demand = self.demand(assignments, pod, Some(index)).ok_or(Refusal::TooLittleMemory)?;
                let nodes = affinity.filter(|nodes| demand.is_met(*nodes));
                let nodes = nodes.or_else(|| Search::new(&self.machine, &demand).narrowest());
                let nodes = nodes.ok_or(Refusal::TooLittleMemory)?;
                container.memory.iter().map(|wanted| block(nodes, wanted)).collect()
            }
        };
        for block in &blocks {
            let mut missing = block.bytes;
            for donor in donors(pod, index) {
                assignments.edit(&pod.uid, &donor.name, &mut |grant| {
                    let alike = |left: &&mut Block| left.nodes == block.nodes && left.resource == block.resource;
                    for left in grant.memory.iter_mut().filter(alike) {
                        let taken = missing.min(left.bytes);
                        (left.bytes, missing) = (left.bytes - taken, missing - taken);
                    }
                });
            }
        }
        assignments.edit(&pod.uid, &container.name, &mut |grant| grant.memory.clone_from(&blocks));
        Ok(())
    }
}

impl Usage {
    fn is_part_of(&self, block: &Block) -> bool {
        self.resource == block.resource && block.nodes.contains(self.node)
    }
}

/// The containers that have ended when the one at `index` starts.
fn donors(pod: &PodRequest, index: usize) -> impl Iterator<Item = &Request> {
    pod.containers[..index].iter().filter(|earlier| !earlier.lasting)
}
