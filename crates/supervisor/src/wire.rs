//! Messages between the agent and its helpers: a length, then JSON, with any descriptors riding along.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::{UnixListener, UnixStream as BlockingStream},
    },
    path::{Path, PathBuf},
};

use ferrolet_storage::{descriptor_path, if_present};
use rustix::{
    fs::{Mode, OFlags},
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
        recvmsg, sendmsg,
    },
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{io::Interest, net::UnixStream};

/// Above what the largest environment that Linux runs takes as JSON.
const LONGEST_MESSAGE: usize = 32 << 20;
const MOST_DESCRIPTORS: usize = 3;
const HEADER: usize = size_of::<u32>();

/// Sends one message.
pub async fn send(socket: &UnixStream, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut outgoing = Outgoing::new(message, fds)?;
    socket.async_io(Interest::WRITABLE, || outgoing.finish(socket.as_fd())).await
}

/// Receives one message.
pub async fn receive<T: DeserializeOwned>(socket: &UnixStream) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut incoming = Incoming::default();
    socket.async_io(Interest::READABLE, || incoming.finish(socket.as_fd())).await?;
    incoming.decode()
}

/// As [`send`], on a socket that blocks.
pub fn send_blocking(socket: BorrowedFd<'_>, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    Outgoing::new(message, fds)?.finish(socket)
}

/// As [`receive`], on a socket that blocks.
pub fn receive_blocking<T: DeserializeOwned>(socket: BorrowedFd<'_>) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut incoming = Incoming::default();
    incoming.finish(socket)?;
    incoming.decode()
}

/// Resolves when a peer that has no more to say hangs up.
pub async fn closed(socket: &UnixStream) {
    while receive::<()>(socket).await.is_ok() {}
}

/// Descriptors as a message takes them.
pub fn borrow_all(fds: &[OwnedFd]) -> Vec<BorrowedFd<'_>> {
    fds.iter().map(AsFd::as_fd).collect()
}

/// The descriptors of a message that must bring exactly `N`.
pub fn exactly<const N: usize>(fds: Vec<OwnedFd>) -> io::Result<[OwnedFd; N]> {
    fds.try_into().map_err(|fds: Vec<_>| io::Error::other(format!("got {} descriptors instead of {N}", fds.len())))
}

/// A connection to a helper, and the end that is to be the helper's input.
pub fn pair() -> io::Result<(UnixStream, OwnedFd)> {
    let (ours, theirs) = BlockingStream::pair()?;
    ours.set_nonblocking(true)?;
    Ok((UnixStream::from_std(ours)?, theirs.into()))
}

/// Listens on `name` in `dir`, in the place of any socket that a dead process left.
pub fn listen(dir: &Path, name: &str) -> io::Result<UnixListener> {
    let (_dir, address) = short_address(dir, name)?;
    if_present(std::fs::remove_file(&address))?;
    let listener = UnixListener::bind(address)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Connects to `name` in `dir`.
pub async fn connect(dir: &Path, name: &str) -> io::Result<UnixStream> {
    let (_dir, address) = short_address(dir, name)?;
    UnixStream::connect(address).await
}

/// The next client. A shortage of descriptors is waited out.
pub async fn accept(listener: &tokio::net::UnixListener) -> UnixStream {
    loop {
        match listener.accept().await {
            Ok((client, _)) => return client,
            Err(_) => tokio::time::sleep(std::time::Duration::from_millis(100)).await,
        }
    }
}

/// The descriptor that an OCI runtime has left at its console socket, in a message that is none of ours.
pub(crate) fn take_descriptor(listener: &UnixListener) -> io::Result<OwnedFd> {
    let (sender, mut incoming) = (listener.accept()?.0, Incoming::default());
    sender.set_nonblocking(true)?;
    incoming.fill(sender.as_fd(), 1)?;
    exactly(incoming.fds).map(|[descriptor]| descriptor)
}

/// A socket's path may have only 107 bytes, and the state directory's may be longer.
fn short_address(dir: &Path, name: &str) -> io::Result<(OwnedFd, PathBuf)> {
    let dir = rustix::fs::open(dir, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let address = descriptor_path(&dir).join(name);
    Ok((dir, address))
}

struct Outgoing<'a> {
    bytes: Vec<u8>,
    sent: usize,
    fds: &'a [BorrowedFd<'a>],
}

impl<'a> Outgoing<'a> {
    fn new(message: &impl Serialize, fds: &'a [BorrowedFd<'a>]) -> io::Result<Self> {
        let body = serde_json::to_vec(message)?;
        let length = u32::try_from(body.len()).ok().filter(|_| body.len() <= LONGEST_MESSAGE).ok_or_else(too_long)?;
        Ok(Self { bytes: [&length.to_le_bytes()[..], &body].concat(), sent: 0, fds })
    }

    /// Can be called again after `WouldBlock`.
    fn finish(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        while self.sent < self.bytes.len() {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            if self.sent == 0 && !self.fds.is_empty() {
                control.push(SendAncillaryMessage::ScmRights(self.fds));
            }
            self.sent += sendmsg(socket, &[IoSlice::new(&self.bytes[self.sent..])], &mut control, SendFlags::NOSIGNAL)?;
        }
        Ok(())
    }
}

#[derive(Default)]
struct Incoming {
    bytes: Vec<u8>,
    received: usize,
    fds: Vec<OwnedFd>,
}

impl Incoming {
    /// Can be called again after `WouldBlock`. It reads nothing of the next message.
    fn finish(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        self.fill(socket, HEADER)?;
        let length = self.bytes.first_chunk().map_or(0, |header| u32::from_le_bytes(*header)) as usize;
        if length > LONGEST_MESSAGE {
            return Err(too_long());
        }
        self.fill(socket, HEADER + length)
    }

    fn fill(&mut self, socket: BorrowedFd<'_>, length: usize) -> io::Result<()> {
        while self.received < length {
            self.bytes.resize(length, 0);
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let room = IoSliceMut::new(&mut self.bytes[self.received..]);
            match recvmsg(socket, &mut [room], &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes {
                0 => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the other process hung up")),
                count => self.received += count,
            }
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(fds) = message {
                    self.fds.extend(fds);
                }
            }
        }
        Ok(())
    }

    fn decode<T: DeserializeOwned>(self) -> io::Result<(T, Vec<OwnedFd>)> {
        Ok((serde_json::from_slice(&self.bytes[HEADER..])?, self.fds))
    }
}

fn too_long() -> io::Error {
    io::Error::other(format!("the message is longer than {LONGEST_MESSAGE} bytes"))
}
