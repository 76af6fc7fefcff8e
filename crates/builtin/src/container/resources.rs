//! What a container may use, and what it does.

use std::{fs, sync::Arc};

use ferrolet_backend::{Error, Result, Timestamp};
use ferrolet_cri::api::{ContainerAttributes, ContainerStats, LinuxContainerResources, MemoryUsage, UInt64Value};
use ferrolet_stats::disk_usage;
use ferrolet_storage::{During, blocking};
use ferrolet_supervisor::records::publish;
use prost::Message;
use serde_json::Value;

use super::{Container, State, nanoseconds, rootfs};
use crate::{Core, handlers, images};

impl Core {
    /// What is zero or empty in `change` stays as it is.
    pub(crate) async fn resize(&self, container: &Container, change: LinuxContainerResources) -> Result<()> {
        let _turn = container.turn.lock().await;
        let resources = self.host.resources(&change);
        match self.settled(container).await? {
            State::Running { .. } => {
                let (file, (program, options)) =
                    (container.home.run.join("resources.json"), self.runtime_of(container));
                publish(&file, &resources)?;
                let arguments = ["update", "--resources", &file.to_string_lossy(), &container.home.id];
                handlers::call(&program, &options, &arguments).await?;
            }
            State::Created => {
                let (file, parse) =
                    (container.config_file(), |json| serde_json::from_slice(json).map_err(Error::failed));
                let config = fs::read(&file).during("read", &file)?;
                let mut config: Value = parse(&config)?;
                overlay(&mut config["linux"]["resources"], parse(&resources)?);
                publish(&file, &serde_json::to_vec(&config).map_err(Error::failed)?)?;
            }
            State::Unsettled | State::Ended(_) => return Err(Error::failed("the container is not running")),
        }
        let (home, record) = (container.home.clone(), {
            let mut record = container.record.lock();
            let kept = record.status.resources.get_or_insert_default().linux.get_or_insert_default();
            if !change.hugepage_limits.is_empty() {
                kept.hugepage_limits.clear();
            }
            kept.merge(&change.encode_to_vec()[..]).map_err(Error::failed)?;
            record.encode_to_vec()
        });
        Ok(blocking(move || home.store(&record)).await?)
    }

    /// A figure that cannot be read is left out.
    pub(crate) async fn measure(&self, containers: Vec<Arc<Container>>) -> Vec<ContainerStats> {
        let cgroups = self.cgroups.clone();
        let measure = move |container: Arc<Container>| {
            let (home, cgroup) = (&container.home, container.record.lock().cgroup.clone());
            let layer = disk_usage(&rootfs::writable_layer(home))
                .inspect_err(|error| tracing::warn!(%error, "a writable layer keeps its old figures"));
            let memory = cgroups.working_set(&cgroup).ok().map(|bytes| MemoryUsage {
                timestamp: nanoseconds(Timestamp::now()),
                working_set_bytes: Some(UInt64Value { value: bytes.unsigned_abs() }),
                ..MemoryUsage::default()
            });
            ContainerStats {
                attributes: Some(ContainerAttributes { id: home.id.clone() }),
                cpu: None,
                memory,
                writable_layer: layer.ok().map(|used| images::usage(used.bytes, used.inodes)),
            }
        };
        blocking(move || containers.into_iter().map(measure).collect()).await
    }
}

fn overlay(base: &mut Value, change: Value) {
    match (base, change) {
        (Value::Object(base), Value::Object(change)) => {
            change.into_iter().for_each(|(key, value)| overlay(base.entry(key).or_insert(Value::Null), value));
        }
        (base, change) => *base = change,
    }
}
