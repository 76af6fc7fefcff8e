//! What a pod's volume and its CSIDriver ask for. All of it is pure.

use std::{collections::BTreeMap, sync::Arc};

use ferrolet_backend::{
    Error, OrEmpty, PodExt, Result,
    api::{CSIPersistentVolumeSource, Pod, SecretReference},
};
use ferrolet_volumes::DriverVolume;
use serde::Deserialize;

use crate::{
    api::{Abilities, Ability, AccessMode, Empty, Mode, MountVolume, VolumeCapability},
    book::{Form, User, VolumeId},
    disk::sha256,
};

pub type Context = BTreeMap<String, String>;

/// The spec of a CSIDriver. The default is for a driver that has none.
#[derive(Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
pub struct Policy {
    attach_required: Option<bool>,
    pod_info_on_mount: bool,
    volume_lifecycle_modes: Vec<String>,
    fs_group_policy: String,
    pub token_requests: Vec<TokenRequest>,
    pub requires_republish: bool,
    pub se_linux_mount: bool,
}

#[derive(Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
pub struct TokenRequest {
    pub audience: String,
    pub expiration_seconds: Option<i64>,
}

/// One pod's use of one volume.
pub struct Spec {
    pub pod: Arc<Pod>,
    /// The pod's name for the volume.
    pub volume: String,
    /// The persistent volume's name, or else the pod's name for the volume.
    pub name: String,
    pub id: VolumeId,
    pub user: User,
    pub source: CSIPersistentVolumeSource,
    pub read_only: bool,
    /// Whether it comes from a claim, which can grow.
    pub is_claimed: bool,
    access_modes: Vec<String>,
    mount_options: Vec<String>,
}

impl Spec {
    pub fn new(wanted: &DriverVolume<'_>) -> Result<Self> {
        let DriverVolume { pod, volume, persistent, name, read_only } = *wanted;
        let stored = persistent.and_then(|persistent| persistent.spec.as_ref());
        let (source, form) = match (stored, &volume.csi) {
            (Some(stored), _) => {
                let is_block = stored.volume_mode.as_deref() == Some("Block");
                (stored.csi.clone(), if is_block { Form::Block(name.into()) } else { Form::Files })
            }
            (None, inline) => {
                let source = inline.as_ref().map(|inline| CSIPersistentVolumeSource {
                    driver: inline.driver.clone(),
                    volume_handle: format!("csi-{}", sha256(&[pod.uid(), &volume.name])),
                    fs_type: inline.fs_type.clone(),
                    volume_attributes: inline.volume_attributes.clone(),
                    node_publish_secret_ref: inline.node_publish_secret_ref.as_ref().map(|secret| SecretReference {
                        name: Some(secret.name.clone()),
                        namespace: Some(pod.namespace().into()),
                    }),
                    ..Default::default()
                });
                (source, Form::Inline)
            }
        };
        let source = source.ok_or_else(|| Error::failed("it is not a CSI volume"))?;
        Ok(Self {
            pod: pod.clone(),
            volume: volume.name.clone(),
            name: persistent.and_then(|it| it.metadata.name.clone()).unwrap_or_else(|| volume.name.clone()),
            id: VolumeId { driver: source.driver.clone(), handle: source.volume_handle.clone(), form },
            user: User { pod: pod.uid().into(), name: name.into() },
            source,
            read_only,
            is_claimed: stored.is_some_and(|stored| stored.claim_ref.is_some()),
            access_modes: stored.map(|stored| stored.access_modes.or_empty().to_vec()).unwrap_or_default(),
            mount_options: stored.map(|stored| stored.mount_options.or_empty().to_vec()).unwrap_or_default(),
        })
    }

    pub fn is_block(&self) -> bool {
        matches!(self.id.form, Form::Block(_))
    }

    pub fn has_mode(&self, mode: &str) -> bool {
        self.access_modes.iter().any(|own| own == mode)
    }

