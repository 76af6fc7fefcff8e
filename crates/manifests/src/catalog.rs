//! Which of a source's manifests run, and under which UIDs.
//!
//! Each pass starts from everything that the source holds now. Its methods block, on the store.

use std::collections::BTreeSet;
use std::sync::Arc;

use ferrolet_backend::{PodExt, SEEN_ANNOTATION, SOURCE_ANNOTATION};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;

use crate::manifest::{Contents, Manifest};
use crate::store::{Record, Store};
use crate::{Host, Preview, Source};

/// What one file or URL holds now.
#[derive(Debug)]
pub(crate) struct Reading {
    /// The file's path, or the URL.
    pub origin: String,
    /// When it last changed, if that is known.
    pub changed: Option<Timestamp>,
    pub outcome: Outcome,
}

#[derive(Debug)]
pub(crate) enum Outcome {
    Good(Contents),
    /// Its last good version stays.
    Bad(String),
    /// It is being written, so its last good version stays for now.
    Unsettled,
    /// An editor's or a person's backup, which never runs.
    Copy(Vec<Manifest>),
}

#[derive(Clone)]
struct Entry {
    record: Record,
    pod: Arc<Pod>,
}

pub(crate) struct Catalog {
    source: Source,
    host: Host,
    store: Store,
    entries: Vec<Entry>,
    is_saved: bool,
    /// The pods that were last given out.
    announced: Option<Vec<Arc<Pod>>>,
    /// What was wrong at the last pass, so that each thing is logged once.
    problems: BTreeSet<String>,
}

impl Catalog {
    pub(crate) fn open(source: Source, host: Host) -> Self {
        let stored = Store::new(&host, source).load().inspect_err(|error| tracing::warn!("static pods: {error}"));
        Self::new(source, host, stored.unwrap_or_default())
    }

    pub(crate) fn preview(source: Source, host: Host, readings: Result<Vec<Reading>, String>) -> Preview {
        let stored = Store::new(&host, source).read().unwrap_or_default();
        let (catalog, mut problems) = (Self::new(source, host, stored), BTreeSet::new());
        let readings = match readings {
            Ok(readings) => readings,
            Err(problem) => return Preview { problems: vec![problem], ..Preview::default() },
        };
        let pods: Vec<_> = catalog.choose(&readings, &mut problems).into_iter().map(|entry| entry.pod).collect();
        let manifests = readings.iter().flat_map(|reading| match &reading.outcome {
            Outcome::Good(contents) => &contents.manifests[..],
            _ => &[],
        });
        let own: BTreeSet<_> = manifests.map(|manifest| manifest.hash(source, catalog.node_name())).collect();
        let with_own_uid = pods.iter().filter(|pod| own.contains(pod.uid())).cloned().collect();
        Preview { pods, with_own_uid, problems: problems.into_iter().collect() }
    }

    fn new(source: Source, mut host: Host, stored: Vec<(Record, Manifest)>) -> Self {
        let store = Store::new(&host, source);
        let entry = |(record, manifest): (Record, Manifest)| Entry {
            pod: manifest.pod_with(&record.uid, &now()).into(),
            record,
        };
        let entries = stored.into_iter().map(entry).collect();
        host.running
            .retain(|sandbox| sandbox.annotations.get(SOURCE_ANNOTATION).is_some_and(|name| name == source.name()));
        Self { source, host, store, entries, is_saved: true, announced: None, problems: BTreeSet::new() }
    }

    pub(crate) fn node_name(&self) -> &str {
        &self.host.node_name
    }

    #[cfg(test)]
    pub(crate) fn problems(&self) -> Vec<&str> {
        self.problems.iter().map(String::as_str).collect()
    }

    /// Takes in all that the source holds, or why it could not be read. Gives the pods if they are news.
    pub(crate) fn update(&mut self, readings: Result<Vec<Reading>, String>) -> Option<Vec<Arc<Pod>>> {
        let mut problems = BTreeSet::new();
        // A source that has never been heard is not an empty one.
        let is_known = readings.is_ok() || !self.entries.is_empty();
        match readings {
            Ok(readings) => {
                let entries = self.choose(&readings, &mut problems);
                self.is_saved &= entries.iter().map(|e| &e.record).eq(self.entries.iter().map(|e| &e.record));
                self.entries = entries;
                self.host.running = Vec::new();
            }
            Err(problem) => problems.extend([problem]),
        }
        if !self.is_saved {
            let saved = self.store.save(self.entries.iter().map(|entry| entry.record.clone()).collect());
            self.is_saved = saved.is_ok();
            problems.extend(saved.err());
        }
        problems.difference(&self.problems).for_each(|problem| tracing::warn!("static pods: {problem}"));
        self.problems = problems;

        let pods: Vec<_> = self.entries.iter().map(|entry| entry.pod.clone()).collect();
        (is_known && self.announced.as_ref() != Some(&pods)).then(|| self.announced.insert(pods).clone())
    }

