//! What a pod refers to, looked up: its environment, the files of its volumes, its tokens and its registry logins.
//!
//! The rules are pure functions. [`Resolver`] is the thin layer that fetches their inputs, with no more than a node's own
//! restricted credentials. It writes nothing to disk and runs no task of its own.

mod claim;
mod credentials;
mod downward;
mod env;
mod expand;
mod feed;
mod given;
mod migration;
mod projection;
mod references;
mod services;
mod source;
#[cfg(test)]
mod testing;
mod token;

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf, sync::Arc, time::Duration};

use ferrolet_api::{Client, Objects, Recorder, Services};
use ferrolet_backend::{
    Error, OrEmpty, PodExt, Process, ResourceList, Result,
    api::{Container, Pod},
};
use futures_util::FutureExt;
use tokio::{sync::watch, time::Instant};

use self::source::Source;
pub use self::{
    claim::read_granted,
    credentials::{CredentialProviders, ProviderConfigError, kubelet_docker_config_files},
    expand::{Budget, TooLong, expand},
    feed::VolumeFeed,
    given::GivenObjects,
    references::References,
    token::TokenSlot,
};

const NO_API_SERVER: &str = "this node has no API server";

/// The node's part in resolving. The default reads nothing from the machine.
#[derive(Debug, Clone, Default)]
pub struct ResolverSettings {
    /// The lifetime of every projected token, in place of the pod's wish, for a backend that gets files only once.
    pub token_lifetime: Option<Duration>,
    /// The node's Docker configuration, of which the first usable file counts. See [`kubelet_docker_config_files`].
    pub docker_config_files: Vec<PathBuf>,
    /// The programs that give logins.
    pub credential_providers: CredentialProviders,
    /// The ConfigMaps and Secrets of a node that has no client.
    pub given: Option<GivenObjects>,
}

/// Where a pod runs, as far as the downward API tells.
#[derive(Debug, Clone, Default)]
pub struct Placement {
    /// The pod's addresses, the primary one first.
    pub pod_ips: Vec<IpAddr>,
    /// The node's addresses, the primary one first.
    pub host_ips: Vec<IpAddr>,
    /// What a container without limits may use.
    pub allocatable: ResourceList,
}

/// Looks up what pods refer to. Clones share their watches and caches.
#[derive(Clone)]
pub struct Resolver(Arc<Shared>);

struct Shared {
    cluster: Option<Cluster>,
    recorder: Recorder,
    settings: ResolverSettings,
    epoch: Instant,
}

struct Cluster {
    client: Client,
    objects: Objects,
    services: Services,
}

impl Resolver {
    /// Without a client, pods get no service variables, and any reference to an API object fails.
    pub fn new(client: Option<Client>, recorder: Recorder, settings: ResolverSettings) -> Self {
        let cluster = client.map(|client| Cluster {
            objects: Objects::new(client.clone()),
            services: Services::new(client.clone()),
            client,
        });
        Self(Arc::new(Shared { cluster, recorder, settings, epoch: Instant::now() }))
    }

    /// Starts to follow the cluster's Services, so that the first pod does not wait for them.
    pub fn warm(&self) {
        self.0.cluster.iter().for_each(|cluster| cluster.services.start());
    }

    /// Starts to follow the sources of a pod's variables, and its pull secrets.
    pub fn references(&self, pod: &Pod) -> References {
        let declared = pod.declared_containers().map(|container| (&container.env_from, &container.env));
        let added = pod.spec().ephemeral_containers.or_empty().iter().map(|added| (&added.env_from, &added.env));
        let variables = declared.chain(added).flat_map(|(from, env)| env::sources(from.or_empty(), env.or_empty()));
        self.open(pod, &mut variables.chain(credentials::pull_secrets(pod)))
    }

    /// A container's command line and environment. Any pod but a static one waits for the first list of Services.
    /// `devices` holds the variables that the container's devices add.
    pub async fn process(
        &self,
        pod: &Pod,
        container: &Container,
        placement: &Placement,
        devices: &BTreeMap<String, String>,
    ) -> Result<Process> {
        let mut references = self.open(pod, &mut env::sources(container.env_from.or_empty(), container.env.or_empty()));
        let mut visible = Vec::new();
        if let Some(cluster) = &self.0.cluster {
            let listed = cluster.services.visible_from(pod.namespace(), pod.spec().enable_service_links != Some(false));
            // A static pod may be the API server itself.
            visible = match pod.is_static() {
                true => tokio::task::unconstrained(listed).now_or_never().unwrap_or_default(),
                false => listed.await,
            };
        }
        let process = references.fetch_all().await.and_then(|found| {
            let services = services::Links::of(&visible);
            env::Inputs { pod, container, placement, found: &found, services, devices }.process()
        });
        process.map_err(|message| Error::waiting("CreateContainerConfigError", message))
    }

    /// Starts to follow one volume of a pod, whose latest version `pod` holds.
    pub fn volume(&self, pod: watch::Receiver<Arc<Pod>>, volume_name: &str, allocatable: &ResourceList) -> VolumeFeed {
        VolumeFeed::new(self.clone(), pod, volume_name, allocatable)
    }

    fn open(&self, pod: &Pod, sources: &mut dyn Iterator<Item = Source<'_>>) -> References {
        let objects = self.0.cluster.as_ref().map(|cluster| &cluster.objects);
        References::open(objects, self.0.settings.given.as_ref(), pod.namespace(), sources)
    }
}

fn unsupported(what: &str) -> Error {
    Error::rejected("Unsupported", format!("this node does not support {what}"))
}
