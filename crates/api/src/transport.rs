//! The seam between the client and whatever carries its requests.

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use http::{Request, Response};

use crate::Error;

/// A reply's body, as it arrives.
pub type Body = BoxStream<'static, Result<Bytes, Error>>;

/// Watches and calls travel apart, so that a watch that is not being read never holds up a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// A request with one prompt reply.
    Call,
    /// A reply that goes on for minutes.
    Watch,
}

/// Carries requests to an API server. Deadlines, rate limits and retries are the client's business.
#[async_trait]
pub trait Transport: Send + Sync {
    /// Sends `request`, whose URI is only a path and a query, and returns once the reply has begun.
    async fn send(&self, lane: Lane, request: Request<Bytes>) -> Result<Response<Body>, Error>;

    /// A heartbeat went unanswered: later calls should not use the connections that are open now.
    fn distrust_connections(&self) {}
}
