//! The kubelet's sources of static pods.

use std::path::Path;

use anyhow::Result;
use ferrolet_backend::HeldPod;
use ferrolet_config::Settings;
use ferrolet_manifests::{Host, ManifestUrl, RunningSandbox, StaticPods, watch_path, watch_url};
use ferrolet_node::StaticSource;

pub fn sources(settings: &Settings, node_name: &str) -> Result<Vec<StaticSource>> {
    let source = |name, watch: Box<dyn FnOnce(Host) -> StaticPods + Send>| {
        let (node_name, root_dir) = (node_name.to_owned(), settings.root_dir.clone());
        StaticSource { name, open: Box::new(move |held| watch(host(&node_name, &root_dir, held))) }
    };
    let config = settings.static_pods.clone();
    let url = config.url.map(|url| ManifestUrl::new(&url, &config.url_headers.0)).transpose()?;
    let file = config.path.map(|path| source("file", Box::new(move |host| watch_path(path, config.path_period, host))));
    let http = url.map(|url| source("http", Box::new(move |host| watch_url(url, config.url_period, host))));
    Ok(file.into_iter().chain(http).collect())
}

/// The node and the pods that run on it, as a source wants to know them.
pub fn host(node_name: &str, root_dir: &Path, held: &[HeldPod]) -> Host {
    let sandbox = |held: &HeldPod| RunningSandbox {
        namespace: held.pod.namespace.clone(),
        name: held.pod.name.clone(),
        uid: held.pod.uid.to_string(),
        annotations: held.annotations.clone(),
    };
    let running = held.iter().filter(|held| held.running).map(sandbox).collect();
    Host { node_name: node_name.to_owned(), root_dir: root_dir.to_owned(), running }
}
