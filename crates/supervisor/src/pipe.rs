//! Pipes, FIFOs and the master sides of terminals, on tokio.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use ferrolet_backend::TerminalSize;
use rustix::{
    buffer::spare_capacity,
    event::{PollFd, PollFlags, Timespec, poll},
    termios::Winsize,
};
use tokio::io::{Interest, unix::AsyncFd};
use tokio_util::sync::CancellationToken;

/// What a pipe holds by default.
pub(crate) const CHUNK: usize = 64 * 1024;
/// The most that a process without privileges can leave in a pipe.
const LARGEST_PIPE: usize = 1 << 20;

pub(crate) struct Pipe(AsyncFd<OwnedFd>);

impl Pipe {
    pub(crate) fn new(fd: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        crate::sys::register(fd, Interest::READABLE | Interest::WRITABLE).map(Self)
    }

    pub(crate) async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let mut ready = self.0.writable().await?;
            let hung_up = ready.ready().is_write_closed();
            match ready.try_io(|fd| Ok(rustix::io::write(fd, bytes)?)) {
                Ok(written) => bytes = &bytes[written?..],
                // A terminal that is full and hung up stays ready for ever.
                Err(_) if hung_up => return Err(io::ErrorKind::BrokenPipe.into()),
                Err(_) => {}
            }
        }
        Ok(())
    }

    pub(crate) fn has_reader(&self) -> bool {
        // With no events asked for, only the error of a pipe without readers is reported.
        poll(&mut [PollFd::new(&self.0, PollFlags::empty())], Some(&Timespec::default())) != Ok(1)
    }

    fn read_now(&self) -> io::Result<Vec<u8>> {
        let mut chunk = Vec::with_capacity(CHUNK);
        rustix::io::read(&self.0, spare_capacity(&mut chunk))?;
        Ok(chunk)
    }
}

impl AsFd for Pipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Gives a terminal a new size.
pub fn resize(terminal: impl AsFd, size: TerminalSize) -> io::Result<()> {
    let size = Winsize { ws_row: size.height, ws_col: size.width, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(rustix::termios::tcsetwinsize(terminal, size)?)
}

/// What one process writes. It ends with the process, though others may keep the pipe open.
pub(crate) struct Output {
    pipe: Pipe,
    exited: CancellationToken,
    left_after_exit: usize,
}

impl Output {
    pub(crate) fn new(fd: OwnedFd, exited: &CancellationToken) -> io::Result<Self> {
        Ok(Self { pipe: Pipe::new(fd)?, exited: exited.clone(), left_after_exit: LARGEST_PIPE })
    }

    /// The next chunk. A terminal reports its end as an error, so any error is the end.
    pub(crate) async fn next(&mut self) -> Option<Vec<u8>> {
        // A writer that never pauses must not keep other tasks waiting.
        tokio::task::yield_now().await;
        let chunk = tokio::select! {
            biased;
            () = self.exited.cancelled() => {
                let chunk = self.pipe.read_now().ok()?;
                self.left_after_exit = self.left_after_exit.checked_sub(chunk.len())?;
                chunk
            }
            chunk = self.pipe.0.async_io(Interest::READABLE, |_| self.pipe.read_now()) => chunk.ok()?,
        };
        (!chunk.is_empty()).then_some(chunk)
    }
}
