//! Waiting for conditions, so that nothing depends on how fast the machine is.

use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

/// How long a condition may take. It is far above what a loaded machine needs, and only a failure waits it out.
pub const PATIENCE: Duration = Duration::from_secs(150);

static SLOWNESS: AtomicU32 = AtomicU32::new(1);

/// Stretches every later wait of this process.
pub(crate) fn allow_for_emulation() {
    SLOWNESS.store(3, Ordering::Relaxed);
}

pub(crate) fn patience() -> Duration {
    PATIENCE * slowness()
}

fn slowness() -> u32 {
    SLOWNESS.load(Ordering::Relaxed)
}

/// Tries `attempt` until it succeeds. After [`PATIENCE`], its last error is the cause of the failure.
pub fn eventually<T>(what: &str, attempt: impl FnMut() -> Result<T>) -> Result<T> {
    retry(what, patience(), attempt)
}

/// Waits for `holds` to give true. An error counts as not yet.
pub fn until(what: &str, holds: impl FnMut() -> Result<bool>) -> Result<()> {
    until_within(what, patience(), holds)
}

/// [`until`], with a limit of its own.
pub fn until_within(what: &str, limit: Duration, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    retry(what, limit, || {
        ensure!(holds()?, "it never held");
        Ok(())
    })
}

fn retry<T>(what: &str, limit: Duration, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let began = Instant::now();
    loop {
        match attempt() {
            Err(_) if began.elapsed() < limit => {}
            outcome => return outcome.with_context(|| format!("waited {limit:?} for {what}")),
        }
        // A pause in proportion to the wait keeps short waits sharp and long ones cheap.
        sleep((began.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(500) * slowness()));
    }
}
