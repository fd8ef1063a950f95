//! Making files from a tree that may be forged.
//!
//! Each is made under one plain name in a directory that is opened by its inode, and only if nothing has that name.
//! So no link is ever followed, and the only device is a whiteout.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use bytes::Bytes;
use hibernal_disk::{Files, Owners, carry_xattr};
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid, XattrFlags};
use tokio::sync::Semaphore;

use crate::attributes::Attributes;
use crate::{Blob, Error, Result};

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Name {
    pub(super) file: u64,
    pub(super) parent: u64,
    pub(super) name: Box<[u8]>,
}

pub(super) struct Plan {
    pub(super) file: u64,
    pub(super) attributes: Attributes,
    pub(super) xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Plan {
    pub(super) fn holds(&self, offset: u64, blob: &Blob) -> bool {
        self.attributes.kind() == FileType::RegularFile
            && offset.saturating_add(blob.size.into()) <= self.attributes.size
    }
}

pub(super) struct Maker {
    pub(super) files: Files,
    /// More threads than CPUs would only contend for btrfs's locks.
    pub(super) turns: Arc<Semaphore>,
    owners: Owners,
    /// In order.
    names: Vec<Name>,
    /// The inode of each directory, by its number.
    directories: HashMap<u64, u64>,
    last_parent: parking_lot::Mutex<Option<(u64, Arc<File>)>>,
}

fn is_plain(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/') && !name.contains(&0)
}

impl Maker {
    /// Makes the directories. `names` come in order of their parents, and `directories` in order.
    pub(super) fn new(
        files: Files,
        owners: Owners,
        top: u64,
        mut names: Vec<Name>,
        directories: Vec<u64>,
        corrupt: impl Fn(&str) -> Error,
    ) -> Result<Self> {
        let is_directory = |file: &u64| directories.binary_search(file).is_ok();
        if !names.iter().all(|name| is_plain(&name.name) && is_directory(&name.parent)) || !is_directory(&top)
        {
            return Err(corrupt("a tree in it has a name that no file can have"));
        }
        let (mut made, mut pending) = (HashMap::from([(top, files.top())]), vec![top]);
        while let Some(parent) = pending.pop() {
            let directory = files.open(made[&parent], OFlags::DIRECTORY)?;
            let inside = names[names.partition_point(|name| name.parent < parent)..].iter();
            for Name { file, name, .. } in
                inside.take_while(|name| name.parent == parent).filter(|name| is_directory(&name.file))
            {
                fs::mkdirat(&directory, &name[..], Mode::RWXU)?;
                if made
                    .insert(*file, fs::statat(&directory, &name[..], AtFlags::SYMLINK_NOFOLLOW)?.st_ino)
                    .is_some()
                {
                    return Err(corrupt("a tree in it has a directory with two names"));
                }
                pending.push(*file);
            }
        }
        if made.len() != directories.len() {
            return Err(corrupt("a tree in it has a directory that cannot be reached"));
        }
        names.sort_unstable();
        let turns = Arc::new(Semaphore::new(std::thread::available_parallelism()?.get()));
        Ok(Self { files, turns, owners, names, directories: made, last_parent: Default::default() })
    }

    pub(super) fn directory(&self, file: u64) -> Option<u64> {
        self.directories.get(&file).copied()
    }

    fn names_of(&self, file: u64) -> &[Name] {
        let rest = &self.names[self.names.partition_point(|name| name.file < file)..];
        &rest[..rest.partition_point(|name| name.file == file)]
    }

    pub(super) fn can_make(&self, file: u64, attributes: &Attributes) -> bool {
        match attributes.kind() {
            FileType::Directory => true,
            FileType::BlockDevice | FileType::Unknown => false,
            _ => !self.names_of(file).is_empty(),
        }
    }

    fn parent_of(&self, name: &Name) -> Result<Arc<File>> {
        if let Some((_, open)) = self.last_parent.lock().as_ref().filter(|(file, _)| *file == name.parent) {
            return Ok(open.clone());
        }
        let open = Arc::new(self.files.open(self.directories[&name.parent], OFlags::DIRECTORY)?);
        *self.last_parent.lock() = Some((name.parent, open.clone()));
        Ok(open)
    }

