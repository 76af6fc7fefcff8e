//! Changes to cgroups under either driver. systemd, if it is the driver, goes first, and the files get the last word:
//! they take values that it rounds, and controllers that it does not know.

use std::path::Path;

use ferrolet_rules::resources::Amounts;
use ferrolet_storage::FileError;

use super::{CgroupDriver, CgroupMount, systemd::Systemd};
use crate::spec::Limits;

/// Holds a cgroup of the host's to what is reserved for it. Whatever the pods' driver is, a slice is systemd's. It blocks.
pub fn reserve(mount: &CgroupMount, cgroup: &str, reserved: &Amounts) -> Result<(), FileError> {
    let cgroup = cgroup.trim_end_matches('/');
    // The files go first here, to refuse a slice that does not exist.
    mount.reserve(cgroup, reserved)?;
    if cgroup.ends_with(".slice") && Path::new("/run/systemd/system").exists() {
        Systemd::new(mount.is_unified()).reserve(cgroup, reserved)?;
    }
    Ok(())
}

#[derive(Debug)]
pub(super) struct Writer {
    mount: CgroupMount,
    systemd: Option<Systemd>,
}

impl Writer {
    pub fn new(mount: CgroupMount, driver: CgroupDriver) -> Self {
        Self { systemd: (driver == CgroupDriver::Systemd).then(|| Systemd::new(mount.is_unified())), mount }
    }

    pub fn create_parent(&self, cgroup: &str) -> Result<(), FileError> {
        self.tell(|systemd| systemd.start(cgroup, None))?;
        self.mount.create_parent(cgroup)
    }

    pub fn create(&self, cgroup: &str, limits: &Limits) -> Result<(), FileError> {
        self.tell(|systemd| systemd.start(cgroup, Some(limits)))?;
        self.mount.create(cgroup)?;
        self.mount.set_limits(cgroup, limits)
    }

    pub fn set_limits(&self, cgroup: &str, limits: &Limits) -> Result<(), FileError> {
        self.tell(|systemd| systemd.set_limits(cgroup, limits))?;
        self.mount.set_limits(cgroup, limits)
    }

    pub fn set_shares(&self, cgroup: &str, shares: i64) -> Result<(), FileError> {
        self.tell(|systemd| systemd.set_shares(cgroup, shares))?;
        self.mount.set_shares(cgroup, shares)
    }

    pub fn remove(&self, cgroup: &str) -> Result<(), FileError> {
        self.tell(
            |systemd| if self.mount.directory("memory", cgroup).exists() { systemd.stop(cgroup) } else { Ok(()) },
        )?;
        self.mount.remove(cgroup)
    }

    fn tell(&self, change: impl FnOnce(&Systemd) -> Result<(), FileError>) -> Result<(), FileError> {
        self.systemd.as_ref().map_or(Ok(()), change)
    }
}
