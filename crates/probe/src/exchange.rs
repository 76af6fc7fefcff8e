//! One request and its reply, on a connection of their own.

use std::future::pending;

use bytes::Bytes;
use ferrolet_backend::{Duplex, error_chain};
use http::{HeaderMap, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, client::conn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::time::{Instant, timeout_at};

use crate::{Fault, MAX_OUTPUT};

pub(crate) struct Reply {
    pub status: StatusCode,
    /// The headers, then any trailers.
    pub headers: HeaderMap,
    /// At most [`MAX_OUTPUT`] bytes.
    pub body: Vec<u8>,
    /// Why the body was cut short, if it broke off or was not there by its deadline.
    pub unfinished: Option<String>,
}

pub(crate) async fn http1(
    stream: Box<dyn Duplex>,
    request: Request<Full<Bytes>>,
    body_by: Option<Instant>,
) -> Result<Reply, Fault> {
    let handshake = conn::http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.map_err(broken)?;
    read(sender.send_request(request), connection, body_by).await
}

pub(crate) async fn http2(
    stream: Box<dyn Duplex>,
    request: Request<Full<Bytes>>,
    body_by: Option<Instant>,
) -> Result<Reply, Fault> {
    let handshake = conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.map_err(broken)?;
    read(sender.send_request(request), connection, body_by).await
}

async fn read(
    response: impl Future<Output = hyper::Result<Response<Incoming>>>,
    connection: impl Future<Output = hyper::Result<()>>,
    body_by: Option<Instant>,
) -> Result<Reply, Fault> {
    let drive = async {
        // The response reports whatever ends the connection.
        let _ = connection.await;
        pending().await
    };
    tokio::select! {
        reply = async { Ok(collect(response.await.map_err(broken)?, body_by).await) } => reply,
        never = drive => never,
    }
}

async fn collect(response: Response<Incoming>, body_by: Option<Instant>) -> Reply {
    let (head, frames) = response.into_parts();
    let mut reply = Reply { status: head.status, headers: head.headers, body: Vec::new(), unfinished: None };
    let body = read_body(frames, &mut reply);
    let outcome = match body_by {
        Some(deadline) => timeout_at(deadline, body).await,
        None => Ok(body.await),
    };
    reply.unfinished = match outcome {
        Ok(read) => read.err().map(|error| error_chain(&error)),
        Err(_) => Some("context deadline exceeded (Client.Timeout or context cancellation while reading body)".into()),
    };
    reply
}

async fn read_body(mut frames: Incoming, reply: &mut Reply) -> hyper::Result<()> {
    while reply.body.len() < MAX_OUTPUT
        && let Some(frame) = frames.frame().await
    {
        match frame?.into_data() {
            Ok(data) => reply.body.extend(data.iter().take(MAX_OUTPUT - reply.body.len())),
            Err(frame) => reply.headers.extend(frame.into_trailers().unwrap_or_default()),
        }
    }
    Ok(())
}

fn broken(error: hyper::Error) -> Fault {
    Fault::Container(error_chain(&error))
}
