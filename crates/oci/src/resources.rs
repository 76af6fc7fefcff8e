//! A container's cgroup and its limits. The runtime converts them for cgroup v2.

use ferrolet_cri::api::LinuxContainerResources;
use ferrolet_linux::cgroups::CgroupDriver;

use crate::{
    Host,
    spec::{Cpu, HugepageLimit, Memory, Resources},
};

/// A container's cgroup.
pub struct Cgroup {
    /// As the runtime is told it.
    pub name: String,
    /// From the root of a hierarchy.
    pub path: String,
}

impl Host {
    /// The input of the runtime's `update`.
    pub fn resources(&self, resources: &LinuxContainerResources) -> Vec<u8> {
        // Only a path or a map with odd keys could fail to be JSON.
        serde_json::to_vec(&self.limits(resources)).unwrap_or_default()
    }

    pub(crate) fn limits<'a>(&self, asked: &'a LinuxContainerResources) -> Resources<'a> {
        let set = |value: i64| (value != 0).then_some(value);
        let pages = asked.hugepage_limits.iter().filter(|_| self.limits_huge_pages);
        Resources {
            devices: Vec::new(),
            memory: set(asked.memory_limit_in_bytes)
                .map(|limit| Memory { limit, swap: set(asked.memory_swap_limit_in_bytes) }),
            cpu: Cpu {
                shares: set(asked.cpu_shares),
                quota: set(asked.cpu_quota),
                period: set(asked.cpu_period),
                cpus: &asked.cpuset_cpus,
                mems: &asked.cpuset_mems,
            },
            hugepage_limits: pages
                .map(|pages| HugepageLimit { page_size: &pages.page_size, limit: pages.limit })
                .collect(),
            unified: Some(&asked.unified).filter(|files| self.unified && !files.is_empty()),
        }
    }

    /// A pod has no cgroup of its own if `cgroupsPerQOS` is off.
    pub(crate) fn cgroup(&self, parent: &str, id: &str) -> Cgroup {
        match self.driver {
            CgroupDriver::Cgroupfs => {
                let path = format!("{parent}/ferrolet-{id}");
                Cgroup { name: path.clone(), path }
            }
            CgroupDriver::Systemd => {
                let parent = if parent.is_empty() { "/system.slice" } else { parent };
                let slice = parent.rsplit('/').next().unwrap_or(parent);
                Cgroup { name: format!("{slice}:ferrolet:{id}"), path: format!("{parent}/ferrolet-{id}.scope") }
            }
        }
    }
}
