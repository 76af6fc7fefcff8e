//! Values that the unit tests share.

use ferrolet_backend::api::Pod;
use proptest::test_runner::{Config, RngSeed};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::source::{Found, Object};

pub(crate) fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub(crate) fn object<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

pub(crate) fn pod(spec: Value) -> Pod {
    object(json!({"metadata": {"namespace": "shop", "name": "web", "uid": "uid-1"}, "spec": spec}))
}

/// The ConfigMap `settings` and the Secret `login`.
pub(crate) fn found() -> Found {
    let settings = json!({"data": {"color": "blue", "raw": "$(color)"}, "binaryData": {"logo": "AA=="}});
    let mut found = Found::default();
    found.insert("settings", Object::ConfigMap(object(settings)));
    found.insert("login", Object::Secret(object(json!({"data": {"password": "//4="}}))));
    found
}
