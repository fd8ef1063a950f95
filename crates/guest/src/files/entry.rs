//! Describing a file, and the metadata that callers attach to it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use hibernal_protocol::{Entry, EntryKind, FileMetadata, Reply};
use rustix::fs::XattrFlags;

use super::failed;
use hibernal_protocol::accounts::Accounts;

/// Programs inside E2B sandboxes read and write metadata under this prefix, so it is part of that API.
const METADATA_PREFIX: &str = "user.e2b.";
/// btrfs keeps no attribute larger than one of its nodes.
const XATTR_BUFFER: usize = 16 << 10;

pub(super) fn describe(path: &Path, accounts: &Accounts) -> Reply<Entry> {
    let own = path.symlink_metadata().map_err(failed("find", path))?;
    let (target, link_target) = match own.is_symlink() {
        true => (path.metadata().ok(), path.canonicalize().or_else(|_| fs::read_link(path)).ok()),
        false => (None, None),
    };
    let target = target.as_ref().unwrap_or(&own);
    let kind = match target.file_type() {
        kind if kind.is_file() => EntryKind::File,
        kind if kind.is_dir() => EntryKind::Directory,
        kind if kind.is_symlink() => EntryKind::Symlink,
        _ => EntryKind::Other,
    };
    Ok(Entry {
        name: text(path.file_name().unwrap_or(path.as_os_str())),
        path: text(path),
        kind,
        mode: target.mode() & 0o7777,
        // An empty directory has no size on btrfs, where programs expect one block.
        size: if own.is_dir() { own.len().max(4096) } else { own.len() },
        owner: accounts.user_name(own.uid()),
        group: accounts.group_name(own.gid()),
        modified_at_ms: own.mtime().saturating_mul(1000).saturating_add(own.mtime_nsec() / 1_000_000),
        link_target: link_target.map(text),
        metadata: read_metadata(path),
    })
}

pub(super) fn text(name: impl AsRef<OsStr>) -> String {
    name.as_ref().to_string_lossy().into_owned()
}

fn metadata_keys(list: impl FnOnce(&mut [u8]) -> rustix::io::Result<usize>) -> Vec<String> {
    let mut names = [0; XATTR_BUFFER];
    let length = list(&mut names).unwrap_or(0);
    let names = names[..length].split(|&byte| byte == 0).filter_map(|name| str::from_utf8(name).ok());
    names.filter_map(|name| name.strip_prefix(METADATA_PREFIX)).map(String::from).collect()
}

fn read_metadata(path: &Path) -> FileMetadata {
    let keys = metadata_keys(|names| rustix::fs::listxattr(path, names));
    let read = |key: String| {
        let mut value = [0; XATTR_BUFFER];
        let length = rustix::fs::getxattr(path, format!("{METADATA_PREFIX}{key}"), &mut value).ok()?;
        Some((key, String::from_utf8_lossy(&value[..length]).into_owned()))
    };
    keys.into_iter().filter_map(read).collect()
}

pub(super) fn replace_metadata(file: &File, metadata: &FileMetadata) -> rustix::io::Result<()> {
    for key in metadata_keys(|names| rustix::fs::flistxattr(file, names)) {
        rustix::fs::fremovexattr(file, format!("{METADATA_PREFIX}{key}"))?;
    }
    metadata.iter().try_for_each(|(key, value)| {
        rustix::fs::fsetxattr(file, format!("{METADATA_PREFIX}{key}"), value.as_bytes(), XattrFlags::empty())
    })
}
