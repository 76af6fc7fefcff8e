//! Calls to the API server, each with a deadline and a place in the rate limit.
//!
//! The generic methods only encode and decode. The work is done once, on bytes.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use bytes::Bytes;
use ferrolet_formats::prometheus::Page;
use futures_util::{FutureExt, TryStreamExt, future::BoxFuture};
use http::{Method, Request, header};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout_at};

use crate::{
    Body, Error, Feeds, Lane, Transport,
    limit::Limiter,
    metrics::{Attempt, Requests},
    objects, path, services,
};

/// Short enough that a lease can be renewed on a new connection well inside the node's grace period.
const URGENT_TIMEOUT: Duration = Duration::from_secs(10);
/// Far above a page of the largest objects that the server stores.
const MAX_REPLY_BYTES: usize = 256 << 20;
/// A longer `Retry-After` is taken as this.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

/// How hard a client may press the server.
#[derive(Clone, Debug)]
pub struct ClientOptions {
    /// Calls a second, once the burst is spent. Zero sets no limit.
    pub qps: u32,
    /// Calls that may be made at once after a quiet spell. The default covers the start of a full node.
    pub burst: u32,
    /// The deadline of a call, counted from its turn in the rate limit.
    pub timeout: Duration,
    /// What audit logs call this client. The part before the slash is its field manager.
    pub user_agent: String,
}

impl Default for ClientOptions {
    fn default() -> Self {
        let user_agent = concat!("ferrolet/", env!("CARGO_PKG_VERSION")).to_owned();
        Self { qps: 50, burst: 1000, timeout: Duration::from_secs(30), user_agent }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Priority {
    Urgent,
    Normal,
    /// Behind every normal call, on a budget that the caller keeps.
    Background,
}

/// A client of one API server. Clones share connections and the rate limit.
#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    priority: Priority,
    pub(crate) feeds: Option<Arc<dyn Feeds>>,
}

struct Shared {
    transport: Arc<dyn Transport>,
    limiter: Limiter,
    options: ClientOptions,
    requests: Mutex<Requests>,
    caches: Mutex<Caches>,
}

/// What the users of one client follow together. Each holds the client, so the way back is weak.
#[derive(Default)]
pub(crate) struct Caches {
    pub objects: Weak<objects::Shared>,
    pub services: Weak<services::Shared>,
}

impl Client {
    /// A client over any transport.
    pub fn new(transport: Arc<dyn Transport>, options: ClientOptions) -> Self {
        let limiter = Limiter::new(options.qps, options.burst);
        let (requests, caches) = Default::default();
        let shared = Arc::new(Shared { transport, limiter, options, requests, caches });
        Self { shared, priority: Priority::Normal, feeds: None }
    }

    /// What carries this client's requests, to build another client on.
    pub fn transport(&self) -> Arc<dyn Transport> {
        Arc::clone(&self.shared.transport)
    }

    /// A clone that opens no watch for a Node or its pods, and listens to `feeds` instead.
    pub fn fed_by(&self, feeds: Arc<dyn Feeds>) -> Self {
        Self { feeds: Some(feeds), ..self.clone() }
    }

    /// The cache at `place`, which is made unless someone holds it now.
    pub(crate) fn cache<T>(&self, place: fn(&mut Caches) -> &mut Weak<T>, make: fn(Self) -> T) -> Arc<T> {
        let mut caches = self.shared.caches.lock();
        let cache = place(&mut caches).upgrade().unwrap_or_else(|| Arc::new(make(self.clone())));
        *place(&mut caches) = Arc::downgrade(&cache);
        cache
    }

    /// A clone for the lease and the node's status, whose calls skip the rate limit and give up sooner.
    pub fn urgent(&self) -> Self {
        Self { priority: Priority::Urgent, ..self.clone() }
    }

    pub(crate) fn background(&self) -> Self {
        Self { priority: Priority::Background, ..self.clone() }
    }

    /// Writes how many requests this client and its clones have made, and how long they took.
    pub fn write_metrics(&self, page: &mut Page) {
        self.shared.requests.lock().write(page);
    }

    /// Reads the object at `path`.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        decode(&self.get_bytes(path).await?)
    }

    /// Adds `object` to the collection at `path`, and returns what the server made of it.
    pub async fn create<T: DeserializeOwned>(&self, path: &str, object: &impl Serialize) -> Result<T, Error> {
        decode(&self.call(Method::POST, path, encode(object)?).await?)
    }

    /// Replaces the object at `path`. Fields that `object` lacks are lost, so prefer [`patch`](Self::patch).
    pub async fn replace<T: DeserializeOwned>(&self, path: &str, object: &impl Serialize) -> Result<T, Error> {
        decode(&self.call(Method::PUT, path, encode(object)?).await?)
    }

    /// Applies a strategic merge patch to the object at `path`.
    pub async fn patch<T: DeserializeOwned>(&self, path: &str, patch: &Value) -> Result<T, Error> {
        decode(&self.call(Method::PATCH, path, encode(patch)?).await?)
    }

