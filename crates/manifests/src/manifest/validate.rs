//! The part of the API server's validation that the rest of the node relies on.
//!
//! It covers what becomes a path, a line of a file or a limit, and what would make a pod ambiguous. What only the
//! scheduler reads is not checked.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ferrolet_formats::document::FieldError;
use ferrolet_formats::{Quantity, names};
use serde_json::Value;

use self::Rule::*;
use super::invalid;
use super::select::{is_set, select};

const MAX_ID: i64 = i32::MAX as i64;
const MAX_ANNOTATION_BYTES: usize = 256 << 10;

/// What must hold of each value that a pattern finds.
enum Rule {
    /// These keys are set.
    Requires(&'static str),
    /// Exactly one of these keys is set.
    OneKeyOf(&'static str),
    /// At most one of these keys is set.
    Exclusive(&'static str),
    /// It is one of these words.
    OneOf(&'static str),
    /// If it is a number, it is within these bounds.
    Within(i64, i64),
    Name(fn(&str) -> Result<(), names::NameError>),
    Text(fn(&str) -> bool, &'static str),
    /// No two of the values found are equal.
    Unique,
    Forbidden(&'static str),
    Custom(fn(&Value) -> Result<(), String>),
}

const LOCAL_PATH: Rule = Text(is_local_path, "must be a relative path without '..'");
const FILE_NAME: Rule =
    Text(|path| is_local_path(path) && !path.starts_with(".."), "must be a relative path without '..'");
const ADDRESS: Rule = Text(|text| text.parse::<IpAddr>().is_ok(), "must be an IP address");
const WORD: Rule = Text(|text| text.bytes().all(|byte| byte.is_ascii_graphic()), "must be ASCII without spaces");

#[rustfmt::skip]
const RULES: &[(&str, &[Rule])] = &[
    ("metadata", &[Requires("name")]),
    ("metadata.namespace", &[Name(names::dns_label)]),
    ("metadata.uid", &[Name(names::label_value)]),
    ("metadata.labels", &[Custom(label_keys)]),
    ("metadata.labels.*", &[Name(names::label_value)]),
    ("metadata.annotations", &[Custom(annotations)]),

    ("spec.restartPolicy", &[OneOf("Always OnFailure Never")]),
    ("spec.activeDeadlineSeconds", &[Within(1, MAX_ID)]),
    ("spec.hostname|subdomain", &[Name(names::dns_label)]),
    ("spec.runtimeClassName|priorityClassName", &[Name(names::dns_subdomain)]),
    ("spec.dnsPolicy", &[OneOf("ClusterFirst ClusterFirstWithHostNet Default None")]),
    ("spec.dnsConfig.nameservers[]", &[ADDRESS]),
    ("spec.dnsConfig.searches[]", &[WORD]),
    ("spec.dnsConfig.options[]", &[Requires("name")]),
    ("spec.dnsConfig.options[].name|value", &[WORD]),
    ("spec.hostAliases[]", &[Requires("ip")]),
    ("spec.hostAliases[].ip", &[ADDRESS]),
    ("spec.hostAliases[].hostnames[]", &[Name(names::dns_subdomain)]),
    ("spec.ephemeralContainers[]", &[Forbidden("a pod cannot be created with ephemeral containers")]),
    ("spec.overhead.*", &[Custom(amount)]),
    ("spec.resources.limits|requests.*", &[Custom(amount)]),
    ("spec.securityContext.runAsUser|runAsGroup|fsGroup|supplementalGroups[]", &[Within(0, MAX_ID)]),
    ("spec.securityContext.fsGroupChangePolicy", &[OneOf("OnRootMismatch Always")]),
    ("spec.securityContext.supplementalGroupsPolicy", &[OneOf("Merge Strict")]),
    ("spec.securityContext.seccompProfile|appArmorProfile", &[Custom(profile)]),
    ("spec.securityContext.seccompProfile.localhostProfile", &[LOCAL_PATH]),
    ("spec.securityContext.sysctls[]", &[Requires("name")]),
    ("spec.securityContext.sysctls[].name", &[Text(is_sysctl, "must be a sysctl's name"), Unique]),

    ("V", &[Requires("name"), Custom(one_source)]),
    ("V.name", &[Name(names::dns_label), Unique]),
    ("V.hostPath", &[Requires("path")]),
    ("V.hostPath.path", &[Text(|path| !has_backstep(path), "must not contain '..'")]),
    ("V.hostPath.type", &[OneOf("DirectoryOrCreate Directory FileOrCreate File Socket CharDevice BlockDevice")]),
    ("V.emptyDir.sizeLimit", &[Custom(amount)]),
    ("V.nfs", &[Requires("server path")]),
    ("V.nfs.server", &[WORD]),
    ("V.nfs.path", &[Text(|path| path.starts_with('/'), "must be an absolute path")]),
    ("V.downwardAPI|projected.defaultMode", &[Within(0, 0o777)]),
    ("V.downwardAPI.items[]", &[Requires("path"), OneKeyOf("fieldRef resourceFieldRef")]),
    ("V.downwardAPI.items[].path", &[FILE_NAME]),
    ("V.downwardAPI.items[].mode", &[Within(0, 0o777)]),
    ("V.configMap|secret.defaultMode", &[Within(0, 0o777)]),
    ("V.configMap|secret.items[]", &[Requires("key path")]),
    ("V.configMap|secret.items[].path", &[FILE_NAME]),
    ("V.configMap|secret.items[].mode", &[Within(0, 0o777)]),
    ("V.projected.sources[].downwardAPI.items[]", &[Requires("path"), OneKeyOf("fieldRef resourceFieldRef")]),
    ("V.projected.sources[].*.items[].path", &[FILE_NAME]),
    ("V.projected.sources[].*.items[].mode", &[Within(0, 0o777)]),

    ("C", &[Requires("name image")]),
    ("C.name", &[Name(names::dns_label), Unique]),
    ("C.image", &[Text(|image| image.trim() == image, "must not start or end with white space")]),
    ("C.imagePullPolicy", &[OneOf("Always IfNotPresent Never")]),
    ("C.terminationMessagePolicy", &[OneOf("File FallbackToLogsOnError")]),
    ("C.ports[]", &[Requires("containerPort")]),
    ("C.ports[].containerPort", &[Within(1, 65535)]),
    ("C.ports[].hostPort", &[Within(0, 65535)]),
    ("C.ports[].protocol", &[OneOf("TCP UDP SCTP")]),
    ("C.env[]", &[Requires("name"), Exclusive("value valueFrom")]),
    ("C.env[].name", &[Text(is_variable, "must be printable ASCII without '='")]),
    ("C.env[].valueFrom", &[OneKeyOf("fieldRef resourceFieldRef configMapKeyRef secretKeyRef")]),
    ("C.env[].valueFrom.configMapKeyRef|secretKeyRef", &[Requires("name key")]),
    ("C.envFrom[]", &[OneKeyOf("configMapRef secretRef")]),
    ("C.resources.limits|requests", &[Custom(resource_names)]),
    ("C.resources.limits|requests.*", &[Custom(amount)]),
    ("C.volumeMounts[]", &[Requires("name mountPath"), Exclusive("subPath subPathExpr")]),
    ("C.volumeMounts[].subPath|subPathExpr", &[LOCAL_PATH]),
    ("C.volumeMounts[].mountPropagation", &[OneOf("None HostToContainer Bidirectional")]),
    ("C.volumeMounts[].recursiveReadOnly", &[OneOf("Disabled IfPossible Enabled")]),
    ("C.volumeDevices[]", &[Forbidden("a block device needs a claim, which a static pod cannot have")]),
    ("C.livenessProbe|readinessProbe|startupProbe", &[OneKeyOf("exec httpGet tcpSocket grpc")]),
    ("C.livenessProbe|readinessProbe|startupProbe.*", &[Within(0, MAX_ID)]),
    ("C.livenessProbe|startupProbe.successThreshold", &[Within(0, 1)]),
    ("C.*.httpGet|tcpSocket|grpc", &[Requires("port")]),
    ("C.*.httpGet|tcpSocket|grpc.port", &[Within(1, 65535)]),
    ("C.*.httpGet.scheme", &[OneOf("HTTP HTTPS")]),
    ("C.*.exec", &[Requires("command")]),
    ("C.lifecycle.postStart|preStop", &[OneKeyOf("exec httpGet tcpSocket sleep")]),
    ("C.lifecycle.*.exec", &[Requires("command")]),
    ("C.lifecycle.*.sleep.seconds", &[Within(0, MAX_ID)]),
    ("C.securityContext.runAsUser|runAsGroup", &[Within(0, MAX_ID)]),
    ("C.securityContext.procMount", &[OneOf("Default Unmasked")]),
    ("C.securityContext.seccompProfile|appArmorProfile", &[Custom(profile)]),
    ("C.securityContext.seccompProfile.localhostProfile", &[LOCAL_PATH]),
    ("spec.containers[].restartPolicy", &[Forbidden("only an init container may have one")]),
    ("spec.initContainers[].restartPolicy", &[OneOf("Always")]),
    ("spec.initContainers[]", &[Custom(init_container)]),
];

/// Checks single fields, as they were written. Their types are already known to be right.
pub(super) fn check(manifest: &Value) -> Result<(), FieldError> {
    if let Some(field) = ["metadata", "spec"].into_iter().find(|field| !is_set(&manifest[field])) {
        return Err(invalid(field, "is required"));
    }
    for (pattern, rules) in RULES {
        let mut seen = BTreeSet::new();
        for (path, value) in select(manifest, pattern) {
            rules.iter().try_for_each(|rule| rule.check(value, &mut seen)).map_err(|cause| invalid(path, cause))?;
        }
    }
    Ok(())
}

impl Rule {
    fn check<'a>(&self, value: &'a Value, seen: &mut BTreeSet<&'a str>) -> Result<(), String> {
        let text = value.as_str().unwrap_or_default();
        let count_set = |keys: &str| keys.split(' ').filter(|key| is_set(&value[key])).count();
        let list = |words: &str| words.replace(' ', ", ");
        match *self {
            Requires(keys) => match keys.split(' ').find(|key| !is_set(&value[key])) {
                Some(key) => Err(format!("{key} is required")),
                None => Ok(()),
            },
            OneKeyOf(keys) if count_set(keys) != 1 => Err(format!("needs exactly one of {}", list(keys))),
            Exclusive(keys) if count_set(keys) > 1 => Err(format!("may have only one of {}", list(keys))),
            OneOf(words) if words.split(' ').all(|word| word != text) => {
                Err(format!("{value} must be one of {}", list(words)))
            }
            Within(min, max) if value.as_i64().is_some_and(|number| !(min..=max).contains(&number)) => {
                Err(format!("{value} must be from {min} to {max}"))
            }
            Name(check) => check(text).map_err(|error| error.to_string()),
            Text(is_valid, rule) if !is_valid(text) => Err(format!("{value} {rule}")),
            Unique if !seen.insert(text) => Err(format!("{value} is used twice")),
            Forbidden(reason) => Err(reason.to_owned()),
            Custom(check) => check(value),
            OneKeyOf(_) | Exclusive(_) | OneOf(_) | Within(..) | Text(..) | Unique => Ok(()),
        }
    }
}

fn has_backstep(path: &str) -> bool {
    path.split('/').any(|element| element == "..")
}

fn is_local_path(path: &str) -> bool {
    !path.starts_with('/') && !has_backstep(path)
}

fn is_variable(name: &str) -> bool {
    name.bytes().all(|byte| matches!(byte, b' '..=b'~') && byte != b'=')
}

fn is_sysctl(name: &str) -> bool {
    name.split(['.', '/']).all(|part| !part.is_empty() && names::label_value(part).is_ok())
}

fn keys(map: &Value) -> impl Iterator<Item = &str> {
    map.as_object().into_iter().flat_map(|entries| entries.keys().map(String::as_str))
}

fn label_keys(labels: &Value) -> Result<(), String> {
    keys(labels).try_for_each(names::qualified_name).map_err(|error| error.to_string())
}

fn annotations(annotations: &Value) -> Result<(), String> {
    let bytes: usize = keys(annotations).map(|key| key.len() + annotations[key].as_str().map_or(0, str::len)).sum();
    if bytes > MAX_ANNOTATION_BYTES {
        return Err(format!("may hold at most {} KiB", MAX_ANNOTATION_BYTES >> 10));
    }
    keys(annotations).try_for_each(|key| names::qualified_name(&key.to_lowercase())).map_err(|error| error.to_string())
}

fn amount(value: &Value) -> Result<(), String> {
    let amount: Quantity = serde::Deserialize::deserialize(value).map_err(|error| error.to_string())?;
    if amount < Quantity::default() { Err(format!("{value} is negative")) } else { Ok(()) }
}

fn resource_names(list: &Value) -> Result<(), String> {
    let is_known = |name: &str| match name.strip_prefix("hugepages-") {
        Some(size) => Quantity::parse(size).is_ok_and(|size| size.value() > 0),
        None => matches!(name, "cpu" | "memory" | "ephemeral-storage") || name.contains('/'),
    };
    match keys(list).find(|name| !is_known(name) || names::qualified_name(name).is_err() || list[name] == "") {
        Some(name) if list[name] == "" => Err(format!("{name:?} has no amount")),
        Some(name) => Err(format!("{name:?} must be cpu, memory, ephemeral-storage, hugepages-SIZE or DOMAIN/NAME")),
        None => Ok(()),
    }
}

fn profile(profile: &Value) -> Result<(), String> {
    match (profile["type"].as_str(), is_set(&profile["localhostProfile"])) {
        (Some("Localhost"), true) | (Some("RuntimeDefault" | "Unconfined"), false) => Ok(()),
        _ => Err("type must be RuntimeDefault, Unconfined, or Localhost with a localhostProfile".to_owned()),
    }
}

fn one_source(volume: &Value) -> Result<(), String> {
    let sources: Vec<_> = keys(volume).filter(|key| *key != "name" && volume[key].is_object()).collect();
    if sources.len() > 1 { Err(format!("may have only one of {}", sources.join(", "))) } else { Ok(()) }
}

fn init_container(container: &Value) -> Result<(), String> {
    let for_sidecars = ["lifecycle", "livenessProbe", "readinessProbe", "startupProbe"];
    match for_sidecars.into_iter().find(|field| is_set(&container[field])) {
        Some(field) if container["restartPolicy"] != "Always" => Err(format!("{field} needs restartPolicy: Always")),
        _ => Ok(()),
    }
}
