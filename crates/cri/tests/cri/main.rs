//! The backend against a scripted runtime, over a real socket.
#![cfg(test)]

mod compatibility;
mod fake;
mod garbage;
mod health;
mod observing;
mod pinning;
mod starting;

use ferrolet_backend::{ContainerSpec, Image, PodExt, SandboxSpec, api::Pod};
use ferrolet_cri::api::{ContainerMetadata, ContainerState, ContainerStatus};
use serde_json::{Value, json};

/// Attempt 2 of the container `main` of the pod `web`. `container` has the rest of its fields.
fn run_of(mut container: Value) -> ContainerSpec {
    container["name"] = json!("main");
    let metadata = json!({"name": "web", "namespace": "ns", "uid": "u-1", "labels": {"app": "a"}});
    let spec = json!({"containers": [container], "terminationGracePeriodSeconds": 30});
    let pod: Pod = serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
    ContainerSpec {
        container: pod.containers()[0].clone(),
        sandbox: SandboxSpec { pod: pod.into(), ..SandboxSpec::default() },
        sandbox_id: "box".into(),
        pod_ips: vec![[10, 0, 0, 2].into()],
        attempt: 2,
        hash: 0xabc,
        image: Image { id: "sha256:1".into(), ..Image::default() },
        ..ContainerSpec::default()
    }
}

/// What the runtime says of that run.
fn status(state: ContainerState) -> ContainerStatus {
    let labels = [("name", "web"), ("namespace", "ns"), ("uid", "u-1")];
    ContainerStatus {
        id: "id".into(),
        metadata: Some(ContainerMetadata { name: "main".into(), attempt: 2 }),
        labels: labels.map(|(key, value)| (format!("io.kubernetes.pod.{key}"), value.into())).into(),
        state: state.into(),
        ..ContainerStatus::default()
    }
}
