//! Reading meters: over a period, and for the store.

use jiff::Timestamp;
use serde_json::from_str;
use sqlx::any::AnyRow;
use sqlx::{AssertSqlSafe, Row, query, query_as, query_scalar};

use crate::meters::{self, MeterRow};
use crate::model::{Figures, Labels, Metadata, Meter, Reading, Sandbox, SandboxId, TeamId};
use crate::{Catalog, Result};

/// It starts on the hour, and ends on the hour or now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Period {
    pub since: Timestamp,
    pub until: Timestamp,
    is_open: bool,
}

impl Period {
    /// The shortest that covers those times, as far as they have passed.
    pub fn around(since: Timestamp, until: Option<Timestamp>) -> Self {
        let now = Timestamp::now();
        let time = |millis| Timestamp::from_millisecond(millis).unwrap_or(now);
        let since = time(Reading::hour_of(since.clamp(Timestamp::UNIX_EPOCH, now).as_millisecond()));
        let until =
            until.map(|until| time(Reading::hour_from(until.as_millisecond()))).filter(|it| *it < now);
        Self { since, until: until.unwrap_or(now).max(since), is_open: until.is_none() }
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Among<'a> {
    All,
    Team(&'a TeamId),
    Sandboxes(&'a [SandboxId]),
}

impl Among<'_> {
    pub fn includes(&self, record: &Sandbox) -> bool {
        match self {
            Self::All => true,
            Self::Team(team) => record.team == **team,
            Self::Sandboxes(ids) => ids.contains(&record.id),
        }
    }
}

/// What one sandbox has used in a period.
#[derive(Debug)]
pub struct Metered {
    pub sandbox: SandboxId,
    pub team: TeamId,
    pub began_at: Timestamp,
    pub labels: Labels,
    /// Empty unless it was asked for.
    pub metadata: Metadata,
    pub figures: Figures,
    /// What each second adds at the period's end.
    pub rates: Figures,
}

fn metered(row: &AnyRow, period: Period) -> Result<Metered> {
    let (since, until) = (period.since.as_millisecond(), period.until.as_millisecond());
    let reading = |column| -> Result<Option<Reading>> {
        Ok(Some(row.try_get::<&str, _>(column)?).filter(|text| !text.is_empty()).map(from_str).transpose()?)
    };
    let last = reading(5)?.unwrap_or_default();
    let first = reading(6)?.or(Some(last).filter(|last| last.at < since)).unwrap_or_default();
    Ok(Metered {
        sandbox: SandboxId(row.try_get(0)?),
        team: row.try_get::<&str, _>(1)?.into(),
        began_at: Timestamp::from_microsecond(row.try_get(2)?).unwrap_or_default(),
        labels: from_str(row.try_get(3)?)?,
        metadata: from_str(row.try_get(4)?)?,
        figures: last.totals_at(until).since(first.totals_at(since)),
        rates: last.rates,
    })
}

impl Catalog {
    /// Visits each meter that has counted in the period. Its cost does not depend on the period's length.
    pub async fn usage(
        &self,
        among: Among<'_>,
        period: Period,
        with_metadata: bool,
        mut visit: impl FnMut(Metered) + Send,
    ) -> Result<()> {
        let before = |time| {
            format!(
                "COALESCE((SELECT reading FROM readings WHERE readings.sandbox = meters.sandbox AND hour < {time}
                 ORDER BY hour DESC LIMIT 1), '')"
            )
        };
        let (condition, names): (_, Vec<_>) = match among {
            Among::All => ("ended_at >= $1".into(), Vec::new()),
            Among::Team(team) => ("ended_at >= $1 AND team = $3".into(), vec![team.as_str()]),
            Among::Sandboxes([]) => return Ok(()),
            Among::Sandboxes(ids) => {
                let places: Vec<_> = (3..).take(ids.len()).map(|place| format!("${place}")).collect();
                (format!("sandbox IN ({})", places.join(", ")), ids.iter().map(SandboxId::as_str).collect())
            }
        };
        let sql = format!(
            "SELECT sandbox, team, began_at, labels, {}, CASE WHEN read_at < $2 THEN reading ELSE {} END,
             CASE WHEN read_at < $1 OR began_at >= $1 THEN '' ELSE {} END FROM meters WHERE began_at < $2 AND {condition}",
            if with_metadata { "metadata" } else { "'{}'" },
            before("$2"),
            before("$1"),
        );
        let until = if period.is_open { i64::MAX } else { period.until.as_microsecond() };
        let query = query(AssertSqlSafe(sql)).bind(period.since.as_microsecond()).bind(until);
        let query = names.into_iter().fold(query, |query, name| query.bind(name));
        self.reader.each(query, |row| metered(&row, period).map(&mut visit)).await
    }

