//! The volumes of a real Linux node.
//!
//! Directories, markers and mounts are the stock kubelet's, so a swap either way keeps every volume. The disk is the
//! only record: a set-up leaves alone what it finds in place, and a tear-down needs nothing but a pod's UID.
//!
//! A call that can hang on someone else's file system runs on a thread of its own, and a volume has at most one such
//! thread, so a dead server holds up only the pods that use it.

mod block;
mod drivers;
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
    time::Duration,
};

use ferrolet_backend::{
    BlockDevice, Error, Mount, OrEmpty, PodExt, PodStorage, PodUid, Result, VolumeContent,
    api::{Container, PersistentVolume, Pod, Volume, VolumeDevice},
    async_trait,
    stats::FsStats,
};
use ferrolet_storage::{
    During, FileError, PodDirs, Turns, WantedMount, blocking, make_dirs, mount_error, remove_tree, wanted_mounts,
};
use parking_lot::Mutex;

use crate::plan::{Plan, Source};
pub use crate::{
    block::BlockMap,
    drivers::{DriverVolume, VolumeDrivers},
    mount::is_mounted,
    set_up::skips_matching_root,
};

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
    drivers: Option<Arc<dyn VolumeDrivers>>,
    /// The persistent volume behind each claim that has been set up, by pod and volume name.
    claimed: Mutex<BTreeMap<(PodUid, String), Arc<PersistentVolume>>>,
}

type Removal = fn(&PodDirs, &str) -> Result<()>;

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
            drivers: None,
            claimed: Mutex::default(),
        })
    }

    /// Leaves CSI volumes to `drivers`. Without any, they fail.
    pub fn with_drivers(self, drivers: Option<Arc<impl VolumeDrivers>>) -> Self {
        Self { drivers: drivers.map(|drivers| drivers as _), ..self }
    }

    fn plan(&self, pod: &Pod, volume: &Volume, claimed: Option<&PersistentVolume>) -> Result<Plan> {
        Plan::new(pod, &self.dirs, volume, claimed, self.allocatable_memory)
    }

    /// The plan of a volume that has been set up, and that a container takes for a block device or a file system.
    fn plan_in_use(&self, pod: &Pod, volume: &Volume, as_block: bool) -> Result<Plan> {
        let claimed = self.claimed.lock().get(&(pod.uid().into(), volume.name.clone())).cloned();
        let plan = self.plan(pod, volume, claimed.as_deref())?;
        match (plan.source.is_block(), as_block) {
            (true, false) => Err(Error::failed("it has volumeMode Block, but is specified in volumeMounts")),
            (false, true) => Err(Error::failed("it has volumeMode Filesystem, but is specified in volumeDevices")),
            _ => Ok(plan),
        }
    }

    fn device(&self, pod: &Pod, wanted: &VolumeDevice) -> Result<BlockDevice> {
        let volume = pod.volumes().iter().find(|volume| volume.name == wanted.name);
        let plan = self.plan_in_use(pod, volume.ok_or_else(|| Error::failed("the pod has no such volume"))?, true)?;
        if !wanted.device_path.starts_with('/') {
            return Err(Error::failed("its devicePath must be absolute"));
        }
        Ok(BlockDevice {
            host_path: plan.source.path(),
            container_path: wanted.device_path.clone(),
            read_only: plan.read_only,
        })
    }

    async fn mount(&self, pod: &Pod, container: &str, index: usize, wanted: WantedMount<'_>) -> Result<Mount> {
        let plan = self.plan_in_use(pod, wanted.volume, false)?;
        let by_driver = |drivers: &Arc<dyn VolumeDrivers>| drivers.may_relabel(&pod.uid().into(), &wanted.volume.name);
        let mut host_path = plan.source.path();
        if let Some(sub_path) = wanted.sub_path.map(str::to_owned) {
            let target = self.dirs.pod(pod.uid())?.sub_path(&plan.name, container, index)?;
            let turn = self.turns.volume(pod.uid(), &plan.name).await;
            let bind = move || Ok(sub_path::bind(&host_path, &sub_path, &target).map(|()| target)?);
            host_path = on_own_thread(move || turn.spend(bind)).await?;
        }
        Ok(Mount {
            host_path,
            read_only: plan.read_only || wanted.declared.read_only == Some(true),
            relabel: plan.source.may_relabel() || self.drivers.as_ref().is_some_and(by_driver),
            declared: wanted.declared.clone(),
        })
    }

    /// Ends with `last`, once the drivers have taken their volumes back.
    async fn take_down(&self, pod: &PodUid, last: Removal) -> Result<()> {
        if let Some(drivers) = self.drivers.clone().filter(|drivers| drivers.serve(pod)) {
            self.remove_with(pod, tear_down::own_volumes).await?;
            drivers.tear_down(pod).await?;
        }
        self.remove_with(pod, last).await
    }

    /// Waits first until nothing else is being done for the pod.
    async fn remove_with(&self, pod: &PodUid, removal: Removal) -> Result<()> {
        let (turn, dirs, uid) = (self.turns.pod(pod).await, self.dirs.clone(), pod.clone());
        self.claimed.lock().retain(|(owner, _), _| owner != pod);
        on_own_thread(move || turn.spend(|| removal(&dirs, &uid))).await
    }
}

