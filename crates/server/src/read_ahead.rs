//! Large reads beneath TLS. rustls asks for 4 KiB at a time, which would be a system call each.

use std::{
    io::{self, IoSlice},
    pin::{Pin, pin},
    task::{Context, Poll, ready},
};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

const BUFFER: usize = 64 * 1024;

/// It has a buffer only while the peer sends faster than it is read, so a quiet connection costs no memory.
pub(crate) struct ReadAhead<T> {
    socket: T,
    ahead: Option<BytesMut>,
}

impl<T> ReadAhead<T> {
    pub fn new(socket: T) -> Self {
        Self { socket, ahead: None }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for ReadAhead<T> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, wanted: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let Some(mut ahead) = this.ahead.take() else {
            ready!(Pin::new(&mut this.socket).poll_read(context, wanted))?;
            this.ahead = (wanted.remaining() == 0).then(BytesMut::new);
            return Poll::Ready(Ok(()));
        };
        if ahead.is_empty() {
            ahead.reserve(BUFFER);
            ready!(pin!(this.socket.read_buf(&mut ahead)).poll(context))?;
        }
        let length = ahead.len().min(wanted.remaining());
        wanted.put_slice(&ahead[..length]);
        ahead.advance(length);
        this.ahead = Some(ahead);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for ReadAhead<T> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(context, data)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::io::{AsyncWriteExt, duplex};

    use super::*;

    #[tokio::test]
    async fn a_flood_is_read_ahead_and_a_pause_frees_the_buffer() {
        let (mut peer, socket) = duplex(4 * BUFFER);
        let sent: Vec<_> = (0..=250).cycle().take(3 * BUFFER).collect();
        peer.write_all(&sent).await.unwrap();
        let (mut reader, mut received) = (ReadAhead::new(socket), vec![0; sent.len()]);
        let mut most_ahead = 0;
        for piece in received.chunks_mut(4096) {
            reader.read_exact(piece).await.unwrap();
            most_ahead = most_ahead.max(reader.ahead.as_ref().map_or(0, BytesMut::len));
        }
        assert!(received == sent);
        assert_eq!(most_ahead, BUFFER - 4096);
        assert!(reader.read_u8().now_or_never().is_none());
        assert!(reader.ahead.is_none());
    }
}
