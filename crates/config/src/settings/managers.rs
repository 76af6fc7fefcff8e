//! The CPU, memory and topology managers.

use std::collections::BTreeMap;

use ferrolet_formats::Quantity;
use ferrolet_topology::{
    Alignment, Bytes, CpuOptions, CpuSet, CpuSettings, MEMORY, ReservedCpus, Scope, Settings, Strictness,
};
use serde::Deserialize;
use serde_json::Value;

use super::Cgroups;
use crate::ConfigError;
use crate::kind::go_bool;
use crate::values::Values;

const CPU_OPTIONS: &str = "cpuManagerPolicyOptions";
const RESERVED_CPUS: &str = "reservedSystemCPUs";
const RESERVED_MEMORY: &str = "reservedMemory";
const TOPOLOGY_OPTIONS: &str = "topologyManagerPolicyOptions";
const CPU_ALPHA: &str = "CPUManagerPolicyAlphaOptions";
const CPU_BETA: &str = "CPUManagerPolicyBetaOptions";
const DEFAULT_MAX_NODES: usize = 8;

/// The CPU, memory and topology managers.
#[derive(Clone, Debug, PartialEq)]
pub struct Managers {
    /// The policies that are in force.
    pub policies: Settings,
    /// `reservedSystemCPUs`, which must be online under any policy.
    pub reserved_cpus: CpuSet,
    /// Containers with exclusive CPUs have no CFS quota.
    pub unthrottled: bool,
}

impl Managers {
    /// A list of reserved CPUs replaces the amounts of CPU that `cgroups` reserves.
    pub(super) fn take(values: &mut Values, cgroups: &mut Cgroups) -> Result<Self, ConfigError> {
        let reserved_cpus = values.take::<Option<String>>(RESERVED_CPUS)?.unwrap_or_default().parse::<CpuSet>();
        let reserved_cpus = reserved_cpus.map_err(|error| values.invalid(RESERVED_CPUS, error))?;
        if !reserved_cpus.is_empty() {
            let count = Quantity::decimal(reserved_cpus.len().try_into().unwrap_or(i64::MAX));
            cgroups.kube_reserved.resources.remove("cpu");
            cgroups.system_reserved.resources.insert("cpu".into(), count);
        }
        let cpu = cpu(values, cgroups, &reserved_cpus)?;
        let policies = Settings { cpu, memory: memory(values)?, alignment: alignment(values)? };
        if policies.cpu.as_ref().is_some_and(|cpu| cpu.options.by_socket)
            && policies.alignment.is_some_and(|alignment| alignment.strictness == Strictness::SingleNode)
        {
            return Err(values.invalid_key(CPU_OPTIONS, "align-by-socket", "cannot be used with single-numa-node"));
        }
        let unthrottled = policies.cpu.is_some() && values.gate("DisableCPUQuotaWithExclusiveCPUs");
        Ok(Self { policies, reserved_cpus, unthrottled })
    }
}

fn cpu(values: &mut Values, cgroups: &Cgroups, listed: &CpuSet) -> Result<Option<CpuSettings>, ConfigError> {
    let given: BTreeMap<String, String> = values.take(CPU_OPTIONS)?;
    if values.take::<String>("cpuManagerPolicy")? == "none" {
        return if given.is_empty() { Ok(None) } else { Err(values.invalid(CPU_OPTIONS, "needs the static policy")) };
    }
    let amounts = [&cgroups.kube_reserved, &cgroups.system_reserved].map(|reserved| reserved.resources.get("cpu"));
    let amount = amounts.into_iter().flatten().copied().fold(Quantity::default(), Quantity::saturating_add);
    let reserved = match usize::try_from(amount.value()).unwrap_or(usize::MAX) {
        0 => {
            let cause = "static needs reservedSystemCPUs, or some cpu in kubeReserved or systemReserved";
            return Err(values.invalid("cpuManagerPolicy", cause));
        }
        count if listed.is_empty() => ReservedCpus::Count(count),
        _ => ReservedCpus::Listed(listed.clone()),
    };

    let mut options = CpuOptions::default();
    for (name, text) in &given {
        let invalid = |cause| values.invalid_key(CPU_OPTIONS, name, cause);
        let (option, gate) = match name.as_str() {
            "full-pcpus-only" => (&mut options.whole_cores, "CPUManagerPolicyOptions"),
            "distribute-cpus-across-numa" => (&mut options.across_nodes, CPU_BETA),
            "strict-cpu-reservation" => (&mut options.strict_reservation, CPU_BETA),
            "prefer-align-cpus-by-uncorecache" => (&mut options.by_cache, CPU_BETA),
            "align-by-socket" => (&mut options.by_socket, CPU_ALPHA),
            "distribute-cpus-across-cores" => (&mut options.across_cores, CPU_ALPHA),
            _ => return Err(invalid("unknown option".into())),
        };
        *option = need(values, gate).and_then(|()| switch(text)).map_err(invalid)?;
    }
    if options.across_cores && (options.whole_cores || options.across_nodes || options.by_cache) {
        let cause =
            "cannot be used with full-pcpus-only, distribute-cpus-across-numa or prefer-align-cpus-by-uncorecache";
        return Err(values.invalid_key(CPU_OPTIONS, "distribute-cpus-across-cores", cause));
    }
    if options.by_cache && options.across_nodes {
        let cause = "cannot be used with distribute-cpus-across-numa";
        return Err(values.invalid_key(CPU_OPTIONS, "prefer-align-cpus-by-uncorecache", cause));
    }
    Ok(Some(CpuSettings { reserved, options }))
}

