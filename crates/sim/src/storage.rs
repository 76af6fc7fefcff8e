//! Volumes that exist only by name.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use ferrolet_backend::{
    Mount, OrEmpty, PodExt, PodRef, PodStorage, PodUid, Result, VolumeContent,
    api::{Container, Pod, Volume},
    async_trait,
};

use crate::{Effect, Op, SimRuntime, world::World};

/// A pod's directory.
#[derive(Default)]
pub(crate) struct Stored {
    pub pod: PodRef,
    /// The content is kept only with the history.
    pub volumes: BTreeMap<String, Option<VolumeContent>>,
}

impl World {
    fn tear_down(&mut self, uid: &str) {
        let volumes = self.stored.get_mut(uid).map(|stored| std::mem::take(&mut stored.volumes));
        for name in volumes.unwrap_or_default().into_keys() {
            if self.is_running(uid) {
                self.misuse(uid, format!("volume {name} was torn down under a running container"));
            }
            self.note(uid, Effect::VolumeTornDown(name));
        }
    }
}

#[async_trait]
impl PodStorage for SimRuntime {
    async fn set_up(&self, pod: &Arc<Pod>, volume: &Volume, content: VolumeContent) -> Result<()> {
        self.apply((Op::SetUp, pod.uid(), &volume.name), |world| {
            let (name, content) = (volume.name.clone(), world.history.is_some().then_some(content));
            let stored = world.stored.entry(pod.uid().into()).or_default();
            stored.pod = pod.to_ref();
            match stored.volumes.insert(name.clone(), content.clone()) {
                None => world.note(pod.uid(), Effect::VolumeSetUp(name)),
                Some(old) if old != content => world.note(pod.uid(), Effect::VolumeUpdated(name)),
                Some(_) => {}
            }
            Ok(())
        })
        .await
    }

    async fn mounts(&self, pod: &Arc<Pod>, container: &Container, sub_paths: &[String]) -> Result<Vec<Mount>> {
        self.apply((Op::Mounts, pod.uid(), &container.name), |world| {
            let mut mounts = Vec::new();
            for (index, declared) in container.volume_mounts.or_empty().iter().enumerate() {
                if !world.stored.get(pod.uid()).is_some_and(|stored| stored.volumes.contains_key(&declared.name)) {
                    return Err(world.misuse(pod.uid(), format!("volume {} is not set up", declared.name)));
                }
                let mut host_path = Path::new("/pods").join(pod.uid()).join(&declared.name);
                host_path.extend(sub_paths.get(index));
                let read_only = declared.read_only == Some(true);
                mounts.push(Mount { host_path, read_only, relabel: false, declared: declared.clone() });
            }
            Ok(mounts)
        })
        .await
    }

    async fn tear_down(&self, pod: &PodUid) -> Result<()> {
        self.apply((Op::TearDown, pod, ""), |world| {
            world.tear_down(pod);
            Ok(())
        })
        .await
    }

    async fn remove(&self, pod: &PodUid) -> Result<()> {
        self.apply((Op::RemoveStored, pod, ""), |world| {
            world.tear_down(pod);
            world.stored.remove(pod);
            Ok(())
        })
        .await
    }

    async fn pods(&self) -> Result<Vec<PodUid>> {
        self.apply((Op::StoredPods, "", ""), |world| Ok(world.stored.keys().cloned().collect())).await
    }
}
