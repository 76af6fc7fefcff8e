//! The system calls that make and enter the node's namespaces.
//!
//! A thread that has changed namespaces cannot go back, so each change happens on a thread made for it.
#![expect(unsafe_code, reason = "a child enters its cgroups and namespaces between fork and exec")]

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::Arc;
use std::thread;

use anyhow::Result;
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::thread::{ThreadNameSpaceType as Kind, UnshareFlags, move_into_thread_name_spaces, unshare_unsafe};

use crate::process::joined;

/// Every namespace of the node but the PID namespace, which only a new process can be in.
const JOINED: Kind = Kind::MOUNT
    .union(Kind::NETWORK)
    .union(Kind::HOST_NAME_AND_NIS_DOMAIN_NAME)
    .union(Kind::INTER_PROCESS_COMMUNICATION)
    .union(Kind::CONTROL_GROUP);

/// Starts `command` as the first process of new namespaces. The files are the `cgroup.procs` of the groups that become
/// their roots, and of the groups in which the process stays.
pub(super) fn spawn_init(command: &mut Command, root_procs: Vec<File>, cgroup_procs: Vec<File>) -> Result<Child> {
    let isolate = move || {
        join_cgroups(&root_procs)?;
        unshare(UnshareFlags::from_bits_retain(JOINED.bits()))?;
        join_cgroups(&cgroup_procs)?;
        mount_change(c"/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        Ok(mount(c"proc", c"/proc", c"proc", MountFlags::empty(), None)?)
    };
    // SAFETY: the closure makes only system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(isolate) };
    on_spare_thread(|| {
        unshare(UnshareFlags::NEWPID)?;
        Ok(command.spawn()?)
    })
}

/// Starts `command` in the namespaces of `init`, and in the cgroups whose `cgroup.procs` are given.
pub(super) fn spawn_on_node(command: &mut Command, init: &Arc<OwnedFd>, cgroup_procs: Vec<File>) -> Result<Child> {
    let target = Arc::clone(init);
    let enter = move || {
        join_cgroups(&cgroup_procs)?;
        Ok(move_into_thread_name_spaces(target.as_fd(), JOINED)?)
    };
    // SAFETY: the closure makes only system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(enter) };
    on_spare_thread(|| {
        move_into_thread_name_spaces(init.as_fd(), Kind::PROCESS_ID)?;
        Ok(command.spawn()?)
    })
}

/// Does `work` with the node's view of files, network and host name.
pub(super) fn as_node<T: Send>(init: &OwnedFd, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    on_spare_thread(|| {
        // Threads share one root directory until told otherwise.
        unshare(UnshareFlags::FS)?;
        move_into_thread_name_spaces(init.as_fd(), JOINED)?;
        work()
    })
}

fn on_spare_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| joined(scope.spawn(work)))
}

fn unshare(flags: UnshareFlags) -> io::Result<()> {
    // SAFETY: the hazard is unsharing the table of file descriptors, and that flag is taken out.
    Ok(unsafe { unshare_unsafe(flags - UnshareFlags::FILES) }?)
}

fn join_cgroups(cgroup_procs: &[File]) -> io::Result<()> {
    for file in cgroup_procs {
        rustix::io::write(file, b"0")?;
    }
    Ok(())
}
