//! Exec and attach: bytes between a client and a process in a container.

use std::{io, os::fd::OwnedFd, path::Path, time::Duration};

use ferrolet_backend::{Error, Result, RunOutcome, Stdio, TerminalSize, async_trait};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::UnixStream,
    sync::mpsc,
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use crate::{
    Input, Supervisor,
    pipe::{CHUNK, Output, Pipe, resize},
    unreachable, wire,
};

/// A client sends its size right after it has connected, and a shell reads it right after it has started.
const FIRST_SIZE_TIME: Duration = Duration::from_millis(100);
/// The most that is kept of each stream of a probe or hook.
const MOST_CAPTURED: usize = 1 << 20;

type Reader = Box<dyn AsyncRead + Send + Unpin>;
type Writer = Box<dyn AsyncWrite + Send + Unpin>;

/// A command to run in a container.
#[derive(Serialize, Deserialize)]
pub struct Exec {
    /// Its words.
    pub command: Vec<String>,
    /// The width and height of its terminal, if it is to have one.
    pub terminal: Option<(u16, u16)>,
}

/// A container in which commands can run.
#[async_trait]
pub trait Executor: Sync {
    /// Starts one.
    async fn start(&self, exec: Exec) -> io::Result<Execution>;
}

/// A command that runs in a container until it exits or this is dropped.
pub struct Execution {
    connection: UnixStream,
    ends: Vec<OwnedFd>,
    code_at_hang_up: Option<i32>,
}

impl Execution {
    /// Reads the answer of whoever was asked to start a command. If that process never goes without killing the
    /// command, `code_at_hang_up` is the command's code then.
    pub async fn answered(connection: UnixStream, code_at_hang_up: Option<i32>) -> io::Result<Self> {
        let (answer, ends) = wire::receive::<Result<(), String>>(&connection).await?;
        answer.map(|()| Self { connection, ends, code_at_hang_up }).map_err(io::Error::other)
    }

    async fn wait(&self, exited: &CancellationToken) -> io::Result<i32> {
        let _on_exit = exited.drop_guard_ref();
        match wire::receive(&self.connection).await {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => self.code_at_hang_up.ok_or(error),
            answer => Ok(answer?.0),
        }
    }
}

/// Runs a command for a client, and gives its exit code.
pub async fn exec(container: &dyn Executor, command: &[String], mut stdio: Stdio) -> Result<i32> {
    let mut terminal = None;
    if let Some(sizes) = &mut stdio.terminal {
        let first = timeout(FIRST_SIZE_TIME, sizes.recv()).await.ok().flatten();
        terminal = Some(first.map_or((0, 0), |size| (size.width, size.height)));
    }
    let mut execution = container.start(Exec { command: command.into(), terminal }).await?;
    let mut ends = std::mem::take(&mut execution.ends).into_iter();
    let (input, exited) = (ends.next(), CancellationToken::new());
    let resizing = follow_sizes(
        input.as_ref().map(OwnedFd::try_clone).filter(|_| terminal.is_some()).transpose()?,
        stdio.terminal,
    );
    let feeding = async {
        feed(stdio.stdin, input).await;
        std::future::pending().await
    };
    let running = async {
        let (output, errors) =
            (deliver(ends.next(), stdio.stdout, &exited), deliver(ends.next(), stdio.stderr, &exited));
        Ok(tokio::try_join!(execution.wait(&exited), output, errors)?.0)
    };
    tokio::select! {
        code = running => code,
        never = feeding => never,
        never = resizing => never,
    }
}

/// Runs a command with no input, and keeps its output.
pub async fn capture(container: &dyn Executor, command: &[String], limit: Option<Duration>) -> Result<RunOutcome> {
    let capture = async {
        let mut execution = container.start(Exec { command: command.into(), terminal: None }).await?;
        let ([input, output, errors], exited) =
            (wire::exactly(std::mem::take(&mut execution.ends))?, CancellationToken::new());
        drop(input);
        let (code, output, errors) =
            tokio::try_join!(execution.wait(&exited), collect(output, &exited), collect(errors, &exited))?;
        Ok(RunOutcome::Exited { code, output: [output, errors].concat() })
    };
    match limit {
        Some(limit) => timeout(limit, capture).await.unwrap_or(Ok(RunOutcome::TimedOut)),
        None => capture.await,
    }
}

/// Joins a client to the container in `dir`, which has this `kind` of input.
pub async fn attach(supervisor: &Supervisor, dir: &Path, kind: Input, has_terminal: bool, stdio: Stdio) -> Result<()> {
    let types = stdio.stdin.is_some() && kind != Input::Empty;
    let (typing, ends) = supervisor.attach(dir, types).await.map_err(unreachable)?;
    let mut ends = ends.into_iter();
    let (Some(output), errors, input) = (ends.next(), ends.next(), ends.next()) else {
        return Err(Error::failed("the container is not running"));
    };
    let terminal = input.as_ref().filter(|_| has_terminal).map(OwnedFd::try_clone).transpose()?;
    let feeding = async {
        if types {
            feed(stdio.stdin, input).await;
            drop(typing);
            if kind != Input::Once {
                // The client has detached, and the container goes on.
                return Ok(());
            }
        }
        std::future::pending().await
    };
    // The supervisor closes both streams once the container has exited.
    let never = CancellationToken::new();
    let printing =
        async { tokio::try_join!(deliver(Some(output), stdio.stdout, &never), deliver(errors, stdio.stderr, &never)) };
    tokio::select! {
        printed = printing => Ok(printed.map(drop)?),
        detached = feeding => detached,
        never = follow_sizes(terminal, stdio.terminal) => never,
    }
}

/// Copies until either side ends, which is no error: a process need not read its input.
async fn feed(from: Option<Reader>, to: Option<OwnedFd>) {
    let (Some(mut from), Some(Ok(to))) = (from, to.map(Pipe::new)) else { return };
    let mut buffer = Vec::with_capacity(CHUNK);
    while matches!(from.read_buf(&mut buffer).await, Ok(1..)) && to.write_all(&buffer).await.is_ok() {
        buffer.clear();
    }
}

/// Output that the client did not ask for is read too, so that the process does not stall.
async fn deliver(from: Option<OwnedFd>, mut to: Option<Writer>, exited: &CancellationToken) -> io::Result<()> {
    let Some(mut from) = from.map(|fd| Output::new(fd, exited)).transpose()? else { return Ok(()) };
    while let Some(chunk) = from.next().await {
        if let Some(to) = &mut to {
            to.write_all(&chunk).await?;
            to.flush().await?;
        }
    }
    Ok(())
}

async fn collect(from: OwnedFd, exited: &CancellationToken) -> io::Result<Vec<u8>> {
    let (mut from, mut kept) = (Output::new(from, exited)?, Vec::new());
    while let Some(chunk) = from.next().await {
        kept.extend_from_slice(&chunk[..chunk.len().min(MOST_CAPTURED - kept.len())]);
    }
    Ok(kept)
}

/// Never returns. A terminal that has gone needs no size.
async fn follow_sizes<T>(terminal: Option<OwnedFd>, sizes: Option<mpsc::Receiver<TerminalSize>>) -> T {
    if let (Some(terminal), Some(mut sizes)) = (terminal, sizes) {
        while sizes.recv().await.is_some_and(|size| resize(&terminal, size).is_ok()) {}
    }
    std::future::pending().await
}
