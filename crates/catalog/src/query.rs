//! Everything that can be read from the catalog.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use sqlx::{AssertSqlSafe, query_as, query_scalar};

use crate::model::{
    Command, CommandId, Event, KeptOutput, NodeId, Sandbox, SandboxId, Snapshot, StateKind, SubvolumeId,
    TeamId,
};
use crate::{Catalog, Result};

/// Which sandboxes to list. They come newest first unless `oldest_first` is set.
#[derive(Debug, Clone, Default)]
pub struct Filter {
    /// Empty means all that are not removed or purged.
    pub states: Vec<StateKind>,
    /// All pairs must match.
    pub metadata: Vec<(String, String)>,
    pub template: Option<String>,
    /// Part of the id, name or template, or of a metadata value. The case of ASCII letters does not count.
    pub search: Option<String>,
    pub created_from: Option<Timestamp>,
    pub oldest_first: bool,
    pub after: Option<Cursor>,
}

/// A place in a list that stays put when sandboxes come and go.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cursor(i64, String);

impl Cursor {
    pub fn after(sandbox: &Sandbox) -> Self {
        Self(sandbox.created_at.as_microsecond(), sandbox.id.to_string())
    }

    pub fn after_snapshot(snapshot: &Snapshot) -> Self {
        Self(snapshot.created_at.as_microsecond(), snapshot.id.to_string())
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{}", self.0, self.1)
    }
}

impl FromStr for Cursor {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let parsed = text
            .split_once('-')
            .and_then(|(at, id)| Some(Self(at.parse().ok()?, id.parse::<SandboxId>().ok()?.0)));
        parsed.ok_or("the page token is not one that this server gave out")
    }
}

pub(crate) fn parse<T: DeserializeOwned>(records: impl IntoIterator<Item = String>) -> Result<Vec<T>> {
    records.into_iter().map(|record| Ok(serde_json::from_str(&record)?)).collect()
}

pub(crate) fn numbered(rows: Vec<(i64, String)>) -> Result<Vec<(u32, Event)>> {
    rows.into_iter().map(|(sequence, record)| Ok((sequence as u32, serde_json::from_str(&record)?))).collect()
}

fn command((record, outcome): (String, Option<String>)) -> Result<Command> {
    Ok(Command { outcome: parse(outcome)?.pop(), ..serde_json::from_str(&record)? })
}

impl Catalog {
    pub async fn boot_id(&self, node: &NodeId) -> Result<Option<String>> {
        let query = query_scalar("SELECT boot_id FROM nodes WHERE id = $1").bind(node.as_str());
        Ok(query.fetch_optional(&self.reader).await?)
    }

    pub async fn sandbox(&self, id: &SandboxId) -> Result<Option<Sandbox>> {
        let query = query_scalar("SELECT record FROM sandboxes WHERE id = $1").bind(id.as_str());
        Ok(parse(query.fetch_optional(&self.reader).await?)?.pop())
    }

    /// The sandbox that has the name, or else the newest that had it.
    pub async fn sandbox_named(&self, team: &TeamId, name: &str) -> Result<Option<SandboxId>> {
        let query = query_scalar(
            "SELECT id FROM sandboxes WHERE team = $1 AND name = $2
             ORDER BY state = 'purged', state = 'removed', created_at DESC LIMIT 1",
        );
        Ok(query.bind(team.as_str()).bind(name).fetch_optional(&self.reader).await?.map(SandboxId))
    }

    pub async fn sandboxes(&self, team: &TeamId, filter: &Filter, limit: u32) -> Result<Vec<Sandbox>> {
        // SQLite would take a NUL for the end of the pattern.
        if filter.search.as_ref().is_some_and(|text| text.contains('\0')) {
            return Ok(Vec::new());
        }
        let states = if filter.states.is_empty() { &StateKind::PRESENT[..] } else { &filter.states };
        let states: Vec<_> = states.iter().map(|state| format!("'{}'", state.as_str())).collect();
        let (beyond, order, start) =
            if filter.oldest_first { (">", "ASC", i64::MIN) } else { ("<", "DESC", i64::MAX) };
        let mut sql = format!(
            "SELECT record FROM sandboxes WHERE team = $1 AND state IN ({}) AND created_at >= $2
             AND (created_at, id) {beyond} ($3, $4) AND template_name = COALESCE($5, template_name)",
            states.join(", ")
        );
        for key in (7..).step_by(2).take(filter.metadata.len()) {
            sql += &format!(
                " AND EXISTS (SELECT 1 FROM sandbox_metadata WHERE sandbox = id AND key = ${key} AND value = ${})",
                key + 1
            );
        }
        if filter.search.is_some() {
            let like = format!(r"LIKE LOWER(${}) ESCAPE '\'", 7 + 2 * filter.metadata.len());
            sql += &format!(
                " AND (id {like} OR LOWER(name) {like} OR LOWER(template_name) {like}
                 OR EXISTS (SELECT 1 FROM sandbox_metadata WHERE sandbox = id AND LOWER(value) {like}))"
            );
        }
        sql += &format!(" ORDER BY created_at {order}, id {order} LIMIT $6");

