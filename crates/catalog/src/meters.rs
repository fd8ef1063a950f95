//! Writing meters. Each is read, moved and written back within the transaction, so whoever knows of something that a sandbox
//! has used can enter it, on any node, and a change of state and its entry are committed together.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::{from_str, to_string as json};
use sqlx::{AnyConnection, query, query_as, query_scalar};

use crate::model::{Entry, Labels, Meter, NodeId, Reading, Sandbox, SandboxId, Size, Snapshots};
use crate::{Change, Result};

#[derive(Debug)]
pub enum MeterChange {
    /// Only a record makes a meter. Without one, the other entries are dropped.
    Enter { sandbox: SandboxId, at: Timestamp, entries: Vec<Entry> },
    /// The processes had ended before anybody noticed: at that time, or else when their node was last seen.
    Interrupt(SandboxId, Option<Timestamp>),
    /// A node's processes were there at that time.
    Seen(NodeId, Timestamp),
    /// From the store. What the catalog has stays if it is newer.
    Restore(Box<Meter>),
    /// The store has this reading.
    MarkSaved(SandboxId, Box<Reading>),
}

impl Change {
    pub fn meter(sandbox: SandboxId, entries: Vec<Entry>) -> Self {
        Self::Meters(MeterChange::Enter { sandbox, at: Timestamp::now(), entries })
    }

    pub fn meter_record(record: &Arc<Sandbox>) -> Self {
        Self::meter(record.id.clone(), vec![Entry::Record(record.clone())])
    }

    /// For what has happened before now. It counts from then, or from the meter's last entry if that is later.
    pub fn meter_since(at: Timestamp, sandbox: SandboxId, entry: Entry) -> Self {
        Self::Meters(MeterChange::Enter { sandbox, at, entries: vec![entry] })
    }
}

/// The columns from `team` to `gauges`.
pub(crate) type MeterRow = (String, i64, String, String, String, String);

pub(crate) fn parse(
    sandbox: SandboxId,
    (team, began_at, labels, metadata, reading, gauges): MeterRow,
) -> Result<Meter> {
    Ok(Meter {
        sandbox,
        team: team.as_str().into(),
        began_at: Timestamp::from_microsecond(began_at).unwrap_or_default(),
        labels: from_str(&labels)?,
        metadata: from_str(&metadata)?,
        reading: from_str(&reading)?,
        gauges: from_str(&gauges)?,
    })
}

/// The update locks the row against the other nodes.
async fn take(db: &mut AnyConnection, sandbox: &SandboxId) -> Result<Option<Meter>> {
    let take = query_as(
        "UPDATE meters SET read_at = read_at WHERE sandbox = $1
         RETURNING team, began_at, labels, metadata, reading, gauges",
    );
    let row = take.bind(sandbox.as_str()).fetch_all(db).await?.pop();
    row.map(|row| parse(sandbox.clone(), row)).transpose()
}

async fn put(db: &mut AnyConnection, meter: &Meter) -> Result<()> {
    let read_at = meter.reading.at.saturating_mul(1000);
    query(
        "INSERT INTO meters (sandbox, team, began_at, read_at, ended_at, labels, metadata, reading, gauges)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) ON CONFLICT (sandbox) DO UPDATE SET read_at = $4, ended_at = $5,
         labels = $6, metadata = $7, reading = $8, gauges = $9",
    )
    .bind(meter.sandbox.as_str())
    .bind(meter.team.as_str())
    .bind(meter.began_at.as_microsecond())
    .bind(read_at)
    .bind(if meter.has_ended() { read_at } else { i64::MAX })
    .bind(json(&meter.labels)?)
    .bind(json(&meter.metadata)?)
    .bind(json(&meter.reading)?)
    .bind(json(&meter.gauges)?)
    .execute(db)
    .await?;
    Ok(())
}

