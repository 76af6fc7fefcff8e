//! Creates the Node and writes its status. Each pass compares the server's copy with the facts, so registration, a change,
//! a retry and the repair of someone else's edit are one path.

use std::{sync::Arc, time::Duration};

use ferrolet_api::{Backoff, Client, Error, Subject, path};
use ferrolet_backend::{
    NodeDescription, Timestamp,
    api::{Node, NodeCondition},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{info, warn};

use crate::{
    FIRST_RETRY, LONGEST_RETRY, jittered,
    rules::{Facts, conditions, node, patch},
    state::{OnServer, State},
};

/// How soon after a write the node answers a change on the server, which bounds a fight with another writer.
const REPAIR_PAUSE: Duration = Duration::from_secs(1);

pub(crate) async fn keep_reporting(state: &State, client: &Client) {
    let (mut facts, mut on_server) = (state.facts.subscribe(), state.on_server.subscribe());
    let mut reporter = Reporter { state, client, published: None, refused: None, last_write: None };
    let mut backoff = Backoff::new(FIRST_RETRY, LONGEST_RETRY);
    let mut failure = None;
    loop {
        facts.mark_unchanged();
        on_server.mark_unchanged();
        let due = match Box::pin(reporter.pass()).await {
            Ok(due) => due,
            Err(error) => {
                if failure.replace(error.clone()).as_ref() != Some(&error) {
                    warn!(node = state.settings.name, %error, "cannot write the Node; will try again");
                }
                sleep(backoff.after(&error)).await;
                continue;
            }
        };
        failure = None;
        backoff.reset();
        let server_changed = async {
            let _ = on_server.changed().await;
            if let Some(write) = reporter.last_write {
                sleep_until(write.at + REPAIR_PAUSE).await;
            }
        };
        tokio::select! {
            _ = facts.changed() => {}
            () = server_changed => {}
            () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
        }
    }
}

struct Reporter<'a> {
    state: &'a State,
    client: &'a Client,
    /// The description that the last write carried.
    published: Option<Arc<NodeDescription>>,
    /// Changes that were sent and that the server did not keep. They wait for the next report.
    refused: Option<Value>,
    last_write: Option<Write>,
}

#[derive(Clone, Copy)]
struct Write {
    at: Instant,
    next_due: Instant,
}

impl Reporter<'_> {
    /// Writes what needs writing. Returns when the next report is due, unless there is nothing to report on yet.
    async fn pass(&mut self) -> Result<Option<Instant>, Error> {
        let facts = self.state.facts.borrow().clone();
        // A node that is Ready on the server must not blink while its restarted agent waits for a first answer.
        if facts.is_pending() {
            return Ok(None);
        }
        let on_server = self.state.on_server.borrow().clone();
        match (on_server, &facts.description.value) {
            (OnServer::Present(current), _) => self.update(&current, &facts).await?,
            // Taints can be set only at creation, so there is no creating the Node without the backend's.
            (OnServer::Absent, Some(description)) if self.state.settings.register => {
                self.create(description, &facts).await?;
            }
            _ => return Ok(None),
        }
        Ok(self.last_write.map(|write| write.next_due))
    }

    /// The Node is born with its whole status, so a healthy one is Ready after this one call.
    async fn create(&mut self, description: &NodeDescription, facts: &Facts) -> Result<(), Error> {
        let (settings, now, began) = (&self.state.settings, Timestamp::now(), Instant::now());
        let mut new = node::wanted(&node::new(settings, description), settings, facts, None, now);
        for condition in new.status.iter_mut().flat_map(|status| status.conditions.iter_mut().flatten()) {
            condition.last_heartbeat_time = Some(Time(now));
        }
        match self.client.create(&path::core_collection("nodes", None), &json!(new)).await {
            Ok(created) => {
                info!(node = settings.name, "registered the node");
                self.wrote(&Node::default(), created, facts, began, true);
                Ok(())
            }
            Err(error) if error.is_conflict() && settings.take_over => {
                self.state.read_node(self.client).await.map(drop)
            }
            Err(error) => Err(error),
        }
    }

    async fn update(&mut self, current: &Node, facts: &Facts) -> Result<(), Error> {
        let (now, began) = (Timestamp::now(), Instant::now());
        let changes = self.changes(current, facts, now);
        let is_news = changes != json!({}) && self.refused.as_ref() != Some(&changes);
        if !is_news && self.last_write.is_some_and(|write| began < write.next_due) {
            return Ok(());
        }
        let mut patch = changes.clone();
        patch::add_heartbeat(&mut patch, &conditions::own(facts, conditions_of(current), now), now);
        match self.send(&patch).await {
            Ok(updated) => {
                self.refused =
                    (self.changes(&updated, facts, now) == changes).then_some(changes).filter(|c| *c != json!({}));
                self.wrote(current, updated, facts, began, is_news);
                Ok(())
            }
            Err(error) => {
                if error.is_not_found() {
                    self.state.set_on_server(OnServer::Absent);
                }
                Err(error)
            }
        }
    }

    fn changes(&self, current: &Node, facts: &Facts, now: Timestamp) -> Value {
        patch::between(current, &node::wanted(current, &self.state.settings, facts, self.published.as_deref(), now))
    }

    async fn send(&self, patch: &Value) -> Result<Node, Error> {
        let path = self.state.node_path() + "/status";
        match self.client.patch(&path, patch).await {
            // One label that the node may not set must not cost it its heartbeat.
            Err(error) if (error.is_forbidden() || error.is_invalid()) && !patch["metadata"].is_null() => {
                warn!(node = self.state.settings.name, %error, "writing the status without its labels and annotations");
                self.client.patch(&path, &json!({"status": patch["status"]})).await
            }
            result => result,
        }
    }

    fn wrote(&mut self, before: &Node, after: Node, facts: &Facts, at: Instant, was_news: bool) {
        let settings = &self.state.settings;
        let period = match settings.lease_duration {
            None => jittered(settings.ping_interval),
            // Nodes that changed together, as at a cluster's start, drift apart.
            Some(_) if was_news => settings.report_interval.mul_f64(0.5 + fastrand::f64()),
            Some(_) => jittered(settings.report_interval),
        };
        self.last_write = Some(Write { at, next_due: at + period });
        self.published.clone_from(&facts.description.value);
        self.record_events(before, &after);
        self.state.heard(after);
    }

    fn record_events(&self, before: &Node, after: &Node) {
        let name = &self.state.settings.name;
        if let (Some(old), Some(new)) = (boot_id(before), boot_id(after))
            && old != new
        {
            let message = format!("Node {name} has been rebooted, boot id: {new}");
            self.state.recorder.warning(&Subject::node(name), "Rebooted", message);
        }
        for condition in conditions_of(after) {
            if let Some(reason) = conditions::event_reason(conditions_of(before), condition) {
                info!(node = name, detail = condition.message, "{reason}");
                self.state.announce(&reason);
            }
        }
    }
}

fn conditions_of(node: &Node) -> &[NodeCondition] {
    node.status.as_ref().and_then(|status| status.conditions.as_deref()).unwrap_or_default()
}

fn boot_id(node: &Node) -> Option<&str> {
    Some(node.status.as_ref()?.node_info.as_ref()?.boot_id.as_str()).filter(|id| !id.is_empty())
}
