//! The changes between two read-only disks. Only directories that either has written to are visited.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, FileType, OFlags, Stat};

use crate::view::{View, kind, names, open};
use crate::{Pool, Tree};

/// What is below a longer path might not be opened by name, so such a directory counts as changed.
const DEEPEST: usize = 4095 - 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Difference {
    Added,
    /// In content, type, mode or owner. A new time alone is no change.
    Modified,
    /// For a directory, what was in it is not listed.
    Deleted,
}

#[derive(Debug, Default)]
pub struct Diff {
    pub changes: Vec<(PathBuf, Difference)>,
    /// Set if there are more changes than were asked for.
    pub truncated: bool,
}

impl Pool {
    /// Lists at most `limit` changes, in order of path.
    pub fn diff(&self, old: Tree, new: Tree, limit: usize) -> Result<Diff> {
        let views = [self.view(old)?, self.view(new)?];
        // With each directory, whether it may differ even where neither upper layer holds anything.
        let (mut pending, mut diff) =
            (vec![(PathBuf::from("/"), old.template != new.template)], Diff::default());
        while let Some((path, thorough)) = pending.pop().filter(|_| diff.changes.len() <= limit) {
            compare_directory(&views, &path, thorough, &mut pending, &mut diff.changes)
                .with_context(|| format!("cannot compare {:.200}", path.display().to_string()))?;
        }
        diff.changes.sort_by(|one, other| one.0.cmp(&other.0));
        diff.truncated = diff.changes.len() > limit;
        diff.changes.truncate(limit);
        Ok(diff)
    }
}

fn compare_directory(
    views: &[View; 2],
    path: &Path,
    thorough: bool,
    pending: &mut Vec<(PathBuf, bool)>,
    changes: &mut Vec<(PathBuf, Difference)>,
) -> Result<()> {
    let directory = |root: &OwnedFd| match open(root, path, OFlags::DIRECTORY) {
        Err(rustix::io::Errno::NOENT | rustix::io::Errno::NOTDIR | rustix::io::Errno::LOOP) => Ok(None),
        result => result.map(Some),
    };
    let sides = [directory(&views[0].merged)?, directory(&views[1].merged)?];
    let uppers = [directory(&views[0].upper)?, directory(&views[1].upper)?];
    // A directory that was renamed or made anew shows something other than the template's of that name.
    let is_rebased = |upper: &OwnedFd| {
        ["trusted.overlay.redirect", "trusted.overlay.opaque"]
            .into_iter()
            .any(|name| rustix::fs::fgetxattr(upper, name, &mut [0u8; 0][..]).is_ok())
    };
    let thorough = thorough || uppers.iter().flatten().any(is_rebased);
    let mut candidates = BTreeSet::new();
    for listed in if thorough { &sides } else { &uppers }.iter().flatten() {
        candidates.extend(names(listed)?);
    }
    for name in candidates {
        let look = |side: &Option<OwnedFd>| match side
            .as_ref()
            .map(|side| rustix::fs::statat(side, &name, AtFlags::SYMLINK_NOFOLLOW))
        {
            Some(Err(rustix::io::Errno::NOENT)) => Ok(None),
            found => found.transpose(),
        };
        let (old, new, path) = (look(&sides[0])?, look(&sides[1])?, path.join(&name));
        let difference = match (&old, &new) {
            (None, None) => None,
            (None, Some(_)) => Some(Difference::Added),
            (Some(_), None) => Some(Difference::Deleted),
            (Some(old), Some(new)) => differs(views, &path, old, new)?.then_some(Difference::Modified),
        };
        changes.extend(difference.map(|difference| (path.clone(), difference)));
        let is_directory = new.is_some_and(|new| kind(&new) == FileType::Directory);
        if is_directory && path.as_os_str().len() > DEEPEST {
            changes.extend(difference.is_none().then_some((path, Difference::Modified)));
        } else if is_directory {
            pending.push((path, thorough || old.is_none_or(|old| kind(&old) != FileType::Directory)));
        }
    }
    Ok(())
}

fn differs(views: &[View; 2], path: &Path, old: &Stat, new: &Stat) -> Result<bool> {
    if (old.st_mode, old.st_uid, old.st_gid) != (new.st_mode, new.st_uid, new.st_gid) {
        return Ok(true);
    }
    // Snapshots keep both, and nothing in a sandbox can set either.
    let identity = |facts: &Stat| (facts.st_ino, facts.st_ctime, facts.st_ctime_nsec);
    let both =
        |flags| anyhow::Ok([open(&views[0].merged, path, flags)?, open(&views[1].merged, path, flags)?]);
    match kind(new) {
        FileType::RegularFile | FileType::Symlink if old.st_size != new.st_size => Ok(true),
        _ if identity(old) == identity(new) => Ok(false),
        FileType::RegularFile => contents_differ(both(OFlags::RDONLY)?),
        FileType::Symlink => {
            let [old, new] =
                both(OFlags::PATH | OFlags::NOFOLLOW)?.map(|link| rustix::fs::readlinkat(link, "", []));
            Ok(old? != new?)
        }
        _ => Ok(false),
    }
}

fn contents_differ(files: [OwnedFd; 2]) -> Result<bool> {
    /// A sparse file can be of any size at no cost to its sandbox, so past this, having been written is enough.
    const MOST_COMPARED: usize = 64 << 20;
    let [mut old, mut new] = files.map(|file| BufReader::with_capacity(128 << 10, File::from(file)));
    let mut compared = 0;
    while compared < MOST_COMPARED {
        let (one, other) = (old.fill_buf()?, new.fill_buf()?);
        let length = one.len().min(other.len());
        if length == 0 || one[..length] != other[..length] {
            return Ok(one != other);
        }
        old.consume(length);
        new.consume(length);
        compared += length;
    }
    Ok(true)
}
