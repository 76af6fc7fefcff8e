//! The pod-resources API, through which monitoring and network agents learn which container has what.

use std::sync::Arc;

use ferrolet_api::Limiter;
use ferrolet_backend::{
    OrEmpty, PodExt,
    api::{Container, Pod},
    is_sidecar,
};
use ferrolet_grpc::{Call, Router, Status};
use ferrolet_topology::NumaMask;

use crate::{
    Devices, MemoryBlock, NodeState, Pinned,
    api::pod_resources::*,
    claims::{Claim, Device},
    plugins::Located,
};

const CALLS_A_SECOND: u32 = 100;
const BURST: u32 = 10;

struct Lister {
    devices: Arc<Devices>,
    node: Arc<dyn NodeState>,
    limiter: Limiter,
}

pub(crate) fn router(devices: Arc<Devices>, node: Arc<dyn NodeState>) -> Router {
    let lister = Arc::new(Lister { devices, node, limiter: Limiter::new(CALLS_A_SECOND, BURST) });
    // The older version's answer is a part of this one's.
    let router = Router::default().alias("/v1alpha1.PodResourcesLister/List", ListRequest::PATH);
    let router = lister.route(router, Lister::list);
    let router = lister.route(router, Lister::get);
    lister.route(router, Lister::allocatable)
}

impl Lister {
    fn route<C: Call + Default + 'static>(
        self: &Arc<Self>,
        router: Router,
        answer: fn(&Self, C) -> Result<C::Answer, Status>,
    ) -> Router {
        let lister = self.clone();
        router.unary(move |request| {
            let lister = lister.clone();
            async move {
                lister.limiter.take().await;
                answer(&lister, request)
            }
        })
    }

    fn list(&self, _: ListRequest) -> Result<ListResponse, Status> {
        Ok(ListResponse { pod_resources: self.node.active_pods(&|_| true).iter().map(|pod| self.pod(pod)).collect() })
    }

    fn get(&self, GetRequest { pod_name, pod_namespace }: GetRequest) -> Result<GetResponse, Status> {
        match self.node.active_pods(&|pod| pod.name() == pod_name && pod.namespace() == pod_namespace).first() {
            Some(pod) => Ok(GetResponse { pod_resources: Some(self.pod(pod)) }),
            None => Err(Status::unknown(format!("pod {pod_name} in namespace {pod_namespace} not found"))),
        }
    }

    fn allocatable(&self, _: AllocatableRequest) -> Result<AllocatableResponse, Status> {
        let (cpu_ids, memory) = pinned(self.node.pinnable());
        Ok(AllocatableResponse { devices: devices(self.devices.plugins.allocatable()), cpu_ids, memory })
    }

    fn pod(&self, pod: &Pod) -> PodResources {
        let lasting = pod.init_containers().iter().filter(|init| is_sidecar(init)).chain(pod.containers());
        PodResources {
            name: pod.name().into(),
            namespace: pod.namespace().into(),
            containers: lasting.map(|container| self.container(pod, container)).collect(),
        }
    }

    fn container(&self, pod: &Pod, container: &Container) -> ContainerResources {
        let (cpu_ids, memory) = pinned(self.node.pinned(pod.uid(), &container.name));
        ContainerResources {
            name: container.name.clone(),
            devices: devices(self.devices.plugins.held_by(pod.uid(), &container.name)),
            cpu_ids,
            memory,
            dynamic_resources: self.devices.claims.used_by(pod, container).into_iter().map(claimed).collect(),
        }
    }
}

/// As `containerDevicesFromResourceDeviceInstances`: one entry for each device on each of its nodes.
fn devices(resources: Vec<(String, Located)>) -> Vec<ContainerDevices> {
    let mut entries = Vec::new();
    for (resource, devices) in resources {
        for (id, nodes) in devices {
            let places = nodes.iter().map(|node| topology(NumaMask::of(node))).chain(nodes.is_empty().then_some(None));
            entries.extend(places.map(|topology| ContainerDevices {
                resource_name: resource.clone(),
                device_ids: vec![id.clone()],
                topology,
            }));
        }
    }
    entries
}

fn pinned(Pinned { cpus, memory }: Pinned) -> (Vec<i64>, Vec<ContainerMemory>) {
    let block = |MemoryBlock { resource, bytes, nodes }| ContainerMemory {
        memory_type: resource,
        size: bytes,
        topology: topology(nodes),
    };
    (cpus.iter().map(i64::from).collect(), memory.into_iter().map(block).collect())
}

fn topology(nodes: NumaMask) -> Option<Topology> {
    Some(Topology { nodes: nodes.iter().map(|node| NumaNode { id: node.into() }).collect() })
}

fn claimed(claim: Claim) -> DynamicResource {
    let resource = |driver: &String, device: &Device| ClaimResource {
        cdi_devices: device.cdi_device_ids.or_empty().iter().map(|name| CdiDevice { name: name.clone() }).collect(),
        driver_name: driver.clone(),
        pool_name: device.pool_name.clone(),
        device_name: device.device_name.clone(),
    };
    let mut claim_resources = Vec::new();
    for (driver, share) in &claim.drivers {
        claim_resources.extend(share.devices.or_empty().iter().map(|device| resource(driver, device)));
    }
    DynamicResource { claim_name: claim.name, claim_namespace: claim.namespace, claim_resources }
}
