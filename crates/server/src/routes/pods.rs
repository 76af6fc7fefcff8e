//! `/pods` and `/runningpods`.

use std::{io, sync::Arc};

use bytes::Bytes;
use ferrolet_backend::{PodExt, api::Pod};
use futures_util::stream;
use serde_json::json;

use super::{Routes, target::statuses};
use crate::reply::{JSON, Reply};

impl Routes {
    pub(super) fn pods(&self) -> Reply {
        list(self.directory.pods(), serde_json::to_vec)
    }

    pub(super) fn running_pods(&self) -> Reply {
        let mut pods = self.directory.pods();
        pods.retain(|pod| running(pod).next().is_some());
        list(pods, |pod| {
            serde_json::to_vec(&json!({
                "metadata": { "name": pod.name(), "namespace": pod.namespace(), "uid": pod.uid() },
                "spec": { "containers": running(pod).collect::<Vec<_>>() },
                "status": {},
            }))
        })
    }
}

fn running(pod: &Pod) -> impl Iterator<Item = serde_json::Value> {
    statuses(pod)
        .filter(|status| status.state.as_ref().is_some_and(|state| state.running.is_some()))
        .map(|status| json!({ "name": status.name, "image": status.image, "resources": {} }))
}

/// Each pod is encoded when the client is ready for it, so the list is never in memory whole.
fn list(pods: Vec<Arc<Pod>>, encode: fn(&Pod) -> serde_json::Result<Vec<u8>>) -> Reply {
    let text = |text: &'static str| Ok::<_, io::Error>(Bytes::from(text));
    let items = pods.into_iter().enumerate().map(move |(index, pod)| {
        let mut item = encode(&pod)?;
        if index > 0 {
            item.insert(0, b',');
        }
        Ok(item.into())
    });
    let opening = text(r#"{"kind":"PodList","apiVersion":"v1","metadata":{},"items":["#);
    Reply::stream(JSON, Box::pin(stream::iter([opening].into_iter().chain(items).chain([text("]}\n")]))))
}
