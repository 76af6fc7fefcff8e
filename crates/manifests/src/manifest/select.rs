//! Finds fields in a manifest by pattern, so that rules can be tables and each finding has its path.

use serde_json::Value;

/// The values that match `pattern`, with their paths. `null` and `""` count as absent.
///
/// A pattern is steps with dots between. A step is a key, or several as `a|b`, or `*` for every key; `[]` after it
/// goes on to each item of a list. `C` stands for every container and init container, and `V` for every volume.
pub(super) fn select<'a>(root: &'a Value, pattern: &str) -> Vec<(String, &'a Value)> {
    let pattern = match pattern.split_at_checked(1) {
        Some(("C", rest)) => format!("spec.initContainers|containers[]{rest}"),
        Some(("V", rest)) => format!("spec.volumes[]{rest}"),
        _ => pattern.to_owned(),
    };
    let mut found = vec![(String::new(), root)];
    for step in pattern.split('.') {
        let keys = step.trim_end_matches("[]");
        let mut next = Vec::new();
        for (path, value) in found {
            let dot = if path.is_empty() { "" } else { "." };
            let fields = value.as_object().into_iter().flatten();
            for (key, field) in fields.filter(|(key, _)| keys == "*" || keys.split('|').any(|wanted| wanted == *key)) {
                let path = format!("{path}{dot}{key}");
                match field {
                    Value::Array(items) if step.ends_with("[]") => {
                        next.extend(items.iter().enumerate().map(|(index, item)| (format!("{path}[{index}]"), item)));
                    }
                    _ => next.push((path, field)),
                }
            }
        }
        found = next;
    }
    found.retain(|(_, value)| is_set(value));
    found
}

pub(super) fn is_set(value: &Value) -> bool {
    !value.is_null() && value != ""
}
