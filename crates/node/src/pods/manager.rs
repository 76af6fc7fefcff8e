//! Keeps one task for each pod that a source wants or the backend holds. It does no I/O for any single pod.
//!
//! Each source governs only its own pods, and one that has not been heard is not taken for empty.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use ferrolet_api::{Change, Subject, Unreadable, WatchedPod};
use ferrolet_backend::{
    HeldPod, PodExt, PodUid, SEEN_ANNOTATION, SOURCE_ANNOTATION,
    api::{Pod, PodSpec, PodStatus},
};
use ferrolet_rules::status::is_terminal;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use tokio::task::JoinSet;

use super::{
    PodCell, Published, Wish,
    cell::{API, annotate},
    mirrors::{Mirrors, is_mirror},
    statics::Declared,
};
use crate::{
    Backend, StaticSource,
    pod::{self, Arrival, Driver},
    provider::Poller,
    shared::Shared,
};

pub(super) enum News {
    Api(Box<Change<WatchedPod>>),
    Static(&'static str, Vec<Arc<Pod>>),
    Held(Vec<HeldPod>),
}

pub(super) struct Manager<'a> {
    shared: &'a Arc<Shared>,
    driver: Driver,
    tasks: JoinSet<Option<PodUid>>,
    unheard: Vec<&'static str>,
    /// What the backend holds of pods that have no task.
    unclaimed: HashMap<PodUid, HeldPod>,
    /// Pods that exist and cannot be decoded. Whatever runs for them is left alone.
    unreadable: HashSet<String>,
    /// Pods that came back with the same UID while their task was still taking them down.
    returning: HashMap<PodUid, (&'static str, Wish)>,
    mirrors: Mirrors,
    statics: Declared,
}

impl<'a> Manager<'a> {
    pub fn new(shared: &'a Arc<Shared>, sources: &[StaticSource]) -> Self {
        Self {
            shared,
            driver: match &shared.backend {
                Backend::Containers(runtime) => Driver::Containers(Arc::clone(runtime)),
                Backend::Pods(provider) => Driver::Pods(Arc::new(Poller::new(shared, Arc::clone(provider)))),
            },
            tasks: JoinSet::new(),
            unheard: sources.iter().map(|source| source.name).chain(shared.client.as_ref().map(|_| API)).collect(),
            unclaimed: HashMap::new(),
            unreadable: HashSet::new(),
            returning: HashMap::new(),
            mirrors: Mirrors::default(),
            statics: Declared::new(sources.iter().map(|source| source.name)),
        }
    }

    /// Waits until a pod's task ends or resting pods are woken, and deals with that. It may be cancelled.
    pub async fn tend_tasks(&mut self) {
        tokio::select! {
            Some(ended) = self.tasks.join_next() => ended.iter().flatten().for_each(|uid| self.part_with(uid)),
            woken = self.shared.pods.woken() => {
                woken.into_iter().for_each(|cell| self.spawn(cell, Arrival { seen: true, predates_agent: true }));
            }
        }
    }

    pub fn hear(&mut self, news: News) {
        match news {
            News::Held(held) => {
                let without_task = held.into_iter().rev().filter(|held| !self.shared.pods.contains(&held.pod.uid));
                self.unclaimed = without_task.map(|held| (held.pod.uid.clone(), held)).collect();
                self.clear_orphans();
                self.shared.pods.wake_all();
            }
            News::Static(source, pods) => {
                for (source, pods) in self.statics.update(source, pods) {
                    self.replace(source, pods.into_iter().map(|pod| Wish::new(pod, None)).collect());
                }
            }
            News::Api(change) => match *change {
                Change::Listed(pods) => self.relist(pods, &[]),
                Change::PartlyListed { readable, unreadable } => self.relist(readable, &unreadable),
                Change::Applied(watched) => match self.receive(watched) {
                    Some(wish) => self.apply(API, wish),
                    None => self.reconcile_mirrors(),
                },
                Change::Unreadable(pod) => self.spare(&pod),
                Change::Deleted(WatchedPod { pod, .. }) => {
                    self.unreadable.remove(pod.uid());
                    if self.mirrors.retain(|uid| uid != pod.uid()) {
                        self.reconcile_mirrors();
                    }
                    self.remove(API, pod.uid(), pod.metadata.deletion_grace_period_seconds);
                }
            },
        }
    }

