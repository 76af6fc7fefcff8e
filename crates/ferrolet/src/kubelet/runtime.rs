//! The node's container runtime: one behind a socket, or the built-in one.

use std::sync::Arc;

use anyhow::Result;
use ferrolet_allocation::Allocation;
use ferrolet_builtin::{Builtin, BuiltinSettings, Inventory, OpenError, refuse_foreign_pods, refuse_own_pods};
use ferrolet_config::{Endpoint, Settings};
use ferrolet_cri::{CriRuntime, Survey};
use ferrolet_volumes::HostVolumes;

use super::translate;

/// Fails while a runtime other than the chosen one holds pods on this node. It blocks.
pub fn refuse_undrained_change(settings: &Settings) -> Result<(), OpenError> {
    match settings.runtime.endpoint {
        Endpoint::Builtin => refuse_foreign_pods(&translate::runtime(settings).host),
        Endpoint::Sockets { .. } => refuse_own_pods(&builtin(settings)),
    }
}

/// The backend, over the chosen runtime.
pub async fn open(settings: &Settings, volumes: Arc<HostVolumes>, allocation: Arc<Allocation>) -> Result<CriRuntime> {
    Ok(match settings.runtime.endpoint {
        Endpoint::Builtin => {
            let engine = Arc::new(Box::pin(Builtin::open(builtin(settings))).await?);
            CriRuntime::with_engine(translate::runtime(settings), volumes, allocation, engine)?
        }
        Endpoint::Sockets { .. } => CriRuntime::new(translate::runtime(settings), volumes, allocation)?,
    })
}

/// What the chosen runtime is, and what it holds. It changes nothing.
pub async fn survey(settings: &Settings) -> Result<Survey> {
    Ok(match settings.runtime.endpoint {
        Endpoint::Builtin => Inventory::survey(builtin(settings)).await?,
        Endpoint::Sockets { .. } => ferrolet_cri::survey(&translate::runtime(settings)).await?,
    })
}

fn builtin(settings: &Settings) -> BuiltinSettings {
    let cgroup_driver = translate::runtime(settings).host.cgroup_driver;
    BuiltinSettings { cgroup_driver, ..BuiltinSettings::under(&settings.root_dir) }
}
