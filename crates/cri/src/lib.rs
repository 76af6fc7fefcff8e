//! The backend for container runtimes that speak CRI, such as containerd.
//!
//! [`CriRuntime`] uses the stock kubelet's labels, directories and cgroups, so either agent can take over the other's
//! pods. It never polls a runtime that is well: a pidfd reports each exit, and a failed call starts the watch for the
//! runtime's return. The agent may be killed between any two steps, so all that it keeps in memory can be read again.
//!
//! The runtime may also be an [`Engine`] in this process.

mod actuated;
pub mod api;
mod client;
mod config;
mod containers;
mod engine;
mod equipment;
mod exits;
mod health;
mod housekeeping;
mod images;
mod labels;
mod log_files;
mod metrics;
mod node;
mod observer;
mod pace;
mod pinning;
mod resize;
mod runtime;
mod sandboxes;
mod status;
mod survey;
mod tether;
mod usage;

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use ferrolet_allocation::Allocation;
use ferrolet_backend::PodStorage;
use ferrolet_housekeeping::LiveLogs;
use ferrolet_linux::{Enforcement, Host, HostSettings};
use ferrolet_stats::Meter;
pub use ferrolet_stats::MeterSettings;
use ferrolet_storage::FileError;
use parking_lot::Mutex;
use tokio::{
    sync::{OnceCell, Semaphore},
    time::Instant,
};
use tokio_util::task::AbortOnDropHandle;

use crate::{actuated::Actuated, log_files::LogFiles, node::Inventory, observer::Observer, pinning::Pinning};
pub use crate::{
    client::{CallError, Client},
    engine::{Engine, Whereabouts},
    labels::POD_UID,
    node::FEATURES,
    survey::{Survey, survey},
};

/// The kubelet's settings that concern the runtime. The default is the kubelet's.
#[derive(Debug, Clone, PartialEq)]
pub struct CriSettings {
    /// `containerRuntimeEndpoint`.
    pub endpoint: String,
    /// `imageServiceEndpoint`, if it is set.
    pub image_endpoint: Option<String>,
    /// `runtimeRequestTimeout`.
    pub request_timeout: Duration,
    /// `podLogsDir`.
    pub pod_logs_dir: PathBuf,
    /// Where each container's log is linked for collectors.
    pub container_logs_dir: PathBuf,
    /// The machine's settings.
    pub host: HostSettings,
    /// What the stats cover.
    pub stats: MeterSettings,
}

impl Default for CriSettings {
    fn default() -> Self {
        Self {
            endpoint: "unix:///run/containerd/containerd.sock".into(),
            image_endpoint: None,
            request_timeout: Duration::from_secs(120),
            pod_logs_dir: "/var/log/pods".into(),
            container_logs_dir: "/var/log/containers".into(),
            host: HostSettings::default(),
            stats: MeterSettings::default(),
        }
    }
}

/// Why the backend could not be made.
#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    /// An endpoint is not a local socket.
    #[error("the runtime endpoint {0:?} is not of the form unix:///path/to/socket")]
    Endpoint(String),
    /// The machine or a setting for it cannot be used.
    #[error(transparent)]
    Host(#[from] FileError),
}

/// A real node whose containers a CRI runtime runs.
pub struct CriRuntime {
    client: Arc<Client>,
    host: Arc<Host>,
    logs: Arc<LogFiles>,
    storage: Arc<dyn PodStorage>,
    meter: Arc<Meter>,
    observer: Observer,
    actuated: Arc<Actuated>,
    allocation: Arc<Allocation>,
    pinning: Pinning,
    // These three need the runtime's answer, and are filled when it first gives one.
    name: OnceCell<String>,
    enforcement: OnceCell<Arc<Enforcement>>,
    image_directory: OnceCell<PathBuf>,
    inventory: Mutex<Inventory>,
    live_logs: LiveLogs,
    /// When each image, by its id, was last found for a container.
    images_asked_for: Mutex<HashMap<String, Instant>>,
    monitor: OnceLock<AbortOnDropHandle<()>>,
    /// A change to a cgroup holds a thread while systemd answers, and a stuck systemd must not hold them all.
    cgroup_turns: Semaphore,
    shutting_down: AtomicBool,
}

impl CriRuntime {
    /// Reads the machine and the saved state, which blocks briefly. The runtime need not be up.
    pub fn new(
        settings: CriSettings,
        storage: Arc<dyn PodStorage>,
        allocation: Arc<Allocation>,
    ) -> Result<Self, SetupError> {
        Self::over(Client::new(&settings)?, settings, storage, allocation)
    }

    /// As [`new`](Self::new), for a runtime in this process. The settings' endpoints are not used.
    pub fn with_engine(
        settings: CriSettings,
        storage: Arc<dyn PodStorage>,
        allocation: Arc<Allocation>,
        engine: Arc<dyn Engine>,
    ) -> Result<Self, SetupError> {
        Self::over(Client::of_engine(engine, &settings), settings, storage, allocation)
    }

    fn over(
        client: Arc<Client>,
        settings: CriSettings,
        storage: Arc<dyn PodStorage>,
        allocation: Arc<Allocation>,
    ) -> Result<Self, SetupError> {
        let host = Host::new(settings.host)?;
        let disks = Box::new(usage::Disks(client.clone()));
        let meter = Arc::new(Meter::new(settings.stats, &host, settings.pod_logs_dir.clone(), disks)?);
        let logs = Arc::new(LogFiles { pods: settings.pod_logs_dir, links: settings.container_logs_dir });
        Ok(Self {
            actuated: Actuated::load(&host.settings.root_dir)?,
            observer: Observer::new(client.clone(), meter.clone(), logs.clone()),
            pinning: Pinning::new(client.clone(), allocation.clone()),
            allocation,
            client,
            host: host.into(),
            logs,
            storage: meter.watch_storage(storage),
            meter,
            name: OnceCell::new(),
            enforcement: OnceCell::new(),
            image_directory: OnceCell::new(),
            inventory: Mutex::default(),
            live_logs: LiveLogs::default(),
            images_asked_for: Mutex::default(),
            monitor: OnceLock::new(),
            cgroup_turns: Semaphore::new(4),
            shutting_down: AtomicBool::new(false),
        })
    }

    /// While this is set, new pods are rejected.
    pub fn set_shutting_down(&self, shutting_down: bool) {
        self.shutting_down.store(shutting_down, Ordering::Relaxed);
    }
}
