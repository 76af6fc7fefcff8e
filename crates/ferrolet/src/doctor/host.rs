//! The machine: what the agent requires of it at the start, and what else on it talks to a kubelet.

use std::{fs, os::unix::fs::FileTypeExt, path::Path};

use ferrolet_config::Settings;
use ferrolet_linux::{
    HostAdmission,
    cgroups::CgroupMount,
    machine::{self, Size},
    startup,
};

use super::report::Report;
use crate::kubelet::{allocation, translate};

/// Volumes use `openat2`, and `statx`'s mount IDs.
const OLDEST_KERNEL: (u32, u32) = (5, 8);

/// Gives the host's part of admission, if it could be set up.
pub fn examine(settings: &Settings, report: &mut Report) -> Option<HostAdmission> {
    const START: &str = "Change the host or the setting; ferrolet would not start.";
    let host = translate::runtime(settings).host;
    let system = machine::system_info(&report.require(Size::read(), START)?);
    if machine::kernel_release(&system.kernel_version) < OLDEST_KERNEL {
        report.danger(format_args!("the kernel is {}", system.kernel_version), "Use Linux 5.8 or later.");
    }
    if let Some(cgroups) = report.require(CgroupMount::open(&host.cgroup_mount), START) {
        let version = if cgroups.is_unified() { 2 } else { 1 };
        report.fact(format_args!("Host:        Linux {}, cgroup v{version}", system.kernel_version));
    }
    report.require(allocation::policies(settings), START);
    if settings.cgroups.fail_swap_on {
        report.require(startup::refuse_swap(), START);
    }
    if settings.process.protect_kernel_defaults {
        report.require(startup::tune_kernel(true), START);
    }
    // This directory does not follow --root-dir.
    for plugin in sockets(Path::new("/var/lib/kubelet/device-plugins")).filter(|name| name != "kubelet.sock") {
        let remedy = "Keep the stock kubelet here: pods that ask for devices would be refused, and running ones would lose theirs at a restart.";
        report.danger(format_args!("device plugin {plugin} would not be used"), remedy);
    }
    for plugin in sockets(&settings.root_dir.join("plugins_registry")) {
        let remedy = "Keep pods that need its volumes or devices off this node.";
        report.caution(format_args!("plugin {plugin} would not be registered"), remedy);
    }
    let admission = HostAdmission::new(&host.allowed_unsafe_sysctls, &system.kernel_version, machine::has_apparmor());
    report.require(admission.map_err(anyhow::Error::msg), START)
}

fn sockets(directory: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let sockets = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_socket()));
    sockets.map(|entry| entry.file_name().to_string_lossy().into_owned())
}
