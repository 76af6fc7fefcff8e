//! The resolver against an in-process API server.
#![cfg(test)]

mod credentials;
mod process;
mod volumes;

use std::time::Duration;

use ferrolet_api::{Recorder, RecorderOptions, fake::FakeApi};
use ferrolet_backend::api::Pod;
use ferrolet_resolve::{Resolver, ResolverSettings};
use serde_json::{Value, json};

const SETTINGS: &str = "/api/v1/namespaces/shop/configmaps/settings";

fn cluster(settings: ResolverSettings) -> (FakeApi, Resolver) {
    let api = FakeApi::new();
    let recorder = Recorder::new(api.client(), "node", RecorderOptions::default());
    let resolver = Resolver::new(Some(api.client()), recorder, settings);
    (api, resolver)
}

fn add_pod(api: &FakeApi, name: &str, spec: Value) -> Pod {
    let pod = api.put(&format!("/api/v1/namespaces/shop/pods/{name}"), json!({"spec": spec}));
    serde_json::from_value(pod).unwrap()
}

/// Whether the future ends within five minutes of the paused clock.
async fn ends(future: impl Future) -> bool {
    tokio::time::timeout(Duration::from_secs(300), future).await.is_ok()
}
