//! SELinux labels for volumes. One that only its pod can use is mounted with the pod's label; the runtime relabels the rest.

use std::{fs, path::Path};

use ferrolet_backend::{Error, OrEmpty, PodExt, Result};

use crate::spec::{Policy, Spec};

pub fn is_enabled() -> bool {
    Path::new("/sys/fs/selinux/enforce").exists()
}

/// The context to mount with, if any (`GetMountSELinuxLabel`).
pub fn mount_label(spec: &Spec, policy: &Policy) -> Result<Option<String>> {
    let shared = spec.pod.spec().security_context.as_ref();
    let opts_out = shared.is_some_and(|shared| shared.se_linux_change_policy.as_deref() == Some("Recursive"));
    if !policy.se_linux_mount || !spec.is_exclusive() || spec.is_block() || opts_out {
        return Ok(None);
    }
    let users = spec
        .pod
        .declared_containers()
        .filter(|container| container.volume_mounts.or_empty().iter().any(|mount| mount.name == spec.volume));
    let mut labels = users.map(|container| {
        let own = container.security_context.as_ref().and_then(|own| own.se_linux_options.as_ref());
        let options = own.or(shared.and_then(|shared| shared.se_linux_options.as_ref()))?;
        let user = options.user.as_deref().unwrap_or("system_u");
        Some(format!("{user}:object_r:container_file_t:{}", options.level.as_deref()?))
    });
    let label = labels.next().flatten();
    if labels.any(|other| other != label) {
        return Err(Error::failed("containers with different SELinux labels share it"));
    }
    // It goes into a list of mount options.
    match label {
        Some(label) if !label.chars().all(|c| c.is_ascii_alphanumeric() || "_:,.-".contains(c)) => {
            Err(Error::failed(format!("{label:?} is not an SELinux label")))
        }
        label => Ok(label),
    }
}

/// Whether the file system mounted at `target` keeps labels. It blocks.
pub fn keeps_labels(target: &Path) -> bool {
    let (Ok(target), Ok(table)) = (target.canonicalize(), fs::read("/proc/self/mountinfo")) else { return false };
    let table = String::from_utf8_lossy(&table);
    let on_the_way = table.lines().filter_map(|line| Some((line.split(' ').nth(4)?, line.rsplit(' ').next()?)));
    let nearest = on_the_way.filter(|(point, _)| target.starts_with(point)).max_by_key(|(point, _)| point.len());
    nearest.is_some_and(|(_, options)| options.split(',').any(|option| option == "seclabel"))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::spec::tests::{spec, stored};

    #[test]
    fn only_a_pods_own_volume_is_mounted_with_its_label() {
        let policy = from_value(json!({"seLinuxMount": true})).unwrap();
        let label = "system_u:object_r:container_file_t:s0:c1,c2";
        for (mode, level, second, change, expected) in [
            ("ReadWriteOncePod", "s0:c1,c2", None, "MountOption", Ok(Some(label))),
            ("ReadWriteOnce", "s0:c1,c2", None, "MountOption", Ok(None)),
            ("ReadWriteOncePod", "s0:c1,c2", None, "Recursive", Ok(None)),
            ("ReadWriteOncePod", "s0:c1,c2", Some(json!({"level": "s0"})), "MountOption", Err(())),
            ("ReadWriteOncePod", "s0\",suid", None, "MountOption", Err(())),
        ] {
            let container = |own| json!({"volumeMounts": [{"name": "v"}], "securityContext": {"seLinuxOptions": own}});
            let shared = json!({"seLinuxOptions": {"level": level}, "seLinuxChangePolicy": change});
            let pod = json!({"containers": [container(None), container(second)], "securityContext": shared});
            let found = mount_label(&spec(pod, stored(mode, ""), false), &policy);
            assert_eq!(found.as_ref().map(Option::as_deref).map_err(drop), expected, "{mode} {level}");
        }
    }
}