    pub async fn meter(&self, sandbox: &SandboxId) -> Result<Option<Meter>> {
        let query = query_as(
            "SELECT team, began_at, labels, metadata, reading, gauges FROM meters WHERE sandbox = $1",
        );
        let row: Option<MeterRow> = query.bind(sandbox.as_str()).fetch_optional(&self.reader).await?;
        row.map(|row| meters::parse(sandbox.clone(), row)).transpose()
    }

    /// For each meter that has not ended, the bytes that it counts in the store.
    pub async fn stored_bytes(&self, team: &TeamId) -> Result<Vec<(SandboxId, u64)>> {
        let query = query("SELECT sandbox, gauges FROM meters WHERE team = $1 AND ended_at = $2");
        let mut found = Vec::new();
        let visit = |row: AnyRow| {
            let gauges: crate::model::Gauges = from_str(row.try_get(1)?)?;
            found.push((SandboxId(row.try_get(0)?), gauges.stored.0));
            Ok(())
        };
        self.reader.each(query.bind(team.as_str()).bind(i64::MAX), visit).await.map(|()| found)
    }

    /// Meters that have not ended, although their sandbox has no record.
    pub async fn stray_meters(&self) -> Result<Vec<SandboxId>> {
        let query = query_scalar(
            "SELECT sandbox FROM meters WHERE ended_at = $1 AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE id = sandbox)",
        );
        Ok(query.bind(i64::MAX).fetch_all(&self.reader).await?.into_iter().map(SandboxId).collect())
    }

    /// The hours in which a team has readings that the store lacks.
    pub async fn unsaved_hours(&self) -> Result<Vec<(TeamId, Timestamp)>> {
        let query = query_as("SELECT DISTINCT team, hour FROM readings WHERE is_saved = 0 ORDER BY hour");
        let time = |hour| Timestamp::from_microsecond(hour).unwrap_or_default();
        Ok(query
            .fetch_all(&self.reader)
            .await?
            .into_iter()
            .map(|(team, hour)| (TeamId(team), time(hour)))
            .collect())
    }

    /// Up to `limit` meters after that one, each with its last reading in the hour, and whether the store has that.
    pub async fn meters_in(
        &self,
        team: &TeamId,
        hour: Timestamp,
        after: Option<&SandboxId>,
        limit: u32,
    ) -> Result<Vec<(Meter, bool)>> {
        let query = query_as(
            "SELECT meters.sandbox, is_saved, meters.team, began_at, labels, metadata, readings.reading, gauges
             FROM readings JOIN meters ON meters.sandbox = readings.sandbox
             WHERE readings.team = $1 AND hour = $2 AND readings.sandbox > $3 ORDER BY readings.sandbox LIMIT $4",
        );
        let query =
            query.bind(team.as_str()).bind(hour.as_microsecond()).bind(after.map_or("", SandboxId::as_str));
        let meter = |(id, is_saved, team, began_at, labels, metadata, reading, gauges): (
            _,
            i64,
            _,
            _,
            _,
            _,
            _,
            _,
        )| {
            let meter = meters::parse(SandboxId(id), (team, began_at, labels, metadata, reading, gauges))?;
            Ok((meter, is_saved != 0))
        };
        query.bind(i64::from(limit)).fetch_all(&self.reader).await?.into_iter().map(meter).collect()
    }
}
