//! Why a call to the API server failed.

use std::time::Duration;

use ferrolet_backend::error_chain;
use serde::Deserialize;

/// The most of a reply that is quoted when it is not a `Status`, such as a proxy's error page.
const QUOTED_BYTES: usize = 256;

/// A failed call. After anything but [`Error::Refused`], a write may or may not have been applied.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The server answered with an error.
    #[error("{message}")]
    Refused {
        /// The HTTP status code.
        code: u16,
        /// The server's own words.
        message: String,
        /// How long the server asked to be left alone.
        retry_after: Option<Duration>,
    },
    /// The request or its reply was lost on the way.
    #[error("no answer from the API server: {0}")]
    Unreachable(String),
    /// The deadline passed.
    #[error("no answer from the API server within {0:?}")]
    TimedOut(Duration),
    /// The reply was not what the call should return.
    #[error("cannot read the API server's reply: {0}")]
    BadReply(String),
    /// The request could not be put together, and was not sent.
    #[error("cannot make the request: {0}")]
    BadRequest(String),
    /// The kubeconfig or the credentials that it names cannot be used.
    #[error("{0}")]
    Config(String),
}

impl Error {
    /// The HTTP status code, if the server answered.
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            _ => None,
        }
    }

    /// The object does not exist.
    pub fn is_not_found(&self) -> bool {
        self.code() == Some(404)
    }

    /// The object already exists, has changed, or failed a precondition.
    pub fn is_conflict(&self) -> bool {
        self.code() == Some(409)
    }

    /// These credentials may not do that.
    pub fn is_forbidden(&self) -> bool {
        self.code() == Some(403)
    }

    /// The object failed validation. A patch that carries the UID of an earlier object of that name ends so too.
    pub fn is_invalid(&self) -> bool {
        self.code() == Some(422)
    }

    /// The fault is the network's or the server's, so the same call may succeed later.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::TimedOut(_) | Self::Refused { code: 429 | 500.., .. })
    }

    pub(crate) fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Refused { retry_after, .. } => *retry_after,
            _ => None,
        }
    }

    /// Reads an error reply, which is a `Status` unless it came from something in between.
    pub(crate) fn refused(http_code: u16, body: &[u8], retry_after: Option<Duration>) -> Self {
        #[derive(Deserialize)]
        struct Status {
            message: String,
            code: Option<u16>,
        }
        let (code, message) = match serde_json::from_slice::<Status>(body) {
            Ok(status) => (status.code.unwrap_or(http_code), status.message),
            Err(_) => {
                let text = String::from_utf8_lossy(&body[..body.len().min(QUOTED_BYTES)]);
                (http_code, format!("the API server answered {http_code}: {:?}", text.trim()))
            }
        };
        Self::Refused { code, message, retry_after }
    }

    pub(crate) fn unreachable(cause: &dyn std::error::Error) -> Self {
        Self::Unreachable(error_chain(cause))
    }

    pub(crate) fn bad_reply(cause: serde_json::Error) -> Self {
        Self::BadReply(cause.to_string())
    }
}
