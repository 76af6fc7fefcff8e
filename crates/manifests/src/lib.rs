//! Static pods, from manifest files ([`watch_path`]) and from a URL ([`watch_url`]), and the pods of
//! `ferrolet run` ([`LocalObjects`]).
//!
//! Each source is a stream of the whole current set of pods. It needs no API server, and does its reading and parsing
//! away from the runtime's thread. What is wrong with a manifest is logged once, with its file, line and cause.
//!
//! `manifest` turns one document into a pod, as the API server and then the kubelet would. `catalog` decides which
//! pods run and under which UIDs, and `store` keeps that across restarts: a pod changes only when a good manifest says
//! so, or when its file has gone.

mod catalog;
mod changes;
mod directory;
mod fetch;
mod local;
mod manifest;
mod preview;
mod store;
#[cfg(test)]
mod tests;
mod url;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

pub use directory::watch_path;
use futures_util::stream::BoxStream;
use k8s_openapi::api::core::v1::Pod;
pub use local::LocalObjects;
pub use preview::{Preview, preview_path};
pub use url::{ManifestUrl, UrlError, watch_url};

/// The annotation that holds a static pod's UID. kubeadm watches it on the mirror pod to see an upgrade happen.
pub const HASH_ANNOTATION: &str = "kubernetes.io/config.hash";

/// All the pods of one source, first when it has been heard and then at each change. It never ends.
///
/// A pod that has not changed is the same `Arc`. The source is looked at only while the stream is polled.
pub type StaticPods = BoxStream<'static, Vec<Arc<Pod>>>;

/// The node that a source serves.
#[derive(Clone, Debug)]
pub struct Host {
    /// The node's name, which ends each pod's name.
    pub node_name: String,
    /// The agent's root directory. UIDs and last good manifests are kept in `static-pods` beneath it.
    pub root_dir: PathBuf,
    /// The sandboxes that were running when the agent started, of any source.
    pub running: Vec<RunningSandbox>,
}

/// A running sandbox, whose UID a static pod may keep.
#[derive(Clone, Debug)]
pub struct RunningSandbox {
    /// Its pod's namespace.
    pub namespace: String,
    /// Its pod's name.
    pub name: String,
    /// Its pod's UID.
    pub uid: String,
    /// Its annotations, which say where its pod came from and when.
    pub annotations: BTreeMap<String, String>,
}

/// Where static pods come from.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Source {
    File,
    Http,
}

impl Source {
    /// The value of the `kubernetes.io/config.source` annotation.
    fn name(self) -> &'static str {
        match self {
            Self::File => "file",
            Self::Http => "http",
        }
    }
}
