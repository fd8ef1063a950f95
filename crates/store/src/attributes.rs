//! What a save keeps of a file beside its data, with owners as the sandbox sees them.

use hibernal_disk::{Inode, Owners};
use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Attributes {
    /// With the type. A character device is a whiteout.
    pub(crate) mode: u32,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    /// How many names the file has in this tree.
    pub(crate) links: u32,
    /// Of a regular file.
    pub(crate) size: u64,
    pub(crate) modified: (i64, u32),
    /// Of a symbolic link.
    pub(crate) target: Vec<u8>,
}

impl Attributes {
    pub(crate) fn of(inode: &Inode, links: u32, owners: Owners) -> Self {
        Self {
            mode: inode.mode,
            uid: owners.inside(inode.uid),
            gid: owners.inside(inode.gid),
            links,
            size: if inode.kind() == FileType::RegularFile { inode.size } else { 0 },
            modified: inode.modified,
            target: inode.target.clone(),
        }
    }

    pub(crate) fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }
}