fn memory(values: &mut Values) -> Result<Option<BTreeMap<u32, Bytes>>, ConfigError> {
    #[derive(Deserialize)]
    struct Entry {
        #[serde(rename = "numaNode", default)]
        node: u32,
        #[serde(default)]
        limits: BTreeMap<String, Value>,
    }
    let mut reserved = BTreeMap::<u32, Bytes>::new();
    for Entry { node, limits } in values.take::<Vec<Entry>>(RESERVED_MEMORY)? {
        for (resource, amount) in limits {
            let invalid = |cause: &str| values.invalid(RESERVED_MEMORY, format!("{resource} of node {node} {cause}"));
            if resource != MEMORY && !resource.starts_with("hugepages-") {
                return Err(invalid("is neither memory nor a size of huge page"));
            }
            let amount = Quantity::parse(&amount.as_str().map_or_else(|| amount.to_string(), str::to_owned)).ok();
            let bytes = amount.and_then(|amount| u64::try_from(amount.value()).ok()).filter(|bytes| *bytes > 0);
            let bytes = bytes.ok_or_else(|| invalid("must be a quantity above zero"))?;
            if reserved.entry(node).or_default().insert(resource.clone(), bytes).is_some() {
                return Err(invalid("is given twice"));
            }
        }
    }
    let is_static = values.take::<String>("memoryManagerPolicy")? == "Static";
    if is_static && !reserved.values().any(|bytes| bytes.contains_key(MEMORY)) {
        return Err(values.invalid("memoryManagerPolicy", "Static needs some memory in reservedMemory"));
    }
    Ok(is_static.then_some(reserved))
}

fn alignment(values: &mut Values) -> Result<Option<Alignment>, ConfigError> {
    let given: BTreeMap<String, String> = values.take(TOPOLOGY_OPTIONS)?;
    let scope = if values.take::<String>("topologyManagerScope")? == "pod" { Scope::Pod } else { Scope::Container };
    if !given.is_empty() {
        need(values, "TopologyManagerPolicyOptions").map_err(|cause| values.invalid(TOPOLOGY_OPTIONS, cause))?;
    }
    let strictness = match values.take::<String>("topologyManagerPolicy")?.as_str() {
        "best-effort" => Strictness::BestEffort,
        "restricted" => Strictness::Restricted,
        "single-numa-node" => Strictness::SingleNode,
        _ => return Ok(None),
    };
    let mut alignment = Alignment { strictness, scope, prefer_closest: false, max_nodes: DEFAULT_MAX_NODES };
    for (name, text) in &given {
        let invalid = |cause| values.invalid_key(TOPOLOGY_OPTIONS, name, cause);
        match name.as_str() {
            "prefer-closest-numa-nodes" => alignment.prefer_closest = switch(text).map_err(invalid)?,
            "max-allowable-numa-nodes" => {
                need(values, "TopologyManagerPolicyBetaOptions").map_err(invalid)?;
                let count = text.parse().ok().filter(|count| *count >= DEFAULT_MAX_NODES);
                let too_few = || invalid(format!("expected a whole number, {DEFAULT_MAX_NODES} or more, not {text:?}"));
                alignment.max_nodes = count.ok_or_else(too_few)?;
            }
            _ => return Err(invalid("unknown option".into())),
        }
    }
    Ok(Some(alignment))
}

fn need(values: &Values, gate: &str) -> Result<(), String> {
    if values.gate(gate) { Ok(()) } else { Err(format!("needs the feature gate {gate}")) }
}

fn switch(text: &str) -> Result<bool, String> {
    go_bool(text).ok_or_else(|| format!("expected true or false, not {text:?}"))
}
