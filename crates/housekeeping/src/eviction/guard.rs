//! The loop that guards one resource. It wakes on the period, at the gauge's deadline, when memory falls below the next
//! level that matters, and when its victim has gone.

use std::{sync::Arc, time::Duration};

use ferrolet_backend::{
    Error, PodExt, PodUid, Pressure, Result,
    api::Pod,
    stats::{Detail, Summary},
};
use ferrolet_linux::pressure::{Readings, Resource, Signal};
use ferrolet_rules::stop::{Failure, Stop};
use futures_util::{
    FutureExt,
    future::{BoxFuture, OptionFuture, join_all, select_all},
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{debug, warn};

use super::{
    PERIOD, SHORT_GRACE, condition,
    gauge::{Breach, Gauge, Step},
    victim,
};
use crate::{RETRY, Runtime, Tenants, garbage::Collector};

/// How long past its grace period a victim may take to go before the next is chosen.
const LEAVING_LIMIT: Duration = Duration::from_secs(30);

pub struct Guard<'a> {
    pub resource: Resource,
    pub gauge: Gauge,
    pub soft_grace: Duration,
    pub node: &'a dyn Tenants,
    pub runtime: &'a dyn Runtime,
    pub collector: &'a Collector<'a>,
    /// All three conditions, as they were last published.
    pub pressure: &'a Mutex<Pressure>,
}

struct Victim<'a> {
    pod: Arc<Pod>,
    failure: Failure,
    gone: BoxFuture<'a, ()>,
}

/// A wait for memory to fall below one of some levels. It is kept while they stay, as it is registered with the kernel.
struct Alarm<'a> {
    floors: Vec<(Signal, i64)>,
    rung: BoxFuture<'a, ()>,
}

impl<'a> Guard<'a> {
    pub async fn run(mut self) {
        let (mut victim, mut alarm) = (None::<Victim>, None::<Alarm>);
        let (mut evicted, mut failing) = (Vec::new(), false);
        while !self.gauge.is_spent() {
            let time = Instant::now();
            let next = match self.runtime.read(self.resource).await {
                Ok(readings) => {
                    failing = false;
                    let step = self.gauge.observe(&readings, time);
                    self.publish();
                    if let Some(step) = step {
                        Box::pin(self.take(step, &readings, &mut victim, &mut evicted)).await;
                    }
                    self.gauge.deadline().map_or(time + PERIOD, |deadline| deadline.min(time + PERIOD))
                }
                Err(error) => {
                    if !std::mem::replace(&mut failing, true) {
                        warn!(resource = ?self.resource, %error, "cannot measure the node; its pressure stays as it is");
                    }
                    Instant::now() + RETRY
                }
            };
            let floors = if self.resource == Resource::Memory && !failing { self.gauge.floors() } else { Vec::new() };
            if alarm.as_ref().is_none_or(|alarm| alarm.floors != floors) {
                alarm = (!floors.is_empty()).then(|| self.alarm(floors));
            }
            tokio::select! {
                biased;
                Some(()) = OptionFuture::from(victim.as_mut().map(|victim| &mut victim.gone)) => {
                    victim = None;
                    self.gauge.remedied(Instant::now());
                }
                Some(()) = OptionFuture::from(alarm.as_mut().map(|alarm| &mut alarm.rung)) => alarm = None,
                () = sleep_until(next) => {}
            }
        }
    }

    fn publish(&self) {
        let (mut all, pressed) = (self.pressure.lock(), self.gauge.pressure());
        if std::mem::replace(condition(&mut all, self.resource), pressed) != pressed {
            self.node.set_pressure(*all);
        }
    }

