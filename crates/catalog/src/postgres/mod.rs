//! A catalog in PostgreSQL.

mod serial;
mod session;

use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sqlx::any::{AnyConnectOptions, AnyPoolOptions};
use sqlx::postgres::PgConnectOptions;
use sqlx::{AnyConnection, AnyPool, query, query_as};

pub(crate) use self::serial::Serial;
use self::session::Session;
use crate::migrations;
use crate::model::NodeId;

const READERS: u32 = 8;
/// For a connection.
const PATIENCE: Duration = Duration::from_secs(5);

/// A URL, which may hold a password.
#[derive(Clone)]
pub struct Database {
    options: AnyConnectOptions,
    place: String,
}

impl FromStr for Database {
    type Err = anyhow::Error;

    fn from_str(url: &str) -> Result<Self> {
        let (url, form) = (url.trim(), "a catalog looks like postgres://USER:PASSWORD@HOST:PORT/DATABASE");
        ensure!(["postgres://", "postgresql://"].iter().any(|scheme| url.starts_with(scheme)), form);
        let parsed: PgConnectOptions = url.parse().context(form)?;
        let host = parsed.get_socket().map_or(parsed.get_host().into(), |path| path.to_string_lossy());
        let name = parsed.get_database().unwrap_or(parsed.get_username());
        Ok(Self { options: url.parse()?, place: format!("{name} on {host}:{}", parsed.get_port()) })
    }
}

impl fmt::Display for Database {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the database {}", self.place)
    }
}

impl fmt::Debug for Database {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl Database {
    /// With its format brought up to date.
    pub(crate) async fn connect(&self) -> Result<AnyPool> {
        sqlx::any::install_default_drivers();
        // A pool would only say that it has timed out.
        session::connect(&self.options).await.with_context(|| format!("cannot connect to {self}"))?;
        let pool = AnyPoolOptions::new().max_connections(READERS).acquire_timeout(PATIENCE);
        let pool = pool.connect_lazy_with(self.options.clone());
        migrations::run(&pool).await.map(|()| pool)
    }

    /// Makes this process the node's one writer. The data directory has `known` of that many of its transactions.
    pub(crate) async fn open(
        &self,
        directory: &Path,
        node: &NodeId,
        known: Option<i64>,
    ) -> Result<(AnyPool, Session)> {
        let pool = self.connect().await?;
        let (mut transaction, token) = (pool.begin().await?, rand::random());
        let found = self.enrol(&mut transaction, node, token).await?;
        ensure!(
            found.is_some() || known.is_none(),
            "{self} is empty, though this server has a catalog; check --catalog"
        );
        // An older catalog may list as disposable what has since become a sandbox's disk.
        ensure!(
            found >= known,
            "{self} has lost changes that this server has made; restore it to its last moment, or recover from the \
             store with an empty data directory and an empty database"
        );
        transaction.commit().await?;
        let serial = Serial::create(directory, found.unwrap_or(0)).await?;
        Ok((pool, Session::new(self.options.clone(), node.clone(), token, serial)))
    }

    /// Returns how many transactions the node has committed, if it was known.
    pub(crate) async fn enrol(
        &self,
        db: &mut AnyConnection,
        node: &NodeId,
        token: i64,
    ) -> Result<Option<i64>> {
        query("LOCK TABLE writers").execute(&mut *db).await?;
        let writers: Vec<(String, i64)> =
            query_as("SELECT node, serial FROM writers").fetch_all(&mut *db).await?;
        ensure!(
            writers.iter().all(|(other, _)| other == node.as_str()),
            "{self} holds another server's catalog; give this one a database of its own"
        );
        let enrol = "INSERT INTO writers (node, token, serial) VALUES ($1, $2, 0)
                     ON CONFLICT (node) DO UPDATE SET token = excluded.token";
        query(enrol).bind(node.as_str()).bind(token).execute(db).await?;
        Ok(writers.first().map(|(_, serial)| *serial))
    }
}
