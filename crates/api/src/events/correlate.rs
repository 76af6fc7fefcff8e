//! Decides what becomes of each event: a new object, a higher count on an earlier one, or nothing. The rules are those of
//! client-go's `EventCorrelator`.

use std::{
    collections::HashMap,
    hash::{BuildHasher, Hash, RandomState},
    mem,
    time::Duration,
};

use jiff::Timestamp;
use tokio::time::Instant;

use super::Event;
use crate::limit::{Bucket, Rate};

/// What each object may cause, for each type of event.
const SPAM_LIMIT: Rate = Rate { interval: Duration::from_secs(300), burst: 25 };
/// Events that differ only in their message are combined from this many messages on, until they pause for the window.
const SIMILAR_MESSAGES: usize = 10;
const SIMILAR_WINDOW: Duration = Duration::from_secs(600);
/// Each cache remembers at least this many keys, and at most twice as many.
const REMEMBERED: usize = 1024;

/// The Event object that stands for a run of repeats.
#[derive(Clone, Copy)]
pub(super) struct Series {
    /// When the first one happened. No two series share a time, so it also names the object.
    pub began: Timestamp,
    pub count: u32,
}

impl Series {
    fn after(newest: &mut Timestamp, time: Timestamp) -> Self {
        *newest = time.max(newest.checked_add(Duration::from_nanos(1)).unwrap_or(time));
        Self { began: *newest, count: 0 }
    }
}

struct Similar {
    messages: Vec<u64>,
    last_seen: Instant,
}

/// Keys are keyed hashes, so the caches' size does not depend on the length of names and messages.
#[derive(Default)]
pub(super) struct Correlator {
    hasher: RandomState,
    budgets: Recent<Bucket>,
    similar: Recent<Similar>,
    series: Recent<Series>,
    newest_series: Timestamp,
}

impl Correlator {
    /// Counts `event`, rewording it if it is combined with others. None means that it is spam, and is only counted.
    pub fn admit(&mut self, event: &mut Event) -> Option<Series> {
        let subject = &event.subject;
        let budget_key = self.key((subject.kind, &subject.namespace, &subject.name, &subject.uid, event.severity));
        let similar_key = self.key((subject, event.severity, &event.reason));
        let mut key = self.key((similar_key, &event.message));
        if self.is_one_of_many(similar_key, key) {
            event.message.insert_str(0, "(combined from similar events): ");
            key = similar_key;
        }
        let series = self.series.entry(key, || Series::after(&mut self.newest_series, event.time));
        series.count = series.count.saturating_add(1);
        self.budgets.entry(budget_key, Bucket::full).take(SPAM_LIMIT).is_ok().then_some(*series)
    }

    /// Counts `event` into a series that its caller keeps.
    pub fn revise(&mut self, event: &Event, series: &mut Option<Series>) -> Series {
        let series = series.get_or_insert_with(|| Series::after(&mut self.newest_series, event.time));
        series.count = series.count.saturating_add(1);
        *series
    }

    fn is_one_of_many(&mut self, similar_key: u64, message: u64) -> bool {
        let now = Instant::now();
        let similar = self.similar.entry(similar_key, || Similar { messages: Vec::new(), last_seen: now });
        if now - mem::replace(&mut similar.last_seen, now) > SIMILAR_WINDOW {
            similar.messages.clear();
        }
        if !similar.messages.contains(&message) {
            similar.messages.push(message);
        }
        let many = similar.messages.len() >= SIMILAR_MESSAGES;
        if many {
            similar.messages.remove(0);
        }
        many
    }

    fn key(&self, parts: impl Hash) -> u64 {
        self.hasher.hash_one(parts)
    }
}

/// A map that forgets the keys that have gone unused for longest, a generation at a time.
struct Recent<V> {
    young: HashMap<u64, V>,
    old: HashMap<u64, V>,
}

impl<V> Default for Recent<V> {
    fn default() -> Self {
        Self { young: HashMap::new(), old: HashMap::new() }
    }
}

impl<V> Recent<V> {
    fn entry(&mut self, key: u64, new: impl FnOnce() -> V) -> &mut V {
        let survivor = self.old.remove(&key);
        if self.young.len() >= REMEMBERED && !self.young.contains_key(&key) {
            self.old = mem::take(&mut self.young);
        }
        self.young.entry(key).or_insert_with(|| survivor.unwrap_or_else(new))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cache_is_bounded_and_keeps_what_is_in_use() {
        let mut cache = Recent::default();
        for key in 1..=10_000 {
            *cache.entry(0, || 0) += 1;
            cache.entry(key, || 0);
        }
        assert_eq!(*cache.entry(0, || 0), 10_000);
        assert!(cache.young.len() + cache.old.len() <= 2 * REMEMBERED);
    }
}
