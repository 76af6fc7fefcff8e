//! Where a node's time comes from.

use std::time::Duration;

use ferrolet_backend::Timestamp;
use ferrolet_rules::time::Now;
use tokio::time::Instant;

/// A node's wall clock. The monotonic clock is always tokio's.
#[derive(Debug, Clone, Copy, Default)]
pub enum Clock {
    /// The machine's.
    #[default]
    System,
    /// One that showed this time at this instant and follows tokio's clock, so that a test can pause both.
    Anchored(Timestamp, Instant),
    /// Whatever this function says, so that a test can step it.
    Given(fn() -> Timestamp),
}

impl Clock {
    pub(crate) fn now(self) -> Now {
        let instant = Instant::now();
        let wall = match self {
            Self::System => Timestamp::now(),
            Self::Given(read) => read(),
            Self::Anchored(wall, at) => wall.checked_add(instant - at).unwrap_or(Timestamp::MAX),
        };
        Now { wall, instant }
    }
}

/// Between one and one and a half times `period`, so that many timers do not fire together.
pub(crate) fn jittered(period: Duration) -> Duration {
    period.mul_f64(1.0 + fastrand::f64() / 2.0)
}

/// Sleeps until `deadline`, or for ever without one.
pub(crate) async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
