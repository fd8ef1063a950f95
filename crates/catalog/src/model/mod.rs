//! The records. Their JSON is a stored format: a field may be added only with a default.

mod egress;
mod id;
mod member;
mod meter;
mod mount;
mod operation;
mod reading;
mod sandbox;
mod saving;
mod size;
mod snapshot;
mod team;
mod template;

use hibernal_protocol::Exit;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use self::egress::*;
pub use self::id::{
    BuildId, CommandId, InvalidId, KeyId, NodeId, SandboxId, SecretId, SnapshotId, SubvolumeId, TeamId,
    VolumeId,
};
pub use self::member::*;
pub use self::meter::*;
pub use self::mount::*;
pub use self::operation::*;
pub use self::reading::{Figures, Quantity, Reading};
pub use self::sandbox::*;
pub use self::saving::{RecoveredSave, SaveSettings};
pub use self::size::Size;
pub use self::snapshot::{MemoryImage, Snapshot};
pub use self::team::*;
pub use self::template::*;
pub use hibernal_protocol::Isolation;

/// The name by which a plain enum's value is stored, and goes on the wire.
pub fn word(value: &impl Serialize) -> String {
    serde_json::to_value(value).ok().and_then(|value| value.as_str().map(String::from)).unwrap_or_default()
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Command {
    pub id: CommandId,
    pub pid: u32,
    /// Cut short where it is very long.
    pub argv: Vec<String>,
    pub user: String,
    /// The declared service of which this is a run.
    pub service: Option<String>,
    /// The key that it was started with.
    pub operation: Option<String>,
    #[serde(default)]
    pub is_setup: bool,
    pub started_at: Timestamp,
    /// It has a column of its own.
    #[serde(skip)]
    pub outcome: Option<Outcome>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Ended(Exit),
    /// The sandbox stopped before the command was seen to end.
    Interrupted {
        at: Timestamp,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Event {
    pub at: Timestamp,
    pub kind: EventKind,
    pub reason: Reason,
    pub detail: Option<String>,
    /// Who asked. Absent where the server acted by itself.
    pub by: Option<String>,
}

impl Event {
    pub fn now(kind: EventKind, reason: Reason) -> Self {
        Self { at: Timestamp::now(), kind, reason, detail: None, by: None }
    }

    pub fn about(self, detail: impl ToString) -> Self {
        Self { detail: Some(detail.to_string()), ..self }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Created,
    Frozen,
    /// Went on with the processes that it had.
    Thawed,
    Hibernated,
    /// Went on with the processes in its memory image.
    Restored,
    /// Could not be dumped, and stayed frozen.
    DumpFailed,
    Stopped,
    /// Started afresh from its disk.
    Booted,
    Archived,
    /// Its files came back from the store.
    Downloaded,
    /// Taken over from the store, without its files so far.
    Recovered,
    /// Another node of the cluster has it from here on.
    Moved,
    /// Another server has taken it over.
    Superseded,
    SavesBehind,
    SavesCaughtUp,
    /// The kernel has killed a process.
    OutOfMemory,
    /// It has woken without one of its mounts.
    MountFailed,
    Resized,
    Snapshotted,
    RolledBack,
    Reset,
    Removed,
    Undeleted,
    Purged,
    EgressChanged,
    EgressDenied,
    PortPublished,
    PortUnpublished,
    LinkCreated,
    TokensRotated,
    Quarantined,
    Released,
    /// This and the rest are a team's.
    TeamCreated,
    TeamChanged,
    TeamRemoved,
    KeyCreated,
    KeyRevoked,
    SecretSet,
    SecretRemoved,
    BulkPaused,
    BulkRemoved,
    StoreRepaired,
    StoreRecovered,
}
