//! Which devices there are, and who holds them. Nothing here waits or does I/O.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use ferrolet_backend::{
    PodExt, PodUid,
    api::{Container, Pod},
    is_sidecar,
};
use ferrolet_topology::{Hint, NumaMask, Supply};

use crate::api::device_plugin::Allocation;

/// Devices by their ids, each with its NUMA nodes.
pub type Located = BTreeMap<String, NumaMask>;
type Ids<'a> = BTreeSet<&'a str>;

#[derive(Default)]
pub struct Books {
    /// It has an entry for the resource of each grant.
    pub resources: BTreeMap<String, Resource>,
    pub grants: Vec<Grant>,
}

/// The devices of one plugin.
#[derive(Default, PartialEq)]
pub struct Resource {
    pub devices: BTreeMap<String, Device>,
    pub presence: Presence,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Device {
    pub healthy: bool,
    pub nodes: NumaMask,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Presence {
    /// The plugin is expected to list its devices, and until then none is healthy.
    #[default]
    Awaited,
    Present,
    /// It is no longer expected, and has no devices.
    Gone,
}

/// The devices of one resource that one container holds.
pub struct Grant {
    pub pod: PodUid,
    pub container: String,
    pub resource: String,
    pub devices: Located,
    pub stage: Stage,
}

pub enum Stage {
    /// Set aside, with this affinity. The plugin has not been asked, and may prefer others.
    Reserved(Option<NumaMask>),
    /// Read from the checkpoint. The devices have not been healthy since, and after a reboot they may not exist yet.
    Recalled(Allocation),
    Allocated(Allocation),
}

/// One container's request for one resource.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub pod: &'a Pod,
    pub container: &'a Container,
    pub resource: &'a str,
    pub count: usize,
}

/// What a request can have.
pub struct Choice {
    count: usize,
    /// The devices that it must take.
    pub certain: Vec<String>,
    /// Those from which it takes the rest, best first. Empty if nothing is left to take.
    pub pool: Vec<String>,
}

/// Only this many devices are to be had.
#[derive(Debug, PartialEq, Eq)]
pub struct Shortage(pub usize);

impl Resource {
    pub fn healthy(&self) -> impl Iterator<Item = (&String, &Device)> {
        self.devices.iter().filter(|(_, device)| device.healthy)
    }
}

impl Grant {
    pub fn allocation(&self) -> Option<&Allocation> {
        match &self.stage {
            Stage::Reserved(_) => None,
            Stage::Recalled(allocation) | Stage::Allocated(allocation) => Some(allocation),
        }
    }

    pub fn is_for(&self, pod: &str, container: &str) -> bool {
        *self.pod == *pod && self.container == container
    }

    fn answers(&self, request: Request<'_>) -> bool {
        self.is_for(request.pod.uid(), &request.container.name) && self.resource == request.resource
    }

    fn ids(&self) -> impl Iterator<Item = &str> {
        self.devices.keys().map(String::as_str)
    }
}

impl Choice {
    /// The devices to take. Of a plugin's preferences, only those in the pool count.
    pub fn settle(&self, preferred: &[String]) -> Vec<String> {
        let preferred: Ids = preferred.iter().map(String::as_str).collect();
        let mut pool: Vec<_> = self.pool.iter().collect();
        pool.sort_by_key(|id| !preferred.contains(id.as_str()));
        self.certain.iter().chain(pool).take(self.count).cloned().collect()
    }
}

impl Books {
    /// Takes a plugin's list of devices, and says whether it is news. Some plugins repeat theirs every few seconds.
    pub fn list(&mut self, resource: &str, devices: BTreeMap<String, Device>) -> bool {
        for grant in self.grants.iter_mut().filter(|grant| grant.resource == resource) {
            let healthy = grant.ids().all(|id| devices.get(id).is_some_and(|device| device.healthy));
            if let (Stage::Recalled(allocation), true) = (&mut grant.stage, healthy) {
                grant.stage = Stage::Allocated(std::mem::take(allocation));
            }
        }
        let listed = Resource { devices, presence: Presence::Present };
        self.resources.insert(resource.into(), listed).as_ref() != self.resources.get(resource)
    }

    /// Notes that nobody speaks for a resource's devices at present.
    pub fn await_plugin(&mut self, resource: &str) {
        let resource = self.resources.entry(resource.into()).or_default();
        resource.presence = Presence::Awaited;
        resource.devices.values_mut().for_each(|device| device.healthy = false);
    }

    pub fn give_up_on(&mut self, resource: &str) {
        self.resources.insert(resource.into(), Resource { presence: Presence::Gone, ..Resource::default() });
    }

    pub fn grant(&self, pod: &str, container: &str, resource: &str) -> Option<&Grant> {
        self.grants.iter().find(|grant| grant.is_for(pod, container) && grant.resource == resource)
    }

    pub fn grant_for(&self, request: Request<'_>) -> Option<&Grant> {
        self.grant(request.pod.uid(), &request.container.name, request.resource)
    }

    /// Sets these devices aside for a request, in place of any that it had.
    pub fn reserve(&mut self, request: Request<'_>, ids: &[String], affinity: Option<NumaMask>) {
        self.grants.retain(|grant| !grant.answers(request));
        self.grants.push(Grant {
            pod: request.pod.uid().into(),
            container: request.container.name.clone(),
            resource: request.resource.into(),
            devices: ids.iter().map(|id| (id.clone(), self.nodes_of(request.resource, id))).collect(),
            stage: Stage::Reserved(affinity),
        });
    }

