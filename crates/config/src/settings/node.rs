//! The Node object: its name, addresses, labels, taints and heartbeat.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use ferrolet_formats::names;

use crate::ConfigError;
use crate::values::Values;

/// The labels in Kubernetes' own namespaces that a node may give itself (`IsKubeletLabel`).
const OWN_LABELS: [&str; 11] = [
    "kubernetes.io/hostname",
    "kubernetes.io/os",
    "kubernetes.io/arch",
    "topology.kubernetes.io/zone",
    "topology.kubernetes.io/region",
    "node.kubernetes.io/instance-type",
    "beta.kubernetes.io/os",
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/instance-type",
    "failure-domain.beta.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region",
];

/// The Node object.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// The node's name, trimmed and in lower case, if it is not to be the host's.
    pub hostname_override: Option<String>,
    /// None, one, or one of each family. A lone `0.0.0.0` or `::` asks for the host's address of that family.
    pub ips: Vec<IpAddr>,
    /// Labels to register with.
    pub labels: BTreeMap<String, String>,
    /// Taints to register with.
    pub taints: Vec<Taint>,
    /// A cloud controller initialises the node.
    pub external_cloud_provider: bool,
    /// The machine's name at its cloud provider.
    pub provider_id: Option<String>,
    /// Create the Node object, instead of waiting for it.
    pub register: bool,
    /// Leave attaching volumes to the controller manager.
    pub controller_attach_detach: bool,
    /// How often the status is worked out.
    pub status_update_period: Duration,
    /// How often an unchanged status is sent.
    pub status_report_period: Duration,
    /// The length of the lease.
    pub lease_duration: Duration,
    /// How many images the status lists; `None` for all.
    pub status_max_images: Option<u32>,
    /// The most pods that may run.
    pub max_pods: u32,
    /// The most pods for each core; 0 for no limit.
    pub pods_per_core: u32,
}

/// A taint to register with.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Taint {
    /// A qualified name.
    pub key: String,
    /// A label value, which may be empty.
    #[serde(default)]
    pub value: String,
    /// `NoSchedule`, `PreferNoSchedule` or `NoExecute`.
    pub effect: String,
}

impl Node {
    pub(super) fn take(values: &mut Values) -> Result<Self, ConfigError> {
        let name = values.take::<Option<String>>("hostname-override")?.map(|name| name.trim().to_lowercase());
        name.as_deref().map(names::dns_subdomain).transpose().map_err(|e| values.invalid("hostname-override", e))?;
        let taints: Vec<Taint> = values.take("registerWithTaints")?;
        check_taints(&taints).map_err(|cause| values.invalid("registerWithTaints", cause))?;
        let ips = values.take::<Option<String>>("node-ip")?.unwrap_or_default();
        Ok(Self {
            hostname_override: name,
            ips: node_ips(&ips).map_err(|cause| values.invalid("node-ip", cause))?,
            labels: values.entries("node-labels", label)?,
            taints,
            external_cloud_provider: values.take::<Option<String>>("cloud-provider")?.is_some(),
            provider_id: values.take("providerID")?,
            register: values.take("registerNode")?,
            controller_attach_detach: values.take("enableControllerAttachDetach")?,
            status_update_period: values.duration("nodeStatusUpdateFrequency")?,
            status_report_period: values.duration("nodeStatusReportFrequency")?,
            lease_duration: Duration::from_secs(values.take("nodeLeaseDurationSeconds")?),
            status_max_images: values.limit("nodeStatusMaxImages")?,
            max_pods: values.take("maxPods")?,
            pods_per_core: values.take("podsPerCore")?,
        })
    }
}

pub(super) fn parse_ips<'a>(texts: impl Iterator<Item = &'a str>) -> Result<Vec<IpAddr>, String> {
    texts.map(|text| text.trim().parse().map_err(|_| format!("{text:?} is not an IP address"))).collect()
}

fn node_ips(text: &str) -> Result<Vec<IpAddr>, String> {
    let ips = parse_ips(text.split_terminator(','))?;
    match ips[..] {
        [] | [_] => Ok(ips),
        [a, b] if a.is_ipv4() != b.is_ipv4() && !a.is_unspecified() && !b.is_unspecified() => Ok(ips),
        _ => Err("expected one address, or a specific IPv4 and a specific IPv6 address".to_owned()),
    }
}

fn label(key: &str, value: &str) -> Result<(String, String), String> {
    names::qualified_name(key).and_then(|()| names::label_value(value)).map_err(|error| error.to_string())?;
    let namespace = format!(".{}", key.split_once('/').map_or("", |(namespace, _)| namespace));
    let within = |suffixes: [&str; 2]| suffixes.iter().any(|suffix| namespace.ends_with(suffix));
    if within([".kubernetes.io", ".k8s.io"])
        && !within([".kubelet.kubernetes.io", ".node.kubernetes.io"])
        && !OWN_LABELS.contains(&key)
    {
        return Err("a node may not give itself this Kubernetes label; set it with kubectl label".to_owned());
    }
    Ok((key.to_owned(), value.to_owned()))
}

fn check_taints(taints: &[Taint]) -> Result<(), String> {
    for (index, Taint { key, value, effect }) in taints.iter().enumerate() {
        names::qualified_name(key).and_then(|()| names::label_value(value)).map_err(|error| error.to_string())?;
        if !matches!(effect.as_str(), "NoSchedule" | "PreferNoSchedule" | "NoExecute") {
            return Err(format!("the effect {effect:?} must be NoSchedule, PreferNoSchedule or NoExecute"));
        }
        if taints[..index].iter().any(|earlier| earlier.key == *key && earlier.effect == *effect) {
            return Err(format!("{key}:{effect} is given twice"));
        }
    }
    Ok(())
}
