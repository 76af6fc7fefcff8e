//! The Node as the server has it, for a part of the agent that keeps fields of its own there.

use std::sync::Arc;

use ferrolet_api::Error;
use ferrolet_backend::api::Node;
use serde_json::Value;
use tokio::sync::watch;

use crate::{NodeHandle, state::OnServer};

/// Follows the server's copy of the Node, through the heartbeat's own watch.
pub struct NodeObject(watch::Receiver<OnServer>);

impl NodeObject {
    /// The Node, if the server is known to have it.
    pub fn latest(&mut self) -> Option<Arc<Node>> {
        match &*self.0.borrow_and_update() {
            OnServer::Present(node) => Some(node.clone()),
            OnServer::Unheard | OnServer::Absent => None,
        }
    }

    /// Waits until [`latest`](Self::latest) has something new.
    pub async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

impl NodeHandle {
    /// Starts to follow the Node.
    pub fn object(&self) -> NodeObject {
        NodeObject(self.0.on_server.subscribe())
    }

    /// Patches fields of the Node's status or metadata that the heartbeat leaves alone.
    pub async fn patch_status(&self, patch: &Value) -> Result<Arc<Node>, Error> {
        let client = self.0.client.as_ref().ok_or_else(|| Error::Config("this node has no API server".into()))?;
        Ok(self.0.heard(client.patch(&(self.0.node_path() + "/status"), patch).await?))
    }
}
