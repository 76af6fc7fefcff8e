//! Opens one connection: TCP, a proxy's tunnel if there is one, TLS, then HTTP/2 or HTTP/1.1 as the server prefers.

use std::{
    future::poll_fn,
    net::IpAddr,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use ferrolet_backend::error_chain;
use http::Uri;
use http_body_util::Full;
use hyper::client::conn::{http1, http2};
use hyper_util::{
    client::{
        legacy::connect::{HttpConnector, proxy::Tunnel},
        proxy::matcher::{Intercept, Matcher},
    },
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use kube::{Config, client::ConfigExt};
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::TlsConnector;
use tower::{BoxError, ServiceExt};
use tracing::debug;

use crate::Error;

/// For TCP alone. Short, so that a server that comes back is not left waiting for the kernel's slow retransmissions.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const DIAL_TIMEOUT: Duration = Duration::from_secs(20);
/// client-go's health check: a ping after this much silence, and the wait for its answer.
const PING_AFTER: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(15);
/// The windows bound what the server can make us buffer. hyper's own are 2 and 5 MiB.
const STREAM_WINDOW: u32 = 128 << 10;
const CONNECTION_WINDOW: u32 = 1 << 20;

pub(super) type Http1 = http1::SendRequest<Full<Bytes>>;

pub(super) struct Http2 {
    pub sender: http2::SendRequest<Full<Bytes>>,
    /// How many streams the server allows at once.
    pub stream_limit: Arc<AtomicUsize>,
}

pub(super) enum Connection {
    Http1(Http1),
    Http2(Arc<Http2>),
}

pub(super) struct Dialer {
    config: Arc<Config>,
    tcp: HttpConnector,
    proxy: Option<Intercept>,
    /// The name that the server's certificate must hold. None for a plain `http://` server.
    tls_name: Option<ServerName<'static>>,
}

impl Dialer {
    /// Reads the certificates once, to report a bad one at start. That may block.
    pub fn new(config: Config) -> Result<Self, BoxError> {
        let url = &config.cluster_url;
        let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
        let tls_name = match url.scheme_str() {
            Some("http") => None,
            Some("https") => {
                config.rustls_client_config()?;
                let name = config.tls_server_name.as_deref().filter(|name| !name.is_empty()).unwrap_or(host);
                Some(ServerName::try_from(name.to_owned())?)
            }
            _ => return Err(format!("the server {url} must begin with https:// or http://").into()),
        };
        // Go programs never send loopback traffic to the environment's proxy, so NO_PROXY seldom lists it.
        let loopback = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let proxy = match &config.proxy_url {
            None => None,
            Some(proxy) if loopback && is_from_environment(proxy) => None,
            Some(proxy) if matches!(proxy.scheme_str(), None | Some("http")) => {
                Matcher::builder().all(proxy.to_string()).build_strict()?.intercept(url)
            }
            Some(_) => return Err("only http:// proxies are supported".into()),
        };
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        // HTTP/1.1 has no pings of its own.
        tcp.set_keepalive(Some(PING_AFTER));
        tcp.set_keepalive_interval(Some(PING_TIMEOUT / 3));
        tcp.set_keepalive_retries(Some(3));
        Ok(Self { config: Arc::new(config), tcp, proxy, tls_name })
    }

    pub async fn dial(&self) -> Result<Connection, Error> {
        let cause = match timeout(DIAL_TIMEOUT, Box::pin(self.open())).await {
            Ok(Ok(connection)) => return Ok(connection),
            Ok(Err(error)) => error_chain(&*error),
            Err(_) => "the handshake timed out".to_owned(),
        };
        Err(Error::Unreachable(format!("{}: {cause}", self.config.cluster_url)))
    }

    async fn open(&self) -> Result<Connection, BoxError> {
        let tcp = self.open_tcp().await?;
        let Some(name) = self.tls_name.clone() else { return start_http1(Box::new(tcp)).await };
        // Read afresh for each connection, so that a certificate that was renewed on disk or by a plugin is picked up.
        let config = self.config.clone();
        let mut tls = tokio::task::spawn_blocking(move || config.rustls_client_config().map_err(Box::new)).await??;
        tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        let stream = Box::new(TlsConnector::from(Arc::new(tls)).connect(name, tcp).await?);
        match stream.get_ref().1.alpn_protocol() {
            Some(b"h2") => start_http2(stream).await,
            _ => start_http1(stream).await,
        }
    }

    async fn open_tcp(&self) -> Result<TcpStream, BoxError> {
        let server = self.config.cluster_url.clone();
        let Some(proxy) = &self.proxy else { return Ok(self.tcp.clone().oneshot(server).await?.into_inner()) };
        let mut tunnel = Tunnel::new(proxy.uri().clone(), self.tcp.clone());
        if let Some(credentials) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(credentials.clone());
        }
        Ok(tunnel.oneshot(server).await?.into_inner())
    }
}

fn is_from_environment(proxy: &Uri) -> bool {
    let mut settings = ["HTTPS_PROXY", "https_proxy"].into_iter().flat_map(std::env::var);
    settings.any(|setting| setting.parse::<Uri>().is_ok_and(|setting| setting == *proxy))
}

/// One stream type for TLS and plain TCP, so that hyper is compiled once.
trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

async fn start_http1(stream: Box<dyn Stream>) -> Result<Connection, BoxError> {
    let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(async { log_end(connection.await) });
    Ok(Connection::Http1(sender))
}

async fn start_http2(stream: Box<dyn Stream>) -> Result<Connection, BoxError> {
    let (sender, mut connection) = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .keep_alive_interval(PING_AFTER)
        .keep_alive_timeout(PING_TIMEOUT)
        .keep_alive_while_idle(true)
        .handshake(TokioIo::new(stream))
        .await?;
    let stream_limit = Arc::new(AtomicUsize::new(connection.current_max_send_streams()));
    let latest_limit = stream_limit.clone();
    tokio::spawn(poll_fn(move |cx| {
        latest_limit.store(connection.current_max_send_streams(), Ordering::Relaxed);
        Pin::new(&mut connection).poll(cx).map(log_end)
    }));
    Ok(Connection::Http2(Arc::new(Http2 { sender, stream_limit })))
}

/// The requests that were on the connection report the failure themselves.
fn log_end(result: hyper::Result<()>) {
    if let Err(error) = result {
        debug!(error = error_chain(&error), "lost a connection to the API server");
    }
}
