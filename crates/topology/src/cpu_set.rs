//! Sets of CPUs, and the kernel's list format for them.

use std::fmt;
use std::ops::{BitAnd, BitOr, Sub};
use std::str::FromStr;

/// CPU numbers are below this. Linux itself stops at 8192.
const CAPACITY: u32 = 1 << 16;

/// A set of logical CPUs, read and printed as `0-3,8`.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct CpuSet {
    /// The last word is never zero, so equal sets have equal words.
    words: Vec<u64>,
}

/// Text that is not a list of CPUs.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a list such as 0-3,8 of numbers below {CAPACITY}")]
pub struct CpuSetError(String);

impl CpuSet {
    /// How many CPUs there are.
    pub fn len(&self) -> usize {
        self.words.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// Whether there is no CPU.
    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    /// Whether `cpu` is one of them.
    pub fn contains(&self, cpu: u32) -> bool {
        self.word((cpu / u64::BITS) as usize) >> (cpu % u64::BITS) & 1 == 1
    }

    /// Adds a CPU.
    pub fn insert(&mut self, cpu: u32) {
        let index = (cpu / u64::BITS) as usize;
        self.words.resize(self.words.len().max(index + 1), 0);
        self.words[index] |= 1 << (cpu % u64::BITS);
    }

    /// How many CPUs the two sets share.
    pub fn overlap(&self, other: &Self) -> usize {
        self.words.iter().zip(&other.words).map(|(ours, theirs)| (ours & theirs).count_ones() as usize).sum()
    }

    /// Whether `other` has every one of these CPUs.
    pub fn is_subset(&self, other: &Self) -> bool {
        self.overlap(other) == self.len()
    }

    /// The CPUs, in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        let words = (0..).step_by(u64::BITS as usize).zip(&self.words).filter(|(_, word)| **word != 0);
        words.flat_map(|(first, word)| {
            (0..u64::BITS).filter(move |bit| word >> bit & 1 == 1).map(move |bit| first + bit)
        })
    }

    fn word(&self, index: usize) -> u64 {
        self.words.get(index).copied().unwrap_or(0)
    }

    fn combine(&self, other: &Self, operation: fn(u64, u64) -> u64) -> Self {
        let indices = 0..self.words.len().max(other.words.len());
        let mut words: Vec<u64> = indices.map(|index| operation(self.word(index), other.word(index))).collect();
        while words.pop_if(|word| *word == 0).is_some() {}
        Self { words }
    }
}

impl BitAnd for &CpuSet {
    type Output = CpuSet;

    fn bitand(self, other: Self) -> CpuSet {
        self.combine(other, |ours, theirs| ours & theirs)
    }
}

impl BitOr for &CpuSet {
    type Output = CpuSet;

    fn bitor(self, other: Self) -> CpuSet {
        self.combine(other, |ours, theirs| ours | theirs)
    }
}

impl Sub for &CpuSet {
    type Output = CpuSet;

    fn sub(self, other: Self) -> CpuSet {
        self.combine(other, |ours, theirs| ours & !theirs)
    }
}

impl FromIterator<u32> for CpuSet {
    fn from_iter<I: IntoIterator<Item = u32>>(cpus: I) -> Self {
        let mut set = Self::default();
        cpus.into_iter().for_each(|cpu| set.insert(cpu));
        set
    }
}

/// The union of sets.
impl<'a> FromIterator<&'a CpuSet> for CpuSet {
    fn from_iter<I: IntoIterator<Item = &'a CpuSet>>(sets: I) -> Self {
        sets.into_iter().fold(Self::default(), |union, set| &union | set)
    }
}

impl FromStr for CpuSet {
    type Err = CpuSetError;

    fn from_str(text: &str) -> Result<Self, CpuSetError> {
        let mut set = Self::default();
        for range in text.split(',').filter(|_| !text.is_empty()) {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            match (first.parse::<u32>(), last.parse()) {
                (Ok(first), Ok(last)) if first <= last && last < CAPACITY => {
                    (first..=last).for_each(|cpu| set.insert(cpu))
                }
                _ => return Err(CpuSetError(text.to_owned())),
            }
        }
        Ok(set)
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut cpus, mut separator) = (self.iter().peekable(), "");
        while let Some(first) = cpus.next() {
            let mut last = first;
            while let Some(next) = cpus.next_if_eq(&(last + 1)) {
                last = next;
            }
            write!(f, "{separator}{first}")?;
            if last > first {
                write!(f, "-{last}")?;
            }
            separator = ",";
        }
        Ok(())
    }
}

impl fmt::Debug for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{self}}}")
    }
}
