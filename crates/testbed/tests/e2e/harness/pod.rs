//! Short ways to write a pod's spec and to read its status.

use ferrolet_testbed::object::{SLEEP, container, entry, items, merge, text};
use serde_json::{Value, json};

/// A spec whose one container, `main`, runs `script` and has `fields`.
pub fn running(script: &str, fields: Value) -> Value {
    json!({"containers": [container("main", script, fields)]})
}

/// A spec whose one container, `main`, sleeps and has `fields`.
pub fn sleeping(fields: Value) -> Value {
    running(SLEEP, fields)
}

/// The same spec, for a pod that runs once.
pub fn once(spec: Value) -> Value {
    merge(spec, json!({"restartPolicy": "Never"}))
}

/// The action of an exec probe or hook.
pub fn shell(script: &str) -> Value {
    json!({"exec": {"command": ["sh", "-c", script]}})
}

/// A probe that runs every second, and that a slow machine does not fail.
pub fn probe(action: Value) -> Value {
    merge(json!({"periodSeconds": 1, "timeoutSeconds": 30}), action)
}

/// Shell that waits until the test has called [`super::Test::give`] with `name`.
pub fn await_file(name: &str) -> String {
    format!("until [ -e /out/{name} ]; do sleep 0.2; done")
}

/// The status of a container of any kind, or null.
pub fn status_of<'a>(pod: &'a Value, name: &str) -> &'a Value {
    let lists = ["containerStatuses", "initContainerStatuses", "ephemeralContainerStatuses"];
    let mut found = lists.into_iter().map(|list| entry(&pod["status"][list], "name", name));
    found.find(|status| !status.is_null()).unwrap_or(&Value::Null)
}

/// The status of the container called `main`, or null.
pub fn main_of(pod: &Value) -> &Value {
    status_of(pod, "main")
}

pub fn is_running(pod: &Value) -> bool {
    main_of(pod)["state"]["running"].is_object()
}

pub fn restarts(pod: &Value) -> u64 {
    main_of(pod)["restartCount"].as_u64().unwrap_or_default()
}

pub fn uid(object: &Value) -> &str {
    text(&object["metadata"]["uid"])
}

/// The ID and restart count of each container: what stays the same as long as nothing is restarted.
pub fn instances(pod: &Value) -> Vec<Value> {
    let statuses =
        items(&pod["status"]["initContainerStatuses"]).iter().chain(items(&pod["status"]["containerStatuses"]));
    statuses.map(|status| json!([status["name"], status["containerID"], status["restartCount"]])).collect()
}

pub fn words(text: &str) -> Vec<&str> {
    text.split_whitespace().collect()
}

#[track_caller]
pub fn assert_contains(whole: &str, part: &str) {
    assert!(whole.contains(part), "{part:?} is not in {whole:?}");
}
