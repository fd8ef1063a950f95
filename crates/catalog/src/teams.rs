//! Teams and their events: what is written of them, and read.

use std::sync::Arc;

use serde_json::to_string as json;
use sqlx::{AnyConnection, query, query_as, query_scalar};

use crate::model::{Event, Size, Team, TeamId};
use crate::{Catalog, Result};

#[derive(Debug)]
pub enum TeamChange {
    Put(Arc<Team>),
    AddEvent(TeamId, Event),
}

impl TeamChange {
    pub(crate) async fn apply(&self, db: &mut AnyConnection) -> Result<()> {
        let statement = match self {
            Self::Put(team) => query(
                "INSERT INTO teams (id, record, revision) VALUES ($1, $2, (SELECT COALESCE(MAX(revision), 0) + 1 FROM teams))
                 ON CONFLICT (id) DO UPDATE SET revision = excluded.revision, record = excluded.record",
            )
            .bind(team.id.as_str())
            .bind(json(team)?),
            Self::AddEvent(team, event) => {
                // Two nodes must not take the same number.
                let lock = query("UPDATE teams SET revision = revision WHERE id = $1");
                lock.bind(team.as_str()).execute(&mut *db).await?;
                query(
                "INSERT INTO team_events (team, sequence, record)
                 SELECT $1, COALESCE(MAX(sequence), 0) + 1, $2 FROM team_events WHERE team = $1",
            )
            .bind(team.as_str())
            .bind(json(event)?)}
        };
        statement.execute(db).await?;
        Ok(())
    }
}

impl Catalog {
    /// Those that have changed since that revision, each with its own, in the order of their changes.
    pub async fn teams_since(&self, revision: i64) -> Result<Vec<(i64, Team)>> {
        let query = query_as("SELECT revision, record FROM teams WHERE revision > $1 ORDER BY revision");
        let rows: Vec<(i64, String)> = query.bind(revision).fetch_all(&self.reader).await?;
        rows.into_iter().map(|(revision, record)| Ok((revision, serde_json::from_str(&record)?))).collect()
    }

    /// How many of the team's sandboxes count as running, their CPUs, and the memory of those and of frozen ones.
    pub async fn in_memory(&self, team: &TeamId) -> Result<(u64, u64, Size)> {
        let query = query_as(
            "SELECT COUNT(NULLIF(cpus, 0)), CAST(COALESCE(SUM(cpus), 0) AS BIGINT), CAST(COALESCE(SUM(memory), 0) AS BIGINT)
             FROM sandboxes WHERE team = $1 AND memory > 0",
        );
        let (count, cpus, bytes): (i64, i64, i64) = query.bind(team.as_str()).fetch_one(&self.reader).await?;
        Ok((count as u64, cpus as u64, Size(bytes as u64)))
    }

    /// With their sequence numbers, oldest first.
    pub async fn team_events(&self, team: &TeamId, after: u32, limit: u32) -> Result<Vec<(u32, Event)>> {
        let query = query_as(
            "SELECT sequence, record FROM team_events WHERE team = $1 AND sequence > $2 ORDER BY sequence LIMIT $3",
        );
        let query = query.bind(team.as_str()).bind(i64::from(after)).bind(i64::from(limit));
        crate::query::numbered(query.fetch_all(&self.reader).await?)
    }

    /// 0 if it has none.
    pub async fn last_team_event(&self, team: &TeamId) -> Result<u32> {
        let query = query_scalar("SELECT COALESCE(MAX(sequence), 0) FROM team_events WHERE team = $1");
        Ok(query.bind(team.as_str()).fetch_one(&self.reader).await.map(|last: i64| last as u32)?)
    }

    /// How many sandboxes the team has that are not removed, and the footprint of those and of its snapshots.
    pub async fn holdings(&self, team: &TeamId) -> Result<(u64, Size)> {
        let query = query_as(
            "SELECT COUNT(*), CAST(COALESCE(SUM(footprint), 0)
             + (SELECT COALESCE(SUM(footprint), 0) FROM snapshots WHERE team = $1) AS BIGINT)
             FROM sandboxes WHERE team = $1 AND state NOT IN ('removed', 'purged')",
        );
        let (count, bytes): (i64, i64) = query.bind(team.as_str()).fetch_one(&self.reader).await?;
        Ok((count as u64, Size(bytes as u64)))
    }
}
