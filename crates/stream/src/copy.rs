//! Copying bytes between connections.

use std::{io, pin::pin, time::Duration};

use ferrolet_backend::Duplex;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, sink, split},
    time::timeout,
};

use crate::wire::CHUNK;

/// How long input may still flow once the output has ended for good.
pub(crate) const LINGER: Duration = Duration::from_secs(5);

/// Copies until the source ends or either side fails, and then shuts the destination down.
pub(crate) async fn copy(
    from: &mut (dyn AsyncRead + Send + Unpin),
    to: &mut (dyn AsyncWrite + Send + Unpin),
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(CHUNK);
    let copied = async {
        while from.read_buf(&mut buffer).await? > 0 {
            to.write_all(&buffer).await?;
            to.flush().await?;
            buffer.clear();
        }
        Ok(())
    };
    copied.await.and(to.shutdown().await)
}

/// Joins a client to a server until both have finished. Each may stop writing and go on reading.
pub async fn splice(client: Box<dyn Duplex>, server: Box<dyn Duplex>) -> io::Result<()> {
    let (mut from_client, mut to_client) = split(client);
    let (mut from_server, mut to_server) = split(server);
    let mut input = pin!(async {
        // A server that has stopped reading may have output on its way, which a reset for unread input would destroy.
        if copy(&mut from_client, &mut to_server).await.is_err() {
            let _ = copy(&mut from_client, &mut sink()).await;
        }
    });
    let mut output = pin!(copy(&mut from_server, &mut to_client));
    tokio::select! {
        () = &mut input => output.await,
        copied = &mut output => {
            match copied {
                Ok(()) => input.await,
                Err(_) => timeout(LINGER, input).await.unwrap_or(()),
            }
            copied
        }
    }
}
