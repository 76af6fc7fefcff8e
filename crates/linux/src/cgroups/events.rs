//! The kernel's reports on a cgroup's memory.

use std::{
    fs::File,
    io::{self, Write},
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
};

use ferrolet_storage::{During, Result, blocking};
use rustix::event::{EventfdFlags, eventfd};
use tokio::io::{Interest, unix::AsyncFd};

use super::CgroupMount;
use crate::{files, sys};

/// Some task waited for memory for 20 ms in 2 s. A shorter window takes `CAP_SYS_RESOURCE`.
const STALL_TRIGGER: &[u8] = b"some 20000 2000000\0";

/// What the kernel has agreed to report. That depends on how it was built, so the caller must be able to do without.
#[derive(Default)]
pub(crate) struct MemoryEvents {
    /// Cgroup v1: the usage has crossed a threshold.
    threshold: Option<AsyncFd<OwnedFd>>,
    /// Cgroup v2: the usage has met the cgroup's own limit.
    limit: Option<AsyncFd<OwnedFd>>,
    /// Cgroup v2: tasks are waiting for memory.
    stalls: Option<AsyncFd<OwnedFd>>,
}

impl MemoryEvents {
    pub async fn open(mount: &CgroupMount, cgroup: &str, threshold: i64) -> Self {
        let (directory, unified) = (mount.directory("memory", cgroup), mount.is_unified());
        let keep = |descriptor: Result<OwnedFd>, interest| {
            let registered = descriptor.map_err(io::Error::from).and_then(|it| sys::register_for(it, interest));
            registered.inspect_err(|error| tracing::debug!(%error, cgroup, "a report on memory is not to be had")).ok()
        };
        if unified {
            let [limit, stalls] = blocking(move || [open_limit(&directory), open_stalls(&directory)]).await;
            Self { threshold: None, limit: keep(limit, Interest::PRIORITY), stalls: keep(stalls, Interest::PRIORITY) }
        } else {
            let counter = blocking(move || open_threshold(&directory, threshold)).await;
            Self { threshold: keep(counter, Interest::READABLE), ..Self::default() }
        }
    }

    /// Whether a rise of the usage past the threshold is reported.
    pub fn has_threshold(&self) -> bool {
        self.threshold.is_some()
    }

    /// Waits for a report that came after the last.
    pub async fn next(&self) {
        tokio::select! {
            () = edge(self.threshold.as_ref(), Interest::READABLE) => {}
            () = edge(self.limit.as_ref(), Interest::PRIORITY) => {}
            () = edge(self.stalls.as_ref(), Interest::PRIORITY) => {}
        }
    }
}

/// Each report wakes the descriptor's waiters anew, so nothing needs to be read.
async fn edge(descriptor: Option<&AsyncFd<OwnedFd>>, interest: Interest) {
    match descriptor {
        Some(descriptor) if let Ok(mut ready) = descriptor.ready(interest).await => ready.clear_ready(),
        _ => std::future::pending().await,
    }
}

fn open_threshold(directory: &Path, bytes: i64) -> Result<OwnedFd> {
    let path = directory.join("memory.usage_in_bytes");
    let usage = File::open(&path).during("open", &path)?;
    let counter = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).during("watch", &path)?;
    let request = format!("{} {} {bytes}", counter.as_raw_fd(), usage.as_raw_fd());
    files::write(&directory.join("cgroup.event_control"), &request)?;
    Ok(counter)
}

/// Not `memory.events`, which also counts each container that meets a limit of its own.
fn open_limit(directory: &Path) -> Result<OwnedFd> {
    let path = directory.join("memory.events.local");
    File::open(&path).map(OwnedFd::from).during("open", &path)
}

fn open_stalls(directory: &Path) -> Result<OwnedFd> {
    let path = directory.join("memory.pressure");
    let mut file = File::options().read(true).write(true).open(&path).during("open", &path)?;
    file.write_all(STALL_TRIGGER).during("set a trigger on", &path)?;
    Ok(file.into())
}
