//! Reading pods. Their deserializer is a large piece of code, so the whole program shares the one here.

use std::fmt::Write;

use k8s_openapi::api::core::v1::{Container, Pod};
use serde_ignored::Path;

use crate::{Client, Error, Json, Watch, feeds, path, watch::RawObject};

/// A pod, and what was lost in reading it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WatchedPod {
    /// The pod, without `managedFields`.
    pub pod: Pod,
    /// Fields of its spec that this build does not know, such as `spec.containers[0].newThing`.
    pub unknown_fields: Vec<String>,
    /// What it was decoded from, if it came from [`Feeds`](crate::Feeds), which keep that anyway.
    pub json: Option<Json>,
}

impl Client {
    /// Watches the pods that are bound to a node.
    pub fn watch_pods(&self, node_name: &str) -> Watch<WatchedPod> {
        if let Some(shared) = &self.feeds {
            return feeds::decoded(shared.pods(node_name), decode_pod, |pod, json| pod.json = Some(json.clone()));
        }
        self.watch_with(&path::core_collection("pods", None), &path::field_is("spec.nodeName", node_name), decode_pod)
    }

    /// Reads one pod.
    pub async fn get_pod(&self, namespace: &str, name: &str) -> Result<WatchedPod, Error> {
        let reply = self.get_bytes(&path::core("pods", Some(namespace), name)).await?;
        RawObject::parse(&reply)?.decode(decode_pod).map_err(|unreadable| Error::BadReply(unreadable.error))
    }
}

/// Decodes a pod from JSON, into no more memory than it needs.
pub fn decode_pod(json: &[u8]) -> serde_json::Result<WatchedPod> {
    let mut unknown_fields = Vec::new();
    let mut reader = serde_json::Deserializer::from_slice(json);
    let mut pod: Pod = serde_ignored::deserialize(&mut reader, |path| {
        let mut field = String::new();
        write_path(&mut field, &path);
        if field.starts_with("spec.") {
            unknown_fields.push(field);
        }
    })?;
    reader.end()?;
    shrink(&mut pod);
    Ok(WatchedPod { pod, unknown_fields, json: None })
}

fn write_path(text: &mut String, path: &Path) {
    match path {
        Path::Root => {}
        Path::Seq { parent, index } => {
            write_path(text, parent);
            let _ = write!(text, "[{index}]");
        }
        Path::Map { parent, key } => {
            write_path(text, parent);
            if !text.is_empty() {
                text.push('.');
            }
            text.push_str(key);
        }
        Path::Some { parent } | Path::NewtypeStruct { parent } | Path::NewtypeVariant { parent } => {
            write_path(text, parent);
        }
    }
}

/// A decoded list has room for at least four elements, and one container or volume takes over two kilobytes.
fn shrink(pod: &mut Pod) {
    pod.metadata.managed_fields = None;
    fit(&mut pod.metadata.owner_references);
    if let Some(spec) = &mut pod.spec {
        spec.containers.shrink_to_fit();
        spec.containers.iter_mut().chain(fit(&mut spec.init_containers)).for_each(shrink_container);
        fit(&mut spec.ephemeral_containers);
        fit(&mut spec.tolerations);
        for projected in fit(&mut spec.volumes).iter_mut().filter_map(|volume| volume.projected.as_mut()) {
            for source in fit(&mut projected.sources) {
                source.config_map.as_mut().map(|source| fit(&mut source.items));
                source.downward_api.as_mut().map(|source| fit(&mut source.items));
            }
        }
    }
    if let Some(status) = &mut pod.status {
        fit(&mut status.conditions);
        for container in fit(&mut status.container_statuses).iter_mut().chain(fit(&mut status.init_container_statuses))
        {
            fit(&mut container.volume_mounts);
        }
    }
}

fn shrink_container(container: &mut Container) {
    fit(&mut container.env);
    fit(&mut container.ports);
    fit(&mut container.volume_mounts);
}

fn fit<T>(list: &mut Option<Vec<T>>) -> &mut [T] {
    list.as_mut().map_or(&mut [], |list| {
        list.shrink_to_fit();
        list
    })
}
