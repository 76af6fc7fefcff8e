//! Sets of NUMA nodes.

use std::ops::{BitAnd, BitOr, Sub};
use std::{fmt, iter};

use crate::CpuSet;

/// A set of NUMA nodes. Masks are ordered as numbers, in which node 0 is the lowest bit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct NumaMask(u64);

impl NumaMask {
    /// Node numbers are below this, as in the stock kubelet.
    pub const CAPACITY: u32 = u64::BITS;

    /// The set of one node. It is empty for a number that no node can have, such as the -1 that stands for none.
    pub fn of(node: impl TryInto<u32>) -> Self {
        Self(node.try_into().ok().and_then(|node| 1_u64.checked_shl(node)).unwrap_or(0))
    }

    /// How many nodes there are.
    pub fn len(self) -> u32 {
        self.0.count_ones()
    }

    /// Whether there is no node.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Whether `node` is one of them.
    pub fn contains(self, node: u32) -> bool {
        self.intersects(Self::of(node))
    }

    /// Whether the two sets share a node.
    pub fn intersects(self, other: Self) -> bool {
        !(self & other).is_empty()
    }

    /// The nodes, in ascending order.
    pub fn iter(self) -> impl Iterator<Item = u32> + Clone {
        let mut left = self.0;
        iter::from_fn(move || {
            let lowest = (left != 0).then(|| left.trailing_zeros())?;
            left &= left - 1;
            Some(lowest)
        })
    }
}

impl BitAnd for NumaMask {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for NumaMask {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Sub for NumaMask {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

/// Numbers that no node can have are left out.
impl<N: TryInto<u32>> FromIterator<N> for NumaMask {
    fn from_iter<I: IntoIterator<Item = N>>(nodes: I) -> Self {
        nodes.into_iter().fold(Self::default(), |mask, node| mask | Self::of(node))
    }
}

/// The list format of `cpuset.mems`.
impl fmt::Display for NumaMask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter().collect::<CpuSet>().fmt(f)
    }
}
