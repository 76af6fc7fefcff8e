//! Namespaces, users and privileges.

use std::{fs, io, path::Path};

use ferrolet_supervisor::sys;
use rustix::{
    process::{self, DumpableBehavior, Gid, Pid, Uid},
    thread::{self, CapabilitySet, CapabilitySets, UnshareFlags},
};
use serde::{Deserialize, Serialize};

use super::{doing, view::View};

/// What keeps a container apart.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Confinement {
    /// The user and group to become, which takes root.
    pub(crate) user: Option<u32>,
    /// The files to see, in mount, PID and IPC namespaces of its own. Without `user` those take a user namespace.
    pub(crate) view: Option<View>,
}

impl Confinement {
    /// Forks the container's first process. The parent gets its id.
    pub(super) fn fork(&self) -> io::Result<Option<Pid>> {
        let mut namespaces = UnshareFlags::empty();
        namespaces.set(UnshareFlags::NEWNS | UnshareFlags::NEWPID | UnshareFlags::NEWIPC, self.view.is_some());
        namespaces.set(UnshareFlags::NEWUSER, self.view.is_some() && self.user.is_none());
        let (uid, gid) = (process::geteuid().as_raw(), process::getegid().as_raw());
        let child = doing("make namespaces", sys::fork_into(namespaces))?;
        if child.is_none() && namespaces.contains(UnshareFlags::NEWUSER) {
            doing("give up groups", fs::write("/proc/self/setgroups", "deny"))?;
            doing("map the user", fs::write("/proc/self/uid_map", format!("{uid} {uid} 1")))?;
            doing("map the group", fs::write("/proc/self/gid_map", format!("{gid} {gid} 1")))?;
        }
        Ok(child)
    }

    /// Confines the forked process, for good.
    pub(super) fn enter(&self, working_dir: &Path) -> io::Result<()> {
        match &self.view {
            Some(view) => view.enter(working_dir, self.user.is_some())?,
            None => process::set_child_subreaper(Some(process::getpid()))?,
        }
        // The process has one thread, so calls for a thread change all of it.
        if let Some(id) = self.user {
            let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
            let become_user = thread::set_thread_groups(&[])
                .and_then(|()| thread::set_thread_res_gid(gid, gid, gid))
                .and_then(|()| thread::set_thread_res_uid(uid, uid, uid));
            doing(&format!("become user {id}"), become_user)?;
        }
        let none = CapabilitySet::empty();
        thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
        thread::set_no_new_privs(true)?;
        // The container runs as the same user, and must not get at init's descriptors.
        Ok(process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
    }
}
