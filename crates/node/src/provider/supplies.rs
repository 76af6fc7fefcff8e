//! Gathers all that a pod refers to, for a provider that takes it in one piece.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    net::IpAddr,
    sync::Arc,
};

use ferrolet_backend::{Error, Feature, OrEmpty, PodExt, ResolvedPod, VolumeContent, api::Pod};
use ferrolet_formats::go_quote;
use ferrolet_resolve::{Placement, References, VolumeFeed};
use ferrolet_rules::{status::pod_addresses, time::Backoff};
use futures_util::future::{OptionFuture, select_all};
use tokio::{sync::watch, time::Instant};

use crate::{
    clock::{jittered, sleep_until},
    shared::Shared,
};

pub(super) struct Supplies {
    pods: watch::Receiver<Arc<Pod>>,
    /// The pod's [`fingerprint`] when it was last gathered. An adopted pod has none, and is due at once: its files may
    /// have changed while no agent ran, and its tokens need renewing.
    gathered: Option<u64>,
    /// The [`digest`] of what the provider holds, if that is known.
    delivered: Option<u64>,
    failures: u32,
    retry_at: Option<Instant>,
    /// The sources of the pod's variables, until it is submitted.
    references: Option<References>,
    feeds: Vec<(String, VolumeFeed)>,
}

impl Supplies {
    pub fn new(shared: &Shared, pods: watch::Receiver<Arc<Pod>>) -> Self {
        let (pod, node) = (Arc::clone(&pods.borrow()), shared.view());
        let takes_files = shared.capabilities().features.contains(&Feature::FileVolumes);
        let file_volumes = pod.volumes().iter().filter(|volume| {
            let mut mounts = pod.declared_containers().flat_map(|container| container.volume_mounts.or_empty());
            let has_files = volume.config_map.is_some()
                || volume.secret.is_some()
                || volume.downward_api.is_some()
                || volume.projected.is_some();
            takes_files && has_files && mounts.any(|mount| mount.name == volume.name)
        });
        let feed = |name: &String| (name.clone(), shared.resolver.volume(pods.clone(), name, &node.allocatable));
        let feeds = file_volumes.map(|volume| feed(&volume.name)).collect();
        let references = Some(shared.resolver.references(&pod));
        Self { gathered: None, delivered: None, failures: 0, retry_at: None, references, feeds, pods }
    }

    /// A running container's variables do not follow their sources, so those need no watching.
    pub fn forget_variables(&mut self) {
        self.references = None;
    }

    /// All that can be resolved, and the first reason why something cannot.
    pub async fn gather(&mut self, shared: &Shared, own_ips: &[IpAddr]) -> (ResolvedPod, Option<Error>) {
        let (pod, node) = (Arc::clone(&self.pods.borrow()), shared.view());
        (self.gathered, self.retry_at) = (Some(fingerprint(&pod)), None);
        let placement = Placement {
            pod_ips: pod_addresses(if own_ips.is_empty() { &node.ips } else { own_ips }, &node.ips),
            host_ips: node.ips.clone(),
            allocatable: node.allocatable.clone(),
        };
        let (mut resolved, mut problem) = (ResolvedPod { pod: Arc::clone(&pod), ..ResolvedPod::default() }, None);
        for (name, feed) in &mut self.feeds {
            match feed.current().await {
                Ok(VolumeContent::Files(files)) => drop(resolved.files.insert(name.clone(), files)),
                Ok(VolumeContent::Declared | VolumeContent::Claimed(_)) => {}
                Err(error @ Error::Rejected { .. }) => problem = Some(error),
                Err(error) => {
                    let message = format!("MountVolume.SetUp failed for volume {} : {error}", go_quote(name));
                    problem.get_or_insert(Error::waiting("FailedMount", message));
                }
            }
        }
        for container in pod.declared_containers() {
            match shared.resolver.process(&pod, container, &placement, &Default::default()).await {
                Ok(process) => drop(resolved.processes.insert(container.name.clone(), process)),
                Err(error) => _ = problem.get_or_insert(error),
            }
            if let Some(image) = container.image.as_ref().filter(|image| !resolved.credentials.contains_key(*image)) {
                resolved.credentials.insert(image.clone(), shared.resolver.credentials(&pod, image).await);
            }
        }
        (resolved, problem)
    }

    pub fn is_delivered(&self, resolved: &ResolvedPod) -> bool {
        self.delivered == Some(digest(resolved))
    }

    pub fn delivered(&mut self, resolved: &ResolvedPod) {
        (self.delivered, self.failures) = (Some(digest(resolved)), 0);
    }

    pub fn undelivered(&mut self) {
        (self.delivered, self.failures) = (None, self.failures.saturating_add(1));
        self.retry_at = Some(Instant::now() + jittered(Backoff::STEP.after(self.failures)));
    }

    /// Resolves when another gathering may give something else, or the last one is to be delivered again.
    pub async fn changed(&mut self) {
        let Self { pods, gathered, retry_at, references, feeds, .. } = self;
        let has_feeds = !feeds.is_empty();
        let any_feed = async { select_all(feeds.iter_mut().map(|(_, feed)| Box::pin(feed.changed()))).await.0 };
        tokio::select! {
            () = any_feed, if has_feeds => {}
            Some(()) = OptionFuture::from(references.as_mut().map(References::changed)) => {}
            () = sleep_until(*retry_at) => {}
            true = async { pods.wait_for(|pod| Some(fingerprint(pod)) != *gathered).await.is_ok() } => {}
        }
    }
}

/// Tells a change to the pod from one to its status.
fn fingerprint(pod: &Pod) -> u64 {
    let mut hasher = DefaultHasher::new();
    (pod.metadata.generation, &pod.metadata.labels, &pod.metadata.annotations).hash(&mut hasher);
    hasher.finish()
}

fn digest(resolved: &ResolvedPod) -> u64 {
    let mut hasher = DefaultHasher::new();
    fingerprint(&resolved.pod).hash(&mut hasher);
    for (volume, files) in &resolved.files {
        (volume, files.len()).hash(&mut hasher);
        files.iter().for_each(|file| (&file.path, &file.data).hash(&mut hasher));
    }
    hasher.finish()
}
