//! Why the guest could not do what it was asked.

use std::fmt::Display;
use std::io::{self, ErrorKind};

use serde::{Deserialize, Serialize};

pub type Reply<T> = Result<T, Failure>;

#[derive(Debug, Clone, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    Invalid,
    NotFound,
    AlreadyExists,
    UnknownUser,
    DiskFull,
    Exhausted,
    PortClosed,
    #[serde(other)]
    Internal,
}

impl Failure {
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// Describes an I/O error met while trying to do `what`.
    pub fn io(what: impl Display, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        let kind = match error.kind() {
            ErrorKind::NotFound => FailureKind::NotFound,
            ErrorKind::AlreadyExists => FailureKind::AlreadyExists,
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => FailureKind::DiskFull,
            ErrorKind::WouldBlock | ErrorKind::OutOfMemory => FailureKind::Exhausted,
            ErrorKind::BrokenPipe | ErrorKind::ConnectionAborted | ErrorKind::UnexpectedEof => {
                FailureKind::Internal
            }
            // The rest follow from the path or the data that the caller gave.
            _ => FailureKind::Invalid,
        };
        Self::new(kind, format!("cannot {what}: {error}"))
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::io("finish the call", error)
    }
}
