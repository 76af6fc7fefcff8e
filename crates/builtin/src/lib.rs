//! The container runtime inside the agent: an [`Engine`](ferrolet_cri::Engine) on crun or runc, CNI plugins and overlayfs.
//!
//! ```text
//! agent ── namespaces, CNI plugins, overlay mount, config.json
//!   └── run, exec, signal, attach ──► supervisor ──► crun run --detach ──► the container
//! ```
//!
//! No process stays with a pod but its containers, and a pause process if they share a process namespace. The
//! supervisor and that process are this same executable, so a program that uses [`Builtin`] must begin with
//! [`helper_main`]. Both outlive the agent.
//!
//! Each sandbox and container has a directory before anything is made for it, and loses it last. Every way of undoing can
//! be repeated, so whatever a killed agent or a power cut leaves is found and finished.

mod attach_lock;
mod container;
mod engine;
mod handlers;
mod images;
mod inventory;
mod layout;
mod lodging;
mod making;
mod registry;
mod sandbox;
mod settings;
mod takeover;

use std::{
    fs::File,
    process::ExitCode,
    sync::{Arc, OnceLock},
};

use ferrolet_backend::{Error, Result};
use ferrolet_cni::Network;
use ferrolet_images::{Progress, Store};
use ferrolet_linux::cgroups::CgroupMount;
use ferrolet_storage::{blocking, remove_tree};
use ferrolet_supervisor::{Supervisor, helper, procfs};
use futures_util::future::{BoxFuture, join_all};

use crate::{
    attach_lock::AttachLock, container::Container, handlers::Handlers, layout::Layout, making::Making,
    registry::Registry, sandbox::Sandbox,
};
pub use crate::{
    handlers::has_oci_runtime,
    inventory::{Inventory, ListedContainer},
    settings::{BuiltinSettings, OpenError},
    takeover::{refuse_foreign_pods, refuse_own_pods},
};

/// Is told how far the pull of the named image has come.
pub type PullObserver = Box<dyn Fn(&str, Progress) + Send + Sync>;

/// Runs this process as one of the runtime's helpers, if that is what it was started as, and gives its exit code. Call it
/// first in `main`, before any thread is started.
pub fn helper_main() -> Option<ExitCode> {
    helper::main(&[sandbox::PAUSE])
}

/// The runtime of one node. Dropping it leaves the containers running.
#[derive(Clone)]
pub struct Builtin(Arc<Core>);

struct Core {
    layout: Layout,
    boot_id: String,
    cgroups: CgroupMount,
    attach_lock: Arc<AttachLock>,
    host: ferrolet_oci::Host,
    handlers: Handlers,
    network: Network,
    images: Store,
    pull_observer: OnceLock<PullObserver>,
    supervisor: Supervisor,
    sandboxes: Registry<Sandbox>,
    containers: Registry<Container>,
    making: Making,
    _lock: File,
}

impl Builtin {
    /// Opens the state directory, and takes over what an earlier agent left in it.
    pub async fn open(settings: BuiltinSettings) -> Result<Self, OpenError> {
        let handlers = Handlers::find(&settings).await?;
        let (layout, mount, driver) = (Layout::of(&settings), settings.cgroup_mount, settings.cgroup_driver);
        let (lock, layout, cgroups, host) = blocking(move || -> Result<_, OpenError> {
            let host = ferrolet_oci::Host::inspect(driver).map_err(Error::failed)?;
            Ok((layout.claim()?, layout, CgroupMount::open(&mount)?, host))
        })
        .await?;
        let lodging = settings.supervisor_apart.then(|| lodging::of_supervisor(cgroups.clone()));
        let core = Arc::new(Core {
            supervisor: Supervisor::new(layout.state.clone(), lodging),
            boot_id: procfs::boot_id().map_err(Error::from)?,
            network: Network::new(settings.network),
            images: Store::open(&settings.images_dir).await.map_err(Error::from)?.with_settings(settings.pulls),
            attach_lock: AttachLock::new(cgroups.clone()),
            pull_observer: OnceLock::new(),
            sandboxes: Registry::default(),
            containers: Registry::default(),
            making: Making::default(),
            _lock: lock,
            layout,
            cgroups,
            host,
            handlers,
        });
        core.adopt().await?;
        Ok(Self(core))
    }

    /// The node's images.
    pub fn images(&self) -> &Store {
        &self.0.images
    }

    /// Reports the progress of later pulls. Only the first observer counts.
    pub fn observe_pulls(&self, observer: PullObserver) {
        self.0.pull_observer.get_or_init(|| observer);
    }

    /// Kills and removes every container and sandbox, and ends the supervisor. Images stay, and no pod can run afterwards.
    pub async fn clear(&self) -> Result<()> {
        let core = &self.0;
        join_all(core.sandboxes.all().iter().map(|it| core.remove_sandbox(it)))
            .await
            .into_iter()
            .collect::<Result<()>>()?;
        for stray in core.containers.all() {
            core.remove_container(&stray).await?;
        }
        core.supervisor.dismiss().await?;
        let run_dir = core.layout.run.clone();
        Ok(blocking(move || remove_tree(&run_dir)).await?)
    }
}

impl Core {
    async fn adopt(self: &Arc<Self>) -> Result<()> {
        let core = self.clone();
        let (sandboxes, containers) = blocking(move || -> Result<_> {
            Ok((Sandbox::load_all(&core.layout, &core.boot_id)?, Container::load_all(&core.layout)?))
        })
        .await?;
        let sandboxes: Vec<_> = sandboxes.into_iter().map(|sandbox| self.add_sandbox(sandbox)).collect();
        let containers: Vec<_> = containers.into_iter().map(|container| self.add_container(container)).collect();
        containers.iter().for_each(|container| self.follow(container));
        for sandbox in sandboxes.iter().filter(|sandbox| sandbox.is_ready() && sandbox.shares_processes()) {
            self.follow_pause(sandbox).await?;
        }
        for container in &containers {
            self.settled(container).await?;
        }
        tokio::spawn(self.clone().remove_leftovers());
        Ok(())
    }

    /// Removes what has no record, and so no pod. What stays is tried again with the node's other garbage.
    async fn remove_leftovers(self: Arc<Self>) {
        let mut outcome = self.images.collect().await.map_err(Error::from);
        for container in self.containers.all().iter().filter(|container| container.is_nameless()) {
            outcome = self.remove_container(container).await.and(outcome);
        }
        for sandbox in self.sandboxes.all().iter().filter(|sandbox| sandbox.is_nameless()) {
            outcome = self.remove_sandbox(sandbox).await.and(outcome);
        }
        if let Err(error) = outcome {
            tracing::warn!(%error, "cannot remove what an earlier agent left half made");
        }
    }
}

/// Runs work to its end, even if its caller goes away.
async fn unbroken<T: Send + 'static>(work: BoxFuture<'static, Result<T>>) -> Result<T> {
    tokio::spawn(work).await.map_err(Error::failed)?
}
