//! Refusing, by name, what a pod needs and the backend or the node lacks.

use ferrolet_backend::{
    Feature, OrEmpty, PodExt,
    api::{Container, Pod, Volume},
};

use super::Rejection;
use crate::roster::{Role, roster};

/// A field that a pod uses, and the feature that it takes; none if no backend has it.
type Need = (String, Option<Feature>);

/// Refuses a pod that needs more than `features`.
pub fn check_support(pod: &Pod, features: &[Feature]) -> Result<(), Rejection> {
    let lacking =
        needs(pod).into_iter().filter(|(_, feature)| feature.is_none_or(|feature| !features.contains(&feature)));
    let fields: Vec<String> = lacking.map(|(field, _)| field).collect();
    if fields.is_empty() {
        return Ok(());
    }
    Err(Rejection::new("Unsupported", format!("this node does not support {}", fields.join(", "))))
}

/// Whether this is the volume that the API server adds to pods for their service account.
pub fn is_token_volume(volume: &Volume) -> bool {
    volume.projected.is_some() && volume.name.starts_with("kube-api-access-")
}

fn needs(pod: &Pod) -> Vec<Need> {
    let spec = pod.spec();
    let sysctls = spec.security_context.as_ref().is_some_and(|context| !context.sysctls.or_empty().is_empty());
    let mut needs = used(
        "spec",
        [
            ("resourceClaims", !spec.resource_claims.or_empty().is_empty(), Some(Feature::ResourceClaims)),
            ("hostnameOverride", spec.hostname_override.is_some(), None),
            ("hostUsers", spec.host_users == Some(false), Some(Feature::UserNamespaces)),
            ("hostPID", spec.host_pid == Some(true), Some(Feature::HostAccess)),
            ("hostIPC", spec.host_ipc == Some(true), Some(Feature::HostAccess)),
            ("securityContext.sysctls", sysctls, Some(Feature::HostAccess)),
        ],
    );
    let mut mounted = std::collections::BTreeSet::new();
    for (role, container) in roster(pod) {
        let path = role.field_path(&container.name);
        match role {
            Role::Init => needs.push((path.clone(), Some(Feature::InitContainers))),
            Role::Sidecar => needs.push((format!("{path}.restartPolicy"), Some(Feature::Sidecars))),
            Role::Ephemeral => needs.push((path.clone(), Some(Feature::EphemeralContainers))),
            Role::Regular => {}
        }
        needs.extend(container_needs(&path, role, &container));
        mounted.extend(container.volume_mounts.or_empty().iter().map(|mount| mount.name.clone()));
        mounted.extend(container.volume_devices.or_empty().iter().map(|device| device.name.clone()));
    }
    for volume in pod.volumes().iter().filter(|volume| mounted.contains(&volume.name) && !is_token_volume(volume)) {
        needs.extend(volume_needs(volume));
    }
    needs
}

fn used<const N: usize>(path: &str, fields: [(&str, bool, Option<Feature>); N]) -> Vec<Need> {
    fields
        .into_iter()
        .filter(|(_, used, _)| *used)
        .map(|(field, _, feature)| (format!("{path}.{field}"), feature))
        .collect()
}

