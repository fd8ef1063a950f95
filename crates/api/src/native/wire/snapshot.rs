//! Messages about snapshots, forks and the other ways of going back.

use hibernal_engine::Difference;
use hibernal_engine::model::{self, Size};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Problem, Sandbox, Seconds, Worker};

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewSnapshot {
    /// Unique in the team, and usable wherever a template's name is.
    pub name: Option<String>,
    /// Whether to keep the processes too. True by default, except with Docker in a container.
    pub memory: Option<bool>,
    pub expires_after_seconds: Option<Seconds>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Snapshot {
    pub id: String,
    pub name: Option<String>,
    /// The id of its source, which may be gone.
    pub sandbox: String,
    pub template: String,
    /// What a sandbox that starts from it gets, unless that asks for another.
    #[serde(default)]
    #[schema(value_type = String)]
    pub isolation: model::Isolation,
    /// Null if it holds only files.
    #[schema(value_type = Option<u64>)]
    pub memory_image_bytes: Option<Size>,
    /// True for one that a rollback made. It goes when its sandbox is reset or purged.
    pub undo: bool,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
}

impl From<model::Snapshot> for Snapshot {
    fn from(snapshot: model::Snapshot) -> Self {
        Self {
            id: snapshot.id.to_string(),
            name: snapshot.name,
            sandbox: snapshot.sandbox.to_string(),
            template: snapshot.template_name,
            isolation: snapshot.isolation,
            memory_image_bytes: snapshot.memory.map(|image| image.size),
            undo: snapshot.is_undo,
            created_at: snapshot.created_at,
            expires_at: snapshot.expires_at,
        }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SnapshotPage {
    pub snapshots: Vec<Snapshot>,
    /// Pass it as `after` for the next page. Null on the last.
    pub next: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Fork {
    /// From 1, the default, to 100.
    pub count: Option<u32>,
    /// Whether the processes are copied too. True by default, except with Docker in a container and for a worker that inherits no secrets.
    pub memory: Option<bool>,
    /// By default, what the source was first given.
    pub timeout_seconds: Option<Seconds>,
    /// Makes the forks ephemeral. By default they last as long as an ephemeral source.
    pub lifetime_seconds: Option<Seconds>,
    pub worker: Option<Worker>,
}

/// Each fork starts or fails by itself.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Forks {
    pub sandboxes: Vec<Sandbox>,
    pub errors: Vec<Problem>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    /// A snapshot's id or name, a save's id, a time, or `template`.
    pub to: String,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Reset {
    /// A snapshot's id or name, or `template`, the default.
    pub to: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RolledBack {
    pub sandbox: Sandbox,
    /// The state that was replaced. Roll back to it to undo.
    pub undo: Snapshot,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Diff {
    /// In order of path.
    pub changes: Vec<Change>,
    /// True if there are more than the 100,000 that are listed.
    pub truncated: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Change {
    pub path: String,
    /// `added`, `deleted`, or `modified` in content, type, mode or owner. What was in a deleted directory is not listed.
    pub kind: String,
}

impl From<hibernal_engine::Diff> for Diff {
    fn from(diff: hibernal_engine::Diff) -> Self {
        let changes = diff.changes.into_iter().map(|(path, difference)| {
            let kind = match difference {
                Difference::Added => "added",
                Difference::Modified => "modified",
                Difference::Deleted => "deleted",
            };
            Change { path: path.to_string_lossy().into(), kind: kind.into() }
        });
        Self { changes: changes.collect(), truncated: diff.truncated }
    }
}
