//! The downward API: a pod's own fields and resources as text.

use std::{collections::BTreeMap, net::IpAddr};

use ferrolet_backend::{
    PodExt, ResourceList,
    api::{Container, Pod, ResourceFieldSelector},
};
use ferrolet_formats::go_quote;
use ferrolet_rules::resources::{Bound, CPU, MEMORY, amount};

use crate::Placement;

const DEFAULTED: [&str; 3] = [CPU, MEMORY, "ephemeral-storage"];

/// The part of the node's allocatable that stands in for a missing limit.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct NodeLimits([i64; DEFAULTED.len()]);

impl NodeLimits {
    pub(crate) fn of(allocatable: &ResourceList) -> Self {
        Self(DEFAULTED.map(|name| allocatable.get(name).map_or(0, |quantity| amount(name, quantity))))
    }

    fn get(self, resource: &str) -> Option<i64> {
        DEFAULTED.iter().position(|name| *name == resource).map(|index| self.0[index])
    }
}

/// A field that a variable may name.
pub(crate) fn runtime_field(pod: &Pod, path: &str, placement: &Placement) -> Result<String, String> {
    let joined = |ips: &[IpAddr], most| ips.iter().take(most).map(IpAddr::to_string).collect::<Vec<_>>().join(",");
    Ok(match path {
        "spec.nodeName" | "spec.host" => pod.spec().node_name.clone().unwrap_or_default(),
        "spec.serviceAccountName" => pod.spec().service_account_name.clone().unwrap_or_default(),
        "status.hostIP" => joined(&placement.host_ips, 1),
        "status.hostIPs" => joined(&placement.host_ips, usize::MAX),
        "status.podIP" => joined(&placement.pod_ips, 1),
        "status.podIPs" => joined(&placement.pod_ips, usize::MAX),
        _ => return metadata_field(pod, path),
    })
}

/// A field that a variable or a file may name (`fieldpath.ExtractFieldPathAsString`).
pub(crate) fn metadata_field(pod: &Pod, path: &str) -> Result<String, String> {
    let subscripted = path.strip_suffix("']").and_then(|path| path.split_once("['"));
    let (field, key) = subscripted.map_or((path, None), |(field, key)| (field, Some(key)));
    Ok(match (field, key) {
        ("metadata.name", None) => pod.name().into(),
        ("metadata.namespace", None) => pod.namespace().into(),
        ("metadata.uid", None) => pod.uid().into(),
        ("metadata.labels", key) => entries(pod.metadata.labels.as_ref(), key),
        ("metadata.annotations", key) => entries(pod.metadata.annotations.as_ref(), key),
        _ => return Err(format!("unsupported fieldPath: {path}")),
    })
}

fn entries(map: Option<&BTreeMap<String, String>>, key: Option<&str>) -> String {
    match (map, key) {
        (None, _) => String::new(),
        (Some(map), Some(key)) => map.get(key).cloned().unwrap_or_default(),
        (Some(map), None) => {
            map.iter().map(|(key, value)| format!("{key}={}", go_quote(value))).collect::<Vec<_>>().join("\n")
        }
    }
}

