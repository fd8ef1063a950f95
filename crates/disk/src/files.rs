//! A subvolume's files by inode number. No name or link in them is ever resolved, so none can lead outside.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::btrfs::{self, Qgroup};
use crate::inode::{self, Inode};
use crate::{Kind, Numbering, Pool};

const CAPTURES: &str = "captures";
/// The numbers above are btrfs's own.
const LAST_INODE: u64 = u64::MAX - 256;

/// Rises with every change to a subvolume. A copy starts with its source's, so the changes since a version can
/// be found in any copy that was made later, with nothing kept of the earlier state.
pub type Version = u64;

/// The files below a template's root, a disk's upper directory or an image's top.
#[derive(Debug)]
pub struct Files {
    path: PathBuf,
    kind: Kind,
    directory: File,
    tree: u64,
    top: u64,
    /// Tells this filesystem's blocks from any other's.
    filesystem: String,
    is_capture: bool,
}

impl Pool {
    /// For a subvolume that nothing else is writing to.
    pub fn files(&self, id: u64) -> Result<Files> {
        let kind = self.kind(id)?;
        self.files_at(self.path(kind, id), kind, false)
    }

    /// A disk as it is at this instant. It holds space only until it is dropped.
    pub fn capture(&self, disk: u64) -> Result<Files> {
        let path = self.root.join(CAPTURES).join(format!("{:016x}", rand::random::<u64>()));
        btrfs::create_subvolume(&path, Some(&self.path(Kind::Disk, disk)), None, true)
            .context("cannot capture the disk")?;
        self.files_at(path, Kind::Disk, true)
    }

    pub fn pending_deletions(&self) -> Result<usize> {
        Ok(btrfs::pending_deletions(&File::open(&self.root)?)?)
    }

    /// It takes both signs, since an overwrite in the page cache changes no inode until it is written out.
    pub fn has_changed(&self, disk: u64, since: Version) -> Result<bool> {
        let unwritten = Qgroup::parent(disk).unwritten(&self.qgroups)?;
        Ok(unwritten > 0 || btrfs::subvolume_info(&self.path(Kind::Disk, disk))?.changed_in != since)
    }

    fn files_at(&self, path: PathBuf, kind: Kind, is_capture: bool) -> Result<Files> {
        let directory = File::open(path.join(kind.top()))?;
        Ok(Files {
            top: directory.metadata()?.ino(),
            tree: btrfs::subvolume_info(&path)?.tree,
            filesystem: self.qgroups.display().to_string(),
            path,
            kind,
            directory,
            is_capture,
        })
    }
}

pub(crate) fn clear_captures(root: &Path) -> Result<()> {
    fs::create_dir_all(root.join(CAPTURES))?;
    Ok(fs::read_dir(root.join(CAPTURES))?.try_for_each(|left| btrfs::delete_subvolume(&left?.path()))?)
}

impl Files {
    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub fn is_capture(&self) -> bool {
        self.is_capture
    }

    pub fn top(&self) -> u64 {
        self.top
    }

    pub fn filesystem(&self) -> &str {
        &self.filesystem
    }

    pub fn version(&self) -> io::Result<Version> {
        Ok(btrfs::subvolume_info(&self.path)?.changed_in)
    }

    /// The inodes that have changed, in order. The time that it takes follows their number.
    pub fn changed_since(&self, version: Version) -> io::Result<Vec<u64>> {
        let mut changed = Vec::new();
        // Lower numbers belong to the template of which a disk is a copy.
        btrfs::search(&self.directory, (self.top, 0)..=(LAST_INODE, u8::MAX), version, |item| {
            changed.extend(inode::changed_in(&item).filter(|at| *at > version).map(|_| item.inode));
            true
        })?;
        Ok(changed)
    }

    /// What the files take, whichever subvolume wrote them.
    pub(crate) fn size(&self) -> io::Result<u64> {
        let mut bytes = 0;
        btrfs::search(&self.directory, (self.top, 0)..=(LAST_INODE, u8::MAX), 0, |item| {
            bytes += inode::bytes_used(&item).unwrap_or_default();
            true
        })?;
        Ok(bytes)
    }

    pub fn inode(&self, number: u64) -> io::Result<Inode> {
        let mut inode = Inode::default();
        btrfs::search(&self.directory, (number, 0)..=(number, u8::MAX), 0, |item| inode.absorb(&item))?;
        inode.names.sort_unstable();
        inode.xattrs.sort_unstable();
        Ok(inode)
    }

    /// Only a directory's entries, in no order. For any other file it finds none, and costs little however large that is.
    pub fn entries(&self, number: u64) -> io::Result<Inode> {
        let mut inode = Inode::default();
        btrfs::search(&self.directory, (number, inode::DIR_ITEM)..=(number, inode::DIR_ITEM), 0, |item| {
            inode.absorb(&item)
        })?;
        Ok(inode)
    }

    /// Only for a regular file or a directory.
    pub fn open(&self, number: u64, flags: OFlags) -> io::Result<File> {
        btrfs::open_inode(&self.directory, self.tree, number, flags)
    }

    /// The directory that holds `path`, and its name there, if it exists and is reached through no link.
    pub fn locate<'a>(&self, path: &'a Path) -> io::Result<Option<(u64, &'a OsStr)>> {
        let open = |path: &Path, flags| {
            let confined = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
            let flags = flags | OFlags::PATH | OFlags::CLOEXEC;
            rustix::fs::openat2(&self.directory, path, flags, Mode::empty(), confined)
        };
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Ok(None) };
        // A trailing slash would ask for a directory.
        match open(&parent.join(name), OFlags::NOFOLLOW).and_then(|_| open(parent, OFlags::DIRECTORY)) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NAMETOOLONG) => Ok(None),
            parent => Ok(Some((rustix::fs::fstat(parent?)?.st_ino, name))),
        }
    }

    pub fn numbering(&self) -> io::Result<Numbering> {
        Numbering::open(&self.path, self.top)
    }

    /// See [`Numbering`]. Only a disk or snapshot can change later, so only those need it.
    pub fn renumber(&self, numbers: &[u64]) -> io::Result<()> {
        match self.kind {
            Kind::Disk | Kind::Snapshot => {
                rustix::fs::syncfs(&self.directory)?;
                Numbering::write(&self.path, self.version()?, numbers)
            }
            Kind::Template | Kind::Image | Kind::Cache => Ok(()),
        }
    }
}

impl Drop for Files {
    fn drop(&mut self) {
        if self.is_capture
            && let Err(error) = btrfs::delete_subvolume(&self.path)
        {
            tracing::error!("cannot delete {}: {error}", self.path.display());
        }
    }
}
