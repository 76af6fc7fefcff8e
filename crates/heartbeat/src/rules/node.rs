//! The Node as it should be: the server's copy, with this node's own fields put right and all others left alone.

use std::{cmp::Reverse, collections::BTreeMap};

use ferrolet_backend::{
    ApiQuantity, NodeDescription, Timestamp,
    api::{
        DaemonEndpoint, Node, NodeAddress, NodeCondition, NodeDaemonEndpoints, NodeFeatures, NodeSpec, NodeStatus,
        Taint,
    },
};
use ferrolet_formats::Quantity;

use super::{Facts, conditions, non_empty, resources};
use crate::HeartbeatSettings;

const ATTACH_ANNOTATION: &str = "volumes.kubernetes.io/controller-managed-attach-detach";
const NODE_IP_ANNOTATION: &str = "alpha.kubernetes.io/provided-node-ip";
const UNINITIALIZED_TAINT: &str = "node.cloudprovider.kubernetes.io/uninitialized";
const OS_LABEL: &str = "kubernetes.io/os";
const ARCH_LABEL: &str = "kubernetes.io/arch";
/// The labels that a start puts right on an existing Node (`reconcileDefaultLabels`).
const WELL_KNOWN_LABELS: [&str; 9] = [
    "kubernetes.io/hostname",
    "beta.kubernetes.io/os",
    "beta.kubernetes.io/arch",
    "topology.kubernetes.io/zone",
    "topology.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region",
    "node.kubernetes.io/instance-type",
    "beta.kubernetes.io/instance-type",
];
const MAX_NAMES_PER_IMAGE: usize = 5;

/// Puts a backend's description in the form that the server stores, so that an unchanged one never looks like a change.
pub fn normalize(mut description: NodeDescription, settings: &HeartbeatSettings) -> Result<NodeDescription, String> {
    for (name, amount) in &mut description.capacity {
        let parsed = Quantity::parse(&amount.0).map_err(|error| format!("the capacity of {name}: {error}"))?;
        *amount = ApiQuantity(parsed.rounded_to_milli().to_string());
    }
    let images = &mut description.images;
    images.sort_by(|a, b| (Reverse(a.size_bytes), &a.names).cmp(&(Reverse(b.size_bytes), &b.names)));
    images.truncate(settings.max_images.unwrap_or(usize::MAX));
    images.shrink_to_fit();
    images.iter_mut().filter_map(|image| image.names.as_mut()).for_each(|names| names.truncate(MAX_NAMES_PER_IMAGE));
    let system = &mut description.system;
    system.kubelet_version.clone_from(&settings.kubelet_version);
    if system.operating_system.is_empty() {
        std::env::consts::OS.clone_into(&mut system.operating_system);
    }
    if system.architecture.is_empty() {
        go_architecture().clone_into(&mut system.architecture);
    }
    Ok(description)
}

fn go_architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "x86" => "386",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        "loongarch64" => "loong64",
        same => same,
    }
}

/// A Node that does not exist yet, with what is only ever set at creation. [`wanted`] adds the rest.
pub fn new(settings: &HeartbeatSettings, description: &NodeDescription) -> Node {
    let uninitialized = settings.external_cloud_provider.then(|| Taint {
        key: UNINITIALIZED_TAINT.to_owned(),
        value: Some("true".to_owned()),
        effect: "NoSchedule".to_owned(),
        ..Taint::default()
    });
    let mut taints = Vec::new();
    for taint in settings.taints.iter().chain(&description.taints).chain(&uninitialized) {
        if !taints.iter().any(|other| same_taint(other, taint)) {
            taints.push(taint.clone());
        }
    }
    let spec = NodeSpec { taints: non_empty(taints), provider_id: settings.provider_id.clone(), ..NodeSpec::default() };
    let mut node = Node { spec: Some(spec), ..Node::default() };
    node.metadata.name = Some(settings.name.clone());
    node.metadata.labels = Some(labels(settings, description));
    node
}

/// A Node holds at most one taint of each key and effect.
pub fn same_taint(a: &Taint, b: &Taint) -> bool {
    a.key == b.key && a.effect == b.effect
}

