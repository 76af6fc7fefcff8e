//! What this machine and this process can give a container.

use std::{
    fs,
    path::{Path, PathBuf},
};

use ferrolet_linux::cgroups::{CgroupDriver, CgroupMount};
use ferrolet_storage::{During, Result};
use rustix::{
    process::{Resource, getrlimit},
    thread::{CapabilitySet, capabilities},
};

use crate::{apparmor::AppArmor, capabilities::Capabilities};

/// The kernel's default ceiling. Programs that close every possible descriptor crawl under a higher limit.
const MOST_OPEN_FILES: u64 = 1 << 20;

/// The facts of the machine that shape a container's configuration.
#[derive(Debug)]
pub struct Host {
    pub(crate) driver: CgroupDriver,
    pub(crate) unified: bool,
    pub(crate) limits_huge_pages: bool,
    /// All that a container can be given.
    pub(crate) capabilities: Capabilities,
    pub(crate) lowest_oom_score: i64,
    pub(crate) open_files: u64,
    pub(crate) apparmor: AppArmor,
    pub(crate) selinux: bool,
    /// A later one overrides an earlier.
    pub(crate) cdi_dirs: Vec<PathBuf>,
}

impl Host {
    /// Looks at the machine. It blocks.
    pub fn inspect(driver: CgroupDriver) -> Result<Self> {
        let (cgroups, score) = (Path::new("/sys/fs/cgroup"), Path::new("/proc/self/oom_score_adj"));
        let unified = CgroupMount::open(cgroups)?.is_unified();
        let controllers = fs::read_to_string(cgroups.join("cgroup.controllers")).unwrap_or_default();
        let held = capabilities(None).during("read the capabilities of", Path::new("/proc/self"))?.permitted;
        let lowest_oom_score = match held.contains(CapabilitySet::SYS_RESOURCE) {
            true => -1000,
            false => fs::read_to_string(score).during("read", score)?.trim().parse().unwrap_or(0),
        };
        Ok(Self {
            driver,
            unified,
            limits_huge_pages: controllers.contains("hugetlb") || cgroups.join("hugetlb/tasks").exists(),
            capabilities: Capabilities::from_bits(held.bits()),
            lowest_oom_score,
            open_files: getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX).min(MOST_OPEN_FILES),
            apparmor: AppArmor::detect(),
            selinux: Path::new("/sys/fs/selinux/enforce").exists(),
            cdi_dirs: vec!["/etc/cdi".into(), "/var/run/cdi".into()],
        })
    }

    /// Whether the machine has cgroup v2.
    pub fn is_unified(&self) -> bool {
        self.unified
    }
}
