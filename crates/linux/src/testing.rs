//! Pods for the tests.

use ferrolet_backend::api::Pod;
use serde_json::{Value, json};

/// The pod `web` in namespace `ns`, with UID `uid`.
pub fn pod(mut spec: Value) -> Pod {
    if spec.get("containers").is_none() {
        spec["containers"] = json!([{"name": "main"}]);
    }
    serde_json::from_value(json!({"metadata": {"name": "web", "namespace": "ns", "uid": "uid"}, "spec": spec})).unwrap()
}

/// A container with these requests and limits.
pub fn sized(requests: Value, limits: Value) -> Value {
    json!({"name": "main", "resources": {"requests": requests, "limits": limits}})
}
