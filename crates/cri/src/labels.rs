//! The kubelet's labels and annotations, by which either agent finds and understands the other's containers.

use std::collections::BTreeMap;

use ferrolet_backend::{ContainerSpec, PodExt, PodRef, api::Pod};

pub type Labels = BTreeMap<String, String>;

const POD_NAME: &str = "io.kubernetes.pod.name";
const POD_NAMESPACE: &str = "io.kubernetes.pod.namespace";
/// The label that says which pod a sandbox or container belongs to.
pub const POD_UID: &str = "io.kubernetes.pod.uid";
const CONTAINER_NAME: &str = "io.kubernetes.container.name";
pub const HASH: &str = "io.kubernetes.container.hash";
pub const MESSAGE_PATH: &str = "io.kubernetes.container.terminationMessagePath";
pub const MESSAGE_POLICY: &str = "io.kubernetes.container.terminationMessagePolicy";

/// Selects all that belongs to one pod.
pub fn selector(uid: &str) -> Labels {
    [(POD_UID.into(), uid.into())].into()
}

/// The pod that something belongs to, unless it is not a kubelet's.
pub fn owner(labels: &Labels) -> Option<PodRef> {
    let text = |key| labels.get(key).cloned().unwrap_or_default();
    let uid = labels.get(POD_UID).filter(|uid| !uid.is_empty())?;
    Some(PodRef { uid: uid.as_str().into(), namespace: text(POD_NAMESPACE), name: text(POD_NAME) })
}

pub fn of_sandbox(pod: &Pod) -> Labels {
    with_owner(pod.metadata.labels.clone().unwrap_or_default(), pod)
}

pub fn of_container(spec: &ContainerSpec) -> Labels {
    with_owner([(CONTAINER_NAME.into(), spec.container.name.clone())].into(), &spec.sandbox.pod)
}

fn with_owner(mut labels: Labels, pod: &Pod) -> Labels {
    let owner = [(POD_NAME, pod.name()), (POD_NAMESPACE, pod.namespace()), (POD_UID, pod.uid())];
    labels.extend(owner.map(|(key, value)| (key.into(), value.into())));
    labels
}

/// All that the stock kubelet knows when it stops a container whose pod is gone (`newContainerAnnotations`).
pub fn annotations(spec: &ContainerSpec) -> Labels {
    let (pod, container) = (&spec.sandbox.pod, &spec.container);
    let seconds = |period: Option<i64>| period.map(|seconds| seconds.to_string());
    let pre_stop = container.lifecycle.as_ref().and_then(|lifecycle| lifecycle.pre_stop.as_ref());
    let ports = container.ports.as_ref().filter(|ports| !ports.is_empty());
    let annotations = [
        (HASH, Some(format!("{:x}", spec.hash))),
        ("io.kubernetes.container.restartCount", Some(spec.attempt.to_string())),
        (MESSAGE_PATH, Some(container.termination_message_path.clone().unwrap_or_default())),
        (MESSAGE_POLICY, Some(container.termination_message_policy.clone().unwrap_or_default())),
        ("io.kubernetes.pod.terminationGracePeriod", seconds(pod.spec().termination_grace_period_seconds)),
        ("io.kubernetes.pod.deletionGracePeriod", seconds(pod.metadata.deletion_grace_period_seconds)),
        ("io.kubernetes.container.preStopHandler", pre_stop.and_then(|hook| serde_json::to_string(hook).ok())),
        ("io.kubernetes.container.ports", ports.and_then(|ports| serde_json::to_string(ports).ok())),
    ];
    annotations.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()
}
