//! The pod level of backend.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Duration};

use crate::{
    ContainerState, Error, NodeBackend, PodRef, PodUid, Process, RegistryCredentials, Result, VolumeFile, api::Pod,
    async_trait,
};

/// Takes whole pods, as a batch system or a serverless service does. The node resolves what a pod refers to, retries,
/// and derives the pod's phase and conditions from the states of its containers.
#[async_trait]
pub trait PodProvider: NodeBackend {
    /// Submits a pod, and gives the provider's own name for it, such as a job id, if it has one. The node stores that
    /// with the pod. After an error or a restart the node asks for the pod's [`status`](Self::status) before it calls
    /// this again, so a lost answer submits nothing twice.
    async fn create(&self, pod: &ResolvedPod) -> Result<Option<String>>;

    /// Stops a pod within `grace`, and removes it. It is called for every deleted pod that may have been created.
    async fn delete(&self, pod: &SubmittedPod, grace: Duration) -> Result<()>;

    /// What became of these pods. One that is left out counts as [`Observed::Unknown`]. An outage is an error.
    async fn status(&self, pods: &[SubmittedPod]) -> Result<Vec<(PodUid, Observed)>>;

    /// Refuses a new pod, as [`ContainerRuntime::admit`](crate::ContainerRuntime::admit) does.
    fn admit(&self, _pod: &Pod) -> Result<()> {
        Ok(())
    }

    /// Every pod that the provider holds. Those that the API server lacks are deleted.
    async fn pods(&self) -> Result<Vec<PodRef>> {
        Err(Error::Unsupported)
    }

    /// Sets addresses aside before the pod is created, so that its environment can name them. Without any, the pod
    /// has the node's.
    async fn reserve(&self, _pod: &Pod) -> Result<Vec<IpAddr>> {
        Ok(Vec::new())
    }

    /// Delivers a change to a created pod, with [`Feature::Updates`](crate::Feature::Updates): its spec, labels or
    /// annotations, a file, or a renewed token. A volume or container that cannot be resolved just now is left out,
    /// and keeps what it has.
    async fn update(&self, _pod: &ResolvedPod) -> Result<()> {
        Err(Error::Unsupported)
    }
}

/// A pod with all that it refers to.
#[derive(Debug, Clone, Default)]
pub struct ResolvedPod {
    /// The pod as the API server holds it.
    pub pod: Arc<Pod>,
    /// The command line and environment of each container, by name.
    pub processes: BTreeMap<String, Process>,
    /// The files of each ConfigMap, Secret, downward API and projected volume, by the volume's name.
    pub files: BTreeMap<String, Vec<VolumeFile>>,
    /// The logins to try for each image.
    pub credentials: BTreeMap<String, Vec<RegistryCredentials>>,
}

/// A pod that was, or may have been, handed to the provider.
#[derive(Debug, Clone, Default)]
pub struct SubmittedPod {
    /// The pod. Of a dangling pod only the UID, namespace and name are known.
    pub pod: Arc<Pod>,
    /// What [`PodProvider::create`] gave, if its answer arrived. Without it the pod must be found by its UID.
    pub handle: Option<String>,
}

/// What a provider knows of one pod.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Observed {
    /// It holds the pod.
    Present(ProvidedPod),
    /// It is sure that it does not, and that no earlier `create` can still take effect.
    Gone,
    /// It cannot tell. If it keeps saying so while it is otherwise healthy, the pod counts as gone.
    Unknown,
}

/// A pod in a provider's hands.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ProvidedPod {
    /// Its containers, init containers too. One that is left out is waiting.
    pub containers: Vec<ProvidedContainer>,
    /// Its addresses, if it has its own.
    pub ips: Vec<IpAddr>,
}

/// A container in a provider's hands.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ProvidedContainer {
    /// Its name in the pod.
    pub name: String,
    /// How its latest run is doing.
    pub state: ContainerState,
    /// Why it is still [`Created`](ContainerState::Created), as a reason and a message.
    pub waiting: Option<(String, String)>,
    /// The verdict of its readiness probe, if the provider runs one. Otherwise it is ready while it runs.
    pub ready: Option<bool>,
    /// How often the provider has restarted it.
    pub restarts: u32,
}

impl ProvidedContainer {
    /// A container in this state.
    pub fn new(name: impl Into<String>, state: ContainerState) -> Self {
        Self { name: name.into(), state, ..Self::default() }
    }
}