/// `current` as it should be. `published` is the description that was last written since this start, if any; what it had and
/// the present one lacks is removed. Until the backend has described itself, only the conditions change.
pub fn wanted(
    current: &Node,
    settings: &HeartbeatSettings,
    facts: &Facts,
    published: Option<&NodeDescription>,
    now: Timestamp,
) -> Node {
    let mut node = current.clone();
    let status = node.status.get_or_insert_default();
    let all = status.conditions.get_or_insert_default();
    let own = conditions::own(facts, all, now);
    let withdrawn = published.map_or(&[][..], |published| &published.conditions);
    all.retain(|c| conditions::find(&own, &c.type_).is_some() || conditions::find(withdrawn, &c.type_).is_none());
    own.into_iter().for_each(|condition| set_condition(all, condition));

    let Some(description) = facts.description.value.as_deref() else { return node };
    describe(status, settings, description, published);

    let on_node = node.metadata.labels.get_or_insert_default();
    on_node.retain(|key, _| !published.is_some_and(|published| published.labels.contains_key(key)));
    on_node.extend(labels(settings, description).into_iter().filter(|(key, _)| {
        let at_start = published.is_none() && WELL_KNOWN_LABELS.contains(&key.as_str());
        at_start || key == OS_LABEL || key == ARCH_LABEL || description.labels.contains_key(key)
    }));

    let mut annotations = node.metadata.annotations.take().unwrap_or_default();
    for (key, value) in [
        (ATTACH_ANNOTATION, settings.controller_attach_detach.then(|| "true".to_owned())),
        (NODE_IP_ANNOTATION, settings.provided_node_ip.clone().filter(|_| settings.external_cloud_provider)),
    ] {
        annotations.remove(key);
        annotations.extend(value.map(|value| (key.to_owned(), value)));
    }
    node.metadata.annotations = (!annotations.is_empty()).then_some(annotations);
    node
}

fn set_condition(all: &mut Vec<NodeCondition>, condition: NodeCondition) {
    match all.iter_mut().find(|other| other.type_ == condition.type_) {
        Some(place) => *place = condition,
        None => all.push(condition),
    }
}

fn describe(
    status: &mut NodeStatus,
    settings: &HeartbeatSettings,
    description: &NodeDescription,
    published: Option<&NodeDescription>,
) {
    let withdrew = |name: &str| published.is_some_and(|published| published.capacity.contains_key(name));
    let capacity = resources::capacity(description, &status.capacity.take().unwrap_or_default(), withdrew);
    let allocatable = || resources::allocatable(&capacity, &description.unhealthy, &settings.reserved);
    status.allocatable = (!capacity.is_empty()).then(allocatable);
    status.capacity = (!capacity.is_empty()).then_some(capacity);
    // Until the cloud controller has spoken, only an address that the operator chose is published.
    if !settings.external_cloud_provider || (status.addresses.is_none() && settings.provided_node_ip.is_some()) {
        status.addresses = Some(addresses(settings, description));
    }
    let kubelet_endpoint = Some(DaemonEndpoint { port: settings.port.into() });
    status.daemon_endpoints = Some(NodeDaemonEndpoints { kubelet_endpoint });
    status.node_info = Some(description.system.clone());
    status.images = non_empty(description.images.clone());
    status.runtime_handlers = non_empty(description.runtime_handlers.clone());
    // The server always sends a handler's name, and the default handler's is empty.
    status.runtime_handlers.iter_mut().flatten().for_each(|handler| _ = handler.name.get_or_insert_default());
    status.features = Some(NodeFeatures { supplemental_groups_policy: Some(description.supplemental_groups_policy) });
}

fn addresses(settings: &HeartbeatSettings, description: &NodeDescription) -> Vec<NodeAddress> {
    if !description.addresses.is_empty() {
        return description.addresses.clone();
    }
    let ips = settings.ips.iter().map(|ip| ("InternalIP", ip.to_string()));
    let all = ips.chain([("Hostname", settings.name.clone())]);
    all.map(|(kind, address)| NodeAddress { type_: kind.to_owned(), address }).collect()
}

