//! Strategic merge patch, for the lists that a node and its tests patch.

use serde_json::{Map, Value};

/// The field that identifies an element of the list called `field`. Other lists are replaced whole.
fn merge_key(field: &str) -> Option<&'static str> {
    match field {
        "conditions" | "addresses" => Some("type"),
        "podIPs" | "hostIPs" => Some("ip"),
        "ownerReferences" => Some("uid"),
        "containers" | "initContainers" | "ephemeralContainers" | "volumes" | "env" | "resourceClaimStatuses" => {
            Some("name")
        }
        _ => None,
    }
}

pub(super) fn apply(target: &mut Value, patch: &Value) {
    let Value::Object(fields) = patch else { return patch.clone_into(target) };
    let mut merged = match (target.take(), patch["$patch"].as_str()) {
        (Value::Object(existing), None) => existing,
        _ => Map::new(),
    };
    for (field, value) in fields.iter().filter(|(field, _)| !field.starts_with('$')) {
        match (value, merge_key(field)) {
            (Value::Null, _) => drop(merged.remove(field)),
            (Value::Array(items), Some(key)) => apply_list(merged.entry(field).or_insert(Value::Null), items, key),
            _ => apply(merged.entry(field).or_insert(Value::Null), value),
        }
    }
    for (directive, order) in fields {
        if let Some(field) = directive.strip_prefix("$setElementOrder/")
            && let (Some(key), Some(order), Some(Value::Array(list))) =
                (merge_key(field), order.as_array(), merged.get_mut(field))
        {
            list.sort_by_key(|item| order.iter().position(|named| named[key] == item[key]));
        }
    }
    *target = merged.into();
}

fn apply_list(target: &mut Value, items: &[Value], key: &str) {
    if items.iter().any(|item| item["$patch"] == "replace") {
        *target = items.iter().filter(|item| item["$patch"].is_null()).cloned().collect();
        return;
    }
    let mut list = target.as_array().cloned().unwrap_or_default();
    for item in items {
        if item["$patch"] == "delete" {
            list.retain(|existing| existing[key] != item[key]);
        } else if let Some(existing) = list.iter_mut().find(|existing| existing[key] == item[key]) {
            apply(existing, item);
        } else {
            let mut added = Value::Null;
            apply(&mut added, item);
            list.push(added);
        }
    }
    *target = list.into();
}

/// Drops what the server would not store: nulls and empty lists.
pub(super) fn prune(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null() && !field.as_array().is_some_and(Vec::is_empty));
            fields.values_mut().for_each(prune);
        }
        Value::Array(items) => items.iter_mut().for_each(prune),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn merges_as_the_server_does() {
        let (a, b) = (json!({"type": "A", "x": 1}), json!({"type": "B"}));
        let list = json!({"conditions": [a, b]});
        for (mut target, patch, expected) in [
            (json!({"a": 1, "b": {"c": 2}}), json!({"a": null, "b": {"d": 3}}), json!({"b": {"c": 2, "d": 3}})),
            (json!({"b": {"c": 2}}), json!({"b": {"$patch": "replace", "d": 3}}), json!({"b": {"d": 3}})),
            (json!({"taints": [a]}), json!({"taints": [b]}), json!({"taints": [b]})),
            (json!({"conditions": [a]}), json!({"conditions": [b]}), list.clone()),
            (
                list.clone(),
                json!({"conditions": [{"type": "A", "x": null}]}),
                json!({"conditions": [{"type": "A"}, b]}),
            ),
            (list.clone(), json!({"conditions": [{"type": "A", "$patch": "delete"}]}), json!({"conditions": [b]})),
            (list.clone(), json!({"conditions": [b, {"$patch": "replace"}]}), json!({"conditions": [b]})),
            (list.clone(), json!({"$setElementOrder/conditions": [b, a]}), json!({"conditions": [b, a]})),
        ] {
            apply(&mut target, &patch);
            assert_eq!(target, expected, "{patch}");
        }
    }
}
