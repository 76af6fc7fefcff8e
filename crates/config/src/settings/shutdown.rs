//! How long pods get to stop when the machine shuts down.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;

use crate::ConfigError;
use crate::values::Values;

const TOTAL: &str = "shutdownGracePeriod";
const CRITICAL: &str = "shutdownGracePeriodCriticalPods";
const BY_PRIORITY: &str = "shutdownGracePeriodByPodPriority";
/// The priority of `system-cluster-critical`.
const CRITICAL_PRIORITY: i32 = 2_000_000_000;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Entry {
    priority: i32,
    shutdown_grace_period_seconds: u32,
}

/// Each group's time, by the priority at which the group begins. Empty if no time is given at all.
pub(super) fn take(values: &mut Values) -> Result<BTreeMap<i32, Duration>, ConfigError> {
    let (total, critical) = (values.duration(TOTAL)?, values.duration(CRITICAL)?);
    let entries = values.take::<Option<Vec<Entry>>>(BY_PRIORITY)?.unwrap_or_default();
    let Some(ordinary) = total.checked_sub(critical) else {
        return Err(values.invalid(CRITICAL, format!("must not be longer than {TOTAL}")));
    };
    if !total.is_zero() {
        return match entries.is_empty() {
            true => Ok([(0, ordinary), (CRITICAL_PRIORITY, critical)].into()),
            false => Err(values.invalid(BY_PRIORITY, format!("cannot be given with {TOTAL}"))),
        };
    }
    let mut periods = BTreeMap::new();
    for Entry { priority, shutdown_grace_period_seconds: seconds } in entries {
        if periods.insert(priority, Duration::from_secs(seconds.into())).is_some() {
            return Err(values.invalid(BY_PRIORITY, format!("names priority {priority} twice")));
        }
    }
    Ok(if periods.values().all(Duration::is_zero) { BTreeMap::new() } else { periods })
}
