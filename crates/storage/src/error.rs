//! The crate's error, which names the path and what was being done to it.

use std::{
    io,
    path::{Path, PathBuf},
};

/// The result of work on files.
pub type Result<T, E = FileError> = std::result::Result<T, E>;

/// Why work on a pod's files failed.
#[derive(Debug, thiserror::Error)]
pub enum FileError {
    /// A name, path or id from outside cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// The system refused.
    #[error("cannot {action} {}: {source}", path.display())]
    Io {
        /// What was being done, as a verb.
        action: &'static str,
        /// To what.
        path: PathBuf,
        /// The cause.
        source: io::Error,
    },
}

impl From<FileError> for ferrolet_backend::Error {
    fn from(error: FileError) -> Self {
        Self::failed(error)
    }
}

impl From<FileError> for io::Error {
    fn from(error: FileError) -> Self {
        match &error {
            FileError::Invalid(_) => Self::new(io::ErrorKind::InvalidInput, error),
            FileError::Io { source, .. } => Self::new(source.kind(), error),
        }
    }
}

/// Turns a system error into a [`FileError`].
pub trait During<T> {
    /// Says what was being done, such as `"create"`, and to which path.
    fn during(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|source| FileError::Io { action, path: path.into(), source: source.into() })
    }
}

/// Reads "no such file" as `None`.
pub fn if_present<T>(result: Result<T, impl Into<io::Error>>) -> io::Result<Option<T>> {
    match result.map_err(Into::into) {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}
