//! What plugins are told about a pod, by CNI's conventions.

use ferrolet_cri::api::{PodSandboxConfig, PortMapping};
use ferrolet_formats::Quantity;
use ferrolet_storage::FileError;
use serde_json::{Map, Value, json};

use crate::config::{Plugin, type_of, wants};

/// In bits a second, as in the kubelet's `validateBandwidthIsReasonable`.
const REASONABLE_RATES: std::ops::RangeInclusive<i64> = 1_000..=1_000_000_000_000_000;

/// Gives each plugin the arguments that it asks for, and drops those that then have nothing to do.
pub fn apply(chain: Vec<Plugin>, sandbox: &PodSandboxConfig, pod_cidrs: &str) -> Result<Vec<Plugin>, FileError> {
    let (offered, mut needed) = (offered(sandbox, pod_cidrs)?, Vec::new());
    for mut plugin in chain {
        let mut given = offered.clone();
        given.retain(|capability, _| wants(&plugin, capability));
        if !given.is_empty() {
            plugin.insert("runtimeConfig".into(), given.into());
        }
        if needed.is_empty() || !is_idle(&plugin) {
            needed.push(plugin);
        }
    }
    Ok(needed)
}

/// The value of `CNI_ARGS`. No name that Kubernetes allows can hold its separators.
pub fn identity(id: &str, sandbox: &PodSandboxConfig) -> String {
    let pod = sandbox.metadata.clone().unwrap_or_default();
    format!(
        "IgnoreUnknown=1;K8S_POD_NAMESPACE={};K8S_POD_NAME={};K8S_POD_INFRA_CONTAINER_ID={id};K8S_POD_UID={}",
        pod.namespace, pod.name, pod.uid
    )
}

/// With no ports and no rates, these two standard plugins hand back the result that they were given.
fn is_idle(plugin: &Plugin) -> bool {
    let lacks = |keys: &[&str]| !plugin.keys().any(|key| keys.iter().any(|name| name.eq_ignore_ascii_case(key)));
    match type_of(plugin) {
        "portmap" => lacks(&["runtimeConfig"]),
        "bandwidth" => lacks(&["runtimeConfig", "ingressRate", "egressRate"]),
        _ => false,
    }
}

fn offered(sandbox: &PodSandboxConfig, pod_cidrs: &str) -> Result<Map<String, Value>, FileError> {
    let ports = sandbox.port_mappings.iter().filter(|port| port.host_port > 0).map(port_mapping);
    let ranges = pod_cidrs.split(',').filter(|cidr| !cidr.is_empty()).map(|cidr| json!([{"subnet": cidr}]));
    let dns = sandbox.dns_config.clone().unwrap_or_default();
    let annotations = sandbox.annotations.iter().map(|(key, value)| (key.clone(), Value::from(value.as_str())));
    let all = [
        ("portMappings", ports.collect()),
        ("ipRanges", ranges.collect()),
        ("bandwidth", bandwidth(sandbox)?),
        ("dns", json!({"servers": dns.servers, "searches": dns.searches, "options": dns.options})),
        ("cgroupPath", sandbox.linux.as_ref().map_or("", |linux| &linux.cgroup_parent).into()),
        ("io.kubernetes.cri.pod-annotations", Value::Object(annotations.collect())),
    ];
    let is_empty = |value: &Value| value.is_null() || value == "" || value.as_array().is_some_and(Vec::is_empty);
    Ok(all.into_iter().filter(|(_, value)| !is_empty(value)).map(|(name, value)| (name.into(), value)).collect())
}

fn port_mapping(port: &PortMapping) -> Value {
    json!({
        "hostPort": port.host_port,
        "containerPort": port.container_port,
        "protocol": port.protocol().as_str_name().to_lowercase(),
        "hostIP": port.host_ip,
    })
}

fn bandwidth(sandbox: &PodSandboxConfig) -> Result<Value, FileError> {
    let mut limits = Value::Null;
    for direction in ["ingress", "egress"] {
        let key = format!("kubernetes.io/{direction}-bandwidth");
        let Some(text) = sandbox.annotations.get(&key) else { continue };
        let rate = Quantity::parse(text).ok().map(Quantity::value).filter(|rate| REASONABLE_RATES.contains(rate));
        let rate = rate.ok_or_else(|| FileError::Invalid(format!("{key}: {text:?} is not a rate from 1k to 1P")))?;
        limits[format!("{direction}Rate")] = rate.into();
        limits[format!("{direction}Burst")] = u32::MAX.into();
    }
    Ok(limits)
}
