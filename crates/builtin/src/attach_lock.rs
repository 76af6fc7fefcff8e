//! Taking one of the kernel's waits off the path of a container's start.
//!
//! Moving a process into a cgroup takes a lock that first waits for an RCU grace period, which is 10 to 20 ms and a
//! quarter of a pod's start, unless the lock was taken within the last period. So while a start is near, the agent keeps
//! moving itself into the cgroup that it is in. That changes nothing, and the wait passes while the network is set up.

use std::{fs, sync::Arc, time::Duration};

use ferrolet_linux::cgroups::{CgroupMount, cgroup_of};
use ferrolet_storage::{During, FileError, blocking};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

/// Longer than the usual plugins take to set up a network.
const NEAR: Duration = Duration::from_millis(60);
/// Shorter than a grace period.
const PAUSE: Duration = Duration::from_millis(4);

pub struct AttachLock {
    cgroups: CgroupMount,
    /// Present while a task keeps the lock ready.
    until: Mutex<Option<Instant>>,
}

impl AttachLock {
    pub fn new(cgroups: CgroupMount) -> Arc<Self> {
        Arc::new(Self { cgroups, until: Mutex::default() })
    }

    /// Says that a container is about to start.
    pub fn expect_use(self: &Arc<Self>) {
        if self.until.lock().replace(Instant::now() + NEAR).is_none() {
            tokio::spawn(self.clone().keep_ready());
        }
    }

    async fn keep_ready(self: Arc<Self>) {
        while self.until.lock().take_if(|until| *until <= Instant::now()).is_none() {
            let own = self.clone();
            if let Err(error) = blocking(move || own.take_once()).await {
                // The time stays set, so nothing tries again.
                return tracing::debug!(%error, "containers will wait for their cgroups");
            }
            sleep(PAUSE).await;
        }
    }

    fn take_once(&self) -> Result<(), FileError> {
        let Some(own) = cgroup_of("self")? else { return Ok(()) };
        let members = self.cgroups.directory("memory", &own).join("cgroup.procs");
        fs::write(&members, "0").during("write", &members)
    }
}
