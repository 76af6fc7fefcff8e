//! The files of ConfigMap, Secret, downward API and projected volumes.

use std::collections::BTreeMap;

use bytes::Bytes;
use ferrolet_backend::{
    Error, OrEmpty, PodExt, Result, VolumeFile,
    api::{Container, DownwardAPIVolumeFile, KeyToPath, Pod, ServiceAccountTokenProjection, Volume, VolumeProjection},
};

use crate::{
    downward::{self, NodeLimits},
    source::{Found, Kind, Source},
    unsupported,
};

const DEFAULT_MODE: i32 = 0o644;
/// The most that one volume may hold. An object holds 1 MiB, but a pod can name it thousands of times.
const MAX_BYTES: usize = 64 << 20;
/// What a file counts for, apart from its content.
const FILE_OVERHEAD: usize = 256;

/// Any of the four kinds of volume, seen as a projected one.
pub(crate) struct Projection<'a> {
    default_mode: Option<i32>,
    parts: Vec<Part<'a>>,
}

enum Part<'a> {
    Object(Source<'a>, &'a [KeyToPath]),
    Downward(&'a [DownwardAPIVolumeFile]),
    Token(&'a ServiceAccountTokenProjection),
    Unsupported(&'static str),
}

impl<'a> Part<'a> {
    fn of(source: &'a VolumeProjection) -> Option<Self> {
        Some(match source {
            VolumeProjection { config_map: Some(map), .. } => {
                Self::Object(Source::new(Kind::ConfigMap, &map.name, map.optional), map.items.or_empty())
            }
            VolumeProjection { secret: Some(secret), .. } => {
                Self::Object(Source::new(Kind::Secret, &secret.name, secret.optional), secret.items.or_empty())
            }
            VolumeProjection { downward_api: Some(downward), .. } => Self::Downward(downward.items.or_empty()),
            VolumeProjection { service_account_token: Some(token), .. } => Self::Token(token),
            VolumeProjection { cluster_trust_bundle: Some(_), .. } => Self::Unsupported("clusterTrustBundle"),
            VolumeProjection { pod_certificate: Some(_), .. } => Self::Unsupported("podCertificate"),
            _ => return None,
        })
    }
}

impl<'a> Projection<'a> {
    /// Nothing for a volume of another kind.
    pub(crate) fn of(volume: &'a Volume) -> Option<Self> {
        let (default_mode, parts) = match volume {
            Volume { config_map: Some(map), .. } => {
                let source = Source::new(Kind::ConfigMap, &map.name, map.optional);
                (map.default_mode, vec![Part::Object(source, map.items.or_empty())])
            }
            Volume { secret: Some(secret), .. } => {
                let name = secret.secret_name.as_deref().unwrap_or_default();
                let source = Source::new(Kind::Secret, name, secret.optional);
                (secret.default_mode, vec![Part::Object(source, secret.items.or_empty())])
            }
            Volume { downward_api: Some(downward), .. } => {
                (downward.default_mode, vec![Part::Downward(downward.items.or_empty())])
            }
            Volume { projected: Some(projected), .. } => {
                (projected.default_mode, projected.sources.or_empty().iter().filter_map(Part::of).collect())
            }
            _ => return None,
        };
        Some(Self { default_mode, parts })
    }

    pub(crate) fn sources(&self) -> impl Iterator<Item = Source<'a>> {
        self.parts.iter().filter_map(|part| if let Part::Object(source, _) = part { Some(*source) } else { None })
    }

    pub(crate) fn tokens(&self) -> impl Iterator<Item = &'a ServiceAccountTokenProjection> {
        self.parts.iter().filter_map(|part| if let Part::Token(token) = part { Some(*token) } else { None })
    }

    /// The downward API files that can change while the pod lives.
    pub(crate) fn changing_fields(&self) -> impl Iterator<Item = &'a DownwardAPIVolumeFile> {
        let is_fixed = |path: &str| matches!(path, "metadata.name" | "metadata.namespace" | "metadata.uid");
        let items = self.parts.iter().flat_map(|part| if let Part::Downward(items) = part { *items } else { &[] });
        items.filter(move |item| !item.field_ref.as_ref().is_some_and(|field| is_fixed(&field.field_path)))
    }

    /// All files, by path. Where two sources name one path, the later wins. `tokens` follows [`Self::tokens`].
    pub(crate) fn files(
        &self,
        pod: &Pod,
        node: NodeLimits,
        found: &Found,
        tokens: &[Bytes],
    ) -> Result<Vec<VolumeFile>> {
        let (mut files, mut size) = (BTreeMap::new(), 0);
        let mut add = |path: &str, data: Bytes, mode: Option<i32>, owner| {
            size += FILE_OVERHEAD + data.len();
            if size > MAX_BYTES {
                return Err(Error::failed(format!("its files exceed {} MiB", MAX_BYTES >> 20)));
            }
            let mode = mode.or(self.default_mode).unwrap_or(DEFAULT_MODE).unsigned_abs();
            files.insert(path.to_owned(), VolumeFile { path: path.to_owned(), data, mode, owner });
            Ok(())
        };
        let mut tokens = tokens.iter().cloned();
        for part in &self.parts {
            match part {
                Part::Object(source, items) => {
                    let Some(object) = found.get(*source).map_err(Error::failed)? else { continue };
                    if items.is_empty() {
                        for (key, value) in object.files() {
                            add(key, value, None, None)?;
                        }
                    }
                    for item in *items {
                        match object.shared_file(&item.key) {
                            Some(value) => add(&item.path, value, item.mode, None)?,
                            None if source.optional => {}
                            None => return Err(missing_key(source.kind, &item.key)),
                        }
                    }
                }
                Part::Downward(items) => {
                    for item in *items {
                        let text = downward_text(pod, item, node).map_err(Error::failed)?;
                        add(&item.path, text.into(), item.mode, None)?;
                    }
                }
                Part::Token(token) => {
                    let owner = sole_user(pod);
                    let group = pod.spec().security_context.as_ref().and_then(|context| context.fs_group);
                    add(&token.path, tokens.next().unwrap_or_default(), owner.or(group).map(|_| 0o600), owner)?;
                }
                Part::Unsupported(kind) => return Err(unsupported(&format!("a projected {kind} source"))),
            }
        }
        Ok(files.into_values().collect())
    }
}

