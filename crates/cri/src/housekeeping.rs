//! The runtime's side of eviction, garbage collection and log rotation.

use std::collections::HashSet;

use ferrolet_backend::{ContainerId, PodFacts, PodRef, PodUid, Result, async_trait};
use ferrolet_housekeeping::{LiveLogs, Logs, Machine, Store, StoredImage};
use ferrolet_linux::pressure::{Readings, Resource, Sensors, Signal};
use ferrolet_storage::blocking;
use tokio::time::Instant;

use crate::{
    CriRuntime,
    api::*,
    labels,
    log_files::{LogFiles, relative_path},
};

impl CriRuntime {
    /// Hands the logs of a pod's running containers to rotation.
    pub(crate) fn list_live_logs(&self, pod: &PodRef, facts: &PodFacts) {
        // Rotation could do nothing with a directory that has no name.
        let Ok(directory) = self.logs.directory(pod) else { return };
        let running = facts.containers.iter().filter(|run| run.is_running());
        let logs = running.map(|run| (run.id.clone(), directory.join(relative_path(&run.name, run.attempt))));
        self.live_logs.set(&pod.uid, logs.collect());
    }

    async fn sensors(&self) -> Result<Sensors> {
        let (enforcement, images) = tokio::try_join!(self.enforcement(), self.image_directory())?;
        Ok(Sensors { host: self.host.clone(), enforcement, images })
    }

    async fn all_containers(&self) -> Result<Vec<Container>> {
        Ok(self.client.call(ListContainersRequest { filter: None }).await?.containers)
    }
}

#[async_trait]
impl Machine for CriRuntime {
    async fn read(&self, resource: Resource) -> Result<Readings> {
        Ok(self.sensors().await?.read(resource).await?)
    }

    async fn memory_below(&self, signal: Signal, floor: i64) -> Result<()> {
        Ok(self.sensors().await?.memory_below(signal, floor).await?)
    }

    async fn limit_pods(&self) -> Result<()> {
        Ok(self.sensors().await?.limit_pods().await?)
    }
}

#[async_trait]
impl Store for CriRuntime {
    async fn images(&self) -> Result<Vec<StoredImage>> {
        let began = Instant::now();
        let images = self.client.call(ListImagesRequest {}).await?.images;
        // containerd names a container's image by its id, and CRI-O by a digest with the id beside it.
        let used: HashSet<_> =
            self.all_containers().await?.into_iter().flat_map(|it| [it.image_ref, it.image_id]).collect();
        let mut asked = self.images_asked_for.lock();
        asked.retain(|id, time| *time >= began || images.iter().any(|image| image.id == *id));
        let stored = |image: Image| StoredImage {
            in_use: image.pinned || image.repo_digests.iter().chain([&image.id]).any(|name| used.contains(name)),
            asked_for: asked.get(&image.id).copied(),
            size: image.size,
            id: image.id,
        };
        Ok(images.into_iter().map(stored).collect())
    }

    async fn remove_image(&self, id: &str) -> Result<()> {
        let image = Some(ImageSpec { image: id.into(), ..ImageSpec::default() });
        self.client.call(RemoveImageRequest { image }).await?;
        Ok(())
    }

    async fn measure_disks(&self, pods: &[PodUid]) {
        self.meter.measure_disks(pods).await;
    }

    async fn remove_leftovers(&self) -> Result<()> {
        // The files are listed first. A container exists before its files do, so none of a new one is taken for lost.
        let logs = self.logs.clone();
        let suspects = blocking(move || logs.suspects()).await?;
        let sandboxes = self.client.call(ListPodSandboxRequest { filter: None }).await?.items;
        let (mut containers, mut outcome) = (self.all_containers().await?, Ok(()));

        let is_stray =
            |it: &mut Container| labels::owner(&it.labels).is_none() && it.state() == ContainerState::ContainerExited;
        for stray in containers.extract_if(.., is_stray).collect::<Vec<_>>() {
            outcome = self.client.call(RemoveContainerRequest { container_id: stray.id }).await.map(drop).and(outcome);
        }
        for sandbox in sandboxes {
            let empty = containers.iter().all(|container| container.pod_sandbox_id != sandbox.id);
            if empty && labels::owner(&sandbox.labels).is_none() && sandbox.state() == PodSandboxState::SandboxNotready
            {
                let request = RemovePodSandboxRequest { pod_sandbox_id: sandbox.id };
                outcome = self.client.call(request).await.map(drop).and(outcome);
            }
        }

        let log_of = |container: &Container| {
            let (pod, run) = (labels::owner(&container.labels)?, container.metadata.as_ref()?);
            Some(self.logs.directory(&pod).ok()?.join(relative_path(&run.name, run.attempt)))
        };
        let held = containers.iter().filter_map(log_of).collect();
        blocking(move || LogFiles::remove_lost(&suspects, &held)).await?;
        Ok(outcome?)
    }
}

#[async_trait]
impl Logs for CriRuntime {
    fn live_logs(&self) -> &LiveLogs {
        &self.live_logs
    }

    async fn reopen_log(&self, id: &ContainerId) -> Result<()> {
        self.client.call(ReopenContainerLogRequest { container_id: id.to_string() }).await?;
        Ok(())
    }
}
