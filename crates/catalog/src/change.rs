//! Everything that can be written to the catalog.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::to_string as json;
use sqlx::{AnyConnection, query, query_scalar};

use crate::meters::count_snapshots;
use crate::model::{
    Command, CommandId, Event, KeptOutput, Metadata, NodeId, Outcome, Sandbox, SandboxId, Snapshot,
    SnapshotId, State, SubvolumeId, Template, Volume, VolumeId,
};
use crate::{ClusterChange, MeterChange, OperationChange, Result, TeamChange, TemplateChange};

#[derive(Debug)]
pub enum Change {
    NodeBooted {
        node: NodeId,
        boot_id: String,
    },
    Cluster(ClusterChange),
    /// Unless it is there already.
    AddTemplate(Box<Template>),
    Templates(TemplateChange),
    Teams(TeamChange),
    Meters(MeterChange),
    PutVolume(Volume),
    DeleteVolume(VolumeId),
    AddSandbox(Arc<Sandbox>),
    UpdateSandbox(Arc<Sandbox>),
    /// Goes with an update that changes a sandbox's metadata.
    IndexMetadata(SandboxId, Metadata),
    /// Removes the record with its commands and events.
    ForgetSandbox(SandboxId),
    AddEvent {
        sandbox: SandboxId,
        event: Event,
    },
    /// Adds one with its number, unless the sandbox has that number.
    PutEvent {
        sandbox: SandboxId,
        sequence: u32,
        event: Event,
    },
    /// Adds a command or its outcome. Once it has ended it stays so, but a rollback to a memory image can
    /// bring back one that was interrupted.
    PutCommand {
        sandbox: SandboxId,
        command: Command,
    },
    /// Unless as much is kept already.
    PutOutput {
        sandbox: SandboxId,
        command: CommandId,
        output: KeptOutput,
    },
    /// Drops the output of all but the newest commands, whose text comes to `keep` bytes. This and
    /// `TrimCommands` spare one that waits for its receipt.
    TrimOutput {
        sandbox: SandboxId,
        keep: u32,
    },
    Operations(SandboxId, OperationChange),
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
    /// Removes the commands of a sandbox, and its events but the last, so that their numbers go on.
    ForgetHistory(SandboxId),
    AddSnapshot(Box<Snapshot>),
    DeleteSnapshot(SnapshotId),
    MarkDisposable(NodeId, SubvolumeId),
    UnmarkDisposable(NodeId, SubvolumeId),
    /// This record and the next are JSON that only the engine reads.
    PutMembership(String),
    PutStored(SubvolumeId, String),
    ForgetStored(SubvolumeId),
    /// The node has deleted a disposable subvolume. Where it is in the store stays known only for a template in use.
    Deleted(NodeId, SubvolumeId),
    MarkUnsaved(Mark),
    /// Leaves a later mark in place.
    ClearUnsaved(Mark),
}

