//! When pods are evicted.

use std::time::Duration;

use ferrolet_formats::{GoDuration, Quantity};
use serde::Deserialize;
use serde::de::IntoDeserializer;

use super::cgroups::non_negative;
use crate::ConfigError;
use crate::values::Values;

/// When pods are evicted.
#[derive(Clone, Debug, PartialEq)]
pub struct Eviction {
    /// The hard thresholds, then the soft ones. Signals that are switched off are left out.
    pub thresholds: Vec<Threshold>,
    /// The most time a pod gets to stop in a soft eviction; `None` for the pod's own grace period.
    pub max_pod_grace_period: Option<Duration>,
    /// How long a pressure condition holds after its cause has gone.
    pub pressure_transition_period: Duration,
    /// Report ephemeral storage and enforce its limits.
    pub local_storage_isolation: bool,
    /// How often volumes are measured; `None` for never.
    pub volume_stats_period: Option<Duration>,
}

/// A level below which pods are evicted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Threshold {
    /// What is measured.
    pub signal: Signal,
    /// The level.
    pub level: Level,
    /// How long the signal must stay below it; `None` for a hard threshold.
    pub grace_period: Option<Duration>,
    /// How far past the level the signal must recover.
    pub min_reclaim: Option<Level>,
}

/// What is left of a resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub enum Signal {
    /// The node's memory.
    #[serde(rename = "memory.available")]
    MemoryAvailable,
    /// The memory of the pods' cgroup.
    #[serde(rename = "allocatableMemory.available")]
    AllocatableMemoryAvailable,
    /// Bytes on the root directory's file system.
    #[serde(rename = "nodefs.available")]
    NodeFsAvailable,
    /// Inodes on the root directory's file system.
    #[serde(rename = "nodefs.inodesFree")]
    NodeFsInodesFree,
    /// Bytes on the images' file system.
    #[serde(rename = "imagefs.available")]
    ImageFsAvailable,
    /// Inodes on the images' file system.
    #[serde(rename = "imagefs.inodesFree")]
    ImageFsInodesFree,
    /// Bytes on the writable layers' file system.
    #[serde(rename = "containerfs.available")]
    ContainerFsAvailable,
    /// Inodes on the writable layers' file system.
    #[serde(rename = "containerfs.inodesFree")]
    ContainerFsInodesFree,
    /// Process IDs.
    #[serde(rename = "pid.available")]
    PidAvailable,
}

/// An amount of a resource, fixed or relative to its capacity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Level {
    /// Bytes, inodes or process IDs.
    Amount(Quantity),
    /// A share of the capacity from 0 to 1, in the kubelet's single precision, which shows in allocatable.
    Share(f32),
}

impl Eviction {
    pub(super) fn take(values: &mut Values) -> Result<Self, ConfigError> {
        let min_reclaim = values.entries("evictionMinimumReclaim", |name, text| Ok((signal(name)?, level(text)?)))?;
        let grace_periods = values.entries("evictionSoftGracePeriod", |name, text| {
            Ok((signal(name)?, text.parse::<GoDuration>().map_err(|error| error.to_string())?.0))
        })?;
        let mut thresholds = Vec::new();
        for (field, is_soft) in [("evictionHard", false), ("evictionSoft", true)] {
            let entries = values.entries(field, |name, text| {
                let signal = signal(name)?;
                let Some(level) = threshold_level(text)? else { return Ok((signal, None)) };
                let grace_period = grace_periods.get(&signal).copied().filter(|_| is_soft);
                if is_soft && grace_period.is_none() {
                    return Err("a soft threshold needs its signal in evictionSoftGracePeriod".to_owned());
                }
                let min_reclaim = min_reclaim.get(&signal).copied();
                Ok((signal, Some(Threshold { signal, level, grace_period, min_reclaim })))
            })?;
            thresholds.extend(entries.into_values().flatten());
        }
        let volume_stats_period = values.take::<String>("volumeStatsAggPeriod")?.parse::<GoDuration>();
        Ok(Self {
            thresholds,
            max_pod_grace_period: values.limit("evictionMaxPodGracePeriod")?.map(|s| Duration::from_secs(s.into())),
            pressure_transition_period: values.duration("evictionPressureTransitionPeriod")?,
            local_storage_isolation: values.take("localStorageCapacityIsolation")?,
            volume_stats_period: volume_stats_period.ok().map(|period| period.0).filter(|period| !period.is_zero()),
        })
    }
}

fn signal(name: &str) -> Result<Signal, String> {
    Signal::deserialize(name.into_deserializer()).map_err(|error: serde::de::value::Error| error.to_string())
}

fn level(text: &str) -> Result<Level, String> {
    let Some(percent) = text.strip_suffix('%') else { return non_negative(text).map(Level::Amount) };
    let percent = percent.parse::<f32>().ok().filter(|percent| (0.0..=100.0).contains(percent));
    percent.map(|percent| Level::Share(percent / 100.0)).ok_or_else(|| format!("{text:?} must be from 0% to 100%"))
}

fn threshold_level(text: &str) -> Result<Option<Level>, String> {
    match level(text)? {
        Level::Share(0.0 | 1.0) => Ok(None),
        Level::Amount(amount) if amount.is_zero() => Err("must be above zero; 0% switches a signal off".to_owned()),
        level => Ok(Some(level)),
    }
}