pub(crate) fn downward_text(pod: &Pod, item: &DownwardAPIVolumeFile, node: NodeLimits) -> Result<String, String> {
    match (&item.field_ref, &item.resource_field_ref) {
        (Some(field), _) => downward::metadata_field(pod, &field.field_path),
        (_, Some(selector)) => downward::resource(pod, None, selector, node),
        (None, None) => Err(format!("downward API file {} names no field", item.path)),
    }
}

fn missing_key(kind: Kind, key: &str) -> Error {
    Error::failed(match kind {
        Kind::ConfigMap => format!("configmap references non-existent config key: {key}"),
        Kind::Secret => format!("references non-existent secret key: {key}"),
    })
}

/// The user that every container is told to run as, if there is one (`FsUserFrom`).
fn sole_user(pod: &Pod) -> Option<i64> {
    let of_pod = pod.spec().security_context.as_ref().and_then(|context| context.run_as_user);
    let user = |container: &Container| container.security_context.as_ref().and_then(|own| own.run_as_user).or(of_pod);
    pod.declared_containers().map(user).reduce(|one, other| one.filter(|_| one == other))?
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        source::Object,
        testing::{found, object, pod},
    };

    fn listing(spec: Value, mut volume: Value) -> Result<Vec<String>> {
        volume["name"] = json!("v");
        let volume = object(volume);
        let tokens = ["first".into(), "second".into()];
        let files = Projection::of(&volume).unwrap().files(&pod(spec), NodeLimits::default(), &found(), &tokens)?;
        let line = |file: &VolumeFile| {
            let owner = file.owner.map(|owner| format!(" by {owner}")).unwrap_or_default();
            format!("{} {:o} {}{owner}", file.path, file.mode, file.data.escape_ascii())
        };
        Ok(files.iter().map(line).collect())
    }

    #[test]
    fn lists_the_files_of_each_kind() {
        let items = json!([{"key": "color", "path": "a/b", "mode": 0o400}, {"key": "no", "path": "c"}]);
        let name = json!({"items": [{"path": "color", "fieldRef": {"fieldPath": "metadata.name"}}]});
        let table: [(Value, Result<&[&str]>); _] = [
            (json!({"configMap": {"name": "settings"}}), Ok(&["color 644 blue", "logo 644 \\x00", "raw 644 $(color)"])),
            (json!({"secret": {"secretName": "login", "defaultMode": 0}}), Ok(&["password 0 \\xff\\xfe"])),
            (json!({"configMap": {"name": "settings", "items": items, "optional": true}}), Ok(&["a/b 400 blue"])),
            (json!({"secret": {"secretName": "no", "items": items, "optional": true}}), Ok(&[])),
            (json!({"configMap": {"name": "settings", "items": [{"key": "logo", "path": "l"}]}}), Ok(&["l 644 \\x00"])),
            (json!({"downwardAPI": name}), Ok(&["color 644 web"])),
            (
                json!({"projected": {"defaultMode": 0o440, "sources": [
                    {"serviceAccountToken": {"path": "z"}},
                    {"configMap": {"name": "settings", "items": [{"key": "color", "path": "color"}]}},
                    {"downwardAPI": name},
                    {"serviceAccountToken": {"path": "y"}},
                ]}}),
                Ok(&["color 440 web", "y 440 second", "z 440 first"]),
            ),
            (json!({"configMap": {"name": "no"}}), Err(Error::failed("configmap \"no\" not found"))),
            (
                json!({"configMap": {"name": "settings", "items": items}}),
                Err(Error::failed("configmap references non-existent config key: no")),
            ),
            (
                json!({"secret": {"secretName": "login", "items": items}}),
                Err(Error::failed("references non-existent secret key: color")),
            ),
            (
                json!({"projected": {"sources": [{"clusterTrustBundle": {"path": "ca"}}]}}),
                Err(unsupported("a projected clusterTrustBundle source")),
            ),
        ];
        for (volume, expected) in table {
            let actual = listing(json!({"containers": []}), volume.clone()).map(|lines| lines.join("\n"));
            assert_eq!(actual, expected.map(|lines| lines.join("\n")), "{volume}");
        }
    }

    #[test]
    fn an_object_that_is_named_again_and_again_meets_the_limit() {
        let mut found = Found::default();
        found.insert("big", Object::ConfigMap(object(json!({"data": {"key": "x".repeat(1 << 20)}}))));
        let source =
            |index| json!({"configMap": {"name": "big", "items": [{"key": "key", "path": format!("{index}")}]}});
        for (copies, expected) in [(10, Ok(10)), (100, Err(Error::failed("its files exceed 64 MiB")))] {
            let volume =
                object(json!({"name": "v", "projected": {"sources": Vec::from_iter((0..copies).map(source))}}));
            let files = Projection::of(&volume).unwrap().files(&Pod::default(), NodeLimits::default(), &found, &[]);
            assert_eq!(files.map(|files| files.len()), expected);
        }
    }

    #[test]
    fn files_are_not_copies_of_their_object() {
        let (found, volume) = (found(), object(json!({"name": "v", "configMap": {"name": "settings"}})));
        let files = || Projection::of(&volume).unwrap().files(&Pod::default(), NodeLimits::default(), &found, &[]);
        let (one, other) = (files().unwrap(), files().unwrap());
        assert_eq!(one[0].data.as_ptr(), other[0].data.as_ptr());
    }

    #[test]
    fn a_token_is_private_when_its_reader_is_known() {
        for (context, users, expected) in [
            (json!({}), [None, None], "token 644 first"),
            (json!({"fsGroup": 5}), [None, None], "token 600 first"),
            (json!({"runAsUser": 7}), [None, Some(7)], "token 600 first by 7"),
            (json!({"runAsUser": 7}), [Some(8), None], "token 644 first"),
            (json!({}), [None, Some(7)], "token 644 first"),
        ] {
            let [init, app] = users.map(|user| json!([{"name": "c", "securityContext": {"runAsUser": user}}]));
            let spec = json!({"securityContext": context, "initContainers": init, "containers": app});
            let volume = json!({"projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}});
            assert_eq!(listing(spec, volume).unwrap(), [expected]);
        }
    }
}
