//! Durable records. The SQL is plain enough for both SQLite and PostgreSQL, and the migrations are the
//! format's versions.

mod change;
mod migrations;
pub mod model;
mod operations;
mod query;
mod saving;
mod teams;
mod templates;
mod volumes;
mod writer;

use std::path::Path;

use anyhow::{Context, anyhow};
use sqlx::any::AnyPoolOptions;
use sqlx::{AnyPool, ConnectOptions, Executor};

pub use self::change::{Change, Mark};
pub use self::operations::OperationChange;
pub use self::query::{Cursor, Filter};
pub use self::teams::TeamChange;
pub use self::templates::TemplateChange;
pub use self::writer::Survives;
use self::writer::Writer;

const READERS: u32 = 3;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the name is taken")]
    NameTaken,
    #[error("the disk that holds the catalog is full")]
    DiskFull,
    #[error("the catalog failed: {0:#}")]
    Other(anyhow::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        match error.as_database_error() {
            Some(error) if error.is_unique_violation() => Self::NameTaken,
            // SQLITE_FULL, SQLITE_IOERR_SHMSIZE, and PostgreSQL's disk_full.
            Some(error) if matches!(error.code().as_deref(), Some("13" | "4874" | "53100")) => Self::DiskFull,
            _ => Self::Other(anyhow!("{error}")),
        }
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Other(anyhow!("a record is malformed: {error}"))
    }
}

#[derive(Debug)]
pub struct Catalog {
    pool: AnyPool,
    writer: Writer,
}

impl Catalog {
    /// Opens the SQLite catalog in `directory`, making it or bringing it up to date.
    pub async fn open(directory: &Path) -> anyhow::Result<Self> {
        sqlx::any::install_default_drivers();
        let ballast = directory.join("catalog.ballast");
        writer::drop_ballast(&ballast).await;
        let file = sqlx::sqlite::SqliteConnectOptions::new().filename(directory.join("catalog.db"));
        let pool = AnyPoolOptions::new()
            .max_connections(READERS + 1)
            .test_before_acquire(false)
            .after_connect(|connection, _| {
                let pragmas =
                    "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON";
                Box::pin(async move { connection.execute(pragmas).await.map(drop) })
            })
            .connect(file.create_if_missing(true).to_url_lossy().as_str())
            .await
            .context("cannot open the catalog")?;
        migrations::run(&pool).await?;
        let writer = Writer::start(pool.acquire().await?.detach(), ballast);
        Ok(Self { pool, writer })
    }

    /// Applies all of the changes or none, after those deferred so far, and returns once they are durable.
    pub async fn commit(&self, changes: Vec<Change>) -> Result<()> {
        self.commit_to(Survives::PowerCut, changes).await
    }

    /// For changes that may mean nothing after a reboot, and so need not wait for the disk.
    pub async fn commit_to(&self, survives: Survives, changes: Vec<Change>) -> Result<()> {
        self.writer.commit(changes, survives).await
    }

    /// Queues a change that nobody should wait for. A crash within the next moment loses it.
    pub async fn defer(&self, change: Change) {
        self.defer_all(vec![change]).await;
    }

    /// All are applied or none.
    pub async fn defer_all(&self, changes: Vec<Change>) {
        self.writer.defer(changes).await;
    }

    /// Yields each sandbox that gets an event, once that can be read.
    pub fn watch_events(&self) -> tokio::sync::broadcast::Receiver<model::SandboxId> {
        self.writer.events.subscribe()
    }

    /// Returns once queries see every change deferred so far.
    pub async fn flush(&self) -> Result<()> {
        self.commit_to(Survives::ServerCrash, Vec::new()).await
    }
}
