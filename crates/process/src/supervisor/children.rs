//! The supervisor's children and their exit codes.

use std::{collections::BTreeMap, io, os::fd::OwnedFd};

use parking_lot::Mutex;
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitOptions};
use tokio::io::{Interest, unix::AsyncFd};

use crate::{procfs::exit_code, sys};

/// One process, and never a later one with the same id.
pub(super) struct Handle {
    pid: Pid,
    fd: AsyncFd<OwnedFd>,
}

impl Handle {
    pub(super) fn signal(&self, signal: Signal) -> io::Result<()> {
        Ok(process::pidfd_send_signal(&self.fd, signal)?)
    }
}

/// The processes whose codes are wanted. Any other child is a stray that was inherited, and is just reaped.
#[derive(Default)]
pub(super) struct Children(Mutex<BTreeMap<i32, Option<i32>>>);

impl Children {
    /// Holds a process, which need not be a child. Follow this with [`wait`](Self::wait).
    pub(super) fn hold(&self, pid: i32) -> io::Result<Handle> {
        let pid = Pid::from_raw(pid.max(0)).ok_or(io::ErrorKind::InvalidInput)?;
        let fd = sys::register(process::pidfd_open(pid, PidfdFlags::empty())?, Interest::READABLE)?;
        self.0.lock().insert(pid.as_raw_pid(), None);
        Ok(Handle { pid, fd })
    }

    /// Waits for a process to exit. Only a child has a code.
    pub(super) async fn wait(&self, process: &Handle) -> Option<i32> {
        // This fails only when the runtime is shutting down.
        drop(process.fd.readable().await);
        self.reap();
        self.forget(process)
    }

    pub(super) fn forget(&self, process: &Handle) -> Option<i32> {
        self.0.lock().remove(&process.pid.as_raw_pid()).flatten()
    }

    pub(super) fn reap(&self) {
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            self.0.lock().entry(pid.as_raw_pid()).and_modify(|code| *code = Some(exit_code(status)));
        }
    }
}
