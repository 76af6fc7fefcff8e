//! A virtual node's labels and taints, whatever its credentials allow.
//!
//! The NodeRestriction plugin refuses a whole Node for one label that a node may not give itself. So the node registers
//! without such labels, and then asks for each on its own.

use std::{collections::BTreeMap, sync::Arc};

use ferrolet_api::{Client, path};
use ferrolet_backend::api::Taint;
use ferrolet_formats::names;
use ferrolet_heartbeat::NodeView;
use ferrolet_rules::time::Backoff;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::watch;
use tracing::warn;

use crate::clock::jittered;

/// Reads `KEY=VALUE`.
pub fn parse_label(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    names::qualified_name(key).and_then(|()| names::label_value(value)).map_err(|error| error.to_string())?;
    Ok((key.to_owned(), value.to_owned()))
}

/// Reads `KEY[=VALUE]:EFFECT`.
pub fn parse_taint(text: &str) -> Result<Taint, String> {
    let Some((pair, effect @ ("NoSchedule" | "PreferNoSchedule" | "NoExecute"))) = text.rsplit_once(':') else {
        return Err("expected :NoSchedule, :PreferNoSchedule or :NoExecute at the end".to_owned());
    };
    let (key, value) = if pair.contains('=') { parse_label(pair)? } else { parse_label(&format!("{pair}="))? };
    Ok(Taint { key, value: Some(value).filter(|value| !value.is_empty()), effect: effect.to_owned(), time_added: None })
}

/// Whether a label is in one of Kubernetes' own namespaces, of which a node may use only a part.
pub(super) fn may_be_forbidden(key: &str) -> bool {
    let namespace = format!(".{}", key.split_once('/').map_or("", |(namespace, _)| namespace));
    [".kubernetes.io", ".k8s.io"].iter().any(|own| namespace.ends_with(own))
        && !namespace.ends_with(".node.kubernetes.io")
}

/// Gives the Node the labels that it lacks, at the start and whenever it is made anew. It ends with the node.
pub(super) async fn complete(
    client: Client,
    mut views: watch::Receiver<Option<Arc<NodeView>>>,
    labels: BTreeMap<String, String>,
    taints: Vec<Taint>,
) {
    let mut done = None;
    loop {
        let is_new =
            |view: &Option<Arc<NodeView>>| view.as_ref().is_some_and(|node| node.uid.is_some() && node.uid != done);
        let Ok(Some(node)) = views.wait_for(is_new).await.map(|view| view.clone()) else { return };
        for Taint { key, value, effect, .. } in &taints {
            if !node.taints.iter().any(|taint| taint.key == *key && taint.effect == *effect) {
                let taint = format!("{key}={}:{effect}", value.as_deref().unwrap_or_default());
                warn!("the Node exists without a taint; to add it, run: kubectl taint node {} {taint}", node.name);
            }
        }
        for (key, value) in labels.iter().filter(|(key, value)| node.labels.get(*key) != Some(value)) {
            tokio::select! {
                () = set_label(&client, &node.name, key, value) => {}
                _ = async { views.wait_for(|_| false).await.is_ok() } => return,
            }
        }
        done.clone_from(&node.uid);
    }
}

async fn set_label(client: &Client, node: &str, key: &str, value: &str) {
    // Through the status, which every node may write, as virtual-kubelet's roles allow too.
    let (path, patch) = (path::core("nodes", None, node) + "/status", json!({"metadata": {"labels": {key: value}}}));
    for failures in 1..u32::MAX {
        match client.patch::<IgnoredAny>(&path, &patch).await {
            Ok(_) => return,
            Err(error) if error.is_transient() => tokio::time::sleep(jittered(Backoff::STEP.after(failures))).await,
            Err(error) if error.is_forbidden() => {
                return warn!(
                    "these credentials may not set a label; if you need it, run: kubectl label node {node} {key}={value}"
                );
            }
            Err(error) => return warn!(%error, "cannot set the label {key}"),
        }
    }
}
