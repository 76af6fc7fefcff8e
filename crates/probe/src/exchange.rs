//! One request and its reply, on a connection of their own.

use std::future::pending;

use bytes::Bytes;
use ferrolet_backend::{Duplex, error_chain};
use http::{HeaderMap, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, client::conn};
use hyper_util::rt::{TokioExecutor, TokioIo};

use crate::{Fault, MAX_OUTPUT};

pub(crate) struct Reply {
    pub status: StatusCode,
    /// The headers, then any trailers.
    pub headers: HeaderMap,
    /// At most [`MAX_OUTPUT`] bytes.
    pub body: Vec<u8>,
}

pub(crate) async fn http1(stream: Box<dyn Duplex>, request: Request<Full<Bytes>>) -> Result<Reply, Fault> {
    let handshake = conn::http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.map_err(broken)?;
    read(sender.send_request(request), connection).await
}

pub(crate) async fn http2(stream: Box<dyn Duplex>, request: Request<Full<Bytes>>) -> Result<Reply, Fault> {
    let handshake = conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.map_err(broken)?;
    read(sender.send_request(request), connection).await
}

async fn read(
    response: impl Future<Output = hyper::Result<Response<Incoming>>>,
    connection: impl Future<Output = hyper::Result<()>>,
) -> Result<Reply, Fault> {
    let drive = async {
        // The response reports whatever ends the connection.
        let _ = connection.await;
        pending().await
    };
    tokio::select! {
        reply = async { collect(response.await?).await } => reply.map_err(broken),
        never = drive => never,
    }
}

async fn collect(response: Response<Incoming>) -> hyper::Result<Reply> {
    let (head, mut frames) = response.into_parts();
    let mut reply = Reply { status: head.status, headers: head.headers, body: Vec::new() };
    while reply.body.len() < MAX_OUTPUT
        && let Some(frame) = frames.frame().await
    {
        match frame?.into_data() {
            Ok(data) => reply.body.extend(data.iter().take(MAX_OUTPUT - reply.body.len())),
            Err(frame) => reply.headers.extend(frame.into_trailers().unwrap_or_default()),
        }
    }
    Ok(reply)
}

fn broken(error: hyper::Error) -> Fault {
    Fault::Container(error_chain(&error))
}
