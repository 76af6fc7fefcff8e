//! A small blocking HTTP/1.1 client whose sockets are in the node's network namespace, and the API client on top of it.

mod api;
mod tls;
mod watch;
mod wire;

use std::io::{BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use serde_json::Value;

pub use self::api::Api;
pub use self::watch::{Change, Watch};
use self::wire::{Body, Head};
use crate::pki::Identity;
use crate::sandbox::Network;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(90);

trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}
type Connection = BufReader<Box<dyn Stream>>;

/// A client for one server. It keeps connections open, so that a measured request pays for no handshake.
pub struct Client {
    network: Network,
    address: SocketAddr,
    tls: Option<Arc<ClientConfig>>,
    headers: String,
    idle: Mutex<Vec<Connection>>,
}

/// A server's whole answer.
#[derive(Debug)]
pub struct Response {
    /// The status code.
    pub status: u16,
    /// The body, as text.
    pub body: String,
    head: Head,
}

impl Client {
    pub(crate) fn http(network: Network, address: SocketAddr) -> Self {
        Self { network, address, tls: None, headers: format!("Host: {address}\r\n"), idle: Mutex::default() }
    }

    pub(crate) fn https(network: Network, address: SocketAddr, identity: Option<&Identity>) -> Result<Self> {
        Ok(Self { tls: Some(tls::config(identity)?), ..Self::http(network, address) })
    }

    /// Sends this header with every request.
    pub fn with_header(mut self, name: &str, value: &str) -> Self {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }

    /// Sends a GET.
    pub fn get(&self, path: &str) -> Result<Response> {
        self.request("GET", path, &[], &[])
    }

    /// Sends a request. An answer with any status is a success.
    pub fn request(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Result<Response> {
        let request = self.encode(method, path, headers, body);
        let answer = || {
            let kept = self.idle().pop();
            // A kept connection dies with its server, which we learn only by using it.
            let (head, mut connection) = match kept.map(|connection| send(connection, &request)) {
                Some(Ok(answered)) => answered,
                _ => send(self.connect()?.0, &request)?,
            };
            let mut body = Vec::new();
            Body::new(&head, &mut connection).read_to_end(&mut body)?;
            if head.keeps_connection() {
                self.idle().push(connection);
            }
            anyhow::Ok(Response { status: head.status, body: String::from_utf8_lossy(&body).into_owned(), head })
        };
        answer().with_context(|| format!("{method} {}{path}", self.address))
    }

    /// Sends a GET that asks for an upgrade, and gives all that the server then sends until it closes.
    pub fn read_upgraded(&self, path: &str, headers: &[(&str, &str)]) -> Result<Vec<u8>> {
        let (head, mut connection) = send(self.connect()?.0, &self.encode("GET", path, headers, &[]))?;
        ensure!(head.status == 101, "GET {path} gave status {}", head.status);
        let mut received = Vec::new();
        connection.read_to_end(&mut received)?;
        Ok(received)
    }

    /// Another client for the same server.
    fn twin(&self) -> Self {
        let (network, tls, headers) = (self.network.clone(), self.tls.clone(), self.headers.clone());
        Self { network, address: self.address, tls, headers, idle: Mutex::default() }
    }

    /// Sends a GET whose answer has no end. Shutting the socket down ends the reading.
    fn stream(&self, path: &str) -> Result<(impl Read + Send + use<>, TcpStream)> {
        let (connection, socket) = self.connect()?;
        let (head, connection) = send(connection, &self.encode("GET", path, &[], &[]))?;
        ensure!(head.status == 200, "GET {path} gave status {}", head.status);
        socket.set_read_timeout(None)?;
        Ok((Body::new(&head, connection), socket))
    }

    fn encode(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Vec<u8> {
        let extra: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head = format!("{method} {path} HTTP/1.1\r\n{}{extra}Content-Length: {}\r\n\r\n", self.headers, body.len());
        [head.as_bytes(), body].concat()
    }

    fn connect(&self) -> Result<(Connection, TcpStream)> {
        let socket = self.network.connect(self.address)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        let stream: Box<dyn Stream> = match &self.tls {
            None => Box::new(socket.try_clone()?),
            Some(config) => {
                let session = ClientConnection::new(Arc::clone(config), self.address.ip().into())?;
                Box::new(StreamOwned::new(session, socket.try_clone()?))
            }
        };
        Ok((BufReader::new(stream), socket))
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Connection>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn send(mut connection: Connection, request: &[u8]) -> Result<(Head, Connection)> {
    connection.get_mut().write_all(request)?;
    connection.get_mut().flush()?;
    Ok((Head::read(&mut connection)?, connection))
}

impl Response {
    /// The value of a header.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.header(name)
    }

    /// The body, if the status says success.
    pub fn success(self) -> Result<String> {
        ensure!((200..300).contains(&self.status), "status {}: {}", self.status, self.body.trim());
        Ok(self.body)
    }

    /// The body as JSON, if the status says success.
    pub fn json(self) -> Result<Value> {
        Ok(serde_json::from_str(&self.success()?)?)
    }
}
