//! Sends the end of a chunked answer in a TLS record of its own.
//!
//! Go's client returns the last bytes together with the end of the body if it finds both in one record, and the API
//! server then drops those bytes from a log that it passes on over WebSocket (`messageCopy` in `wsstream`). The stock
//! kubelet speaks HTTP/2, where the two always come apart.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

const LAST_CHUNK: &[u8] = b"0\r\n\r\n";

/// Cuts a write short of the last chunk. Other bytes that look like one only take a second write.
pub(crate) struct LastChunkApart<T>(pub T);

impl<T: AsyncWrite + Unpin> AsyncWrite for LastChunkApart<T> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if let [before @ .., last] = data
            && let Some(rest) = last.strip_suffix(LAST_CHUNK)
            && !(rest.is_empty() && before.iter().all(|piece| piece.is_empty()))
        {
            return Pin::new(&mut self.0).poll_write_vectored(context, &[before, &[IoSlice::new(rest)]].concat());
        }
        Pin::new(&mut self.0).poll_write_vectored(context, data)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for LastChunkApart<T> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, into)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn the_last_chunk_shares_a_write_with_nothing() {
        let cases: [(&[&str], &str); 6] = [
            (&["2\r\n", "hi", "\r\n", "0\r\n\r\n"], "2\r\nhi\r\n"),
            (&["2\r\n", "hi", "\r\n0\r\n\r\n"], "2\r\nhi\r\n"),
            (&["2\r\nhi\r\n0\r\n\r\n"], "2\r\nhi\r\n"),
            (&["0\r\n\r\n"], "0\r\n\r\n"),
            (&["", "0\r\n\r\n"], "0\r\n\r\n"),
            (&["2\r\n", "hi", "\r\n"], "2\r\nhi\r\n"),
        ];
        for (pieces, expected) in cases {
            let slices: Vec<_> = pieces.iter().map(|piece| IoSlice::new(piece.as_bytes())).collect();
            let mut socket = LastChunkApart(Vec::new());
            assert_eq!(socket.write_vectored(&slices).await.unwrap(), expected.len(), "{pieces:?}");
            assert_eq!(socket.0, expected.as_bytes());
        }
    }
}
