//! One port-forward session. Each connection to the pod has a stream for data and one for an error.

use std::{io, pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use ferrolet_backend::{Duplex, NodeBackend, PodExt, api::Pod};
use futures_util::{SinkExt, TryStreamExt};
use tokio::{
    io::{DuplexStream, split},
    sync::oneshot,
    task::{self, JoinSet},
    time::timeout,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    Handshake,
    copy::{LINGER, copy},
    wire::{
        self, CREATION_TIMEOUT, HANG_UP_TIMEOUT, Incoming, Outgoing, Queue, Reader, StreamHeaders, StreamId,
        StreamWriter,
    },
};

/// How many connections one session may have at once.
pub(crate) const MAX_CONNECTIONS: usize = 1024;

/// Connects a client to ports of a pod. `ports` are those of a request that [needs them](Handshake::needs_ports).
pub async fn forward_ports(
    handshake: &Handshake,
    connection: Box<dyn Duplex>,
    backend: Arc<dyn NodeBackend>,
    pod: Arc<Pod>,
    ports: &[u16],
) -> io::Result<()> {
    let (mut reader, mut writer) = wire::open(connection, handshake.transport).await;
    let (queue, mut queued) = wire::queue();
    let fixed = handshake.needs_ports();
    // A WebSocket client cannot say that it has finished with one connection, so there is nothing to wait for.
    let linger = if fixed { Duration::ZERO } else { LINGER };
    let target = Target { backend, pod, queue, linger };
    let mut session = Session { target, fixed, pairs: Vec::new(), tasks: JoinSet::new() };
    if fixed {
        for (data, &port) in (0..).step_by(2).zip(ports) {
            let error = data + 1;
            for channel in [data, error] {
                writer.feed(Outgoing::Data(channel, Bytes::copy_from_slice(&port.to_le_bytes()))).await?;
            }
            let pair = session.add(String::new(), data);
            (pair.data, pair.error) = (Some((data, port)), Some(error));
            pair.start_if_complete();
        }
        writer.flush().await?;
    }
    let ended = {
        let mut receive = pin!(session.receive_all(&mut reader));
        tokio::select! {
            left = &mut receive => left,
            sent = wire::transmit(&mut queued, &mut writer, &|stream| stream) => match sent {
                Ok(()) => timeout(HANG_UP_TIMEOUT, receive).await.unwrap_or(Ok(())),
                Err(error) => Err(error),
            },
        }
    };
    // The pod still gets what the client sent last.
    drop((queued, reader, writer, session.pairs));
    while session.tasks.join_next().await.is_some() {}
    ended
}

struct Session {
    target: Target,
    /// The connections were all named in the request, and the session ends with the last.
    fixed: bool,
    pairs: Vec<Pair>,
    tasks: JoinSet<()>,
}

/// The session's hold on one connection.
struct Pair {
    task: task::Id,
    request_id: String,
    data: Option<(StreamId, u16)>,
    error: Option<StreamId>,
    /// Present until both streams are open.
    start: Option<oneshot::Sender<Streams>>,
    input: Option<DuplexStream>,
    /// Dropped when the client no longer reads.
    wanted: Option<DropGuard>,
}

#[derive(Clone, Copy)]
struct Streams {
    data: StreamId,
    error: StreamId,
    port: u16,
}

impl Pair {
    fn start_if_complete(&mut self) {
        if let (Some((data, port)), Some(error)) = (self.data, self.error)
            && let Some(start) = self.start.take()
        {
            // The task is gone only if it has just given up waiting, which it has told the client.
            let _ = start.send(Streams { data, error, port });
        }
    }
}

impl Session {
    async fn receive_all(&mut self, reader: &mut Reader) -> io::Result<()> {
        loop {
            tokio::select! {
                biased;
                Some(done) = self.tasks.join_next_with_id() => {
                    let task = done.map_or_else(|panic| panic.id(), |(task, ())| task);
                    self.pairs.retain(|pair| pair.task != task);
                    if self.fixed && self.pairs.is_empty() {
                        wire::send(&self.target.queue, Outgoing::Goodbye).await;
                    }
                }
                message = reader.try_next() => match message? {
                    Some(message) => self.receive(message).await,
                    None => return Ok(()),
                },
            }
        }
    }

    async fn receive(&mut self, message: Incoming) {
        match message {
            Incoming::Open(stream, headers) => self.open(stream, headers).await,
            Incoming::Ping(id) => wire::send(&self.target.queue, Outgoing::Ping(id)).await,
            Incoming::Data(stream, _) | Incoming::End(stream) | Incoming::Reset(stream) => {
                let is_its_data = |pair: &&mut Pair| pair.data.is_some_and(|(data, _)| data == stream);
                let Some(pair) = self.pairs.iter_mut().find(is_its_data) else { return };
                match message {
                    Incoming::Data(_, data) => wire::deliver(&mut pair.input, &data, &self.target.queue).await,
                    Incoming::Reset(_) => (pair.input, pair.wanted) = (None, None),
                    _ => pair.input = None,
                }
            }
        }
    }

    async fn open(&mut self, stream: StreamId, headers: StreamHeaders) {
        let queue = self.target.queue.clone();
        match self.join(stream, headers) {
            Some(pair) => {
                wire::send(&queue, Outgoing::Accept(stream)).await;
                pair.start_if_complete();
            }
            None => wire::send(&queue, Outgoing::Refuse(stream)).await,
        }
    }

    /// Gives a new stream its place in a pair, unless its headers are bad or there is no room.
    fn join(&mut self, stream: StreamId, headers: StreamHeaders) -> Option<&mut Pair> {
        let port = headers.port.parse().ok().filter(|port| *port != 0)?;
        let is_data = match headers.stream_type.as_str() {
            "data" => true,
            "error" => false,
            _ => return None,
        };
        let mut request_id = headers.request_id;
        if request_id.is_empty() {
            // Such a client opens the data stream straight after the error stream (`httpStreamHandler.requestID`).
            request_id = if is_data { stream.wrapping_sub(2) } else { stream }.to_string();
        }
        let pair = match self.pairs.iter().position(|pair| pair.start.is_some() && pair.request_id == request_id) {
            Some(index) => &mut self.pairs[index],
            None if self.pairs.len() < MAX_CONNECTIONS => self.add(request_id, stream),
            None => return None,
        };
        match (is_data, &mut pair.data, &mut pair.error) {
            (true, data @ None, _) => *data = Some((stream, port)),
            (false, _, error @ None) => *error = Some(stream),
            _ => return None,
        }
        Some(pair)
    }

    fn add(&mut self, request_id: String, first: StreamId) -> &mut Pair {
        let (start, started) = oneshot::channel();
        let (input, for_pod) = wire::input_pipe();
        let unwanted = CancellationToken::new();
        let wanted = Some(unwanted.clone().drop_guard());
        let target = self.target.clone();
        let task = self.tasks.spawn(async move {
            match timeout(CREATION_TIMEOUT, started).await {
                Ok(Ok(streams)) => target.forward(streams, for_pod, &unwanted).await,
                _ => wire::send(&target.queue, Outgoing::Refuse(first)).await,
            }
        });
        let (task, start, input) = (task.id(), Some(start), Some(input));
        self.pairs.push_mut(Pair { task, request_id, data: None, error: None, start, input, wanted })
    }
}

/// What each connection's task needs.
#[derive(Clone)]
struct Target {
    backend: Arc<dyn NodeBackend>,
    pod: Arc<Pod>,
    queue: Queue,
    /// How long the client may go on writing after the pod has finished.
    linger: Duration,
}

impl Target {
    async fn forward(&self, streams: Streams, mut input: DuplexStream, unwanted: &CancellationToken) {
        let Streams { data, error, port } = streams;
        let end = async {
            wire::send(&self.queue, Outgoing::End(data)).await;
            wire::send(&self.queue, Outgoing::End(error)).await;
        };
        let abandoned = async {
            unwanted.cancelled().await;
            tokio::time::sleep(LINGER).await;
        };
        let connected = tokio::select! {
            connected = self.backend.port_forward(&self.pod, port) => connected,
            () = abandoned => return end.await,
        };
        let (mut from_pod, mut to_pod) = match connected {
            Ok(connection) => split(connection),
            Err(cause) => {
                drop(input);
                let message = format!("error forwarding port {port} to pod {}: {cause}", self.pod.to_ref());
                wire::send(&self.queue, Outgoing::Data(error, message.into())).await;
                return end.await;
            }
        };
        // Later errors only end this connection. kubectl answers any report by dropping all the others.
        let mut send = pin!(async move { drop(copy(&mut input, &mut to_pod).await) });
        let mut receive = pin!(async {
            unwanted.run_until_cancelled(copy(&mut from_pod, &mut StreamWriter::new(data, &self.queue))).await;
            end.await;
        });
        tokio::select! {
            () = &mut send => receive.await,
            () = &mut receive => timeout(self.linger, send).await.unwrap_or(()),
        }
    }
}