async fn keep_reading(db: &mut AnyConnection, meter: &Meter, is_saved: bool) -> Result<()> {
    query(
        "INSERT INTO readings (sandbox, hour, team, read_at, is_saved, reading) VALUES ($1, $2, $3, $4, $5, $6)
         ON CONFLICT (sandbox, hour) DO UPDATE SET read_at = $4, is_saved = $5, reading = $6
         WHERE readings.read_at <= $4 - $5",
    )
    .bind(meter.sandbox.as_str())
    .bind(meter.reading.hour() * 1000)
    .bind(meter.team.as_str())
    .bind(meter.reading.at * 1000)
    .bind(i64::from(is_saved))
    .bind(json(&meter.reading)?)
    .execute(db)
    .await?;
    Ok(())
}

async fn snapshots_of(db: &mut AnyConnection, sandbox: &SandboxId) -> Result<Entry> {
    let sums = query_as(
        "SELECT CAST(COALESCE(SUM(files), 0) AS BIGINT), CAST(COALESCE(SUM(image), 0) AS BIGINT)
         FROM snapshots WHERE sandbox = $1",
    );
    let (files, images): (i64, i64) = sums.bind(sandbox.as_str()).fetch_one(db).await?;
    Ok(Entry::Snapshots(Snapshots { files: Size(files as u64), images: Size(images as u64) }))
}

pub(crate) async fn count_snapshots(db: &mut AnyConnection, sandbox: &SandboxId) -> Result<()> {
    let entry = snapshots_of(db, sandbox).await?;
    enter(db, sandbox, Timestamp::now(), &[entry]).await
}

async fn root_of(db: &mut AnyConnection, sandbox: &SandboxId) -> Result<SandboxId> {
    let labels = query_scalar("SELECT labels FROM meters WHERE sandbox = $1").bind(sandbox.as_str());
    let labels: Option<Labels> = crate::query::parse(labels.fetch_optional(db).await?)?.pop();
    Ok(labels.and_then(|labels| labels.parent).unwrap_or_else(|| sandbox.clone()))
}

async fn enter(db: &mut AnyConnection, sandbox: &SandboxId, at: Timestamp, entries: &[Entry]) -> Result<()> {
    let record = entries.iter().find_map(|entry| if let Entry::Record(it) = entry { Some(it) } else { None });
    let mut meter = match (take(db, sandbox).await?, record) {
        (Some(meter), _) => meter,
        (None, Some(record)) => {
            let root = match &record.parent {
                Some(parent) => Some(root_of(db, parent).await?),
                None => None,
            };
            Meter::new(record, root, at)
        }
        (None, None) => return Ok(()),
    };
    entries.iter().for_each(|entry| meter.enter(at, entry));
    put(db, &meter).await?;
    keep_reading(db, &meter, false).await
}

impl MeterChange {
    pub(crate) async fn apply(&self, db: &mut AnyConnection) -> Result<()> {
        match self {
            Self::Enter { sandbox, at, entries } => enter(db, sandbox, *at, entries).await,
            Self::Interrupt(sandbox, at) => {
                let Some(meter) = take(db, sandbox).await? else { return Ok(()) };
                let seen =
                    query_scalar("SELECT seen_at FROM nodes WHERE id = $1").bind(meter.gauges.node.as_str());
                let seen =
                    seen.fetch_optional(&mut *db).await?.and_then(|at| Timestamp::from_microsecond(at).ok());
                // A meter from the store may count snapshots that have gone since.
                let entries = [Entry::Halted, snapshots_of(db, sandbox).await?];
                enter(db, sandbox, at.or(seen).unwrap_or_default(), &entries).await
            }
            Self::Seen(node, at) => {
                let seen = query("UPDATE nodes SET seen_at = $2 WHERE id = $1").bind(node.as_str());
                Ok(seen.bind(at.as_microsecond()).execute(db).await.map(drop)?)
            }
            Self::Restore(meter) => {
                if take(db, &meter.sandbox).await?.is_none_or(|known| known.reading.at < meter.reading.at) {
                    put(db, meter).await?;
                }
                keep_reading(db, meter, true).await
            }
            Self::MarkSaved(sandbox, reading) => {
                let mark = query(
                    "UPDATE readings SET is_saved = 1 WHERE sandbox = $1 AND hour = $2 AND reading = $3",
                );
                let mark = mark.bind(sandbox.as_str()).bind(reading.hour() * 1000).bind(json(reading)?);
                Ok(mark.execute(db).await.map(drop)?)
            }
        }
    }
}
