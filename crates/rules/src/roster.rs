//! A pod's containers of all kinds in one list: init containers, then regular ones, then ephemeral ones. Only the last
//! kind can be added to a pod, so a container's place in the list never changes.

use std::borrow::Cow;

use ferrolet_backend::{
    OrEmpty, PodExt,
    api::{Container, EphemeralContainer, Pod},
    is_sidecar,
};
use ferrolet_formats::fnv1a32;

/// The part that a container plays in its pod.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Runs to success before the next one starts.
    Init,
    /// An init container that keeps running.
    Sidecar,
    /// What the pod is for.
    Regular,
    /// Added for debugging; runs once.
    Ephemeral,
}

impl Role {
    /// How events point at a container of this role.
    pub fn field_path(self, name: &str) -> String {
        let list = match self {
            Self::Init | Self::Sidecar => "initContainers",
            Self::Regular => "containers",
            Self::Ephemeral => "ephemeralContainers",
        };
        format!("spec.{list}{{{name}}}")
    }
}

/// Every container of the pod, in order.
pub fn roster(pod: &Pod) -> impl Iterator<Item = (Role, Cow<'_, Container>)> {
    let init =
        pod.init_containers().iter().map(|init| (if is_sidecar(init) { Role::Sidecar } else { Role::Init }, init));
    let declared = init.chain(pod.containers().iter().map(|regular| (Role::Regular, regular)));
    let ephemeral = pod.spec().ephemeral_containers.or_empty().iter();
    declared
        .map(|(role, container)| (role, Cow::Borrowed(container)))
        .chain(ephemeral.map(|ephemeral| (Role::Ephemeral, Cow::Owned(as_container(ephemeral.clone())))))
}

/// The API forbids ports, probes, hooks and resources on an ephemeral container.
fn as_container(from: EphemeralContainer) -> Container {
    Container {
        name: from.name,
        image: from.image,
        image_pull_policy: from.image_pull_policy,
        command: from.command,
        args: from.args,
        env: from.env,
        env_from: from.env_from,
        working_dir: from.working_dir,
        security_context: from.security_context,
        stdin: from.stdin,
        stdin_once: from.stdin_once,
        tty: from.tty,
        termination_message_path: from.termination_message_path,
        termination_message_policy: from.termination_message_policy,
        volume_devices: from.volume_devices,
        volume_mounts: from.volume_mounts,
        ..Container::default()
    }
}

/// The kubelet's `HashContainer`: FNV-1a over Go's dump of the bytes of a JSON object with the image and the name.
pub fn container_hash(container: &Container) -> u32 {
    let json = serde_json::json!({"image": container.image.as_deref().unwrap_or_default(), "name": container.name});
    let bytes: Vec<String> = json.to_string().bytes().map(|byte| byte.to_string()).collect();
    fnv1a32(format!("([]uint8)[{}]", bytes.join(" ")).as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hash_matches_the_kubelet() {
        let container =
            Container { name: "test_container".into(), image: Some("foo/image:v1".into()), ..Container::default() };
        assert_eq!(format!("{:x}", container_hash(&container)), "8e45cbd0");
    }
}
