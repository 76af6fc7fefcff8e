//! A real node's housekeeping, on a simulated machine whose only scarce resource is memory.

use std::{future::pending, sync::Arc, time::Duration};

use ferrolet_backend::{
    ContainerId, ContainerRuntime, ContainerSpec, HeldPod, NodeBackend, NodeDescription, PodFacts, PodRef, PodUid,
    Pressure, Result,
    api::Pod,
    async_trait,
    stats::{Detail, Summary},
};
use ferrolet_formats::Quantity;
use ferrolet_housekeeping::{
    EvictionSettings, ImagePolicy, Level, LiveLogs, Logs, Machine, NodeTenants, Settings, Store, StoredImage, Threshold,
};
use ferrolet_linux::{
    machine::Supply,
    pressure::{Readings, Resource, Signal},
};
use ferrolet_node::NodeControl;
use ferrolet_sim::SimRuntime;

/// The kubelet's defaults.
const LEAST_FREE_MEMORY: i64 = 100 << 20;
const PRESSURE_TRANSITION: Duration = Duration::from_mins(5);

/// Never returns. A node that has never been short of memory pays nothing for it.
pub async fn guard(machine: &SimRuntime, node: &NodeControl, name: &str) {
    machine.memory_below(LEAST_FREE_MEMORY).await;
    Box::pin(async {
        let minimum = Level::Amount(Quantity::binary(LEAST_FREE_MEMORY));
        let thresholds = vec![Threshold { signal: Signal::Memory, minimum, patience: None, min_reclaim: None }];
        let settings = Settings {
            eviction: EvictionSettings {
                thresholds,
                soft_grace: None,
                transition: PRESSURE_TRANSITION,
                storage_limits: false,
            },
            images: ImagePolicy { high_percent: 100, low_percent: 100, min_age: Duration::ZERO, max_age: None },
            logs: None,
            enforce_allocatable: false,
        };
        let (core, host) = (NodeTenants::new(node.clone(), name), Host(machine.clone(), LiveLogs::default()));
        ferrolet_housekeeping::run(&settings, &core, &host, Pressure::default()).await;
    })
    .await;
}

/// The machine as housekeeping sees it: with memory, and with no files.
struct Host(SimRuntime, LiveLogs);

#[async_trait]
impl Machine for Host {
    async fn read(&self, resource: Resource) -> Result<Readings> {
        let supply = Supply { capacity: self.0.memory_capacity(), available: self.0.memory_available() };
        let supplies = (resource == Resource::Memory).then_some((Signal::Memory, supply));
        Ok(Readings { supplies: supplies.into_iter().collect(), images_apart: false })
    }

    async fn memory_below(&self, signal: Signal, floor: i64) -> Result<()> {
        match signal {
            Signal::Memory => self.0.memory_below(floor).await,
            _ => pending().await,
        }
        Ok(())
    }

    async fn limit_pods(&self) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl Store for Host {
    async fn images(&self) -> Result<Vec<StoredImage>> {
        Ok(Vec::new())
    }

    async fn remove_image(&self, _: &str) -> Result<()> {
        Ok(())
    }

    async fn measure_disks(&self, _: &[PodUid]) {}

    async fn remove_leftovers(&self) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl Logs for Host {
    fn live_logs(&self) -> &LiveLogs {
        &self.1
    }

    async fn reopen_log(&self, _: &ContainerId) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl NodeBackend for Host {
    async fn describe(&self) -> Result<NodeDescription> {
        self.0.describe().await
    }

    async fn stats(&self, pods: &[Arc<Pod>], detail: Detail) -> Result<Summary> {
        self.0.stats(pods, detail).await
    }
}

#[async_trait]
impl ContainerRuntime for Host {
    async fn start(&self, spec: &ContainerSpec) -> Result<()> {
        self.0.start(spec).await
    }

    async fn stop(&self, id: &ContainerId, grace: Duration) -> Result<()> {
        self.0.stop(id, grace).await
    }

    async fn remove(&self, id: &ContainerId) -> Result<()> {
        self.0.remove(id).await
    }

    async fn observe(&self, pod: &PodRef) -> Result<PodFacts> {
        self.0.observe(pod).await
    }

    async fn pods(&self) -> Result<Vec<HeldPod>> {
        self.0.pods().await
    }
}
