//! The fleet's calls to the API server: how many are under way, and how many there have been.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use ferrolet_api::{Body, Error, Lane, Transport};
use ferrolet_backend::async_trait;
use futures_util::future::OptionFuture;
use http::{Request, Response};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, task::yield_now, time::timeout};

const WRITES_AT_ONCE: usize = 16;
const EVENTS_AT_ONCE: usize = 16;
/// The longest that a storm of events holds up one node or pod.
const EVENTS_PATIENCE: Duration = Duration::from_millis(100);

/// By resource and verb.
pub type Calls = BTreeMap<(String, String), Tally>;

#[derive(Debug, Clone, Copy, Default)]
pub struct Tally {
    pub made: u64,
    /// Those that got no answer, or one that says that the server is in trouble.
    pub failed: u64,
}

pub struct Traffic {
    inner: Arc<dyn Transport>,
    calls: Mutex<Calls>,
    writes: Semaphore,
    events: Semaphore,
}

impl Traffic {
    pub fn new(inner: Arc<dyn Transport>) -> Self {
        Self {
            inner,
            calls: Mutex::default(),
            writes: Semaphore::new(WRITES_AT_ONCE),
            events: Semaphore::new(EVENTS_AT_ONCE),
        }
    }

    /// Waits until the calls that are queued now have begun. Work that is let in only then keeps the queues short.
    pub async fn room(&self) {
        // The work that was let in last gets to make its calls.
        yield_now().await;
        drop(timeout(EVENTS_PATIENCE, self.events.acquire()).await);
        drop(self.writes.acquire().await);
    }

    pub fn calls(&self) -> Calls {
        self.calls.lock().clone()
    }
}

#[async_trait]
impl Transport for Traffic {
    async fn send(&self, lane: Lane, request: Request<Bytes>) -> Result<Response<Body>, Error> {
        let verb = if lane == Lane::Watch { "WATCH" } else { request.method().as_str() };
        let kind = (resource(request.uri().path()), verb.to_owned());
        // A heartbeat waits for nothing, and nothing waits for events.
        let queue = match kind.0.as_str() {
            "leases" | "nodes/status" => None,
            "events" => Some(&self.events),
            _ => (lane == Lane::Call).then_some(&self.writes),
        };
        let _turn = OptionFuture::from(queue.map(Semaphore::acquire)).await;
        let reply = self.inner.send(lane, request).await;
        let mut calls = self.calls.lock();
        let tally = calls.entry(kind).or_default();
        tally.made += 1;
        tally.failed += u64::from(!reply.as_ref().is_ok_and(|reply| !matches!(reply.status().as_u16(), 429 | 500..)));
        reply
    }

    fn distrust_connections(&self) {
        self.inner.distrust_connections();
    }
}

/// Such as `pods/status`.
fn resource(path: &str) -> String {
    let segments: Vec<_> = path.split('/').skip(if path.starts_with("/apis/") { 4 } else { 3 }).collect();
    match segments[..] {
        ["namespaces", _, resource, _, part] | [resource @ "nodes", _, part] => format!("{resource}/{part}"),
        ["namespaces", _, resource, ..] | [resource, ..] => resource.to_owned(),
        [] => String::new(),
    }
}
