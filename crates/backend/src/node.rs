//! What both levels of backend share: the node's description, and access to running containers.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    ApiQuantity, ByteStream, ContainerTarget, Duplex, Error, LogOptions, Notifier, Relay, ResourceList, Result, Stdio,
    api::{ContainerImage, NodeAddress, NodeCondition, NodeRuntimeHandler, NodeSystemInfo, Pod, Taint},
    async_trait,
    stats::{Detail, Summary},
};

/// A node as its backend sees it. Only [`describe`](Self::describe) is required.
#[async_trait]
pub trait NodeBackend: Send + Sync + 'static {
    /// The node's size and identity. It is asked at start, with each status, and after [`Notifier::node_changed`].
    async fn describe(&self) -> Result<NodeDescription>;

    /// What the backend can do. It is asked once; a pod that needs more is refused with an event.
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    /// Called once, before any pod. A backend that keeps the notifier and reports every change of a pod through it
    /// sets [`Capabilities::notifies`], and is then not polled.
    fn connect(&self, _notifier: Notifier) {}

    /// Whether the backend works. An error makes the node NotReady, with the error as the cause.
    async fn ping(&self) -> Result<Health> {
        Ok(Health::default())
    }

    /// Tells the backend which address ranges the cluster gave this node's pods.
    async fn set_pod_cidrs(&self, _cidrs: &[String]) -> Result<()> {
        Ok(())
    }

    /// A container's output. The node cuts it at `limit_bytes`; the other options are the backend's.
    async fn logs(&self, _target: &ContainerTarget, _options: &LogOptions) -> Result<ByteStream> {
        Err(Error::Unsupported)
    }

    /// Runs a command in a container, and gives its exit code. The future is dropped if the client goes away.
    async fn exec(&self, _target: &ContainerTarget, _command: &[String], _stdio: Stdio) -> Result<i32> {
        Err(Error::Unsupported)
    }

    /// Joins a container's own input and output until it exits.
    async fn attach(&self, _target: &ContainerTarget, _stdio: Stdio) -> Result<()> {
        Err(Error::Unsupported)
    }

    /// Opens a connection to a port of the pod. Each session begins with a call for port 0, which is dropped at once
    /// and only shows whether the answer is [`Error::Unsupported`].
    async fn port_forward(&self, _pod: &Pod, _port: u16) -> Result<Box<dyn Duplex>> {
        Err(Error::Unsupported)
    }

    /// For a backend with a streaming server of its own, which sets [`Capabilities::relays_streams`]: the URL to which
    /// the client's upgrade request is relayed, in place of `exec`, `attach` and `port_forward`.
    async fn relay(&self, _request: Relay<'_>) -> Result<http::Uri> {
        Err(Error::Unsupported)
    }

    /// What the node and these pods use now. A pod's status may be old or missing.
    async fn stats(&self, _pods: &[Arc<Pod>], _detail: Detail) -> Result<Summary> {
        Err(Error::Unsupported)
    }

    /// The Prometheus text of `/metrics/cadvisor` for these pods.
    async fn container_metrics(&self, _pods: &[Arc<Pod>]) -> Result<ByteStream> {
        Err(Error::Unsupported)
    }

    /// Prometheus text to add to the node's own `/metrics`.
    fn metrics(&self) -> String {
        String::new()
    }
}

/// What a backend says about its node.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct NodeDescription {
    /// `cpu`, `memory`, `pods` and any other resource. A resource that is left out is not limited at admission.
    pub capacity: ResourceList,
    /// The part of the capacity that pods cannot have for now, such as devices that have failed.
    pub unhealthy: ResourceList,
    /// Labels that are kept on the Node.
    pub labels: BTreeMap<String, String>,
    /// Taints that the Node is created with.
    pub taints: Vec<Taint>,
    /// Addresses, in place of the node's own IP and host name.
    pub addresses: Vec<NodeAddress>,
    /// Conditions beside `Ready` and the three pressures. The node fills in their times.
    pub conditions: Vec<NodeCondition>,
    /// Versions and identities. The node fills in the kubelet version, and the system and architecture if empty.
    pub system: NodeSystemInfo,
    /// The images that are present, in any order.
    pub images: Vec<ContainerImage>,
    /// The runtime handlers and their features.
    pub runtime_handlers: Vec<NodeRuntimeHandler>,
    /// Whether `supplementalGroupsPolicy: Strict` is enforced.
    pub supplemental_groups_policy: bool,
}

