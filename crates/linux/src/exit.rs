//! Learning at once that another program's child has exited.

use std::os::fd::OwnedFd;

use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::io::unix::AsyncFd;

use crate::{cgroups::cgroup_of, sys};

/// A process whose end can be awaited at no cost.
#[derive(Debug)]
pub struct ExitWatch {
    process: AsyncFd<OwnedFd>,
    cgroup: String,
}

impl ExitWatch {
    /// Watches `pid` if the path of its cgroup contains `cgroup`. Otherwise the process has gone and its id may be in
    /// use again, or it lives in another machine or PID namespace, and there is no watch.
    pub async fn open(pid: i32, cgroup: &str) -> Option<Self> {
        let process = pidfd_open(Pid::from_raw(pid.max(0))?, PidfdFlags::empty()).ok()?;
        // This read waits for a lock that the kernel holds while any process moves between cgroups.
        let mut path = ferrolet_storage::blocking(move || cgroup_of(&pid.to_string())).await.ok()??;
        let named = path.find(cgroup)? + cgroup.len();
        path.truncate(path[named..].find('/').map_or(path.len(), |rest| named + rest));
        Some(Self { process: sys::register(process).ok()?, cgroup: path })
    }

    /// The whole path of the cgroup that was named. The process itself may have moved to one below it.
    pub fn cgroup(&self) -> &str {
        &self.cgroup
    }

    /// Waits for the exit.
    pub async fn exited(self) {
        // The only error is that the runtime is shutting down.
        self.process.readable().await.ok();
    }
}

#[cfg(test)]
mod tests {
    use std::{pin::pin, process::Command, time::Duration};

    use super::*;

    #[tokio::test]
    async fn an_exit_ends_the_wait_and_only_the_right_process_is_watched() {
        let mut child = Command::new("sleep").arg("600").spawn().unwrap();
        let pid = child.id().try_into().unwrap();
        assert!(ExitWatch::open(pid, "some-other-container").await.is_none());

        let mut exited = pin!(ExitWatch::open(pid, "/").await.unwrap().exited());
        assert!(tokio::time::timeout(Duration::from_millis(10), &mut exited).await.is_err());
        child.kill().unwrap();
        exited.await;
        child.wait().unwrap();
        for gone in [pid, 0, -1] {
            assert!(ExitWatch::open(gone, "/").await.is_none());
        }
    }
}
