//! Answers calls. A method takes one request, and answers with one message or a stream of them.

use std::{convert::Infallible, io, sync::Arc, time::Duration};

use bytes::{BufMut, Bytes, BytesMut};
use futures_util::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use http::{HeaderMap, HeaderValue, Request, Response, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::{
    body::{Frame, Incoming},
    server::conn::http2,
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::{
    net::{UnixListener, UnixStream},
    task::JoinSet,
};
use tonic::Status;

use crate::{Call, LARGEST_MESSAGE, authority};

const MOST_CONNECTIONS: usize = 256;

type Messages = BoxStream<'static, Result<Vec<u8>, Status>>;
type Method = Box<dyn Fn(Bytes) -> Messages + Send + Sync>;
type Body = StreamBody<BoxStream<'static, Result<Frame<Bytes>, Infallible>>>;

/// The methods of a server.
#[derive(Default)]
pub struct Router {
    methods: Vec<(&'static str, Method)>,
    aliases: Vec<(&'static str, &'static str)>,
}

impl Router {
    /// Adds a method with one answer. Its work is dropped if the client goes away.
    pub fn unary<C: Call + Default, F>(self, answer: impl Fn(C) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<C::Answer, Status>> + Send + 'static,
    {
        self.streaming(move |request| stream::once(answer(request)))
    }

    /// Adds a method whose answer is a stream.
    pub fn streaming<C: Call + Default, S>(self, answer: impl Fn(C) -> S + Send + Sync + 'static) -> Self
    where
        S: Stream<Item = Result<C::Answer, Status>> + Send + 'static,
    {
        self.encoded(C::PATH, move |request| match C::decode(request) {
            Ok(request) => answer(request).map(|answer| Ok(answer?.encode_to_vec())).boxed(),
            Err(error) => refusal(Status::invalid_argument(error.to_string())),
        })
    }

    /// Adds a method that takes and gives encoded messages.
    pub fn encoded(mut self, path: &'static str, answer: impl Fn(Bytes) -> Messages + Send + Sync + 'static) -> Self {
        self.methods.push((path, Box::new(answer)));
        self
    }

    /// Answers calls of `alias` with the method at `path`, as for an older version of its service.
    pub fn alias(mut self, alias: &'static str, path: &'static str) -> Self {
        self.aliases.push((alias, path));
        self
    }

    /// Serves for ever. Dropping the future closes every connection.
    pub async fn serve(self, listener: UnixListener) {
        let (router, mut connections) = (Arc::new(self), JoinSet::new());
        loop {
            tokio::select! {
                accepted = listener.accept(), if connections.len() < MOST_CONNECTIONS => match accepted {
                    Ok((stream, _)) => drop(connections.spawn(router.clone().converse(stream))),
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a gRPC connection");
                        tokio::time::sleep(Duration::from_secs(1)).await;
                    }
                },
                Some(ended) = connections.join_next() => if let Ok(Err(error)) = ended {
                    tracing::debug!(%error, "a gRPC connection failed");
                },
            }
        }
    }

    async fn converse(self: Arc<Self>, stream: UnixStream) -> io::Result<()> {
        let (input, output) = stream.into_split();
        let stream = TokioIo::new(tokio::io::join(authority::blanked(input), output));
        let service = service_fn(move |request| self.clone().answer(request));
        http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service).await.map_err(io::Error::other)
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<Body>, Infallible> {
        let messages = self.dispatch(request).await.unwrap_or_else(refusal);
        let frames = stream::unfold(Some(messages), |messages| async {
            let mut messages = messages?;
            let status = match messages.next().await {
                Some(Ok(message)) => return Some((Ok(framed(&message)), Some(messages))),
                Some(Err(status)) => status,
                None => Status::ok(""),
            };
            let mut trailers = HeaderMap::new();
            // It fails only for details, which no status here has.
            drop(status.add_header(&mut trailers));
            Some((Ok(Frame::trailers(trailers)), None))
        });
        let mut response = Response::new(StreamBody::new(frames.boxed()));
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        Ok(response)
    }

    async fn dispatch(&self, request: Request<Incoming>) -> Result<Messages, Status> {
        let (head, body) = request.into_parts();
        let body = Limited::new(body, LARGEST_MESSAGE).collect().await.map_err(Status::from_error)?.to_bytes();
        let asked = head.uri.path();
        let path = self.aliases.iter().find(|(alias, _)| *alias == asked).map_or(asked, |(_, path)| path);
        let method = self.methods.iter().find(|(known, _)| *known == path);
        let (_, method) = method.ok_or_else(|| Status::unimplemented(format!("unknown method {path}")))?;
        match body[..] {
            [0, _, _, _, _, ..] => Ok(method(body.slice(5..))),
            _ => Err(Status::invalid_argument("a request must be one message, not compressed")),
        }
    }
}

fn refusal(status: Status) -> Messages {
    stream::iter([Err(status)]).boxed()
}

fn framed(message: &[u8]) -> Frame<Bytes> {
    let mut frame = BytesMut::with_capacity(5 + message.len());
    frame.put_u8(0);
    frame.put_u32(message.len().try_into().unwrap_or(u32::MAX));
    frame.put_slice(message);
    Frame::data(frame.freeze())
}
