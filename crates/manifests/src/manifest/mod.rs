//! From one document to the pods that it declares: decoded, checked, defaulted and bound to this node.

mod consistency;
mod decode;
mod defaults;
mod references;
mod select;
mod validate;

use ferrolet_backend::{MIRROR_ANNOTATION, PodExt, SEEN_ANNOTATION, SOURCE_ANNOTATION};
use ferrolet_formats::document::{Document, FieldError};
use ferrolet_formats::names;
use k8s_openapi::api::core::v1::{Pod, PodStatus, Toleration};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use ring::digest::{SHA256, digest};
use serde_json::Value;

use crate::{HASH_ANNOTATION, Source};

/// More than any node runs.
pub(crate) const MAX_PODS: usize = 1024;

/// A good manifest.
#[derive(Clone, Debug)]
pub(crate) struct Manifest {
    /// What was written, as compact JSON with sorted keys.
    pub json: String,
    /// The pod, which has a UID only if the manifest gives one.
    pub pod: Pod,
    /// The fields that were passed over.
    pub unknown_fields: Vec<String>,
}

impl Manifest {
    pub(crate) fn new(mut written: Value, source: Source, node_name: &str) -> Result<Self, FieldError> {
        for (field, expected) in [("kind", "Pod"), ("apiVersion", "v1")] {
            if written[field] != expected {
                return Err(invalid(field, format!("must be {expected}")));
            }
        }
        written.sort_all_objects();
        let (mut pod, unknown_fields) = decode::pod(&mut written)?;
        references::check(&written)?;
        validate::check(&written)?;
        defaults::apply(&mut pod);
        consistency::check(&pod)?;
        bind(&mut pod, source, node_name)?;
        Ok(Self { json: written.to_string(), pod, unknown_fields })
    }

    /// The UID that follows from what was written. It must never change between releases.
    pub(crate) fn hash(&self, source: Source, node_name: &str) -> String {
        let hash = digest(&SHA256, format!("{}\n{node_name}\n{}", source.name(), self.json).as_bytes());
        hash.as_ref()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// The finished pod. A UID in the manifest wins over `uid`.
    pub(crate) fn pod_with(&self, uid: &str, seen: &str) -> Pod {
        let mut pod = self.pod.clone();
        let uid = pod.metadata.uid.get_or_insert_with(|| uid.to_owned()).clone();
        let annotations = [(HASH_ANNOTATION.to_owned(), uid), (SEEN_ANNOTATION.to_owned(), seen.to_owned())];
        pod.metadata.annotations.get_or_insert_default().extend(annotations);
        pod
    }
}

/// A pod that may refer to ConfigMaps and Secrets, and keeps its own name.
pub(crate) fn local_pod(mut written: Value, warnings: &mut Vec<FieldError>) -> Result<Pod, FieldError> {
    let (mut pod, unknown_fields) = decode::pod(&mut written)?;
    warnings.extend(unknown_fields.into_iter().map(|field| invalid(field, "is unknown, and is ignored")));
    references::check_local(&written, warnings)?;
    validate::check(&written)?;
    defaults::apply(&mut pod);
    consistency::check(&pod)?;
    let ObjectMeta { name, namespace, labels, mut annotations, .. } = pod.metadata;
    annotations.iter_mut().for_each(|all| all.retain(|key, _| !key.starts_with("kubernetes.io/config.")));
    let metadata = ObjectMeta { name, namespace, labels, annotations, ..ObjectMeta::default() };
    Ok(Pod { metadata, spec: pod.spec, status: None })
}

/// What a good document holds.
#[derive(Debug, Default)]
pub(crate) struct Contents {
    pub manifests: Vec<Manifest>,
    pub warnings: Vec<String>,
}

/// Reads a Pod or, from a URL, a PodList. An error gives the line, the field and the cause.
pub(crate) fn read(mut document: Document, source: Source, node_name: &str) -> Result<Contents, String> {
    let items = match document.value.take() {
        Value::Null => return Err("holds no manifest".to_owned()),
        list if source == Source::Http && list["kind"] == "PodList" => items_of(list)?,
        pod => vec![(String::new(), pod)],
    };
    let mut contents = Contents { manifests: Vec::new(), warnings: std::mem::take(&mut document.warnings) };
    for (prefix, item) in items {
        let manifest = Manifest::new(item, source, node_name).map_err(|FieldError { path, cause }| {
            let line = document.line_of(&format!("{prefix}{path}")).map(|line| format!("line {line}: "));
            format!("{}{prefix}{path}: {cause}", line.unwrap_or_default())
        })?;
        if !manifest.unknown_fields.is_empty() {
            let fields: Vec<_> = manifest.unknown_fields.iter().map(|field| format!("{prefix}{field}")).collect();
            contents.warnings.push(format!("unknown fields are ignored: {}", fields.join(", ")));
        }
        contents.manifests.push(manifest);
    }
    Ok(contents)
}

/// A list's items, each with the start of its fields' paths. They need not repeat their kind.
fn items_of(mut list: Value) -> Result<Vec<(String, Value)>, String> {
    let items = match list["items"].take() {
        Value::Null => Vec::new(),
        Value::Array(items) if items.len() <= MAX_PODS => items,
        _ => return Err(format!("items: must be a list of at most {MAX_PODS} pods")),
    };
    let typed = |(index, mut item): (usize, Value)| {
        if let Value::Object(fields) = &mut item {
            fields.entry("apiVersion").or_insert("v1".into());
            fields.entry("kind").or_insert("Pod".into());
        }
        (format!("items[{index}]."), item)
    };
    Ok(items.into_iter().enumerate().map(typed).collect())
}

/// The kubelet's `applyDefaults`. What only an API server sets is dropped, in case the manifest was copied from one.
fn bind(pod: &mut Pod, source: Source, node_name: &str) -> Result<(), FieldError> {
    let name = format!("{}-{}", pod.name(), node_name.to_lowercase());
    names::dns_subdomain(&name).map_err(|error| invalid("metadata.name", error))?;
    let written = std::mem::take(&mut pod.metadata);
    let mut annotations = written.annotations.unwrap_or_default();
    annotations.remove(MIRROR_ANNOTATION);
    annotations.insert(SOURCE_ANNOTATION.to_owned(), source.name().to_owned());
    pod.metadata = ObjectMeta {
        name: Some(name),
        namespace: written.namespace.filter(|namespace| !namespace.is_empty()).or_else(|| Some("default".to_owned())),
        uid: written.uid.filter(|uid| !uid.is_empty()),
        labels: written.labels,
        annotations: Some(annotations),
        ..ObjectMeta::default()
    };
    pod.status = Some(PodStatus { phase: Some("Pending".to_owned()), ..PodStatus::default() });

    let spec = pod.spec.get_or_insert_default();
    spec.node_name = Some(node_name.to_owned());
    if source == Source::File {
        // No taint may evict a pod that the control plane itself might depend on.
        let always =
            Toleration { operator: Some("Exists".into()), effect: Some("NoExecute".into()), ..Toleration::default() };
        let tolerations = spec.tolerations.get_or_insert_default();
        tolerations.retain(|toleration| Toleration { toleration_seconds: None, ..toleration.clone() } != always);
        tolerations.push(always);
    }
    Ok(())
}

pub(crate) fn invalid(path: impl Into<String>, cause: impl ToString) -> FieldError {
    FieldError { path: path.into(), cause: cause.to_string() }
}
