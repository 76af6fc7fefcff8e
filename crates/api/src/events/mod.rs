//! Events, recorded without waiting and sent behind every other call.
//!
//! A task exists only while events are queued, so an idle recorder is just its caches.

mod correlate;
mod write;

use std::{collections::VecDeque, sync::Arc};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use tracing::{debug, warn};

use self::correlate::{Correlator, Series};
use crate::{Client, limit::Limiter};

/// A longer message is cut. A probe's output, the longest in ordinary use, is at most 10 KiB.
const MAX_MESSAGE_BYTES: usize = 12 << 10;

/// What an event is about.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Subject {
    kind: &'static str,
    namespace: Option<String>,
    name: String,
    uid: Option<String>,
    field_path: Option<String>,
}

impl Subject {
    /// A pod.
    pub fn pod(pod: &Pod) -> Self {
        Self {
            kind: "Pod",
            namespace: pod.metadata.namespace.clone(),
            name: pod.metadata.name.clone().unwrap_or_default(),
            uid: pod.metadata.uid.clone(),
            field_path: None,
        }
    }

    /// A node. Its name stands in for its UID, which is how `kubectl describe node` finds a kubelet's events.
    pub fn node(name: &str) -> Self {
        Self { kind: "Node", namespace: None, name: name.to_owned(), uid: Some(name.to_owned()), field_path: None }
    }

    /// A part of the object, such as `spec.containers{web}`.
    pub fn field_path(self, field_path: String) -> Self {
        Self { field_path: Some(field_path), ..self }
    }

    /// The object's UID, and the name of its container if the event is about one.
    pub fn uid_and_container(&self) -> (&str, Option<&str>) {
        let container = self.field_path.as_deref().and_then(|path| path.split_once('{')?.1.strip_suffix('}'));
        (self.uid.as_deref().unwrap_or_default(), container)
    }
}

struct Event {
    subject: Subject,
    severity: &'static str,
    reason: String,
    message: String,
    annotation: Option<(&'static str, String)>,
    time: Timestamp,
}

impl Event {
    fn new(subject: &Subject, severity: &'static str, reason: &str, mut message: String) -> Self {
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        message.shrink_to_fit();
        let (subject, reason) = (subject.clone(), reason.to_owned());
        Self { subject, severity, reason, message, annotation: None, time: Timestamp::now() }
    }
}

/// Names the one event that [`Recorder::revise`] writes over.
#[derive(Default)]
pub struct Revisions(Option<Series>);

/// How many events a recorder may send and hold.
#[derive(Clone, Debug)]
pub struct RecorderOptions {
    /// Events a second, once the burst is spent. Zero sets no limit.
    pub qps: u32,
    /// Events that may be sent at once after a quiet spell.
    pub burst: u32,
    /// Events that may wait. Further ones are dropped, with a warning in the log.
    pub queue: usize,
}

impl Default for RecorderOptions {
    fn default() -> Self {
        Self { qps: 50, burst: 100, queue: 1000 }
    }
}

/// Records one node's events. Call it from within a tokio runtime.
#[derive(Clone)]
pub struct Recorder(Option<Sink>);

#[derive(Clone)]
enum Sink {
    Server(Arc<Shared>),
    Local(Arc<Listener>),
    Overheard(Arc<(Recorder, Box<Overhearer>)>),
}

type Overhearer = dyn Fn(&Subject, &str, &str) + Send + Sync;
type Listener = dyn Fn(&Subject, bool, &str, String) + Send + Sync;

struct Shared {
    client: Client,
    node_name: String,
    limiter: Limiter,
    queue_limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    correlator: Correlator,
    /// Some while the sending task runs.
    queue: Option<VecDeque<(Event, Series)>>,
    overflowed: bool,
}

impl Recorder {
    /// A recorder whose events come from the kubelet of `node_name`.
    pub fn new(client: Client, node_name: impl Into<String>, options: RecorderOptions) -> Self {
        Self(Some(Sink::Server(Arc::new(Shared {
            client: client.background(),
            node_name: node_name.into(),
            limiter: Limiter::new(options.qps, options.burst),
            queue_limit: options.queue,
            state: Mutex::default(),
        }))))
    }

