//! What can go wrong, in the kinds that a caller acts on.

use anyhow::anyhow;

/// A commit that has failed has changed nothing.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the name is taken")]
    NameTaken,
    /// Another node has been quicker.
    #[error("another node has changed it meanwhile")]
    Contended,
    #[error("a name holds a NUL")]
    Nul,
    #[error("the disk that holds the catalog is full")]
    DiskFull,
    #[error("the catalog's database is away: {0}")]
    Away(String),
    #[error("the catalog failed: {0:#}")]
    Other(anyhow::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

pub(crate) fn holds_nul(error: &sqlx::Error) -> bool {
    error.as_database_error().and_then(|refusal| refusal.code()).is_some_and(|code| code == "22021")
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        let Some(refusal) = error.as_database_error() else {
            return match error {
                sqlx::Error::Io(_) | sqlx::Error::Tls(_) | sqlx::Error::PoolTimedOut => {
                    Self::Away(error.to_string())
                }
                _ => Self::Other(anyhow!("{error}")),
            };
        };
        match &*refusal.code().unwrap_or_default() {
            _ if refusal.is_unique_violation() => Self::NameTaken,
            _ if holds_nul(&error) => Self::Nul,
            // A deadlock.
            "40P01" => Self::Contended,
            // SQLITE_FULL, SQLITE_IOERR_SHMSIZE, and PostgreSQL's disk_full.
            "13" | "4874" | "53100" => Self::DiskFull,
            // It is a standby, has ended the session, has no connection to spare, or is stopping or starting.
            "25006" | "25P03" | "53300" | "57P01" | "57P02" | "57P03" | "57P05" => {
                Self::Away(refusal.message().into())
            }
            code if code.starts_with("08") => Self::Away(refusal.message().into()),
            _ => Self::Other(anyhow!("{error}")),
        }
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Other(anyhow!("a record is malformed: {error}"))
    }
}
