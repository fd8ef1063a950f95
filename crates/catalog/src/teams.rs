//! Teams and their events: what is written of them, and read.

use std::sync::Arc;

use serde_json::to_string as json;
use sqlx::{AnyConnection, query, query_as, query_scalar};

use crate::model::{Event, Size, Team, TeamId};
use crate::query::parse;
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
                "INSERT INTO teams (id, record) VALUES ($1, $2)
                 ON CONFLICT (id) DO UPDATE SET record = excluded.record",
            )
            .bind(team.id.as_str())
            .bind(json(team)?),
            Self::AddEvent(team, event) => query(
                "INSERT INTO team_events (team, sequence, record)
                 SELECT $1, COALESCE(MAX(sequence), 0) + 1, $2 FROM team_events WHERE team = $1",
            )
            .bind(team.as_str())
            .bind(json(event)?),
        };
        statement.execute(db).await?;
        Ok(())
    }
}

impl Catalog {
    pub async fn teams(&self) -> Result<Vec<Team>> {
        parse(query_scalar("SELECT record FROM teams ORDER BY id").fetch_all(&self.reader).await?)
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
