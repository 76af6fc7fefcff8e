//! How the rest of the agent, and a provider, reach their node.

use std::sync::Arc;

use ferrolet_api::Error;
use ferrolet_backend::{Pressure, api::Taint};
use serde_json::json;
use tokio::sync::watch;
use tracing::warn;

use crate::{NodeView, rules::node::same_taint, state::State};

/// How often a change of taints is tried while other writers keep getting in first.
const TAINT_ATTEMPTS: usize = 10;

/// A cheap handle on a node whose [`Heartbeat`](crate::Heartbeat) runs elsewhere.
#[derive(Clone)]
pub struct NodeHandle(pub(crate) Arc<State>);

/// Why a Node's taints could not be changed.
#[derive(Debug, thiserror::Error)]
pub enum TaintError {
    /// The node runs without a cluster.
    #[error("the node has no API server, so there is no Node to taint")]
    NoApiServer,
    /// The credentials do not allow it.
    #[error(
        "these credentials may not change the taints of node {node}: a node's own (system:node:{node}) can set taints only \
         when it registers, so use an identity that may patch nodes"
    )]
    NotAllowed {
        /// The Node's name.
        node: String,
        /// The server's refusal.
        source: Error,
    },
    /// The call failed, and can be repeated.
    #[error("cannot change the taints of node {node}")]
    Api {
        /// The Node's name.
        node: String,
        /// What went wrong.
        source: Error,
    },
}

impl NodeHandle {
    /// The node as it is now. None until the backend has described itself; it needs no API server, and is sent again only
    /// when it changes.
    pub fn view(&self) -> watch::Receiver<Option<Arc<NodeView>>> {
        self.0.view.subscribe()
    }

    /// The view after one more read of the Node, for a decision that a lagging watch must not get wrong. If the read fails,
    /// the view is the last one known.
    pub async fn fresh_view(&self) -> Option<Arc<NodeView>> {
        if let Some(client) = &self.0.client
            && let Err(error) = self.0.read_node(client).await
        {
            warn!(node = self.0.settings.name, %error, "cannot read the Node; using the last copy");
        }
        self.0.view.borrow().clone()
    }

    /// Pings and describes the backend now, and publishes whatever changed.
    pub fn refresh(&self) {
        self.0.refresh.send_replace(());
    }

    /// Sets the pressure conditions. From the first call on, what the backend's ping says about pressure is not used.
    pub fn set_pressure(&self, pressure: Pressure) {
        self.0.update_facts(|facts| facts.pressure = Some(pressure));
    }

    /// While this is set the node is NotReady, because its machine is going down.
    pub fn set_shutting_down(&self, shutting_down: bool) {
        self.0.update_facts(|facts| facts.shutting_down = shutting_down);
    }

    /// Adds a taint, or gives the one of the same key and effect this value. Safe to repeat; other taints stay.
    pub async fn add_taint(&self, taint: Taint) -> Result<(), TaintError> {
        self.edit_taints(&|taints| match taints.iter_mut().find(|other| same_taint(other, &taint)) {
            Some(present) => present.value = taint.value.clone().filter(|value| !value.is_empty()),
            None => taints.push(taint.clone()),
        })
        .await
    }

    /// Removes the taints with this key, whatever their effect. Safe to repeat; other taints stay.
    pub async fn remove_taint(&self, key: &str) -> Result<(), TaintError> {
        self.edit_taints(&|taints| taints.retain(|taint| taint.key != key)).await
    }

    async fn edit_taints(&self, edit: &(dyn Fn(&mut Vec<Taint>) + Sync)) -> Result<(), TaintError> {
        let state = &self.0;
        let client = state.client.as_ref().ok_or(TaintError::NoApiServer)?;
        let attempt = || async {
            let node = state.read_node(client).await?;
            let before = node.spec.as_ref().and_then(|spec| spec.taints.as_deref()).unwrap_or_default();
            let mut taints = before.to_vec();
            edit(&mut taints);
            if taints != before {
                // The list is replaced whole, so the version guards against losing a taint that was added meanwhile.
                let version = &node.metadata.resource_version;
                let patch = json!({"metadata": {"resourceVersion": version}, "spec": {"taints": taints}});
                state.heard(client.patch(&state.node_path(), &patch).await?);
            }
            Ok(())
        };
        let mut result = attempt().await;
        for _ in 1..TAINT_ATTEMPTS {
            if !result.as_ref().is_err_and(Error::is_conflict) {
                break;
            }
            result = attempt().await;
        }
        let node = state.settings.name.clone();
        result.map_err(|source| match source.is_forbidden() {
            true => TaintError::NotAllowed { node, source },
            false => TaintError::Api { node, source },
        })
    }
}
