//! A catalog in the data directory.

use std::path::{Path, PathBuf};

use sqlx::any::AnyPoolOptions;
use sqlx::{AnyConnection, AnyPool, ConnectOptions, Executor};

use crate::writer::{Applied, Survives};
use crate::{Change, Error, Result, migrations, writer};

const READERS: u32 = 3;
/// Space that is given up when the disk fills, so that sandboxes can still be paused and removed.
const BALLAST: u64 = 16 << 20;

pub(crate) fn file(directory: &Path) -> PathBuf {
    directory.join("catalog.db")
}

pub(crate) async fn open(directory: &Path) -> anyhow::Result<(AnyPool, Session)> {
    sqlx::any::install_default_drivers();
    let ballast = directory.join("catalog.ballast");
    drop(tokio::fs::remove_file(&ballast).await);
    let options = sqlx::sqlite::SqliteConnectOptions::new().filename(file(directory));
    let pool = AnyPoolOptions::new()
        .max_connections(READERS + 1)
        .test_before_acquire(false)
        .after_connect(|connection, _| {
            let pragmas =
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON";
            Box::pin(async move { connection.execute(pragmas).await.map(drop) })
        })
        .connect(options.create_if_missing(true).to_url_lossy().as_str())
        .await?;
    migrations::run(&pool).await?;
    let connection = pool.acquire().await?.detach();
    Ok((pool, Session { connection, survives: None, ballast, has_ballast: false }))
}

pub(crate) struct Session {
    pub(crate) connection: AnyConnection,
    /// What the connection is set to.
    survives: Option<Survives>,
    ballast: PathBuf,
    has_ballast: bool,
}

impl writer::Session for Session {
    async fn apply(&mut self, changes: &[&Change], survives: Survives) -> Result<Applied> {
        if changes.is_empty() {
            return Ok(Applied::Yes);
        }
        loop {
            let Err(error) = self.transact(changes, survives).await else { return Ok(Applied::Yes) };
            // SQLite has rolled back by itself after some errors, which sqlx's own transactions lose track of.
            drop(self.execute("ROLLBACK").await);
            if !matches!(error, Error::DiskFull) || !std::mem::take(&mut self.has_ballast) {
                return Err(error);
            }
            drop(tokio::fs::remove_file(&self.ballast).await);
        }
    }

    async fn tend(&mut self) -> Result<bool> {
        self.has_ballast = self.has_ballast || take_ballast(self.ballast.clone()).await;
        Ok(false)
    }
}

impl Session {
    async fn transact(&mut self, changes: &[&Change], survives: Survives) -> Result<()> {
        if self.survives != Some(survives) {
            let level = match survives {
                Survives::PowerCut => "PRAGMA synchronous = FULL",
                Survives::ServerCrash => "PRAGMA synchronous = NORMAL",
            };
            // This takes effect as it is parsed, so it must not be served from the cache of statements.
            sqlx::query(level).persistent(false).execute(&mut self.connection).await?;
            self.survives = Some(survives);
        }
        self.execute("BEGIN").await?;
        for change in changes {
            change.apply(&mut self.connection).await?;
        }
        self.execute("COMMIT").await
    }

    async fn execute(&mut self, sql: &'static str) -> Result<()> {
        Ok(sqlx::query(sql).execute(&mut self.connection).await.map(drop)?)
    }
}

/// False where the disk has too little room to spare.
async fn take_ballast(path: PathBuf) -> bool {
    let take = move || {
        let file = std::fs::File::create(path)?;
        let space = rustix::fs::fstatvfs(&file)?;
        if space.f_bavail * space.f_frsize < 2 * BALLAST {
            return Ok(false);
        }
        rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, BALLAST)?;
        std::io::Result::Ok(true)
    };
    matches!(tokio::task::spawn_blocking(take).await, Ok(Ok(true)))
}
