//! A look at the runtime's files while an agent may be driving it. It changes nothing.

use std::path::PathBuf;

use ferrolet_backend::Error;
use ferrolet_cni::Network;
use ferrolet_cri::{
    Survey,
    api::{ContainerState, ContainerStatus, PodSandbox, PodSandboxState},
};
use ferrolet_storage::blocking;
use ferrolet_supervisor::{Status, procfs::boot_id, records::peek};

use crate::{BuiltinSettings, OpenError, container::Container, handlers::Handlers, layout::Layout, sandbox::Sandbox};

/// All that the runtime holds.
pub struct Inventory {
    /// Its sandboxes.
    pub sandboxes: Vec<PodSandbox>,
    /// Its containers.
    pub containers: Vec<ListedContainer>,
}

/// One container of an [`Inventory`].
pub struct ListedContainer {
    /// As the runtime reports it to the node.
    pub status: ContainerStatus,
    /// The id of its sandbox.
    pub sandbox: String,
    /// Its first process, if it runs.
    pub pid: Option<i32>,
    /// Its cgroup, by its path from the root.
    pub cgroup: String,
    /// Where its `config.json` is while it runs.
    pub bundle: PathBuf,
    state: PathBuf,
}

impl ListedContainer {
    /// Whether it still runs, by a fresh look at its own files alone. It blocks.
    pub fn still_runs(&self) -> bool {
        self.pid.is_some() && matches!(peek(&self.state), Ok(Status::Running(_)))
    }
}

impl Inventory {
    /// It blocks.
    pub fn read(settings: &BuiltinSettings) -> Result<Self, OpenError> {
        let (layout, boot_id) = (Layout::of(settings), boot_id().map_err(Error::from)?);
        layout.format()?;
        let list = |container: Container| {
            container.note(peek(&container.home.state).unwrap_or(Status::Absent), &boot_id);
            let record = container.record.lock().clone();
            ListedContainer {
                status: container.status(),
                sandbox: record.sandbox,
                pid: container.pid(),
                cgroup: record.cgroup,
                bundle: container.home.run,
                state: container.home.state,
            }
        };
        let sandboxes = Sandbox::load_all(&layout, &boot_id)?;
        Ok(Self {
            sandboxes: sandboxes.iter().filter(|it| !it.is_nameless()).map(Sandbox::listed).collect(),
            containers: Container::load_all(&layout)?.into_iter().filter(|it| !it.is_nameless()).map(list).collect(),
        })
    }

    /// What an agent with these settings would find.
    pub async fn survey(settings: BuiltinSettings) -> Result<Survey, OpenError> {
        let version = format!("built in, on {}", Handlers::find(&settings).await?.default.display());
        let network_problem = Network::new(settings.network.clone()).check().await.err().map(|it| it.to_string());
        let Self { sandboxes, containers } = blocking(move || Self::read(&settings)).await?;
        let containers: Vec<_> = containers.into_iter().map(|container| container.status).collect();
        Ok(Survey { version, network_problem, supplemental_groups_policy: true, ..Survey::of(sandboxes, &containers) })
    }

    /// The name of some pod that has a network or a process.
    pub(crate) fn live_pod(&self) -> Option<String> {
        let runs_in = |id: &str| {
            self.containers.iter().any(|it| it.sandbox == id && it.status.state() == ContainerState::ContainerRunning)
        };
        let live = self.sandboxes.iter().find(|it| it.state() == PodSandboxState::SandboxReady || runs_in(&it.id))?;
        live.metadata.as_ref().map(|pod| format!("{}/{}", pod.namespace, pod.name))
    }
}
