//! The client of a registry or a mirror: what to ask for, and when to ask again.

mod auth;
pub(crate) mod hosts;
mod tls;
mod transport;

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use bytes::{Buf, Bytes};
use ferrolet_formats::ImageRef;
use http::{HeaderValue, Method, Request, StatusCode, Uri, header};
use serde::Deserialize;

pub(crate) use self::transport::Transport;
use self::transport::{Reply, checked, is_loopback, origin, shown};
use crate::{
    digest::Digest,
    error::Fault,
    manifest::MAX_DOCUMENT,
    source::{Feed, Shelf},
    worker::Login,
};

const ACCEPT: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json, */*";
/// Of a request that has brought nothing. A mirror gets fewer, since there is somewhere else to go.
const RETRIES: u32 = 4;
const MIRROR_RETRIES: u32 = 1;
const MAX_ERROR_BODY: usize = 64 << 10;

/// One repository at one place that may have it.
pub(crate) struct Repository<'a> {
    transport: &'a Transport,
    /// The URL that ends in `/v2`, or what a mirror has in its place.
    api: RefCell<String>,
    /// A registry on this machine may speak either, and an image's name does not say which.
    may_be_plain: Cell<bool>,
    name: &'a str,
    /// Tells a mirror which registry is meant.
    query: String,
    login: Login,
    authorization: RefCell<Option<HeaderValue>>,
    retries: u32,
    retry_delay: Duration,
}

impl<'a> Repository<'a> {
    /// The places to try in turn: the mirrors, then the registry.
    pub fn all(
        transport: &'a Transport,
        image: &'a ImageRef,
        login: &Login,
        retry_delay: Duration,
    ) -> Result<Vec<Self>, Fault> {
        let at = |api: String, login: Login| Self {
            transport,
            api: api.into(),
            may_be_plain: false.into(),
            name: image.repository(),
            query: String::new(),
            login,
            authorization: None.into(),
            retries: RETRIES,
            retry_delay,
        };
        let mut places = Vec::new();
        for mirror in transport.hosts.get(image.registry()).into_iter().flat_map(|host| &host.mirrors) {
            let url = checked(&mirror.url).map_err(|fault| fault.about("a mirror"))?;
            let path = Some(url.path().trim_end_matches('/')).filter(|path| !path.is_empty()).unwrap_or("/v2");
            let login = if mirror.forward_login { login.clone() } else { Login::default() };
            let query =
                format!("?ns={}", String::from_iter(form_urlencoded::byte_serialize(image.registry().as_bytes())));
            places.push(Self { query, retries: MIRROR_RETRIES, ..at(format!("{}{path}", origin(&url)), login) });
        }
        let api = match image.registry() {
            "docker.io" => "https://registry-1.docker.io/v2".to_owned(),
            host => format!("https://{host}/v2"),
        };
        places.push(Self { may_be_plain: is_loopback(&checked(&api)?).into(), ..at(api, login.clone()) });
        Ok(places)
    }

    /// The digest that a tag stands for, if the registry says. Docker Hub does not count this as a pull.
    pub async fn peek(&self, reference: &str) -> Result<Option<Digest>, Fault> {
        let reply = self.retried(async || self.request(Method::HEAD, Shelf::Manifests, reference, 0).await).await?;
        Ok(reply.header("docker-content-digest").and_then(|digest| digest.parse().ok()))
    }

    pub async fn document(&self, shelf: Shelf, reference: &str) -> Result<Bytes, Fault> {
        self.retried(async || self.request(Method::GET, shelf, reference, 0).await?.body(MAX_DOCUMENT).await).await
    }

    /// After a cut it goes on from the last byte, so that what has been unpacked is kept.
    pub async fn stream(&self, digest: Digest, feed: &mut Feed<'_>) -> Result<(), Fault> {
        while !feed.is_complete() {
            let attempt = async || {
                let before = feed.received();
                match self.stream_rest(digest, feed).await {
                    Err(Fault::Passing(_)) if feed.received() > before => Ok(()),
                    outcome => outcome,
                }
            };
            self.retried(attempt).await?;
        }
        Ok(())
    }

    async fn stream_rest(&self, digest: Digest, feed: &mut Feed<'_>) -> Result<(), Fault> {
        let mut reply = self.request(Method::GET, Shelf::Blobs, &digest.to_string(), feed.received()).await?;
        // Not every server honours a range.
        let mut known = if reply.response.status() == StatusCode::PARTIAL_CONTENT { 0 } else { feed.received() };
        while let Some(mut chunk) = reply.chunk().await? {
            let skip = chunk.len().min(usize::try_from(known).unwrap_or(usize::MAX));
            chunk.advance(skip);
            known -= skip as u64;
            feed.push(chunk).await?;
        }
        if feed.is_complete() {
            return Ok(());
        }
        Err(Fault::Passing(format!("{}: the content ends after {} bytes", shown(&reply.url), feed.received())))
    }

    async fn retried<T>(&self, mut attempt: impl AsyncFnMut() -> Result<T, Fault>) -> Result<T, Fault> {
        for retry in 0..self.retries {
            match attempt().await {
                Err(Fault::Passing(_)) => {}
                outcome => return outcome,
            }
            tokio::time::sleep((self.retry_delay * (1 << retry)).mul_f32(0.5 + fastrand::f32())).await;
        }
        attempt().await
    }

    /// A successful answer, after logging in if the registry asks. A token that has expired is replaced the same way.
    async fn request(&self, method: Method, shelf: Shelf, reference: &str, from: u64) -> Result<Reply, Fault> {
        if self.may_be_plain.get() {
            self.settle_scheme().await?;
        }
        let (shelf, accept) = match shelf {
            Shelf::Manifests => ("manifests", ACCEPT),
            Shelf::Blobs => ("blobs", "*/*"),
        };
        let url = checked(&format!("{}/{}/{shelf}/{reference}{}", self.api.borrow(), self.name, self.query))?;
        let send = async |url: &Uri, authorization: Option<HeaderValue>| {
            let mut request = Request::new(Bytes::new());
            (*request.method_mut(), *request.uri_mut()) = (method.clone(), url.clone());
            let range = HeaderValue::try_from(format!("bytes={from}-")).ok().filter(|_| from > 0);
            let headers = request.headers_mut();
            headers.insert(header::ACCEPT, HeaderValue::from_static(accept));
            headers.extend(range.map(|range| (header::RANGE, range)));
            headers.extend(authorization.map(|value| (header::AUTHORIZATION, value)));
            self.transport.send(request).await
        };
        let known = self.authorization.borrow().clone();
        let mut reply = send(&url, known).await?;
        if reply.response.status() == StatusCode::UNAUTHORIZED {
            // A host that a redirect has led to has no claim on the login, but may give its own tokens to anyone.
            let is_own = origin(&reply.url) == origin(&url);
            let login = if is_own { &self.login } else { &Login::default() };
            if let Some(value) = auth::answer(self.transport, &reply, self.name, login).await? {
                if is_own {
                    self.authorization.replace(Some(value.clone()));
                }
                reply = send(&reply.url, Some(value)).await?;
            }
        }
        if reply.response.status().is_success() {
            return Ok(reply);
        }
        let detail = complaint(&reply.body(MAX_ERROR_BODY).await.unwrap_or_default());
        Err(reply.refusal(&detail))
    }

    /// A server of TLS answers plain HTTP with 400, or drops the connection.
    async fn settle_scheme(&self) -> Result<(), Fault> {
        let (secure, plain) = (self.api.borrow().clone(), self.api.borrow().replacen("https", "http", 1));
        let status = async |api: &str| {
            let mut request = Request::new(Bytes::new());
            *request.uri_mut() = checked(&format!("{api}/"))?;
            Ok::<_, Fault>(self.transport.exchange(&request).await?.response.status())
        };
        match status(&plain).await {
            Ok(StatusCode::BAD_REQUEST) => {}
            Ok(_) => drop(self.api.replace(plain)),
            Err(first) => drop(status(&secure).await.map_err(|second| Fault::Passing(format!("{first}; {second}")))?),
        }
        self.may_be_plain.set(false);
        Ok(())
    }
}

/// What a registry says of an error, ready to follow the status.
fn complaint(body: &[u8]) -> String {
    #[derive(Deserialize)]
    struct Errors {
        errors: Vec<Message>,
    }
    #[derive(Deserialize)]
    struct Message {
        message: String,
    }
    let first = serde_json::from_slice(body).ok().and_then(|Errors { errors }| errors.into_iter().next());
    first.map(|Message { message }| format!(": {message}")).unwrap_or_default()
}
