//! One exec or attach session.

use std::{convert::Infallible, future::pending, io, pin::pin, time::Duration};

use bytes::Bytes;
use ferrolet_backend::{Duplex, Result, Stdio, StreamChoice, TerminalSize};
use futures_util::{SinkExt, TryStreamExt, future::BoxFuture};
use tokio::{
    io::{AsyncWrite, DuplexStream},
    sync::{mpsc, watch},
    time::timeout,
};

use crate::{
    Handshake,
    handshake::Transport,
    status,
    terminal::SizeReader,
    wire::{
        self, CREATION_TIMEOUT, HANG_UP_TIMEOUT, Incoming, Outgoing, Queue, Reader, StreamId, StreamWriter, Writer,
    },
};

/// How long a command may go on after its client has left, to take in the input that was sent last.
const PARTING_GRACE: Duration = Duration::from_secs(1);
/// A SPDY client opens a resize stream from this version on.
const FIRST_VERSION_WITH_RESIZE: u8 = 3;

// WebSocket's channel numbers, which index `STREAM_TYPES`. Queued output is addressed by these on either transport.
const STDIN: StreamId = 0;
const STDOUT: StreamId = 1;
const STDERR: StreamId = 2;
const ERROR: StreamId = 3;
const RESIZE: StreamId = 4;
const STREAM_TYPES: [&str; 5] = ["stdin", "stdout", "stderr", "error", "resize"];

/// The client's side of a command's [`Stdio`].
pub struct Command {
    transport: Transport,
    version: u8,
    /// For each channel, whether the client uses it.
    wanted: [bool; 5],
    input: Input,
    queued: mpsc::Receiver<Outgoing>,
    terminal: mpsc::Sender<TerminalSize>,
}

impl Command {
    /// Makes the streams that the client chose. They can be used at once, and wait until the session is served.
    pub fn new(handshake: &Handshake, choice: StreamChoice) -> (Self, Stdio) {
        let (queue, queued) = wire::queue();
        let (stdin_writer, stdin) = wire::input_pipe();
        let (terminal, sizes) = mpsc::channel(1);
        let output = |channel| Box::new(StreamWriter::new(channel, &queue)) as Box<dyn AsyncWrite + Send + Unpin>;
        let stdio = Stdio {
            stdin: choice.stdin.then(|| Box::new(stdin) as _),
            stdout: choice.stdout.then(|| output(STDOUT)),
            stderr: choice.stderr.then(|| output(STDERR)),
            terminal: choice.tty.then_some(sizes),
        };
        let Handshake { transport, version, .. } = *handshake;
        let resize = choice.tty && version >= FIRST_VERSION_WITH_RESIZE;
        let wanted = [choice.stdin, choice.stdout, choice.stderr, true, resize];
        let input = Input {
            ids: if transport == Transport::Spdy {
                [None; 5]
            } else {
                [STDIN, STDOUT, STDERR, ERROR, RESIZE].map(Some)
            },
            stdin: Some(stdin_writer),
            sizes: SizeReader::default(),
            size: watch::Sender::new(TerminalSize { width: 0, height: 0 }),
            queue,
        };
        (Self { transport, version, wanted, input, queued, terminal }, stdio)
    }

    /// Runs `work`, which uses the streams and gives an exit code, and reports its end to the client. If the client
    /// leaves first, the input is closed and `work` is dropped a moment later.
    pub async fn serve(mut self, connection: Box<dyn Duplex>, work: BoxFuture<'_, Result<i32>>) -> io::Result<()> {
        let (mut reader, mut writer) = wire::open(connection, self.transport).await;
        let latest_size = self.input.size.subscribe();
        timeout(CREATION_TIMEOUT, self.begin(&mut reader, &mut writer))
            .await
            .map_err(|_| io::Error::new(io::ErrorKind::TimedOut, "the client did not open its streams"))??;

        let Self { version, wanted, mut input, mut queued, terminal, .. } = self;
        let (ids, queue) = (input.ids, input.queue.clone());
        let mut run = pin!(async {
            let outcome = tokio::select! {
                outcome = work => outcome,
                never = pass_sizes(latest_size, terminal) => match never {},
            };
            let report = status::report(&outcome, version);
            if !report.is_empty() {
                wire::send(&queue, Outgoing::Data(ERROR, report.into())).await;
            }
            for channel in outputs(wanted) {
                wire::send(&queue, Outgoing::End(channel)).await;
            }
            wire::send(&queue, Outgoing::Goodbye).await;
        });
        let mut finished = false;
        let ended = {
            let address = |channel| ids[channel as usize].unwrap_or_default();
            let mut receive = pin!(input.receive_all(&mut reader));
            let mut transmit = pin!(wire::transmit(&mut queued, &mut writer, &address));
            loop {
                tokio::select! {
                    biased;
                    left = &mut receive => break left,
                    () = &mut run, if !finished => finished = true,
                    sent = &mut transmit => break match sent {
                        Ok(()) => timeout(HANG_UP_TIMEOUT, receive).await.unwrap_or(Ok(())),
                        Err(error) => Err(error),
                    },
                }
            }
        };
        if finished {
            // How a client hangs up once it has its answer is of no interest.
            return Ok(());
        }
        drop((input, reader, writer));
        let discard = async { while queued.recv().await.is_some_and(|message| message != Outgoing::Goodbye) {} };
        let _ = timeout(PARTING_GRACE, async { tokio::join!(run, discard) }).await;
        ended
    }

