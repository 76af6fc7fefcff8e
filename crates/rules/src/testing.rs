//! Short ways for tests to make pods.

use ferrolet_backend::api::Pod;
use proptest::test_runner::{Config, RngSeed};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 128, ..Config::default() }
}

pub fn from<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).expect("a valid object")
}

/// A pod with this spec, and with a container `app` unless the spec names its own.
pub fn pod(mut spec: Value) -> Pod {
    if spec["containers"].is_null() {
        spec["containers"] = json!([{"name": "app"}]);
    }
    from(json!({"metadata": {"name": "web", "namespace": "default", "uid": "uid", "generation": 2}, "spec": spec}))
}

/// A container whose requests and limits are given as in `cpu=1 memory=1Gi`.
pub fn sized(name: &str, requests: &str, limits: &str) -> Value {
    let list = |text: &str| text.split(' ').filter_map(|pair| pair.split_once('=')).collect::<Value>();
    json!({"name": name, "resources": {"requests": list(requests), "limits": list(limits)}})
}

pub fn sidecar(mut container: Value) -> Value {
    container["restartPolicy"] = "Always".into();
    container
}
