//! How soon to look again at a log that is growing.

use std::time::Duration;

use super::LogPolicy;

pub const SHORTEST: Duration = Duration::from_millis(10);
const LONGEST: Duration = Duration::from_secs(1);
/// A quiet log that suddenly takes this many bytes a second passes its limit by no more than half.
const SUDDEN_RATE: f64 = (16 << 20) as f64;

/// The pause for a log of `size` bytes that has grown by `growth` in `elapsed`.
pub fn pause(policy: &LogPolicy, size: u64, growth: u64, elapsed: Duration) -> Duration {
    let room = policy.max_bytes.saturating_sub(size) as f64;
    let rate = growth.max(1) as f64 / elapsed.max(SHORTEST).as_secs_f64();
    let seconds = (room / rate).min((room + policy.max_bytes as f64 / 2.0) / SUDDEN_RATE.max(2.0 * rate));
    Duration::from_secs_f64(seconds.min(LONGEST.as_secs_f64())).min(policy.longest_pause).max(SHORTEST)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const POLICY: LogPolicy = LogPolicy { max_bytes: 8 << 20, max_files: 5, longest_pause: Duration::from_secs(10) };

    #[test]
    fn the_faster_a_log_fills_the_sooner_it_is_looked_at() {
        for (size, growth, millis) in
            [(0, 100, 750), (4 << 20, 100, 500), (4 << 20, 32 << 20, 125), (7 << 20, 8 << 20, 125), (8 << 20, 1, 10)]
        {
            assert_eq!(pause(&POLICY, size, growth, Duration::from_secs(1)).as_millis(), millis, "{size} {growth}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_log_whose_rate_at_most_doubles_is_caught_within_half_its_limit(
            size in 0..8_u64 << 20, rate in 1..100_u64 << 20, factor in 0.0..2.0,
        ) {
            let waited = pause(&POLICY, size, rate, Duration::from_secs(1)).as_secs_f64();
            prop_assert!(size as f64 + waited * rate as f64 * factor <= 1.5 * POLICY.max_bytes as f64);
        }
    }
}
