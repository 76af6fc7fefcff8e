//! Ending an upgraded connection that has gone silent.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use ferrolet_backend::Duplex;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Instant, sleep},
};

use crate::reply::Session;

/// Runs a session until it ends, or nothing has been read or written for `limit`. Zero sets no limit.
pub(crate) async fn run(connection: Box<dyn Duplex>, limit: Duration, session: Session) -> io::Result<()> {
    let used = Arc::new(Mutex::new(Instant::now()));
    let silence = async {
        loop {
            let left = limit.saturating_sub(used.lock().elapsed());
            if left.is_zero() {
                break;
            }
            sleep(left).await;
        }
    };
    tokio::select! {
        ended = session(Box::new(Watched { connection, used: used.clone() })) => ended,
        () = silence, if !limit.is_zero() => Err(io::Error::new(io::ErrorKind::TimedOut, "the stream was idle")),
    }
}

struct Watched {
    connection: Box<dyn Duplex>,
    used: Arc<Mutex<Instant>>,
}

impl Watched {
    fn note<T>(&self, poll: Poll<T>) -> Poll<T> {
        if poll.is_ready() {
            *self.used.lock() = Instant::now();
        }
        poll
    }
}

impl AsyncRead for Watched {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut self.connection).poll_read(context, buffer);
        self.note(poll)
    }
}

impl AsyncWrite for Watched {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let poll = Pin::new(&mut self.connection).poll_write(context, data);
        self.note(poll)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.connection).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.connection).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncWriteExt, copy, duplex, sink};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn silence_counts_from_the_last_byte() {
        let (mut client, server) = duplex(8);
        let start = Instant::now();
        let session: Session = Box::new(|mut io| Box::pin(async move { copy(&mut io, &mut sink()).await.map(drop) }));
        let (ended, ()) = tokio::join!(run(Box::new(server), Duration::from_secs(10), session), async {
            sleep(Duration::from_secs(7)).await;
            client.write_all(b"x").await.unwrap();
        });
        assert_eq!(ended.unwrap_err().kind(), io::ErrorKind::TimedOut);
        assert_eq!(start.elapsed().as_secs(), 17);
    }
}
