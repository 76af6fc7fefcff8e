//! Remembered verdicts. Questions are kept only as hashes, so no token stays in memory.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use ring::digest::{SHA256, digest};
use tokio::time::Instant;

const CAPACITY: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key([u8; 32]);

impl Key {
    pub fn of(question: &str) -> Self {
        let mut key = [0; 32];
        key.copy_from_slice(digest(&SHA256, question.as_bytes()).as_ref());
        Self(key)
    }
}

#[derive(Default)]
pub(super) struct Cache<T>(Mutex<BTreeMap<Key, (Instant, T)>>);

impl<T: Clone> Cache<T> {
    pub fn get(&self, key: Key) -> Option<T> {
        self.0.lock().get(&key).filter(|(expiry, _)| *expiry > Instant::now()).map(|(_, verdict)| verdict.clone())
    }

    /// When the cache is full, the verdict nearest its end goes. Refusals live shortest, so a flood of them
    /// mostly displaces itself.
    pub fn put(&self, key: Key, verdict: T, lifetime: Duration) {
        let now = Instant::now();
        let mut entries = self.0.lock();
        entries.retain(|_, (expiry, _)| *expiry > now);
        if entries.len() >= CAPACITY
            && let Some((&nearest, _)) = entries.iter().min_by_key(|(_, (expiry, _))| *expiry)
        {
            entries.remove(&nearest);
        }
        entries.extend(now.checked_add(lifetime).map(|expiry| (key, (expiry, verdict))));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn verdicts_expire_and_a_flood_spares_the_long_lived() {
        let cache = Cache::default();
        cache.put(Key::of("good"), true, Duration::from_secs(120));
        for flood in 0..CAPACITY + 10 {
            cache.put(Key::of(&flood.to_string()), false, Duration::from_secs(10));
        }
        assert_eq!(cache.0.lock().len(), CAPACITY);
        tokio::time::advance(Duration::from_secs(119)).await;
        assert_eq!(cache.get(Key::of("good")), Some(true));
        tokio::time::advance(Duration::from_secs(1)).await;
        assert_eq!(cache.get(Key::of("good")), None);
    }
}
