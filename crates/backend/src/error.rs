//! The one error type of a backend, sorted by what the node does next.

/// The result of a call to a backend.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call to a backend failed. Users read the message in events and statuses, so it must hold no secret.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The pod or container does not exist. A stop or a removal counts this as success.
    #[error("{0}")]
    NotFound(String),
    /// The pod can never run here. It becomes `Failed` with this reason, and nothing is retried.
    #[error("{message}")]
    Rejected {
        /// One word in upper camel case.
        reason: String,
        /// What the pod's owner should change.
        message: String,
    },
    /// The backend did not answer, so the outcome is unknown. Retried without limit, and never blamed on the pod.
    #[error("{0}")]
    Unavailable(String),
    /// The backend lacks this ability. HTTP clients get 501.
    #[error("not implemented")]
    Unsupported,
    /// The call failed and may work later. Retried without limit.
    #[error("{message}")]
    Failed {
        /// The waiting reason to show for the container, where the usual one for the step does not fit.
        reason: Option<&'static str>,
        /// The cause.
        message: String,
    },
}

impl Error {
    /// A failure that is retried.
    pub fn failed(message: impl ToString) -> Self {
        Self::Failed { reason: None, message: message.to_string() }
    }

    /// A failure that is retried while the container waits with `reason`, such as `CreateContainerConfigError`.
    pub fn waiting(reason: &'static str, message: impl ToString) -> Self {
        Self::Failed { reason: Some(reason), message: message.to_string() }
    }

    /// A failure that ends the pod.
    pub fn rejected(reason: impl Into<String>, message: impl Into<String>) -> Self {
        Self::Rejected { reason: reason.into(), message: message.into() }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::failed(error)
    }
}

/// Prints an error and each of its causes, joined by colons.
pub fn error_chain(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !text.ends_with(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