/// A change that the store has still to learn of.
#[derive(Debug, Clone)]
pub struct Mark {
    pub node: NodeId,
    pub subject: String,
    pub at: Timestamp,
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
            Self::AddTemplate(template) => {
                query("INSERT INTO templates (id, team, record) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING")
                    .bind(template.id.column())
                    .bind(template.team.as_str())
                    .bind(json(template)?)
            }
            Self::Templates(change) => return change.apply(db).await,
            Self::Cluster(change) => return change.apply(db).await,
            Self::Teams(change) => return change.apply(db).await,
            Self::Meters(change) => return change.apply(db).await,
            Self::PutVolume(volume) => query(
                "INSERT INTO volumes (id, team, name, record, node) VALUES ($1, $2, $3, $4, $5)
                 ON CONFLICT (id) DO UPDATE SET node = excluded.node, name = excluded.name, record = excluded.record",
            )
            .bind(volume.id.as_str())
            .bind(volume.team.as_str())
            .bind(&volume.name)
            .bind(json(volume)?)
            .bind(volume.node.as_str()),
            Self::DeleteVolume(id) => query("DELETE FROM volumes WHERE id = $1").bind(id.as_str()),
            Self::AddSandbox(sandbox) => return add_sandbox(db, sandbox).await,
            Self::IndexMetadata(id, metadata) => {
                query("DELETE FROM sandbox_metadata WHERE sandbox = $1").bind(id.as_str()).execute(&mut *db).await?;
                return add_metadata(db, id, metadata).await;
            }
            Self::UpdateSandbox(sandbox) => bind_sandbox(
                "UPDATE sandboxes SET node = $2, generation = $3, name = $4, state = $5, template = $6,
                 due_at = $7, record = $8, template_name = $9, changed_at = $10, footprint = $11, cpus = $12,
                 memory = $13 WHERE id = $1",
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
            Self::PutEvent { sandbox, sequence, event } => query(
                "INSERT INTO events (sandbox, sequence, team, record) SELECT id, $2, team, $3 FROM sandboxes WHERE id = $1
                 ON CONFLICT DO NOTHING",
            )
            .bind(sandbox.as_str())
            .bind(i64::from(*sequence))
            .bind(json(event)?),
            Self::PutOutput { sandbox, command, output } => query(
                "UPDATE commands SET output_end = $3, output = $4 WHERE sandbox = $1 AND id = $2 AND output_end < $3",
            )
            .bind(sandbox.as_str())
            .bind(command.as_str())
            .bind(output.end as i64)
            .bind(json(&output.pieces)?),
            Self::TrimOutput { sandbox, keep } => query(
                "UPDATE commands SET output = NULL WHERE sandbox = $1 AND id IN (SELECT id FROM
                 (SELECT id, SUM(LENGTH(output)) OVER (ORDER BY started_at DESC, id) AS total FROM commands
                  WHERE sandbox = $1 AND output IS NOT NULL) AS sums WHERE total > $2)
                 AND id NOT IN (SELECT command FROM operations WHERE sandbox = $1 AND stage = 'started')",
            )
            .bind(sandbox.as_str())
            .bind(i64::from(*keep)),
            Self::Operations(sandbox, change) => return change.apply(sandbox, db).await,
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
                 (SELECT started_at FROM commands WHERE sandbox = $1 ORDER BY started_at DESC LIMIT 1 OFFSET $2)
                 AND id NOT IN (SELECT command FROM operations WHERE sandbox = $1 AND stage = 'started')",
            )
            .bind(sandbox.as_str())
            .bind(i64::from(*keep)),
            Self::ForgetHistory(id) => {
                query("DELETE FROM commands WHERE sandbox = $1").bind(id.as_str()).execute(&mut *db).await?;
                query("DELETE FROM events WHERE sandbox = $1 AND sequence < (SELECT MAX(sequence) FROM events WHERE sandbox = $1)").bind(id.as_str())
            }
            Self::AddSnapshot(snapshot) => return add_snapshot(db, snapshot).await,
            Self::DeleteSnapshot(id) => return delete_snapshot(db, id).await,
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
            Self::PutMembership(record) => query(
                "INSERT INTO membership (id, record) VALUES (1, $1) ON CONFLICT (id) DO UPDATE SET record = excluded.record",
            )
            .bind(record),
            Self::PutStored(id, record) => query(
                "INSERT INTO stored_subvolumes (id, record) VALUES ($1, $2)
                 ON CONFLICT (id) DO UPDATE SET record = excluded.record",
            )
            .bind(id.column())
            .bind(record),
            Self::ForgetStored(id) => query("DELETE FROM stored_subvolumes WHERE id = $1").bind(id.column()),
            Self::Deleted(node, id) => {
                let forget = "DELETE FROM stored_subvolumes WHERE id = $1 AND NOT EXISTS (SELECT 1 FROM templates WHERE id = $1)";
                query(forget).bind(id.column()).execute(&mut *db).await?;
                return Box::pin(Self::UnmarkDisposable(node.clone(), *id).apply(db)).await;
            }
            Self::MarkUnsaved(mark) => bind_mark(
                "INSERT INTO unsaved (node, subject, marked_at) VALUES ($1, $2, $3)
                 ON CONFLICT (node, subject) DO UPDATE SET marked_at = excluded.marked_at",
                mark,
            ),
            Self::ClearUnsaved(mark) => {
                bind_mark("DELETE FROM unsaved WHERE node = $1 AND subject = $2 AND marked_at <= $3", mark)
            }
        };
        Ok(statement.execute(db).await.map(drop)?)
    }
}

