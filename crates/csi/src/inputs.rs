//! What a call to a driver needs from the API server.

use ferrolet_api::path;
use ferrolet_backend::{
    Error, Result,
    api::{Secret, SecretReference},
};
use ferrolet_resolve::{TokenSlot, read_granted};
use serde_json::{Value, json};

use crate::{
    Csi,
    book::VolumeId,
    disk::attachment_name,
    spec::{Context, Policy, Spec},
};

pub const STORAGE: &str = "storage.k8s.io/v1";

impl Csi {
    pub(crate) async fn policy(&self, driver: &str) -> Result<Policy> {
        let failed = |error: &dyn std::error::Error| Error::failed(format!("cannot read CSIDriver {driver}: {error}"));
        match self.client.get::<Value>(&path::grouped(STORAGE, "csidrivers", None, driver)).await {
            Ok(mut object) => serde_json::from_value(object["spec"].take()).map_err(|error| failed(&error)),
            Err(error) if error.is_not_found() => Ok(Policy::default()),
            Err(error) => Err(failed(&error)),
        }
    }

    /// What the driver's controller said when it attached the volume. A node may read its attachments, but not watch them.
    pub(crate) async fn publish_context(&self, id: &VolumeId) -> Result<Context> {
        let name = attachment_name(id, &self.node_name);
        let failed = |cause: &str| Error::failed(format!("VolumeAttachment {name}: {cause}"));
        let attachment =
            read_granted::<Value>(&self.client, &path::grouped(STORAGE, "volumeattachments", None, &name)).await;
        let attachment = attachment.map_err(|error| failed(&error.to_string()))?;
        let status = &attachment["status"];
        if !attachment["metadata"]["deletionTimestamp"].is_null() {
            return Err(failed("it is being deleted"));
        }
        if status["attached"] != true {
            return Err(failed(status["attachError"]["message"].as_str().unwrap_or("it is not attached")));
        }
        let entries = status["attachmentMetadata"].as_object().into_iter().flatten();
        Ok(entries.filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned()))).collect())
    }

    pub(crate) async fn secrets(&self, reference: Option<&SecretReference>) -> Result<Context> {
        let Some(SecretReference { name: Some(name), namespace }) = reference else { return Ok(Context::new()) };
        let namespace = namespace.as_deref().unwrap_or_default();
        let failed = |cause: String| Error::failed(format!("cannot use secret {namespace}/{name}: {cause}"));
        let secret = read_granted::<Secret>(&self.client, &path::core("secrets", Some(namespace), name)).await;
        let entries = secret.map_err(|error| failed(error.to_string()))?.data.into_iter().flatten();
        entries
            .map(|(key, value)| match String::from_utf8(value.0) {
                Ok(value) => Ok((key, value)),
                Err(_) => Err(failed(format!("its key {key} is not text"))),
            })
            .collect()
    }

    /// The pod's tokens by audience, as JSON, if the driver asks for any.
    pub(crate) async fn tokens(&self, spec: &Spec, policy: &Policy, slots: &mut [TokenSlot]) -> Result<Option<String>> {
        let mut all = Value::Null;
        for (slot, wanted) in slots.iter_mut().zip(&policy.token_requests) {
            let token = slot.current(&self.client, &spec.pod, Some(&wanted.audience), wanted.expiration_seconds).await;
            let token = String::from_utf8_lossy(&token.map_err(Error::failed)?).into_owned();
            all[&wanted.audience] = json!({"token": token, "expirationTimestamp": slot.expires()});
        }
        Ok(all.is_object().then(|| all.to_string()))
    }
}
