//! HTTP for registries: connections, proxies and redirects.
//!
//! It is HTTP/1.1, since layers come faster over a connection each than as streams of one.

use std::{
    cell::{OnceCell, RefCell},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use ferrolet_backend::error_chain;
use http::{HeaderValue, Method, Request, Response, Uri, header};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, client::conn::http1};
use hyper_util::{
    client::{
        legacy::connect::{HttpConnector, proxy::Tunnel},
        proxy::matcher::Matcher,
    },
    rt::TokioIo,
};
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::TlsConnector;
use tower::{BoxError, ServiceExt};

use super::{hosts::Hosts, tls};
use crate::error::{Fault, refuse};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_REDIRECTS: usize = 10;
const USER_AGENT: &str = concat!("ferrolet/", env!("CARGO_PKG_VERSION"));

type Sender = http1::SendRequest<Full<Bytes>>;

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub(crate) struct Transport {
    pub hosts: Hosts,
    stall_timeout: Duration,
    system_roots: OnceCell<tls::Certificates>,
    /// By origin, busy or not.
    connections: RefCell<Vec<(String, Sender)>>,
}

/// An answer whose body has yet to be read.
pub(super) struct Reply {
    /// Where the redirects ended.
    pub url: Uri,
    pub response: Response<Incoming>,
    stall_timeout: Duration,
}

impl Transport {
    pub fn new(hosts: Hosts, stall_timeout: Duration) -> Self {
        Self { hosts, stall_timeout, system_roots: OnceCell::new(), connections: RefCell::default() }
    }

    /// Follows redirects, except with a form, which holds a secret. Only the first origin sees the authorization.
    pub(super) async fn send(&self, mut request: Request<Bytes>) -> Result<Reply, Fault> {
        for _ in 0..=MAX_REDIRECTS {
            let reply = self.exchange(&request).await?;
            let redirects = reply.response.status().is_redirection() && request.method() != Method::POST;
            let Some(location) = reply.header(header::LOCATION).filter(|_| redirects) else { return Ok(reply) };
            let next = referral(&reply.url, location)?;
            if origin(&next) != origin(&reply.url) {
                request.headers_mut().remove(header::AUTHORIZATION);
            }
            *request.uri_mut() = next;
        }
        refuse!("{}: more than {MAX_REDIRECTS} redirects", shown(request.uri()))
    }

    pub(super) async fn exchange(&self, request: &Request<Bytes>) -> Result<Reply, Fault> {
        let url = request.uri();
        let exchange = async {
            let mut sender = match self.idle_connection(url) {
                Some(sender) => sender,
                None => self.connect(url).await?,
            };
            let mut request = request.clone().map(Full::new);
            *request.uri_mut() = url.path_and_query().cloned().map(Uri::from).unwrap_or_default();
            let headers = request.headers_mut();
            headers.extend(HeaderValue::from_str(authority(url)).map(|host| (header::HOST, host)));
            headers.insert(header::USER_AGENT, HeaderValue::from_static(USER_AGENT));
            let response = sender.send_request(request).await.map_err(|error| passing(url, &error))?;
            self.connections.borrow_mut().push((origin(url), sender));
            Ok(Reply { url: url.clone(), response, stall_timeout: self.stall_timeout })
        };
        timeout(self.stall_timeout, exchange).await.unwrap_or_else(|_| Err(stalled(url, self.stall_timeout)))
    }

    fn idle_connection(&self, url: &Uri) -> Option<Sender> {
        let (mut connections, wanted) = (self.connections.borrow_mut(), origin(url));
        connections.retain(|(_, sender)| !sender.is_closed());
        let at = connections.iter().position(|(origin, sender)| *origin == wanted && sender.is_ready())?;
        Some(connections.swap_remove(at).1)
    }

    async fn connect(&self, url: &Uri) -> Result<Sender, Fault> {
        let tcp = open_tcp(url).await.map_err(|error| passing(url, &*error))?;
        let stream: Box<dyn Stream> = if url.scheme_str() == Some("http") {
            Box::new(tcp)
        } else {
            let lasting = |error: &dyn std::error::Error| Fault::Lasting(passing(url, error).to_string());
            let name = ServerName::try_from(bare_host(url).to_owned()).map_err(|error| lasting(&error))?;
            let system = self.system_roots.get_or_init(|| rustls_native_certs::load_native_certs().certs);
            let host = self.hosts.get(authority(url)).or(self.hosts.get(site(url)));
            let tls = tls::config(system, host).map_err(|error| lasting(&*error))?;
            Box::new(TlsConnector::from(Arc::new(tls)).connect(name, tcp).await.map_err(|error| {
                // That is how rustls reports a certificate or a protocol that it will not take.
                if error.kind() == std::io::ErrorKind::InvalidData { lasting(&error) } else { passing(url, &error) }
            })?)
        };
        let (sender, connection) =
            http1::handshake(TokioIo::new(stream)).await.map_err(|error| passing(url, &error))?;
        // The request that is on the connection reports its failure.
        tokio::spawn(connection);
        Ok(sender)
    }
}

impl Reply {
    pub fn header(&self, name: impl header::AsHeaderName) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Fault> {
        let frame = timeout(self.stall_timeout, self.response.body_mut().frame()).await;
        let frame = frame.map_err(|_| stalled(&self.url, self.stall_timeout))?.transpose();
        Ok(frame.map_err(|error| passing(&self.url, &error))?.and_then(|frame| frame.into_data().ok()))
    }

