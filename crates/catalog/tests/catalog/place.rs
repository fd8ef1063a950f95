//! A data directory, and perhaps a PostgreSQL of its own, which listens on a socket there.

use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Result, ensure};
use hibernal_catalog::Catalog;
use rustix::process::{Pid, Signal, kill_process};
use sqlx::{AnyConnection, Connection};
use tempfile::TempDir;

pub(crate) struct Place {
    directory: TempDir,
    url: String,
    server: Option<Child>,
}

impl Place {
    pub(crate) fn sqlite() -> Result<Self> {
        let directory = tempfile::tempdir()?;
        Ok(Self {
            url: format!("sqlite://{}/catalog.db", directory.path().display()),
            directory,
            server: None,
        })
    }

    pub(crate) async fn postgres() -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let url = format!("postgres://test@localhost/postgres?host={}", directory.path().display());
        let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/postgres.sh"));
        let server =
            script.arg(directory.path()).arg("--log_min_messages=panic").stdin(Stdio::null()).spawn()?;
        let mut place = Self { directory, url, server: Some(server) };
        while place.execute("SELECT 1").await.is_err() {
            ensure!(
                place.server.iter_mut().all(|it| matches!(it.try_wait(), Ok(None))),
                "PostgreSQL has ended"
            );
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(place)
    }

    pub(crate) async fn open(&self) -> Result<Catalog> {
        let database = self.server.as_ref().map(|_| self.url.parse()).transpose()?;
        Catalog::open(self.directory.path(), &"k3j2h1g0f9e8".parse()?, database.as_ref()).await
    }

    pub(crate) async fn execute(&self, sql: &'static str) -> Result<()> {
        sqlx::any::install_default_drivers();
        sqlx::query(sql).execute(&mut AnyConnection::connect(&self.url).await?).await?;
        Ok(())
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        if let Some(server) = &mut self.server {
            let _ = kill_process(Pid::from_child(server), Signal::QUIT);
            drop(server.wait());
        }
    }
}
