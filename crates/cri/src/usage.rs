//! What the runtime tells the meter: the disks that only it can measure.

use std::sync::Arc;

use ferrolet_backend::{Result, async_trait};
use ferrolet_stats::{DiskUsage, RuntimeDisks, RuntimeUsage, Store};

use crate::{
    api::{ContainerStatsFilter, FilesystemUsage, ImageFsInfoRequest, ListContainerStatsRequest},
    client::Client,
    status,
};

/// Up to this many containers are asked for one by one, which spares the runtime a reading of all the others.
const FEW: usize = 4;

pub struct Disks(pub Arc<Client>);

#[async_trait]
impl RuntimeDisks for Disks {
    async fn usage(&self, containers: &[String]) -> Result<RuntimeUsage> {
        let info = self.0.call(ImageFsInfoRequest {}).await?;
        let mut all = RuntimeUsage {
            images: info.image_filesystems.first().and_then(store),
            containers: info.container_filesystems.first().and_then(store),
            ..RuntimeUsage::default()
        };
        let filters = match containers.len() {
            ..=FEW => containers.iter().map(|id| Some(ContainerStatsFilter { id: id.clone() })).collect(),
            _ => vec![None],
        };
        for filter in filters {
            let listed = self.0.call(ListContainerStatsRequest { filter }).await?.stats.into_iter();
            // containerd gives a layer that it has yet to measure no time.
            let measured = |layer: &FilesystemUsage| layer.timestamp > 0;
            all.layers
                .extend(listed.filter_map(|it| Some((it.attributes?.id, usage(&it.writable_layer.filter(measured)?)))));
        }
        Ok(all)
    }
}

fn store(reported: &FilesystemUsage) -> Option<Store> {
    Some(Store { directory: reported.fs_id.as_ref()?.mountpoint.as_str().into(), usage: usage(reported) })
}

fn usage(reported: &FilesystemUsage) -> DiskUsage {
    let [bytes, inodes] = [reported.used_bytes, reported.inodes_used].map(|count| count.unwrap_or_default().value);
    DiskUsage { time: status::time(reported.timestamp), bytes, inodes }
}
