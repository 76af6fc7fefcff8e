//! Keeps a real node from running out: eviction, garbage collection and log rotation.
//!
//! [`run`] drives one loop for each job, so that none waits for another: a slow disk never delays the answer to a
//! shortage of memory. They reach the node through [`Tenants`] and the runtime through [`Runtime`].
//!
//! An idle node pays for a few node-wide readings every ten seconds and a look at its images every five minutes. Pods
//! are measured only when a threshold is crossed or they have a storage limit, and a log only when it is written to.

mod allocatable;
mod eviction;
mod garbage;
mod logs;
mod tenants;
mod traits;

use std::time::Duration;

use ferrolet_backend::Pressure;

pub use crate::{
    eviction::{EvictionSettings, Level, Threshold},
    garbage::ImagePolicy,
    logs::{LiveLogs, LogPolicy},
    tenants::NodeTenants,
    traits::*,
};

/// The kubelet's settings for this crate.
#[derive(Debug, Clone, PartialEq)]
pub struct Settings {
    /// When pods are evicted.
    pub eviction: EvictionSettings,
    /// When images are removed.
    pub images: ImagePolicy,
    /// When logs are rotated, if ever.
    pub logs: Option<LogPolicy>,
    /// Whether `enforceNodeAllocatable` has `pods`.
    pub enforce_allocatable: bool,
}

/// Looks after a node for ever. `shown` is what its Node object says at the start, which holds for a transition period.
pub async fn run(settings: &Settings, node: &dyn Tenants, runtime: &dyn Runtime, shown: Pressure) {
    let collector = garbage::Collector::new(settings.images, node, runtime);
    let rotation = async {
        if let Some(policy) = settings.logs {
            logs::rotate(policy, runtime).await;
        }
    };
    let allocatable = async {
        if settings.enforce_allocatable {
            allocatable::enforce(node, runtime).await;
        }
    };
    tokio::join!(
        eviction::run(&settings.eviction, node, runtime, &collector, shown),
        collector.run(),
        rotation,
        allocatable,
    );
}

/// How soon a runtime that did not answer is asked again.
const RETRY: Duration = Duration::from_secs(1);

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
