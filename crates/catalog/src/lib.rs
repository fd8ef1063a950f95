//! Durable records. The SQL is plain enough for both SQLite and PostgreSQL, and the migrations are the
//! format's versions.

mod change;
mod cluster;
mod error;
mod meters;
mod migrations;
pub mod model;
mod operations;
mod outage;
mod postgres;
mod query;
mod reader;
mod saving;
mod sqlite;
mod teams;
mod templates;
mod transfer;
mod usage;
mod volumes;
mod writer;

use std::path::Path;

use anyhow::{Context, bail};
use jiff::Timestamp;

pub use self::change::{Change, Mark};
pub use self::cluster::{ClusterChange, Holdings};
pub use self::error::{Error, Result};
pub use self::meters::MeterChange;
pub use self::operations::OperationChange;
pub use self::outage::as_a_whole;
pub use self::postgres::Database;
pub use self::query::{Cursor, Filter};
use self::reader::Reader;
pub use self::teams::TeamChange;
pub use self::templates::TemplateChange;
pub use self::transfer::move_to;
pub use self::usage::{Among, Metered, Period};
pub use self::writer::Survives;
use self::writer::Writer;

#[derive(Debug)]
pub struct Catalog {
    reader: Reader,
    writer: Writer,
}

impl Catalog {
    /// Opens the catalog of the node whose data is in `directory`, making it or bringing it up to date. Without a
    /// `database` it is a SQLite file there.
    pub async fn open(
        directory: &Path,
        node: &model::NodeId,
        database: Option<&Database>,
    ) -> anyhow::Result<Self> {
        // Or the server would find an empty catalog, and end the sandboxes that it does not list.
        let opened = match (database, postgres::Serial::read(directory).await?) {
            (None, Some(_)) => bail!("this server's catalog is in PostgreSQL; name it with --catalog"),
            (Some(_), None) if sqlite::file(directory).try_exists()? => bail!(
                "this server's catalog is in its data directory; \"hibernal catalog move\" takes it to PostgreSQL"
            ),
            (None, None) => sqlite::open(directory).await.map(|(pool, it)| (pool, Writer::start(it))),
            (Some(database), known) => {
                database.open(directory, node, known).await.map(|(pool, it)| (pool, Writer::start(it)))
            }
        };
        let (pool, writer) = opened.context("cannot open the catalog")?;
        Ok(Self { reader: Reader { pool, reach: writer.reach.clone() }, writer })
    }

    /// Fails while the database is away. That is noticed within a second, or some more if it only falls silent.
    pub fn reachable_since(&self) -> Result<Timestamp> {
        self.writer.reach.borrow().clone().map_err(Error::Away)
    }

    pub async fn await_reachable(&self) {
        outage::until_back(self.writer.reach.clone()).await;
    }

    pub async fn await_outage(&self) -> Error {
        Error::Away(outage::until_away(self.writer.reach.clone()).await)
    }

    /// Applies all of the changes or none, after those deferred so far, and returns once they are durable. If the
    /// database goes away just as it commits them, this waits until it is back and tells which it was.
    pub async fn commit(&self, changes: Vec<Change>) -> Result<()> {
        self.commit_to(Survives::PowerCut, changes).await
    }

    /// For changes that may mean nothing after a reboot, and so need not wait for the disk.
    pub async fn commit_to(&self, survives: Survives, changes: Vec<Change>) -> Result<()> {
        let (waits, is_flush) = (outage::must_wait(), changes.is_empty());
        if !waits {
            self.reachable_since()?;
        }
        self.writer.commit(changes, survives, waits).await?;
        if !is_flush {
            outage::note_commit();
        }
        Ok(())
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
