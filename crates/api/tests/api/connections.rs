use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use bytes::Bytes;
use ferrolet_api::{Client, ClientOptions, Error};
use futures_util::{StreamExt, future::join_all, stream};
use http::{Request, Response, header};
use http_body_util::StreamBody;
use hyper::{body::Frame, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional},
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

use crate::SECOND;

/// A TLS server that allows ten streams on a connection. A list is empty, a watch sends one object and stays open, and any
/// other path is echoed with the number of its connection.
struct Server {
    port: u16,
    directory: TempDir,
    connections: Arc<Mutex<JoinSet<()>>>,
}

impl Server {
    async fn start(protocol: &str) -> Self {
        let identity = rcgen::generate_simple_self_signed(["api.test".to_owned()]).unwrap();
        let directory = TempDir::new().unwrap();
        std::fs::write(directory.path().join("ca.crt"), identity.cert.pem()).unwrap();
        std::fs::write(directory.path().join("token"), "sesame").unwrap();
        let key = identity.signing_key.serialize_der().try_into().unwrap();
        #[expect(deprecated, reason = "any provider serves a test")]
        let tls = rustls::ServerConfig::builder().with_no_client_auth();
        let mut tls = tls.with_single_cert(vec![identity.cert.der().clone()], key).unwrap();
        tls.alpn_protocols = vec![protocol.into()];
        let (acceptor, listener) = (TlsAcceptor::from(Arc::new(tls)), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let server = Self { port: listener.local_addr().unwrap().port(), directory, connections: Arc::default() };
        let connections = server.connections.clone();
        tokio::spawn(async move {
            for number in 1.. {
                let handshake = acceptor.accept(listener.accept().await.unwrap().0);
                connections.lock().spawn(async move {
                    let Ok(stream) = handshake.await else { return };
                    let mut http = auto::Builder::new(TokioExecutor::new());
                    http.http2().max_concurrent_streams(10);
                    let service = service_fn(|request| async move { Ok::<_, Infallible>(answer(&request, number)) });
                    let _ = http.serve_connection(TokioIo::new(stream), service).await;
                });
            }
        });
        server
    }

    async fn client(&self, cluster_settings: Value) -> Result<Client, Error> {
        let mut cluster = json!({
            "server": format!("https://127.0.0.1:{}/prefix", self.port),
            "certificate-authority": "ca.crt",
            "tls-server-name": "api.test",
        });
        cluster.as_object_mut().unwrap().extend(cluster_settings.as_object().unwrap().clone());
        let kubeconfig = json!({
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": {"tokenFile": "token"}}],
        });
        let path = self.directory.path().join("kubeconfig");
        std::fs::write(&path, kubeconfig.to_string()).unwrap();
        Client::from_kubeconfig(&path, ClientOptions { timeout: 3 * SECOND, ..ClientOptions::default() }).await
    }
}

type Frames = stream::BoxStream<'static, Result<Frame<Bytes>, Infallible>>;

fn answer<B>(request: &Request<B>, connection: usize) -> Response<StreamBody<Frames>> {
    let uri = request.uri();
    let frame = |value: Value| stream::iter([Ok(Frame::data(format!("{value}\n").into()))]);
    let body = match uri.query() {
        Some(query) if query.contains("watch=true") => {
            frame(json!({"type": "ADDED", "object": {"metadata": {"resourceVersion": "2"}}}))
                .chain(stream::pending())
                .boxed()
        }
        Some(_) => frame(json!({"metadata": {"resourceVersion": "1"}})).boxed(),
        None if uri.path().ends_with("/mute") => stream::pending().boxed(),
        None => {
            let credentials = request.headers()[header::AUTHORIZATION].to_str().unwrap();
            frame(json!({"path": uri.path(), "credentials": credentials, "connection": connection})).boxed()
        }
    };
    Response::new(StreamBody::new(body))
}

#[tokio::test]
async fn no_watch_or_call_waits_for_a_free_stream() {
    for (protocol, connections) in [("h2", 4..=4), ("http/1.1", 26..=52)] {
        let server = Server::start(protocol).await;
        let client = server.client(json!({})).await.unwrap();
        let mut watches: Vec<_> = (0..25).map(|_| client.watch::<Value>("/things", "").skip(1)).collect();
        for watch in &mut watches {
            timeout(60 * SECOND, watch.next()).await.unwrap().unwrap();
        }
        let echo: Value = client.get("/echo").await.unwrap();
        assert_eq!((&echo["path"], &echo["credentials"]), (&json!("/prefix/echo"), &json!("Bearer sesame")));
        assert!(connections.contains(&server.connections.lock().len()), "{protocol}: {:?}", server.connections);
    }
}

#[tokio::test]
async fn a_connection_is_shared_until_it_breaks_or_falls_silent() {
    let server = Server::start("h2").await;
    let client = server.client(json!({})).await.unwrap();
    let connection = async || client.get::<Value>("/echo").await.map(|echo| echo["connection"].as_u64().unwrap());
    assert_eq!(join_all((0..5).map(|_| connection())).await, vec![Ok(1); 5]);

    let mut open = std::mem::take(&mut *server.connections.lock());
    open.shutdown().await;
    // The first call may be on its way before the break is noticed.
    let _ = connection().await;
    assert_eq!(connection().await, Ok(2));

    assert!(matches!(client.urgent().get::<Value>("/mute").await, Err(Error::TimedOut(_))));
    assert_eq!(connection().await, Ok(3));
}

#[tokio::test]
async fn tunnels_through_a_proxy() {
    let server = Server::start("h2").await;
    let (listener, port) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), server.port);
    let proxy = format!("http://{}", listener.local_addr().unwrap());
    let tunnels = Arc::new(AtomicUsize::new(0));
    let counted = tunnels.clone();
    tokio::spawn(async move {
        let mut inbound = BufReader::new(listener.accept().await.unwrap().0);
        let mut head = String::new();
        while inbound.read_line(&mut head).await.unwrap() > 2 {}
        assert!(head.starts_with(&format!("CONNECT 127.0.0.1:{port} ")), "{head}");
        counted.fetch_add(1, Ordering::Relaxed);
        inbound.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
        let _ = copy_bidirectional(&mut inbound, &mut TcpStream::connect(("127.0.0.1", port)).await.unwrap()).await;
    });
    server.client(json!({"proxy-url": proxy})).await.unwrap().get::<Value>("/echo").await.unwrap();
    assert_eq!(tunnels.load(Ordering::Relaxed), 1);
}

#[tokio::test]
async fn mistakes_in_a_kubeconfig_are_named() {
    let server = Server::start("h2").await;
    let missing = server.client(json!({"certificate-authority": "absent.crt"})).await.err().unwrap().to_string();
    assert!(missing.starts_with("kubeconfig ") && missing.contains("absent.crt"), "{missing}");
    let client = server.client(json!({"tls-server-name": "other.test"})).await.unwrap();
    let mismatch = client.get::<Value>("/echo").await.unwrap_err().to_string();
    assert!(mismatch.contains("other.test"), "{mismatch}");
}
