//! Where the runtime keeps things, and what it runs them with.

use std::{
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use ferrolet_images::{PullSettings, Store};
use ferrolet_linux::{HostSettings, cgroups::CgroupDriver};
use ferrolet_storage::FileError;
use ring::digest::{SHA256, digest};

/// The settings of one node's runtime. All paths are absolute.
#[derive(Debug, Clone)]
pub struct BuiltinSettings {
    /// Records and writable layers. Only one agent can use it at a time.
    pub state_dir: PathBuf,
    /// What a reboot makes void. It holds containers' environments, so it should be in memory.
    pub run_dir: PathBuf,
    /// The image store, which nodes may share.
    pub images_dir: PathBuf,
    /// How images are fetched.
    pub pulls: PullSettings,
    /// The OCI runtime of pods without a RuntimeClass, in place of the crun or else the runc on `PATH`.
    pub oci_runtime: Option<PathBuf>,
    /// Where CNI's configuration and plugins are.
    pub network: ferrolet_cni::Settings,
    /// Where the cgroup file system is.
    pub cgroup_mount: PathBuf,
    /// It must be the node's.
    pub cgroup_driver: CgroupDriver,
    /// Whether the supervisor leaves the agent's cgroup, and so outlives the agent's unit.
    pub supervisor_apart: bool,
}

impl BuiltinSettings {
    /// The settings of a kubelet with this root directory.
    pub fn under(root_dir: &Path) -> Self {
        let root_dir: PathBuf = root_dir.components().collect();
        let hash = digest(&SHA256, root_dir.as_os_str().as_bytes());
        let name: String = hash.as_ref().iter().take(4).map(|byte| format!("{byte:02x}")).collect();
        Self {
            state_dir: root_dir.join("builtin"),
            run_dir: Path::new("/run/ferrolet").join(name),
            images_dir: Store::dir_under(&root_dir),
            pulls: PullSettings::default(),
            oci_runtime: None,
            network: ferrolet_cni::Settings::default(),
            cgroup_mount: HostSettings::default().cgroup_mount,
            cgroup_driver: CgroupDriver::default(),
            supervisor_apart: true,
        }
    }
}

/// Why the runtime cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// There is nothing to run containers with.
    #[error("the built-in runtime needs crun or runc on PATH; install the package crun")]
    NoOciRuntime,
    /// Another agent has the state directory.
    #[error("another ferrolet is using {}", .0.display())]
    InUse(PathBuf),
    /// The state directory is of a later release.
    #[error("{} has format {version}, which only a newer ferrolet can read", path.display())]
    NewerState {
        /// The directory.
        path: PathBuf,
        /// Its format.
        version: u32,
    },
    /// The node was not drained before it changed to the built-in runtime.
    #[error(
        "another container runtime still runs pods on this node, as in the cgroup {0}; drain the node, stop its agent, \
         and remove what is left with `crictl rmp --all --force`"
    )]
    ForeignPods(String),
    /// The node was not drained before it changed from the built-in runtime.
    #[error(
        "the built-in runtime still holds pods on this node, such as {0}; drain the node, stop its agent, and remove \
         what is left with `ferrolet containers clear`"
    )]
    OwnPods(String),
    /// A file cannot be used.
    #[error(transparent)]
    File(#[from] FileError),
    /// The machine, the image store or the supervisor cannot be used.
    #[error(transparent)]
    Other(#[from] ferrolet_backend::Error),
}
