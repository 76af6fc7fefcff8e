//! Finding the best set of NUMA nodes without trying them all.
//!
//! Sets of one width are visited in ascending order, and a branch is dropped once its richest nodes cannot make up
//! what is missing. For a single resource, that leads straight to the answer.

use crate::{Hint, Machine, NumaMask, Supply};

/// After so many branches, the best set so far stands. No machine with up to twelve nodes has as many.
const MAX_BRANCHES: u32 = 4096;

/// Resources that must all be had from one set of nodes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Demand {
    pub hints: Vec<Hint>,
    /// A set may be one of these, or touch none of them.
    pub groups: Vec<NumaMask>,
}

impl From<Hint> for Demand {
    fn from(hint: Hint) -> Self {
        // That every reused supply is included is itself a demand: for all of them. An idle machine has none.
        let reused = hint.supplies.iter().filter(|supply| supply.reused);
        let supplies: Vec<_> = reused.map(|supply| Supply { total: 0, free: 1, ..*supply }).collect();
        let all_reused = (!supplies.is_empty()).then_some(Hint { wanted: supplies.len() as u64, supplies });
        Self { hints: [hint].into_iter().chain(all_reused).collect(), groups: Vec::new() }
    }
}

impl Demand {
    pub fn is_met(&self, nodes: NumaMask) -> bool {
        self.groups.iter().all(|group| *group == nodes || !group.intersects(nodes))
            && self.is_within_reach(nodes, NumaMask::default(), 0)
    }

    /// The width of the narrowest set that would do on an idle machine.
    pub fn fewest_nodes(&self, machine: &Machine) -> u32 {
        let mut hints = self.hints.clone();
        hints.retain(|hint| hint.supplies.iter().any(|supply| supply.total > 0));
        hints.iter_mut().flat_map(|hint| &mut hint.supplies).for_each(|supply| supply.free = supply.total);
        let idle = Self { hints, groups: Vec::new() };
        Search::new(machine, &idle).narrowest().unwrap_or(machine.mask()).len()
    }

    /// Whether `chosen` and `more` of the `candidates` might have enough. It is exact when `more` is 0.
    fn is_within_reach(&self, chosen: NumaMask, candidates: NumaMask, more: u32) -> bool {
        self.hints.iter().all(|hint| {
            let (mut have, mut gains) = (0, [0; NumaMask::CAPACITY as usize]);
            for supply in &hint.supplies {
                if supply.nodes.intersects(chosen) {
                    have += supply.free;
                } else {
                    (supply.nodes & candidates).iter().for_each(|node| gains[node as usize] += supply.free);
                }
            }
            gains.sort_unstable();
            have + gains.iter().rev().take(more as usize).sum::<u64>() >= hint.wanted
        })
    }
}

/// A search for the nodes that meet a demand.
#[derive(Clone, Copy)]
pub(crate) struct Search<'a> {
    pub machine: &'a Machine,
    pub demand: &'a Demand,
    /// Of two sets of one width, the one whose nodes are closer wins. Otherwise the lower one does.
    pub prefer_closest: bool,
    /// A further condition. What it refuses, it must refuse with more nodes too.
    pub allows: &'a dyn Fn(NumaMask) -> bool,
}

struct Progress {
    /// With its spread.
    best: Option<(u64, NumaMask)>,
    branches_left: u32,
}

impl<'a> Search<'a> {
    pub fn new(machine: &'a Machine, demand: &'a Demand) -> Self {
        Self { machine, demand, prefer_closest: false, allows: &|_| true }
    }

    pub fn narrowest(&self) -> Option<NumaMask> {
        (1..=self.machine.mask().len()).find_map(|width| self.of_width(width))
    }

    pub fn of_width(&self, width: u32) -> Option<NumaMask> {
        let groups = self.demand.groups.iter().copied();
        let ungrouped = groups.clone().fold(self.machine.mask(), |left, group| left - group);
        let mut progress = Progress { best: None, branches_left: MAX_BRANCHES };
        self.extend(NumaMask::default(), ungrouped, width, &mut progress);
        let usable = groups.filter(|group| group.len() == width && self.demand.is_met(*group) && (self.allows)(*group));
        usable.map(|group| (self.spread(group), group)).chain(progress.best).min().map(|(_, nodes)| nodes)
    }

    fn spread(&self, nodes: NumaMask) -> u64 {
        if self.prefer_closest { self.machine.spread(nodes) } else { 0 }
    }

    /// Adds `more` of the `candidates` to `chosen`, the highest first.
    fn extend(&self, chosen: NumaMask, candidates: NumaMask, more: u32, progress: &mut Progress) {
        let spread = self.spread(chosen);
        let hopeless = candidates.len() < more
            || progress.branches_left == 0
            || progress.best.is_some_and(|(best, _)| best <= spread)
            || !(self.allows)(chosen)
            || !self.demand.is_within_reach(chosen, candidates, more);
        if hopeless {
            return;
        }
        progress.branches_left -= 1;
        if more == 0 {
            progress.best = Some((spread, chosen));
            return;
        }
        let mut lower = NumaMask::default();
        for node in candidates.iter().map(NumaMask::of) {
            self.extend(chosen | node, lower, more - 1, progress);
            lower = lower | node;
        }
    }
}
