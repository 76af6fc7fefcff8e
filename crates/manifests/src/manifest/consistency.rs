//! The API server's checks that a pod's fields agree with each other.

use std::collections::BTreeSet;

use ferrolet_backend::{OrEmpty, PodExt};
use ferrolet_formats::Quantity;
use ferrolet_formats::document::FieldError;
use k8s_openapi::api::core::v1::{Container, Pod, ResourceRequirements};

use super::invalid;

/// Checks a pod that has its defaults.
pub(super) fn check(pod: &Pod) -> Result<(), FieldError> {
    let spec = pod.spec();
    if spec.containers.is_empty() {
        return Err(invalid("spec.containers", "at least one is required"));
    }
    let has_nameservers = spec.dns_config.as_ref().is_some_and(|config| !config.nameservers.or_empty().is_empty());
    if spec.dns_policy.as_deref() == Some("None") && !has_nameservers {
        return Err(invalid("spec.dnsPolicy", "None needs dnsConfig.nameservers"));
    }
    if spec.share_process_namespace == Some(true) && spec.host_pid == Some(true) {
        return Err(invalid("spec.shareProcessNamespace", "cannot be combined with hostPID"));
    }
    if spec.host_users == Some(false) && [spec.host_network, spec.host_pid, spec.host_ipc].contains(&Some(true)) {
        return Err(invalid("spec.hostUsers", "false cannot be combined with hostNetwork, hostPID or hostIPC"));
    }
    requests_fit(spec.resources.as_ref(), "spec")?;
    let volumes = pod.volumes().iter().map(|volume| volume.name.as_str()).collect();
    let mut host_ports = BTreeSet::new();
    for (field, containers) in [("initContainers", pod.init_containers()), ("containers", pod.containers())] {
        for (index, container) in containers.iter().enumerate() {
            let path = format!("spec.{field}[{index}]");
            requests_fit(container.resources.as_ref(), &path)?;
            check_mounts(container, &volumes, &path)?;
            check_ports(container, pod.host_network(), &mut host_ports, &path)?;
            // Init containers run one at a time, so they may use a port again.
            if field == "initContainers" {
                host_ports.clear();
            }
        }
    }
    Ok(())
}

fn requests_fit(resources: Option<&ResourceRequirements>, owner: &str) -> Result<(), FieldError> {
    let Some(resources) = resources else { return Ok(()) };
    for (name, request) in resources.requests.iter().flatten() {
        let path = format!("{owner}.resources.requests.{name}");
        let limit = resources.limits.as_ref().and_then(|limits| Quantity::parse(&limits.get(name)?.0).ok());
        let request = Quantity::parse(&request.0).map_err(|error| invalid(&path, error))?;
        let may_overcommit =
            !name.starts_with("hugepages-") && (!name.contains('/') || name.contains("kubernetes.io/"));
        match limit {
            Some(limit) if request > limit => {
                return Err(invalid(path, format!("{request} is above the limit of {limit}")));
            }
            _ if !may_overcommit && limit != Some(request) => {
                return Err(invalid(path, "needs a limit that equals it"));
            }
            _ => {}
        }
    }
    Ok(())
}

fn check_mounts(container: &Container, volumes: &BTreeSet<&str>, path: &str) -> Result<(), FieldError> {
    let is_privileged = container.security_context.as_ref().and_then(|context| context.privileged) == Some(true);
    let mut targets = BTreeSet::new();
    for (index, mount) in container.volume_mounts.or_empty().iter().enumerate() {
        let invalid = |field, cause: String| Err(invalid(format!("{path}.volumeMounts[{index}].{field}"), cause));
        if !volumes.contains(mount.name.as_str()) {
            return invalid("name", format!("there is no volume {:?}", mount.name));
        }
        if !targets.insert(&mount.mount_path) {
            return invalid("mountPath", format!("{:?} is used twice", mount.mount_path));
        }
        if mount.mount_propagation.as_deref() == Some("Bidirectional") && !is_privileged {
            return invalid("mountPropagation", "Bidirectional needs a privileged container".to_owned());
        }
    }
    Ok(())
}

fn check_ports<'a>(
    container: &'a Container,
    host_network: bool,
    taken: &mut BTreeSet<(i32, Option<&'a str>, Option<&'a str>)>,
    path: &str,
) -> Result<(), FieldError> {
    for (index, port) in container.ports.or_empty().iter().enumerate() {
        let Some(host_port @ 1..) = port.host_port else { continue };
        let path = format!("{path}.ports[{index}].hostPort");
        if host_network && host_port != port.container_port {
            return Err(invalid(path, "must equal containerPort under hostNetwork"));
        }
        if !taken.insert((host_port, port.protocol.as_deref(), port.host_ip.as_deref())) {
            return Err(invalid(path, format!("{host_port} is used twice")));
        }
    }
    Ok(())
}
