//! Keeps volumes of files apart from `emptyDir` ones, so that Secrets can be in memory while data is on the disk.

use std::{slice, sync::Arc};

use ferrolet_backend::{
    Mount, OrEmpty, PodExt, PodStorage, PodUid, Result, VolumeContent,
    api::{Container, Pod, Volume},
    async_trait,
};
use ferrolet_storage::{Directories, Owners, Plugin};

use crate::ProcessSettings;

pub(crate) fn storage(settings: &ProcessSettings, owners: Owners) -> Arc<dyn PodStorage> {
    let data = Directories::new(&settings.state_dir, owners.clone());
    match &settings.secrets_dir {
        Some(dir) => Arc::new(Split { data, files: Directories::new(dir, owners) }),
        None => Arc::new(data),
    }
}

struct Split {
    data: Directories,
    files: Directories,
}

impl Split {
    fn home_of(&self, volume: Option<&Volume>) -> &Directories {
        if volume.and_then(Plugin::of).is_some_and(Plugin::holds_files) { &self.files } else { &self.data }
    }
}

#[async_trait]
impl PodStorage for Split {
    async fn set_up(&self, pod: &Arc<Pod>, volume: &Volume, content: VolumeContent) -> Result<()> {
        self.home_of(Some(volume)).set_up(pod, volume, content).await
    }

    async fn mounts(&self, pod: &Arc<Pod>, container: &Container, sub_paths: &[String]) -> Result<Vec<Mount>> {
        let mut mounts = Vec::new();
        for (index, mount) in container.volume_mounts.or_empty().iter().enumerate() {
            let home = self.home_of(pod.volumes().iter().find(|volume| volume.name == mount.name));
            let volume_mounts = Some(vec![mount.clone()]);
            let with_one_mount = Container { name: container.name.clone(), volume_mounts, ..Container::default() };
            let sub_path = sub_paths.get(index).map_or(&[][..], slice::from_ref);
            mounts.extend(home.mounts(pod, &with_one_mount, sub_path).await?);
        }
        Ok(mounts)
    }

    async fn tear_down(&self, pod: &PodUid) -> Result<()> {
        self.files.tear_down(pod).await?;
        self.data.tear_down(pod).await
    }

    async fn remove(&self, pod: &PodUid) -> Result<()> {
        self.files.remove(pod).await?;
        self.data.remove(pod).await
    }

    async fn pods(&self) -> Result<Vec<PodUid>> {
        let mut pods = [self.data.pods().await?, self.files.pods().await?].concat();
        pods.sort();
        pods.dedup();
        Ok(pods)
    }
}
