//! `httpGet` probes and hooks.

use std::time::Duration;

use ferrolet_backend::{Duplex, OrEmpty, api::HTTPGetAction};
use ferrolet_formats::go_quote;
use http::{
    HeaderMap, HeaderName, HeaderValue, Request,
    header::{ACCEPT, AUTHORIZATION, CONNECTION, HOST, LOCATION, USER_AGENT},
};
use http_body_util::Full;
use tokio::time::{Instant, timeout_at};

use crate::{
    Fault, HOOK_AGENT, PROBE_AGENT,
    exchange::{self, Reply},
    socket::Endpoint,
    tls,
    url::Url,
};

const MAX_REQUESTS: usize = 10;
/// Far below the size at which a [`HeaderMap`] panics.
const MAX_HEADERS: usize = 1000;

pub(crate) async fn probe(
    endpoint: Endpoint,
    action: &HTTPGetAction,
    limit: Duration,
) -> Result<Option<String>, Fault> {
    let url = url(endpoint, action);
    let timed_out = |_| {
        let cause = "context deadline exceeded (Client.Timeout exceeded while awaiting headers)";
        about(&url, Fault::Container(cause.into()))
    };
    let deadline = Instant::now() + limit;
    let reply = follow(url.clone(), headers(action, PROBE_AGENT)?, Some(deadline));
    let reply = timeout_at(deadline, reply).await.map_err(timed_out)??;
    // As in `DoHTTPProbe`, this does not count against the container.
    if let Some(cause) = reply.unfinished {
        return Err(Fault::Node(cause));
    }
    match reply.status.as_u16() {
        200..300 => Ok(None),
        300..400 => {
            Ok(Some(format!("Probe terminated redirects, Response body: {}", String::from_utf8_lossy(&reply.body))))
        }
        code => Err(Fault::Container(format!("HTTP probe failed with statuscode: {code}"))),
    }
}

/// Any reply is a success. Old kubelets ignored a hook's scheme, so HTTPS still falls back to HTTP (`runHTTPHandler`).
pub(crate) async fn hook(endpoint: Endpoint, action: &HTTPGetAction) -> Result<(), Fault> {
    let (url, mut headers) = (url(endpoint, action), headers(action, HOOK_AGENT)?);
    match follow(url.clone(), headers.clone(), None).await {
        Err(Fault::Container(message)) if url.secure && message.ends_with(tls::PLAIN_SERVER) => {
            headers.remove(AUTHORIZATION);
            follow(Url { secure: false, ..url }, headers, None).await.map(drop)
        }
        reply => reply.map(drop),
    }
}

fn url(endpoint: Endpoint, action: &HTTPGetAction) -> Url {
    Url::new(action.scheme.as_deref() == Some("HTTPS"), endpoint, action.path.as_deref().unwrap_or_default())
}

fn headers(action: &HTTPGetAction, agent: &'static str) -> Result<HeaderMap, Fault> {
    if action.http_headers.or_empty().len() > MAX_HEADERS {
        return Err(Fault::Container(format!("more than {MAX_HEADERS} headers")));
    }
    let mut headers = HeaderMap::new();
    for header in action.http_headers.or_empty() {
        let invalid = || Fault::Container(format!("invalid header {}", go_quote(&header.name)));
        let name = HeaderName::try_from(&header.name).map_err(|_| invalid())?;
        let value = HeaderValue::from_bytes(header.value.as_bytes()).map_err(|_| invalid())?;
        headers.append(name, value);
    }
    for (name, default) in [(USER_AGENT, agent), (ACCEPT, "*/*"), (HOST, "")] {
        if headers.entry(&name).or_insert(HeaderValue::from_static(default)).is_empty() {
            headers.remove(name);
        }
    }
    Ok(headers)
}

/// Follows redirects for as long as they stay on the host.
async fn follow(mut url: Url, mut headers: HeaderMap, body_by: Option<Instant>) -> Result<Reply, Fault> {
    for _ in 0..MAX_REQUESTS {
        let reply = get(&url, headers.clone(), body_by).await.map_err(|fault| about(&url, fault))?;
        let location = reply.headers.get(LOCATION).filter(|_| matches!(reply.status.as_u16(), 301..=303 | 307 | 308));
        let Some(location) = location.map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned()) else {
            return Ok(reply);
        };
        let Some(next) = url.join(&location).filter(|next| next.endpoint.host == url.endpoint.host) else {
            return Ok(reply);
        };
        if next.endpoint != url.endpoint {
            headers.remove(HOST);
        }
        url = next;
    }
    Err(about(&url, Fault::Container(format!("stopped after {MAX_REQUESTS} redirects"))))
}

async fn get(url: &Url, mut headers: HeaderMap, body_by: Option<Instant>) -> Result<Reply, Fault> {
    let stream = url.endpoint.connect().await?;
    let (is_h2, stream): (_, Box<dyn Duplex>) = if url.secure {
        let stream =
            tls::handshake(&url.endpoint.host, stream).await.map_err(|error| Fault::Container(error.to_string()))?;
        (stream.get_ref().1.alpn_protocol() == Some(tls::H2), Box::new(stream))
    } else {
        (false, Box::new(stream))
    };
    let host =
        headers.remove(HOST).map_or_else(|| url.endpoint.to_string().into_bytes(), |host| host.as_bytes().into());
    let mut request = if is_h2 {
        Request::get([b"https://", &*host, url.target.as_bytes()].concat())
    } else {
        Request::get(&url.target).header(HOST, host).header(CONNECTION, "close")
    }
    .body(Full::default())
    .map_err(|error| Fault::Container(error.to_string()))?;
    request.headers_mut().extend(headers);
    if is_h2 {
        exchange::http2(stream, request, body_by).await
    } else {
        exchange::http1(stream, request, body_by).await
    }
}

fn about(url: &Url, fault: Fault) -> Fault {
    fault.reworded(|cause| format!("Get \"{url}\": {cause}"))
}
