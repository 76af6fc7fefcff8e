//! HTTP calls to interLink. Each has a connection of its own, so that a failure tells whether anything was sent.

use std::{io, path::PathBuf, time::Duration};

use bytes::Bytes;
use ferrolet_backend::{Duplex, Error, error_chain};
use http::{
    HeaderValue, Method, Request, Response, StatusCode, Uri,
    header::{AUTHORIZATION, CONTENT_TYPE, HOST},
};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use serde::Serialize;
use tokio::{
    net::{TcpStream, UnixStream},
    time::timeout,
};
use tokio_rustls::TlsConnector;

use crate::{InterlinkSettings, SettingsError, tls};

const CONNECT_LIMIT: Duration = Duration::from_secs(10);
/// How long the headers of a reply may take, and then its body. A batch system can be slow to take a job.
const REPLY_LIMIT: Duration = Duration::from_secs(120);
const MAX_REPLY: usize = 64 << 20;
const QUOTED_BYTES: usize = 400;

/// Why a call gave nothing of use.
#[derive(Debug, Clone, thiserror::Error)]
pub(crate) enum Failure {
    #[error("cannot reach interLink: {0}")]
    NotSent(String),
    /// The request may have had its effect.
    #[error("no usable answer from interLink: {0}")]
    Lost(String),
    #[error("interLink answered {0}: {1}")]
    Refused(StatusCode, String),
}

impl Failure {
    pub(crate) fn code(&self) -> Option<u16> {
        if let Self::Refused(status, _) = self { Some(status.as_u16()) } else { None }
    }

    pub(crate) fn unreadable(error: &serde_json::Error) -> Self {
        Self::Lost(if error.is_eof() { "it is empty or cut short".into() } else { error.to_string() })
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::Unavailable(failure.to_string())
    }
}

