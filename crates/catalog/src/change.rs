//! Everything that can be written to the catalog.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::to_string as json;
use sqlx::{AnyConnection, query};

use crate::Result;
use crate::model::{
    ApiKey, Command, Event, NodeId, Outcome, Sandbox, SandboxId, Snapshot, SnapshotId, State, SubvolumeId,
    TeamId, Template,
};

#[derive(Debug)]
pub enum Change {
    NodeBooted {
        node: NodeId,
        boot_id: String,
    },
    /// Replaces the team's key of the same name.
    PutKey(ApiKey),
    /// Takes the name from any template that has it.
    AddTemplate(Template),
    RetireTemplate {
        team: TeamId,
        name: String,
    },
    DeleteTemplate(SubvolumeId),
    AddSandbox(Arc<Sandbox>),
    UpdateSandbox(Arc<Sandbox>),
    /// Removes the record with its commands and events.
    ForgetSandbox(SandboxId),
    AddEvent {
        sandbox: SandboxId,
        event: Event,
    },
    /// Adds a command or its outcome. Once it has ended it stays so, but a rollback to a memory image can
    /// bring back one that was interrupted.
    PutCommand {
        sandbox: SandboxId,
        command: Command,
    },
    /// Ends every command of the sandbox that has no outcome.
    InterruptCommands {
        sandbox: SandboxId,
        at: Timestamp,
    },
    /// Keeps the newest `keep` commands, and all that are running.
    TrimCommands {
        sandbox: SandboxId,
        keep: u32,
    },
    /// Removes the commands and events of a sandbox.
    ForgetHistory(SandboxId),
    AddSnapshot(Box<Snapshot>),
    DeleteSnapshot(SnapshotId),
    MarkDisposable(NodeId, SubvolumeId),
    UnmarkDisposable(NodeId, SubvolumeId),
}

impl Change {
    pub(crate) async fn apply(&self, db: &mut AnyConnection) -> Result<()> {
        let statement = match self {
            Self::NodeBooted { node, boot_id } => query(
                "INSERT INTO nodes (id, boot_id) VALUES ($1, $2)
                 ON CONFLICT (id) DO UPDATE SET boot_id = excluded.boot_id",
            )
            .bind(node.as_str())
            .bind(boot_id),
            Self::PutKey(key) => query(
                "INSERT INTO api_keys (hash, team, name) VALUES ($1, $2, $3)
                 ON CONFLICT (team, name) DO UPDATE SET hash = excluded.hash",
            )
            .bind(&key.hash)
            .bind(key.team.as_str())
            .bind(&key.name),
            Self::AddTemplate(template) => {
                retire_template(&template.team, &template.name).execute(&mut *db).await?;
                query("INSERT INTO templates (id, team, name, record) VALUES ($1, $2, $3, $4)")
                    .bind(template.id.column())
                    .bind(template.team.as_str())
                    .bind(&template.name)
                    .bind(json(template)?)
            }
            Self::RetireTemplate { team, name } => retire_template(team, name),
            Self::DeleteTemplate(id) => query("DELETE FROM templates WHERE id = $1").bind(id.column()),
            Self::AddSandbox(sandbox) => return add_sandbox(db, sandbox).await,
            Self::UpdateSandbox(sandbox) => bind_sandbox(
                "UPDATE sandboxes SET node = $2, generation = $3, name = $4, state = $5, template = $6,
                 due_at = $7, record = $8, template_name = $9 WHERE id = $1",
                sandbox,
            )?,
            Self::ForgetSandbox(id) => query("DELETE FROM sandboxes WHERE id = $1").bind(id.as_str()),
            Self::AddEvent { sandbox, event } => query(
                "INSERT INTO events (sandbox, sequence, team, record)
                 SELECT id, (SELECT COALESCE(MAX(sequence), 0) + 1 FROM events WHERE sandbox = $1), team, $2
                 FROM sandboxes WHERE id = $1",
            )
            .bind(sandbox.as_str())
            .bind(json(event)?),
            Self::PutCommand { sandbox, command } => query(
                "INSERT INTO commands (sandbox, id, team, started_at, record, outcome, service)
                 SELECT id, $2, team, $3, $4, $5, $6 FROM sandboxes WHERE id = $1
                 ON CONFLICT (sandbox, id) DO UPDATE SET outcome = excluded.outcome
                 WHERE commands.outcome IS NULL OR commands.outcome LIKE '{\"interrupted%'",
            )
            .bind(sandbox.as_str())
            .bind(command.id.as_str())
            .bind(command.started_at.as_microsecond())
            .bind(json(command)?)
            .bind(command.outcome.as_ref().map(json).transpose()?)
.bind(command.service.as_deref()),
            Self::InterruptCommands { sandbox, at } => {
                query("UPDATE commands SET outcome = $2 WHERE sandbox = $1 AND outcome IS NULL")
                    .bind(sandbox.as_str())
                    .bind(json(&Outcome::Interrupted { at: *at })?)
            }
            Self::TrimCommands { sandbox, keep } => query(
                "DELETE FROM commands WHERE sandbox = $1 AND outcome IS NOT NULL AND started_at <=
                 (SELECT started_at FROM commands WHERE sandbox = $1 ORDER BY started_at DESC LIMIT 1 OFFSET $2)",
            )
            .bind(sandbox.as_str())
            .bind(i64::from(*keep)),
            Self::ForgetHistory(id) => {
                query("DELETE FROM commands WHERE sandbox = $1").bind(id.as_str()).execute(&mut *db).await?;
                query("DELETE FROM events WHERE sandbox = $1").bind(id.as_str())
            }
            Self::AddSnapshot(snapshot) => query(
                "INSERT INTO snapshots (id, team, node, name, sandbox, template, created_at, expires_at, record)
                 VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)",
            )
            .bind(snapshot.id.as_str())
            .bind(snapshot.team.as_str())
            .bind(snapshot.node.as_str())
            .bind(snapshot.name.as_deref())
            .bind(snapshot.sandbox.as_str())
            .bind(snapshot.template.column())
            .bind(snapshot.created_at.as_microsecond())
            .bind(snapshot.expires_at.map(|at| at.as_microsecond()))
            .bind(json(snapshot)?),
            Self::DeleteSnapshot(id) => query("DELETE FROM snapshots WHERE id = $1").bind(id.as_str()),
            Self::MarkDisposable(node, id) => {
                query("INSERT INTO disposable_subvolumes (node, id) VALUES ($1, $2) ON CONFLICT DO NOTHING")
                    .bind(node.as_str())
                    .bind(id.column())
            }
            Self::UnmarkDisposable(node, id) => {
                query("DELETE FROM disposable_subvolumes WHERE node = $1 AND id = $2")
                    .bind(node.as_str())
                    .bind(id.column())
            }
        };
        Ok(statement.execute(db).await.map(drop)?)
    }
}