/// A request or limit in units of its divisor, rounded up. `own` is meant where the selector names no container.
pub(crate) fn resource(
    pod: &Pod,
    own: Option<&Container>,
    selector: &ResourceFieldSelector,
    node: NodeLimits,
) -> Result<String, String> {
    let wanted = selector.container_name.as_deref().unwrap_or_default();
    let container = own
        .filter(|_| wanted.is_empty())
        .or_else(|| pod.declared_containers().find(|container| container.name == wanted))
        .ok_or_else(|| format!("container {wanted} not found"))?;
    let resources = container.resources.as_ref();
    let known = |(_, name): &(&str, &str)| DEFAULTED.contains(name) || name.starts_with("hugepages-");
    let (name, value) = match selector.resource.split_once('.').filter(known) {
        Some(("requests", name)) => (name, Bound::Request.of(resources, name)),
        Some(("limits", name)) => {
            let inherited =
                || node.get(name).map(|all| Bound::Limit.of(pod.spec().resources.as_ref(), name).unwrap_or(all));
            (name, Bound::Limit.of(resources, name).or_else(inherited))
        }
        _ => return Err(format!("unsupported container resource : {}", selector.resource)),
    };
    let divisor = selector.divisor.as_ref().map(|divisor| amount(name, divisor)).filter(|divisor| *divisor > 0);
    let divisor = divisor.unwrap_or(if name == CPU { 1000 } else { 1 });
    Ok(value.unwrap_or(0).unsigned_abs().div_ceil(divisor.unsigned_abs()).to_string())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{object, pod};

    #[test]
    fn reads_fields() {
        let mut pod = pod(json!({"nodeName": "n1", "serviceAccountName": "robot", "containers": []}));
        pod.metadata.labels = object(json!({"b": "two\n\"lines\"", "a.io/x": "1"}));
        let placement = Placement {
            pod_ips: object(json!(["10.0.0.2", "fd00::2"])),
            host_ips: object(json!(["192.0.2.1"])),
            ..Placement::default()
        };
        for (path, expected) in [
            ("metadata.name", Ok("web")),
            ("metadata.namespace", Ok("shop")),
            ("metadata.uid", Ok("uid-1")),
            ("metadata.labels", Ok("a.io/x=\"1\"\nb=\"two\\n\\\"lines\\\"\"")),
            ("metadata.labels['a.io/x']", Ok("1")),
            ("metadata.labels['absent']", Ok("")),
            ("metadata.annotations", Ok("")),
            ("spec.nodeName", Ok("n1")),
            ("spec.serviceAccountName", Ok("robot")),
            ("status.podIP", Ok("10.0.0.2")),
            ("status.podIPs", Ok("10.0.0.2,fd00::2")),
            ("status.hostIPs", Ok("192.0.2.1")),
            ("metadata.name['x']", Err("unsupported fieldPath: metadata.name['x']")),
        ] {
            assert_eq!(runtime_field(&pod, path, &placement).as_deref().map_err(String::as_str), expected);
        }
    }

    #[test]
    fn divides_resources_and_defaults_limits() {
        let pod = pod(json!({
            "resources": {"limits": {"memory": "1Gi"}},
            "initContainers": [{"name": "bare"}],
            "containers": [{"name": "app", "resources": {
                "requests": {"cpu": "250m", "memory": "32Mi"},
                "limits": {"cpu": "1250m", "memory": "64Mi", "hugepages-2Mi": "4Mi"},
            }}],
        }));
        let node = NodeLimits::of(&object(json!({"cpu": "3500m", "memory": "8Gi", "hugepages-2Mi": "1Gi"})));
        for (container, name, divisor, expected) in [
            ("", "limits.cpu", "0", Ok("2")),
            ("", "requests.cpu", "1m", Ok("250")),
            ("app", "requests.memory", "1M", Ok("34")),
            ("app", "limits.memory", "0", Ok("67108864")),
            ("app", "limits.hugepages-2Mi", "1Mi", Ok("4")),
            ("bare", "requests.cpu", "1", Ok("0")),
            ("bare", "limits.cpu", "1", Ok("4")),
            ("bare", "limits.memory", "1Mi", Ok("1024")),
            ("bare", "limits.hugepages-2Mi", "1", Ok("0")),
            ("other", "limits.cpu", "1", Err("container other not found")),
            ("app", "limits.gpu", "1", Err("unsupported container resource : limits.gpu")),
        ] {
            let selector = object(json!({"containerName": container, "resource": name, "divisor": divisor}));
            let value = resource(&pod, pod.containers().first(), &selector, node);
            assert_eq!(value.as_deref().map_err(String::as_str), expected, "{container} {name}");
        }
    }
}
