//! Gathers all that a pod refers to, for a provider that takes it in one piece.

use std::{net::IpAddr, sync::Arc};

use ferrolet_backend::{Error, Feature, PodExt, ResolvedPod, Result, VolumeContent, api::Pod};
use ferrolet_formats::go_quote;
use ferrolet_resolve::{Placement, References, VolumeFeed};
use ferrolet_rules::{status::pod_addresses, time::Backoff};
use futures_util::future::select_all;
use tokio::{sync::watch, time::Instant};

use crate::{clock::sleep_until, shared::Shared};

pub(super) struct Supplies {
    pods: watch::Receiver<Arc<Pod>>,
    /// The generation, labels and annotations last gathered, to tell a change to the pod from one to its status.
    gathered: u64,
    /// How often in a row a change has failed to arrive, and when to try again.
    retry: Option<(u32, Instant)>,
    references: References,
    feeds: Vec<(String, VolumeFeed)>,
}

impl Supplies {
    pub fn new(shared: &Shared, pods: watch::Receiver<Arc<Pod>>) -> Self {
        let (pod, node) = (Arc::clone(&pods.borrow()), shared.view());
        let takes_files = shared.capabilities().features.contains(&Feature::FileVolumes);
        let file_volumes = pod.volumes().iter().filter(|volume| {
            let mounts = pod.declared_containers().flat_map(|container| container.volume_mounts.iter().flatten());
            let has_files = volume.config_map.is_some()
                || volume.secret.is_some()
                || volume.downward_api.is_some()
                || volume.projected.is_some();
            takes_files && has_files && mounts.map(|mount| &mount.name).any(|name| *name == volume.name)
        });
        let feed = |name: &String| (name.clone(), shared.resolver.volume(pods.clone(), name, &node.allocatable));
        let feeds = file_volumes.map(|volume| feed(&volume.name)).collect();
        Self { gathered: fingerprint(&pod), retry: None, references: shared.resolver.references(&pod), feeds, pods }
    }

    pub async fn gather(&mut self, shared: &Shared, own_ips: &[IpAddr]) -> Result<ResolvedPod> {
        let (pod, node) = (Arc::clone(&self.pods.borrow()), shared.view());
        self.gathered = fingerprint(&pod);
        let placement = Placement {
            pod_ips: pod_addresses(if own_ips.is_empty() { &node.ips } else { own_ips }, &node.ips),
            host_ips: node.ips.clone(),
            allocatable: node.allocatable.clone(),
        };
        let mut resolved = ResolvedPod { pod: Arc::clone(&pod), ..ResolvedPod::default() };
        for (name, feed) in &mut self.feeds {
            let failed = |error| {
                Error::waiting(
                    "FailedMount",
                    format!("MountVolume.SetUp failed for volume {} : {error}", go_quote(name)),
                )
            };
            if let VolumeContent::Files(files) = feed.current().await.map_err(failed)? {
                resolved.files.insert(name.clone(), files);
            }
        }
        for container in pod.declared_containers() {
            resolved
                .processes
                .insert(container.name.clone(), shared.resolver.process(&pod, container, &placement).await?);
            if let Some(image) = container.image.as_ref().filter(|image| !resolved.credentials.contains_key(*image)) {
                resolved.credentials.insert(image.clone(), shared.resolver.credentials(&pod, image).await);
            }
        }
        Ok(resolved)
    }

    pub fn delivered(&mut self) {
        self.retry = None;
    }

    pub fn undelivered(&mut self) {
        let failures = self.retry.map_or(1, |(failures, _)| failures.saturating_add(1));
        self.retry = Some((failures, Instant::now() + Backoff::STEP.after(failures)));
    }

    /// Resolves when another gathering may give something else, or the last one is to be delivered again.
    pub async fn changed(&mut self) {
        let Self { pods, gathered, retry, references, feeds } = self;
        let has_feeds = !feeds.is_empty();
        let any_feed = async { select_all(feeds.iter_mut().map(|(_, feed)| Box::pin(feed.changed()))).await.0 };
        tokio::select! {
            () = any_feed, if has_feeds => {}
            () = references.changed() => {}
            () = sleep_until(retry.map(|(_, at)| at)) => {}
            true = async { pods.wait_for(|pod| fingerprint(pod) != *gathered).await.is_ok() } => {}
        }
    }
}

fn fingerprint(pod: &Pod) -> u64 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    let metadata = &pod.metadata;
    BuildHasherDefault::<DefaultHasher>::default().hash_one((
        metadata.generation,
        &metadata.labels,
        &metadata.annotations,
    ))
}