    pub fn is_exclusive(&self) -> bool {
        self.has_mode("ReadWriteOncePod")
    }

    /// Refuses a use that the driver does not declare (`supportsVolumeLifecycleMode`).
    pub fn check(&self, policy: &Policy) -> Result<()> {
        let mode = if self.id.form == Form::Inline { "Ephemeral" } else { "Persistent" };
        match &policy.volume_lifecycle_modes[..] {
            [] if mode == "Persistent" => Ok(()),
            modes if modes.iter().any(|declared| declared == mode) => Ok(()),
            _ => Err(Error::failed(format!(
                "volume mode {mode:?} not supported by driver {}, or it has no CSIDriver object that says so",
                self.id.driver
            ))),
        }
    }

    pub fn needs_attachment(&self, policy: &Policy) -> bool {
        self.id.form != Form::Inline && policy.attach_required != Some(false)
    }

    /// Whether the node gives the files to the pod's `fsGroup` (`supportsFSGroup`).
    pub fn node_applies_group(&self, policy: &Policy, abilities: &Abilities) -> bool {
        let is_private = self.id.form == Form::Inline || self.has_mode("ReadWriteOnce") || self.is_exclusive();
        let by_policy = match &*policy.fs_group_policy {
            "None" => false,
            "File" => true,
            _ => is_private && self.source.fs_type.as_ref().is_some_and(|kind| !kind.is_empty()),
        };
        by_policy && !self.read_only && !self.is_block() && !abilities.has(Ability::VolumeMountGroup)
    }

    /// `label` is the SELinux context to mount with.
    pub fn capability(&self, abilities: &Abilities, label: Option<&str>) -> VolumeCapability {
        let first = self.access_modes.first().map_or("ReadWriteOnce", String::as_str);
        let mode = match (first, abilities.has(Ability::TellsWritersApart)) {
            ("ReadOnlyMany", _) => Mode::MultiNodeReaderOnly,
            ("ReadWriteMany", _) => Mode::MultiNodeMultiWriter,
            ("ReadWriteOncePod", true) => Mode::SingleNodeSingleWriter,
            (_, true) => Mode::SingleNodeMultiWriter,
            (_, false) => Mode::SingleNodeWriter,
        };
        let group = self.pod.spec().security_context.as_ref().and_then(|context| context.fs_group);
        let group = group.filter(|_| abilities.has(Ability::VolumeMountGroup));
        let context = label.map(|label| format!("context=\"{label}\""));
        VolumeCapability {
            block: self.is_block().then_some(Empty {}),
            mount: (!self.is_block()).then(|| MountVolume {
                fs_type: self.source.fs_type.clone().unwrap_or_default(),
                mount_flags: self.mount_options.iter().cloned().chain(context).collect(),
                volume_mount_group: group.map(|group| group.to_string()).unwrap_or_default(),
            }),
            access_mode: Some(AccessMode { mode: mode.into() }),
        }
    }

    pub fn attributes(&self) -> Context {
        self.source.volume_attributes.clone().unwrap_or_default()
    }

    /// What the node says of the pod wins over attributes, which a pod's author may have written.
    pub fn attributes_with_pod(&self, policy: &Policy, tokens: Option<String>) -> Context {
        let pod = &self.pod;
        let info = [
            ("pod.name", pod.name()),
            ("pod.namespace", pod.namespace()),
            ("pod.uid", pod.uid()),
            ("serviceAccount.name", pod.spec().service_account_name.as_deref().unwrap_or_default()),
            ("ephemeral", if self.id.form == Form::Inline { "true" } else { "false" }),
        ];
        let tokens = tokens.as_deref().map(|tokens| ("serviceAccount.tokens", tokens));
        let added = info.into_iter().filter(|_| policy.pod_info_on_mount).chain(tokens);
        let mut all = self.attributes();
        all.extend(added.map(|(key, value)| (format!("csi.storage.k8s.io/{key}"), value.to_owned())));
        all
    }
}

