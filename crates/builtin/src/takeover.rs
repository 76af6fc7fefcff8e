//! A node changes runtime only when it is drained. Neither runtime sees the other's pods, so it would start each again
//! beside itself, on the same volumes. All of this blocks.

use std::{fs, path::Path};

use ferrolet_linux::{HostSettings, cgroups::CgroupMount};
use ferrolet_storage::{FileError, list_dir};

use crate::{BuiltinSettings, Inventory, OpenError};

/// Fails if the built-in runtime has a pod that is not stopped.
pub fn refuse_own_pods(settings: &BuiltinSettings) -> Result<(), OpenError> {
    if !settings.state_dir.exists() {
        return Ok(());
    }
    Inventory::read(settings)?.live_pod().map_or(Ok(()), |pod| Err(OpenError::OwnPods(pod)))
}

/// Fails if any other runtime has a process among the node's pods. Its socket is not known, but its cgroups are.
pub fn refuse_foreign_pods(host: &HostSettings) -> Result<(), OpenError> {
    let hierarchy = CgroupMount::open(&host.cgroup_mount)?.directory("memory", "");
    // The other runtime may have chosen the other driver.
    let (mut plain, mut slices, mut prefix) = (String::new(), String::new(), String::new());
    for part in host.cgroup_root.split('/').filter(|part| !part.is_empty()).chain(["kubepods"]) {
        prefix += &part.replace('-', "_");
        plain += &format!("/{part}");
        slices += &format!("/{prefix}.slice");
        prefix.push('-');
    }
    for tree in [plain, slices] {
        if let Some(cgroup) = foreign_cgroup(&hierarchy, &tree)? {
            return Err(OpenError::ForeignPods(cgroup));
        }
    }
    Ok(())
}

fn foreign_cgroup(hierarchy: &Path, cgroup: &str) -> Result<Option<String>, FileError> {
    let directory = hierarchy.join(cgroup.trim_start_matches('/'));
    if fs::read(directory.join("cgroup.procs")).is_ok_and(|members| !members.is_empty()) {
        return Ok(Some(cgroup.into()));
    }
    for name in list_dir(&directory)?.iter().filter(|name| !name.starts_with("ferrolet-")) {
        if directory.join(name).is_dir()
            && let Some(found) = foreign_cgroup(hierarchy, &format!("{cgroup}/{name}"))?
        {
            return Ok(Some(found));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_another_runtimes_processes_among_the_pods_count() {
        for (root, cgroup, members, is_foreign) in [
            ("", "kubepods/besteffort/poda/0123", "7\n", true),
            ("", "kubepods/besteffort/poda/0123", "", false),
            ("", "kubepods/poda/ferrolet-0123/init.scope", "7\n", false),
            ("", "kubepods.slice/kubepods-poda.slice/cri-containerd-0123.scope/init.scope", "7\n", true),
            ("", "kubepods.slice/kubepods-poda.slice/ferrolet-0123.scope", "7\n", false),
            ("/a-b", "a_b.slice/a_b-kubepods.slice/a_b-kubepods-poda.slice/crio-0123.scope", "7\n", true),
            ("/a-b", "a-b/kubepods/poda/0123", "7\n", true),
            ("/a-b", "kubepods/poda/0123", "7\n", false),
        ] {
            let mount = tempfile::tempdir().unwrap();
            fs::write(mount.path().join("cgroup.controllers"), "cpu memory").unwrap();
            fs::create_dir_all(mount.path().join(cgroup)).unwrap();
            fs::write(mount.path().join(cgroup).join("cgroup.procs"), members).unwrap();
            let host =
                HostSettings { cgroup_mount: mount.path().into(), cgroup_root: root.into(), ..Default::default() };
            assert_eq!(matches!(refuse_foreign_pods(&host), Err(OpenError::ForeignPods(_))), is_foreign, "{cgroup}");
        }
    }
}
