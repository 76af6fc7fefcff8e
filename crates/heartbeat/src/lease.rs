//! The lease, which says only that the agent is alive. It waits for neither the backend nor the status.

use std::time::Duration;

use ferrolet_api::{Backoff, Client, Error, path};
use ferrolet_backend::Timestamp;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::{Instant, timeout_at};
use tracing::{info, warn};

use crate::{FIRST_RETRY, LONGEST_RETRY, jittered, state::State};

const GROUP_VERSION: &str = "coordination.k8s.io/v1";
const NAMESPACE: Option<&str> = Some("kube-node-lease");

pub(crate) async fn keep_renewing(state: &State, client: &Client) {
    let Some(duration) = state.settings.lease_duration else { return };
    let (name, interval) = (&state.settings.name, duration / 4);
    let mut on_server = state.on_server.subscribe();
    let mut backoff = Backoff::new(FIRST_RETRY.min(interval), LONGEST_RETRY.min(interval));
    let mut failure = None;
    loop {
        // A lease without a living owner would be collected as garbage, or never be.
        let owner = on_server.borrow().uid().map(str::to_owned);
        let Some(owner) = owner else {
            let _ = on_server.changed().await;
            continue;
        };
        let began = Instant::now();
        let wait = match Box::pin(renew(client, name, &owner, duration)).await {
            Ok(IgnoredAny) => {
                if failure.take().is_some() {
                    info!(node = name, "the lease is renewed again");
                }
                backoff.reset();
                jittered(interval)
            }
            Err(error) => {
                if failure.replace(error.clone()).as_ref() != Some(&error) {
                    warn!(node = name, %error, "cannot renew the lease; will try again");
                }
                backoff.after(&error)
            }
        };
        let _ = timeout_at(began + wait, on_server.wait_for(|node| node.uid() != Some(&owner))).await;
    }
}

/// A patch takes one call, needs no copy of the lease and cannot conflict.
async fn renew(client: &Client, name: &str, owner_uid: &str, duration: Duration) -> Result<IgnoredAny, Error> {
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": owner_uid});
    let spec = json!({
        "holderIdentity": name,
        "leaseDurationSeconds": duration.as_secs().max(1),
        "renewTime": format!("{:.6}", Timestamp::now()),
    });
    let patch = json!({"metadata": {"ownerReferences": [owner, {"$patch": "replace"}]}, "spec": spec});
    match client.patch(&path::grouped(GROUP_VERSION, "leases", NAMESPACE, name), &patch).await {
        Err(error) if error.is_not_found() => {
            let metadata = json!({"name": name, "namespace": NAMESPACE, "ownerReferences": [owner]});
            let lease = json!({"apiVersion": GROUP_VERSION, "kind": "Lease", "metadata": metadata, "spec": spec});
            client.create(&path::grouped_collection(GROUP_VERSION, "leases", NAMESPACE), &lease).await
        }
        result => result,
    }
}