    /// As [`patch`](Self::patch), with a patch that is JSON already.
    pub async fn patch_text<T: DeserializeOwned>(&self, path: &str, patch: String) -> Result<T, Error> {
        decode(&self.call(Method::PATCH, path, patch.into()).await?)
    }

    /// Deletes the object at `path`, with a grace period in seconds. With a `uid`, any other object is a conflict.
    pub async fn delete(&self, path: &str, grace: Option<i64>, uid: Option<&str>) -> Result<(), Error> {
        let options = json!({
            "apiVersion": "v1",
            "kind": "DeleteOptions",
            "gracePeriodSeconds": grace,
            "preconditions": {"uid": uid},
        });
        self.call(Method::DELETE, path, encode(&options)?).await.map(drop)
    }

    pub(crate) async fn get_bytes(&self, path: &str) -> Result<Bytes, Error> {
        self.call(Method::GET, path, Bytes::new()).await
    }

    /// Starts a watch. As in client-go, watches do not count against the rate limit.
    pub(crate) fn open_watch<'a>(&'a self, path: &'a str) -> BoxFuture<'a, Result<Body, Error>> {
        let timeout = self.shared.options.timeout;
        let opened = timeout_at(Instant::now() + timeout, self.send(Lane::Watch, Method::GET, path, Bytes::new()));
        opened.map(move |opened| opened.unwrap_or(Err(Error::TimedOut(timeout)))).boxed()
    }

    /// Boxed, so that the many tasks that make a call now and then do not each carry its state while idle.
    fn call<'a>(&'a self, method: Method, path: &'a str, body: Bytes) -> BoxFuture<'a, Result<Bytes, Error>> {
        Box::pin(async move {
            let Shared { transport, limiter, options, .. } = &*self.shared;
            let mut timeout = options.timeout;
            match self.priority {
                Priority::Urgent => timeout = timeout.min(URGENT_TIMEOUT),
                Priority::Normal => limiter.take().await,
                Priority::Background => limiter.give_way().await,
            }
            let deadline = Instant::now() + timeout;
            loop {
                let attempt = async { collect(self.send(Lane::Call, method.clone(), path, body.clone()).await?).await };
                match timeout_at(deadline, attempt).await {
                    Ok(Err(Error::Refused { retry_after: Some(wait), .. })) if Instant::now() + wait < deadline => {
                        sleep(wait).await;
                    }
                    Ok(result) => return result,
                    Err(_) => {
                        if self.priority == Priority::Urgent {
                            transport.distrust_connections();
                        }
                        return Err(Error::TimedOut(timeout));
                    }
                }
            }
        })
    }

    /// One attempt, up to the start of a successful reply.
    async fn send(&self, lane: Lane, method: Method, path: &str, body: Bytes) -> Result<Body, Error> {
        if !path::is_plain(path) {
            return Err(Error::BadRequest(format!("{path:?} holds an empty or impossible name")));
        }
        let mut request = Request::builder()
            .uri(path)
            .header(header::ACCEPT, "application/json")
            .header(header::USER_AGENT, &self.shared.options.user_agent);
        if method == Method::PATCH {
            request = request.header(header::CONTENT_TYPE, "application/strategic-merge-patch+json");
        } else if !body.is_empty() {
            request = request.header(header::CONTENT_TYPE, "application/json");
        }
        let mut attempt = Attempt::begin(&self.shared.requests, method.clone());
        let request = request.method(method).body(body).map_err(|e| Error::BadRequest(format!("{path:?}: {e}")))?;
        let (head, body) = self.shared.transport.send(lane, request).await?.into_parts();
        attempt.code = Some(head.status);
        if head.status.is_success() {
            return Ok(body);
        }
        Err(Error::refused(head.status.as_u16(), &collect(body).await?, retry_after(&head)))
    }
}

/// The wait that a busy server asks for. It sends one only when it has not acted on the request.
fn retry_after(reply: &http::response::Parts) -> Option<Duration> {
    let asked = reply.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    let seconds = match reply.status.as_u16() {
        429 => asked.unwrap_or(1),
        500.. => asked?,
        _ => return None,
    };
    Some(Duration::from_secs(seconds.max(1)).min(MAX_RETRY_AFTER))
}

async fn collect(mut body: Body) -> Result<Bytes, Error> {
    let mut all = Vec::new();
    while let Some(chunk) = body.try_next().await? {
        if all.len() + chunk.len() > MAX_REPLY_BYTES {
            return Err(Error::BadReply(format!("it is longer than {MAX_REPLY_BYTES} bytes")));
        }
        all.extend_from_slice(&chunk);
    }
    Ok(all.into())
}

fn encode(object: &impl Serialize) -> Result<Bytes, Error> {
    serde_json::to_vec(object).map(Bytes::from).map_err(|error| Error::BadRequest(error.to_string()))
}

fn decode<T: DeserializeOwned>(reply: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(reply).map_err(Error::bad_reply)
}
