//! Writes one event to the server.

use std::time::Duration;

use jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::time::sleep;
use tracing::{debug, warn};

use super::{Event, correlate::Series};
use crate::{Backoff, Client, Error, path};

const ATTEMPTS: usize = 12;
/// Leaves room for the suffix in a name of 253 bytes.
const MAX_NAME_PREFIX: usize = 236;

/// Sends `event`, and gives up if the server refuses it or stays away for a minute or so.
pub(super) async fn deliver(client: &Client, node_name: &str, event: &Event, series: Series) {
    let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(10));
    for attempt in 1.. {
        let Err(error) = write(client, node_name, event, series).await else { return };
        if error.is_transient() && attempt < ATTEMPTS {
            sleep(backoff.after(&error)).await;
            continue;
        }
        // A namespace that is being deleted refuses the events of its last pods.
        if error.is_not_found() || error.to_string().contains("being terminated") {
            debug!(object = event.subject.name, reason = event.reason, %error, "dropped an event");
        } else {
            warn!(object = event.subject.name, reason = event.reason, %error, "dropped an event");
        }
        return;
    }
}

async fn write(client: &Client, node_name: &str, event: &Event, series: Series) -> Result<(), Error> {
    let subject = &event.subject;
    let namespace = Some(subject.namespace.as_deref().unwrap_or("default"));
    let prefix = subject.name[..subject.name.floor_char_boundary(MAX_NAME_PREFIX)].trim_end_matches(['.', '-']);
    let name = format!("{prefix}.{:x}", series.began.as_nanosecond());
    let last = whole_seconds(event.time);
    if series.count > 1 {
        let repeat = json!({"count": series.count, "lastTimestamp": last, "message": event.message});
        match client.patch(&path::core("events", namespace, &name), &annotated(repeat, event)).await {
            // The first of the series has expired, or was never sent.
            Err(error) if error.is_not_found() => {}
            result => return result.map(|IgnoredAny| ()),
        }
    }
    let object = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"namespace": namespace, "name": name},
        "involvedObject": {
            "apiVersion": "v1",
            "kind": subject.kind,
            "namespace": subject.namespace,
            "name": subject.name,
            "uid": subject.uid,
            "fieldPath": subject.field_path,
        },
        "type": event.severity,
        "reason": event.reason,
        "message": event.message,
        "source": {"component": "kubelet", "host": node_name},
        "reportingComponent": "kubelet",
        "reportingInstance": node_name,
        "firstTimestamp": whole_seconds(series.began),
        "lastTimestamp": last,
        "count": series.count,
    });
    match client.create(&path::core_collection("events", namespace), &annotated(object, event)).await {
        // An earlier attempt arrived, and only its reply was lost.
        Err(error) if error.is_conflict() => Ok(()),
        result => result.map(|IgnoredAny| ()),
    }
}

fn annotated(mut object: Value, event: &Event) -> Value {
    if let Some((key, value)) = &event.annotation {
        object["metadata"]["annotations"][key] = value.as_str().into();
    }
    object
}

fn whole_seconds(time: Timestamp) -> Value {
    format!("{time:.0}").into()
}
