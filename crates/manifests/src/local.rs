//! Files as `kubectl apply` takes them, for pods that run with no cluster at all.

use std::collections::BTreeSet;

use ferrolet_formats::document::{Document, FieldError};
use ferrolet_formats::names;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::manifest::{MAX_PODS, invalid, local_pod};

/// Pods, and the objects that they may refer to. Each has a namespace, and no two of a kind have one name.
#[derive(Default)]
pub struct LocalObjects {
    /// Checked and defaulted, with no UID and no node.
    pub pods: Vec<Pod>,
    /// The ConfigMaps.
    pub config_maps: Vec<ConfigMap>,
    /// The Secrets, with `stringData` merged into `data`.
    pub secrets: Vec<Secret>,
    names: BTreeSet<String>,
}

impl LocalObjects {
    /// Adds each object of a document, and says what was passed over. An error gives the line, the field and the cause.
    pub fn add(&mut self, mut document: Document) -> Result<Vec<String>, String> {
        let mut warnings = std::mem::take(&mut document.warnings);
        for (prefix, item) in items(document.value.take())? {
            let locate = |FieldError { path, cause }| {
                let path = format!("{prefix}{path}");
                let line = document.line_of(&path).or_else(|| document.line_of("kind"));
                format!("{}{path}: {cause}", line.map(|line| format!("line {line}: ")).unwrap_or_default())
            };
            warnings.extend(self.add_object(item).map_err(locate)?.into_iter().map(locate));
        }
        Ok(warnings)
    }

    fn add_object(&mut self, object: Value) -> Result<Vec<FieldError>, FieldError> {
        let kind = object["kind"].as_str().ok_or_else(|| invalid("kind", "is missing, so this is not a manifest"))?;
        let (kind, mut warnings) = (kind.to_owned(), Vec::new());
        let metadata = match kind.as_str() {
            "Pod" | "ConfigMap" | "Secret" if object["apiVersion"] != "v1" => {
                return Err(invalid("apiVersion", "must be v1"));
            }
            "Pod" if self.pods.len() == MAX_PODS => return Err(invalid("kind", format!("more than {MAX_PODS} pods"))),
            "Pod" => &mut self.pods.push_mut(local_pod(object, &mut warnings)?).metadata,
            "ConfigMap" => &mut self.config_maps.push_mut(keyed(&object)?).metadata,
            "Secret" => {
                let secret: &mut Secret = self.secrets.push_mut(keyed(&object)?);
                let texts = secret.string_data.take().into_iter().flatten();
                secret.data.get_or_insert_default().extend(texts.map(|(key, text)| (key, ByteString(text.into()))));
                &mut secret.metadata
            }
            other => {
                let hint =
                    if object["spec"]["template"].is_object() { "; make a Pod of its spec.template" } else { "" };
                return Err(invalid(
                    "kind",
                    format!("a {other:?} needs a cluster, unlike a Pod, ConfigMap or Secret{hint}"),
                ));
            }
        };
        let name = format!("{kind} {}", identify(metadata)?);
        match self.names.replace(name) {
            Some(name) => Err(invalid("metadata.name", format!("the {name} is declared twice"))),
            None => Ok(warnings),
        }
    }
}

/// The items of a list, or else the one object, each with the start of its fields' paths.
fn items(mut value: Value) -> Result<Vec<(String, Value)>, String> {
    let Some(kind) = value["kind"].as_str().and_then(|kind| kind.strip_suffix("List")).map(String::from) else {
        return Ok(vec![(String::new(), value)]);
    };
    let mut items = match value["items"].take() {
        Value::Null => Vec::new(),
        Value::Array(items) => items,
        _ => return Err("items: must be a list".into()),
    };
    // The items of a typed list need not repeat their kind.
    for fields in items.iter_mut().filter_map(Value::as_object_mut).filter(|_| !kind.is_empty()) {
        fields.entry("apiVersion").or_insert("v1".into());
        fields.entry("kind").or_insert(kind.as_str().into());
    }
    Ok(items.into_iter().enumerate().map(|(index, item)| (format!("items[{index}]."), item)).collect())
}

/// Reads a ConfigMap or a Secret. Its keys become file names, and no error shows a value.
fn keyed<T: DeserializeOwned>(object: &Value) -> Result<T, FieldError> {
    for field in ["data", "binaryData", "stringData"].into_iter().filter(|field| !object[field].is_null()) {
        for (key, value) in object[field].as_object().ok_or_else(|| invalid(field, "must be a map"))? {
            let is_file_name = key.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
            if !is_file_name || !(1..=253).contains(&key.len()) || key == "." || key.starts_with("..") {
                return Err(invalid(
                    field,
                    format!("the key {key:?} is not a name of letters, digits, '-', '_' and '.'"),
                ));
            }
            let is_encoded = field == "binaryData" || field == "data" && object["kind"] == "Secret";
            if !value.is_string() {
                return Err(invalid(format!("{field}.{key}"), "must be text; put it in quotes"));
            } else if is_encoded && serde_json::from_slice::<ByteString>(value.to_string().as_bytes()).is_err() {
                return Err(invalid(format!("{field}.{key}"), "must be base64"));
            }
        }
    }
    serde_json::from_slice(object.to_string().as_bytes()).map_err(|error| invalid("metadata", error))
}

fn identify(metadata: &mut ObjectMeta) -> Result<String, FieldError> {
    let name = metadata.name.as_deref().ok_or_else(|| invalid("metadata.name", "is required"))?;
    names::dns_subdomain(name).map_err(|error| invalid("metadata.name", error))?;
    metadata.namespace.take_if(|namespace| namespace.is_empty());
    Ok(format!("{}/{name}", metadata.namespace.get_or_insert_with(|| "default".into())))
}
