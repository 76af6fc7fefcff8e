//! A running server with an authority of its own, and clients for it.

use std::{fs, sync::Arc};

use bytes::Bytes;
use ferrolet_api::{Client, ClientOptions};
use ferrolet_backend::{Duplex, NodeBackend};
use ferrolet_server::{Server, ServerSettings, ServingCertificate};
use http::Response;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use rcgen::{BasicConstraints, Certificate, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::{ClientConfig, RootCertStore, SupportedProtocolVersion};
use tempfile::TempDir;
use tokio::net::{TcpSocket, TcpStream};
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

use crate::node::{ApiServer, Directory};

pub type Headers<'a> = &'a [(&'a str, &'a str)];

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new() -> Self {
        let mut parameters = CertificateParams::default();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    pub fn issue(&self, user: &str, group: &str) -> (Certificate, KeyPair) {
        let mut parameters = CertificateParams::new(["localhost".to_owned()]).unwrap();
        parameters.distinguished_name.push(DnType::CommonName, user);
        parameters.distinguished_name.push(DnType::OrganizationName, group);
        let key = KeyPair::generate().unwrap();
        (parameters.signed_by(&key, &self.0).unwrap(), key)
    }
}

/// Keeps a free port from others. The server can take it, because this socket does not listen.
fn reserve_port() -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket
}

pub struct Node {
    pub port: u16,
    pub healthz_port: u16,
    pub read_only_port: u16,
    pub authority: Authority,
    /// Holds `ca.crt`, `server.pem` and the served directory `log`.
    pub files: TempDir,
    pub api: Arc<ApiServer>,
    pub directory: Arc<Directory>,
    pub server: AbortOnDropHandle<std::convert::Infallible>,
}

impl Node {
    pub async fn start(backend: impl NodeBackend, adjust: impl FnOnce(&mut ServerSettings)) -> Self {
        let (authority, files) = (Authority::new(), tempfile::tempdir().unwrap());
        let [ca, identity, logs] = ["ca.crt", "server.pem", "log"].map(|name| files.path().join(name));
        let (certificate, key) = authority.issue("node", "nodes");
        fs::write(&ca, authority.pem()).unwrap();
        fs::write(&identity, certificate.pem() + &key.serialize_pem()).unwrap();
        fs::create_dir(&logs).unwrap();
        let reserved = [reserve_port(), reserve_port()];
        let [healthz, read_only] = reserved.each_ref().map(|socket| socket.local_addr().unwrap());
        let mut settings = ServerSettings {
            address: ([127, 0, 0, 1], 0).into(),
            healthz_address: Some(healthz),
            read_only_address: Some(read_only),
            certificate: ServingCertificate::Files { certificate: identity.clone(), key: identity },
            client_ca_file: Some(ca),
            system_logs: Some(logs),
            ..ServerSettings::default()
        };
        adjust(&mut settings);
        let server = Server::bind(settings).await.unwrap();
        let (port, healthz_port, read_only_port) = (server.port(), healthz.port(), read_only.port());
        let (api, directory) = (Arc::<ApiServer>::default(), Arc::<Directory>::default());
        let client = Client::new(api.clone(), ClientOptions::default());
        let server = tokio::spawn(server.serve("n1".into(), Some(client), Arc::new(backend), directory.clone()));
        Self {
            port,
            healthz_port,
            read_only_port,
            authority,
            files,
            api,
            directory,
            server: AbortOnDropHandle::new(server),
        }
    }

    pub async fn handshake(
        &self,
        identity: Option<(Certificate, KeyPair)>,
        version: &'static SupportedProtocolVersion,
    ) -> std::io::Result<Box<dyn Duplex>> {
        let mut roots = RootCertStore::empty();
        roots.add(self.authority.0.der().clone()).unwrap();
        #[expect(deprecated, reason = "any provider serves a test")]
        let builder = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let builder = builder.with_protocol_versions(&[version]).unwrap().with_root_certificates(roots);
        let config = match identity {
            Some((certificate, key)) => builder.with_client_auth_cert(vec![certificate.into()], key.into()).unwrap(),
            None => builder.with_no_client_auth(),
        };
        let connect =
            TlsConnector::from(Arc::new(config)).connect("localhost".try_into().unwrap(), plain(self.port).await);
        Ok(Box::new(connect.await?))
    }

    pub async fn connect(&self, identity: Option<(Certificate, KeyPair)>) -> Box<dyn Duplex> {
        self.handshake(identity, &rustls::version::TLS13).await.unwrap()
    }

    pub async fn admin(&self) -> Box<dyn Duplex> {
        self.connect(Some(self.authority.issue("root", "admins"))).await
    }

    /// What an administrator gets for a request such as `GET /pods`.
    pub async fn ask(&self, line: &str) -> String {
        ask(self.admin().await, line, &[]).await
    }

    pub async fn ask_with_token(&self, token: &str, line: &str) -> String {
        ask(self.connect(None).await, line, &[("authorization", &format!("Bearer {token}"))]).await
    }
}

pub async fn plain(port: u16) -> Box<dyn Duplex> {
    Box::new(TcpStream::connect(("127.0.0.1", port)).await.unwrap())
}

/// `line` is a method, a path and perhaps a body.
pub async fn send(connection: Box<dyn Duplex>, line: &str, headers: Headers<'_>) -> hyper::Result<Response<Incoming>> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(connection)).await?;
    tokio::spawn(connection.with_upgrades());
    let mut words = line.split(' ');
    let request = http::Request::builder().method(words.next().unwrap()).uri(words.next().unwrap());
    let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    sender.send_request(request.body(Full::<Bytes>::from(words.collect::<String>())).unwrap()).await
}

/// Gives the status and the body, as in `200 ok`.
pub async fn ask(connection: Box<dyn Duplex>, line: &str, headers: Headers<'_>) -> String {
    let (head, body) = send(connection, line, headers).await.unwrap().into_parts();
    format!("{} {}", head.status.as_u16(), String::from_utf8_lossy(&body.collect().await.unwrap().to_bytes()))
}

/// Lets minutes pass for the server, between two requests.
pub async fn skip_minutes(minutes: u64) {
    tokio::time::pause();
    tokio::time::advance(std::time::Duration::from_mins(minutes)).await;
    tokio::time::resume();
}
