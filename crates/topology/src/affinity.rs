//! The topology policies: which NUMA nodes all of a container's resources should come from.

use crate::{
    Alignment, Machine, NumaMask, Refusal, Strictness,
    search::{Demand, Search},
};

/// What each resource asks of the nodes.
#[derive(Default)]
pub(crate) struct Demands {
    /// Those that are only aligned on the fewest nodes that could ever meet them.
    pub by_node: Vec<Demand>,
    /// One that is also aligned on any nodes of the fewest sockets.
    pub by_socket: Option<Demand>,
}

impl Alignment {
    /// The nodes to use, or `None` if any will do.
    pub(crate) fn affinity(&self, machine: &Machine, demands: &Demands) -> Result<Option<NumaMask>, Refusal> {
        let mut all = Demand::default();
        for demand in demands.by_node.iter().chain(&demands.by_socket) {
            all.hints.extend_from_slice(&demand.hints);
            all.groups.extend_from_slice(&demand.groups);
        }
        if all.hints.is_empty() {
            return Ok(None);
        }
        let prefer_closest = self.prefer_closest && self.strictness != Strictness::SingleNode;
        let search = Search { prefer_closest, ..Search::new(machine, &all) };
        match (preferred(search, demands), self.strictness) {
            (Some(nodes), Strictness::SingleNode) if nodes.len() > 1 => Err(Refusal::Affinity),
            (Some(nodes), _) => Ok(Some(nodes)),
            (None, Strictness::BestEffort) => Ok(search.narrowest()),
            (None, _) => Err(Refusal::Affinity),
        }
    }
}

/// The best set on which every resource is aligned. As in `mergePermutation`, there is none if one resource needs
/// more nodes than another.
fn preferred(search: Search<'_>, demands: &Demands) -> Option<NumaMask> {
    let machine = search.machine;
    let fewest: Vec<u32> = demands.by_node.iter().map(|demand| demand.fewest_nodes(machine)).collect();
    let mut widths = (1..=machine.mask().len()).filter(|width| fewest.iter().all(|fewest| fewest == width));
    let Some(demand) = &demands.by_socket else { return widths.find_map(|width| search.of_width(width)) };

    let fewest = demand.fewest_nodes(machine);
    let sockets: Vec<NumaMask> = machine.sockets.iter().map(|cpus| machine.nodes_of(cpus)).collect();
    let nodes_per_socket = (machine.node_cpus().len() / sockets.len().max(1)).max(1);
    let fewest_sockets = (fewest as usize).div_ceil(nodes_per_socket);
    let on_few_sockets = |nodes| sockets.iter().filter(|socket| socket.intersects(nodes)).count() <= fewest_sockets;
    widths.find_map(|width| {
        if width == fewest { search } else { Search { allows: &on_few_sockets, ..search } }.of_width(width)
    })
}
