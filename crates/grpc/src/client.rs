//! Calls. Each has a connection of its own, so an idle plugin costs nothing and a restarted one needs no notice.

use std::{error::Error as _, fmt, marker::PhantomData, sync::Arc, time::Duration};

use bytes::{Buf, BufMut, Bytes};
use ferrolet_backend::error_chain;
use ferrolet_formats::GoDuration;
use futures_util::{FutureExt, future::BoxFuture};
use http::uri::PathAndQuery;
use prost::Message;
use tokio::time::timeout;
use tonic::{
    Code, Request, Status, Streaming,
    client::Grpc,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
    transport::{Channel, Endpoint},
};

use crate::{Call, LARGEST_MESSAGE};

/// Why a call failed.
#[derive(Debug, Clone, thiserror::Error)]
pub enum CallError {
    /// The server is down, hung or not making sense, so the outcome is unknown.
    #[error("{0}")]
    NoAnswer(String),
    /// The server said no. The words are those of Go's client, which people search for.
    #[error("rpc error: code = {code:?} desc = {message}")]
    Refused {
        /// The kind of refusal.
        code: Code,
        /// The server's words.
        message: String,
    },
}

impl CallError {
    /// Whether the server refused with this code.
    pub fn is(&self, wanted: Code) -> bool {
        matches!(self, Self::Refused { code, .. } if *code == wanted)
    }
}

impl From<CallError> for ferrolet_backend::Error {
    fn from(error: CallError) -> Self {
        Self::failed(error)
    }
}

/// The path of a server's socket.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Socket(Arc<str>);

impl fmt::Display for Socket {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl Socket {
    /// Takes a path, with or without `unix://`. Nothing is dialled yet.
    pub fn new(address: &str) -> Self {
        Self(address.strip_prefix("unix://").unwrap_or(address).into())
    }

    /// Makes a call that may take as long as `limit`.
    pub fn call<C: Call>(
        &self,
        request: C,
        limit: Duration,
    ) -> impl Future<Output = Result<C::Answer, CallError>> + use<'_, C> {
        self.call_at(C::PATH, request, limit)
    }

    /// Makes the same call under another path, as for an older version of its service.
    pub fn call_at<C: Call>(
        &self,
        path: &'static str,
        request: C,
        limit: Duration,
    ) -> impl Future<Output = Result<C::Answer, CallError>> + use<'_, C> {
        self.send(path, request.encode_to_vec(), limit).map(move |answer| self.decode(path, answer?))
    }

    /// Makes a call whose answer is a stream. Servers begin a stream with its first message, so the caller sets the limit.
    pub async fn stream<C: Call>(&self, request: C) -> Result<Answers<C>, CallError> {
        let open = async {
            let (mut grpc, path) = (ready(self.dial()?).await?, PathAndQuery::from_static(C::PATH));
            grpc.server_streaming(Request::new(request.encode_to_vec()), path, Encoded).await
        };
        let messages = open.await.map_err(|status| self.error(C::PATH, &status))?.into_inner();
        Ok(Answers { socket: self.clone(), messages, call: PhantomData })
    }

    fn send(&self, path: &'static str, message: Vec<u8>, limit: Duration) -> BoxFuture<'_, Result<Bytes, CallError>> {
        Box::pin(async move {
            let mut request = Request::new(message);
            request.set_timeout(limit);
            match timeout(limit, async { exchange(self.dial()?, path, request).await }).await {
                Ok(outcome) => outcome.map_err(|status| self.error(path, &status)),
                Err(_) => Err(self.no_answer(path, &format_args!("timed out after {}", GoDuration(limit)))),
            }
        })
    }

    fn dial(&self) -> Result<Channel, Status> {
        let endpoint = Endpoint::from_shared(format!("unix://{self}"));
        endpoint.map(|endpoint| endpoint.connect_lazy()).map_err(|error| Status::from_error(error.into()))
    }

    fn decode<A: Message + Default>(&self, path: &str, answer: Bytes) -> Result<A, CallError> {
        A::decode(answer).map_err(|error| self.no_answer(path, &error))
    }

    fn error(&self, path: &str, status: &Status) -> CallError {
        // Only a status that was made on this side has a source.
        match status.source() {
            Some(cause) => self.no_answer(path, &error_chain(cause)),
            None => CallError::Refused { code: status.code(), message: status.message().into() },
        }
    }

    fn no_answer(&self, path: &str, cause: &dyn fmt::Display) -> CallError {
        let method = path.rsplit('/').next().unwrap_or(path);
        CallError::NoAnswer(format!("no answer to {method} from {self}: {cause}"))
    }
}

/// The stream that answers a call. Dropping it ends the call.
pub struct Answers<C> {
    socket: Socket,
    messages: Streaming<Bytes>,
    call: PhantomData<C>,
}

impl<C: Call> Answers<C> {
    /// The next message, or `None` once the server has ended the stream.
    pub async fn next(&mut self) -> Result<Option<C::Answer>, CallError> {
        let message = self.messages.message().await.map_err(|status| self.socket.error(C::PATH, &status))?;
        message.map(|message| self.socket.decode(C::PATH, message)).transpose()
    }
}

/// Sends an encoded request over a channel that the caller keeps, and returns the encoded answer.
pub async fn exchange(channel: Channel, path: &'static str, request: Request<Vec<u8>>) -> Result<Bytes, Status> {
    Ok(ready(channel).await?.unary(request, PathAndQuery::from_static(path), Encoded).await?.into_inner())
}

async fn ready(channel: Channel) -> Result<Grpc<Channel>, Status> {
    let mut grpc = Grpc::new(channel).max_decoding_message_size(LARGEST_MESSAGE);
    grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
    Ok(grpc)
}

/// Carries messages that are already encoded.
struct Encoded;

impl Codec for Encoded {
    type Encode = Vec<u8>;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Encoded {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&message);
        Ok(())
    }
}

impl Decoder for Encoded {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
