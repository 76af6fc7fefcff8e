//! What the operator decides.

use std::{ffi::OsString, path::PathBuf};

use ferrolet_backend::ResourceList;
use ferrolet_storage::{FileError, logs::Limits};

/// The settings of a [`ProcessRuntime`](crate::ProcessRuntime).
#[derive(Debug, Clone)]
pub struct ProcessSettings {
    /// Holds this node's volumes, logs and records. It is closed to other users and hidden from pods.
    pub state_dir: PathBuf,
    /// Holds the volumes of files, Secrets and tokens among them, in place of `state_dir`. On a tmpfs it keeps them off
    /// the disk. It is closed and hidden in the same way.
    pub secrets_dir: Option<PathBuf>,
    /// Whether the Node is created with the provider's taint.
    pub tainted: bool,
    /// The agent's credentials, which pods must not see: the kubeconfig, and the files or directories of its keys.
    pub hidden: Vec<PathBuf>,
    /// Paths of the host that pods see as they are, and may write as far as their user may.
    pub shared: Vec<PathBuf>,
    /// The namespaces whose pods may run here. Empty means all.
    pub namespaces: Vec<String>,
    /// Whether pods of DaemonSets run. They tolerate most taints, and were not written for such a node.
    pub allow_daemon_sets: bool,
    /// Whether to run pods without namespaces on a host that allows none. They can then read whatever their user can,
    /// which without root includes the agent's credentials.
    pub allow_unisolated: bool,
    /// Under root, the first of the 65,536 user and group ids that pods get. No account may have any of them.
    pub first_user_id: u32,
    /// The `PATH` of containers that set none.
    pub search_path: OsString,
    /// Amounts to report in place of the host's CPUs and memory and 110 pods, or beside them.
    pub capacity: ResourceList,
    /// How much of each container's log is kept.
    pub log_limits: Limits,
}

impl ProcessSettings {
    /// The defaults, with the agent's own `PATH`.
    pub fn new(state_dir: impl Into<PathBuf>) -> Self {
        Self {
            state_dir: state_dir.into(),
            secrets_dir: None,
            tainted: true,
            hidden: Vec::new(),
            shared: Vec::new(),
            namespaces: Vec::new(),
            allow_daemon_sets: false,
            allow_unisolated: false,
            // Above the ranges that useradd and systemd hand out.
            first_user_id: 2_000_000_000,
            search_path: std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into()),
            capacity: ResourceList::new(),
            log_limits: Limits::default(),
        }
    }
}

/// Why the provider cannot start.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// The host allows no namespaces, and [`ProcessSettings::allow_unisolated`] is not set.
    #[error("pods cannot be isolated on this host")]
    NoIsolation(#[source] std::io::Error),
    /// Even a container without namespaces cannot be started.
    #[error("containers cannot be started on this host")]
    NoContainers(#[source] std::io::Error),
    /// Another agent uses the state directory.
    #[error("another agent uses {}", .0.display())]
    InUse(PathBuf),
    /// A newer version has written the state directory.
    #[error("{} has format {version}, which needs a newer agent", path.display())]
    NewerState {
        /// The record.
        path: PathBuf,
        /// Its format.
        version: u32,
    },
    /// The containers that an earlier agent left cannot be taken over.
    #[error("cannot take over the running containers")]
    Adoption(#[source] ferrolet_backend::Error),
    /// A setting or a file cannot be used.
    #[error(transparent)]
    File(#[from] FileError),
}