#[async_trait]
impl PodStorage for HostVolumes {
    async fn set_up(&self, pod: &Arc<Pod>, volume: &Volume, content: VolumeContent) -> Result<()> {
        let claimed = if let VolumeContent::Claimed(claimed) = &content { Some(claimed.clone()) } else { None };
        let plan = self.plan(pod, volume, claimed.as_deref())?;
        let turn = self.turns.volume(pod.uid(), &plan.name).await;
        self.claimed.lock().extend(claimed.clone().map(|claimed| ((pod.uid().into(), volume.name.clone()), claimed)));
        if let (&Source::Driver { read_only, .. }, Some(drivers)) = (&plan.source, self.drivers.clone()) {
            drop(turn);
            let persistent = claimed.as_deref();
            return drivers.set_up(DriverVolume { pod, volume, persistent, name: &plan.name, read_only }).await;
        }

        let can_hang = !matches!(plan.source, Source::Empty { .. });
        let (pod, dirs, program) = (pod.clone(), self.dirs.clone(), self.mount_program.clone());
        let work = move || turn.spend(|| set_up::set_up(&pod, &plan, &content, &dirs, &program));
        if can_hang { on_own_thread(work).await } else { blocking(work).await }
    }

    async fn mounts(&self, pod: &Arc<Pod>, container: &Container, sub_paths: &[String]) -> Result<Vec<Mount>> {
        let mut mounts = Vec::new();
        for (index, wanted) in wanted_mounts(pod, container, sub_paths)?.into_iter().enumerate() {
            let mount = self.mount(pod, &container.name, index, wanted).await;
            mounts.push(mount.map_err(|error| mount_error(&container.name, wanted.declared, &error))?);
        }
        Ok(mounts)
    }

    fn devices(&self, pod: &Pod, container: &Container) -> Result<Vec<BlockDevice>> {
        let device = |wanted: &VolumeDevice| {
            let failed = |error| format!("failed to prepare volumeDevice {:?}: {error}", wanted.name);
            self.device(pod, wanted).map_err(|error| Error::waiting("CreateContainerConfigError", failed(error)))
        };
        container.volume_devices.or_empty().iter().map(device).collect()
    }

    fn refresh_period(&self, pod: &PodUid, volume: &str) -> Option<Duration> {
        self.drivers.as_ref()?.refresh_period(pod, volume)
    }

    async fn usage(&self, pod: &PodUid, volume: &str) -> Result<Option<FsStats>> {
        let Some(drivers) = &self.drivers else { return Ok(None) };
        drivers.usage(pod, volume).await
    }

    async fn tear_down(&self, pod: &PodUid) -> Result<()> {
        self.take_down(pod, tear_down::tear_down).await
    }

    async fn remove(&self, pod: &PodUid) -> Result<()> {
        let remove: Removal = |dirs, uid| {
            tear_down::tear_down(dirs, uid)?;
            Ok(remove_tree(dirs.pod(uid)?.path())?)
        };
        self.take_down(pod, remove).await
    }

    async fn pods(&self) -> Result<Vec<PodUid>> {
        let dirs = self.dirs.clone();
        Ok(blocking(move || dirs.list()).await?)
    }
}

/// Does work that may never end, which would cost the shared blocking pool a thread for good.
pub async fn on_own_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (done, outcome) = tokio::sync::oneshot::channel();
    let work: Box<dyn FnOnce() + Send> = Box::new(move || drop(done.send(work())));
    std::thread::Builder::new().name("volume".into()).spawn(work)?;
    outcome.await.map_err(|_| Error::failed("the volume's thread panicked"))?
}
