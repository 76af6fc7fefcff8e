//! The cluster's side of a CSI driver: what its deployment, its provisioner and its attacher would do.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use crate::digest::sha256_hex;
use crate::object::{items, merge, phase};
use crate::{Cluster, NODE, Service};

/// The node's CSINode on the API server.
pub const CSI_NODE: &str = "/apis/storage.k8s.io/v1/csinodes/node1";
/// All VolumeAttachments.
pub const ATTACHMENTS: &str = "/apis/storage.k8s.io/v1/volumeattachments";

/// A stand-in driver on the node.
pub struct CsiDriver<'a> {
    cluster: &'a Cluster,
    name: &'a str,
}

impl<'a> CsiDriver<'a> {
    /// A driver that has been started.
    pub fn named(cluster: &'a Cluster, name: &'a str) -> Self {
        Self { cluster, name }
    }

    /// Starts `program` as the driver `name`, with a CSIDriver of this `spec`, and waits until it is registered.
    pub fn start(
        cluster: &'a Cluster,
        program: &Path,
        name: &'a str,
        directory: &str,
        spec: Value,
        abilities: &[&str],
    ) -> Result<Self> {
        let driver = Self::named(cluster, name);
        cluster
            .api()
            .create("/apis/storage.k8s.io/v1/csidrivers", &json!({"metadata": {"name": name}, "spec": spec}))?;
        std::fs::create_dir_all(cluster.path(directory))?;
        driver.service().launch([&[&*program.to_string_lossy(), "csi-driver", name, directory], abilities].concat())?;
        driver.service().wait_until("its registration", || driver.is_registered())?;
        Ok(driver)
    }

    /// The driver's name.
    pub fn name(&self) -> &str {
        self.name
    }

    /// The driver's process.
    pub fn service(&self) -> Service<'a> {
        self.cluster.service(self.name)
    }

    /// Ends the driver as its pod would end, and waits until the node has noticed.
    pub fn stop(&self) -> Result<()> {
        self.service().stop()?;
        std::fs::remove_file(self.cluster.path(&format!("/var/lib/kubelet/plugins_registry/{}.sock", self.name)))?;
        crate::until("the driver to leave the CSINode", || Ok(!self.is_registered()?))
    }

    /// Binds the claim `name` to a new volume whose handle is `name` too, with `fields` merged into the volume's spec.
    pub fn provision(&self, namespace: &str, name: &str, fields: Value) -> Result<()> {
        let (api, claims) = (self.cluster.api(), format!("/api/v1/namespaces/{namespace}/persistentvolumeclaims"));
        let (size, volume) = (json!({"storage": "1Mi"}), self.volume_name(name));
        let spec = json!({
            "capacity": size,
            "accessModes": ["ReadWriteOnce"],
            "claimRef": {"namespace": namespace, "name": name},
            "csi": {"driver": self.name, "volumeHandle": name},
        });
        let spec = merge(spec, fields);
        api.create("/api/v1/persistentvolumes", &json!({"metadata": {"name": volume}, "spec": spec}))?;
        let claim = json!({"volumeName": volume, "accessModes": spec["accessModes"], "volumeMode": spec["volumeMode"], "resources": {"requests": size}});
        api.create(&claims, &json!({"metadata": {"name": name}, "spec": claim}))?;
        api.wait_for(&format!("{claims}/{name}"), "bound", phase("Bound")).map(drop)
    }

    /// The name of the persistent volume that [`Self::provision`] makes.
    pub fn volume_name(&self, handle: &str) -> String {
        format!("{}-{handle}", self.name)
    }

    /// The name of a volume's VolumeAttachment.
    pub fn attachment(&self, handle: &str) -> String {
        format!("csi-{}", sha256_hex(format!("{handle}{}{NODE}", self.name).as_bytes()))
    }

    /// Reports a volume attached as device `sdx`, if the controller has asked for that.
    pub fn attach(&self, handle: &str) -> Result<()> {
        let status = json!({"status": {"attached": true, "attachmentMetadata": {"device": "sdx"}}});
        self.cluster.api().patch(&format!("{ATTACHMENTS}/{}/status", self.attachment(handle)), &status).map(drop)
    }

    fn is_registered(&self) -> Result<bool> {
        Ok(items(&self.cluster.api().get(CSI_NODE)?["spec"]["drivers"]).iter().any(|entry| entry["name"] == self.name))
    }
}
