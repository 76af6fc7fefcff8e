//! The client against the in-process server on a paused clock, and its connections against a TLS server on loopback.
#![cfg(test)]

mod calls;
mod connections;
mod events;
mod objects;
mod watches;

use std::time::Duration;

use ferrolet_api::{fake::FakeApi, path};
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

const SECOND: Duration = Duration::from_secs(1);

fn pod_path(name: &str) -> String {
    path::core("pods", Some("ns"), name)
}

/// Stores a pod that is bound to node `n`.
fn put_pod(api: &FakeApi, name: &str) -> Pod {
    let stored = api.put(&pod_path(name), json!({"spec": {"nodeName": "n", "containers": [{"name": "c"}]}}));
    ferrolet_api::decode_pod(stored.to_string().as_bytes()).unwrap().pod
}
