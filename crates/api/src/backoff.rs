//! Waits between attempts.

use std::time::Duration;

use crate::Error;

/// A wait that doubles up to a limit. Each is shortened at random by up to half, so that nodes do not retry in step.
#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    limit: Duration,
    next: Duration,
}

impl Backoff {
    /// Starts at `first` and never exceeds `limit`.
    pub const fn new(first: Duration, limit: Duration) -> Self {
        Self { first, limit, next: first }
    }

    /// How long to wait after `error`: longer than the last time, and at least what the server asked for.
    pub fn after(&mut self, error: &Error) -> Duration {
        self.wait().max(error.retry_after().unwrap_or_default())
    }

    /// How long to wait after a failure that is not the server's.
    pub fn wait(&mut self) -> Duration {
        let wait = self.next.mul_f64(1.0 - fastrand::f64() / 2.0);
        self.next = self.limit.min(self.next * 2);
        wait
    }

    /// Starts again from the shortest wait.
    pub fn reset(&mut self) {
        self.next = self.first;
    }
}
