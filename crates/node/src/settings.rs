//! What a node is told beside its backend.

use std::{sync::Arc, time::Duration};

use ferrolet_api::{Recorder, RecorderOptions};
use ferrolet_backend::{HeldPod, api::Pod};
use ferrolet_heartbeat::HeartbeatSettings;
use ferrolet_resolve::ResolverSettings;
use futures_util::stream::BoxStream;

use crate::Clock;

/// The settings of one node.
pub struct NodeSettings {
    /// The node's name, labels, taints and timers.
    pub heartbeat: HeartbeatSettings,
    /// How fast events are sent.
    pub events: RecorderOptions,
    /// Where events go if the node has no client.
    pub local_recorder: Recorder,
    /// Whether the node times the stages of each pod's start, for `ferrolet explain` and `/metrics`. That costs one more
    /// event for each pod.
    pub explains: bool,
    /// Token lifetimes and registry logins.
    pub resolver: ResolverSettings,
    /// How many images are pulled, and how fast.
    pub pulls: PullSettings,
    /// How often the backend's pods are listed and checked with no cause. It is a safety net for lost hints.
    pub resync_period: Duration,
    /// How often a backend that does not notify is asked about its pods; by default each second for a runtime, and
    /// every five for a provider.
    pub poll_period: Option<Duration>,
    /// How long a question to the backend may take.
    pub backend_timeout: Duration,
    /// Sources of pods beside the API server. If several declare one name, the first has it.
    pub static_sources: Vec<StaticSource>,
    /// The wall clock.
    pub clock: Clock,
}

impl NodeSettings {
    /// The defaults, for a node of this name.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            heartbeat: HeartbeatSettings::new(name),
            events: RecorderOptions::default(),
            local_recorder: Recorder::disabled(),
            explains: false,
            resolver: ResolverSettings::default(),
            pulls: PullSettings::default(),
            resync_period: Duration::from_secs(60),
            poll_period: None,
            backend_timeout: Duration::from_secs(120),
            static_sources: Vec::new(),
            clock: Clock::System,
        }
    }
}

/// Limits on pulling images. A pull that is over one waits for its turn.
#[derive(Debug, Clone, Copy, Default)]
pub struct PullSettings {
    /// How many at once.
    pub parallel: Option<usize>,
    /// How many a second, and how many in a burst.
    pub rate: Option<(u32, u32)>,
}

/// Pods that come from somewhere other than the API server.
pub struct StaticSource {
    /// The value of their `kubernetes.io/config.source` annotation. The source `file` is heard before any other, so
    /// that its running pods are charged first.
    pub name: &'static str,
    /// Starts the source, given what the backend holds when the node starts, since a pod that runs may keep its UID.
    pub open: OpenSource,
}

type OpenSource = Box<dyn FnOnce(&[HeldPod]) -> PodSets + Send>;

/// All of a source's pods, each time that they change. Until the first item the source is unheard, not empty.
type PodSets = BoxStream<'static, Vec<Arc<Pod>>>;