    /// A recorder that hands each event to `listener`: its subject, whether it is a warning, its reason and its message.
    pub fn local(listener: impl Fn(&Subject, bool, &str, String) + Send + Sync + 'static) -> Self {
        Self(Some(Sink::Local(Arc::new(listener))))
    }

    /// A recorder for a node without an API server. Its events reach only the debug log.
    pub fn disabled() -> Self {
        Self(None)
    }

    /// The same recorder, which also shows `listener` the subject, reason and message of each warning.
    pub fn overheard(self, listener: impl Fn(&Subject, &str, &str) + Send + Sync + 'static) -> Self {
        Self(Some(Sink::Overheard(Arc::new((self, Box::new(listener))))))
    }

    /// Records a normal event with an annotation, over the one that `revisions` was last used for. The caller sets the
    /// pace: this is neither combined with other events nor counted against its subject's limit.
    pub fn revise(
        &self,
        revisions: &mut Revisions,
        subject: &Subject,
        reason: &str,
        message: String,
        annotation: (&'static str, String),
    ) {
        match &self.0 {
            Some(Sink::Server(shared)) => {
                let event = Event { annotation: Some(annotation), ..Event::new(subject, "Normal", reason, message) };
                let state = &mut *shared.state.lock();
                let series = state.correlator.revise(&event, &mut revisions.0);
                shared.enqueue(state, event, series);
            }
            Some(Sink::Overheard(overheard)) => overheard.0.revise(revisions, subject, reason, message, annotation),
            Some(Sink::Local(_)) | None => self.normal(subject, reason, message),
        }
    }

    /// Records that something went as it should.
    pub fn normal(&self, subject: &Subject, reason: &str, message: impl Into<String>) {
        self.record(subject, "Normal", reason, message.into());
    }

    /// Records that something went wrong.
    pub fn warning(&self, subject: &Subject, reason: &str, message: impl Into<String>) {
        self.record(subject, "Warning", reason, message.into());
    }

    fn record(&self, subject: &Subject, severity: &'static str, reason: &str, message: String) {
        let log = || {
            debug!(namespace = subject.namespace, object = subject.name, severity, reason, text = message, "event");
        };
        match &self.0 {
            Some(Sink::Server(shared)) => {
                log();
                let mut event = Event::new(subject, severity, reason, message);
                let state = &mut *shared.state.lock();
                if let Some(series) = state.correlator.admit(&mut event) {
                    shared.enqueue(state, event, series);
                }
            }
            Some(Sink::Local(listener)) => {
                log();
                listener(subject, severity == "Warning", reason, message);
            }
            Some(Sink::Overheard(overheard)) => {
                let (recorder, listener) = &**overheard;
                if severity == "Warning" {
                    listener(subject, reason, &message);
                }
                recorder.record(subject, severity, reason, message);
            }
            None => log(),
        }
    }
}

impl Shared {
    fn enqueue(self: &Arc<Self>, state: &mut State, event: Event, series: Series) {
        let queue = state.queue.get_or_insert_with(|| {
            tokio::spawn(self.clone().send_queued());
            VecDeque::new()
        });
        if queue.len() < self.queue_limit {
            queue.push_back((event, series));
        } else if !std::mem::replace(&mut state.overflowed, true) {
            warn!(node = self.node_name, "dropping events: {} are already waiting to be sent", queue.len());
        }
    }

    async fn send_queued(self: Arc<Self>) {
        while let Some((event, series)) = self.next_or_finish() {
            self.limiter.take().await;
            write::deliver(&self.client, &self.node_name, &event, series).await;
        }
    }

    fn next_or_finish(&self) -> Option<(Event, Series)> {
        let mut state = self.state.lock();
        let next = state.queue.as_mut()?.pop_front();
        if next.is_none() {
            state.queue = None;
            state.overflowed = false;
        }
        next
    }
}
