//! Graceful node shutdown: holds the machine back, through logind, until its pods have stopped in order of priority.

mod order;
mod record;

use std::{collections::BTreeMap, convert::Infallible, fs, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use ferrolet_backend::{PodExt, error_chain};
use ferrolet_cri::CriRuntime;
use ferrolet_node::NodeControl;
use ferrolet_rules::{stop::Failure, time::Backoff};
use ferrolet_systemd::Logind;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

pub use self::record::Record;

/// The stock kubelet's file, so that the two agents leave one between them.
const LOGIND_DROP_IN: &str = "/etc/systemd/logind.conf.d/99-kubelet.conf";
const RELOAD_CHECKS: u32 = 6;
/// How long the last statuses get to reach the API server, which nothing waits for.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// A node that stops its pods when its machine shuts down.
pub struct Shutdown {
    /// Each group's time, by the priority at which it begins.
    pub periods: BTreeMap<i32, Duration>,
    pub control: NodeControl,
    pub runtime: Arc<CriRuntime>,
    pub record: Record,
}

impl Shutdown {
    /// Follows logind for ever.
    pub async fn watch(self) {
        let record = self.record.clone();
        self.control.add_metrics(move |page| record.write_metrics(page));
        for failures in 1.. {
            let Err(error) = self.follow().await;
            tracing::warn!(error = error_chain(&*error), "a shutdown would not wait for pods; trying again");
            sleep(Backoff::STEP.after(failures)).await;
        }
    }

    async fn follow(&self) -> Result<Infallible> {
        let mut logind = Logind::connect().await?;
        if let Err(error) = allow_delay(&logind, self.periods.values().sum()).await {
            tracing::warn!(error = error_chain(&*error), "logind may cut a graceful shutdown short");
        }
        loop {
            // logind refuses this during a shutdown, so to have it is to know that there is none.
            let delay = logind.delay_shutdown("kubelet", "Pods need time to stop").await?;
            self.set_shutting_down(false);
            wait_for(&mut logind, true).await?;
            tracing::info!("the machine is shutting down; stopping pods");
            self.set_shutting_down(true);
            let stop = async {
                self.record.around(self.stop_pods()).await;
                sleep(LAST_WORDS).await;
                tracing::info!("letting the shutdown go on");
                drop(delay);
                std::future::pending().await
            };
            tokio::select! {
                outcome = wait_for(&mut logind, false) => outcome?,
                () = stop => {}
            }
            tracing::info!("the shutdown is called off");
        }
    }

    fn set_shutting_down(&self, shutting_down: bool) {
        self.runtime.set_shutting_down(shutting_down);
        self.control.node().set_shutting_down(shutting_down);
    }

    async fn stop_pods(&self) {
        let message = "Pod was terminated in response to imminent node shutdown.";
        let failure = Failure { disruption: true, ..Failure::new("Terminated", message) };
        let active = self.control.pods().into_iter().filter(|snapshot| snapshot.active);
        let pods = active.map(|snapshot| (snapshot.pod.spec().priority.unwrap_or(0), snapshot.pod));
        for (period, pods) in order::groups(&self.periods, pods) {
            let stops = pods.iter().map(|pod| self.control.evict(pod.uid(), failure.clone(), period));
            if timeout(period, join_all(stops)).await.is_err() {
                tracing::warn!(?period, "a group of pods has not stopped in its time; going on to the next");
            }
        }
    }
}

async fn wait_for(logind: &mut Logind, shutting_down: bool) -> Result<()> {
    while logind.notice().await? != shutting_down {}
    Ok(())
}

/// Raises logind's `InhibitDelayMaxSec` if it is below `needed`.
async fn allow_delay(logind: &Logind, needed: Duration) -> Result<()> {
    let mut allowed = logind.longest_delay().await?;
    if allowed >= needed {
        return Ok(());
    }
    let content = format!("[Login]\nInhibitDelayMaxSec={}\n", needed.as_millis().div_ceil(1000));
    let write = || {
        Path::new(LOGIND_DROP_IN).parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(LOGIND_DROP_IN, content)
    };
    tokio::task::spawn_blocking(write).await?.with_context(|| format!("cannot write {LOGIND_DROP_IN}"))?;
    logind.reload().await?;
    for check in 0..RELOAD_CHECKS {
        if allowed < needed {
            sleep(Duration::from_millis(100 << check)).await;
            allowed = logind.longest_delay().await?;
        }
    }
    ensure!(allowed >= needed, "a file that overrides {LOGIND_DROP_IN} keeps InhibitDelayMaxSec at {allowed:?}");
    Ok(())
}