fn labels(settings: &HeartbeatSettings, description: &NodeDescription) -> BTreeMap<String, String> {
    let (os, arch) = (&description.system.operating_system, &description.system.architecture);
    let standard = [
        ("kubernetes.io/hostname", &settings.name),
        (OS_LABEL, os),
        (ARCH_LABEL, arch),
        ("beta.kubernetes.io/os", os),
        ("beta.kubernetes.io/arch", arch),
    ];
    let given = description.labels.iter().chain(&settings.labels).map(|(key, value)| (key.as_str(), value));
    standard.into_iter().chain(given).map(|(key, value)| (key.to_owned(), value.clone())).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use ferrolet_backend::api::ContainerImage;
    use serde_json::{Value, json};

    use super::*;

    fn wanted_json(current: Value, settings: &HeartbeatSettings, at_start: bool) -> Value {
        let description = Arc::new(normalize(NodeDescription::default(), settings).unwrap());
        let mut facts = Facts::default();
        facts.description.value = Some(description.clone());
        let current = serde_json::from_value(current).unwrap();
        json!(wanted(&current, settings, &facts, (!at_start).then_some(&description), Timestamp::UNIX_EPOCH))
    }

    #[test]
    fn only_some_labels_of_an_existing_node_are_put_right() {
        let mut settings = HeartbeatSettings::new("n");
        settings.labels =
            [("team", "a"), ("topology.kubernetes.io/zone", "z")].map(|(k, v)| (k.into(), v.into())).into();
        for (label, at_start, later) in [
            (OS_LABEL, std::env::consts::OS, std::env::consts::OS),
            ("kubernetes.io/hostname", "n", "edited"),
            ("topology.kubernetes.io/zone", "z", "edited"),
            ("team", "edited", "edited"),
        ] {
            let current = json!({"metadata": {"labels": {label: "edited"}}});
            assert_eq!(wanted_json(current.clone(), &settings, true)["metadata"]["labels"][label], at_start);
            assert_eq!(wanted_json(current, &settings, false)["metadata"]["labels"][label], later);
        }
    }

    #[test]
    fn a_cloud_controller_owns_the_addresses() {
        let ours = json!([{"type": "InternalIP", "address": "10.0.0.1"}, {"type": "Hostname", "address": "n"}]);
        let theirs = json!([{"type": "ExternalIP", "address": "10.9.9.9"}]);
        for (external, provided, current, expected) in [
            (false, false, &theirs, &ours),
            (true, true, &theirs, &theirs),
            (true, true, &Value::Null, &ours),
            (true, false, &Value::Null, &Value::Null),
        ] {
            let mut settings = HeartbeatSettings::new("n");
            settings.ips = vec![[10, 0, 0, 1].into()];
            settings.external_cloud_provider = external;
            settings.provided_node_ip = provided.then(|| "10.0.0.1".to_owned());
            let node = wanted_json(json!({"status": {"addresses": current}}), &settings, true);
            assert_eq!(node["status"]["addresses"], *expected);
            assert_eq!(node["metadata"]["annotations"][NODE_IP_ANNOTATION].is_string(), provided);
            assert_eq!(new(&settings, &NodeDescription::default()).spec.unwrap().taints.is_some(), external);
        }
    }

    #[test]
    fn a_description_is_put_in_the_servers_form() {
        let image = |size| ContainerImage { names: Some(vec!["name".to_owned(); 7]), size_bytes: Some(size) };
        let settings = HeartbeatSettings { max_images: Some(2), ..HeartbeatSettings::new("n") };
        let given =
            NodeDescription { images: [1, 3, 2].map(image).into(), ..NodeDescription::sized("2.0", "1024Mi", 9) };
        let normal = normalize(given, &settings).unwrap();
        assert_eq!(normal.capacity, NodeDescription::sized("2", "1Gi", 9).capacity);
        let images: Vec<_> =
            normal.images.into_iter().map(|i| (i.size_bytes.unwrap(), i.names.unwrap().len())).collect();
        assert_eq!(images, [(3, 5), (2, 5)]);
        let error = normalize(NodeDescription::sized("lots", "1Gi", 9), &settings).unwrap_err();
        assert!(error.starts_with("the capacity of cpu: \"lots\""), "{error}");
    }
}
