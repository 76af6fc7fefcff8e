//! What the store tells its callers.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// An image that is whole in the store.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Image {
    /// The digest of its configuration, such as `sha256:0f1e…`.
    pub id: String,
    /// Its names in full, such as `docker.io/library/nginx:1.27`.
    pub tags: Vec<String>,
    /// The manifests that it came from, such as `docker.io/library/nginx@sha256:9a8b…`.
    pub digests: Vec<String>,
    /// The bytes that its layers take on disk, shared ones included.
    pub size: u64,
    /// How to run it.
    pub config: ImageConfig,
    /// Its files.
    pub lower: LowerDirs,
}

/// How an image asks to be run. What it does not say is empty.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ImageConfig {
    /// The program and its fixed arguments.
    pub entrypoint: Vec<String>,
    /// The arguments that a pod's `args` replace.
    pub cmd: Vec<String>,
    /// Variables, as `NAME=value`.
    pub env: Vec<String>,
    /// `user` or `user:group`, each a name or a number.
    pub user: String,
    /// Where the program starts.
    pub working_dir: String,
    /// The signal that stops it, as a name or a number.
    pub stop_signal: String,
    /// The paths that should not be part of the container's root file system.
    pub volumes: Vec<String>,
}

/// An image's layers as overlayfs takes them.
///
/// A mount's options must fit in 4,096 bytes. Those of the largest image do when `base` is the working directory.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LowerDirs {
    /// The directory that the others are relative to.
    pub base: PathBuf,
    /// At least one directory, the topmost first. None needs escaping.
    pub dirs: Vec<String>,
}

/// An image whose layers stay until their holder is released.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Held {
    /// How to run it.
    pub config: ImageConfig,
    /// Its files.
    pub lower: LowerDirs,
}

/// How far a pull has come. Layers that were present already count as done.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// Bytes received.
    pub bytes: u64,
    /// The size of all layers as the registry holds them.
    pub total_bytes: u64,
    /// Layers that are whole.
    pub layers: usize,
    /// All of the image's layers.
    pub total_layers: usize,
}

/// What layers take on disk.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// In whole blocks.
    pub bytes: u64,
    /// Files, directories and links.
    pub inodes: u64,
}
