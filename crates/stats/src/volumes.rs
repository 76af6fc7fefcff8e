//! Pods' volumes, each measured in the way that suits it.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use ferrolet_backend::{
    PodExt, PodStorage, PodUid,
    api::{self, Pod},
    stats::{FsStats, PvcRef},
};
use ferrolet_formats::prometheus::{Kind, Page};
use ferrolet_storage::{FileError, Plugin, PodDir};
use tokio::{runtime::Handle, time::Instant};

use crate::{
    disks::{Latest, on_own_thread},
    roster::PodEntry,
    walk::{Tally, file_system},
};

pub(crate) struct Volume {
    pub name: String,
    pub claim: Option<PvcRef>,
    pub place: Place,
    pub usage: Latest<FsStats>,
    path: PathBuf,
    /// Whether a thread is asking its file system.
    asking: AtomicBool,
    driver: Option<Box<Driver>>,
}

/// The way to a CSI volume's figures, which only its driver knows.
struct Driver {
    storage: Arc<dyn PodStorage>,
    pod: PodUid,
    runtime: Handle,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Place {
    /// A directory that counts as the pod's ephemeral storage.
    NodeDisk,
    /// A directory that the node keeps in memory.
    Memory,
    /// Someone else's file system, which is too large to walk and can hang.
    Mounted,
}

impl Volume {
    /// Nothing for a volume without a directory under its pod, such as a `hostPath`.
    pub fn new(
        pod: &Pod,
        home: &PodDir,
        declared: &api::Volume,
        claimed: Option<&api::PersistentVolume>,
        storage: &Arc<dyn PodStorage>,
    ) -> Option<Self> {
        let plugin = plugin(declared, claimed)?;
        let name_on_disk = claimed.map_or(Some(&declared.name), |claimed| claimed.metadata.name.as_ref())?;
        let has_claim = declared.persistent_volume_claim.is_some() || declared.ephemeral.is_some();
        let claim = has_claim.then(|| PvcRef {
            name: match &declared.persistent_volume_claim {
                Some(claim) => claim.claim_name.clone(),
                None => format!("{}-{}", pod.name(), declared.name),
            },
            namespace: pod.namespace().into(),
        });
        let medium = declared.empty_dir.as_ref().and_then(|source| source.medium.as_deref()).unwrap_or_default();
        let place = match plugin {
            Plugin::EmptyDir | Plugin::ConfigMap if medium.is_empty() => Place::NodeDisk,
            Plugin::Nfs | Plugin::Local | Plugin::Csi => Place::Mounted,
            _ => Place::Memory,
        };
        let path = home.volume(plugin, &name_on_disk.replace('/', "~")).ok()?.path().into();
        let driver = (plugin == Plugin::Csi)
            .then(|| Box::new(Driver { storage: storage.clone(), pod: pod.uid().into(), runtime: Handle::current() }));
        Some(Self {
            name: declared.name.clone(),
            claim,
            place,
            usage: Latest::default(),
            path,
            asking: false.into(),
            driver,
        })
    }

    /// It blocks, but never on a mounted file system: that gets a thread of its own, and no second while one hangs.
    pub fn measure(self: &Arc<Self>) -> Result<(), FileError> {
        let begun = Instant::now();
        if self.place != Place::Mounted {
            let used = Tally::new().itself(&self.path)?.content(&self.path)?.finish();
            if used.inodes > 0 {
                self.usage.set(begun, used.on(file_system(&self.path)?));
            }
        } else if let Some(driver) = &self.driver {
            if !self.asking.swap(true, Ordering::AcqRel) {
                driver.runtime.spawn(self.clone().ask(driver.storage.clone(), driver.pod.clone(), begun));
            }
        } else if !self.asking.swap(true, Ordering::AcqRel) {
            let volume = self.clone();
            let started = on_own_thread(Box::new(move || {
                match file_system(&volume.path) {
                    Ok(usage) => volume.usage.set(begun, usage),
                    Err(error) => tracing::warn!(%error, "a volume keeps its old figures"),
                }
                volume.asking.store(false, Ordering::Release);
            }));
            if !started {
                self.asking.store(false, Ordering::Release);
            }
        }
        Ok(())
    }

    async fn ask(self: Arc<Self>, storage: Arc<dyn PodStorage>, pod: PodUid, begun: Instant) {
        match storage.usage(&pod, &self.name).await {
            Ok(usage) => usage.into_iter().for_each(|usage| self.usage.set(begun, usage)),
            Err(error) => {
                tracing::warn!(%pod, volume = self.name, error = error.to_string(), "a volume keeps its old figures")
            }
        }
        self.asking.store(false, Ordering::Release);
    }
}

/// The plugin that keeps a volume under its pod's directory.
pub(crate) fn plugin(declared: &api::Volume, claimed: Option<&api::PersistentVolume>) -> Option<Plugin> {
    let Some(claimed) = claimed else { return Plugin::of(declared) };
    let spec = claimed.spec.as_ref()?;
    let local = spec.local.is_some() && spec.volume_mode.as_deref() != Some("Block");
    let kinds = [(spec.csi.is_some(), Plugin::Csi), (local, Plugin::Local), (spec.nfs.is_some(), Plugin::Nfs)];
    kinds.into_iter().find_map(|(declared, plugin)| declared.then_some(plugin))
}

type Figure = fn(&FsStats) -> Option<u64>;

const CLAIM_SERIES: [(&str, &str, Figure); 6] = [
    ("kubelet_volume_stats_available_bytes", "Free space in the volume.", |fs| fs.available_bytes),
    ("kubelet_volume_stats_capacity_bytes", "The size of the volume.", |fs| fs.capacity_bytes),
    ("kubelet_volume_stats_inodes", "All inodes of the volume.", |fs| fs.inodes),
    ("kubelet_volume_stats_inodes_free", "Free inodes in the volume.", |fs| fs.inodes_free),
    ("kubelet_volume_stats_inodes_used", "Inodes in use in the volume.", |fs| fs.inodes_used),
    ("kubelet_volume_stats_used_bytes", "Space in use in the volume.", |fs| fs.used_bytes),
];

/// A claim has one series however many pods use it.
pub(crate) fn write_claim_metrics(page: &mut Page, pods: &[Arc<PodEntry>]) {
    let volumes: Vec<_> = pods.iter().flat_map(|pod| pod.volumes()).collect();
    let claims: BTreeMap<_, _> = volumes
        .iter()
        .filter_map(|volume| Some((volume.claim.as_ref().map(|it| (&it.namespace, &it.name))?, volume.usage.get()?)))
        .collect();
    for (name, help, figure) in CLAIM_SERIES {
        let mut family = page.family(name, Kind::Gauge, help);
        for ((namespace, claim), usage) in &claims {
            if let Some(value) = figure(usage) {
                family.sample(&[("namespace", namespace), ("persistentvolumeclaim", claim)], value);
            }
        }
    }
}
