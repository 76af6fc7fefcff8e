//! The copy of a static pod that shows it in the API.

use ferrolet_backend::{MIRROR_ANNOTATION, PodExt};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

/// The mirror pod to create for a static pod. The API server gives it a UID of its own.
pub fn mirror_of(pod: &Pod, node_name: &str, node_uid: &str) -> Pod {
    let mut metadata = ObjectMeta { uid: None, ..pod.metadata.clone() };
    metadata.annotations.get_or_insert_default().insert(MIRROR_ANNOTATION.to_owned(), pod.uid().to_owned());
    metadata.owner_references = Some(vec![OwnerReference {
        api_version: "v1".to_owned(),
        kind: "Node".to_owned(),
        name: node_name.to_owned(),
        uid: node_uid.to_owned(),
        controller: Some(true),
        block_owner_deletion: None,
    }]);
    Pod { metadata, spec: pod.spec.clone(), status: None }
}
