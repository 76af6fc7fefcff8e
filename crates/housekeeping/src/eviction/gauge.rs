//! Turns one resource's readings into its pressure condition and the next step to take. It does no I/O.
//!
//! The condition rises at once and falls only after a calm spell. One remedy is under way at a time, and each needs a
//! reading that was taken after the last had its effect.

use std::time::Duration;

use ferrolet_formats::Quantity;
use ferrolet_linux::pressure::{Readings, Resource, Signal};
use tokio::time::Instant;

use super::PERIOD;

/// Runtimes give back the space of what they have removed in the background.
const DISK_SETTLING: Duration = Duration::from_secs(5);
/// The kernel takes a moment over the last charges of a removed cgroup.
const KERNEL_SETTLING: Duration = Duration::from_millis(100);

/// An amount of a resource.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Level {
    /// So many bytes, inodes or process ids.
    Amount(Quantity),
    /// This part of the capacity, from 0 to 1.
    Share(f64),
}

impl Level {
    #[expect(clippy::cast_possible_truncation, reason = "a share of an i64 is no larger than it")]
    fn of(self, capacity: i64) -> Quantity {
        match self {
            Self::Amount(amount) => amount,
            Self::Share(share) => Quantity::binary((capacity as f64 * share) as i64),
        }
    }
}

/// The least that must be left of something.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Threshold {
    /// What is measured.
    pub signal: Signal,
    /// There is pressure below this.
    pub minimum: Level,
    /// How long the signal must stay below before a pod is evicted; `None` for a hard threshold.
    pub patience: Option<Duration>,
    /// How far above the minimum the signal must come back once evictions have begun.
    pub min_reclaim: Option<Level>,
}

