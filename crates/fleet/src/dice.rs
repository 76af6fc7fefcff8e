//! Chance that repeats. Each roll follows from the seed and from what it is about, never from the rolls before it.

use std::collections::HashMap;

use ferrolet_backend::{PodExt, api::Pod};
use ferrolet_formats::fnv1a32;
use parking_lot::Mutex;

pub struct Dice {
    seed: u64,
    generated: Mutex<Generated>,
}

/// A generated name differs from run to run, so such a pod is known by its prefix and its place among those with it.
#[derive(Default)]
struct Generated {
    /// By the hash of the prefix.
    counts: HashMap<u32, u32>,
    places: HashMap<Box<str>, u32>,
}

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self { seed, generated: Mutex::default() }
    }

    /// From 0 up to 1.
    pub fn roll(&self, about: &str) -> f64 {
        let mixed = fastrand::Rng::with_seed(self.seed).u64(..) ^ u64::from(fnv1a32(about.as_bytes()));
        fastrand::Rng::with_seed(fastrand::Rng::with_seed(mixed).u64(..)).f64()
    }

    /// A name for the pod that is the same in every run.
    pub fn name_of(&self, pod: &Pod) -> String {
        // A StatefulSet's pods have a prefix too, and the same names each time.
        let is_ordinal = pod.metadata.labels.iter().any(|it| it.contains_key("statefulset.kubernetes.io/pod-name"));
        let Some(prefix) = pod.metadata.generate_name.as_deref().filter(|_| !is_ordinal) else {
            return format!("{}/{}", pod.namespace(), pod.name());
        };
        let prefix = format!("{}/{prefix}", pod.namespace());
        let Generated { counts, places } = &mut *self.generated.lock();
        let place = places.entry(pod.uid().into()).or_insert_with(|| {
            let count = counts.entry(fnv1a32(prefix.as_bytes())).or_default();
            std::mem::replace(count, count.wrapping_add(1))
        });
        format!("{prefix}#{place}")
    }

    pub fn forget(&self, uid: &str) {
        self.generated.lock().places.remove(uid);
    }
}
