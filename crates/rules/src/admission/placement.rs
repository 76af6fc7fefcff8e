//! Whether a pod belongs on this node: the scheduler's filters, checked again for pods that went around it.

use std::collections::BTreeMap;

use ferrolet_backend::{
    OrEmpty, PodExt, Pressure,
    api::{NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, PersistentVolume, Pod, Taint, Toleration},
};

use super::Rejection;
use crate::{resources::Qos, stop::Failure};

const OS_LABEL: &str = "kubernetes.io/os";

/// The node, as far as placement goes.
#[derive(Debug, Clone, Copy)]
pub struct Host<'a> {
    /// Its name.
    pub name: &'a str,
    /// Its labels.
    pub labels: &'a BTreeMap<String, String>,
    /// Its taints.
    pub taints: &'a [Taint],
    /// Whether its runtime enforces `supplementalGroupsPolicy: Strict`.
    pub supplemental_groups_policy: bool,
}

/// Refuses a pod that would make a shortage worse.
pub fn check_pressure(pod: &Pod, pressure: Pressure) -> Result<(), Rejection> {
    let all = [(pressure.memory, "MemoryPressure"), (pressure.disk, "DiskPressure"), (pressure.pids, "PIDPressure")];
    let conditions: Vec<&str> = all.into_iter().filter(|(set, _)| *set).map(|(_, name)| name).collect();
    let copes_with_memory = || {
        let taint =
            Taint { key: "node.kubernetes.io/memory-pressure".into(), effect: "NoSchedule".into(), ..Taint::default() };
        Qos::of(pod) != Qos::BestEffort || tolerates(pod, &taint)
    };
    if conditions.is_empty() || pod.is_critical() || (conditions == ["MemoryPressure"] && copes_with_memory()) {
        return Ok(());
    }
    Err(Rejection::new(Failure::EVICTED, format!("The node had condition: [{}]. ", conditions.join(" "))))
}

/// Refuses a pod that asks for another kind of node.
pub fn check_placement(pod: &Pod, host: Host<'_>) -> Result<(), Rejection> {
    let spec = pod.spec();
    let other_os = |os: &String| host.labels.get(OS_LABEL).is_some_and(|own| own != os);
    let strict_groups =
        spec.security_context.as_ref().and_then(|context| context.supplemental_groups_policy.as_deref())
            == Some("Strict");
    let untolerated = || host.taints.iter().any(|taint| taint.effect == "NoExecute" && !tolerates(pod, taint));
    Err(if pod.metadata.labels.as_ref().and_then(|labels| labels.get(OS_LABEL)).is_some_and(other_os) {
        Rejection::new(
            "PodOSSelectorNodeLabelDoesNotMatch",
            "Failed to admit pod as the `kubernetes.io/os` label doesn't match node label",
        )
    } else if spec.os.as_ref().is_some_and(|os| other_os(&os.name)) {
        Rejection::new("PodOSNotSupported", "Failed to admit pod as the OS field doesn't match node OS")
    } else if strict_groups && !host.supplemental_groups_policy {
        Rejection::new(
            "SupplementalGroupsPolicyNotSupported",
            "SupplementalGroupsPolicy=Strict is not supported in this node",
        )
    } else if !selects(pod, host) {
        Rejection::predicate("NodeAffinity", "didn't match Pod's node affinity/selector")
    } else if spec.node_name.as_deref().is_some_and(|name| name != host.name) {
        Rejection::predicate("NodeName", "didn't match the requested node name")
    } else if !pod.is_static() && untolerated() {
        Rejection::predicate("TaintToleration", "had taints that the pod didn't tolerate")
    } else {
        return Ok(());
    })
}

fn selects(pod: &Pod, host: Host<'_>) -> bool {
    let spec = pod.spec();
    let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
    let required = affinity.and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution.as_ref());
    spec.node_selector.iter().flatten().all(|(key, value)| host.labels.get(key) == Some(value))
        && selector_matches(required, host)
}

/// Whether a persistent volume's node affinity allows its use here.
pub fn volume_belongs(volume: &PersistentVolume, host: Host<'_>) -> bool {
    let affinity = volume.spec.as_ref().and_then(|spec| spec.node_affinity.as_ref());
    selector_matches(affinity.and_then(|affinity| affinity.required.as_ref()), host)
}

fn selector_matches(required: Option<&NodeSelector>, host: Host<'_>) -> bool {
    required.is_none_or(|required| required.node_selector_terms.iter().any(|term| term_matches(term, host)))
}

fn term_matches(term: &NodeSelectorTerm, host: Host<'_>) -> bool {
    let (labels, fields) = (term.match_expressions.or_empty(), term.match_fields.or_empty());
    !(labels.is_empty() && fields.is_empty())
        && labels.iter().all(|rule| satisfies(rule, host.labels.get(&rule.key).map(String::as_str)))
        && fields.iter().all(|rule| satisfies(rule, (rule.key == "metadata.name").then_some(host.name)))
}

fn satisfies(rule: &NodeSelectorRequirement, value: Option<&str>) -> bool {
    let values = rule.values.or_empty();
    let listed = value.is_some_and(|value| values.iter().any(|listed| listed == value));
    let order = || Some(value?.parse::<i64>().ok()?.cmp(&values.first()?.parse().ok()?));
    match rule.operator.as_str() {
        "In" => listed,
        "NotIn" => !listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => order().is_some_and(std::cmp::Ordering::is_gt),
        "Lt" => order().is_some_and(std::cmp::Ordering::is_lt),
        _ => false,
    }
}

fn tolerates(pod: &Pod, taint: &Taint) -> bool {
    let open_or =
        |field: &Option<String>, wanted: &str| field.as_deref().is_none_or(|field| field.is_empty() || field == wanted);
    pod.spec().tolerations.or_empty().iter().any(|toleration: &Toleration| {
        let same_value = toleration.value.as_deref().unwrap_or_default() == taint.value.as_deref().unwrap_or_default();
        open_or(&toleration.effect, &taint.effect)
            && open_or(&toleration.key, &taint.key)
            && (toleration.operator.as_deref() == Some("Exists") || same_value)
    })
}