        let mut query = query_scalar(AssertSqlSafe(sql))
            .bind(team.as_str())
            .bind(filter.created_from.map_or(i64::MIN, |from| from.as_microsecond()))
            .bind(filter.after.as_ref().map_or(start, |cursor| cursor.0))
            .bind(filter.after.as_ref().map_or("", |cursor| cursor.1.as_str()))
            .bind(filter.template.as_deref())
            .bind(i64::from(limit));
        for (key, value) in &filter.metadata {
            query = query.bind(key).bind(value);
        }
        if let Some(text) = &filter.search {
            query = query
                .bind(format!("%{}%", text.replace('\\', r"\\").replace('%', r"\%").replace('_', r"\_")));
        }
        parse(query.fetch_all(&self.reader).await?)
    }

    /// A node's sandboxes in one state, those due soonest first.
    pub async fn sandboxes_in(&self, node: &NodeId, state: StateKind) -> Result<Vec<Sandbox>> {
        let query =
            query_scalar("SELECT record FROM sandboxes WHERE node = $1 AND state = $2 ORDER BY due_at");
        parse(query.bind(node.as_str()).bind(state.as_str()).fetch_all(&self.reader).await?)
    }

    pub async fn count_by_state(&self, team: &TeamId) -> Result<Vec<(String, i64)>> {
        let query = query_as("SELECT state, COUNT(*) FROM sandboxes WHERE team = $1 GROUP BY state");
        Ok(query.bind(team.as_str()).fetch_all(&self.reader).await?)
    }

    pub async fn count_on_node(&self, node: &NodeId) -> Result<Vec<(String, i64)>> {
        let query = query_as("SELECT state, COUNT(*) FROM sandboxes WHERE node = $1 GROUP BY state");
        Ok(query.bind(node.as_str()).fetch_all(&self.reader).await?)
    }

    /// The node's next sandboxes to fall due, and when.
    pub async fn due(&self, node: &NodeId, limit: u32) -> Result<Vec<(SandboxId, Timestamp)>> {
        let query = query_as(
            "SELECT id, due_at FROM sandboxes WHERE node = $1 AND due_at IS NOT NULL ORDER BY due_at LIMIT $2",
        );
        let rows = query.bind(node.as_str()).bind(i64::from(limit)).fetch_all(&self.reader).await?;
        let time = |at| Timestamp::from_microsecond(at).unwrap_or(Timestamp::MAX);
        Ok(rows.into_iter().map(|(id, at)| (SandboxId(id), time(at))).collect())
    }

    /// Events with their sequence numbers, oldest first.
    pub async fn events(&self, sandbox: &SandboxId, after: u32, limit: u32) -> Result<Vec<(u32, Event)>> {
        let query = query_as(
            "SELECT sequence, record FROM events WHERE sandbox = $1 AND sequence > $2 ORDER BY sequence LIMIT $3",
        );
        let query = query.bind(sandbox.as_str()).bind(i64::from(after)).bind(i64::from(limit));
        numbered(query.fetch_all(&self.reader).await?)
    }

    /// Newest first.
    pub async fn commands(
        &self,
        sandbox: &SandboxId,
        running_only: bool,
        limit: u32,
    ) -> Result<Vec<Command>> {
        let query = query_as(
            "SELECT record, outcome FROM commands WHERE sandbox = $1 AND (outcome IS NULL OR $2 = 0)
             ORDER BY started_at DESC LIMIT $3",
        );
        let query = query.bind(sandbox.as_str()).bind(i64::from(running_only)).bind(i64::from(limit));
        query.fetch_all(&self.reader).await?.into_iter().map(command).collect()
    }

    pub async fn command(&self, sandbox: &SandboxId, id: &CommandId) -> Result<Option<Command>> {
        let query = query_as("SELECT record, outcome FROM commands WHERE sandbox = $1 AND id = $2");
        query
            .bind(sandbox.as_str())
            .bind(id.as_str())
            .fetch_optional(&self.reader)
            .await?
            .map(command)
            .transpose()
    }

    pub async fn output(&self, sandbox: &SandboxId, id: &CommandId) -> Result<KeptOutput> {
        let query = query_as("SELECT output_end, output FROM commands WHERE sandbox = $1 AND id = $2");
        let row = query.bind(sandbox.as_str()).bind(id.as_str()).fetch_optional(&self.reader).await?;
        let (end, pieces): (i64, Option<String>) = row.unwrap_or_default();
        Ok(KeptOutput { end: end as u64, pieces: parse(pieces)?.pop().unwrap_or_default() })
    }

    /// For the newest commands, how much of their output has been seen.
    pub async fn output_ends(&self, sandbox: &SandboxId, limit: u32) -> Result<Vec<(String, i64)>> {
        let query = query_as(
            "SELECT id, output_end FROM commands WHERE sandbox = $1 ORDER BY started_at DESC LIMIT $2",
        );
        Ok(query.bind(sandbox.as_str()).bind(i64::from(limit)).fetch_all(&self.reader).await?)
    }

    /// 0 if it has none.
    pub async fn last_event(&self, sandbox: &SandboxId) -> Result<u32> {
        let query = query_scalar("SELECT COALESCE(MAX(sequence), 0) FROM events WHERE sandbox = $1");
        Ok(query.bind(sandbox.as_str()).fetch_one(&self.reader).await.map(|last: i64| last as u32)?)
    }

    /// The newest run of a service.
    pub async fn service_command(&self, sandbox: &SandboxId, service: &str) -> Result<Option<Command>> {
        let query = query_as(
            "SELECT record, outcome FROM commands WHERE sandbox = $1 AND service = $2
             ORDER BY outcome IS NULL DESC, started_at DESC LIMIT 1",
        );
        query
            .bind(sandbox.as_str())
            .bind(service)
            .fetch_optional(&self.reader)
            .await?
            .map(command)
            .transpose()
    }

    pub async fn workers(&self, parent: &SandboxId) -> Result<Vec<SandboxId>> {
        let query = query_scalar("SELECT id FROM sandboxes WHERE parent = $1 AND state <> 'purged'");
        Ok(query.bind(parent.as_str()).fetch_all(&self.reader).await?.into_iter().map(SandboxId).collect())
    }

    /// Workers that have outlived their parent.
    pub async fn orphans(&self, node: &NodeId) -> Result<Vec<SandboxId>> {
        let query = query_scalar(
            "SELECT id FROM sandboxes AS worker WHERE parent IS NOT NULL AND node = $1 AND state <> 'purged'
             AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE id = worker.parent AND state NOT IN ('removed', 'purged'))",
        );
        Ok(query.bind(node.as_str()).fetch_all(&self.reader).await?.into_iter().map(SandboxId).collect())
    }

    /// By id or name.
    pub async fn snapshot(&self, team: &TeamId, reference: &str) -> Result<Option<Snapshot>> {
        let query = query_scalar("SELECT record FROM snapshots WHERE team = $1 AND (id = $2 OR name = $2)");
        Ok(parse(query.bind(team.as_str()).bind(reference).fetch_optional(&self.reader).await?)?.pop())
    }

    /// Newest first.
    pub async fn snapshots(
        &self,
        team: &TeamId,
        sandbox: Option<&SandboxId>,
        after: Option<&Cursor>,
        limit: u32,
    ) -> Result<Vec<Snapshot>> {
        let query = query_scalar(
            "SELECT record FROM snapshots WHERE team = $1 AND sandbox = COALESCE($2, sandbox)
             AND (created_at, id) < ($3, $4) ORDER BY created_at DESC, id DESC LIMIT $5",
        );
        let query = query.bind(team.as_str()).bind(sandbox.map(SandboxId::as_str));
        let query = query.bind(after.map_or(i64::MAX, |at| at.0)).bind(after.map_or("", |at| &at.1));
        parse(query.bind(i64::from(limit)).fetch_all(&self.reader).await?)
    }

    pub async fn next_snapshot_to_expire(&self, node: &NodeId) -> Result<Option<Snapshot>> {
        let query = query_scalar(
            "SELECT record FROM snapshots WHERE node = $1 AND expires_at IS NOT NULL ORDER BY expires_at LIMIT 1",
        );
        Ok(parse(query.bind(node.as_str()).fetch_optional(&self.reader).await?)?.pop())
    }

    pub async fn disposable_subvolumes(&self, node: &NodeId) -> Result<Vec<SubvolumeId>> {
        let query = query_scalar("SELECT id FROM disposable_subvolumes WHERE node = $1").bind(node.as_str());
        let ids: Vec<i64> = query.fetch_all(&self.reader).await?;
        Ok(ids.into_iter().map(|id| SubvolumeId(id as u64)).collect())
    }
}
