//! When probes run, and what their results add up to. Times are ages of the container, so that the schedule survives
//! a restart of the agent.

use std::time::Duration;

use ferrolet_backend::{
    ProbeKind, Timestamp,
    api::{Container, Probe},
};

use crate::time::seconds;

/// Network probes are put off to multiples of this, so that one wake-up serves many. It divides every period.
const BEAT_NANOSECONDS: i32 = 100_000_000;

/// A container's probe of one kind.
pub fn probe_of(container: &Container, kind: ProbeKind) -> Option<&Probe> {
    match kind {
        ProbeKind::Startup => container.startup_probe.as_ref(),
        ProbeKind::Liveness => container.liveness_probe.as_ref(),
        ProbeKind::Readiness => container.readiness_probe.as_ref(),
    }
}

/// How much later than its schedule each attempt at `probe` comes, in a container that started at this time. Commands
/// are costly for the runtime, and stay spread out.
pub fn lag(probe: &Probe, started: Timestamp) -> Duration {
    let to_beat = (-started.subsec_nanosecond()).rem_euclid(BEAT_NANOSECONDS);
    if probe.exec.is_some() { Duration::ZERO } else { Duration::new(0, to_beat.unsigned_abs()) }
}

/// The timing and thresholds of one probe.
#[derive(Debug, Clone, Copy)]
pub struct Schedule {
    /// No probe runs at a lower age.
    pub initial_delay: Duration,
    /// The time between probes that count.
    pub period: Duration,
    successes: u32,
    failures: u32,
}

impl Schedule {
    /// The schedule of `probe`, with the API's defaults.
    pub fn of(probe: &Probe) -> Self {
        let positive = |value: Option<i32>, default| {
            value.and_then(|value| u32::try_from(value).ok()).filter(|value| *value > 0).unwrap_or(default)
        };
        Self {
            initial_delay: seconds(probe.initial_delay_seconds.unwrap_or(0)),
            period: seconds(positive(probe.period_seconds, 10)),
            successes: positive(probe.success_threshold, 1),
            failures: positive(probe.failure_threshold, 3),
        }
    }

    /// The age at which the next probe that counts is due. The kubelet's ticker starts just before the container, so
    /// its probes fall near multiples of the period; counting a failure any sooner would kill what it lets live.
    pub fn next_after(self, age: Duration) -> Duration {
        let passed = age.max(self.initial_delay).as_secs() / self.period.as_secs();
        Duration::from_secs((passed + 1) * self.period.as_secs())
    }

    /// Whether a probe ahead of its time can settle anything.
    pub fn allows_early(self) -> bool {
        self.successes == 1
    }

    /// How long to wait between bare connects to a port that is still closed: a fiftieth of the time waited so far.
    pub fn connect_pause(self, age: Duration) -> Duration {
        (age.saturating_sub(self.initial_delay) / 50).clamp(Duration::from_millis(10), self.period)
    }
}

/// Equal results in a row.
#[derive(Debug, Default)]
pub struct Streak {
    passing: bool,
    length: u32,
}

impl Streak {
    /// Adds a result, and gives the verdict if its threshold is reached.
    pub fn add(&mut self, passed: bool, schedule: Schedule) -> Option<bool> {
        self.length = if passed == self.passing { self.length.saturating_add(1) } else { 1 };
        self.passing = passed;
        (self.length >= if passed { schedule.successes } else { schedule.failures }).then_some(passed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn schedule(delay: i32, period: i32) -> Schedule {
        Schedule::of(&Probe { initial_delay_seconds: Some(delay), period_seconds: Some(period), ..Probe::default() })
    }

    #[test]
    fn probes_fall_on_multiples_of_the_period_after_the_delay() {
        for (delay, period, age_ms, due) in
            [(0, 10, 0, 10), (15, 10, 0, 20), (10, 10, 0, 20), (0, 10, 10_001, 20), (0, 1, 3_500, 4), (0, 0, 0, 10)]
        {
            let next = schedule(delay, period).next_after(Duration::from_millis(age_ms));
            assert_eq!(next, Duration::from_secs(due), "delay {delay}, period {period}, age {age_ms} ms");
        }
    }

    #[test]
    fn only_network_probes_wait_for_the_beat() {
        let command = Probe { exec: Some(Default::default()), ..Probe::default() };
        for (started_ms, lag_ms) in [(7_000, 0), (7_001, 99), (7_250, 50), (7_999, 1)] {
            let started = Timestamp::from_millisecond(started_ms).unwrap();
            assert_eq!(lag(&Probe::default(), started), Duration::from_millis(lag_ms));
            assert_eq!(lag(&command, started), Duration::ZERO);
        }
    }

    #[test]
    fn only_results_in_a_row_count() {
        let mut streak = Streak::default();
        let verdicts = [false, false, true, false, false, false].map(|passed| streak.add(passed, schedule(0, 1)));
        assert_eq!(verdicts, [None, None, Some(true), None, None, Some(false)]);
    }
}
