//! The machine: what the agent requires of it at the start.

use ferrolet_config::{Endpoint, Settings};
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
/// The built-in runtime uses `mount_setattr`.
const OLDEST_KERNEL_FOR_BUILTIN: (u32, u32) = (5, 12);

/// Gives the host's part of admission, if it could be set up.
pub fn examine(settings: &Settings, report: &mut Report) -> Option<HostAdmission> {
    const START: &str = "Change the host or the setting; ferrolet would not start.";
    let host = translate::runtime(settings).host;
    let system = machine::system_info(&report.require(Size::read(), START)?);
    let (major, minor) =
        if settings.runtime.endpoint == Endpoint::Builtin { OLDEST_KERNEL_FOR_BUILTIN } else { OLDEST_KERNEL };
    if machine::kernel_release(&system.kernel_version) < (major, minor) {
        let finding = format!("the kernel is {}, and {major}.{minor} is needed", system.kernel_version);
        report.danger(finding, "Use a later one.");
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
    let admission = HostAdmission::new(&host.allowed_unsafe_sysctls, &system.kernel_version, machine::has_apparmor());
    report.require(admission.map_err(anyhow::Error::msg), START)
}
