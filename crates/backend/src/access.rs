//! The values that carry logs, exec, attach and port-forward between a client and a backend.

use std::{io, pin::Pin, sync::Arc};

use bytes::Bytes;
use futures_util::Stream;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::mpsc,
};

use crate::{ContainerId, Timestamp, api::Pod};

/// A body that is sent as it is produced.
pub type ByteStream = Pin<Box<dyn Stream<Item = io::Result<Bytes>> + Send>>;

/// A stream of bytes that are all at hand.
pub fn byte_stream(bytes: impl Into<Bytes>) -> ByteStream {
    Box::pin(futures_util::stream::iter([Ok(bytes.into())]))
}

/// A connection in both directions.
pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// The container that a client named.
#[derive(Debug, Clone)]
pub struct ContainerTarget {
    /// The pod, with its latest status.
    pub pod: Arc<Pod>,
    /// The container's name in the pod.
    pub name: String,
    /// The run that is meant; for `previous` logs, the one before the latest. Empty if the backend names no runs.
    pub id: ContainerId,
}

/// Which part of a log is wanted.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct LogOptions {
    /// Go on until the container has exited and its output is drained.
    pub follow: bool,
    /// The run before the latest.
    pub previous: bool,
    /// Begin each line with its time.
    pub timestamps: bool,
    /// Leave out earlier lines.
    pub since: Option<Timestamp>,
    /// Begin this many lines before the end.
    pub tail_lines: Option<u64>,
    /// The client reads no more than this.
    pub limit_bytes: Option<u64>,
}

/// The size of a terminal, in characters.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TerminalSize {
    /// Columns.
    pub width: u16,
    /// Rows.
    pub height: u16,
}

/// The streams that a client asked for.
#[derive(Default)]
pub struct Stdio {
    /// What the client types.
    pub stdin: Option<Box<dyn AsyncRead + Send + Unpin>>,
    /// Output, which under a terminal includes errors.
    pub stdout: Option<Box<dyn AsyncWrite + Send + Unpin>>,
    /// Errors.
    pub stderr: Option<Box<dyn AsyncWrite + Send + Unpin>>,
    /// Present if the client wants a terminal. It yields each size that the client's window takes.
    pub terminal: Option<mpsc::Receiver<TerminalSize>>,
}

/// Which streams a client asked for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct StreamChoice {
    /// Input.
    pub stdin: bool,
    /// Output.
    pub stdout: bool,
    /// Errors.
    pub stderr: bool,
    /// A terminal.
    pub tty: bool,
}

/// A streaming request that the backend's own server will take.
#[derive(Debug, Clone, Copy)]
pub enum Relay<'a> {
    /// Run this command.
    Exec(&'a ContainerTarget, &'a [String], StreamChoice),
    /// Join the container's own streams.
    Attach(&'a ContainerTarget, StreamChoice),
    /// Reach these ports. A SPDY client names its ports later, so the list may be empty.
    PortForward(&'a Pod, &'a [u16]),
}
