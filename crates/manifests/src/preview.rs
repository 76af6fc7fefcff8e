//! What a manifest path would come to, without running or storing anything.

use std::path::Path;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;

use crate::catalog::Catalog;
use crate::directory::Scan;
use crate::{Host, Source};

/// The first pass of [`watch_path`](crate::watch_path).
#[derive(Debug, Default)]
pub struct Preview {
    /// The pods, under the UIDs that they would have.
    pub pods: Vec<Arc<Pod>>,
    /// Those whose UID is this agent's own hash, which the stock kubelet would not arrive at.
    pub with_own_uid: Vec<Arc<Pod>>,
    /// What is wrong with the files.
    pub problems: Vec<String>,
}

/// Reads the manifests and the store, and writes nothing. It blocks.
pub fn preview_path(path: &Path, host: Host) -> Preview {
    let readings = Scan::of(path, &host.node_name).map(|scan| scan.readings);
    Catalog::preview(Source::File, host, readings)
}
