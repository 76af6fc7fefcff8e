//! What the node hands to a runtime: pods and containers with every reference resolved.

use std::{ffi::OsStr, fmt, net::IpAddr, os::unix::ffi::OsStrExt, path::PathBuf, sync::Arc};

use crate::{
    SandboxId,
    api::{Container, Pod, VolumeMount},
};

/// A pod's sandbox, to be made or already there.
#[derive(Debug, Clone, Default)]
pub struct SandboxSpec {
    /// The pod.
    pub pod: Arc<Pod>,
    /// Counts the pod's sandboxes from 0.
    pub attempt: u32,
    /// The handler of the pod's runtime class; empty for the default.
    pub runtime_handler: String,
    /// Groups that the pod's persistent volumes ask for.
    pub volume_groups: Vec<i64>,
}

/// One run of one container, ready to start.
#[derive(Debug, Clone, Default)]
pub struct ContainerSpec {
    /// The pod and its sandbox.
    pub sandbox: SandboxSpec,
    /// The sandbox to run in, if the runtime has sandboxes.
    pub sandbox_id: SandboxId,
    /// The pod's addresses.
    pub pod_ips: Vec<IpAddr>,
    /// The container as the pod declares it. Its command, arguments and environment are resolved in `process`.
    pub container: Container,
    /// For an ephemeral container, the run whose processes it is to see.
    pub target: Option<crate::ContainerId>,
    /// Counts this container's runs from 0.
    pub attempt: u32,
    /// The kubelet's hash of the container, to be given back in [`ContainerFacts`](crate::ContainerFacts).
    pub hash: u32,
    /// The image.
    pub image: Image,
    /// What to run.
    pub process: Process,
    /// The volumes to show.
    pub mounts: Vec<Mount>,
    /// The block volumes to show.
    pub block_devices: Vec<BlockDevice>,
}

/// A container's command line and environment, with references looked up and `$(NAME)` expanded.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Process {
    /// Takes the place of the image's entry point unless empty.
    pub command: Vec<String>,
    /// Takes the place of the image's arguments unless empty.
    pub args: Vec<String>,
    /// Each variable once, in order. A value from a Secret need not be UTF-8.
    pub env: Vec<(String, Vec<u8>)>,
    /// For each of the container's volume mounts, the path within its volume; empty for all of it.
    pub sub_paths: Vec<String>,
}

impl Process {
    /// The value of a variable, if it is set and is text.
    pub fn var(&self, name: &str) -> Option<&str> {
        self.env.iter().find(|(key, _)| key == name).and_then(|(_, value)| str::from_utf8(value).ok())
    }

    /// The variables, as [`Command::envs`](std::process::Command::envs) takes them.
    pub fn os_env(&self) -> impl Iterator<Item = (&str, &OsStr)> {
        self.env.iter().map(|(name, value)| (name.as_str(), OsStr::from_bytes(value)))
    }
}

impl fmt::Debug for Process {
    /// Any part may hold a secret.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Process").finish_non_exhaustive()
    }
}

/// A directory or file of the node that a container sees.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Mount {
    /// Where it is on the node, any sub-path applied.
    pub host_path: PathBuf,
    /// Whether the mount or its volume forbids writes.
    pub read_only: bool,
    /// Whether the runtime may give the files the container's SELinux label.
    pub relabel: bool,
    /// The mount as the container declares it.
    pub declared: VolumeMount,
}

/// A block volume that a container sees.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct BlockDevice {
    /// A link to the device, on the node.
    pub host_path: PathBuf,
    /// Where it appears in the container.
    pub container_path: String,
    /// Whether its volume forbids writes.
    pub read_only: bool,
}

/// An image that the runtime holds.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Image {
    /// The runtime's name for exactly this content.
    pub id: String,
    /// Its size in bytes.
    pub size: u64,
    /// Who its processes run as unless the pod says otherwise.
    pub user: ImageUser,
}

/// The user that an image names.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ImageUser {
    /// By number; 0 if the image names none.
    Id(i64),
    /// By name.
    Name(String),
}

impl Default for ImageUser {
    fn default() -> Self {
        Self::Id(0)
    }
}

/// One way to log in to a registry.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct RegistryCredentials {
    /// The user.
    pub username: String,
    /// The password.
    pub password: String,
    /// A token to exchange for access, in place of a password.
    pub identity_token: String,
    /// A bearer token for the registry itself.
    pub registry_token: String,
}

impl fmt::Debug for RegistryCredentials {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("RegistryCredentials").field("username", &self.username).finish_non_exhaustive()
    }
}
