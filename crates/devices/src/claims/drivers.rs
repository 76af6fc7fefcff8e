//! The registered DRA drivers, and calls to them. The ResourceSlices of one that has gone are deleted, so that the
//! scheduler stops sending pods for its devices.

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, Once},
    time::Duration,
};

use ferrolet_api::{Backoff, Client, path};
use ferrolet_backend::{Error, Result};
use ferrolet_formats::names::dns_subdomain;
use ferrolet_grpc::Socket;
use ferrolet_plugins::{Plugin, Roster};
use parking_lot::Mutex;
use tokio::{
    io::AsyncWriteExt,
    net::UnixStream,
    time::{Instant, sleep},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    API,
    checkpoint::{Claim, Device},
};
use crate::{api::dra, node::Node};

const CALL_LIMIT: Duration = Duration::from_secs(45);
/// How long a driver may be away, as for an upgrade, and keep its slices.
const GRACE: Duration = Duration::from_secs(30);
const REDIAL: Duration = Duration::from_secs(5);
/// The least that an HTTP/2 client says: the preface, and no settings.
const HTTP2_GREETING: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

pub(super) struct Drivers {
    node: Arc<Node>,
    node_name: String,
    client: Option<Client>,
    roster: Roster<Driver>,
    /// A task for each driver that has slices, as far as is known.
    vigils: Mutex<BTreeMap<String, AbortOnDropHandle<()>>>,
    swept: Once,
}

#[derive(Clone)]
pub(super) struct Driver {
    socket: Socket,
    service: &'static dra::Service,
}

impl Drivers {
    pub fn new(node: Arc<Node>, node_name: String, client: Option<Client>) -> Arc<Self> {
        let (roster, vigils, swept) = (Roster::default(), Mutex::default(), Once::new());
        Arc::new(Self { node, node_name, client, roster, vigils, swept })
    }

    pub fn add(self: &Arc<Self>, plugin: &Arc<Plugin>) -> Result<()> {
        let Plugin { name, endpoint, versions } = &**plugin;
        dns_subdomain(&name.to_ascii_lowercase()).map_err(Error::failed)?;
        let service = dra::SERVICES.iter().find(|service| versions.iter().any(|version| version == service.name));
        let service = service.ok_or_else(|| Error::failed(format!("none of {versions:?} is a supported service")))?;
        self.roster.add(plugin, Driver { socket: endpoint.clone(), service });
        self.keep_vigil(name);
        self.node.wake_waiting();
        Ok(())
    }

    pub fn remove(self: &Arc<Self>, plugin: &Arc<Plugin>) {
        self.roster.remove(plugin);
        self.keep_vigil(&plugin.name);
    }

    /// Drivers that went while no agent ran are found by elimination, once. The others keep their slices.
    pub fn sweep(self: &Arc<Self>) {
        self.swept.call_once(|| {
            let drivers = self.clone();
            tokio::spawn(async move {
                sleep(GRACE).await;
                let others = || drivers.vigils.lock().keys().map(|name| format!(",spec.driver!={name}")).collect();
                Box::pin(drivers.delete_slices(&others)).await;
            });
        });
    }

    /// A pod that needs an unknown driver may have been sent for slices that are older than this disk.
    pub fn get(self: &Arc<Self>, name: &str) -> Result<Driver, String> {
        self.roster.get(name).ok_or_else(|| {
            self.sweep();
            format!("DRA driver {name} is not registered")
        })
    }

    fn keep_vigil(self: &Arc<Self>, name: &str) {
        let task = tokio::spawn(self.clone().vigil(name.to_owned()));
        self.vigils.lock().insert(name.to_owned(), AbortOnDropHandle::new(task));
    }

    /// A driver that crashes leaves its sockets behind, so only a connection shows that it is there.
    async fn vigil(self: Arc<Self>, name: String) {
        let mut delete_at = Some(Instant::now() + GRACE);
        loop {
            match self.roster.get(&name) {
                Some(driver) if driver.stay_connected().await.is_ok() => delete_at = Some(Instant::now() + GRACE),
                None if delete_at.is_none() => return drop(self.vigils.lock().remove(&name)),
                _ if delete_at.take_if(|at| *at <= Instant::now()).is_some() => {
                    tracing::warn!(driver = name, "a DRA driver has gone, so its ResourceSlices are deleted");
                    self.delete_slices(&|| format!(",spec.driver={name}")).await;
                }
                _ => {}
            }
            sleep(REDIAL).await;
        }
    }

    /// Deletes the node's slices that also match the terms of a field selector.
    async fn delete_slices(&self, more_terms: &(dyn Fn() -> String + Sync)) {
        let Some(client) = &self.client else { return };
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(300));
        loop {
            let selector = path::field_is("spec.nodeName", &self.node_name) + &more_terms();
            let selector: String = form_urlencoded::byte_serialize(selector.as_bytes()).collect();
            let slices = format!("{}?fieldSelector={selector}", path::grouped_collection(API, "resourceslices", None));
            match client.delete(&slices, None, None).await {
                Err(error) if error.is_transient() || error.code() == Some(401) => sleep(backoff.after(&error)).await,
                Err(error) if !error.is_not_found() => return tracing::warn!(%error, "cannot delete ResourceSlices"),
                _ => return,
            }
        }
    }
}

impl Driver {
    pub async fn prepare(&self, claim: &Claim) -> Result<Vec<Device>, String> {
        let request = dra::PrepareRequest { claims: named(claim) };
        let answer = self.socket.call_at(self.service.prepare, request, CALL_LIMIT).await;
        let prepared = answer.map_err(|error| error.to_string())?.claims.remove(&claim.uid).ok_or(SKIPPED)?;
        let device = |device: dra::Device| Device {
            pool_name: device.pool_name,
            device_name: device.device_name,
            request_names: Some(device.request_names),
            cdi_device_ids: Some(device.cdi_device_ids),
        };
        if prepared.error.is_empty() {
            Ok(prepared.devices.into_iter().map(device).collect())
        } else {
            Err(prepared.error)
        }
    }

    pub async fn unprepare(&self, claim: &Claim) -> Result<(), String> {
        let request = dra::UnprepareRequest { claims: named(claim) };
        let answer = self.socket.call_at(self.service.unprepare, request, CALL_LIMIT).await;
        let unprepared = answer.map_err(|error| error.to_string())?.claims.remove(&claim.uid).ok_or(SKIPPED)?;
        if unprepared.error.is_empty() { Ok(()) } else { Err(unprepared.error) }
    }

    /// Returns when the driver hangs up. An error means that it could not be reached.
    async fn stay_connected(&self) -> io::Result<()> {
        let mut stream = UnixStream::connect(self.socket.to_string()).await?;
        stream.write_all(HTTP2_GREETING).await?;
        // A reset is one way to hang up.
        drop(tokio::io::copy(&mut stream, &mut tokio::io::sink()).await);
        Ok(())
    }
}

const SKIPPED: &str = "the driver's answer leaves the claim out";

fn named(claim: &Claim) -> Vec<dra::Claim> {
    vec![dra::Claim { namespace: claim.namespace.clone(), uid: claim.uid.clone(), name: claim.name.clone() }]
}
