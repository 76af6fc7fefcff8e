//! The strategic merge patch between two Nodes. It names only what differs and never holds the spec, so other writers'
//! taints, labels and conditions survive even when the patch was made from a stale copy.

use ferrolet_backend::{
    Timestamp,
    api::{Node, NodeCondition},
};
use serde_json::{Map, Value, json};

/// What turns `current` into `wanted`: an empty object if they are the same.
pub fn between(current: &Node, wanted: &Node) -> Value {
    if current == wanted {
        return json!({});
    }
    let writable = |node: &Node| {
        let (labels, annotations) = (&node.metadata.labels, &node.metadata.annotations);
        json!({"metadata": {"labels": labels, "annotations": annotations}, "status": node.status})
    };
    difference(&writable(current), &writable(wanted)).into()
}

/// Adds the heartbeat to `patch`: the node's `own` conditions in full, stamped with the time.
pub fn add_heartbeat(patch: &mut Value, own: &[NodeCondition], now: Timestamp) {
    let place = &mut patch["status"]["conditions"];
    let deletions = place.as_array().into_iter().flatten().filter(|change| change["$patch"] == "delete").cloned();
    // A field that is None must be sent as null, or the server would keep its old value.
    let beats = own.iter().map(|condition| {
        json!({
            "type": condition.type_,
            "status": condition.status,
            "reason": condition.reason,
            "message": condition.message,
            "lastTransitionTime": condition.last_transition_time,
            "lastHeartbeatTime": format!("{now:.0}"),
        })
    });
    *place = beats.chain(deletions).collect();
}

fn difference(old: &Value, new: &Value) -> Map<String, Value> {
    let mut patch = Map::new();
    for key in [old, new].into_iter().filter_map(Value::as_object).flat_map(Map::keys) {
        let (old, new) = (&old[key], &new[key]);
        if old == new || patch.contains_key(key) {
            continue;
        }
        let change = match (key.as_str(), new) {
            ("conditions", Value::Array(new)) => condition_changes(old.as_array().map_or(&[], Vec::as_slice), new),
            // Addresses merge by type, which would mangle a list with two of one type.
            ("addresses", Value::Array(new)) => new.iter().cloned().chain([json!({"$patch": "replace"})]).collect(),
            // A map that has emptied is cleared key by key, since others may have just added to it.
            _ if old.is_object() || new.is_object() => difference(old, new).into(),
            _ => new.clone(),
        };
        if change != json!({}) {
            patch.insert(key.clone(), change);
        }
    }
    patch
}

fn condition_changes(old: &[Value], new: &[Value]) -> Value {
    let removed = old.iter().filter(|old| !new.iter().any(|new| new["type"] == old["type"]));
    let deletions = removed.map(|old| json!({"type": old["type"], "$patch": "delete"}));
    new.iter().filter(|new| !old.contains(new)).cloned().chain(deletions).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_only_what_differs() {
        let status = |status: Value| json!({"status": status});
        let labels = |labels: Value| json!({"metadata": {"labels": labels}});
        let (a, b) = (json!({"type": "A", "status": "True"}), json!({"type": "B", "status": "True"}));
        let ip = json!({"type": "InternalIP", "address": "10.0.0.1"});
        for (current, wanted, expected) in [
            (labels(json!({"a": "1"})), labels(json!({"a": "1"})), json!({})),
            (json!({"spec": {"unschedulable": true}}), json!({}), json!({})),
            (
                labels(json!({"a": "1", "b": "1"})),
                labels(json!({"a": "1", "c": "2"})),
                labels(json!({"b": null, "c": "2"})),
            ),
            (labels(json!({})), json!({}), json!({})),
            (labels(json!({"a": "1"})), json!({}), labels(json!({"a": null}))),
            (
                status(json!({"capacity": {"cpu": "1", "pods": "9"}, "images": [{"sizeBytes": 1}]})),
                status(json!({"capacity": {"cpu": "2", "pods": "9"}})),
                status(json!({"capacity": {"cpu": "2"}, "images": null})),
            ),
            (
                status(json!({"conditions": [a]})),
                status(json!({"conditions": [a, b]})),
                status(json!({"conditions": [b]})),
            ),
            (
                status(json!({"conditions": [a, b]})),
                status(json!({"conditions": [a]})),
                status(json!({"conditions": [{"type": "B", "$patch": "delete"}]})),
            ),
            (json!({}), status(json!({"addresses": [ip]})), status(json!({"addresses": [ip, {"$patch": "replace"}]}))),
        ] {
            let node = |json: &Value| serde_json::from_value(json.clone()).unwrap();
            assert_eq!(between(&node(&current), &node(&wanted)), expected, "{current} to {wanted}");
        }
    }
}
