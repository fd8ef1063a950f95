//! What can go wrong with a store, in the kinds that a caller acts on.

use std::fmt::Display;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Trying again may help.
    #[error("the store is unavailable: {0}")]
    Unavailable(String),
    #[error(transparent)]
    Damaged(#[from] Damage),
    #[error("{object} in the store has format {format}, which needs a newer Hibernal")]
    Newer { object: String, format: u32 },
    #[error("another server has taken the store over")]
    Fenced,
    #[error("the work was given up")]
    Cancelled,
    /// The fault is this machine's.
    #[error("{0:#}")]
    Local(#[from] anyhow::Error),
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
#[error("{object} in the store {problem}")]
pub struct Damage {
    pub object: String,
    pub problem: String,
}

const MISSING: &str = "is missing";

impl Error {
    pub(crate) fn missing(object: impl Display) -> Self {
        Damage { object: object.to_string(), problem: MISSING.into() }.into()
    }

    pub(crate) fn corrupt(object: impl Display, how: impl Display) -> Self {
        Damage { object: object.to_string(), problem: format!("is corrupt: {how}") }.into()
    }

    pub fn is_missing(&self) -> bool {
        matches!(self, Self::Damaged(damage) if damage.problem == MISSING)
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Local(error.into())
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(error: rustix::io::Errno) -> Self {
        std::io::Error::from(error).into()
    }
}

/// `None` for an object that is missing.
pub(crate) fn optional<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is_missing() => Ok(None),
        result => result.map(Some),
    }
}
