//! Unpacking one member of a tar, in a process that is confined to the destination.

use std::fs;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use percent_encoding::percent_decode;
use rustix::fs::{CWD, FileType, Mode, XattrFlags};
use tar::Entry;

use crate::container::ID_COUNT;

/// What directories get only when all members are in: a mode that keeps their owner from writing, and an ACL that
/// the members would inherit.
#[derive(Default)]
pub(super) struct Members {
    /// Set if the archive is read without its owners.
    pub(super) disowns: bool,
    pub(super) modes: Vec<(PathBuf, u32)>,
    pub(super) default_acls: Vec<(PathBuf, Xattr)>,
}

type Xattr = (Vec<u8>, Vec<u8>);

/// How the names of the attributes that are kept begin.
pub(super) const PORTABLE: [&[u8]; 3] = [b"user.", b"security.capability", b"system.posix_acl_"];

impl Members {
    /// Where the member goes, if its archive is unpacked in `directory`.
    pub(super) fn path(entry: &Entry<impl Read>, directory: &Path) -> Result<PathBuf> {
        Ok(directory
            .join(entry.path()?.components().filter(|part| *part != Component::RootDir).collect::<PathBuf>())
            .components()
            .collect())
    }

    pub(super) fn unpack(&mut self, entry: &mut Entry<impl Read>, directory: &Path) -> Result<()> {
        let path = Self::path(entry, directory)?;
        self.place(entry, directory, &path).with_context(|| format!("cannot unpack {path:?}"))
    }

    fn place(&mut self, entry: &mut Entry<impl Read>, directory: &Path, path: &Path) -> Result<()> {
        let header = entry.header().clone();
        let (kind, mode, uid, gid) = (header.entry_type(), header.mode(), header.uid(), header.gid());
        // A sandbox gets its devices at boot, and could not use these.
        if kind.is_character_special() || kind.is_block_special() || kind.is_pax_global_extensions() {
            return Ok(());
        }
        ensure!(
            path.components().all(|part| part != Component::ParentDir),
            "its name leads out of the archive"
        );
        let (mode, uid, gid, keeps_owners) = (mode?, uid?, gid?, !self.disowns);
        let highest = uid.max(gid);
        ensure!(
            highest < ID_COUNT.into() || !keeps_owners,
            "its owner {highest} is above the highest id, {}",
            ID_COUNT - 1
        );
        let target = entry.link_name()?.filter(|_| kind.is_hard_link()).unwrap_or_default();
        ensure!(
            target.components().all(|part| part != Component::ParentDir),
            "it is a link that leads out of the archive"
        );
        let xattrs = xattrs(entry)?;
        match path.components().as_path().symlink_metadata() {
            // As with /bin, where that leads to /usr/bin.
            Ok(there) if kind.is_dir() && there.is_symlink() && path.is_dir() => return Ok(()),
            Ok(there) if !there.is_dir() => fs::remove_file(path.components().as_path())?,
            _ => {}
        }
        entry.unpack_in(directory)?;
        if kind.is_fifo() {
            fs::remove_file(path)?;
            rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::empty(), 0)?;
            let (uid, gid) = keeps_owners.then_some((uid as u32, gid as u32)).unzip();
            std::os::unix::fs::chown(path, uid, gid)?;
            set_mode(path, mode)?;
        } else if kind.is_dir() && mode & 0o700 != 0o700 {
            set_mode(path, 0o700)?;
            self.modes.push((path.into(), mode));
        }
        for xattr in xattrs {
            match &xattr.0[..] {
                b"system.posix_acl_default" => self.default_acls.push((path.into(), xattr)),
                _ => set_xattr(path, &xattr)?,
            }
        }
        Ok(())
    }

    pub(super) fn finish(self) -> Result<()> {
        self.default_acls.iter().try_for_each(|(path, acl)| set_xattr(path, acl))?;
        self.modes.iter().rev().try_for_each(|(path, mode)| set_mode(path, *mode))
    }
}

fn set_xattr(path: &Path, (name, value): &Xattr) -> Result<()> {
    Ok(rustix::fs::lsetxattr(path, name, value, XattrFlags::empty())?)
}

fn set_mode(path: &Path, mode: u32) -> Result<()> {
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(mode))?)
}

/// Those that are worth keeping. The others belong to the machine that made the archive, as security labels do.
fn xattrs(entry: &mut Entry<impl Read>) -> Result<Vec<Xattr>> {
    let mut found = Vec::new();
    for record in entry.pax_extensions()?.into_iter().flatten().flatten() {
        let (key, value) = (record.key_bytes(), record.value_bytes());
        ensure!(
            !key.starts_with(b"GNU.sparse."),
            "it is a sparse file in pax form; pack it with \"tar --format=gnu\", or without --sparse"
        );
        if let Some(name) = key.strip_prefix(b"SCHILY.xattr.") {
            found.push((name.into(), value.into()));
        } else if let Some(name) = key.strip_prefix(b"LIBARCHIVE.xattr.") {
            found.push((percent_decode(name).collect(), BASE64_STANDARD_NO_PAD.decode(value)?));
        }
    }
    found.retain(|(name, _): &Xattr| PORTABLE.iter().any(|prefix| name.starts_with(prefix)));
    Ok(found)
}