/// A threshold that calls for a remedy.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Breach {
    pub signal: Signal,
    pub hard: bool,
    pub minimum: Quantity,
    pub available: i64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Step {
    /// Free what no pod needs.
    Reclaim(Breach),
    /// Evict one pod.
    Evict(Breach),
    /// Cut the grace period of the pod that is leaving to that of a hard eviction.
    Hasten,
    /// Kill the pod that is leaving. Half of the memory that was left has gone since, so it would be too late.
    Kill,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Phase {
    /// Nothing is under way. Readings from before this time do not show what the last remedy did.
    Ready {
        from: Option<Instant>,
    },
    Reclaiming(Signal),
    Evicting(Breach),
    Killing,
}

#[derive(Debug)]
struct Tracked {
    threshold: Threshold,
    /// The amount below which the last reading would have crossed it.
    floor: i64,
    crossed_since: Option<Instant>,
    breach: Option<Breach>,
}

#[derive(Debug)]
pub struct Gauge {
    resource: Resource,
    tracked: Vec<Tracked>,
    calm: Duration,
    last_read: Option<Instant>,
    /// When a threshold was last crossed, for as long as the condition holds.
    last_crossed: Option<Instant>,
    phase: Phase,
    /// What the last remedy was for, if it was a reclaim. The next for that signal is an eviction; another signal may be
    /// of another disk, which has garbage of its own.
    reclaimed: Option<Signal>,
}

impl Gauge {
    /// `shown_at` is when the condition was found set by an earlier agent.
    pub fn new(resource: Resource, thresholds: Vec<Threshold>, calm: Duration, shown_at: Option<Instant>) -> Self {
        let track = |threshold| Tracked { threshold, floor: 0, crossed_since: None, breach: None };
        let (tracked, phase) = (thresholds.into_iter().map(track).collect(), Phase::Ready { from: None });
        Self { resource, tracked, calm, last_read: None, last_crossed: shown_at, phase, reclaimed: None }
    }

    pub fn pressure(&self) -> bool {
        self.last_crossed.is_some()
    }

    /// Whether no reading can ever change anything.
    pub fn is_spent(&self) -> bool {
        self.tracked.is_empty() && !self.pressure()
    }

    /// Takes in readings that were begun at `time`. Whoever is given a reclaim or an eviction reports its end.
    pub fn observe(&mut self, readings: &Readings, time: Instant) -> Option<Step> {
        if self.last_read.is_some_and(|last| time < last) {
            return None;
        }
        self.last_read = Some(time);
        self.tracked.iter_mut().for_each(|tracked| tracked.update(readings, time));
        self.last_crossed = match self.tracked.iter().any(|tracked| tracked.crossed_since.is_some()) {
            true => self.last_crossed.max(Some(time)),
            false => self.last_crossed.filter(|last| time.duration_since(*last) < self.calm),
        };

        let fresh =
            self.tracked.iter().filter_map(|tracked| tracked.breach).filter(|it| readings.of(it.signal).is_some());
        let worst = fresh.min_by_key(|breach| !breach.hard);
        let exhausted = self
            .last_margin()
            .is_some_and(|(signal, floor)| readings.of(signal).is_some_and(|supply| supply.available < floor));
        let (phase, step) = match (self.phase, worst) {
            (Phase::Ready { .. }, None) => {
                self.reclaimed = None;
                return None;
            }
            (Phase::Ready { from }, Some(breach)) if from.is_none_or(|from| time >= from) => {
                match self.resource == Resource::Disk && self.reclaimed != Some(breach.signal) {
                    true => (Phase::Reclaiming(breach.signal), Step::Reclaim(breach)),
                    false => (Phase::Evicting(breach), Step::Evict(breach)),
                }
            }
            (Phase::Evicting(cause), Some(breach)) if breach.hard && !cause.hard => {
                (Phase::Evicting(breach), Step::Hasten)
            }
            (Phase::Evicting(_), _) if exhausted => (Phase::Killing, Step::Kill),
            _ => return None,
        };
        self.phase = phase;
        Some(step)
    }

    /// The remedy has ended.
    pub fn remedied(&mut self, now: Instant) {
        self.rest(now + if self.resource == Resource::Disk { DISK_SETTLING } else { KERNEL_SETTLING });
    }

    /// There was no pod to evict.
    pub fn found_no_victim(&mut self, now: Instant) {
        self.rest(now + PERIOD);
    }

    fn rest(&mut self, until: Instant) {
        self.reclaimed = if let Phase::Reclaiming(signal) = self.phase { Some(signal) } else { None };
        self.phase = Phase::Ready { from: Some(until) };
    }

    /// When a reading could lead somewhere even if nothing has changed.
    pub fn deadline(&self) -> Option<Instant> {
        let patience = self.tracked.iter().map(|it| it.crossed_since?.checked_add(it.threshold.patience?));
        let crossed = self.tracked.iter().any(|tracked| tracked.crossed_since.is_some());
        let calm = self.last_crossed.filter(|_| !crossed).and_then(|last| last.checked_add(self.calm));
        let rested = if let Phase::Ready { from } = self.phase { from } else { None };
        patience.chain([calm, rested]).flatten().filter(|time| Some(*time) > self.last_read).min()
    }

    /// For each signal, the next amount below which there is more to do. No reading is below zero, although pods can
    /// use more than their share, which would ring an alarm at zero again and again.
    pub fn floors(&self) -> Vec<(Signal, i64)> {
        let uncrossed = self.tracked.iter().filter(|tracked| tracked.crossed_since.is_none());
        let mut floors: Vec<_> =
            uncrossed.map(|it| (it.threshold.signal, it.floor)).chain(self.last_margin()).collect();
        floors.retain(|(_, floor)| *floor > 0);
        floors.sort_by_key(|(signal, floor)| (*signal, -floor));
        floors.dedup_by_key(|(signal, _)| *signal);
        floors
    }

    fn last_margin(&self) -> Option<(Signal, i64)> {
        match self.phase {
            Phase::Evicting(cause) if cause.hard && self.resource == Resource::Memory => {
                Some((cause.signal, cause.available / 2))
            }
            _ => None,
        }
    }
}

impl Tracked {
    /// A signal without a reading stays as it was.
    fn update(&mut self, readings: &Readings, time: Instant) {
        let Threshold { signal, minimum, patience, min_reclaim } = self.threshold;
        let Some(supply) = readings.of(signal) else { return };
        let minimum = minimum.of(supply.capacity);
        let extra = min_reclaim.filter(|_| self.breach.is_some()).map_or(0, |level| level.of(supply.capacity).value());
        self.floor = minimum.value().saturating_add(extra);
        self.crossed_since = (supply.available < self.floor).then(|| self.crossed_since.unwrap_or(time));
        let due = self.crossed_since.is_some_and(|since| time - since >= patience.unwrap_or_default());
        self.breach = due.then_some(Breach { signal, hard: patience.is_none(), minimum, available: supply.available });
    }
}

#[cfg(test)]
mod tests {
    use ferrolet_linux::machine::Supply;
    use proptest::prelude::*;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn hard(signal: Signal, minimum: i64) -> Threshold {
        Threshold { signal, minimum: Level::Amount(Quantity::decimal(minimum)), patience: None, min_reclaim: None }
    }

    fn soft(minimum: i64, seconds: u32) -> Threshold {
        Threshold { patience: Some(seconds * SECOND), ..hard(Signal::Memory, minimum) }
    }

    fn reading(signal: Signal, available: Option<i64>) -> Readings {
        let supplies = available.map(|available| (signal, Supply { capacity: 1000, available }));
        Readings { supplies: supplies.into_iter().collect(), images_apart: false }
    }

    /// Plays `second:available` readings (`?` for a missing one) and `second:done`, with a calm spell of 30 s. Each
    /// reading gives `+` or `-` for the condition, and the step.
    fn play(thresholds: &[Threshold], shown: bool, script: &str) -> String {
        let (start, signal) = (Instant::now(), thresholds[0].signal);
        let mut gauge = Gauge::new(signal.resource(), thresholds.into(), 30 * SECOND, shown.then_some(start));
        let outcomes = script.split(' ').filter_map(|line| {
            let (second, what) = line.split_once(':').unwrap();
            let time = start + second.parse::<u32>().unwrap() * SECOND;
            if what == "done" {
                gauge.remedied(time);
                return None;
            }
            let step = match gauge.observe(&reading(signal, what.parse().ok()), time) {
                None => "",
                Some(Step::Reclaim(_)) => "reclaim",
                Some(Step::Evict(Breach { hard: true, .. })) => "hard",
                Some(Step::Evict(_)) => "soft",
                Some(Step::Hasten) => "hasten",
                Some(Step::Kill) => "kill",
            };
            Some(format!("{}{step}", if gauge.pressure() { '+' } else { '-' }))
        });
        outcomes.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn readings_lead_to_conditions_and_steps() {
        let (memory, disk) = (hard(Signal::Memory, 100), hard(Signal::NodeBytes, 100));
        let share = Threshold { minimum: Level::Share(0.25), ..hard(Signal::Pids, 0) };
        let thorough = Threshold { min_reclaim: Some(Level::Share(0.1)), ..memory };
        for (what, thresholds, script, expected) in [
            ("calm spell", &[memory][..], "0:100 10:99 11:done 20:500 39:500 40:500", "- +hard + + -"),
            ("share", &[share], "0:250 1:249 2:10", "- +hard +"),
            ("one at a time", &[memory], "0:99 1:99 5:done 5:99 6:99", "+hard + + +hard"),
            ("late reading", &[memory], "10:500 5:99", "- -"),
            ("missing reading", &[memory], "0:99 1:done 60:? 70:99", "+hard + +hard"),
            ("patience", &[soft(200, 20)], "0:199 19:199 20:199", "+ + +soft"),
            ("patience starts again", &[soft(200, 20)], "0:199 10:200 11:199 30:199 31:199", "+ + + + +soft"),
            ("hard wins", &[soft(200, 0), memory], "0:99", "+hard"),
            ("escalation", &[soft(200, 0), memory], "0:199 1:100 2:90 3:45 4:44 5:1", "+soft + +hasten + +kill +"),
            ("minimum reclaim", &[thorough], "0:150 1:99 2:done 3:199 4:done 5:200 6:150", "- +hard +hard + +"),
            ("reclaim suffices", &[disk], "0:99 1:done 6:500 10:99", "+reclaim + +reclaim"),
            ("reclaim first", &[disk], "0:99 1:done 5:99 6:99 7:1 8:done 13:99", "+reclaim + +hard + +reclaim"),
        ] {
            assert_eq!(play(thresholds, false, script), expected, "{what}");
        }
    }

    #[test]
    fn each_disk_is_reclaimed_before_a_pod_goes_for_it() {
        let (start, disks) = (Instant::now(), [Signal::NodeBytes, Signal::ImageBytes]);
        let mut gauge = Gauge::new(Resource::Disk, disks.map(|disk| hard(disk, 100)).into(), 30 * SECOND, None);
        let steps = [(0, [99, 99]), (5, [500, 99]), (10, [500, 99])].map(|(second, left)| {
            let supplies = disks.into_iter().zip(left.map(|available| Supply { capacity: 1000, available })).collect();
            let step = gauge.observe(&Readings { supplies, images_apart: true }, start + second * SECOND);
            gauge.remedied(start + second * SECOND);
            match step {
                Some(Step::Reclaim(breach)) => ("reclaim", breach.signal),
                Some(Step::Evict(breach)) => ("evict", breach.signal),
                other => panic!("{other:?} at {second}s"),
            }
        });
        assert_eq!(steps, [("reclaim", disks[0]), ("reclaim", disks[1]), ("evict", disks[1])]);
    }

    #[test]
    fn with_nothing_left_there_is_no_level_to_wait_for() {
        let mut gauge = Gauge::new(Resource::Memory, vec![hard(Signal::PodsMemory, 100)], 30 * SECOND, None);
        assert!(gauge.observe(&reading(Signal::PodsMemory, Some(0)), Instant::now()).is_some());
        assert_eq!(gauge.floors(), []);
    }

    #[test]
    fn a_condition_that_was_shown_holds_and_evicts_nobody() {
        assert_eq!(play(&[hard(Signal::Memory, 100)], true, "0:500 29:500 30:500"), "+ + -");
    }

    #[test]
    fn the_next_reading_is_asked_for_by_time_and_by_level() {
        let (start, memory) = (Instant::now(), Signal::Memory);
        let mut gauge = Gauge::new(Resource::Memory, vec![hard(memory, 100), soft(200, 7)], 30 * SECOND, None);
        for (second, available, deadline, floor) in
            [(0, 500, None, 200), (1, 150, Some(8), 100), (2, 500, Some(31), 200), (3, 80, Some(10), 40)]
        {
            gauge.observe(&reading(memory, Some(available)), start + second * SECOND);
            assert_eq!(gauge.deadline(), deadline.map(|second: u32| start + second * SECOND), "at {second}s");
            assert_eq!(gauge.floors(), [(memory, floor)], "at {second}s");
        }
    }

    /// Seconds since the last reading arrived, how late this one is, and its error unless it is missing.
    fn noisy_readings() -> impl Strategy<Value = Vec<(u32, u32, Option<i64>)>> {
        prop::collection::vec((0..12_u32, 0..15_u32, prop::option::weighted(0.8, -20..=20_i64)), 1..120)
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_condition_never_falls_within_the_calm_spell(readings in noisy_readings(), shown: bool) {
            let (mut now, calm) = (Instant::now() + 20 * SECOND, 30 * SECOND);
            let mut rose = shown.then_some(now);
            let mut gauge = Gauge::new(Resource::Memory, vec![hard(Signal::Memory, 100)], calm, rose);
            for (gap, delay, error) in readings {
                now += gap * SECOND;
                let time = now - delay * SECOND;
                gauge.observe(&reading(Signal::Memory, error.map(|error| 115 + error)), time);
                if gauge.pressure() {
                    rose.get_or_insert(time);
                } else if let Some(rose) = rose.take() {
                    prop_assert!(now - rose >= calm);
                }
            }
        }

        /// Each victim frees 50, three seconds after it is chosen. Late readings show the amount of their time.
        #[test]
        fn no_more_pods_go_than_the_shortage_and_the_noise_call_for(readings in noisy_readings(), left in 0..400_i64) {
            let mut gauge = Gauge::new(Resource::Memory, vec![hard(Signal::Memory, 300)], 30 * SECOND, None);
            let (mut now, mut ends, mut leaving) = (Instant::now() + 20 * SECOND, Vec::new(), None);
            for (gap, delay, error) in readings {
                now += gap * SECOND;
                if let Some(end) = leaving.take_if(|end| *end <= now) {
                    gauge.remedied(end);
                    ends.push(end);
                }
                let time = now - delay * SECOND;
                let available = left + ends.iter().filter(|end| **end <= time).map(|_| 50).sum::<i64>();
                let step = gauge.observe(&reading(Signal::Memory, error.map(|error| available + error)), time);
                if let Some(Step::Evict(_)) = step {
                    prop_assert!(leaving.replace(now + 3 * SECOND).is_none());
                    prop_assert!(left + ends.iter().map(|_| 50).sum::<i64>() < 300 + 20, "a needless victim");
                }
            }
        }
    }
}
