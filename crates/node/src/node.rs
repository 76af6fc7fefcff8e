//! Putting a node together, and running it.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use ferrolet_api::{Client, Recorder};
use ferrolet_backend::{
    Capabilities, ContainerRuntime, Error, Feature, HeldPod, NodeBackend, Notifier, PodProvider, PodRef, Result,
    api::Pod,
};
use ferrolet_heartbeat::Heartbeat;
use ferrolet_resolve::Resolver;
use ferrolet_server::Server;
use futures_util::future::OptionFuture;

use crate::{
    NodeControl, NodeSettings, StaticSource,
    containers::PullQueue,
    metrics::Metrics,
    pods::{self, Directory},
    shared::{Ear, Shared},
    trace,
};

/// What runs a node's pods.
#[derive(Clone)]
pub enum Backend {
    /// One that starts and stops containers.
    Containers(Arc<dyn ContainerRuntime>),
    /// One that takes whole pods.
    Pods(Arc<dyn PodProvider>),
}

impl Backend {
    /// What the node itself does for a backend that starts and stops containers.
    pub const CORE_FEATURES: [Feature; 4] =
        [Feature::InitContainers, Feature::Sidecars, Feature::Probes, Feature::Hooks];

    /// A backend that starts and stops containers, and leaves the rest to the node.
    pub fn containers(runtime: impl ContainerRuntime) -> Self {
        Self::Containers(Arc::new(runtime))
    }

    /// A backend that takes whole pods.
    pub fn pods(provider: impl PodProvider) -> Self {
        Self::Pods(Arc::new(provider))
    }

    pub(crate) fn node(&self) -> Arc<dyn NodeBackend> {
        match self {
            Self::Containers(runtime) => Arc::clone(runtime) as _,
            Self::Pods(provider) => Arc::clone(provider) as _,
        }
    }

    /// The backend's own capabilities, and those that the node adds to a runtime's.
    pub(crate) fn capabilities(&self) -> Capabilities {
        let mut capabilities = self.node().capabilities();
        if let Self::Containers(_) = self {
            capabilities.features.extend(Self::CORE_FEATURES);
        }
        capabilities
    }

    /// This runs in the manager's task, where one odd pod that makes the backend panic would end the node.
    pub(crate) fn admit(&self, pod: &Pod) -> Result<()> {
        let admit = || match self {
            Self::Containers(runtime) => runtime.admit(pod),
            Self::Pods(provider) => provider.admit(pod),
        };
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(admit))
            .unwrap_or_else(|_| Err(Error::failed("the backend panicked when asked to admit the pod")))
    }

    /// The pods of which the backend or its storage holds anything. One may be listed twice, the fuller entry first.
    pub(crate) async fn held(&self) -> Result<Vec<HeldPod>> {
        match self {
            Self::Containers(runtime) => {
                let mut held = runtime.pods().await?;
                if let Some(storage) = runtime.storage() {
                    let stored = storage.pods().await?.into_iter().map(|uid| PodRef { uid, ..PodRef::default() });
                    held.extend(stored.map(|pod| HeldPod { pod, ..HeldPod::default() }));
                }
                Ok(held)
            }
            Self::Pods(provider) => match provider.pods().await {
                Err(Error::Unsupported) => Ok(Vec::new()),
                listed => Ok(listed?.into_iter().map(HeldPod::from).collect()),
            },
        }
    }
}

/// One Kubernetes node.
pub struct Node {
    shared: Arc<Shared>,
    heartbeat: Heartbeat,
    /// Boxed, since the running node keeps room for what it was made from.
    server: Option<Box<Server>>,
    static_sources: Vec<StaticSource>,
}

impl Node {
    /// A node that does nothing until it is [run](Self::run). Without a client it runs static pods only, and without a
    /// server nobody can reach its pods' logs.
    pub fn new(backend: Backend, client: Option<Client>, server: Option<Server>, mut settings: NodeSettings) -> Self {
        let name = settings.heartbeat.name.clone();
        if let Some(server) = &server {
            settings.heartbeat.port = server.port();
        }
        let recorder =
            client.clone().map_or(settings.local_recorder, |client| Recorder::new(client, &name, settings.events));
        let metrics = Metrics::new(server.is_some(), &settings.heartbeat.kubelet_version);
        let heartbeat = Heartbeat::new(client.clone(), recorder.clone(), backend.node(), settings.heartbeat);
        let usual_poll_period = Duration::from_secs(if matches!(backend, Backend::Pods(_)) { 5 } else { 1 });
        let shared = Arc::new_cyclic(|shared| {
            let recorder = if settings.explains { trace::overhearing(recorder, shared.clone()) } else { recorder };
            Shared {
                name,
                backend,
                capabilities: OnceLock::new(),
                resolver: Resolver::new(client.clone(), recorder.clone(), settings.resolver),
                client,
                recorder,
                explains: settings.explains,
                node: heartbeat.handle(),
                pods: Default::default(),
                metrics,
                ledger: Default::default(),
                room: Default::default(),
                pulls: PullQueue::new(settings.pulls),
                creating: Default::default(),
                clock: settings.clock,
                resync_period: settings.resync_period,
                poll_period: settings.poll_period.unwrap_or(usual_poll_period),
                backend_timeout: settings.backend_timeout,
            }
        });
        Self { shared, heartbeat, server: server.map(Box::new), static_sources: settings.static_sources }
    }

    /// A handle for acting on the node while it runs.
    pub fn control(&self) -> NodeControl {
        NodeControl(Arc::clone(&self.shared))
    }

    /// Runs the node for ever. Dropping the future ends the node's tasks and leaves its pods running, for the next
    /// node of that name to adopt.
    pub async fn run(self) {
        let Self { shared, heartbeat, server, static_sources } = self;
        let backend = shared.backend.node();
        backend.connect(Notifier::new(Arc::new(Ear(Arc::downgrade(&shared)))));
        let directory = Arc::new(Directory(Arc::clone(&shared)));
        let serving = server.map(|server| server.serve(shared.name.clone(), shared.client.clone(), backend, directory));
        tokio::join!(heartbeat.run(), OptionFuture::from(serving), pods::manage(&shared, static_sources));
    }
}
