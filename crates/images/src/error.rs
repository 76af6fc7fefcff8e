//! The crate's errors.

use std::path::PathBuf;

use ferrolet_formats::ImageRefError;
use ferrolet_storage::FileError;

use crate::digest::BadDigest;

/// The result of a call to the store.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call to the store failed. No message holds a secret.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The store has no such image.
    #[error("image {0:?} is not present")]
    NotFound(String),
    /// The text is not an image's name.
    #[error(transparent)]
    Name(#[from] ImageRefError),
    /// The store's files could not be read or written.
    #[error(transparent)]
    File(#[from] FileError),
    /// The store was written by a later release.
    #[error("the image store {} has format {found}, which this release cannot read: upgrade, or remove it", dir.display())]
    Format {
        /// The store.
        dir: PathBuf,
        /// Its version.
        found: u32,
    },
    /// A pull or an import failed.
    #[error("cannot {job}: {cause}")]
    Transfer {
        /// What was being done, to which image.
        job: String,
        /// What the registry, the image or the disk had against it.
        cause: String,
    },
}

impl From<Error> for ferrolet_backend::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::NotFound(_) => Self::NotFound(error.to_string()),
            _ => Self::failed(error),
        }
    }
}

/// What stops a pull or an import, sorted by what the child process does next.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    /// The same request may work in a moment.
    #[error("{0}")]
    Passing(String),
    /// Only another mirror could help.
    #[error("{0}")]
    Lasting(String),
    /// Whoever the work was for has stopped, and knows why.
    #[error("the work was cut short")]
    Unwanted,
}

impl Fault {
    pub fn about(self, subject: &str) -> Self {
        Self::Lasting(format!("{subject}: {self}"))
    }
}

macro_rules! lasting {
    ($($cause:ty),*) => {$(
        impl From<$cause> for Fault {
            fn from(cause: $cause) -> Self {
                Self::Lasting(cause.to_string())
            }
        }
    )*};
}
lasting!(Error, FileError, ImageRefError, BadDigest);

/// Returns a [`Fault::Lasting`] with a formatted message.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::error::Fault::Lasting(format!($($message)*)))
    };
}
pub(crate) use refuse;
