//! Where a pod's files are. The layout is the stock kubelet's, so that either agent can take over from the other.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use ferrolet_backend::{PodUid, api::Volume};

use crate::{During, FileError, Result, list_dir, make_dirs, remove_tree};

/// Checks that a name from outside is exactly one element of a path.
pub fn element(name: &str) -> Result<&str> {
    if matches!(name, "" | "." | "..") || name.len() > 255 || name.contains(['/', '\0']) {
        return Err(FileError::Invalid(format!("{name:?} cannot be the name of a file")));
    }
    Ok(name)
}

/// The directories of all pods under the agent's root directory.
#[derive(Debug, Clone)]
pub struct PodDirs {
    pods: PathBuf,
}

impl PodDirs {
    /// The pods under `root`, such as `/var/lib/kubelet`. Nothing is created.
    pub fn new(root: impl AsRef<Path>) -> Self {
        Self { pods: root.as_ref().join("pods") }
    }

    /// The directory that holds one directory for each pod.
    pub fn path(&self) -> &Path {
        &self.pods
    }

    /// One pod's directory.
    pub fn pod(&self, uid: &str) -> Result<PodDir> {
        Ok(PodDir(self.pods.join(element(uid)?)))
    }

    /// The pods that have a directory.
    pub fn list(&self) -> Result<Vec<PodUid>> {
        // `pods` may be a file system of its own.
        let is_pod = |name: &String| name != "lost+found" && self.pods.join(name).is_dir();
        Ok(list_dir(&self.pods)?.into_iter().filter(is_pod).map(PodUid::from).collect())
    }
}

/// One pod's directory.
#[derive(Debug, Clone)]
pub struct PodDir(PathBuf);

impl PodDir {
    /// The directory itself.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The file that containers see as `/etc/hosts`.
    pub fn etc_hosts(&self) -> PathBuf {
        self.0.join("etc-hosts")
    }

    /// The directory of a container's termination messages.
    pub fn container(&self, name: &str) -> Result<PathBuf> {
        Ok(self.0.join("containers").join(element(name)?))
    }

    /// The directory that holds one directory for each volume plugin.
    pub fn volumes(&self) -> PathBuf {
        self.0.join("volumes")
    }

    /// One volume. A persistent volume goes by its own name instead of the pod's name for it.
    pub fn volume(&self, plugin: Plugin, name: &str) -> Result<VolumeDir> {
        let path = self.volumes().join(plugin.directory()).join(element(name)?);
        let prefix = if plugin.holds_files() { "wrapped_" } else { "" };
        Ok(VolumeDir { path, marker_dir: self.markers().join(format!("{prefix}{name}")) })
    }

    /// The directory that holds one directory for each plugin of block volumes.
    pub fn devices(&self) -> PathBuf {
        self.0.join("volumeDevices")
    }

    /// The link to a block volume's device.
    pub fn device(&self, plugin: Plugin, name: &str) -> Result<PathBuf> {
        Ok(self.devices().join(plugin.directory()).join(element(name)?))
    }

    /// The directory of the markers that say which volumes are set up.
    pub fn markers(&self) -> PathBuf {
        self.0.join("plugins").join(Plugin::EmptyDir.directory())
    }

    /// The directory of all sub-path mounts.
    pub fn sub_paths(&self) -> PathBuf {
        self.0.join("volume-subpaths")
    }

    /// Where the sub-path of a container's volume mount number `index` is mounted.
    pub fn sub_path(&self, volume: &str, container: &str, index: usize) -> Result<PathBuf> {
        Ok(self.sub_paths().join(element(volume)?).join(element(container)?).join(index.to_string()))
    }

    /// Removes the volumes, none of which may be mounted.
    pub fn remove_volumes(&self) -> Result<()> {
        [self.markers(), self.sub_paths(), self.volumes(), self.devices()].iter().try_for_each(|path| remove_tree(path))
    }
}

/// The kinds of volume that have a directory under their pod.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Plugin {
    /// `emptyDir`.
    EmptyDir,
    /// `configMap`.
    ConfigMap,
    /// `secret`.
    Secret,
    /// `downwardAPI`.
    DownwardApi,
    /// `projected`.
    Projected,
    /// `nfs`, in a pod or a persistent volume.
    Nfs,
    /// A `local` persistent volume.
    Local,
    /// `csi`, in a pod or a persistent volume.
    Csi,
}

impl Plugin {
    /// Every one.
    pub const ALL: [Self; 8] = [
        Self::EmptyDir,
        Self::ConfigMap,
        Self::Secret,
        Self::DownwardApi,
        Self::Projected,
        Self::Nfs,
        Self::Local,
        Self::Csi,
    ];

    /// The plugin of a volume that the pod describes in full.
    pub fn of(volume: &Volume) -> Option<Self> {
        let sources = [
            (volume.empty_dir.is_some(), Self::EmptyDir),
            (volume.config_map.is_some(), Self::ConfigMap),
            (volume.secret.is_some(), Self::Secret),
            (volume.downward_api.is_some(), Self::DownwardApi),
            (volume.projected.is_some(), Self::Projected),
            (volume.nfs.is_some(), Self::Nfs),
            (volume.csi.is_some(), Self::Csi),
        ];
        sources.into_iter().find_map(|(declared, plugin)| declared.then_some(plugin))
    }

    /// The name of its directory under [`PodDir::volumes`].
    pub fn directory(self) -> &'static str {
        match self {
            Self::EmptyDir => "kubernetes.io~empty-dir",
            Self::ConfigMap => "kubernetes.io~configmap",
            Self::Secret => "kubernetes.io~secret",
            Self::DownwardApi => "kubernetes.io~downward-api",
            Self::Projected => "kubernetes.io~projected",
            Self::Nfs => "kubernetes.io~nfs",
            Self::Local => "kubernetes.io~local-volume",
            Self::Csi => "kubernetes.io~csi",
        }
    }

    /// Whether the node writes its files, and containers only read them.
    pub fn holds_files(self) -> bool {
        matches!(self, Self::ConfigMap | Self::Secret | Self::DownwardApi | Self::Projected)
    }
}

/// One volume's directory, and the marker that says that it has its mode and owner.
#[derive(Debug, Clone)]
pub struct VolumeDir {
    path: PathBuf,
    marker_dir: PathBuf,
}

impl VolumeDir {
    /// The directory itself.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the volume has been set up. From then on its mode and owner are its pod's to change.
    pub fn is_ready(&self) -> bool {
        self.path.is_dir() && self.marker_dir.join("ready").exists()
    }

    /// Makes the directory, open to every user of the pod.
    pub fn create(&self) -> Result<()> {
        make_dirs(&self.path)?;
        fs::set_permissions(&self.path, Permissions::from_mode(0o777)).during("set the mode of", &self.path)
    }

    /// Records that the volume has been set up.
    pub fn mark_ready(&self) -> Result<()> {
        make_dirs(&self.marker_dir)?;
        let marker = self.marker_dir.join("ready");
        File::create(&marker).map(drop).during("create", &marker)
    }
}
