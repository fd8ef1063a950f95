//! What can go wrong, in the kinds that an API has to tell apart.

use std::fmt::Display;
use std::io;
use std::net::SocketAddr;

use hibernal_protocol::{Failure, FailureKind};
use serde::{Deserialize, Serialize};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    Invalid,
    /// The sandbox does not exist, or no longer.
    NoSandbox,
    /// A template, a command or a file does not exist.
    NotFound,
    AlreadyExists,
    /// The caller's key does not allow it, or the sandbox is in quarantine.
    Forbidden,
    /// The same request will do in a second.
    RateLimited,
    /// The sandbox's state does not allow it.
    Conflict,
    /// The sandbox sleeps, and this call does not wake it.
    Asleep,
    /// The sandbox was paused, stopped or removed during the call.
    Interrupted,
    /// The sandbox's memory cannot be put on disk.
    CannotDump,
    /// Something in the store is missing, corrupt, or of a newer format.
    Damaged,
    /// A command with that key may have run, and nothing tells whether it did.
    OutcomeUnknown,
    /// A checkpoint has a version that its reader does not understand.
    UnknownVersion,
    UnknownUser,
    PortClosed,
    DiskFull,
    /// A quota, or a limit on a count, was reached.
    Exhausted,
    /// A built-in template is being built for its first use.
    Building,
    Unavailable,
    /// This host has no place for one more running sandbox.
    NoRoom,
    /// It is for the node of the cluster that serves at this address, and nothing was done here.
    Elsewhere(SocketAddr),
    Internal,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn no_sandbox(reference: impl Display) -> Self {
        Self::new(ErrorKind::NoSandbox, format!("sandbox {:?} was not found", reference.to_string()))
    }

    pub(crate) fn shutting_down() -> Self {
        Self::new(ErrorKind::Unavailable, "the server is shutting down; try again")
    }

    /// For what is wrong with a caller's input, or with a host that the caller has named.
    pub(crate) fn unfit(error: anyhow::Error) -> Self {
        Self::invalid(format!("{error:#}"))
    }

    pub(crate) fn context(self, what: impl Display) -> Self {
        Self { message: format!("{what}: {}", self.message), ..self }
    }

    /// For a failure of the connection to a guest.
    pub(crate) fn guest(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::InvalidData => {
                Self::new(ErrorKind::Internal, format!("the guest misbehaved: {error}"))
            }
            io::ErrorKind::UnexpectedEof => Self::new(
                ErrorKind::Exhausted,
                "the call's process was killed inside the sandbox, which may be out of memory",
            ),
            _ => Self::new(
                ErrorKind::Interrupted,
                "the sandbox was paused, stopped, removed or copied with its memory during the call",
            ),
        }
    }
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        let full = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
        let full = full
            .map(io::Error::kind)
            .any(|kind| matches!(kind, io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded));
        Self::new(if full { ErrorKind::DiskFull } else { ErrorKind::Internal }, format!("{error:#}"))
    }
}

impl From<hibernal_catalog::Error> for Error {
    fn from(error: hibernal_catalog::Error) -> Self {
        match error {
            hibernal_catalog::Error::NameTaken => {
                Self::new(ErrorKind::AlreadyExists, "that name is in use already")
            }
            hibernal_catalog::Error::DiskFull => {
                Self::new(ErrorKind::DiskFull, "the host's disk is full; free some space")
            }
            hibernal_catalog::Error::Contended => {
                Self::new(ErrorKind::Unavailable, format!("{error}; try again"))
            }
            hibernal_catalog::Error::Nul => Self::invalid(error.to_string()),
            // Its cause may name hosts and users, which are the operator's to know.
            hibernal_catalog::Error::Away(_) => {
                Self::new(ErrorKind::Unavailable, "the catalog's database is away; try again")
            }
            hibernal_catalog::Error::Other(_) => Self::new(ErrorKind::Internal, error.to_string()),
        }
    }
}

impl From<hibernal_store::Error> for Error {
    fn from(error: hibernal_store::Error) -> Self {
        use hibernal_store::Error::{Cancelled, Damaged, Fenced, Local, Newer, Unavailable};
        let kind = match error {
            Local(error) => return error.into(),
            Unavailable(_) | Cancelled => ErrorKind::Unavailable,
            Damaged(_) | Newer { .. } => ErrorKind::Damaged,
            Fenced => ErrorKind::Conflict,
        };
        Self::new(kind, error.to_string())
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let kind = match failure.kind {
            FailureKind::Invalid => ErrorKind::Invalid,
            FailureKind::NotFound => ErrorKind::NotFound,
            FailureKind::AlreadyExists => ErrorKind::AlreadyExists,
            FailureKind::UnknownUser => ErrorKind::UnknownUser,
            FailureKind::DiskFull => ErrorKind::DiskFull,
            FailureKind::Exhausted => ErrorKind::Exhausted,
            FailureKind::PortClosed => ErrorKind::PortClosed,
            FailureKind::Internal => ErrorKind::Internal,
        };
        Self::new(kind, failure.message)
    }
}
