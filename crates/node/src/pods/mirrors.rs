//! Mirror pods: the API objects that show static pods. Nothing that happens to one touches a container.

use std::{collections::HashMap, sync::Arc};

use ferrolet_api::{Client, Error, path};
use ferrolet_backend::{MIRROR_ANNOTATION, PodExt, SOURCE_ANNOTATION, api::Pod};
use ferrolet_rules::time::Backoff;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use serde::de::IgnoredAny;
use tokio_util::task::AbortOnDropHandle;

use super::{PodCell, Published};
use crate::{clock::jittered, shared::Shared};

/// The mirror pods that the API server holds for this node, by their own UIDs.
#[derive(Default)]
pub(super) struct Mirrors(HashMap<String, Mirror>);

struct Mirror {
    pod: Arc<Pod>,
    published: Arc<Published>,
    deletion: Option<AbortOnDropHandle<()>>,
}

pub(super) fn is_mirror(pod: &Pod) -> bool {
    pod.annotation(MIRROR_ANNOTATION).is_some()
}

impl Mirrors {
    pub fn put(&mut self, pod: Arc<Pod>) {
        let deletion = self.0.remove(pod.uid()).and_then(|mirror| mirror.deletion);
        let published = Arc::new(Published::of(&pod, None));
        self.0.insert(pod.uid().to_owned(), Mirror { pod, published, deletion });
    }

    /// Forgets the mirrors that are gone, and says whether there were any.
    pub fn retain(&mut self, exists: impl Fn(&str) -> bool) -> bool {
        let before = self.0.len();
        self.0.retain(|uid, _| exists(uid));
        self.0.len() < before
    }

    /// Shows each static pod its mirror, and deletes the mirrors that are outdated, orphaned or being deleted.
    pub fn reconcile(&mut self, shared: &Shared, unheard: &[&str]) {
        // Of a pod that only the backend knows, too little is known for a status.
        let declared = |cell: &Arc<PodCell>| !cell.source.is_empty() && cell.pod().is_static();
        let statics: Vec<Arc<PodCell>> = shared.pods.awake().into_iter().filter(declared).collect();
        let same_name =
            |mirror: &Pod, cell: &PodCell| (mirror.namespace(), mirror.name()) == (&cell.id.namespace, &cell.id.name);
        let shows = |mirror: &Pod, cell: &PodCell| {
            mirror.annotation(MIRROR_ANNOTATION) == Some(&cell.id.uid)
                && same_name(mirror, cell)
                && mirror.metadata.deletion_timestamp.is_none()
        };
        for cell in &statics {
            let current = self.0.values().find(|mirror| mirror.deletion.is_none() && shows(&mirror.pod, cell));
            let current = current.map(|mirror| Arc::clone(&mirror.published));
            let name_taken = current.is_none() && self.0.values().any(|mirror| same_name(&mirror.pod, cell));
            cell.wish.send_if_modified(|wish| {
                let changed = wish.published.as_ref().map(Arc::as_ptr) != current.as_ref().map(Arc::as_ptr);
                wish.published = current;
                std::mem::replace(&mut wish.name_taken, name_taken) != name_taken || changed
            });
        }
        let Some(client) = &shared.client else { return };
        for Mirror { pod, deletion, .. } in self.0.values_mut().filter(|mirror| mirror.deletion.is_none()) {
            let heard = pod.annotation(SOURCE_ANNOTATION).map_or(unheard.is_empty(), |from| !unheard.contains(&from));
            let orphaned = heard && !statics.iter().any(|cell| shows(pod, cell));
            if orphaned || pod.metadata.deletion_timestamp.is_some() {
                *deletion = Some(AbortOnDropHandle::new(tokio::spawn(delete(client.clone(), Arc::clone(pod)))));
            }
        }
    }
}

async fn delete(client: Client, mirror: Arc<Pod>) {
    for failures in 1.. {
        let outcome = crate::pod::delete_object(&client, &mirror.to_ref()).await;
        let Some(error) = outcome.err().filter(|error| !error.is_not_found()) else { return };
        tracing::warn!(pod = %mirror.to_ref(), %error, "cannot delete a mirror pod");
        tokio::time::sleep(jittered(Backoff::STEP.after(failures))).await;
    }
}

/// Creates the mirror of a static pod. The Node owns it, as the API server demands.
pub(crate) async fn create_mirror(client: &Client, pod: &Pod, node_name: &str, node_uid: &str) -> Result<(), Error> {
    let owner = OwnerReference {
        api_version: "v1".into(),
        kind: "Node".into(),
        name: node_name.into(),
        uid: node_uid.into(),
        controller: Some(true),
        block_owner_deletion: None,
    };
    let mut metadata =
        ObjectMeta { uid: None, resource_version: None, owner_references: Some(vec![owner]), ..pod.metadata.clone() };
    metadata.annotations.get_or_insert_default().insert(MIRROR_ANNOTATION.into(), pod.uid().into());
    let mirror = Pod { metadata, spec: pod.spec.clone(), status: None };
    client.create::<IgnoredAny>(&path::core_collection("pods", Some(pod.namespace())), &mirror).await.map(drop)
}
