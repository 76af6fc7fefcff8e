//! Works out from a volume's declaration where it is and how it is made. Nothing here touches the disk.

use std::path::PathBuf;

use ferrolet_backend::{
    Error, PodExt, Result,
    api::{HostPathVolumeSource, NFSVolumeSource, PersistentVolume, Pod, Volume},
};
use ferrolet_storage::{Plugin, PodDir, PodDirs, VolumeDir};

use crate::{BlockMap, host_path, medium::Medium};

/// The older way to give a persistent volume's mount options, which still wins (`MountOptionFromSpec`).
const OPTIONS_ANNOTATION: &str = "volume.beta.kubernetes.io/mount-options";

pub(crate) struct Plan {
    /// The name on the disk, which for a claim is its persistent volume's.
    pub(crate) name: String,
    pub(crate) read_only: bool,
    pub(crate) source: Source,
}

pub(crate) enum Source {
    Empty { dir: VolumeDir, medium: Medium },
    HostPath { path: PathBuf, kind: String },
    Nfs { dir: VolumeDir, export: String, options: Vec<String> },
    Local { dir: VolumeDir, path: PathBuf, options: Vec<String> },
    LocalBlock { map: BlockMap, path: PathBuf },
    Driver { path: PathBuf, is_block: bool, read_only: bool },
}

impl Plan {
    pub(crate) fn new(
        pod: &Pod,
        dirs: &PodDirs,
        volume: &Volume,
        claimed: Option<&PersistentVolume>,
        allocatable_memory: Option<i64>,
    ) -> Result<Self> {
        if let Some(claimed) = claimed {
            return Self::claimed(pod, dirs, volume, claimed);
        }
        let (home, name) = (dirs.pod(pod.uid())?, &volume.name);
        let (source, read_only) = if let Some(plugin) = Plugin::of(volume).filter(|plugin| plugin.holds_files()) {
            let medium =
                if plugin == Plugin::ConfigMap { Medium::Disk } else { Medium::memory(pod, allocatable_memory, None) };
            (Source::Empty { dir: home.volume(plugin, name)?, medium }, true)
        } else if let Some(source) = &volume.empty_dir {
            let medium = Medium::of_empty_dir(pod, source, allocatable_memory)?;
            (Source::Empty { dir: home.volume(Plugin::EmptyDir, name)?, medium }, false)
        } else if let Some(source) = &volume.host_path {
            (Source::host_path(source)?, false)
        } else if let Some(source) = &volume.nfs {
            let read_only = source.read_only == Some(true);
            (Source::nfs(home.volume(Plugin::Nfs, name)?, source, options(&[], read_only))?, read_only)
        } else if let Some(source) = &volume.csi {
            let read_only = source.read_only == Some(true);
            (Source::driver(&home, name, false, read_only)?, read_only)
        } else if volume.persistent_volume_claim.is_some() || volume.ephemeral.is_some() {
            return Err(Error::failed("its claim has not been set up"));
        } else {
            return Err(Error::failed("this kind of volume is not supported"));
        };
        Ok(Self { name: name.clone(), read_only, source })
    }

    fn claimed(pod: &Pod, dirs: &PodDirs, volume: &Volume, claimed: &PersistentVolume) -> Result<Self> {
        // An in-tree disk is named after its ID, which may be a path (`EscapeQualifiedName`).
        let (home, name) =
            (dirs.pod(pod.uid())?, claimed.metadata.name.as_deref().unwrap_or_default().replace('/', "~"));
        let unsupported =
            || Error::failed(format!("persistent volume {name:?} is not of a kind that this node mounts"));
        let spec = claimed.spec.as_ref().ok_or_else(unsupported)?;
        let is_block = spec.volume_mode.as_deref() == Some("Block");

        let claim = volume.persistent_volume_claim.as_ref();
        let read_only = match claim {
            Some(claim) => claim.read_only,
            None if volume.ephemeral.is_some() => None,
            None => spec.csi.as_ref().and_then(|in_tree| in_tree.read_only),
        };
        let read_only = read_only == Some(true);
        // A pod may name one claim twice, and then has one mount for both.
        let written = pod.volumes().iter().filter_map(|volume| volume.persistent_volume_claim.as_ref()).any(|other| {
            claim.is_some_and(|claim| claim.claim_name == other.claim_name) && other.read_only != Some(true)
        });
        let annotated = claimed.metadata.annotations.as_ref().and_then(|all| all.get(OPTIONS_ANNOTATION));
        let annotated: Option<Vec<_>> = annotated.map(|list| list.split_terminator(',').map(String::from).collect());
        let declared = annotated.as_deref().or(spec.mount_options.as_deref()).unwrap_or_default();
        let options = options(declared, read_only && !written);

        let source = if spec.csi.is_some() {
            Source::driver(&home, &name, is_block, read_only && !written)?
        } else if is_block {
            let path = host_path::parse(&spec.local.as_ref().ok_or_else(unsupported)?.path)?;
            Source::LocalBlock { map: BlockMap::of_local(dirs, pod.uid(), &name)?, path }
        } else if let Some(source) = &spec.local {
            Source::Local { dir: home.volume(Plugin::Local, &name)?, path: host_path::parse(&source.path)?, options }
        } else if let Some(source) = &spec.nfs {
            Source::nfs(home.volume(Plugin::Nfs, &name)?, source, options)?
        } else {
            Source::host_path(spec.host_path.as_ref().ok_or_else(unsupported)?)?
        };
        Ok(Self { name, read_only, source })
    }
}

fn options(declared: &[String], read_only: bool) -> Vec<String> {
    declared.iter().cloned().chain(read_only.then(|| "ro".into())).collect()
}

impl Source {
    fn host_path(source: &HostPathVolumeSource) -> Result<Self> {
        Ok(Self::HostPath { path: host_path::parse(&source.path)?, kind: source.type_.clone().unwrap_or_default() })
    }

    fn nfs(dir: VolumeDir, source: &NFSVolumeSource, options: Vec<String>) -> Result<Self> {
        let NFSVolumeSource { server, path, .. } = source;
        // `mount` hands the export to its helper, which would take this for an option.
        if server.starts_with('-') {
            return Err(Error::failed(format!("{server:?} is not the name of an NFS server")));
        }
        let is_ipv6 = server.parse::<std::net::Ipv6Addr>().is_ok();
        let export = if is_ipv6 { format!("[{server}]:{path}") } else { format!("{server}:{path}") };
        Ok(Self::Nfs { dir, export, options })
    }

    fn driver(home: &PodDir, name: &str, is_block: bool, read_only: bool) -> Result<Self> {
        let path = if is_block {
            home.device(Plugin::Csi, name)?
        } else {
            home.volume(Plugin::Csi, name)?.path().join("mount")
        };
        Ok(Self::Driver { path, is_block, read_only })
    }

    pub(crate) fn is_block(&self) -> bool {
        matches!(self, Self::LocalBlock { .. } | Self::Driver { is_block: true, .. })
    }

    /// What containers are given.
    pub(crate) fn path(&self) -> PathBuf {
        match self {
            Self::Empty { dir, .. } | Self::Nfs { dir, .. } | Self::Local { dir, .. } => dir.path().into(),
            Self::HostPath { path, .. } | Self::Driver { path, .. } => path.clone(),
            Self::LocalBlock { map, .. } => map.link.clone(),
        }
    }

    /// Whether the files are the pod's alone, so that they may get its SELinux label.
    pub(crate) fn may_relabel(&self) -> bool {
        matches!(self, Self::Empty { .. } | Self::Local { .. })
    }
}
