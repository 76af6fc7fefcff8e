//! Dynamic resource allocation. A claim is prepared for its first pod and unprepared after its last.
//!
//! A pod is on disk as a claim's user before any driver hears of it, and until all have undone their work. So a call
//! whose outcome is unknown is always followed by an unprepare.

mod checkpoint;
mod drivers;
mod lookup;

use std::{path::Path, sync::Arc};

use ferrolet_api::Client;
use ferrolet_backend::{
    OrEmpty, PodExt, PodUid, Result,
    api::{Container, Pod, ResourceClaim},
    async_trait,
};
use ferrolet_plugins::{Handler, Plugin};
use ferrolet_storage::{FileError, read_or_set_aside};
use futures_util::future::join_all;
use parking_lot::Mutex;

pub(crate) use self::checkpoint::{Claim, Device};
use self::{drivers::Drivers, lookup::Reference};
use crate::{node::Node, state_file::StateFile};

const API: &str = "resource.k8s.io/v1";

pub(crate) struct Claims {
    drivers: Arc<Drivers>,
    node: Arc<Node>,
    client: Option<Client>,
    file: StateFile,
    /// Whether the file was there at the start, as it is wherever a driver has ever registered.
    had_file: bool,
    /// No two have one name, and each has a user.
    claims: Mutex<Vec<Claim>>,
}

#[async_trait]
impl Handler for Claims {
    async fn register(&self, plugin: &Arc<Plugin>) -> Result<()> {
        self.drivers.add(plugin)?;
        self.try_to_save().await;
        Ok(())
    }

    async fn deregister(&self, plugin: &Arc<Plugin>) {
        self.drivers.remove(plugin);
    }
}

impl Claims {
    /// A lost file is rebuilt as the running pods are prepared again.
    pub fn open(
        root: &Path,
        node_name: String,
        client: Option<Client>,
        node: Arc<Node>,
    ) -> Result<Arc<Self>, FileError> {
        let path = root.join(checkpoint::FILE);
        Ok(Arc::new(Self {
            drivers: Drivers::new(node.clone(), node_name, client.clone()),
            had_file: path.exists(),
            claims: read_or_set_aside(&path, checkpoint::decode)?.unwrap_or_default().into(),
            file: StateFile::new(path),
            node,
            client,
        }))
    }

    pub fn start(self: &Arc<Self>) -> Arc<dyn Handler> {
        if self.had_file {
            self.drivers.sweep();
        }
        self.clone()
    }

    pub async fn prepare(&self, pod: &Pod) -> Result<()> {
        let failed = |cause| {
            self.node.wait("FailedPrepareDynamicResources", format!("Failed to prepare dynamic resources: {cause}"))
        };
        let references = lookup::references(pod).map_err(failed)?;
        let outcomes = join_all(references.iter().map(|reference| self.prepare_one(pod, reference))).await;
        outcomes.into_iter().collect::<Result<(), _>>().map_err(failed)
    }

    pub async fn release(&self, pod: &str) -> Result<()> {
        let used: Vec<_> = self.claims.lock().iter().filter(|claim| claim.users.contains_key(pod)).cloned().collect();
        if used.is_empty() {
            return Ok(());
        }
        let outcomes = join_all(used.iter().map(|claim| self.leave(pod, claim))).await;
        // A full disk must not keep a pod from being removed, and a driver may be told twice.
        self.try_to_save().await;
        let failed = |cause| self.node.wait("FailedSync", format!("cannot unprepare dynamic resources: {cause}"));
        outcomes.into_iter().collect::<Result<(), _>>().map_err(failed)
    }

    pub fn pods(&self) -> Vec<PodUid> {
        self.claims.lock().iter().flat_map(|claim| claim.users.keys().cloned()).collect()
    }

    /// The claims that a container names, each with only the devices of the request that it names.
    pub fn used_by(&self, pod: &Pod, container: &Container) -> Vec<Claim> {
        let claims = self.claims.lock();
        let narrowed = |named: &ResourceClaim| {
            let is_it =
                |claim: &&Claim| claim.users.get(pod.uid()).is_some_and(|user| user.aliases.contains(&named.name));
            let mut claim = claims.iter().find(is_it)?.clone();
            if let Some(request) = named.request.as_ref().filter(|request| !request.is_empty()) {
                let serves = |device: &Device| {
                    let requests = device.request_names.or_empty();
                    requests.is_empty() || requests.contains(request)
                };
                claim.drivers.values_mut().flat_map(|share| &mut share.devices).for_each(|all| all.retain(serves));
            }
            Some(claim)
        };
        container.resources.iter().flat_map(|resources| resources.claims.or_empty()).filter_map(narrowed).collect()
    }