enum Address {
    Unix(PathBuf),
    Tcp { host: String, port: u16, tls: Option<(TlsConnector, ServerName<'static>)> },
}

pub(crate) struct Client {
    address: Address,
    authority: String,
    prefix: String,
    token_file: Option<PathBuf>,
}

pub(crate) fn encode(body: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(body).expect("requests have only string keys")
}

impl Client {
    pub(crate) fn new(settings: &InterlinkSettings) -> Result<Self, SettingsError> {
        let token_file = settings.token_file.clone();
        let secure = settings.url.starts_with("https://");
        if !secure && (settings.ca_file.is_some() || settings.identity.is_some()) {
            return Err(SettingsError::NotHttps);
        }
        if let Some(path) = settings.url.strip_prefix("unix://").filter(|path| !path.is_empty()) {
            return Ok(Self {
                address: Address::Unix(path.into()),
                authority: "unix".into(),
                prefix: String::new(),
                token_file,
            });
        }
        let url: Uri = settings.url.parse().map_err(|_| SettingsError::Url)?;
        let authority =
            url.authority().filter(|_| (secure || url.scheme_str() == Some("http")) && url.query().is_none());
        let authority = authority.ok_or(SettingsError::Url)?;
        // What follows the host is nothing, or a port. A user would come before it.
        let port = match authority.as_str().strip_prefix(authority.host()).filter(|_| !authority.as_str().contains('@'))
        {
            Some("") => Some(if secure { 443 } else { 80 }),
            Some(_) => authority.port_u16(),
            None => None,
        };
        let (host, port) = (authority.host().trim_matches(['[', ']']).to_owned(), port.ok_or(SettingsError::Url)?);
        let name = ServerName::try_from(host.clone()).map_err(|_| SettingsError::Url)?;
        let tls = if secure { Some((tls::connector(settings)?, name)) } else { None };
        let prefix = url.path().trim_end_matches('/').to_owned();
        Ok(Self { address: Address::Tcp { host, port, tls }, authority: authority.to_string(), prefix, token_file })
    }

    /// The whole of a successful reply.
    pub(crate) async fn call(&self, method: Method, path: &str, body: Vec<u8>) -> Result<(StatusCode, Bytes), Failure> {
        let (head, body) = self.open(method, path, body).await?.into_parts();
        Ok((head.status, read(body).await?))
    }

    /// A successful reply whose body is yet to be read. Plugins differ in which 2xx code they use.
    pub(crate) async fn open(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Response<Incoming>, Failure> {
        let prepare = async { Ok::<_, io::Error>((self.request(method, path, body).await?, self.connect().await?)) };
        let prepared = timeout(CONNECT_LIMIT, prepare).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let (request, stream) = prepared.map_err(|error| Failure::NotSent(error.to_string()))?;
        let exchange = async {
            let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
            // It ends when the reply is read or dropped.
            tokio::spawn(connection);
            sender.send_request(request).await
        };
        let response = timeout(REPLY_LIMIT, exchange).await.map_err(|_| late())?;
        let response = response.map_err(|error| Failure::Lost(error_chain(&error)))?;
        if response.status().is_success() {
            return Ok(response);
        }
        let status = response.status();
        Err(Failure::Refused(status, quote(status, &read(response.into_body()).await.unwrap_or_default())))
    }

    async fn request(&self, method: Method, path: &str, body: Vec<u8>) -> io::Result<Request<Full<Bytes>>> {
        let mut request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.prefix))
            .header(HOST, &self.authority)
            .header(CONTENT_TYPE, "application/json");
        if let Some(file) = &self.token_file {
            let read = async {
                let token = tokio::fs::read_to_string(file).await?;
                HeaderValue::try_from(format!("Bearer {}", token.trim())).map_err(io::Error::other)
            };
            let named = |error| io::Error::other(format!("token file {}: {error}", file.display()));
            request = request.header(AUTHORIZATION, read.await.map_err(named)?);
        }
        request.body(body.into()).map_err(io::Error::other)
    }

    async fn connect(&self) -> io::Result<Box<dyn Duplex>> {
        let at = |place: &dyn std::fmt::Display, error| io::Error::other(format!("{place}: {error}"));
        match &self.address {
            Address::Unix(path) => {
                Ok(Box::new(UnixStream::connect(path).await.map_err(|error| at(&path.display(), error))?))
            }
            Address::Tcp { host, port, tls } => {
                let failed = |error| at(&self.authority, error);
                let stream = TcpStream::connect((&**host, *port)).await.map_err(failed)?;
                stream.set_nodelay(true)?;
                let Some((connector, name)) = tls else { return Ok(Box::new(stream)) };
                Ok(Box::new(connector.connect(name.clone(), stream).await.map_err(failed)?))
            }
        }
    }
}

fn late() -> Failure {
    Failure::Lost(format!("none within {REPLY_LIMIT:?}"))
}

async fn read(body: Incoming) -> Result<Bytes, Failure> {
    let body = timeout(REPLY_LIMIT, Limited::new(body, MAX_REPLY).collect()).await.map_err(|_| late())?;
    Ok(body.map_err(|error| Failure::Lost(error_chain(&*error)))?.to_bytes())
}

fn quote(status: StatusCode, body: &[u8]) -> String {
    if status != StatusCode::UNPROCESSABLE_ENTITY {
        return format!("{:?}", String::from_utf8_lossy(&body[..body.len().min(QUOTED_BYTES)]).trim());
    }
    // FastAPI repeats the input that it refuses, secrets included, so only the place is passed on.
    let reply: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
    let place = reply["detail"][0]["loc"].as_array().map(|place| format!(" at {}", serde_json::json!(place)));
    format!("the request does not fit the plugin's schema{}", place.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Mode;

    #[test]
    fn takes_three_forms_of_url() {
        for (url, expected) in [
            ("http://plugin:4000", Some("plugin:4000")),
            ("http://[::1]/site/", Some("[::1]/site")),
            ("unix:///run/interlink.sock", Some("unix")),
            ("plugin:4000", None),
            ("ftp://plugin", None),
            ("unix://", None),
            ("http://plugin:99999", None),
            ("http://plugin:secret@plugin:1", None),
            ("http://plugin?x", None),
        ] {
            let client = Client::new(&InterlinkSettings::new(url, Mode::Api)).ok();
            assert_eq!(client.map(|client| client.authority + &client.prefix).as_deref(), expected, "{url}");
        }
    }

    #[test]
    fn a_schema_error_keeps_the_input_to_itself() {
        let reply = br#"{"detail": [{"loc": ["body", "pod"], "input": "hunter2"}]}"#;
        let expected = r#"the request does not fit the plugin's schema at ["body","pod"]"#;
        assert_eq!(quote(StatusCode::UNPROCESSABLE_ENTITY, reply), expected);
    }
}
