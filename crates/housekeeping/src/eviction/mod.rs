//! Eviction: for a shortage on the node, and for a pod's own storage limits.
//!
//! [`gauge`] decides when to act and [`victim`] against whom; both are pure. [`guard`] takes the readings and acts.

mod gauge;
mod guard;
mod limits;
mod victim;

use std::time::Duration;

use ferrolet_backend::Pressure;
use ferrolet_linux::pressure::Resource;
use futures_util::future::join_all;
use parking_lot::Mutex;

pub use self::gauge::{Level, Threshold};
use self::{gauge::Gauge, guard::Guard};
use crate::{Runtime, Tenants, garbage::Collector};

/// How often readings are taken when nothing prompts one.
const PERIOD: Duration = Duration::from_secs(10);
/// The grace period of a hard eviction, and the least of any.
const SHORT_GRACE: Duration = Duration::from_secs(1);

/// When pods are evicted.
#[derive(Debug, Clone, PartialEq)]
pub struct EvictionSettings {
    /// `evictionHard` and `evictionSoft`.
    pub thresholds: Vec<Threshold>,
    /// `evictionMaxPodGracePeriod`; `None` for the pod's own.
    pub soft_grace: Option<Duration>,
    /// `evictionPressureTransitionPeriod`.
    pub transition: Duration,
    /// `localStorageCapacityIsolation`.
    pub storage_limits: bool,
}

pub(crate) async fn run(
    settings: &EvictionSettings,
    node: &dyn Tenants,
    runtime: &dyn Runtime,
    collector: &Collector<'_>,
    mut shown: Pressure,
) {
    let pressure = Mutex::new(shown);
    let soft_grace = settings.soft_grace.map_or(Duration::MAX, |grace| grace.max(SHORT_GRACE));
    let guards = [Resource::Memory, Resource::Disk, Resource::Pids].map(|resource| {
        let own = settings.thresholds.iter().filter(|threshold| threshold.signal.resource() == resource);
        let shown_at = condition(&mut shown, resource).then(tokio::time::Instant::now);
        let gauge = Gauge::new(resource, own.copied().collect(), settings.transition, shown_at);
        Guard { resource, gauge, soft_grace, node, runtime, collector, pressure: &pressure }.run()
    });
    let limits = async {
        if settings.storage_limits {
            limits::enforce(node, runtime).await;
        }
    };
    tokio::join!(join_all(guards), limits);
}

fn condition(pressure: &mut Pressure, resource: Resource) -> &mut bool {
    match resource {
        Resource::Memory => &mut pressure.memory,
        Resource::Disk => &mut pressure.disk,
        Resource::Pids => &mut pressure.pids,
    }
}