    /// Under all of its names. Anything but a regular file is opened only as a path.
    fn create(&self, Plan { file, attributes, .. }: &Plan) -> Result<File> {
        let names = self.names_of(*file);
        let (parent, name) = (self.parent_of(&names[0])?, &names[0].name[..]);
        let flags = match attributes.kind() {
            FileType::RegularFile => OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL,
            FileType::Symlink => {
                fs::symlinkat(&attributes.target[..], &parent, name).map(|()| OFlags::PATH)?
            }
            kind => fs::mknodat(&parent, name, kind, Mode::empty(), 0).map(|()| OFlags::PATH)?,
        };
        let mode =
            Mode::from_raw_mode(if flags.contains(OFlags::CREATE) { attributes.mode & 0o777 } else { 0 });
        let file = fs::openat(&parent, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, mode)?;
        for other in &names[1..] {
            fs::linkat(&parent, name, self.parent_of(other)?, &other.name[..], AtFlags::empty())?;
        }
        Ok(file.into())
    }

    /// Returns the inode.
    pub(super) fn make(&self, plan: &Plan, data: impl Iterator<Item = Result<(u64, Bytes)>>) -> Result<u64> {
        let file = self.create(plan)?;
        if plan.attributes.kind() == FileType::RegularFile {
            fill(&file, data)?;
        }
        self.finish(&file, plan)
    }

    pub(super) fn make_empty(&self, plan: &Plan) -> Result<u64> {
        let file = self.create(plan)?;
        file.set_len(plan.attributes.size)?;
        Ok(file.metadata()?.ino())
    }

    pub(super) fn fill_inode(
        &self,
        inode: u64,
        data: impl Iterator<Item = Result<(u64, Bytes)>>,
    ) -> Result<()> {
        fill(&self.files.open(inode, OFlags::WRONLY)?, data)
    }

    pub(super) fn finish_inode(&self, inode: u64, plan: &Plan) -> Result<()> {
        let is_directory = plan.attributes.kind() == FileType::Directory;
        self.finish(
            &self.files.open(inode, if is_directory { OFlags::DIRECTORY } else { OFlags::WRONLY })?,
            plan,
        )
        .map(drop)
    }

    /// In this order, since a write or a new owner clears setuid and capabilities. Returns the inode.
    fn finish(&self, file: &File, Plan { attributes, xattrs, .. }: &Plan) -> Result<u64> {
        let (found, kind, owners) = (file.metadata()?, attributes.kind(), self.owners);
        if kind == FileType::RegularFile && found.len() != attributes.size {
            file.set_len(attributes.size)?;
        }
        let (uid, gid) =
            (Uid::from_raw(owners.outside(attributes.uid)), Gid::from_raw(owners.outside(attributes.gid)));
        fs::chownat(file, "", Some(uid), Some(gid), AtFlags::EMPTY_PATH)?;
        // The kernel ends this path at the file itself, even if that is a symbolic link.
        let itself = || format!("/proc/self/fd/{}", file.as_raw_fd());
        for (name, value) in xattrs.iter().filter(|_| kind != FileType::Symlink) {
            if let Some(value) = carry_xattr(name, value, |id| owners.outside(id)) {
                fs::setxattr(itself(), &name[..], &value, XattrFlags::empty())?;
            }
        }
        // What the host's root owns must never be setuid.
        let mode = Mode::from_raw_mode(attributes.mode & if uid.is_root() { 0o777 } else { 0o7777 });
        let time = Timespec { tv_sec: attributes.modified.0, tv_nsec: attributes.modified.1.into() };
        let times = Timestamps { last_access: time, last_modification: time };
        match kind {
            // Each change costs btrfs an update of the inode.
            FileType::RegularFile if found.mode() == attributes.mode && xattrs.is_empty() => {
                fs::futimens(file, &times)?
            }
            FileType::RegularFile | FileType::Directory => {
                fs::fchmod(file, mode).and_then(|()| fs::futimens(file, &times))?
            }
            FileType::Symlink => fs::utimensat(file, "", &times, AtFlags::EMPTY_PATH)?,
            _ => fs::chmod(itself(), mode)
                .and_then(|()| fs::utimensat(file, "", &times, AtFlags::EMPTY_PATH))?,
        }
        Ok(found.ino())
    }
}

fn fill(file: &File, mut data: impl Iterator<Item = Result<(u64, Bytes)>>) -> Result<()> {
    data.try_for_each(|part| part.and_then(|(offset, bytes)| Ok(file.write_all_at(&bytes, offset)?)))?;
    // This starts the writing out, which would otherwise all come at the end with the CPUs idle.
    Ok(fs::fadvise(file, 0, None, fs::Advice::DontNeed)?)
}