    fn alarm(&self, floors: Vec<(Signal, i64)>) -> Alarm<'a> {
        let waits: Vec<_> = floors.iter().map(|(signal, floor)| self.runtime.memory_below(*signal, *floor)).collect();
        let rung = async {
            if let (Err(error), ..) = select_all(waits).await {
                debug!(%error, "cannot watch memory between readings");
                sleep(PERIOD).await;
            }
        };
        Alarm { floors, rung: rung.boxed() }
    }

    async fn take(
        &mut self,
        step: Step,
        readings: &Readings,
        victim: &mut Option<Victim<'a>>,
        evicted: &mut Vec<PodUid>,
    ) {
        match (step, victim.take()) {
            (Step::Reclaim(breach), _) => {
                self.announce(&breach);
                let frees_images =
                    !readings.images_apart || matches!(breach.signal, Signal::ImageBytes | Signal::ImageInodes);
                self.collector.reclaim(frees_images).await;
                self.gauge.remedied(Instant::now());
            }
            (Step::Evict(breach), _) => {
                if self.resource != Resource::Disk {
                    self.announce(&breach);
                }
                *victim = self.evict_one(&breach, readings, evicted).await;
                if victim.is_none() {
                    self.gauge.found_no_victim(Instant::now());
                }
            }
            (Step::Hasten, leaving) => *victim = leaving.map(|it| self.evict(it.pod, it.failure, SHORT_GRACE)),
            (Step::Kill, leaving) => *victim = leaving.map(|it| self.kill(it)),
        }
    }

    fn announce(&self, breach: &Breach) {
        self.node
            .warn("EvictionThresholdMet", format!("Attempting to reclaim {}", victim::resource_name(breach.signal)));
    }

    /// `evicted` holds the earlier victims that are still active, which it is no use to choose again.
    async fn evict_one(&self, breach: &Breach, readings: &Readings, evicted: &mut Vec<PodUid>) -> Option<Victim<'a>> {
        let mut pods = self.node.active(|pod| !pod.is_critical());
        evicted.retain(|uid| pods.iter().any(|pod| pod.uid() == &**uid));
        pods.retain(|pod| !evicted.iter().any(|uid| pod.uid() == &**uid));
        if pods.is_empty() {
            warn!(signal = breach.signal.name(), "a threshold is crossed, and there is no pod that may be evicted");
            return None;
        }
        let cannot_rank = |error: &Error| warn!(%error, "cannot measure the pods, so none is evicted");
        let summary = self.measure(&pods).await.inspect_err(cannot_rank).ok()?;
        let (pod, failure) = victim::choose(breach, readings.images_apart, &pods, &summary.pods)?;
        warn!(pod = %pod.to_ref(), cause = failure.message, "evicting");
        self.node.count_eviction(breach.signal.name());
        evicted.push(pod.uid().into());
        Some(self.evict(pod.clone(), failure, if breach.hard { SHORT_GRACE } else { self.soft_grace }))
    }

    async fn measure(&self, pods: &[Arc<Pod>]) -> Result<Summary> {
        if self.resource == Resource::Disk {
            let uids: Vec<_> = pods.iter().map(|pod| pod.uid().into()).collect();
            // Older figures will do for a disk that is too slow to walk.
            let _ = timeout(PERIOD, self.runtime.measure_disks(&uids)).await;
        }
        let detail = if self.resource == Resource::Memory { Detail::CpuAndMemory } else { Detail::Full };
        let answer = timeout(PERIOD, self.runtime.stats(pods, detail)).await;
        answer.map_err(|_| Error::Unavailable("no answer in time".into()))?
    }

    fn evict(&self, pod: Arc<Pod>, failure: Failure, grace: Duration) -> Victim<'a> {
        let (node, id, cause) = (self.node, pod.to_ref(), failure.clone());
        let limit = grace.min(Stop::of(&pod).grace).saturating_add(LEAVING_LIMIT);
        let gone = async move {
            if timeout(limit, node.evict(&id.uid, cause, grace)).await.is_err() {
                warn!(pod = %id, "an evicted pod is slow to go, and is no longer waited for");
            }
        };
        Victim { pod, failure, gone: gone.boxed() }
    }

    /// The core gives every container two seconds, so this goes to the runtime. The core still sees the pod out.
    fn kill(&self, victim: Victim<'a>) -> Victim<'a> {
        let (runtime, pod) = (self.runtime, victim.pod.to_ref());
        warn!(%pod, "memory is still falling; killing the evicted pod");
        let kill = async move {
            let facts = runtime.observe(&pod).await?;
            let stops =
                facts.containers.iter().filter(|run| run.is_running()).map(|run| runtime.stop(&run.id, Duration::ZERO));
            join_all(stops).await.into_iter().collect::<Result<()>>()
        };
        let kill = kill.then(async |outcome| {
            if let Err(error) = outcome {
                warn!(%error, "cannot kill the evicted pod early");
            }
            std::future::pending().await
        });
        Victim { gone: select_all([victim.gone, kill.boxed()]).map(drop).boxed(), ..victim }
    }
}
