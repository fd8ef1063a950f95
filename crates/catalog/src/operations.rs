//! Keyed commands and requests: what is written of them, and read.

use jiff::Timestamp;
use serde_json::to_string as json;
use sqlx::{AnyConnection, query, query_as, query_scalar};

use crate::model::{Operation, Sandbox, SandboxId, Snapshot, Stage, TeamId, word};
use crate::query::parse;
use crate::{Catalog, Result};

/// A time in one of these is when the change was made, which the store has then still to learn of.
#[derive(Debug)]
pub enum OperationChange {
    /// One that is void stays so.
    Put(Box<Operation>, Option<Timestamp>),
    /// Those that were started become unknown. The store need not hear, since a recovery concludes the same.
    Abandon,
    /// All that are used stay used, and lose all else.
    Void(Timestamp),
    /// Copies those of that sandbox.
    Inherit(SandboxId, Timestamp),
    MarkUnsaved(Timestamp),
    /// The store has that key as it was then.
    MarkSaved(String, Timestamp),
    Forget,
}

impl OperationChange {
    pub(crate) async fn apply(&self, sandbox: &SandboxId, db: &mut AnyConnection) -> Result<()> {
        let of_sandbox = |sql: &'static str| query(sql).bind(sandbox.as_str());
        let statement = match self {
            Self::Put(operation, at) => of_sandbox(
                "INSERT INTO operations (sandbox, key, stage, began_at, changed_at, record, command)
                 SELECT id, $2, $3, $4, $5, $6, $7 FROM sandboxes WHERE id = $1 AND state <> 'purged'
                 ON CONFLICT (sandbox, key) DO UPDATE SET stage = excluded.stage, began_at = excluded.began_at,
                 changed_at = excluded.changed_at, record = excluded.record, command = excluded.command
                 WHERE operations.stage <> 'void'",
            )
            .bind(&operation.key)
            .bind(word(&operation.stage))
            .bind(operation.began_at.as_microsecond())
            .bind(at.map(|at| at.as_microsecond()))
            .bind(json(&operation.attempt)?)
            .bind(operation.attempt.as_ref().map(|attempt| attempt.command.as_str())),
            Self::Abandon => of_sandbox("UPDATE operations SET stage = 'unknown' WHERE sandbox = $1 AND stage = 'started'"),
            Self::Void(at) => of_sandbox(
                "UPDATE operations SET stage = CASE stage WHEN 'not_run' THEN stage ELSE 'void' END, record = 'null',
                 changed_at = $2 WHERE sandbox = $1",
            )
            .bind(at.as_microsecond()),
            Self::Inherit(parent, at) => of_sandbox(
                "INSERT INTO operations (sandbox, key, stage, began_at, changed_at, record)
                 SELECT $1, key, CASE stage WHEN 'started' THEN 'unknown' ELSE stage END, began_at, $3, record
                 FROM operations WHERE sandbox = $2 AND stage <> 'not_run'",
            )
            .bind(parent.as_str())
            .bind(at.as_microsecond()),
            Self::MarkUnsaved(at) => {
                of_sandbox("UPDATE operations SET changed_at = $2 WHERE sandbox = $1").bind(at.as_microsecond())
            }
            Self::MarkSaved(key, at) => {
                of_sandbox("UPDATE operations SET changed_at = NULL WHERE sandbox = $1 AND key = $2 AND changed_at = $3")
                    .bind(key)
                    .bind(at.as_microsecond())
            }
            Self::Forget => of_sandbox("DELETE FROM operations WHERE sandbox = $1"),
        };
        Ok(statement.execute(db).await.map(drop)?)
    }
}

type Row = (String, String, i64, Option<i64>, String);

/// With when it changed, if the store lacks that change.
fn operation((key, stage, began_at, changed_at, record): Row) -> Result<(Operation, Option<Timestamp>)> {
    let time = |micros| Timestamp::from_microsecond(micros).unwrap_or_default();
    let (stage, attempt) = (serde_json::from_value(stage.into())?, serde_json::from_str(&record)?);
    Ok((Operation { key, stage, began_at: time(began_at), attempt }, changed_at.map(time)))
}

impl Catalog {
    /// With when it changed, if the store lacks that change.
    pub async fn operation(
        &self,
        sandbox: &SandboxId,
        key: &str,
    ) -> Result<Option<(Operation, Option<Timestamp>)>> {
        let query = query_as(
            "SELECT key, stage, began_at, changed_at, record FROM operations WHERE sandbox = $1 AND key = $2",
        );
        query.bind(sandbox.as_str()).bind(key).fetch_optional(&self.reader).await?.map(operation).transpose()
    }

    /// Newest first.
    pub async fn operation_keys(
        &self,
        sandbox: &SandboxId,
        stage: Option<Stage>,
        limit: u32,
    ) -> Result<Vec<String>> {
        let query = query_scalar(
            "SELECT key FROM operations WHERE sandbox = $1 AND ($2 = '' OR stage = $2) ORDER BY began_at DESC LIMIT $3",
        );
        let query = query.bind(sandbox.as_str()).bind(stage.as_ref().map(word).unwrap_or_default());
        Ok(query.bind(i64::from(limit)).fetch_all(&self.reader).await?)
    }

    pub async fn unsaved_operations(
        &self,
        sandbox: &SandboxId,
        limit: u32,
    ) -> Result<Vec<(Operation, Option<Timestamp>)>> {
        let query = query_as(
            "SELECT key, stage, began_at, changed_at, record FROM operations
             WHERE sandbox = $1 AND changed_at IS NOT NULL LIMIT $2",
        );
        let rows = query.bind(sandbox.as_str()).bind(i64::from(limit)).fetch_all(&self.reader).await?;
        rows.into_iter().map(operation).collect()
    }

    pub async fn count_operations(&self, sandbox: &SandboxId) -> Result<i64> {
        let query = query_scalar("SELECT COUNT(*) FROM operations WHERE sandbox = $1");
        Ok(query.bind(sandbox.as_str()).fetch_one(&self.reader).await?)
    }

    pub async fn size_of_operations(&self, sandbox: &SandboxId) -> Result<i64> {
        let query =
            query_scalar("SELECT COALESCE(SUM(LENGTH(record)), 0) FROM operations WHERE sandbox = $1");
        Ok(query.bind(sandbox.as_str()).fetch_one(&self.reader).await?)
    }

    pub async fn has_started_operations(&self, sandbox: &SandboxId) -> Result<bool> {
        let query = query("SELECT key FROM operations WHERE sandbox = $1 AND stage = 'started' LIMIT 1");
        Ok(query.bind(sandbox.as_str()).fetch_optional(&self.reader).await?.is_some())
    }

    /// Oldest first.
    pub async fn sandboxes_made_by(&self, team: &TeamId, key: &str) -> Result<Vec<Sandbox>> {
        let query = query_scalar(
            "SELECT record FROM sandboxes WHERE team = $1 AND request_key = $2 ORDER BY created_at, id",
        );
        parse(query.bind(team.as_str()).bind(key).fetch_all(&self.reader).await?)
    }

    pub async fn snapshot_made_by(&self, team: &TeamId, key: &str) -> Result<Option<Snapshot>> {
        let query = query_scalar("SELECT record FROM snapshots WHERE team = $1 AND request_key = $2");
        Ok(parse(query.bind(team.as_str()).bind(key).fetch_optional(&self.reader).await?)?.pop())
    }
}
