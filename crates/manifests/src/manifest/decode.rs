//! From JSON to a `Pod`, through the API client's deserializer, since a second one would add a great deal of code.

use ferrolet_formats::document::FieldError;
use k8s_openapi::api::core::v1::Pod;
use serde_json::Value;

use super::invalid;

const TOP_LEVEL_FIELDS: &str = "apiVersion kind metadata spec status";
const METADATA_FIELDS: &str = "annotations creationTimestamp deletionGracePeriodSeconds deletionTimestamp finalizers \
    generateName generation labels managedFields name namespace ownerReferences resourceVersion selfLink uid";

/// The pod and the paths of its unknown fields.
pub(super) fn pod(written: &mut Value) -> Result<(Pod, Vec<String>), FieldError> {
    blank_null_text(written);
    let decoded = ferrolet_api::decode_pod(format!("{written:#}").as_bytes()).map_err(|error| {
        let path = path_on_line(written, &mut error.line()).unwrap_or_default();
        let cause = error.to_string();
        let cause = cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause);
        let hint = if cause.ends_with("expected a string") { " (put it in quotes if it is text)" } else { "" };
        invalid(path.trim_start_matches('.'), format!("{cause}{hint}"))
    })?;

    // That deserializer reports only the unknown fields of the spec.
    let mut unknown = Vec::new();
    for (prefix, value, known) in
        [("", &*written, TOP_LEVEL_FIELDS), ("metadata.", &written["metadata"], METADATA_FIELDS)]
    {
        let keys = value.as_object().into_iter().flat_map(|fields| fields.keys());
        unknown
            .extend(keys.filter(|key| known.split(' ').all(|known| known != *key)).map(|key| format!("{prefix}{key}")));
    }
    unknown.extend(decoded.unknown_fields);
    Ok((decoded.pod, unknown))
}

/// Go reads `null` as `""` in a map or list of strings, such as a label with nothing after its colon.
fn blank_null_text(value: &mut Value) {
    if let Value::Object(fields) = value {
        for (key, field) in fields {
            if matches!(key.as_str(), "labels" | "annotations" | "nodeSelector" | "command" | "args") {
                children(field).into_iter().filter(|child| child.is_null()).for_each(|child| *child = "".into());
            }
        }
    }
    children(value).into_iter().for_each(blank_null_text);
}

fn children(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(fields) => fields.values_mut().collect(),
        _ => Vec::new(),
    }
}

/// The path of what pretty-printed JSON has on a line: each value starts a line, and a container with anything in it
/// takes one more to close.
fn path_on_line(value: &Value, lines_left: &mut usize) -> Option<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Array(items) => items.iter().enumerate().map(|(index, item)| (format!("[{index}]"), item)).collect(),
        Value::Object(fields) => fields.iter().map(|(key, field)| (format!(".{key}"), field)).collect(),
        _ => Vec::new(),
    };
    let is_next = |lines_left: &mut usize| {
        *lines_left = lines_left.saturating_sub(1);
        *lines_left == 0
    };
    if is_next(lines_left) {
        return Some(String::new());
    }
    let within = children.iter().find_map(|(step, child)| Some(format!("{step}{}", path_on_line(child, lines_left)?)));
    within.or_else(|| (!children.is_empty() && is_next(lines_left)).then(String::new))
}
