//! Joins housekeeping to the node and to the kubelet's settings.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use ferrolet_backend::{Pressure, api::NodeCondition};
use ferrolet_config::{self as config, Cgroups};
use ferrolet_cri::CriRuntime;
use ferrolet_housekeeping::{EvictionSettings, ImagePolicy, Level, LogPolicy, NodeTenants, Settings, Threshold};
use ferrolet_linux::{
    HostSettings,
    cgroups::{CgroupMount, reserve},
    pressure::Signal,
};
use ferrolet_node::{Client, NodeControl, storage::blocking};
use ferrolet_rules::resources::CPU;

use super::translate::amount;

/// The longest that a silent API server delays the start.
const NODE_WAIT: Duration = Duration::from_secs(1);

/// Sets the limits of the reserved cgroups, and refuses cgroup v1 if that is asked for.
pub async fn prepare_cgroups(settings: &Cgroups) -> Result<()> {
    let mount = CgroupMount::open(&HostSettings::default().cgroup_mount)?;
    ensure!(mount.is_unified() || !settings.fail_cgroup_v1, "this host has cgroup v1, which failCgroupV1 forbids");
    for (field, reserved) in [("systemReserved", &settings.system_reserved), ("kubeReserved", &settings.kube_reserved)]
    {
        let Some(enforcement) = &reserved.enforcement else { continue };
        let enforced = reserved.resources.iter().filter(|(name, _)| *name == CPU || !enforcement.compressible_only);
        let amounts = enforced.map(|(name, quantity)| (name.clone(), amount(name, quantity))).collect();
        let (mount, cgroup) = (mount.clone(), enforcement.cgroup.clone());
        blocking(move || reserve(&mount, &cgroup, &amounts)).await.with_context(|| {
            format!("cannot enforce {field} on the cgroup {}, which must exist", enforcement.cgroup)
        })?;
    }
    Ok(())
}

/// Starts housekeeping for a node that does not run yet, so that its first status keeps the pressure that the Node shows.
pub async fn start(
    settings: &config::Settings,
    name: &str,
    client: Option<&Client>,
    node: NodeControl,
    runtime: Arc<CriRuntime>,
) {
    let shown = match client {
        Some(client) => shown_pressure(client, name).await.unwrap_or_default(),
        None => Pressure::default(),
    };
    node.node().set_pressure(shown);
    let (settings, core) = (translate(settings), NodeTenants::new(node, name));
    tokio::spawn(async move { ferrolet_housekeeping::run(&settings, &core, &*runtime, shown).await });
}

/// The heartbeat reports an API server that fails.
async fn shown_pressure(client: &Client, name: &str) -> Option<Pressure> {
    let path = ferrolet_api::path::core("nodes", None, name);
    let node = tokio::time::timeout(NODE_WAIT, client.get::<ferrolet_backend::api::Node>(&path)).await.ok()?.ok()?;
    let conditions = node.status?.conditions?;
    let shows = |kind| conditions.iter().any(|NodeCondition { type_, status, .. }| type_ == kind && status == "True");
    Some(Pressure { memory: shows("MemoryPressure"), disk: shows("DiskPressure"), pids: shows("PIDPressure") })
}

fn translate(settings: &config::Settings) -> Settings {
    let (eviction, garbage, logs) = (&settings.eviction, &settings.garbage, &settings.container_logs);
    let mut thresholds: Vec<_> = eviction.thresholds.iter().filter_map(threshold).collect();
    // The hard margin of the machine's memory is also kept within the pods' share (`addAllocatableThresholds`).
    let hard_memory = thresholds.iter().find(|it| it.signal == Signal::Memory && it.patience.is_none());
    let for_pods = hard_memory.map(|threshold| Threshold { signal: Signal::PodsMemory, ..*threshold });
    thresholds.extend(for_pods.filter(|_| settings.cgroups.enforce_pods));
    Settings {
        eviction: EvictionSettings {
            thresholds,
            soft_grace: eviction.max_pod_grace_period,
            transition: eviction.pressure_transition_period,
            storage_limits: eviction.local_storage_isolation,
        },
        images: ImagePolicy {
            high_percent: garbage.image_high_percent,
            low_percent: garbage.image_low_percent,
            min_age: garbage.image_min_age,
            max_age: garbage.image_max_age,
        },
        logs: logs.max_bytes.map(|max_bytes| LogPolicy {
            max_bytes,
            max_files: logs.max_files as usize,
            longest_pause: logs.monitor_period,
        }),
        enforce_allocatable: settings.cgroups.enforce_pods,
    }
}

fn threshold(given: &config::Threshold) -> Option<Threshold> {
    let signal = match given.signal {
        config::Signal::MemoryAvailable => Signal::Memory,
        config::Signal::AllocatableMemoryAvailable => Signal::PodsMemory,
        config::Signal::NodeFsAvailable => Signal::NodeBytes,
        config::Signal::NodeFsInodesFree => Signal::NodeInodes,
        config::Signal::ImageFsAvailable => Signal::ImageBytes,
        config::Signal::ImageFsInodesFree => Signal::ImageInodes,
        config::Signal::PidAvailable => Signal::Pids,
        config::Signal::ContainerFsAvailable | config::Signal::ContainerFsInodesFree => {
            tracing::warn!("containerfs thresholds are ignored, as by the kubelet: those of nodefs or imagefs apply");
            return None;
        }
    };
    let level = |level| match level {
        config::Level::Amount(amount) => Level::Amount(amount),
        config::Level::Share(share) => Level::Share(share.into()),
    };
    let (minimum, min_reclaim) = (level(given.level), given.min_reclaim.map(level));
    Some(Threshold { signal, minimum, patience: given.grace_period, min_reclaim })
}
