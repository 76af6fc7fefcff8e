//! Volumes as plain directories, for a runtime that has nothing better.

use std::{path::Path, sync::Arc};

use ferrolet_backend::{
    Error, Mount, PodExt, PodStorage, PodUid, Result, VolumeContent,
    api::{Container, Pod, Volume},
    async_trait,
};

use crate::{
    During, FsGroup, Plugin, PodDirs, SubPath, Turns, VolumeDir, blocking, mount_error, nested_mount_points,
    remove_tree, wanted_mounts, write_files,
};

/// Gives the user id that a pod runs as. It is called away from the runtime's thread.
pub type UserOf = Arc<dyn Fn(&Pod) -> Result<u32> + Send + Sync>;

/// Who owns the files of [`Directories`].
#[derive(Clone)]
pub enum Owners {
    /// The agent's user, for pods that run as that user.
    Agent,
    /// Whom the pod names, through `fsGroup` and `runAsUser`. The agent must be root.
    Declared,
    /// The one user that all of a pod's containers run as. The agent must be root.
    PerPod(UserOf),
}

/// Storage for `emptyDir`, ConfigMap, Secret, downward API and projected volumes that mounts nothing.
///
/// Every volume is on the root directory's file system, whatever its `medium`: use a tmpfs to keep Secrets off the
/// disk. No element of a [`Mount::host_path`] is a link when it is handed out. A running container of the pod can
/// change that for a sub-path, so open it with [`pin_without_links`](crate::pin_without_links).
pub struct Directories {
    dirs: PodDirs,
    owners: Owners,
    turns: Turns,
}

impl Directories {
    /// Keeps volumes under `root`, which is made when it is first needed.
    pub fn new(root: impl AsRef<Path>, owners: Owners) -> Self {
        Self { dirs: PodDirs::new(root), owners, turns: Turns::default() }
    }

    fn locate(&self, pod: &Pod, volume: &Volume) -> Result<(Plugin, VolumeDir)> {
        let plugin = Plugin::of(volume).filter(|plugin| plugin.holds_files() || *plugin == Plugin::EmptyDir);
        let plugin = plugin.ok_or_else(|| {
            Error::failed("this node has only emptyDir, configMap, secret, downwardAPI and projected volumes")
        })?;
        Ok((plugin, self.dirs.pod(pod.uid())?.volume(plugin, &volume.name)?))
    }
}

fn set_up(pod: &Pod, name: &str, dir: &VolumeDir, content: VolumeContent, owners: &Owners) -> Result<()> {
    let (user, group) = match owners {
        Owners::Agent => (None, None),
        Owners::Declared => (None, FsGroup::of(pod)?),
        Owners::PerPod(user_of) => (Some(user_of(pod)?), None),
    };
    if !dir.is_ready() {
        dir.create()?;
        std::os::unix::fs::chown(dir.path(), user, user).during("set the owner of", dir.path())?;
        group.map(|group| group.apply(dir.path())).transpose()?;
        dir.mark_ready()?;
    }
    if let VolumeContent::Files(mut files) = content {
        if !matches!(owners, Owners::Declared) {
            files.iter_mut().for_each(|file| file.owner = user.map(i64::from));
        }
        write_files(dir.path(), &files, group, &nested_mount_points(pod, name))?;
    }
    Ok(())
}

#[async_trait]
impl PodStorage for Directories {
    async fn set_up(&self, pod: &Arc<Pod>, volume: &Volume, content: VolumeContent) -> Result<()> {
        let (_, dir) = self.locate(pod, volume)?;
        let turn = self.turns.volume(pod.uid(), &volume.name).await;
        let (pod, name, owners) = (pod.clone(), volume.name.clone(), self.owners.clone());
        blocking(move || turn.spend(|| set_up(&pod, &name, &dir, content, &owners))).await
    }

    async fn mounts(&self, pod: &Arc<Pod>, container: &Container, sub_paths: &[String]) -> Result<Vec<Mount>> {
        let mut mounts = Vec::new();
        for wanted in wanted_mounts(pod, container, sub_paths)? {
            let (plugin, dir) = self.locate(pod, wanted.volume)?;
            let sub_path = wanted.sub_path.unwrap_or_default().to_owned();
            let turn = self.turns.volume(pod.uid(), &wanted.volume.name).await;
            let found = blocking(move || turn.spend(|| SubPath::open(dir.path(), &sub_path))).await;
            mounts.push(Mount {
                host_path: found.map_err(|error| mount_error(&container.name, wanted.declared, &error))?.path,
                read_only: plugin.holds_files() || wanted.declared.read_only == Some(true),
                relabel: true,
                declared: wanted.declared.clone(),
            });
        }
        Ok(mounts)
    }

    async fn tear_down(&self, pod: &PodUid) -> Result<()> {
        let (dir, turn) = (self.dirs.pod(pod)?, self.turns.pod(pod).await);
        Ok(blocking(move || turn.spend(|| dir.remove_volumes())).await?)
    }

    async fn remove(&self, pod: &PodUid) -> Result<()> {
        let (dir, turn) = (self.dirs.pod(pod)?, self.turns.pod(pod).await);
        Ok(blocking(move || turn.spend(|| remove_tree(dir.path()))).await?)
    }

    async fn pods(&self) -> Result<Vec<PodUid>> {
        let dirs = self.dirs.clone();
        Ok(blocking(move || dirs.list()).await?)
    }
}
