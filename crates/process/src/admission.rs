//! Which pods may run here, and what they ask for in vain.

use ferrolet_backend::{
    Error, OrEmpty, PodExt, Result,
    api::{Container, Pod},
};

use crate::ProcessSettings;

pub(crate) fn admit(pod: &Pod, settings: &ProcessSettings) -> Result<()> {
    let is_allowed = settings.namespaces.is_empty() || settings.namespaces.iter().any(|name| name == pod.namespace());
    let commandless =
        pod.declared_containers().find(|it| it.command.or_empty().is_empty() && it.args.or_empty().is_empty());
    let refusal = if !is_allowed {
        Some(("NamespaceNotAllowed", format!("this node does not run pods of namespace {:?}", pod.namespace())))
    } else {
        let message =
            |container: &Container| format!("container {:?} needs a command: this node runs no images", container.name);
        commandless.map(|container| ("NoCommand", message(container)))
    };
    let is_daemon = pod.metadata.owner_references.or_empty().iter().any(|owner| owner.kind == "DaemonSet");
    match refusal {
        // A DaemonSet would replace a failed pod without end, so its pods wait instead.
        _ if is_daemon && !settings.allow_daemon_sets => {
            Err(Error::failed("this node does not run pods of DaemonSets"))
        }
        Some((_, message)) if is_daemon => Err(Error::failed(message)),
        Some((reason, message)) => Err(Error::rejected(reason, message)),
        None => Ok(()),
    }
}

/// The fields that are set for a container and have no effect on a host process.
pub(crate) fn without_effect(pod: &Pod, container: &Container) -> Vec<&'static str> {
    let (spec, own) = (pod.spec(), container.security_context.as_ref());
    let shared = spec.security_context.as_ref();
    macro_rules! either {
        ($field:ident) => {
            own.is_some_and(|it| it.$field.is_some()) || shared.is_some_and(|it| it.$field.is_some())
        };
    }
    let limits = [&container.resources, &spec.resources].into_iter().flatten().filter_map(|it| it.limits.as_ref());
    let mounted = |name: &String| container.volume_mounts.or_empty().iter().any(|mount| mount.name == *name);
    let mut empty_dirs = pod.volumes().iter().filter(|it| mounted(&it.name)).filter_map(|it| it.empty_dir.as_ref());
    let fields = [
        ("resources.limits", limits.flatten().next().is_some()),
        ("runAsUser", either!(run_as_user)),
        ("runAsGroup", either!(run_as_group)),
        ("fsGroup", shared.is_some_and(|it| it.fs_group.is_some())),
        ("supplementalGroups", shared.is_some_and(|it| !it.supplemental_groups.or_empty().is_empty())),
        ("seccompProfile", either!(seccomp_profile)),
        ("appArmorProfile", either!(app_armor_profile)),
        ("seLinuxOptions", either!(se_linux_options)),
        ("shareProcessNamespace", spec.share_process_namespace == Some(true)),
        ("hostAliases", !spec.host_aliases.or_empty().is_empty()),
        ("dnsConfig", spec.dns_config.is_some()),
        (
            "hostPort",
            container.ports.or_empty().iter().any(|it| it.host_port.is_some_and(|port| port != it.container_port)),
        ),
        (
            "emptyDir.medium and sizeLimit",
            empty_dirs.any(|it| it.size_limit.is_some() || it.medium.as_ref().is_some_and(|medium| !medium.is_empty())),
        ),
    ];
    fields.into_iter().filter_map(|(field, is_set)| is_set.then_some(field)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn pod(namespace: &str, owner: &str, container: Value) -> Pod {
        let owner = json!({"apiVersion": "apps/v1", "kind": owner, "name": "o", "uid": "o"});
        let metadata = json!({"namespace": namespace, "ownerReferences": [owner]});
        from_value(json!({"metadata": metadata, "spec": {"containers": [container]}})).unwrap()
    }

    #[test]
    fn pods_run_wait_or_are_rejected() {
        let cases = [
            ("jobs", "Job", "command", false, "runs"),
            ("jobs", "Job", "args", false, "runs"),
            ("jobs", "Job", "other", false, "NoCommand"),
            ("other", "Job", "command", false, "NamespaceNotAllowed"),
            ("jobs", "DaemonSet", "command", false, "waits"),
            ("jobs", "DaemonSet", "command", true, "runs"),
            ("other", "DaemonSet", "command", true, "waits"),
        ];
        for (namespace, owner, field, allow_daemon_sets, expected) in cases {
            let settings =
                ProcessSettings { namespaces: vec!["jobs".into()], allow_daemon_sets, ..ProcessSettings::new("") };
            let verdict = match admit(&pod(namespace, owner, json!({"name": "c", field: ["true"]})), &settings) {
                Ok(()) => "runs".into(),
                Err(Error::Rejected { reason, .. }) => reason,
                Err(_) => "waits".into(),
            };
            assert_eq!(verdict, expected, "{namespace} {owner} {field}");
        }
    }

    #[test]
    fn fields_without_effect_are_named() {
        let plain = json!({"name": "c", "resources": {"requests": {"cpu": "1"}, "limits": {}}});
        let demanding =
            json!({"name": "c", "resources": {"limits": {"cpu": "1"}}, "securityContext": {"runAsUser": 0}});
        for (container, expected) in [(plain, &[][..]), (demanding, &["resources.limits", "runAsUser"])] {
            let pod = pod("", "", container);
            assert_eq!(without_effect(&pod, &pod.containers()[0]), expected);
        }
    }
}
