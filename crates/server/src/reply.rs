//! Answers, and the statuses that errors map to.

use std::io;

use bytes::Bytes;
use ferrolet_backend::{ByteStream, Duplex, Error};
use futures_util::{TryStreamExt, future::BoxFuture};
use http::{
    HeaderMap, HeaderName, HeaderValue, Response, StatusCode,
    header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS},
};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::Frame;

pub(crate) const TEXT: &str = "text/plain; charset=utf-8";
pub(crate) const JSON: &str = "application/json";

type Body = UnsyncBoxBody<Bytes, io::Error>;

/// What is done with a connection once it is upgraded.
pub(crate) type Session = Box<dyn FnOnce(Box<dyn Duplex>) -> BoxFuture<'static, io::Result<()>> + Send>;

/// Either side is sent. The error side lets a handler leave early with `?`.
pub(crate) type Answer<T = Reply> = Result<T, Reply>;

pub(crate) struct Reply {
    pub response: Box<Response<Body>>,
    pub session: Option<Session>,
}

impl Reply {
    pub fn whole(content_type: &'static str, content: impl Into<Bytes>) -> Self {
        Self::new(content_type, Full::new(content.into()).map_err(|never| match never {}).boxed_unsync())
    }

    /// Each piece is sent as soon as it is there. An error cuts the connection, so the client sees that it lacks some.
    pub fn stream(content_type: &'static str, content: ByteStream) -> Self {
        let content = content.inspect_err(|error| tracing::warn!(%error, "an answer was cut short"));
        Self::new(content_type, StreamBody::new(content.map_ok(Frame::data)).boxed_unsync())
    }

    pub fn error(status: StatusCode, message: impl Into<String>) -> Self {
        Self::whole(TEXT, message.into()).status(status)
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::error(StatusCode::BAD_REQUEST, message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::error(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub fn not_found() -> Self {
        Self::error(StatusCode::NOT_FOUND, "404 page not found\n")
    }

    pub fn upgrade(headers: HeaderMap, session: Session) -> Self {
        let mut response = Box::<Response<Body>>::default();
        *response.headers_mut() = headers;
        Self { response, session: Some(session) }.status(StatusCode::SWITCHING_PROTOCOLS)
    }

    pub fn status(mut self, status: StatusCode) -> Self {
        *self.response.status_mut() = status;
        self
    }

    /// Adds a header whose value the server has made itself, of visible ASCII.
    pub fn header(mut self, name: HeaderName, value: String) -> Self {
        self.response.headers_mut().extend(HeaderValue::try_from(value).ok().map(|value| (name, value)));
        self
    }

    fn new(content_type: &'static str, body: Body) -> Self {
        let mut response = Box::new(Response::new(body));
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        Self { response, session: None }
    }
}

pub(crate) fn status_of(error: &Error) -> StatusCode {
    match error {
        Error::NotFound(_) => StatusCode::NOT_FOUND,
        Error::Rejected { .. } => StatusCode::BAD_REQUEST,
        Error::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
        Error::Unsupported => StatusCode::NOT_IMPLEMENTED,
        Error::Failed { .. } => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

impl From<Error> for Reply {
    fn from(error: Error) -> Self {
        Self::error(status_of(&error), error.to_string())
    }
}

impl From<serde_json::Error> for Reply {
    fn from(error: serde_json::Error) -> Self {
        Self::internal(error.to_string())
    }
}
