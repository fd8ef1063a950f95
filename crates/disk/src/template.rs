//! Making templates: from nothing, from another, or from what a build step has written over one.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, Stat, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

use crate::view::{kind, names, open};
use crate::{Kind, Pool, backing, btrfs};

/// Of directories that both layers have.
const DEEPEST: usize = 256;
/// The most that Linux allows for an attribute, and for the list of them.
const XATTR_BYTES: usize = 64 << 10;

impl Pool {
    /// Returns the directory to fill with at most `limit` bytes more. It is empty, or has the files of `source`.
    pub fn begin_template(&self, id: u64, source: Option<u64>, limit: u64) -> Result<PathBuf> {
        let root = self.top(Kind::Template, id);
        match source {
            Some(source) => {
                self.copy_as(source, id, Kind::Template, false).and_then(|()| self.set_quota(id, limit))?
            }
            None => {
                self.create(Kind::Template, id, limit)?;
                fs::create_dir(&root)?;
                fs::set_permissions(&root, fs::Permissions::from_mode(0o755))?;
            }
        }
        Ok(root)
    }

    /// Turns a disk into a template, still to be sealed, by moving its upper layer into its own copy of the lower.
    /// It must have been mounted without redirects, and be mounted no more.
    pub fn flatten(&self, id: u64) -> Result<()> {
        let disk = self.path(Kind::Disk, id);
        let directory = |name| File::open(disk.join(name)).map(OwnedFd::from);
        Merge { trash: directory("work")?, discarded: 0 }.directories(
            &directory("upper")?,
            &directory("root")?,
            0,
        )?;
        Ok(fs::rename(disk, self.path(Kind::Template, id))?)
    }

    /// Makes the template durable and read-only, and returns its size.
    pub fn seal_template(&self, id: u64) -> Result<u64> {
        let path = self.path(Kind::Template, id);
        let (root, layer) = (path.join("root").metadata()?, ["upper", "work"].map(|name| path.join(name)));
        // Disks inherit these two. They are made last, since a disk's files are told from its template's by their
        // higher inode numbers. The upper directory lends its owner and mode to the sandbox's `/`.
        remove_trees(&layer)?;
        layer.iter().try_for_each(fs::create_dir)?;
        std::os::unix::fs::chown(&layer[0], Some(root.uid()), Some(root.gid()))?;
        fs::set_permissions(&layer[0], root.permissions())?;
        rustix::fs::syncfs(File::open(&path)?)?;
        btrfs::make_read_only(&path)?;
        self.size_of(id)
    }

    pub fn size_of(&self, template: u64) -> Result<u64> {
        Ok(self.files(template)?.size()?)
    }

    /// Deletes the files of a template that will never be sealed, so that what is only in memory is never written.
    pub fn abandon_template(&self, id: u64) -> Result<()> {
        remove_trees(&[self.top(Kind::Template, id)])
    }
}

/// A sandbox can nest directories deeply enough to overflow the stack of the standard library's own function.
pub(crate) fn remove_trees(paths: &[PathBuf]) -> Result<()> {
    backing::run(Command::new("rm").args(["--recursive", "--force", "--one-file-system", "--"]).args(paths))
        .map(drop)
}

struct Merge {
    /// What the upper layer hides is moved here.
    trash: OwnedFd,
    discarded: u64,
}

impl Merge {
    fn directories(&mut self, upper: &OwnedFd, lower: &OwnedFd, depth: usize) -> Result<()> {
        ensure!(depth <= DEEPEST, "a step may change files at most {DEEPEST} directories deep");
        let facts = rustix::fs::fstat(upper)?;
        for name in names(upper)? {
            self.entry(upper, lower, &name, depth)?;
        }
        copy_attributes(upper, &facts, lower).context("cannot keep a directory's attributes")
    }

    fn entry(&mut self, upper: &OwnedFd, lower: &OwnedFd, name: &OsStr, depth: usize) -> Result<()> {
        let new = rustix::fs::statat(upper, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let old = match rustix::fs::statat(lower, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => None,
            found => Some(kind(&found?)),
        };
        if (kind(&new), old) == (FileType::Directory, Some(FileType::Directory)) {
            let enter = |side| open(side, Path::new(name), OFlags::DIRECTORY);
            let (upper, mut flag) = (enter(upper)?, [0]);
            if rustix::fs::fgetxattr(&upper, "trusted.overlay.opaque", &mut flag).is_err() || flag != *b"y" {
                return self.directories(&upper, &enter(lower)?, depth + 1);
            }
        }
        if old.is_some() {
            self.discarded += 1;
            rustix::fs::renameat(lower, name, &self.trash, self.discarded.to_string())?;
        }
        // No sandbox can make a device, so this is a whiteout.
        if kind(&new) != FileType::CharacterDevice {
            rustix::fs::renameat(upper, name, lower, name)?;
        }
        Ok(())
    }
}

fn copy_attributes(from: &OwnedFd, facts: &Stat, to: &OwnedFd) -> Result<()> {
    for name in xattr_names(to)? {
        rustix::fs::fremovexattr(to, name)?;
    }
    for name in xattr_names(from)? {
        let mut value = Vec::with_capacity(XATTR_BYTES);
        rustix::fs::fgetxattr(from, &name, rustix::buffer::spare_capacity(&mut value))?;
        rustix::fs::fsetxattr(to, name, &value, XattrFlags::empty())?;
    }
    rustix::fs::fchown(to, Some(Uid::from_raw(facts.st_uid)), Some(Gid::from_raw(facts.st_gid)))?;
    rustix::fs::fchmod(to, Mode::from_raw_mode(facts.st_mode))?;
    let time = Timespec { tv_sec: facts.st_mtime, tv_nsec: facts.st_mtime_nsec as _ };
    Ok(rustix::fs::futimens(to, &Timestamps { last_access: time, last_modification: time })?)
}

/// Those that a sandbox can set.
fn xattr_names(file: &OwnedFd) -> Result<Vec<Vec<u8>>> {
    let mut list = Vec::with_capacity(XATTR_BYTES);
    rustix::fs::flistxattr(file, rustix::buffer::spare_capacity(&mut list))?;
    let names = list.split(|byte| *byte == 0);
    Ok(names
        .filter(|name| name.starts_with(b"user.") || name.starts_with(b"system."))
        .map(Vec::from)
        .collect())
}
