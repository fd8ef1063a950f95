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

pub(crate) use self::serial::{Counts, Serial};
use self::session::Session;
use crate::migrations;
use crate::model::NodeId;

const READERS: u32 = 8;
/// For a connection.
const PATIENCE: Duration = Duration::from_secs(5);
const PARAMETERS: [&str; 11] = [
    "application_name",
    "dbname",
    "host",
    "options",
    "password",
    "port",
    "sslcert",
    "sslkey",
    "sslmode",
    "sslrootcert",
    "user",
];

/// A URL, which may hold a password.
#[derive(Clone)]
pub struct Database {
    options: AnyConnectOptions,
    place: String,
    is_shared: bool,
}

impl FromStr for Database {
    type Err = anyhow::Error;

    fn from_str(url: &str) -> Result<Self> {
        let (url, form) = (url.trim(), "a catalog looks like postgres://USER:PASSWORD@HOST:PORT/DATABASE");
        ensure!(["postgres://", "postgresql://"].iter().any(|scheme| url.starts_with(scheme)), form);
        let parts: url::Url = url.parse().context(form)?;
        // Either would put a password into the log.
        ensure!(
            !parts.path().contains('@') && parts.fragment().is_none(),
            "write / ? and # in the catalog's password as %2F %3F and %23"
        );
        ensure!(
            parts.query_pairs().all(|(name, _)| PARAMETERS.contains(&&*name)),
            "the catalog's URL takes only these parameters: {}",
            PARAMETERS.join(", ")
        );
        let parsed: PgConnectOptions = url.parse().context(form)?;
        let host = parsed.get_socket().map_or(parsed.get_host().into(), |path| path.to_string_lossy());
        let name = parsed.get_database().unwrap_or(parsed.get_username());
        Ok(Self {
            options: url.parse()?,
            place: format!("{name} on {host}:{}", parsed.get_port()),
            is_shared: false,
        })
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
    /// For a node of a cluster.
    pub fn shared(self) -> Self {
        Self { is_shared: true, ..self }
    }

    /// With its format brought up to date.
    pub(crate) async fn connect(&self) -> Result<AnyPool> {
        sqlx::any::install_default_drivers();
        // A pool would only say that it has timed out.
        session::connect(&self.options).await.with_context(|| format!("cannot connect to {self}"))?;
        let pool = AnyPoolOptions::new().max_connections(READERS).acquire_timeout(PATIENCE);
        let pool = pool.connect_lazy_with(self.options.clone());
        migrations::run(&pool).await.map(|()| pool)
    }

    /// Makes this process the node's one writer. `known` is what the data directory says.
    pub(crate) async fn open(
        &self,
        directory: &Path,
        node: &NodeId,
        known: Option<Counts>,
    ) -> Result<(AnyPool, Session)> {
        let pool = self.connect().await?;
        let mut transaction = pool.begin().await?;
        let found = self.enrol(&mut transaction, node).await?;
        if let Some(known) = known {
            let empty = || format!("{self} is empty, though this server has a catalog; check --catalog");
            let is_new = (known.starts, known.commits) == (1, 0);
            let found = found.or(is_new.then(Counts::default)).with_context(empty)?;
            ensure!(
                found.starts <= known.starts,
                "{self} has since been used with another copy of this data directory"
            );
            // An older catalog may list as disposable what has since become a sandbox's disk.
            ensure!(
                found.commits >= known.commits,
                "{self} has lost changes that this server has made; restore it to its last moment, or recover from the \
                 store with an empty data directory and an empty database"
            );
        }
        let found = found.unwrap_or_default();
        let starts = found.starts + 1;
        let serial = Serial::write(directory, Counts { starts, ..found }).await?;
        let start = query("UPDATE writers SET starts = $2, is_fenced = 0 WHERE node = $1")
            .bind(node.as_str())
            .bind(starts);
        start.execute(&mut *transaction).await?;
        transaction.commit().await?;
        Ok((pool, Session::new(self.options.clone(), node.clone(), serial)))
    }

    /// Gives the node a row, which is locked until the transaction ends. Returns what it held, if it was there before.
    pub(crate) async fn enrol(&self, db: &mut AnyConnection, node: &NodeId) -> Result<Option<Counts>> {
        if !self.is_shared {
            query("LOCK TABLE writers").execute(&mut *db).await?;
            let is_cluster = query("SELECT node FROM members").fetch_optional(&mut *db).await?.is_some();
            ensure!(!is_cluster, "{self} holds a cluster's catalog; join that with --cluster");
            let other = query("SELECT node FROM writers WHERE node <> $1").bind(node.as_str());
            ensure!(
                other.fetch_optional(&mut *db).await?.is_none(),
                "{self} holds another server's catalog; give this one a database of its own"
            );
        }
        let own =
            query_as("SELECT starts, commits FROM writers WHERE node = $1 FOR UPDATE").bind(node.as_str());
        let found = own.fetch_optional(&mut *db).await?.map(|(starts, commits)| Counts { starts, commits });
        let enrol = "INSERT INTO writers (node, starts, commits, is_fenced) VALUES ($1, 0, 0, 0) ON CONFLICT DO NOTHING";
        query(enrol).bind(node.as_str()).execute(db).await?;
        Ok(found)
    }
}
