//! Learning of volumes by standing between the node and its storage, and counting what passes.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use ferrolet_backend::{
    BlockDevice, Mount, PodExt, PodStorage, PodUid, Result, VolumeContent,
    api::{self, Container, Pod},
    async_trait,
};
use ferrolet_formats::prometheus::{Histogram, Kind, Page};
use ferrolet_storage::Plugin;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    roster::Roster,
    volumes::{self, Volume},
};

const BOUNDS: &[f64] = &[0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 15.0, 25.0, 50.0, 120.0, 300.0, 600.0];

/// The volumes that the node has asked for, and how long that took. Plugins are named as their directories are.
#[derive(Default)]
pub(crate) struct Operations {
    wanted: BTreeMap<PodUid, Vec<Wanted>>,
    /// By operation, plugin and success.
    durations: BTreeMap<(&'static str, &'static str, bool), Histogram>,
}

struct Wanted {
    name: String,
    plugin: &'static str,
    ready: bool,
}

impl Operations {
    fn count(&mut self, operation: &'static str, plugin: &'static str, succeeded: bool, begun: Instant) {
        let durations = self.durations.entry((operation, plugin, succeeded)).or_insert_with(|| Histogram::new(BOUNDS));
        durations.observe(begun.elapsed().as_secs_f64());
    }

    pub fn write(&self, page: &mut Page) {
        let mut totals = BTreeMap::<_, [u64; 2]>::new();
        for volume in self.wanted.values().flatten() {
            let [desired, actual] = totals.entry(volume.plugin).or_default();
            *desired += 1;
            *actual += u64::from(volume.ready);
        }
        let mut family = page.family("volume_manager_total_volumes", Kind::Gauge, "Volumes wanted, and set up.");
        for (plugin, counts) in totals {
            for (state, count) in ["desired_state_of_world", "actual_state_of_world"].into_iter().zip(counts) {
                family.sample(&[("plugin_name", &plugin.replace('~', "/")), ("state", state)], count);
            }
        }
        let help = "How long it took to set up, update or remove a volume.";
        let mut family = page.family("storage_operation_duration_seconds", Kind::Histogram, help);
        for ((operation, plugin, succeeded), durations) in &self.durations {
            let (status, plugin) = (if *succeeded { "success" } else { "fail-unknown" }, plugin.replace('~', "/"));
            let labels =
                [("migrated", "false"), ("operation_name", operation), ("status", status), ("volume_plugin", &plugin)];
            family.histogram(&labels, durations);
        }
    }
}

pub(crate) struct WatchedStorage {
    pub storage: Arc<dyn PodStorage>,
    pub roster: Arc<Roster>,
    pub operations: Arc<Mutex<Operations>>,
}

impl WatchedStorage {
    async fn removing(&self, pod: &PodUid, removal: impl Future<Output = Result<()>>) -> Result<()> {
        self.roster.take_from(pod, &|parts| parts.volumes.clear());
        let (wanted, begun) = (self.operations.lock().wanted.remove(pod), Instant::now());
        let outcome = removal.await;
        for volume in wanted.into_iter().flatten() {
            self.operations.lock().count("volume_unmount", volume.plugin, outcome.is_ok(), begun);
        }
        outcome
    }
}

#[async_trait]
impl PodStorage for WatchedStorage {
    async fn set_up(&self, pod: &Arc<Pod>, volume: &api::Volume, content: VolumeContent) -> Result<()> {
        let claimed = if let VolumeContent::Claimed(claimed) = &content { Some(claimed.clone()) } else { None };
        let plugin = volumes::plugin(volume, claimed.as_deref()).map_or("kubernetes.io~host-path", Plugin::directory);
        let note = |ready| {
            let mut operations = self.operations.lock();
            let wanted = operations.wanted.entry(pod.uid().into()).or_default();
            match wanted.iter_mut().find(|known| known.name == volume.name) {
                Some(known) => known.ready |= ready,
                None => wanted.push(Wanted { name: volume.name.clone(), plugin, ready }),
            }
        };
        note(false);
        let begun = Instant::now();
        let outcome = self.storage.set_up(pod, volume, content).await;
        self.operations.lock().count("volume_mount", plugin, outcome.is_ok(), begun);
        outcome?;
        note(true);
        Ok(self.roster.add_to(&pod.to_ref(), &mut |home, parts| {
            if !parts.volumes.iter().any(|known| known.name == volume.name) {
                parts.volumes.extend(Volume::new(pod, home, volume, claimed.as_deref(), &self.storage).map(Arc::new));
            }
        })?)
    }

    async fn mounts(&self, pod: &Arc<Pod>, container: &Container, sub_paths: &[String]) -> Result<Vec<Mount>> {
        self.storage.mounts(pod, container, sub_paths).await
    }

    fn devices(&self, pod: &Pod, container: &Container) -> Result<Vec<BlockDevice>> {
        self.storage.devices(pod, container)
    }

    fn refresh_period(&self, pod: &PodUid, volume: &str) -> Option<Duration> {
        self.storage.refresh_period(pod, volume)
    }

    async fn tear_down(&self, pod: &PodUid) -> Result<()> {
        self.removing(pod, self.storage.tear_down(pod)).await
    }

    async fn remove(&self, pod: &PodUid) -> Result<()> {
        self.removing(pod, self.storage.remove(pod)).await
    }

    async fn pods(&self) -> Result<Vec<PodUid>> {
        self.storage.pods().await
    }
}