    /// Notes the plugin's answer for what a request holds.
    pub fn confirm(&mut self, request: Request<'_>, allocation: Allocation) {
        if let Some(grant) = self.grants.iter_mut().find(|grant| grant.answers(request)) {
            grant.stage = Stage::Allocated(allocation);
        }
    }

    /// Drops grants, and says whether there were any.
    pub fn revoke(&mut self, chosen: &dyn Fn(&Grant) -> bool) -> bool {
        self.grants.extract_if(.., |grant| chosen(grant)).count() > 0
    }

    /// As `devicesToAllocate`: first what the pod has anyway, then devices on the wanted nodes, then any.
    pub fn choose(&self, request: Request<'_>, affinity: Option<NumaMask>) -> Result<Choice, Shortage> {
        let (reusable, free) = self.obtainable(request);
        let count = request.count;
        if reusable.len() + free.len() < count {
            return Err(Shortage(reusable.len() + free.len()));
        }
        let nodes = |id: &str| self.nodes_of(request.resource, id);
        let (aligned, mut others): (Vec<_>, Vec<_>) =
            free.into_iter().partition(|id| affinity.is_some_and(|wanted| wanted.intersects(nodes(id))));
        others.sort_by_key(|id| affinity.is_some() && nodes(id).is_empty());

        let mut certain = Vec::from_iter(reusable.into_iter().take(count));
        let pool = if certain.len() + aligned.len() > count {
            aligned
        } else {
            certain.extend(aligned);
            others
        };
        let pool = pool.into_iter().filter(|_| certain.len() < count).map(String::from).collect();
        Ok(Choice { count, certain: certain.into_iter().map(String::from).collect(), pool })
    }

    /// Where a container, or the whole pod, can get `count` devices. None if the plugin does not say where they are.
    pub fn hint(
        &self,
        pod: &Pod,
        container: Option<&Container>,
        resource: &str,
        count: usize,
    ) -> Result<Option<Hint>, Shortage> {
        let is_own = |grant: &&Grant| *grant.pod == *pod.uid() && container.is_none_or(|c| c.name == grant.container);
        let own: Located = self.grants_of(resource).filter(is_own).flat_map(|grant| grant.devices.clone()).collect();
        let own_ids: Ids = own.keys().map(String::as_str).collect();
        let (reusable, free) = match container {
            _ if own.len() >= count => (Ids::new(), own_ids),
            Some(container) => self.obtainable(Request { pod, container, resource, count }),
            None => (own_ids, self.healthy_except(resource, &self.grants_of(resource).flat_map(Grant::ids).collect())),
        };
        if reusable.len() + free.len() < count {
            return Err(Shortage(reusable.len() + free.len()));
        }
        let listed = self.resources.get(resource).into_iter().flat_map(|resource| &resource.devices);
        let others = listed.filter(|(id, _)| !own.contains_key(*id)).map(|(id, device)| (id, &device.nodes));
        let supply = |(id, nodes): (&String, &NumaMask)| {
            let reused = reusable.contains(id.as_str());
            Supply { nodes: *nodes, total: 1, free: u64::from(reused || free.contains(id.as_str())), reused }
        };
        let supplies: Vec<_> = others.chain(&own).filter(|(_, nodes)| !nodes.is_empty()).map(supply).collect();
        Ok((!supplies.is_empty()).then_some(Hint { wanted: count as u64, supplies }))
    }

    /// The devices that a request can share with containers of its pod that never run beside it, and those that are
    /// free for it.
    fn obtainable(&self, request: Request<'_>) -> (Ids<'_>, Ids<'_>) {
        let Request { pod, container, resource, .. } = request;
        let place = |name: &str| pod.declared_containers().position(|other| other.name == name);
        let own_place = place(&container.name);
        let own: Ids = self.grant_for(request).into_iter().flat_map(Grant::ids).collect();
        let (mut shared, mut barred, mut spoken_for) = (Ids::new(), Ids::new(), Ids::new());
        for grant in self.grants_of(resource).filter(|grant| !grant.is_for(pod.uid(), &container.name)) {
            let other_place = place(&grant.container).filter(|_| *grant.pod == *pod.uid());
            let first = other_place.min(own_place).and_then(|first| pod.init_containers().get(first));
            if other_place > own_place && grant.allocation().is_none() {
                // That container chooses again after this one, and follows it in what they were to share.
                spoken_for.extend(grant.ids().filter(|id| !own.contains(id)));
            } else if first.is_some_and(|first| !is_sidecar(first)) {
                shared.extend(grant.ids());
            } else {
                barred.extend(grant.ids());
            }
        }
        let (reusable, free): (Ids, Ids) =
            self.healthy_except(resource, &barred).into_iter().partition(|id| shared.contains(id));
        (reusable, &free - &spoken_for)
    }

    fn healthy_except(&self, resource: &str, held: &Ids<'_>) -> Ids<'_> {
        let healthy = self.resources.get(resource).into_iter().flat_map(Resource::healthy);
        healthy.map(|(id, _)| id.as_str()).filter(|id| !held.contains(id)).collect()
    }

    fn grants_of(&self, resource: &str) -> impl Iterator<Item = &Grant> {
        self.grants.iter().filter(move |grant| grant.resource == resource)
    }

    fn nodes_of(&self, resource: &str, id: &str) -> NumaMask {
        let device = self.resources.get(resource).and_then(|resource| resource.devices.get(id));
        device.map(|device| device.nodes).unwrap_or_default()
    }
}
