//! The supervisor's children and their exit codes.

use std::{
    collections::BTreeMap,
    io,
    os::fd::OwnedFd,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitOptions};
use tokio::{
    io::{Interest, unix::AsyncFd},
    time::{Instant, sleep},
};

use crate::{
    procfs::{Process, exit_code},
    protocol::LAUNCH_TIME,
    sys,
};

const HANDOVER_LOOKS: Duration = Duration::from_millis(1);

/// One process, and never a later one with the same id.
pub(super) struct Handle {
    pid: Pid,
    /// None if it had been reaped before it was known.
    fd: Option<AsyncFd<OwnedFd>>,
    /// Whether it becomes a child once its launcher's last process has gone, which may be after its own exit.
    is_inherited: bool,
}

impl Handle {
    pub(super) fn pid(&self) -> i32 {
        self.pid.as_raw_pid()
    }

    pub(super) fn signal(&self, signal: Signal) -> io::Result<()> {
        Ok(process::pidfd_send_signal(self.fd.as_ref().ok_or(rustix::io::Errno::SRCH)?, signal)?)
    }
}

/// The processes whose codes are wanted. Any other child is a stray that was inherited, and is just reaped.
#[derive(Default)]
pub(super) struct Children {
    codes: Mutex<BTreeMap<i32, Option<i32>>>,
    expecting: Mutex<Vec<Weak<Orphans>>>,
}

/// The codes of the strays that were reaped during one launch.
pub(super) type Orphans = Mutex<BTreeMap<i32, i32>>;

impl Children {
    /// Holds a process, which need not be a child. Follow this with [`wait`](Self::wait).
    pub(super) fn hold(&self, pid: i32) -> io::Result<Handle> {
        let pid = Pid::from_raw(pid.max(0)).ok_or(io::ErrorKind::InvalidInput)?;
        let fd = sys::register(process::pidfd_open(pid, PidfdFlags::empty())?, Interest::READABLE)?;
        self.codes.lock().insert(pid.as_raw_pid(), None);
        Ok(Handle { pid, fd: Some(fd), is_inherited: false })
    }

    /// Call this before a launch whose process may exit before its id is known.
    pub(super) fn expect_orphan(&self) -> Arc<Orphans> {
        let (orphans, mut expecting) = (Arc::default(), self.expecting.lock());
        expecting.retain(|launch| launch.strong_count() > 0);
        expecting.push(Arc::downgrade(&orphans));
        orphans
    }

    /// As [`hold`](Self::hold), for the process of such a launch.
    pub(super) fn claim(&self, pid: i32, orphans: &Orphans) -> io::Result<Handle> {
        let Some((code, id)) = orphans.lock().remove(&pid).zip(Pid::from_raw(pid.max(0))) else {
            return Ok(Handle { is_inherited: true, ..self.hold(pid)? });
        };
        self.codes.lock().insert(pid, Some(code));
        Ok(Handle { pid: id, fd: None, is_inherited: true })
    }

    /// Kills a child, and the group that it leads. Until it is reaped, its id can be nobody else's.
    pub(super) fn kill_group(&self, child: &Handle) {
        if self.is_unreaped(child) {
            // It may lead no group, or have exited.
            process::kill_process_group(child.pid, Signal::KILL).ok();
            child.signal(Signal::KILL).ok();
        }
    }

    /// Waits for a process to exit. Only a child has a code.
    pub(super) async fn wait(&self, process: &Handle) -> Option<i32> {
        if let Some(fd) = &process.fd {
            // This fails only when the runtime is shutting down.
            drop(fd.readable().await);
        }
        self.reap();
        let deadline = Instant::now() + LAUNCH_TIME;
        while process.is_inherited
            && self.is_unreaped(process)
            && Process::read(process.pid()).is_some()
            && Instant::now() < deadline
        {
            sleep(HANDOVER_LOOKS).await;
            self.reap();
        }
        self.forget(process)
    }

    fn is_unreaped(&self, process: &Handle) -> bool {
        self.codes.lock().get(&process.pid()) == Some(&None)
    }

    pub(super) fn forget(&self, process: &Handle) -> Option<i32> {
        self.codes.lock().remove(&process.pid.as_raw_pid()).flatten()
    }

    pub(super) fn reap(&self) {
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            let (pid, code) = (pid.as_raw_pid(), exit_code(status));
            match self.codes.lock().get_mut(&pid) {
                Some(wanted) => *wanted = Some(code),
                None => {
                    for orphans in self.expecting.lock().iter().filter_map(Weak::upgrade) {
                        orphans.lock().insert(pid, code);
                    }
                }
            }
        }
    }
}
