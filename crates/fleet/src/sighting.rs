//! The little that the fleet itself reads of a Node or a pod. The rest stays JSON, for its node to decode.

use ferrolet_api::Json;
use serde::Deserialize;
use serde_json::{Value, json};

/// One version of a Node or of a pod.
#[derive(Clone)]
pub struct Sighting {
    /// The Node's name, or the name of the pod's.
    pub node: String,
    pub uid: String,
    pub stage: Stage,
    pub json: Json,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Unready,
    Ready,
    Succeeded,
    Failed,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Outline {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    name: String,
    uid: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
    conditions: Vec<Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
}

impl Status {
    fn stage(&self) -> Stage {
        match self.phase.as_str() {
            "Succeeded" => Stage::Succeeded,
            "Failed" => Stage::Failed,
            _ if self.conditions.iter().any(|it| it.r#type == "Ready" && it.status == "True") => Stage::Ready,
            _ => Stage::Unready,
        }
    }
}

impl Sighting {
    pub fn of_node(json: &[u8]) -> serde_json::Result<Self> {
        let Outline { metadata, status, .. } = serde_json::from_slice(json)?;
        Ok(Self { node: metadata.name, uid: metadata.uid, stage: status.stage(), json: json.into() })
    }

    pub fn of_pod(json: &[u8]) -> serde_json::Result<Self> {
        let Outline { metadata, spec, status } = serde_json::from_slice(json)?;
        Ok(Self { node: spec.node_name, uid: metadata.uid, stage: status.stage(), json: without_http_hooks(json)? })
    }
}

/// The core would send a hook's request over the real network, so it becomes a command, which is simulated.
fn without_http_hooks(json: &[u8]) -> serde_json::Result<Json> {
    if str::from_utf8(json).is_ok_and(|text| !text.contains(r#""lifecycle""#)) {
        return Ok(json.into());
    }
    let mut pod: Value = serde_json::from_slice(json)?;
    for list in ["/spec/initContainers", "/spec/containers"] {
        for container in pod.pointer_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
            for hook in ["/lifecycle/postStart", "/lifecycle/preStop"] {
                if let Some(hook) = container.pointer_mut(hook).filter(|hook| hook["httpGet"].is_object()) {
                    *hook = json!({"exec": {"command": ["GET", hook["httpGet"]["path"].as_str().unwrap_or("/")]}});
                }
            }
        }
    }
    Ok(pod.to_string().into_bytes().into())
}
