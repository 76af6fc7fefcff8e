//! From a volume's claim to its persistent volume (`desiredStateOfWorldPopulator.createVolumeSpec`).

use std::time::Duration;

use ferrolet_api::{Backoff, Client, path};
use ferrolet_backend::{
    Error, OrEmpty, PodExt, Result,
    api::{PersistentVolume, PersistentVolumeClaim, PersistentVolumeSpec, Pod, Volume},
};

use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use crate::{migration, unsupported};

const PROTECTION: &str = "kubernetes.io/pvc-protection";
const GRANT_PATIENCE: Duration = Duration::from_secs(2);

/// Reads an object that a node may read because one of its pods uses it. The Node authorizer hears of a new pod a little
/// after the node does, so a refusal is not believed at once.
pub async fn read_granted<T: DeserializeOwned>(client: &Client, path: &str) -> Result<T, ferrolet_api::Error> {
    let (began, mut backoff) = (Instant::now(), Backoff::new(Duration::from_millis(10), GRANT_PATIENCE / 4));
    loop {
        match client.get(path).await {
            Err(error) if error.is_forbidden() && began.elapsed() < GRANT_PATIENCE => {}
            outcome => return outcome,
        }
        sleep(backoff.wait()).await;
    }
}

/// Nothing for a volume of another kind.
pub(crate) fn name(pod: &Pod, volume: &Volume) -> Option<String> {
    let generated = volume.ephemeral.as_ref().map(|_| format!("{}-{}", pod.name(), volume.name));
    generated.or_else(|| Some(volume.persistent_volume_claim.as_ref()?.claim_name.clone()))
}

pub(crate) async fn resolve(client: &Client, pod: &Pod, volume: &Volume, name: &str) -> Result<PersistentVolume> {
    let failed = |cause: &str| Error::failed(format!("error processing PVC {}/{name}: {cause}", pod.namespace()));
    let claim: PersistentVolumeClaim =
        read_granted(client, &path::core("persistentvolumeclaims", Some(pod.namespace()), name))
            .await
            .map_err(|error| failed(&format!("failed to fetch PVC from API server: {error}")))?;
    if volume.ephemeral.is_some() && !is_owned_by(&claim, pod) {
        let (namespace, pod) = (pod.namespace(), pod.name());
        return Err(Error::failed(format!(
            "PVC {namespace}/{name} was not created for pod {namespace}/{pod} (pod is not owner)"
        )));
    }
    let bound_to = bound_volume(&claim).map_err(failed)?;
    let mut persistent: PersistentVolume = read_granted(client, &path::core("persistentvolumes", None, bound_to))
        .await
        .map_err(|error| failed(&format!("failed to fetch PV {bound_to} from API server: {error}")))?;
    migration::translate(&mut persistent)?;
    let spec = persistent.spec.as_ref().filter(|spec| points_at(spec, &claim));
    let spec = spec.ok_or_else(|| failed(&format!("found PV object {bound_to} but it is not bound to this claim")))?;
    match unbuilt_kind(spec) {
        Some(kind) => Err(unsupported(&format!("persistent volume {bound_to} ({kind})"))),
        None => Ok(persistent),
    }
}

fn is_owned_by(claim: &PersistentVolumeClaim, pod: &Pod) -> bool {
    claim
        .metadata
        .owner_references
        .or_empty()
        .iter()
        .any(|owner| owner.controller == Some(true) && owner.uid == pod.uid())
}

fn bound_volume(claim: &PersistentVolumeClaim) -> Result<&str, &'static str> {
    // A protected claim lasts until its pods have gone, and they must be able to restart meanwhile.
    let is_protected = claim.metadata.finalizers.or_empty().iter().any(|name| name == PROTECTION);
    if claim.metadata.deletion_timestamp.is_some() && !is_protected {
        return Err("PVC is being deleted");
    }
    let is_bound = claim.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Bound"));
    let volume = claim.spec.as_ref().and_then(|spec| spec.volume_name.as_deref());
    volume.filter(|volume| is_bound && !volume.is_empty()).ok_or("PVC is not bound")
}

fn points_at(spec: &PersistentVolumeSpec, claim: &PersistentVolumeClaim) -> bool {
    spec.claim_ref.as_ref().is_some_and(|reference| reference.uid == claim.metadata.uid)
}

fn unbuilt_kind(spec: &PersistentVolumeSpec) -> Option<&'static str> {
    Some(match spec {
        _ if spec.csi.is_some() || spec.local.is_some() => return None,
        PersistentVolumeSpec { iscsi: Some(_), .. } => "iscsi",
        PersistentVolumeSpec { fc: Some(_), .. } => "fc",
        PersistentVolumeSpec { flex_volume: Some(_), .. } => "flexVolume",
        PersistentVolumeSpec { volume_mode: Some(mode), .. } if mode == "Block" => "volumeMode Block",
        _ if spec.host_path.is_some() || spec.nfs.is_some() => return None,
        _ => "an in-tree storage driver",
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::object;

    #[test]
    fn a_deleted_claim_serves_while_it_is_protected() {
        for (finalizer, expected) in [(PROTECTION, Ok("pv")), ("example.com/other", Err("PVC is being deleted"))] {
            let claim = object(json!({
                "metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z", "finalizers": [finalizer]},
                "spec": {"volumeName": "pv"},
                "status": {"phase": "Bound"},
            }));
            assert_eq!(bound_volume(&claim), expected);
        }
    }
}
