//! The time that rules are given, and the delays that they hand out.

use std::time::Duration;

use ferrolet_backend::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use tokio::time::Instant;

/// No wait is longer, which keeps sums with any number that a pod can hold from overflowing.
const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// One moment on both clocks. Waits use the monotonic one; the wall clock is for what is published.
#[derive(Debug, Clone, Copy)]
pub struct Now {
    /// The wall clock.
    pub wall: Timestamp,
    /// The monotonic clock.
    pub instant: Instant,
}

impl Now {
    /// How long ago `earlier` was; zero if the wall clock has since stepped back past it.
    pub fn since(self, earlier: Timestamp) -> Duration {
        Duration::try_from(self.wall.duration_since(earlier)).unwrap_or_default()
    }
}

/// A count of seconds from the API; zero if negative.
pub fn seconds(count: impl Into<i64>) -> Duration {
    Duration::from_secs(u64::try_from(count.into()).unwrap_or(0)).min(FOREVER)
}

/// A time as the API stores it, in whole seconds.
pub fn api_time(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}

/// A delay that doubles with each failure in a row.
#[derive(Debug, Clone, Copy)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
}

impl Backoff {
    /// Between the runs of a crashing container, and between pulls of an image.
    pub const CONTAINER: Self = Self::new(Duration::from_secs(10), Duration::from_secs(300));
    /// Between tries of a volume.
    pub const VOLUME: Self = Self::new(Duration::from_millis(500), Duration::from_secs(122));
    /// After a step failed for a cause of its own.
    pub const STEP: Self = Self::new(Duration::from_millis(500), Duration::from_secs(15));
    /// After the runtime or the API server did not answer.
    pub const OUTAGE: Self = Self::new(Duration::from_millis(100), Duration::from_secs(5));

    const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest }
    }

    /// The delay after this many failures in a row; none after none.
    pub fn after(self, failures: u32) -> Duration {
        failures.checked_sub(1).map_or(Duration::ZERO, |doublings| {
            self.first.saturating_mul(2_u32.saturating_pow(doublings)).min(self.longest)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn container_back_off_doubles_to_five_minutes() {
        let delays = [0, 1, 2, 3, 4, 5, 6, u32::MAX].map(|failures| Backoff::CONTAINER.after(failures).as_secs());
        assert_eq!(delays, [0, 10, 20, 40, 80, 160, 300, 300]);
    }

    #[test]
    fn any_count_of_seconds_can_be_added_to_an_instant() {
        assert_eq!(seconds(-5), Duration::ZERO);
        assert!(Instant::now().checked_add(seconds(i64::MAX)).is_some());
    }
}
