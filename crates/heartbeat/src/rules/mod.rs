//! What the Node should be, and the patch that makes it so. Pure functions of the settings, the facts and the server's copy.

pub mod conditions;
pub mod node;
pub mod patch;
pub mod resources;

use std::sync::Arc;

use ferrolet_backend::{Health, NodeDescription, Pressure};

/// What is known about the node here, as opposed to on the server.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts {
    pub description: Reading<Arc<NodeDescription>>,
    pub health: Reading<Health>,
    /// From the eviction loop, once it has spoken.
    pub pressure: Option<Pressure>,
    pub shutting_down: bool,
}

/// The state of a question that the backend is asked again and again.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reading<T> {
    /// The last good answer.
    pub value: Option<T>,
    /// Why there has been none for too long.
    pub failure: Option<String>,
}

impl<T> Reading<T> {
    fn is_pending(&self) -> bool {
        self.value.is_none() && self.failure.is_none()
    }
}

impl Facts {
    /// Whether the backend has yet to answer, or fail to answer, for the first time.
    pub fn is_pending(&self) -> bool {
        self.description.is_pending() || self.health.is_pending()
    }

    pub fn pressure(&self) -> Pressure {
        self.pressure.or(self.health.value.as_ref().map(|health| health.pressure)).unwrap_or_default()
    }

    pub fn runtime_problem(&self) -> Option<String> {
        match self.health.failure.as_ref().or(self.description.failure.as_ref()) {
            Some(cause) => Some(format!("container runtime is down: {cause}")),
            None => self.is_pending().then(|| "container runtime status check may not have completed yet".to_owned()),
        }
    }

    pub fn network_problem(&self) -> Option<String> {
        self.health.value.as_ref()?.network_problem.clone()
    }
}

/// The server leaves out empty lists, so one of ours would always look like a change.
fn non_empty<T>(list: Vec<T>) -> Option<Vec<T>> {
    (!list.is_empty()).then_some(list)
}
