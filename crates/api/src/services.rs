//! The addresses of the cluster's Services, which containers get as environment variables.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use futures_util::StreamExt;
use serde::Deserialize;
use tokio::sync::watch;

use crate::{Change, Client, path};

/// Where a Service can be reached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServiceAddress {
    /// The Service's name.
    pub name: String,
    /// Its primary cluster IP.
    pub cluster_ip: String,
    /// Its ports, in order.
    pub ports: Vec<ServiceAddressPort>,
}

/// One port of a Service.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct ServiceAddressPort {
    /// The port's name, if it has one.
    pub name: Option<String>,
    /// Its number.
    pub port: i32,
    /// `TCP`, `UDP` or `SCTP`.
    #[serde(default = "tcp")]
    pub protocol: String,
}

fn tcp() -> String {
    "TCP".to_owned()
}

/// The few fields of a Service that are read.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Service {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    namespace: String,
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(rename = "clusterIP")]
    cluster_ip: String,
    ports: Vec<ServiceAddressPort>,
}

/// Addresses by namespace and name.
#[derive(Default)]
struct Directory(BTreeMap<(String, String), Arc<ServiceAddress>>);

impl Directory {
    fn update(&mut self, change: Change<Service>) {
        match change {
            Change::Listed(services) => {
                self.0.clear();
                services.into_iter().for_each(|service| self.apply(service));
            }
            Change::PartlyListed { readable, unreadable } => {
                self.0.retain(|key, _| unreadable.iter().any(|kept| kept.namespace == key.0 && kept.name == key.1));
                readable.into_iter().for_each(|service| self.apply(service));
            }
            Change::Applied(service) => self.apply(service),
            Change::Unreadable(_) => {}
            Change::Deleted(Service { metadata, .. }) => drop(self.0.remove(&(metadata.namespace, metadata.name))),
        }
    }

    fn apply(&mut self, Service { metadata, spec: Spec { cluster_ip, mut ports } }: Service) {
        let key = (metadata.namespace, metadata.name.clone());
        if cluster_ip.is_empty() {
            self.0.remove(&key);
        } else {
            ports.shrink_to_fit();
            self.0.insert(key, Arc::new(ServiceAddress { name: metadata.name, cluster_ip, ports }));
        }
    }

    fn visible_from(&self, namespace: &str, service_links: bool) -> Vec<Arc<ServiceAddress>> {
        let mut visible = Vec::new();
        if service_links {
            let onwards = self.0.range((namespace.to_owned(), String::new())..);
            visible.extend(onwards.take_while(|(key, _)| key.0 == namespace).map(|(_, address)| address.clone()));
        }
        if let Some(api_server) = self.0.get(&("default".to_owned(), "kubernetes".to_owned()))
            && let Err(place) = visible.binary_search_by_key(&&api_server.name, |address| &address.name)
        {
            visible.insert(place, api_server.clone());
        }
        visible
    }
}

/// The Services that have a cluster IP. One watch serves all clones; it starts on first use and ends with the last of them.
#[derive(Clone)]
pub struct Services(Arc<Shared>);

pub(crate) struct Shared {
    client: Client,
    /// None until the first list.
    directory: OnceLock<watch::Receiver<Option<Directory>>>,
}

impl Services {
    /// The Services that the clones of `client` follow. Nothing is watched until it is asked for.
    pub fn new(client: Client) -> Self {
        Self(client.cache(|caches| &mut caches.services, |client| Shared { client, directory: OnceLock::new() }))
    }

    /// Starts the watch now, so that the first pod does not wait for the list.
    pub fn start(&self) {
        self.directory();
    }

    /// What a pod in `namespace` sees, by name: the API server's own Service and, with `service_links`, those of its
    /// namespace. Waits for the first list.
    pub async fn visible_from(&self, namespace: &str, service_links: bool) -> Vec<Arc<ServiceAddress>> {
        let mut directory = self.directory().clone();
        // The sender outlives its receivers, unless the runtime is shutting down.
        if let Ok(listed) = directory.wait_for(Option::is_some).await
            && let Some(directory) = &*listed
        {
            return directory.visible_from(namespace, service_links);
        }
        std::future::pending().await
    }

    fn directory(&self) -> &watch::Receiver<Option<Directory>> {
        self.0.directory.get_or_init(|| {
            let (sender, receiver) = watch::channel(None::<Directory>);
            let changes = self.0.client.watch(&path::core_collection("services", None), "spec.clusterIP!=None");
            tokio::spawn(async move {
                let mut changes = std::pin::pin!(changes.take_until(sender.closed()));
                while let Some(change) = changes.next().await {
                    sender.send_modify(|directory| directory.get_or_insert_default().update(change));
                }
            });
            receiver
        })
    }
}
