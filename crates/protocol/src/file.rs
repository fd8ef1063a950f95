//! Messages about files. Operations run as the sandbox's root; the user decides the home against which
//! relative paths resolve, and who owns what is created.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub type FileMetadata = BTreeMap<String, String>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FileRequest {
    pub user: Option<String>,
    pub path: String,
    pub op: FileOp,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileOp {
    /// `<- Reply<Entry>`
    Stat,
    /// `<- Reply<Entry>`
    MakeDir,
    /// `<- Reply<Entry>`
    Move { to: String },
    /// `<- Reply<Entry>`. It follows links.
    Change(Permissions),
    /// `<- Reply<()>`
    Remove,
    /// `<- Reply<Option<Entry>>`, depth first in name order, ending with `None`.
    List { depth: u32 },
    /// `<- Reply<Entry>`, data frames, `Reply<()>`.
    Read { offset: u64, length: Option<u64> },
    /// As `Read`, but a tar whose top entry is called `name`.
    Pack { name: String },
    /// `->` data frames, `End`. `<- Reply<Entry>`
    Write(WriteOptions),
    /// As `Write`, but a tar to unpack in the directory.
    Unpack,
    /// `<- Reply<()>` once armed, then `Reply<Vec<FileEvent>>`: unasked, or for each frame if `polled`.
    Watch { recursive: bool, entries: bool, polled: bool },
}

/// What is absent stays as it is.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Permissions {
    pub mode: Option<u32>,
    /// A name or a number, as the group is.
    pub owner: Option<String>,
    pub group: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct WriteOptions {
    /// Replace the file only once all of it has arrived, instead of truncating it in place.
    pub atomic: bool,
    /// A new file gets 644 and the writer by default. One that is there keeps its mode, and if `atomic` its owner.
    pub permissions: Permissions,
    pub metadata: FileMetadata,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Entry {
    /// Bytes that are not UTF-8 are replaced, here and in the other names.
    pub name: String,
    pub path: String,
    /// For a link, this and `mode` describe the target. It is `Symlink` only where the link dangles.
    pub kind: EntryKind,
    pub mode: u32,
    pub size: u64,
    pub owner: String,
    pub group: String,
    pub modified_at_ms: i64,
    /// Set for every link, and fully resolved unless the link dangles.
    pub link_target: Option<String>,
    pub metadata: FileMetadata,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EntryKind {
    File,
    Directory,
    Symlink,
    Other,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FileEvent {
    /// Relative to the watched directory.
    pub name: String,
    pub kind: FileEventKind,
    pub entry: Option<Entry>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileEventKind {
    Create,
    Write,
    Remove,
    Rename,
    Chmod,
}
