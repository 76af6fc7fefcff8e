//! What the loops share: the facts from this side, the server's copy of the Node, and the view that follows from both.

use std::sync::Arc;

use ferrolet_api::{Change, Client, Error, Recorder, Subject, path};
use ferrolet_backend::api::Node;
use futures_util::StreamExt;
use tokio::sync::watch;

use crate::{HeartbeatSettings, NodeView, rules::Facts};

/// What the server is known to have.
#[derive(Clone, PartialEq)]
pub(crate) enum OnServer {
    Unheard,
    Absent,
    Present(Arc<Node>),
}

impl OnServer {
    pub fn node(&self) -> Option<&Node> {
        match self {
            Self::Present(node) => Some(node),
            _ => None,
        }
    }

    pub fn uid(&self) -> Option<&str> {
        self.node()?.metadata.uid.as_deref()
    }

    /// Replies to our own calls overtake the watch, whose older news must not undo them.
    fn is_newer_than(&self, other: &Node) -> bool {
        let version = |node: &Node| node.metadata.resource_version.as_deref()?.parse::<u64>().ok();
        self.node().and_then(version).zip(version(other)).is_some_and(|(ours, theirs)| ours > theirs)
    }

    fn is_cordoned(&self) -> bool {
        self.node().and_then(|node| node.spec.as_ref()?.unschedulable) == Some(true)
    }
}

pub(crate) struct State {
    pub settings: HeartbeatSettings,
    pub client: Option<Client>,
    pub recorder: Recorder,
    pub facts: watch::Sender<Facts>,
    pub on_server: watch::Sender<OnServer>,
    pub view: watch::Sender<Option<Arc<NodeView>>>,
    /// Wakes the loops that question the backend.
    pub refresh: watch::Sender<()>,
}

impl State {
    pub fn new(client: Option<Client>, recorder: Recorder, settings: HeartbeatSettings) -> Self {
        Self {
            settings,
            client,
            recorder,
            facts: watch::Sender::default(),
            on_server: watch::Sender::new(OnServer::Unheard),
            view: watch::Sender::default(),
            refresh: watch::Sender::default(),
        }
    }

    pub fn node_path(&self) -> String {
        path::core("nodes", None, &self.settings.name)
    }

    pub fn update_facts(&self, update: impl FnOnce(&mut Facts)) {
        let updated = |facts: &Facts| {
            let mut facts = facts.clone();
            update(&mut facts);
            facts
        };
        if replace(&self.facts, updated) {
            self.publish_view();
        }
    }

    /// Keeps the server's copy current, for ever.
    pub async fn follow_node(&self, client: &Client) {
        let mut changes = client.watch_node(&self.settings.name);
        while let Some(change) = changes.next().await {
            match change {
                // A list is believed whatever its version: after a restore of etcd, versions start again lower.
                Change::Listed(mut nodes) => {
                    self.set_on_server(nodes.pop().map_or(OnServer::Absent, |node| OnServer::Present(node.into())));
                }
                Change::Applied(node) => drop(self.heard(node)),
                Change::Deleted(node) if self.on_server.borrow().is_newer_than(&node) => {}
                Change::Deleted(_) => self.set_on_server(OnServer::Absent),
                Change::PartlyListed { .. } | Change::Unreadable(_) => {}
            }
        }
    }

    /// Reads the Node from the server now.
    pub async fn read_node(&self, client: &Client) -> Result<Arc<Node>, Error> {
        Ok(self.heard(client.get(&self.node_path()).await?))
    }

    /// Takes note of a Node that the server sent.
    pub fn heard(&self, mut node: Node) -> Arc<Node> {
        node.metadata.managed_fields = None;
        // A decoded list has room for at least four elements.
        node.spec.iter_mut().flat_map(|spec| &mut spec.taints).for_each(Vec::shrink_to_fit);
        if let Some(status) = &mut node.status {
            status.conditions.iter_mut().for_each(Vec::shrink_to_fit);
            status.addresses.iter_mut().for_each(Vec::shrink_to_fit);
        }
        let node = Arc::new(node);
        if !self.on_server.borrow().is_newer_than(&node) {
            self.set_on_server(OnServer::Present(node.clone()));
        }
        node
    }

    pub fn set_on_server(&self, next: OnServer) {
        let cordoned = next.is_cordoned();
        if next.node().is_some() && cordoned != self.on_server.borrow().is_cordoned() {
            self.announce(if cordoned { "NodeNotSchedulable" } else { "NodeSchedulable" });
        }
        if replace(&self.on_server, |_| next) {
            self.publish_view();
        }
    }

    /// Records the event for a change in the node's standing.
    pub fn announce(&self, reason: &str) {
        let name = &self.settings.name;
        self.recorder.normal(&Subject::node(name), reason, format!("Node {name} status is now: {reason}"));
    }

    fn publish_view(&self) {
        replace(&self.view, |_| {
            NodeView::of(&self.settings, &self.facts.borrow(), self.on_server.borrow().node()).map(Arc::new)
        });
    }
}

/// Wakes the receivers only if the value differs; an equal one is dropped, since others share the one that is there. It
/// is made under the channel's lock, so that no thread publishes a stale one.
fn replace<T: PartialEq>(channel: &watch::Sender<T>, next: impl FnOnce(&T) -> T) -> bool {
    channel.send_if_modified(|value| {
        let next = next(value);
        let differs = *value != next;
        if differs {
            *value = next;
        }
        differs
    })
}
