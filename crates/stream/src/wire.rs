//! What both transports come down to: numbered streams of bytes on one connection.

use std::{
    io,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use ferrolet_backend::Duplex;
use futures_util::{Sink, SinkExt, stream::BoxStream};
use tokio::{
    io::{AsyncWrite, AsyncWriteExt, DuplexStream},
    sync::mpsc,
    time::sleep,
};
use tokio_util::sync::PollSender;

use crate::{handshake::Transport, spdy, websocket};

/// How long a SPDY client may take to open the streams that belong together.
pub(crate) const CREATION_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a client may take to hang up after the last output. Closing first, with its pings unread, would reset the
/// connection and lose the output that is still on its way.
pub(crate) const HANG_UP_TIMEOUT: Duration = Duration::from_secs(60);
/// The most data that is sent in one frame.
pub(crate) const CHUNK: usize = 64 * 1024;
/// How much of a stream's input may wait for its reader before the connection is no longer read.
const INPUT_BUFFER: usize = 2 * CHUNK;
/// How many messages may wait to be sent.
const QUEUE: usize = 4;
const STALL_PING_PERIOD: Duration = Duration::from_secs(5);

/// A SPDY stream's id, or a WebSocket channel's number.
pub(crate) type StreamId = u32;

/// What a SPDY client says of a stream that it opens.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct StreamHeaders {
    pub stream_type: String,
    pub port: String,
    pub request_id: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Incoming {
    Open(StreamId, StreamHeaders),
    Data(StreamId, Bytes),
    /// The client will write no more.
    End(StreamId),
    /// The client will neither write nor read.
    Reset(StreamId),
    Ping(u32),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Outgoing {
    Accept(StreamId),
    Refuse(StreamId),
    Data(StreamId, Bytes),
    End(StreamId),
    Ping(u32),
    /// The session is over.
    Goodbye,
}

/// Ends when the client hangs up.
pub(crate) type Reader = BoxStream<'static, io::Result<Incoming>>;
pub(crate) type Writer = Pin<Box<dyn Sink<Outgoing, Error = io::Error> + Send>>;
pub(crate) type Queue = mpsc::Sender<Outgoing>;

pub(crate) async fn open(connection: Box<dyn Duplex>, transport: Transport) -> (Reader, Writer) {
    match transport {
        Transport::Spdy => spdy::open(connection),
        Transport::WebSocket { base64 } => websocket::open(connection, base64).await,
    }
}

pub(crate) fn queue() -> (Queue, mpsc::Receiver<Outgoing>) {
    mpsc::channel(QUEUE)
}

/// The two ends of a stream's input. Dropping either closes it.
pub(crate) fn input_pipe() -> (DuplexStream, DuplexStream) {
    tokio::io::duplex(INPUT_BUFFER)
}

/// Queues a message. The queue closes only with the session, and then nobody is left to tell.
pub(crate) async fn send(queue: &Queue, message: Outgoing) {
    let _ = queue.send(message).await;
}

/// Sends what is queued, up to and including [`Outgoing::Goodbye`]. `address` gives a queued stream's id on the wire.
pub(crate) async fn transmit(
    queued: &mut mpsc::Receiver<Outgoing>,
    writer: &mut Writer,
    address: &(dyn Fn(StreamId) -> StreamId + Sync),
) -> io::Result<()> {
    let mut batch = Vec::new();
    while queued.recv_many(&mut batch, QUEUE).await > 0 {
        for message in batch.drain(..) {
            match message {
                Outgoing::Goodbye => {
                    queued.close();
                    return writer.send(message).await;
                }
                Outgoing::Data(stream, data) => writer.feed(Outgoing::Data(address(stream), data)).await?,
                Outgoing::End(stream) => writer.feed(Outgoing::End(address(stream))).await?,
                _ => writer.feed(message).await?,
            }
        }
        writer.flush().await?;
    }
    Ok(())
}

/// Hands input to a stream's reader, or drops it if that reader has gone.
///
/// While the reader is slow the connection is not read, so only a failed ping can show that the client has left.
pub(crate) async fn deliver(input: &mut Option<DuplexStream>, data: &[u8], queue: &Queue) {
    let Some(pipe) = input else { return };
    let mut write = pin!(pipe.write_all(data));
    let written = loop {
        tokio::select! {
            biased;
            written = &mut write => break written,
            // With a full queue, other writes will fail just as well.
            () = sleep(STALL_PING_PERIOD) => drop(queue.try_send(Outgoing::Ping(spdy::SERVER_PING))),
        }
    };
    if written.is_err() {
        *input = None;
    }
}

/// Writes to one stream. The session ends the stream, so a shutdown does nothing.
pub(crate) struct StreamWriter {
    stream: StreamId,
    queue: PollSender<Outgoing>,
}

impl StreamWriter {
    pub fn new(stream: StreamId, queue: &Queue) -> Self {
        Self { stream, queue: PollSender::new(queue.clone()) }
    }
}

impl AsyncWrite for StreamWriter {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let Self { stream, queue } = &mut *self;
        let data = &data[..data.len().min(CHUNK)];
        let sent = ready!(queue.poll_reserve(context))
            .and_then(|()| queue.send_item(Outgoing::Data(*stream, Bytes::copy_from_slice(data))));
        Poll::Ready(sent.map(|()| data.len()).map_err(|_| io::ErrorKind::BrokenPipe.into()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

pub(crate) fn protocol_error(problem: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem.into())
}
