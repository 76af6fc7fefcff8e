//! One connection: its handshake, its requests, and the stream that it may be upgraded to.

use std::{
    convert::Infallible,
    error::Error,
    net::{IpAddr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use ferrolet_backend::{Duplex, error_chain};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use rustls::{ServerConfig, pki_types::CertificateDer};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsAcceptor;

use crate::{
    auth::Guard,
    idle,
    last_chunk::LastChunkApart,
    read_ahead::ReadAhead,
    reply::{Answer, Reply},
    routes::{Reach, Request, Routes},
    tls::Reloaded,
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the next request's headers may take, which is also how long a connection may lie idle.
const HEADER_TIMEOUT: Duration = Duration::from_secs(90);
/// The most that a request's line and headers may hold, and that is buffered of an answer.
const MAX_BUFFER: usize = 128 * 1024;
/// The most that waits encrypted for a slow client. Under rustls's 64 KiB, a full frame of a stream and its header would
/// take two writes.
const MAX_ENCRYPTED: usize = 144 * 1024;

/// Which port a connection came in by.
pub(crate) enum Door {
    Secure(Box<(Reloaded<ServerConfig>, Guard)>),
    ReadOnly,
    Healthz,
}

/// Serves a connection to its end. `known` is set by its first authorized request.
pub(crate) async fn serve(
    socket: TcpStream,
    peer: SocketAddr,
    door: Arc<Door>,
    routes: Arc<Routes>,
    known: Arc<AtomicBool>,
) {
    if let Err(error) = converse(socket, peer.ip(), &door, &routes, &known).await {
        tracing::debug!(%peer, error = error_chain(&*error), "a connection ended badly");
    }
}

async fn converse(
    socket: TcpStream,
    peer: IpAddr,
    door: &Door,
    routes: &Routes,
    known: &AtomicBool,
) -> Result<(), Box<dyn Error + Send + Sync>> {
    let (socket, chain): (Box<dyn Duplex>, _) = match door {
        Door::Secure(secure) => {
            let accept = TlsAcceptor::from(secure.0.current().await)
                .accept_with(ReadAhead::new(socket), |tls| tls.set_buffer_limit(Some(MAX_ENCRYPTED)));
            let socket = timeout(HANDSHAKE_TIMEOUT, Box::pin(accept)).await??;
            let chain = socket.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
            (Box::new(LastChunkApart(socket)), chain)
        }
        Door::ReadOnly | Door::Healthz => (Box::new(socket), Vec::new()),
    };
    let upgraded = Mutex::new(None);
    let service = service_fn(|mut request| {
        let (chain, upgraded) = (&chain, &upgraded);
        Box::pin(async move {
            let upgrade = hyper::upgrade::on(&mut request);
            let (Ok(reply) | Err(reply)) = answer(request, peer, chain, door, routes, known).await;
            let Reply { response, session } = reply;
            *upgraded.lock() = session.map(|session| (upgrade, session));
            Ok::<_, Infallible>(*response)
        })
    });
    http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .max_header_size(MAX_BUFFER)
        .max_buf_size(MAX_BUFFER)
        .title_case_headers(true)
        .serve_connection(TokioIo::new(socket), service)
        .with_upgrades()
        .await?;

    if let Some((upgrade, session)) = upgraded.into_inner() {
        idle::run(Box::new(TokioIo::new(upgrade.await?)), routes.stream_idle_timeout(), session).await?;
    }
    Ok(())
}

async fn answer(
    request: http::Request<Incoming>,
    peer: IpAddr,
    chain: &[CertificateDer<'static>],
    door: &Door,
    routes: &Routes,
    known: &AtomicBool,
) -> Answer {
    let request = Request::new(request);
    let reach = match door {
        Door::Secure(secure) => {
            secure.1.admit(peer, chain, &request).await?;
            known.store(true, Ordering::Relaxed);
            Reach::Everything
        }
        Door::ReadOnly => Reach::ReadOnly,
        Door::Healthz => Reach::Health,
    };
    routes.answer(request, reach).await
}
