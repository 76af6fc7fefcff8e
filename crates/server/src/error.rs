//! Why a server cannot start.

use std::{io, net::SocketAddr, path::PathBuf};

use ferrolet_storage::FileError;

/// Why a server cannot start.
#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    /// An address is taken, or is not this host's.
    #[error("cannot listen on {address}")]
    Listen {
        /// The address.
        address: SocketAddr,
        /// The cause.
        source: io::Error,
    },
    /// A file cannot be read or written.
    #[error(transparent)]
    File(#[from] FileError),
    /// A file does not hold the certificates or the key that it should.
    #[error("{}: {problem}", path.display())]
    Content {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// A self-signed certificate cannot be made.
    #[error("cannot make a serving certificate for {host_name:?}: {problem}")]
    SelfSigned {
        /// The name that it was to be for.
        host_name: String,
        /// The cause.
        problem: String,
    },
    /// A TLS setting has a value that cannot be used.
    #[error("{setting}: {problem}")]
    Setting {
        /// Its name in the `KubeletConfiguration`.
        setting: &'static str,
        /// What is wrong with it.
        problem: String,
    },
}
