//! The virtual node's description and health, and its containers' logs.

use std::{io, time::Duration};

use bytes::Bytes;
use ferrolet_backend::{
    ByteStream, Capabilities, ContainerTarget, Error, Health, LogOptions, NodeBackend, NodeDescription, Notifier,
    PodExt, ResourceList, Result, Timestamp,
    api::{NodeCondition, Pod, Taint},
    async_trait, byte_stream,
};
use futures_util::TryStreamExt;
use http::Method;
use http_body_util::BodyExt;
use serde_json::json;

use crate::{
    Interlink, Mode,
    client::{Failure, encode},
    offer::Offer,
};

const PING_LIMIT: Duration = Duration::from_secs(15);
const NO_TIME: &str = "0001-01-01T00:00:00Z";

/// What pings have shown.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Link {
    /// Unknown before the first.
    up: Option<bool>,
    capacity: ResourceList,
    /// What was wrong with the latest offer.
    flaw: Option<String>,
}

#[async_trait]
impl NodeBackend for Interlink {
    async fn describe(&self) -> Result<NodeDescription> {
        if self.link.lock().up.is_none() {
            // The Node is made with the plugin's taints if they can be had. A failure shows in its condition.
            let _ = self.ping().await;
        }
        let link = self.link.lock().clone();
        let up = link.up == Some(true);
        let connectivity = NodeCondition {
            type_: "InterlinkConnectivity".into(),
            status: if up { "True" } else { "False" }.into(),
            reason: Some(if up { "InterlinkPingSuccessful" } else { "InterlinkPingFailed" }.into()),
            message: link.flaw.map(|flaw| format!("the plugin's resources and taints are ignored: {flaw}")),
            ..NodeCondition::default()
        };
        let own_taint = Taint {
            key: "virtual-node.interlink/no-schedule".into(),
            value: Some("true".into()),
            effect: "NoSchedule".into(),
            time_added: None,
        };
        Ok(NodeDescription {
            capacity: self.settings.capacity.clone().into_iter().chain(link.capacity).collect(),
            labels: [("virtual-node.interlink/type".into(), "virtual-kubelet".into())].into(),
            taints: self
                .settings
                .tainted
                .then_some(own_taint)
                .into_iter()
                .chain(self.taints.borrow().clone())
                .collect(),
            conditions: vec![connectivity],
            ..NodeDescription::default()
        })
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            runtime_name: "interlink".into(),
            features: self.settings.features.clone(),
            ..Capabilities::default()
        }
    }

    fn connect(&self, notifier: Notifier) {
        *self.notifier.lock() = Some(notifier);
    }

    async fn ping(&self) -> Result<Health> {
        let reply = self.check().await;
        let mut link = self.link.lock();
        let before = link.clone();
        link.up = Some(reply.is_ok());
        match reply.as_deref().map(Offer::read) {
            Ok(Ok(Offer { capacity, taints })) => {
                link.flaw = None;
                link.capacity.extend(capacity);
                if let Some(taints) = taints.filter(|taints| *taints != *self.taints.borrow()) {
                    self.taints.send_replace(taints);
                }
            }
            Ok(Err(flaw)) => link.flaw = Some(flaw),
            Err(_) => {}
        }
        let changed = *link != before;
        drop(link);
        if let Some(notifier) = self.notifier.lock().clone().filter(|_| changed) {
            notifier.node_changed();
        }
        Ok(reply.map(|_| Health::default())?)
    }

    async fn logs(&self, target: &ContainerTarget, options: &LogOptions) -> Result<ByteStream> {
        // On the wire, a tail of 0 means all.
        let no_tail = options.tail_lines == Some(0);
        if no_tail && !options.follow {
            return Ok(byte_stream(""));
        }
        let since = if no_tail { Some(Timestamp::now()) } else { options.since };
        let request = json!({
            "Namespace": target.pod.namespace(),
            "PodUID": target.pod.uid(),
            "PodName": target.pod.name(),
            "ContainerName": target.name,
            // `Bytes` cannot go with `Tail`, and some plugins count it from the end. The node cuts the log instead.
            "Opts": {
                "Tail": options.tail_lines.unwrap_or(0),
                "Bytes": 0,
                "Timestamps": options.timestamps,
                "Follow": options.follow,
                "Previous": options.previous,
                "SinceSeconds": 0,
                "SinceTime": since.map_or(NO_TIME.into(), |since| format!("{since:.0}")),
            },
        });
        match self.client.open(Method::GET, "/getLogs", encode(&request)).await {
            Ok(response) => Ok(Box::pin(response.into_body().into_data_stream().map_err(io::Error::other))),
            Err(failure) if failure.code() == Some(404) => Err(Error::NotFound(failure.to_string())),
            Err(failure) => Err(failure.into()),
        }
    }
}

impl Interlink {
    /// The answer to a ping.
    pub(crate) async fn check(&self) -> Result<Bytes, Failure> {
        let check = async {
            let reply = match self.settings.mode {
                Mode::Api => self.client.call(Method::POST, "/pinglink", Vec::new()).await,
                Mode::Plugin => self.client.call(Method::GET, "/status", b"[]".into()).await,
            };
            match reply {
                // A ping is a status call about no pods, on which the Python SDK raises. So ask about one that is not there.
                Err(failure) if failure.code() == Some(500) => {
                    self.ask(&[&nobody()]).await.map(|_| Bytes::new()).or(Err(failure))
                }
                reply => Ok(reply?.1),
            }
        };
        tokio::time::timeout(PING_LIMIT, check)
            .await
            .map_err(|_| Failure::Lost(format!("none within {PING_LIMIT:?}")))?
    }
}

fn nobody() -> Pod {
    let mut pod = Pod::default();
    pod.metadata.uid = Some("00000000-0000-0000-0000-000000000000".into());
    (pod.metadata.namespace, pod.metadata.name) = (Some("default".into()), Some("ferrolet-ping".into()));
    pod
}
