//! What a node keeps of each pod for `ferrolet explain`: when each stage of its start began and ended, and its latest
//! warnings. A stage takes twelve bytes. A node that explains nothing keeps nothing.

use std::{
    sync::{OnceLock, Weak},
    time::Duration,
};

use ferrolet_api::{Recorder, Revisions, Subject};
use ferrolet_backend::{
    PodExt, ProbeKind, Timestamp,
    api::{Pod, PodStatus},
    is_sidecar,
};
use ferrolet_rules::{
    lifecycle::Action,
    status::{PodView, Shown, has_condition, is_ready, is_terminal},
    time::Now,
    timeline::{ANNOTATION, Account, EVENT_REASON, Outcome, Remark, Span, Stage, Timeline, VERSION},
};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use crate::{clock::sleep_until, pods::PodCell, shared::Shared};

/// Only this many of a pod's volumes and containers are timed, which keeps its event under 64 KiB.
const MOST_VOLUMES: usize = 128;
const MOST_CONTAINERS: usize = 64;
const MOST_REMARKS: usize = 64;
const LONGEST_REMARK: usize = 1024;
/// A start that is still under way is told this long after it began, and then at most this often.
const TELLING_PAUSE: Duration = Duration::from_secs(5);
/// A pod that stays stuck is told of again before its event expires, which is usually after an hour.
const RETELLING_PAUSE: Duration = Duration::from_mins(30);
/// A pod that has been stuck for this long is told of only if it moves.
const RETELLING_TIME: Duration = Duration::from_hours(24);
/// The status that ends a start gets to the API server first.
const STATUS_LEAD: Duration = Duration::from_millis(250);
/// The end of a stage that has none yet.
const OPEN: u32 = u32::MAX;

#[derive(Default)]
pub(crate) struct Trace(OnceLock<Box<Kept>>);

struct Kept {
    state: Mutex<State>,
    /// A stage has begun or ended.
    moved: Notify,
}

struct State {
    start: Option<Start>,
    remarks: Vec<Remark>,
}

struct Start {
    began: Now,
    origin: Origin,
    end: Option<(Outcome, u32)>,
    marks: Vec<Mark>,
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    New,
    /// An earlier agent had the pod, and it is not known yet how far that one got.
    Adopted,
    /// An earlier agent had the pod, and left some of the start to this one.
    Resumed,
}

/// A stage, and the place in the pod of its volume or container.
type Key = (Stage, u16);

struct Mark {
    key: Key,
    begin: u32,
    end: u32,
}

fn key(stage: Stage, index: usize) -> Option<Key> {
    let most = if stage == Stage::Volume { MOST_VOLUMES } else { MOST_CONTAINERS };
    Some((stage, index.try_into().ok().filter(|_| index < most)?))
}

fn key_of(action: &Action) -> Option<Key> {
    match *action {
        Action::Prepare => key(Stage::Prepare, 0),
        Action::Volume(index) => key(Stage::Volume, index),
        Action::CreateSandbox { .. } => key(Stage::Sandbox, 0),
        Action::Pull { slot, .. } => key(Stage::Pull, slot),
        Action::Start { slot, .. } | Action::Resume { slot, .. } => key(Stage::Start, slot),
        Action::PostStart { slot, .. } => key(Stage::PostStart, slot),
        Action::Probe { slot, kind: ProbeKind::Startup, .. } => key(Stage::StartupProbe, slot),
        _ => None,
    }
}

/// What follows the start of the container at `slot`.
fn key_after_start(pod: &Pod, slot: usize) -> Option<Key> {
    let runs_once = pod.init_containers().get(slot).is_some_and(|container| !is_sidecar(container));
    pod.declared_containers().nth(slot).and(key(if runs_once { Stage::Init } else { Stage::Readiness }, slot))
}

impl Trace {
    /// Begins with admission. `adopted` says that an earlier agent had the pod.
    pub fn begin(&self, shared: &Shared, adopted: bool) {
        if shared.explains {
            self.0.get_or_init(|| {
                let origin = if adopted { Origin::Adopted } else { Origin::New };
                let mut start = Start { began: shared.clock.now(), origin, end: None, marks: Vec::new() };
                start.open((Stage::Admission, 0));
                let state = Mutex::new(State { start: Some(start), remarks: Vec::new() });
                Box::new(Kept { state, moved: Notify::new() })
            });
        }
    }

    pub fn admitted(&self, shared: &Shared) {
        self.change(&mut |start| start.close(shared, (Stage::Admission, 0)));
    }