    async fn begin(&mut self, reader: &mut Reader, writer: &mut Writer) -> io::Result<()> {
        if self.transport != Transport::Spdy {
            // Clients take an empty message on the first output as the sign that the session has begun.
            return writer.send(Outgoing::Data(outputs(self.wanted).next().unwrap_or(ERROR), Bytes::new())).await;
        }
        while self.wanted.iter().zip(self.input.ids).any(|(wanted, id)| *wanted && id.is_none()) {
            match reader.try_next().await?.ok_or(io::ErrorKind::UnexpectedEof)? {
                Incoming::Open(stream, headers) => {
                    let channel = STREAM_TYPES.iter().position(|name| *name == headers.stream_type);
                    match channel.map(|channel| &mut self.input.ids[channel]) {
                        Some(id @ None) => {
                            *id = Some(stream);
                            writer.send(Outgoing::Accept(stream)).await?;
                        }
                        _ => writer.send(Outgoing::Refuse(stream)).await?,
                    }
                }
                Incoming::Ping(id) => writer.send(Outgoing::Ping(id)).await?,
                message => self.input.receive(message).await?,
            }
        }
        Ok(())
    }
}

fn outputs(wanted: [bool; 5]) -> impl Iterator<Item = StreamId> {
    [STDOUT, STDERR, ERROR].into_iter().filter(move |channel| wanted[*channel as usize])
}

/// A backend that is slow to take sizes misses some, but never the last, and never holds up the input.
async fn pass_sizes(mut latest: watch::Receiver<TerminalSize>, terminal: mpsc::Sender<TerminalSize>) -> Infallible {
    while latest.changed().await.is_ok()
        && let Ok(slot) = terminal.reserve().await
    {
        slot.send(*latest.borrow_and_update());
    }
    pending().await
}

/// Where the client's messages go.
struct Input {
    /// Each channel's id on the wire.
    ids: [Option<StreamId>; 5],
    stdin: Option<DuplexStream>,
    sizes: SizeReader,
    size: watch::Sender<TerminalSize>,
    queue: Queue,
}

impl Input {
    async fn receive_all(&mut self, reader: &mut Reader) -> io::Result<()> {
        while let Some(message) = reader.try_next().await? {
            self.receive(message).await?;
        }
        Ok(())
    }

    async fn receive(&mut self, message: Incoming) -> io::Result<()> {
        let ids = self.ids;
        let is = |channel: StreamId, stream| ids[channel as usize] == Some(stream);
        match message {
            Incoming::Data(stream, data) if is(STDIN, stream) => {
                wire::deliver(&mut self.stdin, &data, &self.queue).await;
            }
            Incoming::Data(stream, data) if is(RESIZE, stream) => {
                if let Some(size) = self.sizes.read(&data)? {
                    self.size.send_replace(size);
                }
            }
            Incoming::End(stream) | Incoming::Reset(stream) if is(STDIN, stream) => self.stdin = None,
            Incoming::Open(stream, _) => wire::send(&self.queue, Outgoing::Refuse(stream)).await,
            Incoming::Ping(id) => wire::send(&self.queue, Outgoing::Ping(id)).await,
            Incoming::Data(..) | Incoming::End(_) | Incoming::Reset(_) => {}
        }
        Ok(())
    }
}
