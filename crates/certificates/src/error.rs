//! Why a node has no certificate.

use ferrolet_storage::FileError;

/// Why a certificate cannot be read, requested or kept.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A kubeconfig cannot be used, or a call failed.
    #[error(transparent)]
    Api(#[from] ferrolet_api::Error),
    /// A file cannot be read or written.
    #[error(transparent)]
    File(#[from] FileError),
    /// Something that should be a certificate and its key is not.
    #[error("{origin} {problem}")]
    Unusable {
        /// Where it came from.
        origin: String,
        /// What is wrong with it. Never a quotation, which could be of the key.
        problem: &'static str,
    },
    /// A key or a request cannot be made.
    #[error("cannot make a certificate request")]
    Generate(#[from] rcgen::Error),
    /// The cluster did not sign.
    #[error("CertificateSigningRequest {name} {outcome}")]
    NotSigned {
        /// The request's name.
        name: String,
        /// What became of it.
        outcome: String,
    },
}
