//! The Node's `volumesInUse`, which keeps the controller from detaching a volume that may be mounted.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use ferrolet_api::{Backoff, Error};
use ferrolet_backend::{OrEmpty, api::Node};
use ferrolet_heartbeat::NodeHandle;
use ferrolet_storage::blocking;
use serde_json::json;
use tokio::time::sleep;

use crate::{Csi, book::VolumeId};

pub const RETRIES: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));

/// The names that writes to one version of the Node have asked to drop. Whatever the answers were, one of those writes
/// may have landed, or may yet, so the names count as gone until a later version is seen.
#[derive(Default)]
struct Dropped {
    version: Option<String>,
    names: BTreeSet<String>,
}

/// Compares the book with the Node whenever either changes, for ever.
pub async fn keep_true(csi: Arc<Csi>, node: NodeHandle) {
    let (mut book, mut object, mut retries) = (csi.book.subscribe(), node.object(), RETRIES);
    let first = loop {
        match object.latest() {
            Some(first) => break first,
            None => object.changed().await,
        }
    };
    Box::pin(retire_unrecorded(&csi, first)).await;
    let mut dropped = Dropped::default();
    loop {
        book.mark_unchanged();
        if let Some(current) = object.latest()
            && let Err(error) = Box::pin(pass(&csi, &node, current, &mut dropped)).await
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

/// A staged volume whose record is damaged is not in the book, but the Node still has its name.
async fn retire_unrecorded(csi: &Arc<Csi>, node: Arc<Node>) {
    for id in listed(&node).iter().filter_map(|name| VolumeId::of_files(name)) {
        let Ok(staging) = csi.disk.staging(&id) else { continue };
        let is_known = csi.book.borrow().volumes.contains_key(&id);
        if !is_known && blocking(move || staging.is_begun()).await.unwrap_or(true) {
            csi.book.send_modify(|book| _ = book.volumes.entry(id.clone()).or_default());
            csi.retire(id);
        }
    }
}

async fn pass(csi: &Csi, node: &NodeHandle, mut current: Arc<Node>, dropped: &mut Dropped) -> Result<(), Error> {
    let version = &current.metadata.resource_version;
    if dropped.version != *version {
        *dropped = Dropped { version: version.clone(), names: BTreeSet::new() };
    }
    let wanted = &csi.book.borrow().in_use(listed(&current)) - &dropped.names;
    if wanted != listed(&current).iter().cloned().collect() {
        dropped.names.extend(listed(&current).iter().filter(|name| !wanted.contains(*name)).cloned());
        // Nothing is mounted on the strength of an entry that is about to go, or that someone else has removed.
        csi.usable.send_modify(|usable| usable.retain(|name| wanted.contains(name) && listed(&current).contains(name)));
        // With the version, a write whose answer was lost cannot land after a later one.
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
