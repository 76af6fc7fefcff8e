//! Garbage collection beyond what the core does for each pod: unused images, the runtime's leftovers and, when the disk
//! is short, the containers of pods that have ended. It wakes every five minutes, and for the guard of the disk.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use ferrolet_backend::{Error, PodExt, Result};
use ferrolet_linux::{
    machine::Supply,
    pressure::{Resource, Signal},
};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};
use tracing::{info, warn};

use crate::{RETRY, Runtime, StoredImage, Tenants};

const PERIOD: Duration = Duration::from_secs(300);
/// An image that was just looked up or pulled is about to get its container.
const ABOUT_TO_BE_USED: Duration = Duration::from_secs(30);
/// Removals can be slow, and pods start meanwhile, so a listing older than this is taken again.
const LISTING_LIFE: Duration = Duration::from_secs(1);

/// When unused images are removed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ImagePolicy {
    /// `imageGCHighThresholdPercent`; 100 for never.
    pub high_percent: u32,
    /// `imageGCLowThresholdPercent`.
    pub low_percent: u32,
    /// `imageMinimumGCAge`.
    pub min_age: Duration,
    /// `imageMaximumGCAge`, if it is set.
    pub max_age: Option<Duration>,
}

impl ImagePolicy {
    fn bytes_to_free(&self, disk: Supply) -> u64 {
        let (capacity, available) = (i128::from(disk.capacity), i128::from(disk.available));
        if self.high_percent >= 100 || 100 - available * 100 / capacity.max(1) < self.high_percent.into() {
            return 0;
        }
        (capacity * (100 - i128::from(self.low_percent)) / 100 - available).try_into().unwrap_or(0)
    }
}

/// What is known of each image's past, by its id. It starts again with the agent.
#[derive(Default)]
struct History {
    images: HashMap<String, Seen>,
    first_listing: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Seen {
    first: Instant,
    last_used: Option<Instant>,
}

/// An image that may be removed.
struct Unused {
    image: StoredImage,
    overdue: bool,
}

impl History {
    /// Takes in a listing, and gives the images that may go, the least recently used first. Those that were there
    /// before the agent are of unknown age, and count as old only if the need is `urgent`.
    fn update(&mut self, images: Vec<StoredImage>, policy: &ImagePolicy, urgent: bool, now: Instant) -> Vec<Unused> {
        let first_listing = *self.first_listing.get_or_insert(now);
        let (earlier, mut unused) = (std::mem::take(&mut self.images), Vec::new());
        for image in images {
            let new = Seen { first: image.asked_for.unwrap_or(now), last_used: None };
            let mut seen = earlier.get(&image.id).copied().unwrap_or(new);
            seen.last_used = seen.last_used.max(image.asked_for).max(image.in_use.then_some(now));
            self.images.insert(image.id.clone(), seen);
            let needed = image.in_use || image.asked_for.is_some_and(|asked| now - asked < ABOUT_TO_BE_USED);
            if !needed && (now - seen.first >= policy.min_age || urgent && seen.first == first_listing) {
                let overdue = policy.max_age.is_some_and(|age| now - seen.last_used.unwrap_or(seen.first) > age);
                unused.push(Unused { image, overdue });
            }
        }
        unused.sort_by_key(|it| self.images.get(&it.image.id).map(|seen| (!it.overdue, seen.last_used, seen.first)));
        unused
    }
}

pub(crate) struct Collector<'a> {
    policy: ImagePolicy,
    node: &'a dyn Tenants,
    runtime: &'a dyn Runtime,
    /// Held while images are removed, so that two passes never count on the same image.
    history: Mutex<History>,
}

impl<'a> Collector<'a> {
    pub fn new(policy: ImagePolicy, node: &'a dyn Tenants, runtime: &'a dyn Runtime) -> Self {
        Self { policy, node, runtime, history: Mutex::default() }
    }

    pub async fn run(&self) {
        let mut failed_before = false;
        loop {
            let outcome = Box::pin(self.collect_images()).await;
            // The heartbeat reports a runtime that is down.
            if let Err(Error::Unavailable(_)) = outcome {
                sleep(10 * RETRY).await;
                continue;
            }
            if let Err(error) = &outcome {
                warn!(%error, "image garbage collection failed");
                // As under the kubelet, once is no news: at the start every image is too young to go.
                if failed_before {
                    self.node.warn("ImageGCFailed", error.to_string());
                }
            }
            failed_before = outcome.is_err();
            self.report(self.runtime.remove_leftovers().await);
            sleep(PERIOD).await;
        }
    }

    /// Frees all that can be freed without evicting. Containers go first, as they hold on to their images.
    pub async fn reclaim(&self, images: bool) {
        self.report(self.remove_ended_runs().await);
        self.report(self.runtime.remove_leftovers().await);
        if images && let Err(error) = self.remove_images(None).await {
            warn!(%error, "cannot remove unused images");
        }
    }

    fn report(&self, outcome: Result<()>) {
        if let Err(error) = outcome {
            warn!(%error, "container garbage collection failed");
            self.node.warn("ContainerGCFailed", error.to_string());
        }
    }