#[cfg(test)]
pub mod tests {
    use ferrolet_backend::api::PersistentVolume;
    use serde_json::{Value, from_value, json};

    use super::*;

    /// An inline volume if `stored` is null.
    pub fn spec(pod: Value, stored: Value, read_only: bool) -> Spec {
        let pod = Arc::new(from_value(json!({"metadata": {"uid": "u", "name": "web"}, "spec": pod})).unwrap());
        let inline =
            json!({"driver": "d", "fsType": "xfs", "volumeAttributes": {"csi.storage.k8s.io/pod.name": "forged"}});
        let volume = from_value(json!({"name": "v", "csi": inline})).unwrap();
        let persistent: Option<PersistentVolume> =
            stored.is_object().then(|| from_value(json!({"spec": stored})).unwrap());
        Spec::new(&DriverVolume { pod: &pod, volume: &volume, persistent: persistent.as_ref(), name: "v", read_only })
            .unwrap()
    }

    pub fn stored(mode: &str, fs_type: &str) -> Value {
        json!({"accessModes": [mode], "csi": {"driver": "d", "volumeHandle": "h", "fsType": fs_type}})
    }

    #[test]
    fn the_access_mode_depends_on_what_the_driver_tells_apart() {
        for (mode, plain, precise) in
            [("ReadWriteOnce", 1, 7), ("ReadWriteOncePod", 1, 6), ("ReadOnlyMany", 3, 3), ("ReadWriteMany", 5, 5)]
        {
            let spec = spec(json!({}), stored(mode, ""), false);
            let sent = |abilities| spec.capability(&Abilities(abilities), None).access_mode.unwrap().mode;
            assert_eq!((sent(vec![]), sent(vec![Ability::TellsWritersApart])), (plain, precise), "{mode}");
        }
    }

    #[test]
    fn the_group_is_applied_by_the_node_the_driver_or_nobody() {
        let delegating = || vec![Ability::VolumeMountGroup];
        for (stored, policy, read_only, abilities, by_node, to_driver) in [
            (stored("ReadWriteOnce", "ext4"), "", false, vec![], true, ""),
            (stored("ReadWriteOnce", ""), "", false, vec![], false, ""),
            (stored("ReadWriteMany", "nfs"), "", false, vec![], false, ""),
            (stored("ReadWriteMany", ""), "File", false, vec![], true, ""),
            (stored("ReadWriteOnce", "ext4"), "File", true, vec![], false, ""),
            (stored("ReadWriteOnce", "ext4"), "None", false, vec![], false, ""),
            (stored("ReadWriteOnce", "ext4"), "File", false, delegating(), false, "7"),
            (Value::Null, "", false, vec![], true, ""),
        ] {
            let spec = spec(json!({"securityContext": {"fsGroup": 7}}), stored.clone(), read_only);
            let (policy, abilities) =
                (Policy { fs_group_policy: policy.into(), ..Policy::default() }, Abilities(abilities));
            assert_eq!(spec.node_applies_group(&policy, &abilities), by_node, "{stored}");
            assert_eq!(spec.capability(&abilities, None).mount.unwrap().volume_mount_group, to_driver);
        }
    }

    #[test]
    fn an_inline_volume_needs_its_drivers_word_and_cannot_forge_its_pod() {
        let (inline, persistent) =
            (spec(json!({}), Value::Null, false), spec(json!({}), stored("ReadWriteOnce", ""), false));
        let policy: Policy =
            from_value(json!({"volumeLifecycleModes": ["Ephemeral"], "podInfoOnMount": true})).unwrap();
        assert!(inline.check(&policy).is_ok() && inline.check(&Policy::default()).is_err());
        assert!(persistent.check(&policy).is_err() && persistent.check(&Policy::default()).is_ok());
        assert_eq!(inline.attributes_with_pod(&policy, None)["csi.storage.k8s.io/pod.name"], "web");
    }
}
