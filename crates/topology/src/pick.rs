//! Choosing CPUs so that they lie close together, and leave the largest gaps whole (`takeByTopology`).

use std::cmp::Reverse;

use crate::{CpuOptions, CpuSet, Machine};

/// `count` of the `free` CPUs, or all of them if there are fewer.
pub(crate) fn pick(machine: &Machine, options: CpuOptions, free: &CpuSet, count: usize) -> CpuSet {
    let count = count.min(free.len());
    let evenly = options.across_nodes.then(|| across_nodes(machine, options, free, count)).flatten();
    evenly.unwrap_or_else(|| packed(machine, options, free, count))
}

fn packed(machine: &Machine, options: CpuOptions, free: &CpuSet, count: usize) -> CpuSet {
    let (nodes, sockets, cores) = (&machine.node_cpus()[..], &machine.sockets[..], &machine.cores[..]);
    // A socket may have several nodes, or a node several sockets.
    let (outer, inner) = if sockets.len() >= nodes.len() { (nodes, sockets) } else { (sockets, nodes) };
    let mut basket = Basket { free: free.clone(), missing: count };
    basket.take_whole(&[outer]);
    basket.take_whole(&[outer, inner]);
    if options.by_cache {
        basket.take_whole(&[nodes, &machine.caches]);
        basket.take_from_one(&[nodes, &machine.caches], cores);
    }
    if options.across_cores {
        basket.take_across(sockets, cores);
    } else {
        basket.take_whole(&[outer, inner, cores]);
        basket.take_any(&[outer, inner, cores]);
    }
    free - &basket.free
}

/// Equal shares from the fewest nodes that can give them. The emptiest nodes are used, which leaves the machine as
/// even as the stock kubelet's trial of every combination does.
fn across_nodes(machine: &Machine, options: CpuOptions, free: &CpuSet, count: usize) -> Option<CpuSet> {
    let unit = if options.whole_cores { machine.threads_per_core() } else { 1 };
    let wanted = count.is_multiple_of(unit).then_some(count / unit)?;
    let mut nodes: Vec<CpuSet> = machine.nodes.iter().map(|node| &node.cpus & free).collect();
    nodes.sort_by_key(|cpus| Reverse(cpus.len()));
    let room: Vec<usize> = nodes.iter().map(|cpus| cpus.len() / unit).collect();
    let width = (1..=nodes.len().min(wanted))
        .find(|&width| room[width - 1] >= wanted / width && room[..width].iter().sum::<usize>() >= wanted)?;

    let mut shares = vec![wanted / width; width];
    for _ in 0..wanted % width {
        let next = (0..width).filter(|&node| shares[node] < room[node]).min_by_key(|&node| shares[node])?;
        shares[next] += 1;
    }
    let parts = nodes.iter().zip(shares).map(|(cpus, share)| packed(machine, options, cpus, share * unit));
    Some(parts.fold(CpuSet::default(), |all, part| &all | &part))
}

/// Groupings of the CPUs, from the coarsest to the finest.
type Levels<'a> = [&'a [CpuSet]];

/// A choice that is under way.
struct Basket {
    free: CpuSet,
    missing: usize,
}

impl Basket {
    fn take(&mut self, cpus: impl Iterator<Item = u32>) {
        let taken: CpuSet = cpus.filter(|cpu| self.free.contains(*cpu)).take(self.missing).collect();
        self.missing -= taken.len();
        self.free = &self.free - &taken;
    }

    /// Takes groups of the finest level that are entirely free, and entirely needed.
    fn take_whole(&mut self, levels: &Levels<'_>) {
        for group in fullest_first(levels, &self.free) {
            if group.len() <= self.missing && group.is_subset(&self.free) {
                self.take(group.iter());
            }
        }
    }

    fn take_any(&mut self, levels: &Levels<'_>) {
        for group in fullest_first(levels, &self.free) {
            self.take(group.iter());
        }
    }

    /// Takes all that is missing from one group of the finest level, if one has enough.
    fn take_from_one(&mut self, levels: &Levels<'_>, cores: &[CpuSet]) {
        let groups = fullest_first(levels, &self.free).into_iter();
        if let Some(room) = groups.map(|group| group & &self.free).find(|room| room.len() >= self.missing) {
            let mut part = Self { free: room.clone(), missing: self.missing };
            part.take_whole(&[cores]);
            part.take_any(&[cores]);
            self.take((&room - &part.free).iter());
        }
    }

    /// Within a socket, takes a thread of each core in turn, beginning with the idle cores.
    fn take_across(&mut self, sockets: &[CpuSet], cores: &[CpuSet]) {
        for socket in fullest_first(&[sockets], &self.free) {
            let mut ranked = Vec::new();
            for core in cores.iter().filter(|core| core.is_subset(socket)) {
                let idle = core & &self.free;
                ranked.extend((core.len() - idle.len()..).zip(idle.iter()));
            }
            ranked.sort();
            self.take(ranked.into_iter().map(|(_, cpu)| cpu));
        }
    }
}

/// The groups of the finest level that have a free CPU. At each level, those with the fewest come first.
fn fullest_first<'a>(levels: &Levels<'a>, free: &CpuSet) -> Vec<&'a CpuSet> {
    let Some((groups, finer)) = levels.split_first() else { return Vec::new() };
    let mut ranked: Vec<(usize, usize)> =
        groups.iter().map(|group| group.overlap(free)).zip(0..).filter(|(room, _)| *room > 0).collect();
    ranked.sort();
    let groups = ranked.into_iter().map(|(_, index)| &groups[index]);
    if finer.is_empty() {
        groups.collect()
    } else {
        groups.flat_map(|group| fullest_first(finer, &(group & free))).collect()
    }
}
