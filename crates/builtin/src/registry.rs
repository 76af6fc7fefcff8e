//! The sandboxes or the containers of the node, found by id or by pod without a look at the others.

use std::{collections::BTreeMap, sync::Arc};

use ferrolet_cri::POD_UID;
use parking_lot::Mutex;

type Labels = BTreeMap<String, String>;

pub struct Registry<T>(Mutex<Indexes<T>>);

struct Indexes<T> {
    by_id: BTreeMap<String, Arc<T>>,
    by_pod: BTreeMap<String, Vec<Arc<T>>>,
}

impl<T> Default for Registry<T> {
    fn default() -> Self {
        Self(Mutex::new(Indexes { by_id: BTreeMap::new(), by_pod: BTreeMap::new() }))
    }
}

impl<T> Registry<T> {
    pub fn get(&self, id: &str) -> Option<Arc<T>> {
        self.0.lock().by_id.get(id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.0.lock().by_id.values().cloned().collect()
    }

    /// Those of the pod that `labels` name, or all if they name none.
    pub fn near(&self, labels: &Labels) -> Vec<Arc<T>> {
        let Some(pod) = labels.get(POD_UID) else { return self.all() };
        self.0.lock().by_pod.get(pod).cloned().unwrap_or_default()
    }

    /// Each id is added once.
    pub fn add(&self, id: &str, labels: &Labels, item: Arc<T>) {
        let mut indexes = self.0.lock();
        if let Some(pod) = labels.get(POD_UID) {
            indexes.by_pod.entry(pod.clone()).or_default().push(item.clone());
        }
        indexes.by_id.insert(id.to_owned(), item);
    }

    pub fn remove(&self, id: &str, labels: &Labels) {
        let Indexes { by_id, by_pod } = &mut *self.0.lock();
        let Some((item, pod)) = by_id.remove(id).zip(labels.get(POD_UID)) else { return };
        if let Some(items) = by_pod.get_mut(pod) {
            items.retain(|other| !Arc::ptr_eq(other, &item));
            if items.is_empty() {
                by_pod.remove(pod);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_finds_only_its_own_and_leaves_nothing_behind() {
        let registry = Registry::default();
        let of = |pod: &str| Labels::from([(POD_UID.into(), pod.into())]);
        let entries = [("a", of("one")), ("b", of("two")), ("c", of("one")), ("nameless", Labels::new())];
        for (id, labels) in &entries {
            registry.add(id, labels, Arc::new(*id));
        }
        let near = |labels: Labels| registry.near(&labels).iter().map(|id| **id).collect::<Vec<_>>();
        assert_eq!(near(of("one")), ["a", "c"]);
        assert_eq!(near(of("three")), [""; 0]);
        assert_eq!(near(Labels::new()), ["a", "b", "c", "nameless"]);

        registry.remove("a", &of("one"));
        assert_eq!((near(of("one")), registry.get("a")), (vec!["c"], None));
        entries.iter().for_each(|(id, labels)| registry.remove(id, labels));
        assert!(registry.all().is_empty() && registry.0.lock().by_pod.is_empty());
    }
}
