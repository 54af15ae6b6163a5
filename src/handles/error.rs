//! The one error type.

use std::path::{Path, PathBuf};

use tch::TchError;
use torcharena_torch::Thrown;

/// Every failure of this crate, and of libtorch below it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument has the wrong size, type or value.
    #[error("{0}")]
    Invalid(String),
    /// An allocation would pass a scope's limit, or the system refused it.
    #[error("{0}")]
    OutOfMemory(String),
    /// A model file cannot be read or written, or does not fit the model.
    #[error("{}: {reason}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// libtorch threw an exception.
    #[error("{0}")]
    Torch(String),
    /// An error of the caller's own, on its way out of a scope. See [`Error::other`].
    #[error(transparent)]
    Other(Box<dyn std::error::Error + Send + Sync>),
}

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Wraps any error, so that `?` can carry it out of a scope.
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Other(error.into())
    }

    pub(super) fn in_file(self, path: &Path, problem: &str) -> Self {
        match self {
            Self::OutOfMemory(_) => self,
            _ => Self::File { path: path.into(), reason: format!("{problem}: {self}") },
        }
    }
}

impl From<Thrown> for Error {
    fn from(Thrown(mut message): Thrown) -> Self {
        // tch keeps only the text of an exception, with the C++ stack after it.
        message.truncate(message.find("\nException raised from").unwrap_or(message.len()));
        if message.contains(" out of memory.") {
            Self::OutOfMemory(message)
        } else {
            Self::Torch(message)
        }
    }
}

impl From<TchError> for Error {
    fn from(error: TchError) -> Self {
        match error {
            TchError::Torch(message) => Thrown(message).into(),
            TchError::SafeTensorError { err, .. } => Self::Invalid(err.to_string()),
            other => Self::Invalid(other.to_string()),
        }
    }
}