type Query<'q> = sqlx::query::Query<'q, sqlx::Any, sqlx::any::AnyArguments>;

fn retire_template<'q>(team: &'q TeamId, name: &'q str) -> Query<'q> {
    query("UPDATE templates SET name = NULL WHERE team = $1 AND name = $2").bind(team.as_str()).bind(name)
}

/// Binds the columns that can change, as `$1` to `$9`.
fn bind_sandbox<'q>(sql: &'static str, sandbox: &'q Sandbox) -> Result<Query<'q>> {
    let holds_template = !matches!(sandbox.state, State::Purged { .. });
    Ok(query(sql)
        .bind(sandbox.id.as_str())
        .bind(sandbox.node.as_str())
        .bind(i64::from(sandbox.generation))
        .bind(sandbox.name.as_deref())
        .bind(sandbox.state.kind().as_str())
        .bind(holds_template.then(|| sandbox.template.column()))
        .bind(sandbox.due_at().map(|at| at.as_microsecond()))
        .bind(json(sandbox)?)
        .bind(&sandbox.template_name))
}

async fn add_sandbox(db: &mut AnyConnection, sandbox: &Sandbox) -> Result<()> {
    let insert = "INSERT INTO sandboxes
        (id, node, generation, name, state, template, due_at, record, template_name, team, created_at, parent)
        VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)";
    bind_sandbox(insert, sandbox)?
        .bind(sandbox.team.as_str())
        .bind(sandbox.created_at.as_microsecond())
        .bind(sandbox.parent.as_ref().map(SandboxId::as_str))
        .execute(&mut *db)
        .await?;
    for (key, value) in &sandbox.metadata {
        let insert = query("INSERT INTO sandbox_metadata (sandbox, key, value) VALUES ($1, $2, $3)");
        insert.bind(sandbox.id.as_str()).bind(key).bind(value).execute(&mut *db).await?;
    }
    Ok(())
}