fn container_needs(path: &str, role: Role, container: &Container) -> Vec<Need> {
    let probe = |probe: &Option<ferrolet_backend::api::Probe>| {
        (probe.is_some(), probe.as_ref().is_some_and(|probe| probe.exec.is_some()))
    };
    let (startup, liveness, readiness) =
        (probe(&container.startup_probe), probe(&container.liveness_probe), probe(&container.readiness_probe));
    let lifecycle = container.lifecycle.as_ref();
    let hooks = || lifecycle.into_iter().flat_map(|hooks| [&hooks.post_start, &hooks.pre_stop]).flatten();
    let security = container.security_context.as_ref();
    let added =
        security.and_then(|context| context.capabilities.as_ref()).map(|capabilities| capabilities.add.or_empty());
    let from_file = container
        .env
        .or_empty()
        .iter()
        .any(|var| var.value_from.as_ref().is_some_and(|from| from.file_key_ref.is_some()));
    used(
        path,
        [
            ("startupProbe", startup.0, Some(Feature::Probes)),
            ("livenessProbe", liveness.0, Some(Feature::Probes)),
            ("readinessProbe", readiness.0, Some(Feature::Probes)),
            ("startupProbe.exec", startup.1, Some(Feature::ExecActions)),
            ("livenessProbe.exec", liveness.1, Some(Feature::ExecActions)),
            ("readinessProbe.exec", readiness.1, Some(Feature::ExecActions)),
            ("lifecycle", hooks().next().is_some(), Some(Feature::Hooks)),
            ("lifecycle.*.exec", hooks().any(|hook| hook.exec.is_some()), Some(Feature::ExecActions)),
            ("lifecycle.stopSignal", lifecycle.is_some_and(|hooks| hooks.stop_signal.is_some()), None),
            (
                "securityContext.privileged",
                security.is_some_and(|context| context.privileged == Some(true)),
                Some(Feature::HostAccess),
            ),
            (
                "securityContext.capabilities.add",
                added.is_some_and(|added| !added.is_empty()),
                Some(Feature::HostAccess),
            ),
            ("volumeDevices", !container.volume_devices.or_empty().is_empty(), Some(Feature::CsiVolumes)),
            ("restartPolicy", role != Role::Sidecar && container.restart_policy.is_some(), None),
            ("restartPolicyRules", !container.restart_policy_rules.or_empty().is_empty(), None),
            ("env.valueFrom.fileKeyRef", from_file, None),
        ],
    )
}

fn volume_needs(volume: &Volume) -> Vec<Need> {
    let sources = || volume.projected.iter().flat_map(|projected| projected.sources.or_empty());
    let path = format!("spec.volumes{{{}}}", volume.name);
    let needs = used(
        &path,
        [
            ("configMap", volume.config_map.is_some(), Some(Feature::FileVolumes)),
            ("secret", volume.secret.is_some(), Some(Feature::FileVolumes)),
            ("downwardAPI", volume.downward_api.is_some(), Some(Feature::FileVolumes)),
            ("projected", volume.projected.is_some(), Some(Feature::FileVolumes)),
            (
                "projected.sources.clusterTrustBundle",
                sources().any(|source| source.cluster_trust_bundle.is_some()),
                None,
            ),
            ("projected.sources.podCertificate", sources().any(|source| source.pod_certificate.is_some()), None),
            ("emptyDir", volume.empty_dir.is_some(), Some(Feature::EmptyDirVolumes)),
            ("hostPath", volume.host_path.is_some(), Some(Feature::HostPathVolumes)),
            ("nfs", volume.nfs.is_some(), Some(Feature::PersistentVolumes)),
            ("persistentVolumeClaim", volume.persistent_volume_claim.is_some(), Some(Feature::PersistentVolumes)),
            ("ephemeral", volume.ephemeral.is_some(), Some(Feature::PersistentVolumes)),
            ("csi", volume.csi.is_some(), Some(Feature::CsiVolumes)),
            ("awsElasticBlockStore", volume.aws_elastic_block_store.is_some(), Some(Feature::CsiVolumes)),
            ("azureDisk", volume.azure_disk.is_some(), Some(Feature::CsiVolumes)),
            ("azureFile", volume.azure_file.is_some(), Some(Feature::CsiVolumes)),
            ("cinder", volume.cinder.is_some(), Some(Feature::CsiVolumes)),
            ("gcePersistentDisk", volume.gce_persistent_disk.is_some(), Some(Feature::CsiVolumes)),
            ("portworxVolume", volume.portworx_volume.is_some(), Some(Feature::CsiVolumes)),
            ("vsphereVolume", volume.vsphere_volume.is_some(), Some(Feature::CsiVolumes)),
        ],
    );
    if !needs.is_empty() {
        return needs;
    }
    // The volume's one other field is its kind. One from a newer API server has none that we know.
    let fields = serde_json::json!(volume);
    let kind = fields.as_object().and_then(|fields| fields.keys().find(|field| *field != "name"));
    vec![(kind.map_or_else(|| path.clone(), |kind| format!("{path}.{kind}")), None)]
}
