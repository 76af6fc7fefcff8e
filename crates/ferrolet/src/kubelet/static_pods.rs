//! The kubelet's sources of static pods.

use std::sync::Arc;

use anyhow::Result;
use ferrolet_backend::{ContainerRuntime, HeldPod};
use ferrolet_config::Settings;
use ferrolet_cri::CriRuntime;
use ferrolet_manifests::{Host, RunningSandbox, StaticPods, watch_path, watch_url};
use ferrolet_node::StaticSource;
use ferrolet_rules::time::Backoff;
use futures_util::{FutureExt, StreamExt};

pub fn sources(settings: &Settings, node_name: &str, runtime: &Arc<CriRuntime>) -> Result<Vec<StaticSource>> {
    let host = Host { node_name: node_name.to_owned(), root_dir: settings.root_dir.clone(), running: Vec::new() };
    let config = settings.static_pods.clone();
    let mut sources = Vec::new();
    if let Some(path) = config.path {
        sources.push(source("file", host.clone(), runtime, move |host| watch_path(path, config.path_period, host)));
    }
    if let Some(url) = config.url {
        let watch = move |host| watch_url(&url, &config.url_headers.0, config.url_period, host);
        // A bad URL or header stops the agent now. The stream does nothing until it is read.
        drop(watch(host.clone())?);
        sources.push(source("http", host, runtime, move |host| {
            watch(host).unwrap_or_else(|_| futures_util::stream::pending().boxed())
        }));
    }
    Ok(sources)
}

/// A source that begins once the runtime has said what runs, because a running static pod keeps its UID.
fn source(
    name: &'static str,
    mut host: Host,
    runtime: &Arc<CriRuntime>,
    watch: impl FnOnce(Host) -> StaticPods + Send + 'static,
) -> StaticSource {
    let runtime = Arc::clone(runtime);
    let pods = async move {
        for failures in 1.. {
            if let Ok(held) = runtime.pods().await {
                host.running = running(held);
                break;
            }
            tokio::time::sleep(Backoff::OUTAGE.after(failures)).await;
        }
        watch(host)
    };
    StaticSource { name, pods: pods.flatten_stream().boxed() }
}

/// The pods that run, as a source wants to know them.
pub fn running(held: Vec<HeldPod>) -> Vec<RunningSandbox> {
    let sandbox = |held: HeldPod| RunningSandbox {
        namespace: held.pod.namespace,
        name: held.pod.name,
        uid: held.pod.uid.to_string(),
        annotations: held.annotations,
    };
    held.into_iter().filter(|held| held.running).map(sandbox).collect()
}
