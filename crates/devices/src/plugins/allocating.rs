//! A pod's dealings with device plugins. Devices are first set aside, in one step with the pod's CPUs and memory. Only
//! then is the plugin asked, so that one that hangs holds up nothing else.

use std::time::Duration;

use ferrolet_backend::{
    Error, PodExt, Result,
    api::{Container, Pod},
};
use ferrolet_grpc::{CallError, Socket};
use ferrolet_rules::resources::{Bound, amount};
use ferrolet_topology::{Hint, NumaMask};
use tokio::time::{Instant, timeout};

use super::{
    DevicePlugins, WAITING,
    books::{Books, Choice, Presence, Request, Shortage, Stage},
};
use crate::{Edits, api::device_plugin::*, node::running};

/// The limit of each call, and of the wait for a turn.
const CALL_LIMIT: Duration = Duration::from_secs(30);

impl DevicePlugins {
    pub fn hints(&self, pod: &Pod, container: Option<&Container>) -> Result<Vec<Hint>> {
        let mut wanted = match container {
            Some(container) => limits(container).map(|(name, count)| (name.to_owned(), count)).collect(),
            None => Vec::from_iter(Bound::Limit.of_pod(pod).into_iter().filter_map(counted)),
        };
        wanted.retain(|(name, _)| self.books.lock().resources.contains_key(name));
        let is_running = !wanted.is_empty() && self.node.is_running(pod);
        let books = self.books.lock();
        let hint = |(resource, count): &(String, usize)| match books.hint(pod, container, resource, *count) {
            Err(_) if is_running => None,
            hint => hint.map_err(|shortage| self.wait_for_devices(&books, resource, *count, shortage)).transpose(),
        };
        wanted.iter().filter_map(hint).collect()
    }

    /// A pod that runs has its devices, even if the record of them is lost.
    pub fn reserve(&self, pod: &Pod, container: &Container, affinity: Option<NumaMask>) -> Result<()> {
        let lacking = self.lacking(pod, container);
        if lacking.is_empty() || self.node.is_running(pod) {
            return Ok(());
        }
        lacking.into_iter().try_for_each(|request| self.set_aside(request, affinity))
    }

    pub fn unreserve(&self, pod: &str) {
        self.books.lock().revoke(&|grant| *grant.pod == *pod && grant.allocation().is_none());
    }

    pub async fn allocate(&self, pod: &Pod) -> Result<()> {
        if !self.books.lock().grants.iter().any(|grant| *grant.pod == *pod.uid()) {
            return Ok(());
        }
        for request in pod.declared_containers().flat_map(|container| requests(pod, container)).collect::<Vec<_>>() {
            self.confirm(request).await?;
        }
        Ok(self.save().await?)
    }

    pub async fn before_start(&self, pod: &Pod, container: &Container) -> Result<()> {
        self.lacking(pod, container).into_iter().try_for_each(|request| self.set_aside(request, None))?;
        for request in requests(pod, container) {
            self.replace_lost(request)?;
            self.confirm(request).await?;
            let Some((ids, _)) = self.allocated(request) else { continue };
            self.save().await?;
            let (socket, options) = self.plugin_of(request.resource)?;
            if options.pre_start_required {
                let called = socket.call(PreStartContainerRequest { ids }, CALL_LIMIT).await;
                called.map_err(|error| self.failed("PreStartContainer", request, &error))?;
            }
        }
        Ok(())
    }

    pub fn edits(&self, pod: &Pod, container: &Container) -> Edits {
        let (mut edits, allocated) = (Edits::default(), requests(pod, container).filter_map(|it| self.allocated(it)));
        allocated.for_each(|(_, allocation)| edits.add(allocation));
        edits
    }

    pub async fn release(&self, pod: &str) {
        if self.books.lock().revoke(&|grant| *grant.pod == *pod) {
            self.node.wake_waiting();
            self.try_to_save().await;
        }
    }

    /// A container's requests for devices that have no grant.
    fn lacking<'a>(&self, pod: &'a Pod, container: &'a Container) -> Vec<Request<'a>> {
        let books = self.books.lock();
        let is_device = |name| books.resources.contains_key(name) || self.may_be_a_device(name);
        let lacks = |request: &Request<'a>| is_device(request.resource) && books.grant_for(*request).is_none();
        requests(pod, container).filter(lacks).collect()
    }

    fn set_aside(&self, request: Request<'_>, affinity: Option<NumaMask>) -> Result<()> {
        let resource = request.resource;
        if let Some(holder) = self.unrecorded_holder(resource) {
            let message = format!("waiting for {holder} to stop: there is no record of which {resource} it has");
            return Err(self.node.wait(WAITING, message));
        }
        let mut books = self.books.lock();
        let ids = self.choose(&books, request, affinity)?.settle(&[]);
        books.reserve(request, &ids, affinity);
        Ok(())
    }

    /// A plugin may come back from a reboot without the devices on record. The container then gets others near them.
    fn replace_lost(&self, request: Request<'_>) -> Result<()> {
        let books = self.books.lock();
        let lost = books.grant_for(request).filter(|grant| matches!(grant.stage, Stage::Recalled(_)));
        let nodes = lost.map(|grant| grant.devices.values().fold(NumaMask::default(), |all, nodes| all | *nodes));
        drop(books);
        nodes.map_or(Ok(()), |nodes| self.set_aside(request, Some(nodes).filter(|nodes| !nodes.is_empty())))
    }

