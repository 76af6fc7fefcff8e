//! The node's file systems. Everything here runs inside its mount namespace, so the host sees none of it.

use std::ffi::CString;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};

use super::cgroups::{CGROUP_FS, Cgroups};
use crate::tools::Tools;
use crate::{NODE, NODE_IP};

/// The host's content shows through these, and writes to them stay on the node.
const COPY_ON_WRITE: [&str; 4] = ["/etc", "/opt", "/usr/libexec", "/var/lib"];

/// These start empty, on the disk of the state directory.
const OWN_DIRECTORIES: [&str; 9] = [
    "/etc/cni",
    "/etc/containerd",
    "/etc/kubernetes",
    "/opt/cni",
    "/var/lib/cni",
    "/var/lib/containerd",
    "/var/lib/ferrolet-run",
    "/var/lib/kubelet",
    "/var/log",
];

/// Machine-wide settings that a kubelet writes unless they already hold these values (`setupKernelTunables`).
const KERNEL_TUNABLES: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];

pub(super) fn arrange(state: &Path, cgroups: &Cgroups, tools: &Tools) -> Result<()> {
    // Also hides the host's own containerd, D-Bus and systemd.
    mount_new("tmpfs", "/run", "mode=755")?;
    for directory in COPY_ON_WRITE.into_iter().filter(|directory| Path::new(directory).exists()) {
        let (upper, work) = (format!("/run/overlay{directory}/upper"), format!("/run/overlay{directory}/work"));
        fs::create_dir_all(&upper)?;
        fs::create_dir_all(&work)?;
        mount_new("overlay", directory, &format!("lowerdir={directory},upperdir={upper},workdir={work}"))?;
    }
    for directory in OWN_DIRECTORIES {
        let source = state.join("fs").join(directory.trim_start_matches('/'));
        fs::create_dir_all(&source)?;
        fs::create_dir_all(directory)?;
        bind(&source, directory)?;
    }
    symlink(&tools.cni_plugins, "/opt/cni/bin")?;
    replace("/etc/hosts", &format!("127.0.0.1 localhost\n{NODE_IP} {NODE}\n"))?;
    replace("/etc/resolv.conf", "nameserver 10.99.0.53\nsearch node.test\n")?;
    mount_sys(cgroups)?;
    shield_kernel_settings()?;
    // Volumes propagate between the agent and containers. The link to the host was cut when the namespace was made.
    Ok(mount::mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC)?)
}

/// Mounts `/sys` afresh, so that it shows the node's interfaces and has the node's cgroups as its roots.
fn mount_sys(cgroups: &Cgroups) -> Result<()> {
    mount::unmount("/sys", UnmountFlags::DETACH).context("cannot unmount /sys")?;
    mount_new("sysfs", "/sys", "")?;
    if !cgroups.is_v2() {
        mount_new("tmpfs", CGROUP_FS, "mode=755")?;
    }
    for hierarchy in &cgroups.hierarchies {
        let controllers = hierarchy.controllers.as_str();
        fs::create_dir_all(&hierarchy.mount_point)?;
        mount_new(if controllers.is_empty() { "cgroup2" } else { "cgroup" }, &hierarchy.mount_point, controllers)?;
        if controllers.contains(',') {
            for controller in controllers.split(',') {
                symlink(controllers, Path::new(CGROUP_FS).join(controller))?;
            }
        }
    }
    Ok(())
}

/// Makes the machine-wide settings read-only, and shows an agent plain files for those it insists on.
fn shield_kernel_settings() -> Result<()> {
    for directory in ["/proc/sys/fs", "/proc/sys/kernel", "/proc/sys/vm"] {
        bind(Path::new(directory), directory)?;
        mount::mount_remount(directory, MountFlags::BIND | MountFlags::RDONLY, "")?;
    }
    fs::create_dir("/run/tunables")?;
    for (name, value) in KERNEL_TUNABLES {
        let stand_in = Path::new("/run/tunables").join(name.replace('/', "."));
        fs::write(&stand_in, format!("{value}\n"))?;
        bind(&stand_in, &format!("/proc/sys/{name}"))?;
    }
    Ok(())
}

/// Puts a new file in place of the old, which may be a link to somewhere that the host shares.
fn replace(path: &str, content: &str) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => fs::write(path, content),
    }
    .with_context(|| format!("cannot replace {path}"))
}

fn mount_new(kind: &str, target: impl AsRef<Path>, options: &str) -> Result<()> {
    let target = target.as_ref();
    mount::mount(kind, target, kind, MountFlags::empty(), CString::new(options)?.as_c_str())
        .with_context(|| format!("cannot mount {kind} on {}", target.display()))
}

fn bind(source: &Path, target: &str) -> Result<()> {
    mount::mount_bind(source, target).with_context(|| format!("cannot bind {} to {target}", source.display()))
}
