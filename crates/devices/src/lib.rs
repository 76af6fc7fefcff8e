//! The devices that pods get from device plugins and through dynamic resource allocation (DRA), and the pod-resources
//! API, which tells others who has what.
//!
//! Both kinds of assignment are kept in the stock kubelet's files, and are on disk before a container can use them. No
//! lock is held while a plugin is called, except a turn at that resource or claim. No error here ends a pod: it says
//! what the pod waits for, and the node asks again.

pub mod api;
mod claims;
mod edits;
mod node;
mod plugins;
mod pod_resources;
mod state_file;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

pub use api::device_plugin::{DeviceSpec, Mount};
pub use edits::Edits;
use ferrolet_api::Client;
use ferrolet_backend::{
    NodeDescription, Notifier, PodUid, Result,
    api::{Container, Pod},
};
use ferrolet_formats::prometheus::Page;
use ferrolet_grpc::Router;
use ferrolet_plugins::Registry;
use ferrolet_storage::{During, FileError, if_present, make_dirs};
use ferrolet_topology::{Hint, NumaMask};
pub use node::{MemoryBlock, NodeState, Pinned};
use tokio::net::UnixListener;

use crate::{claims::Claims, node::Node, plugins::DevicePlugins};

/// Where device plugins look for the agent, whatever its root directory.
pub const PLUGIN_DIR: &str = "/var/lib/kubelet/device-plugins";

/// The name of both sockets that are served.
const SOCKET: &str = "kubelet.sock";

/// Where things are.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeviceSettings {
    /// The agent's root directory.
    pub root_dir: PathBuf,
    /// The Node's name.
    pub node_name: String,
    /// [`PLUGIN_DIR`], for a kubelet.
    pub plugin_dir: PathBuf,
}

/// A node's devices.
pub struct Devices {
    root_dir: PathBuf,
    node: Arc<Node>,
    plugins: Arc<DevicePlugins>,
    claims: Arc<Claims>,
}

impl Devices {
    /// Reads the saved assignments, which blocks. Without a client, no claim can be prepared.
    pub fn open(settings: DeviceSettings, client: Option<Client>) -> Result<Arc<Self>, FileError> {
        let node = Arc::new(Node::default());
        Ok(Arc::new(Self {
            plugins: DevicePlugins::open(settings.plugin_dir, node.clone())?,
            claims: Claims::open(&settings.root_dir, settings.node_name, client, node.clone())?,
            root_dir: settings.root_dir,
            node,
        }))
    }

    /// Starts to take plugins and to serve the pod-resources API. It blocks briefly.
    pub fn serve(self: &Arc<Self>, state: Arc<dyn NodeState>, registry: &mut Registry) -> Result<(), FileError> {
        self.node.state.get_or_init(|| state.clone());
        registry.handle("DevicePlugin", self.plugins.serve()?);
        registry.handle("DRAPlugin", self.claims.start());
        listen(&self.root_dir.join("pod-resources"), pod_resources::router(self.clone(), state))
    }

    /// Lets a change of capacity be published, and a waiting pod go on, at once.
    pub fn connect(&self, notifier: Notifier) {
        self.node.notifier.get_or_init(|| notifier);
    }

    /// Adds the device plugins' resources. [`admit`](Self::admit) takes them to be known to the node from now on.
    pub fn describe(&self, description: &mut NodeDescription) {
        self.plugins.describe(description);
    }

    /// Puts a new pod off while a plugin that it needs is away.
    pub fn admit(&self, pod: &Pod) -> Result<()> {
        self.plugins.admit(pod)
    }

    /// Where the devices for one container, or for the whole pod, are to be had.
    pub fn hints(&self, pod: &Pod, container: Option<&Container>) -> Result<Vec<Hint>> {
        self.plugins.hints(pod, container)
    }

    /// Sets a container's devices aside, on these NUMA nodes as far as can be. Init containers go first.
    pub fn reserve(&self, pod: &Pod, container: &Container, affinity: Option<NumaMask>) -> Result<()> {
        self.plugins.reserve(pod, container, affinity)
    }

    /// Frees what was set aside for a pod and not yet prepared.
    pub fn unreserve(&self, pod: &str) {
        self.plugins.unreserve(pod);
    }

    /// Has the plugins allocate what was set aside, and the drivers prepare the pod's claims.
    pub async fn prepare(&self, pod: &Pod) -> Result<()> {
        // Boxed, so that a pod's step does not carry the state of calls that most pods never make.
        Box::pin(self.plugins.allocate(pod)).await?;
        Box::pin(self.claims.prepare(pod)).await
    }

    /// Gets a container's devices ready for one run, and gives the variables that they add to it.
    pub async fn before_start(&self, pod: &Pod, container: &Container) -> Result<BTreeMap<String, String>> {
        Box::pin(self.plugins.before_start(pod, container)).await?;
        Ok(self.plugins.edits(pod, container).envs)
    }

    /// What a container needs to reach its devices, after [`before_start`](Self::before_start).
    pub fn edits(&self, pod: &Pod, container: &Container) -> Edits {
        let mut edits = self.plugins.edits(pod, container);
        edits.add_cdi_devices(self.claims.cdi_devices(pod, container));
        edits
    }

    /// Takes back the plugins' devices from a stopped pod. No plugin is asked.
    pub async fn release(&self, pod: &str) {
        self.plugins.release(pod).await;
    }

    /// Ends a stopped pod's use of its claims.
    pub async fn unprepare(&self, pod: &str) -> Result<()> {
        Box::pin(self.claims.release(pod)).await
    }

    /// The pods that hold plugins' devices, some perhaps more than once.
    pub fn holders(&self) -> Vec<PodUid> {
        self.plugins.pods()
    }

    /// The pods that use claims, some perhaps more than once.
    pub fn claim_users(&self) -> Vec<PodUid> {
        self.claims.pods()
    }

    /// Adds the device plugins' series to a page.
    pub fn write_metrics(&self, page: &mut Page) {
        self.plugins.write_metrics(page);
    }
}

/// Serves [`SOCKET`] in `directory`, in place of an earlier agent's.
fn listen(directory: &Path, router: Router) -> Result<(), FileError> {
    let path = directory.join(SOCKET);
    make_dirs(directory)?;
    if_present(std::fs::remove_file(&path)).during("remove", &path)?;
    tokio::spawn(router.serve(UnixListener::bind(&path).during("listen on", &path)?));
    Ok(())
}