    /// A static pod's runs stay: nothing else says that it has run.
    async fn remove_ended_runs(&self) -> Result<()> {
        let mut outcome = Ok(());
        for pod in self.node.ended().iter().filter(|pod| !pod.is_static()) {
            let facts = match self.runtime.observe(&pod.to_ref()).await {
                Ok(facts) => facts,
                Err(error @ Error::Unavailable(_)) => return Err(error),
                Err(error) => {
                    outcome = Err(error);
                    continue;
                }
            };
            for run in facts.containers.iter().filter(|run| run.ended().is_some()) {
                match self.runtime.remove(&run.id).await {
                    Ok(()) | Err(Error::NotFound(_)) => {}
                    failed => outcome = failed,
                }
            }
        }
        outcome
    }

    async fn collect_images(&self) -> Result<()> {
        let disk = self.runtime.read(Resource::Disk).await?.of(Signal::ImageBytes);
        let wanted = disk.map_or(0, |disk| self.policy.bytes_to_free(disk));
        let freed = self.remove_images(Some(wanted)).await?;
        let (reason, message) = match disk {
            None if self.policy.high_percent < 100 => {
                ("InvalidDiskCapacity", "invalid capacity 0 on image filesystem".into())
            }
            _ if freed < wanted => (
                "FreeDiskSpaceFailed",
                format!(
                    "Failed to garbage collect required amount of images. Attempted to free {wanted} bytes, but only found \
                     {freed} bytes eligible to free."
                ),
            ),
            _ => return Ok(()),
        };
        self.node.warn(reason, message.clone());
        Err(Error::failed(message))
    }

    /// Removes the images that are overdue, and more until `wanted` bytes are free; without that, all that may go.
    /// One that stays spares no other.
    async fn remove_images(&self, wanted: Option<u64>) -> Result<u64> {
        let mut history = self.history.lock().await;
        let (mut freed, mut failure, mut tried) = (0_u64, None, HashSet::new());
        let (mut unused, mut listed) = (Vec::new().into_iter(), None::<Instant>);
        loop {
            if listed.is_none_or(|listed| listed.elapsed() > LISTING_LIFE) {
                let (images, now) = (self.runtime.images().await?, Instant::now());
                (unused, listed) = (history.update(images, &self.policy, wanted.is_none(), now).into_iter(), Some(now));
            }
            let Some(Unused { image, overdue }) = unused.find(|it| tried.insert(it.image.id.clone())) else { break };
            if wanted.is_some_and(|wanted| freed >= wanted) && !overdue {
                break;
            }
            match self.runtime.remove_image(&image.id).await {
                Ok(()) => {
                    info!(image = image.id, bytes = image.size, "removed an unused image");
                    history.images.remove(&image.id);
                    freed = freed.saturating_add(image.size);
                }
                Err(error @ Error::Unavailable(_)) => return Err(error),
                Err(error) => failure = Some(Error::failed(format!("cannot remove image {}: {error}", image.id))),
            }
        }
        failure.map_or(Ok(freed), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);
    const POLICY: ImagePolicy =
        ImagePolicy { high_percent: 85, low_percent: 80, min_age: Duration::from_secs(120), max_age: None };

    #[test]
    fn space_is_freed_from_the_high_mark_down_to_the_low() {
        for (high_percent, available, expected) in [(85, 160, 0), (85, 159, 41), (85, 0, 200), (100, 0, 0)] {
            let policy = ImagePolicy { high_percent, ..POLICY };
            assert_eq!(policy.bytes_to_free(Supply { capacity: 1000, available }), expected, "{available}");
        }
    }

    #[test]
    fn an_urgent_need_takes_the_images_from_before_the_start_but_no_new_one() {
        let (start, mut history) = (Instant::now(), History::default());
        let image = |id: &str| StoredImage { id: id.into(), size: 1, in_use: false, asked_for: None };
        assert!(history.update(vec![image("old")], &POLICY, false, start).is_empty());
        let unused = history.update(vec![image("old"), image("new")], &POLICY, true, start + MINUTE);
        assert_eq!(unused.into_iter().map(|it| it.image).collect::<Vec<_>>(), [image("old")]);
    }

    #[test]
    fn the_least_recently_used_go_first_and_the_young_and_needed_stay() {
        let (start, mut history) = (Instant::now(), History::default());
        let policy = ImagePolicy { max_age: Some(10 * MINUTE), ..POLICY };
        // A capital is in use. `j` belongs to a job that came and went at minute 7, between two listings.
        for (minute, listed, expected) in [
            (0, "ABcj", ""),
            (5, "Abcdj", "c j b"),
            (7, "Abcdj", "c d b"),
            (11, "abcdj", "c! b! d a j"),
            (12, "d", "d"),
            (13, "cd", "d"),
        ] {
            let image = |letter: char| StoredImage {
                id: letter.to_lowercase().to_string(),
                size: 1,
                in_use: letter.is_uppercase(),
                asked_for: (letter == 'j' && minute >= 7).then(|| start + 7 * MINUTE),
            };
            let unused = history.update(listed.chars().map(image).collect(), &policy, false, start + minute * MINUTE);
            let names: Vec<_> =
                unused.iter().map(|it| it.image.id.clone() + if it.overdue { "!" } else { "" }).collect();
            assert_eq!(names.join(" "), expected, "at minute {minute}");
        }
    }
}