    /// Of origins that declare the same pod, the one that has it keeps it; otherwise the first of `readings` wins.
    fn choose(&self, readings: &[Reading], problems: &mut BTreeSet<String>) -> Vec<Entry> {
        let mut candidates = Vec::new();
        for reading in readings {
            let mut report = |problem: &str| {
                problems.insert(format!("{}: {problem}", reading.origin));
            };
            let last_good: Vec<_> =
                self.entries.iter().filter(|e| e.record.origin == reading.origin).cloned().collect();
            match &reading.outcome {
                Outcome::Good(contents) => {
                    contents.warnings.iter().for_each(|warning| report(warning));
                    candidates
                        .extend(contents.manifests.iter().map(|manifest| self.entry(manifest, reading, readings)));
                }
                Outcome::Bad(cause) => {
                    report(&format!(
                        "{cause}{}",
                        if last_good.is_empty() { "" } else { "; the last good version stays" }
                    ));
                    candidates.extend(last_good);
                }
                Outcome::Unsettled => candidates.extend(last_good),
                Outcome::Copy(_) => report("skipped, as its name is that of a backup copy"),
            }
        }
        let is_incumbent =
            |new: &Entry| self.current(&new.pod).is_some_and(|old| old.record.origin == new.record.origin);
        candidates.sort_by_cached_key(|candidate| !is_incumbent(candidate));

        let mut chosen: Vec<Entry> = Vec::new();
        for Entry { record, pod } in candidates {
            match chosen.iter().find(|winner| name_of(&winner.pod) == name_of(&pod) || winner.pod.uid() == pod.uid()) {
                None => chosen.push(Entry { record, pod }),
                Some(winner) => {
                    let (loser, winner) = (record.origin, &winner.record.origin);
                    let pod = format!("{}/{}", pod.namespace(), pod.name());
                    problems.insert(format!("{loser}: {pod} is skipped, as {winner} has a pod of that name or UID"));
                }
            }
        }
        chosen.sort_by(|a, b| name_of(&a.pod).cmp(&name_of(&b.pod)));
        chosen
    }

    fn current(&self, pod: &Pod) -> Option<&Entry> {
        self.entries.iter().find(|entry| name_of(&entry.pod) == name_of(pod))
    }

    /// A manifest's pod, under the UID that it runs with already if it has not changed.
    fn entry(&self, manifest: &Manifest, reading: &Reading, all: &[Reading]) -> Entry {
        let unchanged = self
            .current(&manifest.pod)
            .map(|entry| &entry.pod)
            .filter(|pod| manifest.pod_with(pod.uid(), pod.annotation(SEEN_ANNOTATION).unwrap_or_default()) == ***pod);
        let is_running = |pod: &Pod| self.host.running.iter().any(|sandbox| sandbox.uid == pod.uid());
        let pod = match (unchanged, self.inherited_uid(manifest, reading, all)) {
            (Some(pod), inherited) if inherited.is_none() || is_running(pod) => pod.clone(),
            (_, Some(uid)) => manifest.pod_with(uid, &now()).into(),
            (_, None) => manifest.pod_with(&manifest.hash(self.source, self.node_name()), &now()).into(),
        };
        let record =
            Record { origin: reading.origin.clone(), uid: pod.uid().to_owned(), manifest: manifest.json.clone() };
        Entry { record, pod }
    }

    /// The UID of a sandbox that another agent started from this manifest, going by the times.
    fn inherited_uid(&self, manifest: &Manifest, reading: &Reading, all: &[Reading]) -> Option<&str> {
        let changed = reading.changed?;
        let (_, uid) = (self.host.running.iter())
            .filter(|sandbox| (&*sandbox.namespace, &*sandbox.name) == name_of(&manifest.pod))
            // For a UID in the store, the stored manifest is better evidence.
            .filter(|sandbox| self.entries.iter().all(|entry| entry.record.uid != sandbox.uid))
            .filter_map(|sandbox| {
                Some((sandbox.annotations.get(SEEN_ANNOTATION)?.parse::<Timestamp>().ok()?, &sandbox.uid))
            })
            .filter(|(seen, _)| changed < *seen)
            .max()?;
        // The kubelet runs backup copies too, so with a different one about, the sandbox may not be this manifest's.
        let mut rivals = all.iter().flat_map(|other| match &other.outcome {
            Outcome::Good(Contents { manifests, .. }) | Outcome::Copy(manifests) => &manifests[..],
            Outcome::Bad(_) | Outcome::Unsettled => &[],
        });
        let is_in_doubt =
            rivals.any(|rival| name_of(&rival.pod) == name_of(&manifest.pod) && rival.pod != manifest.pod);
        (!is_in_doubt).then_some(uid)
    }
}

fn name_of(pod: &Pod) -> (&str, &str) {
    (pod.namespace(), pod.name())
}

/// The time as `kubernetes.io/config.seen` spells it.
fn now() -> String {
    format!("{:.9}", Timestamp::now())
}
