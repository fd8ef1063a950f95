//! Messages about files.

use hibernal_engine::protocol::{self, EntryKind, FileEventKind};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Entry {
    /// Bytes that are not UTF-8 show as U+FFFD. An archive keeps them.
    pub name: String,
    pub path: String,
    /// `file`, `directory` or `other`. A link has its target's kind, or `symlink` if it dangles.
    #[schema(value_type = String)]
    pub kind: EntryKind,
    pub mode: u32,
    pub size_bytes: u64,
    pub owner: String,
    pub group: String,
    pub modified_at: Option<Timestamp>,
    pub link_target: Option<String>,
}

impl From<protocol::Entry> for Entry {
    fn from(entry: protocol::Entry) -> Self {
        let protocol::Entry {
            name, path, kind, mode, size, owner, group, modified_at_ms, link_target, ..
        } = entry;
        let modified_at = Timestamp::from_millisecond(modified_at_ms).ok();
        Self { name, path, kind, mode, size_bytes: size, owner, group, modified_at, link_target }
    }
}

/// A line of a watch's stream.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum WatchLine {
    /// No later change is missed.
    Started,
    Changed {
        /// Relative to the watched directory.
        name: String,
        /// `create`, `write`, `remove`, `rename` or `chmod`.
        #[schema(value_type = String)]
        kind: FileEventKind,
    },
}
