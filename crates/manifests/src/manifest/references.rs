//! A static pod must start with no API server, so it may refer to nothing there (`HasAPIObjectReference`).

use ferrolet_formats::document::FieldError;
use serde_json::Value;

use super::invalid;
use super::select::select;

/// In the kubelet's order and words.
const REFERENCES: &[(&str, &str)] = &[
    ("spec.serviceAccountName|serviceAccount", "serviceaccounts"),
    ("spec.imagePullSecrets[]", "secrets"),
    ("C.envFrom[].secretRef", "secrets"),
    ("C.env[].valueFrom.secretKeyRef", "secrets"),
    ("V.secret|azureFile", "secrets"),
    ("V.*.secretRef|nodePublishSecretRef", "secrets"),
    ("V.projected.sources[].secret", "secrets"),
    ("C.envFrom[].configMapRef", "configmaps"),
    ("C.env[].valueFrom.configMapKeyRef", "configmaps"),
    ("V.configMap", "configmaps"),
    ("V.projected.sources[].configMap", "configmaps"),
    ("spec.resourceClaims[]", "resourceclaims"),
    ("V.csi", "csidrivers (via CSI volumes)"),
    ("V.glusterfs", "endpoints (via glusterFS volumes)"),
    ("V.persistentVolumeClaim", "persistentvolumeclaims"),
    ("V.ephemeral", "persistentvolumeclaims (via ephemeral volumes)"),
    ("V.projected.sources[].serviceAccountToken", "serviceaccounts (via projected volumes)"),
    ("V.projected.sources[].clusterTrustBundle", "clustertrustbundles"),
    ("V.projected.sources[].podCertificate", "podcertificates"),
];

pub(super) fn check(written: &Value) -> Result<(), FieldError> {
    for (pattern, what) in REFERENCES {
        if let Some((path, _)) = select(written, pattern).into_iter().next() {
            return Err(invalid(path, format!("static pods may not reference {what}")));
        }
    }
    Ok(())
}

/// For a pod that comes with its ConfigMaps and Secrets, and has nothing else.
pub(super) fn check_local(written: &Value, warnings: &mut Vec<FieldError>) -> Result<(), FieldError> {
    for (pattern, what) in REFERENCES {
        match (select(written, pattern).into_iter().next(), *what) {
            (None, _) | (_, "secrets" | "configmaps") => {}
            (Some((path, _)), "serviceaccounts") => warnings.push(invalid(path, "has no effect without a cluster")),
            (Some((path, _)), _) => return Err(invalid(path, format!("only a cluster has {what}"))),
        }
    }
    Ok(())
}
