//! Keeps the API server's copy of one pod in line with the node's report. Nothing else ever waits for it.

use std::{sync::Arc, time::Duration};

use ferrolet_api::{Client, Error, path};
use ferrolet_backend::{
    PodExt, PodRef,
    api::{Pod, PodStatus},
};
use ferrolet_rules::{
    status::{hold_time, own_part, patch},
    time::Backoff,
};
use serde::Deserialize;
use tokio::time::Instant;

use crate::{
    clock::{jittered, sleep_until},
    pods::{PodCell, Report, Wish, create_mirror},
    shared::Shared,
};

/// How long a run of passing states can keep the server waiting.
const LONGEST_HOLD: Duration = Duration::from_millis(400);
/// How long the watch gets to bring a mirror that was just created.
const MIRROR_WAIT: Duration = Duration::from_secs(5);

struct Reporter<'a> {
    shared: &'a Shared,
    id: &'a PodRef,
    client: &'a Client,
    written: Option<Written>,
    held: Option<Held>,
    deleted: bool,
    mirror_due: Option<Instant>,
}

/// Our last write, which speaks for the server until the watch has caught up with it.
struct Written {
    status: Arc<PodStatus>,
    version: Option<u64>,
}

struct Held {
    status: Arc<PodStatus>,
    since: Instant,
    at_most_until: Instant,
}

#[derive(Deserialize)]
struct Reply {
    metadata: ReplyMetadata,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ReplyMetadata {
    resource_version: String,
}

/// Never returns.
pub(super) async fn run(shared: &Shared, cell: &PodCell) {
    let Some(client) = &shared.client else { return std::future::pending().await };
    let mut reporter =
        Reporter { shared, id: &cell.id, client, written: None, held: None, deleted: false, mirror_due: None };
    let (mut wishes, mut reports, mut nodes) = (cell.wish.subscribe(), cell.report.subscribe(), shared.node.view());
    let mut failures = 0;
    loop {
        let (wish, report) = (wishes.borrow_and_update().clone(), reports.borrow_and_update().clone());
        let lacks_mirror = wish.published.is_none();
        match Box::pin(reporter.catch_up(wish, report)).await {
            Ok(again_at) => {
                failures = 0;
                tokio::select! {
                    _ = wishes.changed() => {}
                    _ = reports.changed() => {}
                    Ok(()) = nodes.changed(), if lacks_mirror => {}
                    () = sleep_until(again_at) => {}
                }
            }
            Err(error) => {
                // A pod that is gone, or a mirror that is still there, is news that the watch is about to bring.
                if failures == 0 && !error.is_not_found() && !error.is_conflict() {
                    tracing::warn!(pod = %cell.id, %error, "cannot update the pod in the API");
                }
                failures += 1;
                let backoff = if error.is_transient() || error.is_conflict() { Backoff::OUTAGE } else { Backoff::STEP };
                tokio::time::sleep(jittered(backoff.after(failures))).await;
            }
        }
    }
}

impl Reporter<'_> {
    /// Makes the calls that are due, and says when one that is held back will be.
    async fn catch_up(&mut self, wish: Wish, report: Report) -> Result<Option<Instant>, Error> {
        let Some(published) = &wish.published else {
            self.written = None;
            let needs_mirror = wish.pod.is_static() && !wish.removed && !wish.name_taken;
            return if needs_mirror { self.mirror(&wish.pod).await } else { Ok(None) };
        };
        self.mirror_due = None;
        let Some(status) = report.status.filter(|_| report.informed) else { return Ok(None) };

        let on_server = match self.written.as_ref().filter(|written| published.version <= written.version) {
            Some(written) => Arc::clone(&written.status),
            None => Arc::new(published.status.as_ref().map(|theirs| own_part(theirs, &status)).unwrap_or_default()),
        };
        if on_server != status {
            if let Some(until) = self.hold(&status, hold_time(&on_server, &status, published.deleting)) {
                return Ok(Some(until));
            }
            // If the reply is lost the server may hold either status, so the next pass writes whatever it then has.
            self.written = Some(Written { status: Arc::default(), version: Some(u64::MAX) });
            let path = path::core("pods", Some(&self.id.namespace), &self.id.name) + "/status";
            // As text, since a tree of values is ten times as large and would be held for the length of the call.
            let patch = patch(&published.uid, &status).to_string();
            let reply: Reply = self.client.patch_text(&path, patch).await?;
            self.written = Some(Written { status, version: reply.metadata.resource_version.parse().ok() });
        }
        self.held = None;

        // Only a static pod is still published once it is removed, and its successor waits for the mirror's name.
        if report.finished && (published.deleting || wish.removed) && !self.deleted {
            delete_object(self.client, &PodRef { uid: published.uid.clone(), ..self.id.clone() }).await?;
            self.deleted = true;
        }
        Ok(None)
    }

    /// Until when a passing status waits, if it still does.
    fn hold(&mut self, status: &Arc<PodStatus>, time: Duration) -> Option<Instant> {
        let now = Instant::now();
        let fresh = Held { status: Arc::clone(status), since: now, at_most_until: now + LONGEST_HOLD };
        let held = match self.held.take() {
            Some(held) if Arc::ptr_eq(&held.status, status) => held,
            Some(held) => Held { at_most_until: held.at_most_until, ..fresh },
            None => fresh,
        };
        let held = self.held.insert(held);
        Some((held.since + time).min(held.at_most_until)).filter(|until| now < *until)
    }

    async fn mirror(&mut self, pod: &Pod) -> Result<Option<Instant>, Error> {
        let node = self.shared.view();
        let Some(node_uid) = &node.uid else { return Ok(None) };
        if self.mirror_due.is_none_or(|due| due <= Instant::now()) {
            create_mirror(self.client, pod, &node.name, node_uid).await?;
            self.mirror_due = Some(Instant::now() + MIRROR_WAIT);
        }
        Ok(self.mirror_due)
    }
}

/// Removes a pod's API object at once, and never a later pod of the same name. "Not found" is an error:
/// a server that has just started says it of a pod that is not in its cache yet (`NodeRestriction`).
pub(crate) async fn delete_object(client: &Client, pod: &PodRef) -> Result<(), Error> {
    match client.delete(&path::core("pods", Some(&pod.namespace), &pod.name), Some(0), Some(&pod.uid)).await {
        Err(error) if !error.is_conflict() => Err(error),
        _ => Ok(()),
    }
}
