//! The systemd driver. systemd rewrites a slice's files whenever it reloads, so it has to be told every limit.

use ferrolet_backend::error_chain;
use ferrolet_rules::resources::{Amounts, CPU, MEMORY};
use ferrolet_storage::FileError;
use ferrolet_systemd::{
    Error,
    Property::{self, Amount, On},
    Slices,
};
use tokio::runtime::Handle;

use super::mount::cpu_weight;
use crate::spec::{Limits, cpu_shares};

/// systemd keeps a CPU quota in hundredths of a core.
const QUOTA_STEP: u64 = 10_000;

/// The slices behind cgroups, which are named by their paths. Every method blocks, off the runtime's own thread.
#[derive(Debug)]
pub(super) struct Systemd {
    slices: Slices,
    runtime: Handle,
    unified: bool,
}

impl Systemd {
    pub fn new(unified: bool) -> Self {
        Self { slices: Slices::default(), runtime: Handle::current(), unified }
    }

    pub fn start(&self, cgroup: &str, limits: Option<&Limits>) -> Result<(), FileError> {
        let io = if self.unified { "IOAccounting" } else { "BlockIOAccounting" };
        let mut properties = ["CPUAccounting", "MemoryAccounting", "TasksAccounting", io].map(On).to_vec();
        properties.extend(limits.into_iter().flat_map(|limits| properties_of(limits, self.unified)));
        self.wait(self.slices.start(unit(cgroup), &properties))
    }

    pub fn set_limits(&self, cgroup: &str, limits: &Limits) -> Result<(), FileError> {
        self.wait(self.slices.set(unit(cgroup), &properties_of(limits, self.unified)))
    }

    pub fn set_shares(&self, cgroup: &str, shares: i64) -> Result<(), FileError> {
        self.wait(self.slices.set(unit(cgroup), &[share(shares, self.unified)]))
    }

    pub fn reserve(&self, cgroup: &str, reserved: &Amounts) -> Result<(), FileError> {
        let property = |(resource, amount): (&String, &i64)| match resource.as_str() {
            CPU => Some(share(cpu_shares(*amount), self.unified)),
            MEMORY => Some(memory(Some(*amount), self.unified)),
            "pid" => Some(tasks(*amount)),
            _ => None,
        };
        self.wait(self.slices.set(unit(cgroup), &Vec::from_iter(reserved.iter().filter_map(property))))
    }

    pub fn stop(&self, cgroup: &str) -> Result<(), FileError> {
        self.wait(self.slices.stop(unit(cgroup)))
    }

    fn wait(&self, call: impl Future<Output = Result<(), Error>>) -> Result<(), FileError> {
        let failed = |error| FileError::Invalid(format!("systemd cgroup driver: {}", error_chain(&error)));
        self.runtime.block_on(call).map_err(failed)
    }
}

fn unit(cgroup: &str) -> &str {
    cgroup.rsplit('/').next().unwrap_or(cgroup)
}

fn share(shares: i64, unified: bool) -> Property {
    match unified {
        true => Amount("CPUWeight", Some(cpu_weight(shares).unsigned_abs())),
        false => Amount("CPUShares", Some(shares.unsigned_abs())),
    }
}

fn memory(bytes: Option<i64>, unified: bool) -> Property {
    Amount(if unified { "MemoryMax" } else { "MemoryLimit" }, bytes.map(i64::unsigned_abs))
}

fn tasks(most: i64) -> Property {
    Amount("TasksMax", Some(most.unsigned_abs()))
}

/// Huge pages are left out: systemd does not know their controller, and leaves its files alone.
fn properties_of(limits: &Limits, unified: bool) -> Vec<Property> {
    // Rounded up, because a pod's quota must not fall below its containers'.
    let per_second = |quota: i64| {
        let exact = quota.unsigned_abs().checked_mul(1_000_000)?.div_ceil(limits.cpu_period.unsigned_abs().max(1));
        exact.checked_next_multiple_of(QUOTA_STEP)
    };
    let mut properties = vec![
        share(limits.cpu_shares, unified),
        Amount("CPUQuotaPerSecUSec", limits.cpu_quota.and_then(per_second)),
        memory(limits.memory, unified),
    ];
    properties.extend(limits.pids.map(tasks));
    properties
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_become_properties_and_absent_ones_are_lifted() {
        let open = Limits { cpu_shares: 2, cpu_period: 100_000, ..Limits::default() };
        let tight =
            Limits { cpu_shares: 256, cpu_quota: Some(25_100), memory: Some(99), pids: Some(7), ..open.clone() };
        let (quota, tasks) = (Amount("CPUQuotaPerSecUSec", Some(260_000)), Amount("TasksMax", Some(7)));
        assert_eq!(
            properties_of(&tight, true),
            [Amount("CPUWeight", Some(10)), quota, Amount("MemoryMax", Some(99)), tasks]
        );
        assert_eq!(
            properties_of(&tight, false),
            [Amount("CPUShares", Some(256)), quota, Amount("MemoryLimit", Some(99)), tasks]
        );
        assert_eq!(
            properties_of(&open, true),
            [Amount("CPUWeight", Some(1)), Amount("CPUQuotaPerSecUSec", None), Amount("MemoryMax", None)]
        );
    }
}
