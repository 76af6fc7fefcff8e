//! Fetches the manifest URL, over a connection that lasts for one request.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use ferrolet_backend::error_chain;
use ferrolet_formats::document::{DocumentError, MAX_BYTES};
use ferrolet_storage::blocking;
use futures_util::future::{Either, select};
use http::header::{HOST, LAST_MODIFIED, LOCATION};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Empty, LengthLimitError, Limited};
use hyper::body::Bytes;
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use kube::client::ConfigExt;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 10;

type Failure = Box<dyn Error + Send + Sync>;

trait Connection: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Connection for T {}

pub(crate) struct Page {
    pub body: Bytes,
    pub last_modified: Option<Timestamp>,
}

pub(crate) struct Fetcher {
    uri: Uri,
    headers: HeaderMap,
    /// Made on first use, since it holds all the host's trusted authorities.
    tls: Option<TlsConnector>,
}

impl Fetcher {
    pub(crate) fn new(uri: Uri, headers: HeaderMap) -> Self {
        Self { uri, headers, tls: None }
    }

    pub(crate) async fn fetch(&mut self) -> Result<Page, String> {
        match tokio::time::timeout(TIMEOUT, self.follow()).await {
            Ok(page) => page.map_err(|failure| error_chain(&*failure)),
            Err(_) => Err(format!("no complete answer within {}s", TIMEOUT.as_secs())),
        }
    }

    async fn follow(&mut self) -> Result<Page, Failure> {
        let mut uri = self.uri.clone();
        for _ in 0..=MAX_REDIRECTS {
            let (head, body) = self.get(&uri).await?.into_parts();
            match head.headers.get(LOCATION) {
                Some(location) if head.status.is_redirection() => uri = redirect(&uri, location.to_str()?)?,
                _ if head.status != StatusCode::OK => return Err(format!("answered {}", head.status).into()),
                _ => {
                    let date = head.headers.get(LAST_MODIFIED);
                    let date = date.and_then(|date| DateTimeParser::new().parse_timestamp(date.as_bytes()).ok());
                    // The header has whole seconds, so the change may have come up to one later.
                    let last_modified = date.and_then(|date| date.checked_add(Duration::from_secs(1)).ok());
                    return Ok(Page { body, last_modified });
                }
            }
        }
        Err(format!("redirected more than {MAX_REDIRECTS} times").into())
    }

    async fn get(&mut self, uri: &Uri) -> Result<Response<Bytes>, Failure> {
        let authority = uri.authority().ok_or("the URL has no host")?;
        let mut request =
            Request::get(uri.path_and_query().map_or("/", |path| path.as_str())).body(Empty::<Bytes>::new())?;
        // The headers may hold credentials, so they never follow a redirect to another server.
        if (uri.scheme(), Some(authority)) == (self.uri.scheme(), self.uri.authority()) {
            *request.headers_mut() = self.headers.clone();
        }
        request.headers_mut().entry(HOST).or_insert(HeaderValue::from_str(authority.as_str())?);

        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(self.connect(uri).await?)).await?;
        let exchange = std::pin::pin!(async {
            let (head, body) = sender.send_request(request).await?.into_parts();
            match Limited::new(body, MAX_BYTES).collect().await {
                Ok(body) => Ok(Response::from_parts(head, body.to_bytes())),
                Err(error) if error.is::<LengthLimitError>() => Err(DocumentError::TooLarge.into()),
                Err(error) => Err(error),
            }
        });
        match select(exchange, connection).await {
            Either::Left((response, _)) => response,
            // The exchange has the whole answer by now, or learns of the connection's error itself.
            Either::Right((_, exchange)) => exchange.await,
        }
    }

    async fn connect(&mut self, uri: &Uri) -> Result<Box<dyn Connection>, Failure> {
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        if uri.scheme_str() == Some("http") {
            return Ok(Box::new(TcpStream::connect((host, uri.port_u16().unwrap_or(80))).await?));
        }
        let tls = match &self.tls {
            Some(tls) => tls,
            None => {
                // With no authority given, kube trusts the host's.
                let config = kube::Config::new(uri.clone());
                let tls = blocking(move || config.rustls_client_config().map_err(Box::new)).await?;
                self.tls.insert(Arc::new(tls).into())
            }
        };
        let tcp = TcpStream::connect((host, uri.port_u16().unwrap_or(443))).await?;
        Ok(Box::new(tls.connect(ServerName::try_from(host.to_owned())?, tcp).await?))
    }
}

/// Where a `Location` leads. Manifests run as root, so https never gives way to http.
pub(crate) fn redirect(from: &Uri, location: &str) -> Result<Uri, Failure> {
    let scheme = from.scheme_str().unwrap_or_default();
    let server = format!("{scheme}://{}", from.authority().map_or("", |authority| authority.as_str()));
    let to: Uri = match location.as_bytes() {
        [b'/', b'/', ..] => format!("{scheme}:{location}"),
        [b'/', ..] => format!("{server}{location}"),
        _ if location.split('/').next().is_some_and(|first| first.ends_with(':')) => location.to_owned(),
        _ => format!("{server}{}/{location}", from.path().rsplit_once('/').map_or("", |(directory, _)| directory)),
    }
    .parse()?;
    match to.scheme_str() {
        Some(next) if next == "https" || next == scheme => Ok(to),
        next => Err(format!("redirected from {scheme} to {}", next.unwrap_or_default()).into()),
    }
}