    pub async fn body(&mut self, limit: usize) -> Result<Bytes, Fault> {
        let mut body = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            if body.len() + chunk.len() > limit {
                refuse!("{}: the answer is over the limit of {} MiB", shown(&self.url), limit >> 20);
            }
            body.extend_from_slice(&chunk);
        }
        Ok(body.into())
    }

    /// The fault that the status stands for.
    pub fn refusal(&self, detail: &str) -> Fault {
        let status = self.response.status();
        let message = format!("{}: {status}{detail}", shown(&self.url));
        match status.as_u16() {
            408 | 429 | 500 | 502..=504 => Fault::Passing(message),
            _ => Fault::Lasting(message),
        }
    }
}

async fn open_tcp(url: &Uri) -> Result<TcpStream, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    // Go programs never send loopback traffic to a proxy, so NO_PROXY seldom lists it.
    let Some(proxy) = Matcher::from_env().intercept(url).filter(|_| !is_loopback(url)) else {
        return Ok(tcp.oneshot(url.clone()).await?.into_inner());
    };
    if proxy.uri().scheme_str() != Some("http") {
        return Err("only http:// proxies are supported".into());
    }
    let mut tunnel = Tunnel::new(proxy.uri().clone(), tcp);
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    Ok(tunnel.oneshot(url.clone()).await?.into_inner())
}

/// A URL that may be asked: HTTPS, or plain HTTP on this machine.
pub(super) fn checked(url: &str) -> Result<Uri, Fault> {
    let Ok(url) = url.parse::<Uri>() else { refuse!("an address is not a valid URL") };
    match url.scheme_str() {
        _ if authority(&url).contains('@') => refuse!("{}: a URL must not hold a login", bare_host(&url)),
        Some("https") => Ok(url),
        Some("http") if is_loopback(&url) => Ok(url),
        _ => refuse!("{}: only https:// is allowed, and http:// for loopback addresses", shown(&url)),
    }
}

/// Where the server at `from` sends its client. One elsewhere cannot send it to this machine's own ports.
pub(super) fn referral(from: &Uri, location: &str) -> Result<Uri, Fault> {
    let scheme = from.scheme_str().unwrap_or_default();
    let has_scheme = location.split_once("://").is_some_and(|(scheme, _)| !scheme.contains(['/', '?']));
    let to = checked(&match location.as_bytes() {
        _ if has_scheme => location.to_owned(),
        [b'/', b'/', ..] => format!("{scheme}:{location}"),
        [b'/', ..] => format!("{}{location}", origin(from)),
        _ => format!("{}{}/{location}", origin(from), from.path().rsplit_once('/').map_or("", |(dir, _)| dir)),
    })?;
    if is_loopback(&to) && !is_loopback(from) {
        refuse!("{} refers to the loopback address {}", origin(from), origin(&to));
    }
    Ok(to)
}

pub(super) fn is_loopback(url: &Uri) -> bool {
    let host = bare_host(url);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

pub(super) fn origin(url: &Uri) -> String {
    format!("{}://{}", url.scheme_str().unwrap_or_default(), site(url))
}

/// The host, and its port unless that is HTTPS's own, which some registries spell out in challenges and redirects.
fn site(url: &Uri) -> &str {
    authority(url).strip_suffix(":443").filter(|_| url.scheme_str() == Some("https")).unwrap_or(authority(url))
}

fn authority(url: &Uri) -> &str {
    url.authority().map_or("", |authority| authority.as_str())
}

fn bare_host(url: &Uri) -> &str {
    url.host().unwrap_or_default().trim_matches(['[', ']'])
}

/// Without the query, which may be a signature.
pub(super) fn shown(url: &Uri) -> String {
    format!("{}{}", origin(url), url.path())
}

fn passing(url: &Uri, error: &dyn std::error::Error) -> Fault {
    Fault::Passing(format!("{}: {}", shown(url), error_chain(error)))
}

fn stalled(url: &Uri, limit: Duration) -> Fault {
    Fault::Passing(format!("{}: nothing was received for {limit:?}", shown(url)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_port_makes_no_other_host() {
        for (url, expected) in [
            ("https://a.test:443/token", "https://a.test"),
            ("https://[fd00::1]:443/", "https://[fd00::1]"),
            ("https://a.test:8443/", "https://a.test:8443"),
            ("http://localhost:443/", "http://localhost:443"),
        ] {
            assert_eq!(origin(&url.parse().unwrap()), expected);
        }
    }

    #[test]
    fn referrals_stay_private_and_off_this_machine() {
        let (far, near) = ("https://a.test/v2/x/blobs/1?ns=b", "http://127.0.0.1:5000/v2/");
        for (from, location, expected) in [
            (far, "https://b.test/1?sign=2", Ok("https://b.test/1?sign=2")),
            (far, "//b.test/1", Ok("https://b.test/1")),
            (far, "/1?next=http://c", Ok("https://a.test/1?next=http://c")),
            (far, "2", Ok("https://a.test/v2/x/blobs/2")),
            (far, "http://b.test/1?sign=2", Err("http://b.test/1: only https://")),
            (far, "ftp://b.test/1", Err("only https://")),
            (far, "https://me:secret@b.test/", Err("b.test: a URL must not hold a login")),
            (far, "http://localhost:1/", Err("refers to the loopback address")),
            (far, "https://[::1]/", Err("refers to the loopback address")),
            (near, "http://[::1]:1/a", Ok("http://[::1]:1/a")),
            (near, "http://localhost.test/a", Err("only https://")),
        ] {
            match (referral(&from.parse().unwrap(), location), expected) {
                (Ok(url), Ok(expected)) => assert_eq!(url, expected),
                (Err(fault), Err(expected)) => assert!(fault.to_string().contains(expected), "{fault}"),
                (outcome, _) => panic!("{location}: {outcome:?}"),
            }
        }
    }
}