    fn relist(&mut self, listed: Vec<WatchedPod>, unreadable: &[Unreadable]) {
        self.unreadable.clear();
        unreadable.iter().for_each(|pod| self.spare(pod));
        let mirrors: HashSet<String> =
            listed.iter().filter(|each| is_mirror(&each.pod)).map(|each| each.pod.uid().into()).collect();
        self.mirrors.retain(|uid| mirrors.contains(uid));
        let pods = listed.into_iter().filter_map(|watched| self.receive(watched)).collect();
        self.replace(API, pods);
    }

    fn spare(&mut self, pod: &Unreadable) {
        let subject = Subject::pod(&bare_pod(&pod.uid, &pod.namespace, &pod.name));
        self.shared.recorder.warning(&subject, "FailedSync", format!("this node cannot read the pod: {}", pod.error));
        self.unreadable.insert(pod.uid.clone());
    }

    /// The wish that an API pod stands for. A mirror is kept apart, since it never runs.
    fn receive(&mut self, WatchedPod { mut pod, unknown_fields, json }: WatchedPod) -> Option<Wish> {
        self.unreadable.remove(pod.uid());
        if is_mirror(&pod) {
            self.mirrors.put(Arc::new(pod));
            return None;
        }
        let cell = self.shared.pods.get(pod.uid());
        let earlier = cell.as_ref().map(|cell| cell.pod());
        if !unknown_fields.is_empty()
            && earlier.as_ref().is_none_or(|earlier| earlier.metadata.generation != pod.metadata.generation)
        {
            let message = format!("this node does not know, and so ignores, {}", unknown_fields.join(", "));
            self.shared.recorder.warning(&Subject::pod(&pod), "UnknownFields", message);
        }
        let seen = earlier.as_ref().and_then(|earlier| earlier.annotation(SEEN_ANNOTATION));
        let seen = seen.map_or_else(|| format!("{:.9}", self.shared.clock.now().wall), str::to_owned);
        annotate(&mut pod, seen);

        let mut published = Published::of(&pod, json);
        let ours = cell.and_then(|cell| cell.report.borrow().status.clone());
        if ours == published.status {
            published.status = ours;
        }
        // Steps and the runtime hold the pod too, and would each be left with a copy. A provider is shown the status.
        let same = earlier.filter(|earlier| matches!(self.driver, Driver::Containers(_)) && is_echo(earlier, &mut pod));
        Some(Wish::new(same.unwrap_or_else(|| Arc::new(pod)), Some(published)))
    }

    /// Takes all the pods of one source.
    fn replace(&mut self, source: &'static str, mut pods: Vec<Wish>) {
        let wanted: HashSet<&str> = pods.iter().map(|wish| wish.pod.uid()).collect();
        let had = self.shared.pods.uids().into_iter();
        for uid in had.filter(|uid| !wanted.contains(&**uid) && !self.unreadable.contains(&**uid)).collect::<Vec<_>>() {
            self.remove(source, &uid, None);
        }
        // Pods seen before are charged first, and the rest are admitted in the order of their creation.
        pods.sort_by_cached_key(|Wish { pod, .. }| (!self.was_seen(pod), pod.metadata.creation_timestamp.clone()));
        let fresh = pods.split_off(pods.partition_point(|wish| self.was_seen(&wish.pod)));
        pods.into_iter().for_each(|wish| self.apply(source, wish));

        let was_unheard = self.unheard.contains(&source);
        // An orphan is charged before its successor is judged, so that a changed static pod waits for the old one.
        self.clear_orphans_of(|held| held.annotations.get(SOURCE_ANNOTATION).is_some_and(|from| from == source));
        fresh.into_iter().for_each(|wish| self.apply(source, wish));
        if was_unheard {
            self.unheard.retain(|unheard| *unheard != source);
            self.clear_orphans();
        }
        self.reconcile_mirrors();
    }

    fn was_seen(&self, pod: &Pod) -> bool {
        self.unclaimed.contains_key(pod.uid()) || pod.status.as_ref().is_some_and(|status| status.start_time.is_some())
    }