    /// A refused pod has no start.
    pub fn refused(&self) {
        if let Some(kept) = self.0.get() {
            kept.state.lock().start = None;
            kept.moved.notify_one();
        }
    }

    pub fn step_began(&self, action: &Action) {
        if let Some(key) = key_of(action) {
            self.change(&mut |start| start.open(key));
        }
    }

    /// A step that failed is not told of: its stage goes on until a later try works.
    pub fn step_worked(&self, shared: &Shared, pod: &Pod, action: &Action) {
        let Some(key @ (stage, index)) = key_of(action) else { return };
        self.change(&mut |start| {
            start.close(shared, key);
            if let Some(next) = key_after_start(pod, index.into()).filter(|_| stage == Stage::Start) {
                start.open(next);
            }
        });
    }

    /// Takes in what only the pod's status shows.
    pub fn observe(&self, shared: &Shared, view: &PodView<'_>, previous: &PodStatus, status: &PodStatus) {
        let Some(kept) = self.0.get() else { return };
        {
            let state = &mut *kept.state.lock();
            if is_ready(status) && !is_ready(previous) {
                state.remarks = Vec::new();
            }
            let started = is_terminal(status) || (view.sandbox_ready && status.phase.as_deref() == Some("Running"));
            if let Some(start) = state.start.take_if(|start| start.origin == Origin::Adopted) {
                state.start = (!started).then_some(Start { origin: Origin::Resumed, ..start });
                kept.moved.notify_one();
            }
        }
        self.change(&mut |start| start.observe(shared, view, status));
    }

    /// Changes a start that is still under way.
    fn change(&self, change: &mut dyn FnMut(&mut Start)) {
        let Some(kept) = self.0.get() else { return };
        if let Some(start) = kept.state.lock().start.as_mut().filter(|start| start.end.is_none()) {
            let before = start.progress();
            change(start);
            if start.progress() != before {
                kept.moved.notify_one();
            }
        }
    }
}

impl Start {
    fn elapsed(&self) -> u32 {
        (Instant::now() - self.began.instant).as_millis().try_into().unwrap_or(OPEN).min(OPEN - 1)
    }

    fn progress(&self) -> (usize, usize, bool) {
        (self.marks.len(), self.marks.iter().filter(|mark| mark.end == OPEN).count(), self.end.is_some())
    }

    fn open(&mut self, key: Key) {
        if !self.marks.iter().any(|mark| mark.key == key) {
            self.marks.push(Mark { key, begin: self.elapsed(), end: OPEN });
        }
    }

    fn close(&mut self, shared: &Shared, key: Key) {
        let now = self.elapsed();
        let Some(mark) = self.marks.iter_mut().find(|mark| mark.key == key && mark.end == OPEN) else { return };
        mark.end = now;
        // An adopted pod goes through some stages again, with nothing to do in them.
        if self.origin != Origin::Adopted {
            shared.metrics.staged(key.0, Duration::from_millis((now - mark.begin).into()));
        }
    }

    fn observe(&mut self, shared: &Shared, view: &PodView<'_>, status: &PodStatus) {
        for (slot, container) in view.containers.iter().enumerate() {
            let succeeded =
                matches!(container.shown, Shown::Run { run, .. } if run.ended().is_some_and(|exit| exit.code == 0));
            if let Some(key) = key_after_start(view.pod, slot).filter(|_| container.ready || succeeded) {
                self.close(shared, key);
            }
        }
        let outcome = match status.phase.as_deref() {
            Some("Succeeded") => Outcome::Succeeded,
            Some("Failed") => Outcome::Failed,
            _ if is_ready(status) => Outcome::Ready,
            _ if has_condition(status, "ContainersReady") => return self.open((Stage::ReadinessGates, 0)),
            _ => return,
        };
        if outcome == Outcome::Ready {
            let keys: Vec<Key> = self.marks.iter().map(|mark| mark.key).collect();
            keys.into_iter().for_each(|key| self.close(shared, key));
        }
        self.end = Some((outcome, self.elapsed()));
        self.marks.shrink_to_fit();
    }

