//! Cgroups, reservations and swap.

use std::collections::BTreeMap;

use ferrolet_formats::Quantity;

use crate::ConfigError;
use crate::values::Values;

const ENFORCE: &str = "enforceNodeAllocatable";
const ENFORCEMENT_LEVELS: [&str; 5] =
    ["pods", "system-reserved", "system-reserved-compressible", "kube-reserved", "kube-reserved-compressible"];
const RESERVABLE: [&str; 4] = ["cpu", "memory", "ephemeral-storage", "pid"];

/// Cgroups, reservations and swap. Cgroups are named by their path in the hierarchy.
#[derive(Clone, Debug, PartialEq)]
pub struct Cgroups {
    /// How cgroups are named.
    pub driver: CgroupDriver,
    /// The cgroup under which `kubepods` is made; `/` unless set.
    pub root: String,
    /// Make a cgroup for each QoS class and pod.
    pub per_qos: bool,
    /// The runtime's cgroup.
    pub runtime_cgroup: Option<String>,
    /// The cgroup of the host's other processes.
    pub system_cgroup: Option<String>,
    /// What is kept back for the host.
    pub system_reserved: Reservation,
    /// What is kept back for the agent and runtime.
    pub kube_reserved: Reservation,
    /// Limit the pods' cgroup to what is allocatable, and evict to keep within it.
    pub enforce_pods: bool,
    /// Leave the hard eviction thresholds out of allocatable.
    pub allocatable_ignores_eviction: bool,
    /// Enforce CPU limits.
    pub cpu_cfs_quota: bool,
    /// The most processes in a pod.
    pub pod_pids_limit: Option<u64>,
    /// On cgroup v2, let the kernel kill one process of a container instead of all.
    pub single_process_oom_kill: bool,
    /// Refuse to start on cgroup v1.
    pub fail_cgroup_v1: bool,
    /// Refuse to start if the host has swap.
    pub fail_swap_on: bool,
    /// Burstable pods may swap in proportion to their memory request.
    pub limited_swap: bool,
}

/// How cgroups are named.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CgroupDriver {
    /// As plain paths.
    Cgroupfs,
    /// As systemd slices.
    Systemd,
}

/// Resources that pods may not have.
#[derive(Clone, Debug, PartialEq)]
pub struct Reservation {
    /// Amounts of `cpu`, `memory`, `ephemeral-storage` and `pid`; none is negative.
    pub resources: BTreeMap<String, Quantity>,
    /// Where the amounts are set as limits, if anywhere.
    pub enforcement: Option<Enforcement>,
}

/// A cgroup that is held to a reservation.
#[derive(Clone, Debug, PartialEq)]
pub struct Enforcement {
    /// An existing cgroup.
    pub cgroup: String,
    /// Enforce only the CPU share.
    pub compressible_only: bool,
}

impl Cgroups {
    pub(super) fn take(values: &mut Values) -> Result<Self, ConfigError> {
        let mut levels: Vec<String> = values.take(ENFORCE)?;
        if levels == ["none"] || levels == [""] {
            levels.clear();
        }
        if let Some(level) = levels.iter().find(|level| !ENFORCEMENT_LEVELS.contains(&level.as_str())) {
            return Err(values
                .invalid(ENFORCE, format!("expected none alone, or some of {ENFORCEMENT_LEVELS:?}, not {level:?}")));
        }
        let per_qos: bool = values.take("cgroupsPerQOS")?;
        if !per_qos && !levels.is_empty() {
            return Err(values.invalid("cgroupsPerQOS", "false needs enforceNodeAllocatable to be [none]"));
        }
        let root: Option<String> = values.take("cgroupRoot")?;
        let system_cgroup: Option<String> = values.take("systemCgroups")?;
        if system_cgroup.is_some() && root.is_none() {
            return Err(values.invalid("systemCgroups", "needs cgroupRoot too"));
        }
        if let Some(field) =
            ["systemReservedCgroup", "kubeReservedCgroup"].into_iter().find(|field| values.is_set(field))
            && values.is_set("reservedSystemCPUs")
        {
            return Err(values.invalid("reservedSystemCPUs", format!("cannot be used with {field}")));
        }
        Ok(Self {
            driver: values.take("cgroupDriver")?,
            root: root.unwrap_or_else(|| "/".to_owned()),
            per_qos,
            runtime_cgroup: values.take("runtime-cgroups")?,
            system_cgroup,
            system_reserved: Reservation::take(
                values,
                ["systemReserved", "systemReservedCgroup", "system-reserved"],
                &levels,
            )?,
            kube_reserved: Reservation::take(values, ["kubeReserved", "kubeReservedCgroup", "kube-reserved"], &levels)?,
            enforce_pods: levels.iter().any(|level| level == "pods"),
            allocatable_ignores_eviction: values.take("experimental-allocatable-ignore-eviction")?,
            cpu_cfs_quota: values.take("cpuCFSQuota")?,
            pod_pids_limit: u64::try_from(values.take::<i64>("podPidsLimit")?).ok().filter(|limit| *limit > 0),
            single_process_oom_kill: values.take::<Option<bool>>("singleProcessOOMKill")?.unwrap_or(false),
            fail_cgroup_v1: values.take("failCgroupV1")?,
            fail_swap_on: values.take("failSwapOn")?,
            limited_swap: values.take::<Option<String>>("memorySwap.swapBehavior")?.as_deref() == Some("LimitedSwap"),
        })
    }
}

impl Reservation {
    fn take(
        values: &mut Values,
        [amounts, cgroup_field, level]: [&'static str; 3],
        levels: &[String],
    ) -> Result<Self, ConfigError> {
        let forms: Vec<&str> = levels.iter().filter_map(|given| given.strip_prefix(level)).collect();
        let enforcement = match (&forms[..], values.take(cgroup_field)?) {
            ([], _) => None,
            ([form], Some(cgroup)) => Some(Enforcement { cgroup, compressible_only: !form.is_empty() }),
            ([_], None) => return Err(values.invalid(ENFORCE, format!("{level} needs {cgroup_field}"))),
            _ => return Err(values.invalid(ENFORCE, format!("{level} is given twice"))),
        };
        Ok(Self { resources: values.entries(amounts, reserved_amount)?, enforcement })
    }
}

fn reserved_amount(resource: &str, text: &str) -> Result<(String, Quantity), String> {
    if !RESERVABLE.contains(&resource) {
        return Err(format!("only {} can be reserved", RESERVABLE.join(", ")));
    }
    Ok((resource.to_owned(), non_negative(text)?))
}

pub(super) fn non_negative(text: &str) -> Result<Quantity, String> {
    let amount = Quantity::parse(text).map_err(|error| error.to_string())?;
    if amount < Quantity::default() { Err(format!("{text:?} is negative")) } else { Ok(amount) }
}
