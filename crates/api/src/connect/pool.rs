//! The open connections of one lane. No request ever waits for another: hyper would queue the stream that is one past the
//! server's limit, so the pool dials again before that.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use futures_util::{StreamExt, TryStreamExt};
use http::{HeaderValue, Response, StatusCode, Uri, header};
use http_body_util::BodyExt;
use hyper::{body::Incoming, client::conn::TrySendError};
use parking_lot::Mutex;

use super::{
    Outgoing,
    dial::{Connection, Dialer, Http1, Http2},
};
use crate::{Body, Error};

/// How many HTTP/1.1 connections are kept for reuse.
const KEPT_HTTP1: usize = 8;
/// How many connections a request tries when each turns out to have closed before the request left.
const ATTEMPTS: usize = 3;

#[derive(Default)]
pub(super) struct Pool {
    /// Each request holds a clone until its reply ends, so the count of references is the count of streams.
    http2: Mutex<Vec<Arc<Http2>>>,
    http1: Mutex<Vec<Http1>>,
    /// Held while dialling, so that a burst of requests shares one new HTTP/2 connection.
    dialling: tokio::sync::Mutex<()>,
    server_lacks_http2: AtomicBool,
}

impl Pool {
    pub async fn send(&self, dialer: &Dialer, mut request: Outgoing) -> Result<Response<Body>, Error> {
        for _ in 0..ATTEMPTS {
            let sent = match self.connection(dialer).await? {
                Connection::Http2(connection) => self.send_http2(connection, request).await,
                Connection::Http1(connection) => self.send_http1(connection, request).await,
            };
            match sent {
                Ok(response) => return Ok(response),
                Err(Failure::Unsent(unsent)) => request = *unsent,
                Err(Failure::Lost(error)) => return Err(Error::unreachable(&error)),
            }
        }
        Err(Error::Unreachable("each connection closed before the request was sent".to_owned()))
    }

    /// Makes later requests dial again. Those under way finish where they are.
    pub fn retire_all(&self) {
        self.http2.lock().clear();
        self.http1.lock().clear();
    }

    async fn connection(&self, dialer: &Dialer) -> Result<Connection, Error> {
        if let Some(connection) = self.open_connection() {
            return Ok(connection);
        }
        let mut turn = Some(self.dialling.lock().await);
        if let Some(connection) = self.open_connection() {
            return Ok(connection);
        }
        // HTTP/1.1 connections cannot be shared, so nobody gains by waiting for this one.
        turn.take_if(|_| self.server_lacks_http2.load(Ordering::Relaxed));
        let connection = dialer.dial().await?;
        self.server_lacks_http2.store(matches!(connection, Connection::Http1(_)), Ordering::Relaxed);
        if let Connection::Http2(connection) = &connection {
            self.http2.lock().push(connection.clone());
        }
        Ok(connection)
    }

    fn open_connection(&self) -> Option<Connection> {
        let streams = |connection: &Arc<Http2>| Arc::strong_count(connection) - 1;
        let mut http2 = self.http2.lock();
        http2.retain(|connection| !connection.sender.is_closed());
        // The margin is for streams that have ended here and that the server still counts.
        let has_room = |open: &&Arc<Http2>| streams(open) <= open.stream_limit.load(Ordering::Relaxed) / 10 * 9;
        if let Some(chosen) = http2.iter().find(has_room).cloned() {
            // Close what an earlier burst left idle.
            http2.retain(|connection| streams(connection) > 0);
            return Some(Connection::Http2(chosen));
        }
        let mut http1 = self.http1.lock();
        http1.retain(|connection| !connection.is_closed());
        let idle = http1.iter().position(Http1::is_ready)?;
        Some(Connection::Http1(http1.swap_remove(idle)))
    }

    async fn send_http2(&self, connection: Arc<Http2>, request: Outgoing) -> Result<Response<Body>, Failure> {
        let sent = connection.sender.clone().try_send_request(request).await;
        if !sent.as_ref().is_ok_and(vouches_for_connection) {
            self.http2.lock().retain(|other| !Arc::ptr_eq(other, &connection));
        }
        Ok(sent?.map(|body| into_stream(body, Some(connection))))
    }

    async fn send_http1(&self, mut connection: Http1, mut request: Outgoing) -> Result<Response<Body>, Failure> {
        // HTTP/1.1 wants the host in a header, and only the path in the request line.
        let uri = request.uri().clone();
        if let (Some(authority), Some(path)) = (uri.authority(), uri.path_and_query())
            && let Ok(host) = HeaderValue::from_str(authority.as_str())
        {
            request.headers_mut().insert(header::HOST, host);
            *request.uri_mut() = Uri::from(path.clone());
        }
        let response = connection.try_send_request(request).await.map_err(|error| {
            let mut failure = Failure::from(error);
            if let Failure::Unsent(request) = &mut failure {
                *request.uri_mut() = uri;
            }
            failure
        })?;
        let mut kept = self.http1.lock();
        if kept.len() < KEPT_HTTP1 && vouches_for_connection(&response) {
            kept.push(connection);
        }
        Ok(response.map(|body| into_stream(body, None)))
    }
}

/// A 401 may mean that the connection's client certificate has expired, and only a new connection presents another.
fn vouches_for_connection(response: &Response<Incoming>) -> bool {
    response.status() != StatusCode::UNAUTHORIZED
}

fn into_stream(body: Incoming, counted_on: Option<Arc<Http2>>) -> Body {
    let into_error = move |error| {
        let _held_while_streaming = &counted_on;
        Error::unreachable(&error)
    };
    body.into_data_stream().map_err(into_error).boxed()
}

enum Failure {
    /// The request never left, so it is safe to send again.
    Unsent(Box<Outgoing>),
    Lost(hyper::Error),
}

impl From<TrySendError<Outgoing>> for Failure {
    fn from(mut error: TrySendError<Outgoing>) -> Self {
        match error.take_message() {
            Some(request) => Self::Unsent(Box::new(request)),
            None => Self::Lost(error.into_error()),
        }
    }
}
