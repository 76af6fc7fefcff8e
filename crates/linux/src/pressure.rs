//! Whether the machine is short of memory, disk or process ids, by the eviction thresholds.

use std::{path::Path, time::Duration};

use ferrolet_backend::Pressure;
use ferrolet_storage::FileError;
use tokio::time::Instant;

use crate::{
    cgroups::CgroupMount,
    machine::{self, Disk, Size, Supply},
};

/// Something that can run short.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Signal {
    /// `memory.available`.
    Memory,
    /// `nodefs.available`.
    NodeBytes,
    /// `nodefs.inodesFree`.
    NodeInodes,
    /// `imagefs.available`.
    ImageBytes,
    /// `imagefs.inodesFree`.
    ImageInodes,
    /// `pid.available`.
    Pids,
}

/// The least that must be left.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Minimum {
    /// So many bytes, inodes or ids.
    Amount(i64),
    /// This part of the capacity, from 0 to 1.
    Fraction(f64),
}

/// An eviction threshold, hard or soft.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Threshold {
    /// What is measured.
    pub signal: Signal,
    /// There is pressure below this.
    pub minimum: Minimum,
}

impl Threshold {
    /// Whether less than the minimum is left. What has no fixed capacity never runs short.
    pub fn is_crossed(&self, readings: &Readings) -> bool {
        let Supply { capacity, available } = readings.of(self.signal);
        capacity > 0
            && match self.minimum {
                Minimum::Amount(amount) => available < amount,
                Minimum::Fraction(fraction) => (available as f64) < capacity as f64 * fraction,
            }
    }
}

/// What is left of everything, at one moment.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Readings {
    /// Bytes of memory outside the machine's working set.
    pub memory: Supply,
    /// The file system of the agent's directory.
    pub node_disk: Disk,
    /// The file system of the images.
    pub image_disk: Disk,
    /// Process ids.
    pub pids: Supply,
}

impl Readings {
    /// Measures this machine. It blocks.
    pub fn take(size: &Size, cgroups: &CgroupMount, root: &Path, images: &Path) -> Result<Self, FileError> {
        let left = |capacity: i64, used: i64| Supply { capacity, available: (capacity - used).max(0) };
        Ok(Self {
            memory: left(size.memory, cgroups.working_set("/")?),
            node_disk: Disk::read(root)?,
            image_disk: Disk::read(images)?,
            pids: left(size.pids, machine::process_count()?),
        })
    }

    /// One of the readings.
    pub fn of(&self, signal: Signal) -> Supply {
        match signal {
            Signal::Memory => self.memory,
            Signal::NodeBytes => self.node_disk.bytes,
            Signal::NodeInodes => self.node_disk.inodes,
            Signal::ImageBytes => self.image_disk.bytes,
            Signal::ImageInodes => self.image_disk.inodes,
            Signal::Pids => self.pids,
        }
    }
}

/// Turns readings into conditions, which rise at once and fall only after a calm spell.
#[derive(Debug)]
pub struct PressureGauge {
    thresholds: Vec<(Threshold, Option<Instant>)>,
    calm: Duration,
}

impl PressureGauge {
    /// `calm` is `evictionPressureTransitionPeriod`.
    pub fn new(thresholds: &[Threshold], calm: Duration) -> Self {
        Self { thresholds: thresholds.iter().map(|threshold| (*threshold, None)).collect(), calm }
    }

    /// The conditions, given readings that were taken `now`.
    pub fn update(&mut self, readings: &Readings, now: Instant) -> Pressure {
        let mut pressure = Pressure::default();
        for (threshold, last_crossed) in &mut self.thresholds {
            if threshold.is_crossed(readings) {
                *last_crossed = Some(now);
            }
            let condition = match threshold.signal {
                Signal::Memory => &mut pressure.memory,
                Signal::Pids => &mut pressure.pids,
                Signal::NodeBytes | Signal::NodeInodes | Signal::ImageBytes | Signal::ImageInodes => &mut pressure.disk,
            };
            *condition |= last_crossed.is_some_and(|crossed| crossed == now || now - crossed < self.calm);
        }
        pressure
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pressure_rises_at_once_and_falls_after_the_calm_spell() {
        let thresholds = [
            Threshold { signal: Signal::Memory, minimum: Minimum::Amount(100) },
            Threshold { signal: Signal::ImageBytes, minimum: Minimum::Fraction(0.15) },
            Threshold { signal: Signal::NodeInodes, minimum: Minimum::Amount(5) },
        ];
        let (mut gauge, start) = (PressureGauge::new(&thresholds, Duration::from_secs(30)), Instant::now());
        for (second, memory, image_bytes, expected) in [
            (0, 100, 150, (false, false)),
            (10, 99, 150, (true, false)),
            (20, 500, 149, (true, true)),
            (40, 500, 500, (false, true)),
            (50, 500, 500, (false, false)),
        ] {
            let supply = |available| Supply { capacity: 1000, available };
            let image_disk = Disk { bytes: supply(image_bytes), ..Disk::default() };
            let readings = Readings { memory: supply(memory), image_disk, ..Readings::default() };
            let pressure = gauge.update(&readings, start + Duration::from_secs(second));
            assert_eq!((pressure.memory, pressure.disk), expected, "at {second}s");
        }
    }
}
