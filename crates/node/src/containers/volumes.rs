//! The step that sets one volume up and then keeps it current.

use std::{future::pending, sync::Arc, time::Duration};

use ferrolet_api::Subject;
use ferrolet_backend::{Error, PodExt, Result, VolumeContent};
use ferrolet_formats::go_quote;
use ferrolet_resolve::VolumeFeed;
use ferrolet_rules::{admission::volume_belongs, lifecycle::Done, time::Backoff};
use futures_util::future::OptionFuture;
use tokio_util::sync::CancellationToken;

use super::steps::{Progress, Site, cuttable};
use crate::shared::as_host;

/// A persistent volume's way of asking that its users be in a group.
const GROUP_ANNOTATION: &str = "pv.beta.kubernetes.io/gid";

struct Keeper {
    site: Arc<Site>,
    index: usize,
    feed: VolumeFeed,
}

pub(super) async fn set_up(site: Arc<Site>, index: usize, cancel: CancellationToken) -> Progress {
    let name = site.pod().volumes()[index].name.clone();
    let feed = site.shared.resolver.volume(site.pod.clone(), &name, &site.shared.view().allocatable);
    let mut keeper = Keeper { site, index, feed };
    let Some(content) = cancel.run_until_cancelled(keeper.feed.current()).await else {
        return Progress::Over(Ok(Done::Cancelled));
    };
    let has_files = matches!(content, Ok(VolumeContent::Files(_)));
    let rest = Box::pin(keeper.write_first(content, cancel));
    if has_files { Progress::VolumeFound(index, rest) } else { rest.await }
}

/// As with the stock kubelet, a change to the pod's annotations brings a refresh forward.
async fn refresh_due(site: Arc<Site>, period: Duration) {
    let (mut pod, before) = (site.pod.clone(), site.pod().metadata.annotations.clone());
    let annotated = async {
        if pod.wait_for(|pod| pod.metadata.annotations != before).await.is_err() {
            pending().await
        }
    };
    // Either way it is time.
    let _ = tokio::time::timeout(period, annotated).await;
}

impl Keeper {
    async fn write_first(mut self, content: Result<VolumeContent>, cancel: CancellationToken) -> Progress {
        match cancel.run_until_cancelled(self.write_until_done(Some(content))).await {
            None => Progress::Over(Ok(Done::Cancelled)),
            Some(Ok(())) if self.feed.is_live() || self.refresh_period().is_some() => {
                Progress::VolumeReady(self.index, cuttable(cancel, self.keep_current()))
            }
            Some(outcome) => Progress::Over(outcome.map(|()| Done::Nothing)),
        }
    }

    async fn keep_current(mut self) -> Result<Done> {
        loop {
            let due = self.refresh_period().map(|period| Box::pin(refresh_due(Arc::clone(&self.site), period)));
            tokio::select! {
                () = self.feed.changed() => {}
                Some(()) = OptionFuture::from(due) => {}
            }
            // Boxed, so that a volume at rest is small.
            Box::pin(self.write_until_done(None)).await?;
        }
    }

    fn refresh_period(&self) -> Option<Duration> {
        let pod = self.site.pod();
        self.site.runtime.storage()?.refresh_period(&pod.uid().into(), &pod.volumes()[self.index].name)
    }

    /// Retries here instead of through the plan, to keep the feed: a missing source is then used the moment it appears.
    async fn write_until_done(&mut self, mut at_hand: Option<Result<VolumeContent>>) -> Result<()> {
        let mut failures = 0;
        loop {
            let error = match self.write(at_hand.take()).await {
                Ok(()) => return Ok(()),
                Err(rejected @ Error::Rejected { .. }) => return Err(rejected),
                Err(error) => error,
            };
            let pod = self.site.pod();
            let message =
                format!("MountVolume.SetUp failed for volume {} : {error}", go_quote(&pod.volumes()[self.index].name));
            if failures == 0 {
                tracing::info!(pod = %pod.to_ref(), "{message}");
            }
            self.site.shared.recorder.warning(&Subject::pod(&pod), "FailedMount", message);
            failures += 1;
            // Either way it is time for another try.
            let _ = tokio::time::timeout(Backoff::VOLUME.after(failures), self.feed.changed()).await;
        }
    }

    async fn write(&mut self, at_hand: Option<Result<VolumeContent>>) -> Result<()> {
        let storage =
            self.site.runtime.storage().ok_or_else(|| Error::failed("this node has no storage for volumes"))?;
        let content = match at_hand {
            Some(content) => content?,
            None => self.feed.current().await?,
        };
        if let VolumeContent::Claimed(volume) = &content {
            // A pod that names its node goes around the scheduler, and a local volume's path means other data here.
            if !volume_belongs(volume, as_host(&self.site.shared.view())) {
                let name = go_quote(volume.metadata.name.as_deref().unwrap_or_default());
                return Err(Error::failed(format!(
                    "NodeAffinity check failed: persistent volume {name} is not on this node"
                )));
            }
            let group = volume.metadata.annotations.as_ref().and_then(|annotations| annotations.get(GROUP_ANNOTATION));
            let group = group
                .map(|group| group.parse().map_err(|_| Error::failed(format!("{GROUP_ANNOTATION} is not a number"))));
            let groups = &mut self.site.found.lock().volume_groups;
            groups.extend(group.transpose()?.filter(|group| !groups.contains(group)));
        }
        let pod = self.site.pod();
        storage.set_up(&pod, &pod.volumes()[self.index], content).await
    }
}
