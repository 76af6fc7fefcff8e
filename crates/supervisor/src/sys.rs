//! The system calls that have no safe wrapper.
#![expect(unsafe_code, reason = "forking, namespaces and mount attributes")]

use std::{
    io,
    os::{
        fd::{AsRawFd, BorrowedFd, OwnedFd},
        unix::process::CommandExt,
    },
    process::Command,
};

use rustix::{
    process::{Pid, Signal},
    thread::UnshareFlags,
};
use tokio::io::{Interest, unix::AsyncFd};

fn checked(result: libc::c_long) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn require_one_thread() -> io::Result<()> {
    match std::fs::read_dir("/proc/self/task")?.count() {
        1 => Ok(()),
        _ => Err(io::Error::other("helper_main must be called before any thread is started")),
    }
}

/// Drops what a helper may have inherited from whoever started the agent, and would hand on to pods: descriptors,
/// ignored signals, a umask and the session's keys. Call it before anything is opened.
pub(crate) fn disinherit() -> io::Result<()> {
    require_one_thread()?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    for signal in (1..32).filter(|signal| ![libc::SIGPIPE, libc::SIGSEGV, libc::SIGBUS].contains(signal)) {
        // SAFETY: no handler is installed. It fails only for the two signals that cannot be ignored.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    // SAFETY: a null name asks for a new keyring. Where the call is forbidden, pods cannot reach keys either.
    unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, std::ptr::null::<u8>()) };
    // SAFETY: this only marks descriptors, so each stays valid for its owner.
    checked(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) })
}

/// Forks into new namespaces. The parent gets the child's id, and the child `None`.
pub fn fork_into(namespaces: UnshareFlags) -> io::Result<Option<Pid>> {
    require_one_thread()?;
    if !namespaces.is_empty() {
        // SAFETY: there is no other thread that could hold a descriptor of another table.
        unsafe { rustix::thread::unshare_unsafe(namespaces) }?;
    }
    // SAFETY: there is no other thread that could hold a lock.
    let child = unsafe { libc::fork() };
    checked(child.into()).map(|()| Pid::from_raw(child))
}

/// Makes a mount, and all below it, read-only.
pub fn make_read_only(mount: BorrowedFd<'_>) -> io::Result<()> {
    set_attributes(mount, libc::MOUNT_ATTR_RDONLY, 0)
}

/// Has a mount that is not yet attached show its files' owners as the ids of a user namespace.
pub fn map_ids(mount: BorrowedFd<'_>, user_namespace: BorrowedFd<'_>) -> io::Result<()> {
    set_attributes(mount, libc::MOUNT_ATTR_IDMAP, user_namespace.as_raw_fd().cast_unsigned().into())
}

fn set_attributes(mount: BorrowedFd<'_>, attr_set: u64, userns_fd: u64) -> io::Result<()> {
    let attributes = libc::mount_attr { attr_set, attr_clr: 0, propagation: 0, userns_fd };
    let (flags, size) = (libc::AT_EMPTY_PATH | libc::AT_RECURSIVE, size_of_val(&attributes));
    // SAFETY: both pointers are valid for the call, and `size` is that of the attributes.
    checked(unsafe {
        libc::syscall(libc::SYS_mount_setattr, mount.as_raw_fd(), c"".as_ptr(), flags, &raw const attributes, size)
    })
}

/// Has the kernel reap this process's children.
pub fn ignore_children() {
    // SAFETY: no handler is installed.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
}

/// Any signal, real-time ones included, for sending to another program.
pub(crate) fn foreign_signal(number: i32) -> Option<Signal> {
    // SAFETY: the number is that of a signal, and this process's C library never meets it.
    (1..=libc::SIGRTMAX()).contains(&number).then(|| unsafe { Signal::from_raw_unchecked(number) })
}

/// Lets tokio wait on a descriptor.
pub(crate) fn register(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the result owns the descriptor, which therefore stays open and the same.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

/// Has the command lead a session of its own, with its input as the controlling `terminal` if it is one.
pub fn lead_session(command: &mut Command, terminal: bool) {
    let lead = move || {
        rustix::process::setsid()?;
        if terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        Ok(())
    };
    // SAFETY: between fork and exec the closure only makes system calls.
    unsafe { command.pre_exec(lead) };
}
