//! A request, taken apart once, so that authorization and routing cannot read its path differently.

use std::time::Duration;

use http::{StatusCode, header::CONTENT_TYPE, request::Parts};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use percent_encoding::percent_decode_str;
use tokio::time::timeout;

use crate::reply::{Answer, Reply};

const MAX_BODY: usize = 128 * 1024;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Request {
    pub head: Parts,
    /// The path's segments, decoded, without empty ones. `..` has no special meaning.
    pub(super) segments: Vec<String>,
    pub(super) query: Query,
    body: Option<Incoming>,
}

impl Request {
    pub fn new(request: http::Request<Incoming>) -> Self {
        let (head, body) = request.into_parts();
        let segments = head.uri.path().split('/').filter(|segment| !segment.is_empty());
        let segments = segments.map(|segment| percent_decode_str(segment).decode_utf8_lossy().into()).collect();
        let query = Query::parse(head.uri.query().unwrap_or_default().as_bytes());
        Self { head, segments, query, body: Some(body) }
    }

    /// The path's first segment, which decides the permission that is needed.
    pub fn group(&self) -> &str {
        self.segments.first().map_or("", String::as_str)
    }

    /// Adds the fields of a posted form to the query.
    pub(super) async fn with_form(mut self) -> Answer<Self> {
        let content_type = self.head.headers.get(CONTENT_TYPE);
        if content_type.is_some_and(|name| name.as_bytes().starts_with(b"application/x-www-form-urlencoded"))
            && let Some(body) = self.body.take()
        {
            let form = read_body(body).await.ok_or_else(|| {
                Reply::error(StatusCode::PAYLOAD_TOO_LARGE, format!("a form must arrive whole, in {MAX_BODY} bytes"))
            })?;
            self.query.0.extend(Query::parse(&form).0);
        }
        Ok(self)
    }
}

/// Reads a short body. Gives nothing for one that is too long, too slow or cut off.
pub(super) async fn read_body(body: Incoming) -> Option<bytes::Bytes> {
    Some(timeout(BODY_TIMEOUT, Limited::new(body, MAX_BODY).collect()).await.ok()?.ok()?.to_bytes())
}

pub(super) struct Query(Vec<(String, String)>);

impl Query {
    pub fn parse(query: &[u8]) -> Self {
        Self(form_urlencoded::parse(query).into_owned().collect())
    }

    pub fn get(&self, name: &'static str) -> Option<&str> {
        self.all(name).next()
    }

    pub fn all(&self, name: &'static str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }
}
