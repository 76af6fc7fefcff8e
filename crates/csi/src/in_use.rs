//! The Node's `volumesInUse`, which keeps the controller from detaching a volume that may be mounted.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use ferrolet_api::{Backoff, Error};
use ferrolet_backend::{OrEmpty, api::Node};
use ferrolet_heartbeat::NodeHandle;
use serde_json::json;
use tokio::time::sleep;

use crate::Csi;

pub const RETRIES: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));

/// Compares the book with the Node whenever either changes, for ever.
pub async fn keep_true(csi: Arc<Csi>, node: NodeHandle) {
    let (mut book, mut object, mut retries) = (csi.book.subscribe(), node.object(), RETRIES);
    loop {
        book.mark_unchanged();
        if let Some(current) = object.latest()
            && let Err(error) = Box::pin(pass(&csi, &node, current)).await
        {
            tracing::warn!(%error, "cannot report the volumes in use; will try again");
            sleep(retries.after(&error)).await;
            continue;
        }
        retries.reset();
        tokio::select! {
            _ = book.changed() => {}
            () = object.changed() => {}
        }
    }
}

async fn pass(csi: &Csi, node: &NodeHandle, mut current: Arc<Node>) -> Result<(), Error> {
    let wanted = csi.book.borrow().in_use(listed(&current));
    if wanted != listed(&current).iter().cloned().collect() {
        // Nothing is mounted on the strength of an entry that is about to go.
        csi.usable.send_modify(|usable| usable.retain(|name| wanted.contains(name)));
        // With the version, a write whose answer was lost cannot land after a later one.
        let version = &current.metadata.resource_version;
        let patch = json!({"metadata": {"resourceVersion": version}, "status": {"volumesInUse": wanted}});
        current = match node.patch_status(&patch).await {
            // The watch brings the newer Node, and with it another pass.
            Err(error) if error.is_conflict() => return Ok(()),
            outcome => outcome?,
        };
    }
    let attached = current.status.iter().flat_map(|status| status.volumes_attached.or_empty());
    let usable: BTreeSet<_> =
        attached.map(|it| it.name.clone()).filter(|name| listed(&current).contains(name)).collect();
    csi.usable.send_replace(usable);
    Ok(())
}

fn listed(node: &Node) -> &[String] {
    node.status.as_ref().map_or(&[], |status| status.volumes_in_use.or_empty())
}
