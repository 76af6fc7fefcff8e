//! The volumes of a real Linux node.
//!
//! Directories, markers and mounts are the stock kubelet's, so a swap either way keeps every volume. The disk is the
//! only record: a set-up leaves alone what it finds in place, and a tear-down needs nothing but a pod's UID.
//!
//! A call that can hang on someone else's file system runs on a thread of its own, and a volume has at most one such
//! thread, so a dead server holds up only the pods that use it.

mod host_path;
mod medium;
mod mount;
mod plan;
mod set_up;
mod sub_path;
mod tear_down;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use ferrolet_backend::{
    Error, Mount, PodExt, PodStorage, PodUid, Result, VolumeContent,
    api::{Container, PersistentVolume, Pod, Volume},
    async_trait,
};
use ferrolet_storage::{
    During, FileError, PodDirs, Turn, Turns, WantedMount, blocking, make_dirs, mount_error, remove_tree, wanted_mounts,
};
use parking_lot::Mutex;

use crate::plan::{Plan, Source};

/// What [`HostVolumes`] needs to know of its node.
#[derive(Debug, Clone)]
pub struct VolumeSettings {
    /// The agent's root directory.
    pub root: PathBuf,
    /// The node's allocatable memory in bytes, which no volume in memory may exceed.
    pub allocatable_memory: Option<u64>,
    /// The program that mounts NFS, and local volumes that have mount options.
    pub mount_program: PathBuf,
}

impl Default for VolumeSettings {
    fn default() -> Self {
        Self { root: "/var/lib/kubelet".into(), allocatable_memory: None, mount_program: "mount".into() }
    }
}

/// Storage that mounts volumes on this host. It needs root and Linux 5.8.
pub struct HostVolumes {
    dirs: PodDirs,
    allocatable_memory: Option<i64>,
    mount_program: Arc<Path>,
    turns: Turns,
    /// The persistent volume behind each claim that has been set up, by pod and volume name.
    claimed: Mutex<BTreeMap<(PodUid, String), Arc<PersistentVolume>>>,
}

impl HostVolumes {
    /// Makes the root directory, on a shared mount. This blocks.
    pub fn new(settings: VolumeSettings) -> Result<Self, FileError> {
        make_dirs(&settings.root)?;
        let root = settings.root.canonicalize().during("resolve", &settings.root)?;
        mount::share(&root)?;
        Ok(Self {
            dirs: PodDirs::new(root),
            allocatable_memory: settings.allocatable_memory.and_then(|bytes| bytes.try_into().ok()),
            mount_program: settings.mount_program.into(),
            turns: Turns::default(),
            claimed: Mutex::default(),
        })
    }

    fn plan(&self, pod: &Pod, volume: &Volume, claimed: Option<&PersistentVolume>) -> Result<Plan> {
        Plan::new(pod, &self.dirs.pod(pod.uid())?, volume, claimed, self.allocatable_memory)
    }

    async fn mount(&self, pod: &Pod, container: &str, index: usize, wanted: WantedMount<'_>) -> Result<Mount> {
        let claimed = self.claimed.lock().get(&(pod.uid().into(), wanted.volume.name.clone())).cloned();
        let plan = self.plan(pod, wanted.volume, claimed.as_deref())?;
        let mut host_path = plan.source.path();
        if let Some(sub_path) = wanted.sub_path.map(str::to_owned) {
            let target = self.dirs.pod(pod.uid())?.sub_path(&plan.name, container, index)?;
            let turn = self.turns.volume(pod.uid(), &plan.name).await;
            let bind = move || Ok(sub_path::bind(&host_path, &sub_path, &target).map(|()| target)?);
            host_path = on_own_thread(turn, bind).await?;
        }
        Ok(Mount {
            host_path,
            read_only: plan.read_only || wanted.declared.read_only == Some(true),
            relabel: plan.source.may_relabel(),
            declared: wanted.declared.clone(),
        })
    }

    /// Waits until nothing else is being done for a pod that has stopped.
    async fn last_turn(&self, pod: &PodUid) -> Turn {
        let turn = self.turns.pod(pod).await;
        self.claimed.lock().retain(|(owner, _), _| owner != pod);
        turn
    }
}

#[async_trait]
impl PodStorage for HostVolumes {
    async fn set_up(&self, pod: &Arc<Pod>, volume: &Volume, content: VolumeContent) -> Result<()> {
        let claimed = if let VolumeContent::Claimed(claimed) = &content { Some(claimed.clone()) } else { None };
        let plan = self.plan(pod, volume, claimed.as_deref())?;
        let turn = self.turns.volume(pod.uid(), &plan.name).await;
        self.claimed.lock().extend(claimed.map(|claimed| ((pod.uid().into(), volume.name.clone()), claimed)));

        let can_hang = !matches!(plan.source, Source::Empty { .. });
        let (pod, dirs, program) = (pod.clone(), self.dirs.clone(), self.mount_program.clone());
        let work = move || set_up::set_up(&pod, &plan, &content, &dirs, &program);
        if can_hang { on_own_thread(turn, work).await } else { blocking(move || turn.spend(work)).await }
    }

    async fn mounts(&self, pod: &Arc<Pod>, container: &Container, sub_paths: &[String]) -> Result<Vec<Mount>> {
        let mut mounts = Vec::new();
        for (index, wanted) in wanted_mounts(pod, container, sub_paths)?.into_iter().enumerate() {
            let mount = self.mount(pod, &container.name, index, wanted).await;
            mounts.push(mount.map_err(|error| mount_error(&container.name, wanted.declared, &error))?);
        }
        Ok(mounts)
    }

    async fn tear_down(&self, pod: &PodUid) -> Result<()> {
        let dir = self.dirs.pod(pod)?;
        on_own_thread(self.last_turn(pod).await, move || tear_down::tear_down(&dir)).await
    }

    async fn remove(&self, pod: &PodUid) -> Result<()> {
        let dir = self.dirs.pod(pod)?;
        let remove = move || tear_down::tear_down(&dir).and_then(|()| Ok(remove_tree(dir.path())?));
        on_own_thread(self.last_turn(pod).await, remove).await
    }

    async fn pods(&self) -> Result<Vec<PodUid>> {
        let dirs = self.dirs.clone();
        Ok(blocking(move || dirs.list()).await?)
    }
}

/// Does work that may never end, which would cost the shared blocking pool a thread for good.
async fn on_own_thread<T: Send + 'static>(turn: Turn, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (done, outcome) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().name("volume".into()).spawn(move || drop(done.send(turn.spend(work))))?;
    outcome.await.map_err(|_| Error::failed("the volume's thread panicked"))?
}
