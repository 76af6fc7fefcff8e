//! What every long-running command shares: its one thread, its upkeep, and its way out.

use std::time::Duration;

use anyhow::{Context, Result};
use ferrolet_node::Node;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::memory;

/// How often memory that a burst has freed is given back to the kernel.
const TRIM_PERIOD: Duration = Duration::from_secs(10);

/// A shell's usual limit of 1,024 open files is too few for a full node.
pub fn allow_most_open_files() -> Result<()> {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).context("cannot raise the limit on open files")
}

/// Runs `work` on this thread. File and cgroup I/O goes to a few short-lived others.
pub fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(16)
        .thread_keep_alive(Duration::from_secs(2))
        .build()
        .context("cannot start the async runtime")?;
    runtime.spawn(async {
        loop {
            tokio::time::sleep(TRIM_PERIOD).await;
            memory::trim_heap();
        }
    });
    let outcome = runtime.block_on(Box::pin(work));
    // A thread that hangs on a dead mount must not keep the process alive.
    runtime.shutdown_background();
    outcome
}

/// Runs a node until a signal comes or `until` resolves. Its pods are left running.
pub async fn run_node(node: Node, until: impl Future<Output = Result<()>>) -> Result<()> {
    let signal = ferrolet_node::exit_signal()?;
    let leave = async {
        tokio::select! {
            () = signal => Ok(()),
            outcome = until => outcome,
        }
    };
    memory::release_start_up_code();
    node.run_until(leave).await
}