    /// A container that an earlier agent started with some of these devices, if the checkpoint was lost since.
    fn unrecorded_holder(&self, resource: &str) -> Option<String> {
        let asks = |container: &Container| Bound::Limit.of(container.resources.as_ref(), resource).is_some();
        let pods = self.node.active_pods(&|pod| pod.declared_containers().any(asks));
        let books = self.books.lock();
        pods.iter().find_map(|pod| {
            let (name, _) = running(pod).find(|(name, run)| {
                run.started_at.as_ref().is_none_or(|time| time.0 < self.opened)
                    && pod.declared_containers().any(|container| container.name == *name && asks(container))
                    && books.grant(pod.uid(), name, resource).is_none()
            })?;
            Some(format!("container {name} of pod {}", pod.to_ref()))
        })
    }

    /// Has the plugin allocate what is set aside for a request, or what it prefers instead.
    async fn confirm(&self, request: Request<'_>) -> Result<()> {
        let affinity = match self.books.lock().grant_for(request).map(|grant| &grant.stage) {
            Some(Stage::Reserved(affinity)) => *affinity,
            _ => return Ok(()),
        };
        let turn = self.links.lock().entry(request.resource.into()).or_default().turn.clone();
        let busy = |_| self.failed("Allocate", request, &"it has not answered for another pod");
        let _turn = timeout(CALL_LIMIT, turn.lock()).await.map_err(busy)?;

        let (socket, options) = self.plugin_of(request.resource)?;
        let mut preferred = Vec::new();
        if options.get_preferred_allocation_available {
            let choice = self.choose(&self.books.lock(), request, affinity)?;
            let answer = ask_preference(&socket, choice, request.count).await;
            preferred = answer.map_err(|error| self.failed("GetPreferredAllocation", request, &error))?;
        }
        // Other pods may have set devices aside in the meantime.
        let ids = {
            let mut books = self.books.lock();
            let ids = self.choose(&books, request, affinity)?.settle(&preferred);
            books.reserve(request, &ids, affinity);
            ids
        };
        let (container_requests, begun) = (vec![DeviceIds { ids }], Instant::now());
        let answer = socket.call(AllocateRequest { container_requests }, CALL_LIMIT).await;
        self.links.lock().entry(request.resource.into()).or_default().tally.allocated(begun.elapsed());
        let answer = answer.map_err(|error| self.failed("Allocate", request, &error))?;
        let allocation = answer.container_responses.into_iter().next();
        let allocation = allocation.ok_or_else(|| self.failed("Allocate", request, &"its answer is empty"))?;
        self.books.lock().confirm(request, allocation);
        Ok(())
    }

    /// The devices of a request, if it has any, and the plugin's answer for them.
    fn allocated(&self, request: Request<'_>) -> Option<(Vec<String>, Allocation)> {
        let books = self.books.lock();
        let grant = books.grant_for(request)?;
        Some((grant.devices.keys().cloned().collect(), grant.allocation()?.clone()))
    }

    fn choose(&self, books: &Books, request: Request<'_>, affinity: Option<NumaMask>) -> Result<Choice> {
        let short = |shortage| self.wait_for_devices(books, request.resource, request.count, shortage);
        books.choose(request, affinity).map_err(short)
    }

    fn plugin_of(&self, resource: &str) -> Result<(Socket, Options)> {
        let plugin = self.links.lock().get(resource).and_then(|link| link.plugin.clone());
        plugin.map(|(plugin, options)| (plugin.endpoint.clone(), options)).ok_or_else(|| self.wait_for_plugin(resource))
    }

    fn wait_for_devices(&self, books: &Books, resource: &str, count: usize, Shortage(free): Shortage) -> Error {
        if books.resources.get(resource).is_none_or(|resource| resource.presence != Presence::Present) {
            return self.wait_for_plugin(resource);
        }
        self.node.wait(WAITING, format!("waiting for {count} of {resource}; {free} healthy and free"))
    }

    fn failed(&self, call: &str, request: Request<'_>, cause: &dyn std::fmt::Display) -> Error {
        self.node.wait(WAITING, format!("{call} failed in the device plugin of {}: {cause}", request.resource))
    }
}

async fn ask_preference(socket: &Socket, choice: Choice, count: usize) -> Result<Vec<String>, CallError> {
    if choice.pool.is_empty() {
        return Ok(Vec::new());
    }
    let available = [choice.certain.clone(), choice.pool].concat();
    let offer = Offer { available, must_include: choice.certain, size: count.try_into().unwrap_or(i32::MAX) };
    let answer = socket.call(PreferredAllocationRequest { container_requests: vec![offer] }, CALL_LIMIT).await?;
    Ok(answer.container_responses.into_iter().next().unwrap_or_default().ids)
}

fn requests<'a>(pod: &'a Pod, container: &'a Container) -> impl Iterator<Item = Request<'a>> + Send {
    limits(container).map(move |(resource, count)| Request { pod, container, resource, count })
}

/// The limits that could be counts of devices.
fn limits(container: &Container) -> impl Iterator<Item = (&str, usize)> + Send {
    let all = container.resources.as_ref().and_then(|resources| resources.limits.as_ref()).into_iter().flatten();
    all.filter(|(name, _)| name.contains('/')).filter_map(|(name, limit)| counted((name.as_str(), amount(name, limit))))
}

fn counted<Name>((name, amount): (Name, i64)) -> Option<(Name, usize)> {
    Some((name, usize::try_from(amount).ok().filter(|count| *count > 0)?))
}
