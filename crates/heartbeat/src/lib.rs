//! The Node object and its lease.
//!
//! One future runs six loops, and none waits for another. Two ping and describe the backend, and one watches the Node; what
//! they learn becomes the [`NodeView`]. The status loop creates the Node and keeps this node's fields of it true. The lease
//! loop renews the lease. The last tells the backend its pod CIDRs. What the Node should say is decided by pure functions.
//!
//! A hung backend makes the node NotReady and leaves the lease alone. Without an API server the view is still published.

mod backend;
mod handle;
mod lease;
mod object;
mod rules;
mod settings;
mod state;
mod status;
mod view;

use std::{sync::Arc, time::Duration};

use ferrolet_api::{Client, Recorder, Subject};
use ferrolet_backend::NodeBackend;

use self::state::State;
pub use self::{
    handle::{NodeHandle, TaintError},
    object::NodeObject,
    rules::resources::allocatable,
    settings::{HeartbeatSettings, Reservation},
    view::NodeView,
};

/// The kubelet's back-off for the Node and the lease.
const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(7);

/// Keeps one node registered and its status true.
pub struct Heartbeat {
    state: Arc<State>,
    backend: Arc<dyn NodeBackend>,
}

impl Heartbeat {
    /// Does nothing until it is [`run`](Self::run). Without a client the node stands alone.
    pub fn new(
        client: Option<Client>,
        recorder: Recorder,
        backend: Arc<dyn NodeBackend>,
        settings: HeartbeatSettings,
    ) -> Self {
        Self { state: Arc::new(State::new(client, recorder, settings)), backend }
    }

    /// A handle on this node.
    pub fn handle(&self) -> NodeHandle {
        NodeHandle(self.state.clone())
    }

    /// Never returns. Dropping the future stops every loop and leaves the Node in place.
    pub async fn run(self) {
        let (state, backend) = (&*self.state, &*self.backend);
        let with_server = async {
            let Some(client) = state.client.as_ref().map(Client::urgent) else { return };
            state.recorder.normal(&Subject::node(&state.settings.name), "Starting", "Starting kubelet.");
            tokio::join!(
                state.follow_node(&client),
                status::keep_reporting(state, &client),
                lease::keep_renewing(state, &client),
            );
        };
        tokio::join!(
            backend::keep_describing(state, backend),
            backend::keep_pinging(state, backend),
            backend::keep_pod_cidrs(state, backend),
            with_server,
        );
    }
}

/// Up to 4% shorter, so that nodes that started together do not stay in step and no beat is ever late.
fn jittered(interval: Duration) -> Duration {
    interval.mul_f64(1.0 - 0.04 * fastrand::f64())
}