impl NodeDescription {
    /// A node of this size, such as `NodeDescription::sized("8", "32Gi", 110)`.
    pub fn sized(cpu: &str, memory: &str, pods: u32) -> Self {
        let capacity = [("cpu", cpu.to_owned()), ("memory", memory.to_owned()), ("pods", pods.to_string())];
        let capacity = capacity.map(|(name, amount)| (name.to_owned(), ApiQuantity(amount))).into();
        Self { capacity, ..Self::default() }
    }
}

/// The answer to a ping. The default is full health.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Health {
    /// Why pods cannot get a network of their own. The node is NotReady, and only host-network pods start.
    pub network_problem: Option<String>,
    /// What the node is short of.
    pub pressure: Pressure,
}

/// Which resources a node is short of.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Pressure {
    /// Memory.
    pub memory: bool,
    /// Disk space or inodes.
    pub disk: bool,
    /// Process ids.
    pub pids: bool,
}

/// What a backend can do. The default is the least: plain containers, polled for their state.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Capabilities {
    /// The scheme of container ids in a pod's status, as in `containerd://…`. Empty means `ferrolet`.
    pub runtime_name: String,
    /// Every change of a pod is reported through the [`Notifier`].
    pub notifies: bool,
    /// Exec, attach and port-forward go through [`NodeBackend::relay`].
    pub relays_streams: bool,
    /// The runtime makes a sandbox for each pod. Without one, pods have the node's addresses.
    pub sandboxes: bool,
    /// The runtime holds images and pulls them. Without that, an image is only a label.
    pub images: bool,
    /// The backend answers probes itself, and the node does not connect to pods.
    pub probes: bool,
    /// The parts of the pod API that the backend honours, beyond plain containers.
    pub features: Vec<Feature>,
}

/// A part of the pod API that a backend may lack.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Feature {
    /// Init containers. A [`ContainerRuntime`](crate::ContainerRuntime) gets this from the node.
    InitContainers,
    /// Init containers that keep running. A `ContainerRuntime` gets this from the node.
    Sidecars,
    /// Probes. A `ContainerRuntime` gets this from the node, but exec probes need [`Feature::ExecActions`].
    Probes,
    /// `postStart` and `preStop` hooks. A `ContainerRuntime` gets this as it does probes.
    Hooks,
    /// Probes and hooks that run a command in the container.
    ExecActions,
    /// Containers that are added to a running pod for debugging.
    EphemeralContainers,
    /// ConfigMap, Secret, downward API and projected volumes. Without this the service account's token is left out.
    FileVolumes,
    /// `emptyDir` volumes.
    EmptyDirVolumes,
    /// `hostPath` volumes.
    HostPathVolumes,
    /// `nfs` volumes, and claims on local, host path and NFS persistent volumes.
    PersistentVolumes,
    /// `csi` volumes, the in-tree cloud volumes that stand for them, and `volumeDevices`.
    CsiVolumes,
    /// Devices that a pod claims through dynamic resource allocation.
    ResourceClaims,
    /// Changes to the resources of a running container.
    Resize,
    /// Privileged containers, added capabilities, the host's PID and IPC namespaces, and sysctls.
    HostAccess,
    /// `hostUsers: false`.
    UserNamespaces,
    /// A [`PodProvider`](crate::PodProvider) restarts containers as the pod's policy says. Without this, a pod ends
    /// when its containers have exited.
    Restarts,
    /// A `PodProvider` implements [`update`](crate::PodProvider::update). Without this, files and tokens are sent once.
    Updates,
}