type Query<'q> = sqlx::query::Query<'q, sqlx::Any, sqlx::any::AnyArguments>;

fn bind_mark<'q>(sql: &'static str, mark: &'q Mark) -> Query<'q> {
    query(sql).bind(mark.node.as_str()).bind(&mark.subject).bind(mark.at.as_microsecond())
}

/// Binds the columns that can change, as `$1` to `$13`.
fn bind_sandbox<'q>(sql: &'static str, sandbox: &'q Sandbox) -> Result<Query<'q>> {
    let holds_memory = sandbox.counts_as_running() || sandbox.state == State::Frozen;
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
        .bind(&sandbox.template_name)
        .bind(sandbox.changed_at.as_microsecond())
        .bind(sandbox.footprint().0 as i64)
        .bind(if sandbox.counts_as_running() { sandbox.resources.cpus.into() } else { 0_i64 })
        .bind(if holds_memory { sandbox.resources.memory.0 as i64 } else { 0 }))
}

async fn add_metadata(db: &mut AnyConnection, id: &SandboxId, metadata: &Metadata) -> Result<()> {
    for (key, value) in metadata {
        let insert = query("INSERT INTO sandbox_metadata (sandbox, key, value) VALUES ($1, $2, $3)");
        insert.bind(id.as_str()).bind(key).bind(value).execute(&mut *db).await?;
    }
    Ok(())
}

async fn add_sandbox(db: &mut AnyConnection, sandbox: &Sandbox) -> Result<()> {
    let insert = "INSERT INTO sandboxes
        (id, node, generation, name, state, template, due_at, record, template_name, changed_at,
         footprint, cpus, memory, team, created_at, parent, request_key)
        VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17)";
    bind_sandbox(insert, sandbox)?
        .bind(sandbox.team.as_str())
        .bind(sandbox.created_at.as_microsecond())
        .bind(sandbox.parent.as_ref().map(SandboxId::as_str))
        .bind(sandbox.request.as_ref().map(|request| request.key.as_str()))
        .execute(&mut *db)
        .await?;
    add_metadata(db, &sandbox.id, &sandbox.metadata).await?;
    for (volume, _) in sandbox.volumes() {
        let insert =
            query("INSERT INTO sandbox_volumes (volume, sandbox) VALUES ($1, $2) ON CONFLICT DO NOTHING");
        insert.bind(volume.as_str()).bind(sandbox.id.as_str()).execute(&mut *db).await?;
    }
    Ok(())
}

async fn add_snapshot(db: &mut AnyConnection, snapshot: &Snapshot) -> Result<()> {
    query(
        "INSERT INTO snapshots
         (id, team, node, name, sandbox, template, created_at, expires_at, record, footprint, request_key, files, image)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)",
    )
    .bind(snapshot.id.as_str())
    .bind(snapshot.team.as_str())
    .bind(snapshot.node.as_str())
    .bind(snapshot.name.as_deref())
    .bind(snapshot.sandbox.as_str())
    .bind(snapshot.template.column())
    .bind(snapshot.created_at.as_microsecond())
    .bind(snapshot.expires_at.map(|at| at.as_microsecond()))
    .bind(json(snapshot)?)
    .bind(snapshot.footprint.0 as i64)
    .bind(snapshot.request.as_ref().map(|request| request.key.as_str()))
    .bind(snapshot.files.0 as i64)
    .bind(snapshot.memory.as_ref().map_or(0, |image| image.size.0 as i64))
    .execute(&mut *db)
    .await?;
    count_snapshots(db, &snapshot.sandbox).await
}

async fn delete_snapshot(db: &mut AnyConnection, id: &SnapshotId) -> Result<()> {
    let delete = query_scalar("DELETE FROM snapshots WHERE id = $1 RETURNING sandbox").bind(id.as_str());
    match delete.fetch_all(&mut *db).await?.pop() {
        Some(sandbox) => count_snapshots(db, &SandboxId(sandbox)).await,
        None => Ok(()),
    }
}
