//! Token buckets.

use std::time::Duration;

use tokio::{
    sync::Mutex,
    time::{Instant, sleep_until},
};

/// How fast a bucket refills, and how many tokens it holds.
#[derive(Clone, Copy)]
pub(crate) struct Rate {
    pub interval: Duration,
    pub burst: u32,
}

/// A bucket, kept as the time at which it will be full again.
#[derive(Clone, Copy)]
pub(crate) struct Bucket(Instant);

impl Bucket {
    pub fn full() -> Self {
        Self(Instant::now())
    }

    /// Takes a token, or says when there will be one.
    pub fn take(&mut self, rate: Rate) -> Result<(), Instant> {
        let now = Instant::now();
        let full_at = self.0.max(now) + rate.interval;
        let early_by = (full_at - now).saturating_sub(rate.interval * rate.burst.max(1));
        if !early_by.is_zero() {
            return Err(now + early_by);
        }
        self.0 = full_at;
        Ok(())
    }
}

/// Lets callers through in the order that they came, at a steady rate after a burst.
pub struct Limiter {
    rate: Rate,
    /// The lock is the queue: it is fair, and a caller that gives up costs no token.
    bucket: Mutex<Bucket>,
}

impl Limiter {
    /// A `per_second` of zero sets no limit.
    pub fn new(per_second: u32, burst: u32) -> Self {
        let interval = Duration::from_secs(1).checked_div(per_second).unwrap_or_default();
        Self { rate: Rate { interval, burst }, bucket: Mutex::new(Bucket::full()) }
    }

    /// Waits for the caller's turn.
    pub async fn take(&self) {
        let mut bucket = self.bucket.lock().await;
        while let Err(ready) = bucket.take(self.rate) {
            sleep_until(ready).await;
        }
    }

    /// Waits for everyone who is waiting now, and takes no token.
    pub(crate) async fn give_way(&self) {
        drop(self.bucket.lock().await);
    }
}
