//! Writing and reading Kubernetes objects as plain JSON.

use serde_json::{Value, json};

use crate::NODE;
use crate::images::BUSYBOX;

/// A script that waits, and ends at once when asked to.
pub const SLEEP: &str = "trap 'exit 0' TERM; sleep 86400 & wait";

/// Applies a JSON merge patch: objects merge, null removes, and anything else replaces.
pub fn merge(base: Value, patch: Value) -> Value {
    let Value::Object(patch) = patch else { return patch };
    let mut fields = if let Value::Object(fields) = base { fields } else { Default::default() };
    for (name, value) in patch {
        let old = fields.remove(&name).unwrap_or_default();
        if !value.is_null() {
            fields.insert(name, merge(old, value));
        }
    }
    Value::Object(fields)
}

/// A busybox container that runs `script`, with `fields` merged in.
pub fn container(name: &str, script: &str, fields: Value) -> Value {
    merge(json!({"name": name, "image": BUSYBOX, "command": ["sh", "-c", script]}), fields)
}

/// A pod bound to the node, with `spec` merged in. Unless `spec` says otherwise, it has one sleeping container, `main`.
pub fn pod(name: &str, spec: Value) -> Value {
    let base = json!({"nodeName": NODE, "containers": [container("main", SLEEP, json!({}))]});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": merge(base, spec)})
}

/// The elements of an array, and none for anything else.
pub fn items(array: &Value) -> &[Value] {
    array.as_array().map_or(&[], Vec::as_slice)
}

/// The text of a string, and none for anything else.
pub fn text(string: &Value) -> &str {
    string.as_str().unwrap_or_default()
}

/// The element of `array` whose `key` is `value`, or null.
pub fn entry<'a>(array: &'a Value, key: &str, value: &str) -> &'a Value {
    items(array).iter().find(|item| item[key] == value).unwrap_or(&Value::Null)
}

/// One of a pod's or node's conditions, or null.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    entry(&object["status"]["conditions"], "type", kind)
}

/// Whether a pod or node is Ready.
pub fn ready(object: &Value) -> bool {
    condition(object, "Ready")["status"] == "True"
}

/// A test for a pod's phase.
pub fn phase(name: &str) -> impl Fn(&Value) -> bool {
    move |pod| pod["status"]["phase"] == name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merge_follows_the_json_merge_patch_rules() {
        let base = json!({"kept": 1, "gone": 2, "list": [1, 2], "deep": {"a": 1}});
        let patch = json!({"gone": null, "list": [3], "deep": {"b": 2}, "new": {"absent": null}});
        assert_eq!(merge(base, patch), json!({"kept": 1, "list": [3], "deep": {"a": 1, "b": 2}, "new": {}}));
    }
}