    pub fn cdi_devices(&self, pod: &Pod, container: &Container) -> Vec<String> {
        let shares = self.used_by(pod, container).into_iter().flat_map(|claim| claim.drivers.into_values());
        let devices = shares.flat_map(|share| share.devices).flatten();
        devices.flat_map(|device| device.cdi_device_ids).flatten().collect()
    }

    async fn prepare_one(&self, pod: &Pod, reference: &Reference<'_>) -> Result<(), String> {
        // A claim that is known to be prepared for the pod needs neither the driver nor the API server.
        match self.resume(pod, reference) {
            Some(_) if self.node.is_running(pod) => return Ok(()),
            Some(claim) if claim.prepared => return self.save().await,
            _ => {}
        }
        let client = self.client.as_ref().ok_or("a ResourceClaim needs an API server")?;
        let claim = self.join(pod, reference, lookup::fetch(client, pod, reference).await?)?;
        self.save().await?;

        let _turn = claim.turn.lock().await;
        if self.update(&claim, |claim| claim.prepared) == Some(false) {
            for name in claim.drivers.keys() {
                let failed = |cause| format!("NodePrepareResources of {name} failed for {}: {cause}", claim.name);
                let devices = Some(self.drivers.get(name)?.prepare(&claim).await.map_err(failed)?);
                self.update(&claim, |claim| claim.drivers.entry(name.clone()).or_default().devices = devices);
            }
            self.update(&claim, |claim| claim.prepared = true);
        }
        self.save().await
    }

    /// The claim, if the pod is on record as its user.
    fn resume(&self, pod: &Pod, reference: &Reference<'_>) -> Option<Claim> {
        let mut claims = self.claims.lock();
        claims.iter_mut().filter(|claim| claim.name == reference.name).find_map(|claim| {
            claim.users.get_mut(pod.uid())?.aliases.insert(reference.alias.into());
            Some(claim.clone())
        })
    }

    /// Makes the pod a user. That waits for the drivers, since a user cannot leave without them.
    fn join(&self, pod: &Pod, reference: &Reference<'_>, fetched: Claim) -> Result<Claim, String> {
        let mut claims = self.claims.lock();
        let place = claims.iter().position(|claim| claim.name == fetched.name && claim.namespace == fetched.namespace);
        let known = place.map(|place| &claims[place]);
        if known.is_some_and(|known| known.uid != fetched.uid) {
            return Err(format!("an earlier ResourceClaim called {} is still in use", fetched.name));
        }
        if !known.is_some_and(|known| known.prepared) {
            fetched.drivers.keys().try_for_each(|name| self.drivers.get(name).map(drop))?;
        }
        let claim = match place {
            Some(place) => &mut claims[place],
            None => claims.push_mut(fetched),
        };
        claim.users.entry(pod.uid().into()).or_default().aliases.insert(reference.alias.into());
        Ok(claim.clone())
    }

    async fn leave(&self, pod: &str, claim: &Claim) -> Result<(), String> {
        let _turn = claim.turn.lock().await;
        let is_last = self.update(claim, |claim| {
            let is_last = claim.users.keys().all(|user| **user == *pod);
            claim.prepared &= !is_last;
            is_last
        });
        if is_last == Some(true) {
            for name in claim.drivers.keys() {
                let failed = |cause| format!("NodeUnprepareResources of {name} failed for {}: {cause}", claim.name);
                self.drivers.get(name)?.unprepare(claim).await.map_err(failed)?;
            }
        }
        // A pod that joined meanwhile is next in turn, and has the claim prepared again.
        self.update(claim, |claim| claim.users.remove(pod));
        self.claims.lock().retain(|claim| !claim.users.is_empty());
        Ok(())
    }

    /// Works on the original of a copy.
    fn update<T>(&self, copy: &Claim, change: impl FnOnce(&mut Claim) -> T) -> Option<T> {
        self.claims.lock().iter_mut().find(|claim| claim.uid == copy.uid).map(change)
    }

    async fn save(&self) -> Result<(), String> {
        self.file.save(&|| checkpoint::encode(self.claims.lock().clone())).await.map_err(|error| error.to_string())
    }

    async fn try_to_save(&self) {
        if let Err(error) = self.save().await {
            tracing::warn!(error, "the record of claims is out of date");
        }
    }
}
