//! Static pods of several sources. A name belongs to one pod, because it has one mirror and one path to its logs.

use std::sync::Arc;

use ferrolet_backend::{PodExt, api::Pod};

/// What each source that has been heard declares, in the order in which they have a claim to a name.
pub(super) struct Declared(Vec<(&'static str, Option<Vec<Arc<Pod>>>)>);

impl Declared {
    pub fn new(sources: impl Iterator<Item = &'static str>) -> Self {
        Self(sources.map(|source| (source, None)).collect())
    }

    /// Takes all the pods of one source, and gives those that are to run, for it and each source that yields to it.
    pub fn update(&mut self, source: &str, pods: Vec<Arc<Pod>>) -> Vec<(&'static str, Vec<Arc<Pod>>)> {
        let Some(place) = self.0.iter().position(|(name, _)| *name == source) else { return Vec::new() };
        self.0[place].1 = Some(pods);
        let affected = self.0.iter().enumerate().skip(place);
        let wanted = affected.filter_map(|(place, (source, pods))| {
            let free = pods.as_ref()?.iter().filter(|pod| {
                let holder = self.holder_before(place, pod);
                if let Some(holder) = holder {
                    tracing::warn!(pod = %pod.to_ref(), source, holder, "a static pod is skipped, as another source has its name");
                }
                holder.is_none()
            });
            Some((*source, free.cloned().collect()))
        });
        wanted.collect()
    }

    fn holder_before(&self, place: usize, pod: &Pod) -> Option<&'static str> {
        let same_name = |other: &Arc<Pod>| (other.namespace(), other.name()) == (pod.namespace(), pod.name());
        self.0[..place].iter().find(|(_, pods)| pods.iter().flatten().any(same_name)).map(|(source, _)| *source)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_earlier_source_has_a_name_for_as_long_as_it_declares_it() {
        let named = |name: &&str| {
            let mut pod = Pod::default();
            pod.metadata.name = Some((*name).into());
            Arc::new(pod)
        };
        let mut declared = Declared::new(["file", "http"].into_iter());
        for (source, names, expected) in [
            ("file", &["a"][..], &["file: a"][..]),
            ("http", &["a", "b"], &["http: b"]),
            ("file", &["b"], &["file: b", "http: a"]),
            ("file", &[], &["file: ", "http: a b"]),
        ] {
            let wanted = declared.update(source, names.iter().map(named).collect());
            let shown = wanted.iter().map(|(source, pods)| {
                format!("{source}: {}", pods.iter().map(|pod| pod.name()).collect::<Vec<_>>().join(" "))
            });
            assert_eq!(shown.collect::<Vec<_>>(), expected, "{source} declares {names:?}");
        }
    }
}