    fn timeline(&self, pod: &Pod) -> Timeline {
        let span = |&Mark { key: (stage, index), begin, end }| {
            let name = match stage {
                Stage::Admission | Stage::Prepare | Stage::Sandbox | Stage::ReadinessGates => None,
                Stage::Volume => Some(&pod.volumes().get(usize::from(index))?.name),
                // An ephemeral container is not found here, and is no part of a start.
                _ => Some(&pod.declared_containers().nth(index.into())?.name),
            };
            let end_ms = (end != OPEN).then_some(end.into());
            Some(Span { stage, name: name.cloned(), begin_ms: u64::from(begin), end_ms })
        };
        Timeline {
            version: VERSION,
            began: Timestamp::from_millisecond(self.began.wall.as_millisecond()).unwrap_or(self.began.wall),
            elapsed_ms: self.end.map_or_else(|| self.elapsed(), |(_, at)| at).into(),
            outcome: self.end.map(|(outcome, _)| outcome),
            resumed: self.origin != Origin::New,
            truncated: pod.volumes().len() > MOST_VOLUMES || pod.declared_containers().count() > MOST_CONTAINERS,
            stages: self.marks.iter().filter_map(span).collect(),
        }
    }
}

/// The same recorder, whose warnings are also kept with their pods.
pub(crate) fn overhearing(recorder: Recorder, shared: Weak<Shared>) -> Recorder {
    recorder.overheard(move |subject, reason, message| keep_warning(&shared, subject, reason, message))
}

/// A warning takes the place of the last one on the same matter.
fn keep_warning(shared: &Weak<Shared>, subject: &Subject, reason: &str, message: &str) {
    let ((uid, container), Some(shared)) = (subject.uid_and_container(), shared.upgrade()) else { return };
    let Some(cell) = shared.pods.get(uid) else { return };
    let Some(kept) = cell.trace.0.get() else { return };
    let remark = Remark {
        time: shared.clock.now().wall,
        container: container.map(String::from),
        reason: reason.into(),
        message: message[..message.floor_char_boundary(LONGEST_REMARK)].into(),
    };
    // Up to its first colon, a message names the volume or the probe.
    fn matter(remark: &Remark) -> (&Option<String>, &str, Option<&str>) {
        (&remark.container, &remark.reason, remark.message.split(':').next())
    }
    let remarks = &mut kept.state.lock().remarks;
    remarks.retain(|other| matter(other) != matter(&remark));
    if remarks.len() == MOST_REMARKS {
        remarks.remove(0);
    }
    remarks.push(remark);
}

pub(crate) fn account(cell: &PodCell) -> Account {
    let (pod, removed) = (cell.pod(), cell.wish.borrow().removed);
    let Some(state) = cell.trace.0.get().map(|kept| kept.state.lock()) else {
        return Account { removed, ..Account::default() };
    };
    Account {
        timeline: state.start.as_ref().map(|start| start.timeline(&pod)),
        remarks: state.remarks.clone(),
        removed,
    }
}

/// Puts the pod's timeline into one event: once if the start is quick, and otherwise as it goes on. Never returns.
pub(crate) async fn tell(shared: &Shared, cell: &PodCell) {
    if let Some(kept) = cell.trace.0.get().filter(|_| shared.client.is_some()) {
        // Boxed, so that a pod that has started holds nothing of it.
        Box::pin(kept.tell(shared, cell)).await;
    }
    std::future::pending().await
}

impl Kept {
    async fn tell(&self, shared: &Shared, cell: &PodCell) {
        let (mut revisions, mut told, began) = (Revisions::default(), None, Instant::now());
        loop {
            if timeout(TELLING_PAUSE, self.until(&|start| start.end.is_some())).await.is_ok() {
                sleep(STATUS_LEAD).await;
            } else {
                let has_news = |start: &Start| start.origin != Origin::Adopted && Some(start.progress()) != told;
                let retell_at = (began.elapsed() < RETELLING_TIME).then(|| Instant::now() + RETELLING_PAUSE);
                tokio::select! {
                    () = self.until(&has_news) => {}
                    () = sleep_until(retell_at) => {}
                }
                if self.state.lock().start.as_ref().is_some_and(|start| start.end.is_some()) {
                    continue;
                }
            }
            let pod = cell.pod();
            let latest = self.state.lock().start.as_ref().map(|start| (start.progress(), start.timeline(&pod)));
            let Some((progress, timeline)) = latest else { return };
            let annotation = (ANNOTATION, serde_json::to_string(&timeline).unwrap_or_default());
            shared.recorder.revise(&mut revisions, &Subject::pod(&pod), EVENT_REASON, timeline.summary(), annotation);
            if timeline.outcome.is_some() {
                return;
            }
            told = Some(progress);
        }
    }

    /// Waits until the start passes `test`, or there is none.
    async fn until(&self, test: &(dyn Fn(&Start) -> bool + Sync)) {
        while self.state.lock().start.as_ref().is_some_and(|start| !test(start)) {
            self.moved.notified().await;
        }
    }
}
