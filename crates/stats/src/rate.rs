//! How fast a cgroup uses the CPU, from one reading to the next.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// Over less time than this, a rate says more about the scheduler than about the work.
const SHORTEST_SPAN: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct Rate(Mutex<Option<Mark>>);

#[derive(Debug, Clone, Copy)]
struct Mark {
    time: Instant,
    total: u64,
    nano_cores: u64,
}

impl Rate {
    /// Billionths of a core, given the `total` of nanoseconds at `time`. The first rate is over the whole `age`.
    pub fn update(&self, time: Instant, total: u64, age: Duration) -> u64 {
        let mut last = self.0.lock();
        let (used, span) = match *last {
            Some(last) if time.saturating_duration_since(last.time) < SHORTEST_SPAN => return last.nano_cores,
            Some(last) => (total.saturating_sub(last.total), time - last.time),
            None => (total, age.max(SHORTEST_SPAN)),
        };
        let nano_cores = (u128::from(used) * 1_000_000_000 / span.as_nanos()).try_into().unwrap_or(u64::MAX);
        *last = Some(Mark { time, total, nano_cores });
        nano_cores
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_spans_the_time_since_the_last_one_but_at_least_a_second() {
        let (rate, start) = (Rate::default(), Instant::now());
        for (milliseconds, total, expected) in [(0, 1000, 100), (500, 5000, 100), (2000, 5000, 2000), (4000, 7, 0)] {
            let time = start + Duration::from_millis(milliseconds);
            assert_eq!(rate.update(time, total, Duration::from_secs(10)), expected, "at {milliseconds} ms");
        }
    }
}