    fn apply(&mut self, source: &'static str, new: Wish) {
        let pod = &new.pod;
        let Some(cell) = self.shared.pods.get(pod.uid()) else {
            let arrival = Arrival { seen: self.was_seen(pod), predates_agent: self.unheard.contains(&source) };
            self.unclaimed.remove(pod.uid());
            return self.start(source, new, arrival);
        };
        if cell.wish.borrow().removed {
            self.returning.insert(cell.id.uid.clone(), (source, new));
        } else if cell.source != source {
            tracing::warn!(pod = %pod.to_ref(), holder = %cell.id, "a pod is ignored because another has its UID");
        } else if source != API && cell.pod().spec != pod.spec {
            // A manifest that names its own UID can change in ways that a running pod cannot.
            self.remove(source, pod.uid(), None);
            self.returning.insert(cell.id.uid.clone(), (source, new));
        } else if source == API || !Arc::ptr_eq(&cell.pod(), pod) {
            if pod.metadata.deletion_timestamp.is_some() {
                self.shared.ledger.lock().mark_leaving(pod.uid());
            }
            cell.wish.send_modify(|wish| {
                wish.pod = new.pod;
                wish.published = new.published.or(wish.published.take());
            });
        }
    }

    fn start(&mut self, source: &'static str, wish: Wish, arrival: Arrival) {
        let cell = Arc::new(PodCell::new(source, wish));
        self.shared.pods.insert(Arc::clone(&cell));
        self.spawn(cell, arrival);
    }

    fn spawn(&mut self, cell: Arc<PodCell>, arrival: Arrival) {
        self.tasks.spawn(pod::task(Arc::clone(self.shared), self.driver.clone(), cell, arrival));
    }

    fn remove(&mut self, source: &str, uid: &str, grace: Option<i64>) {
        self.returning.retain(|returning, (from, _)| *from != source || **returning != *uid);
        let Some(cell) = self.shared.pods.get(uid).filter(|cell| cell.source == source) else { return };
        self.shared.ledger.lock().mark_leaving(uid);
        cell.wish.send_modify(|wish| {
            wish.removed = true;
            wish.published.take_if(|_| source == API);
            if grace.is_some() && grace != wish.pod.metadata.deletion_grace_period_seconds {
                Arc::make_mut(&mut wish.pod).metadata.deletion_grace_period_seconds = grace;
            }
        });
    }

    fn part_with(&mut self, uid: &PodUid) {
        let was_static = self.shared.pods.get(uid).is_some_and(|cell| cell.pod().is_static());
        self.shared.pods.remove(uid);
        self.shared.release(uid);
        // The mirror goes first, since it shows the end of the pod that has gone.
        if was_static {
            self.reconcile_mirrors();
        }
        if let Some((source, wish)) = self.returning.remove(uid) {
            self.apply(source, wish);
            self.reconcile_mirrors();
        }
    }

    fn clear_orphans(&mut self) {
        if self.unheard.is_empty() {
            self.clear_orphans_of(|_| true);
        }
    }

    /// Gives each chosen pod that no source wants a task, which takes it down as it would a deleted pod.
    fn clear_orphans_of(&mut self, chosen: impl Fn(&HeldPod) -> bool) {
        let orphans: Vec<_> =
            self.unclaimed.extract_if(|uid, held| chosen(held) && !self.unreadable.contains(&**uid)).collect();
        for (_, HeldPod { pod: id, annotations, running }) in orphans {
            tracing::info!(pod = %id, running, "removing a pod that no source wants");
            let mut pod = bare_pod(&id.uid, &id.namespace, &id.name);
            pod.metadata.annotations = Some(annotations);
            pod.spec = Some(PodSpec { termination_grace_period_seconds: Some(1), ..PodSpec::default() });
            let wish = Wish { removed: true, ..Wish::new(Arc::new(pod), None) };
            self.start("", wish, Arrival { seen: true, predates_agent: true });
        }
    }

    fn reconcile_mirrors(&mut self) {
        if !self.unheard.contains(&API) {
            self.mirrors.reconcile(self.shared, &self.unheard);
        }
    }
}

/// Whether `later` differs only in the part of the status that the node writes, and not by an end.
fn is_echo(earlier: &Pod, later: &mut Pod) -> bool {
    fn news(status: &PodStatus) -> impl PartialEq {
        (is_terminal(status), &status.resource_claim_statuses, &status.extended_resource_claim_status)
    }
    let version = std::mem::replace(&mut later.metadata.resource_version, earlier.metadata.resource_version.clone());
    let same_metadata = earlier.metadata == later.metadata;
    later.metadata.resource_version = version;
    same_metadata && earlier.spec == later.spec && earlier.status.as_ref().map(news) == later.status.as_ref().map(news)
}

fn bare_pod(uid: &str, namespace: &str, name: &str) -> Pod {
    let metadata = ObjectMeta {
        uid: Some(uid.into()),
        namespace: Some(namespace.into()),
        name: Some(name.into()),
        ..Default::default()
    };
    Pod { metadata, ..Pod::default() }
}
