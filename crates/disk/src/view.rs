//! A read-only disk, mounted as its sandbox would see it, so that overlayfs alone interprets whiteouts and renames.
//! All content is hostile: no link is ever followed.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;
use rustix::fs::{Dir, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};

use crate::{Kind, Pool};

/// A snapshot or a template, and the template that lies beneath it.
#[derive(Debug, Clone, Copy)]
pub struct Tree {
    pub id: u64,
    pub template: u64,
}

pub(crate) struct View {
    pub(crate) merged: OwnedFd,
    pub(crate) upper: OwnedFd,
}

pub(crate) fn open(root: &OwnedFd, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let confined = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
    rustix::fs::openat2(root, path, flags | OFlags::CLOEXEC, Mode::empty(), confined)
}

pub(crate) fn names(directory: &OwnedFd) -> Result<Vec<OsString>> {
    let names =
        Dir::read_from(directory)?.map(|entry| Ok(OsStr::from_bytes(entry?.file_name().to_bytes()).into()));
    names.filter(|name: &Result<OsString>| !matches!(name, Ok(name) if name == "." || name == "..")).collect()
}

pub(crate) fn kind(facts: &Stat) -> FileType {
    FileType::from_raw_mode(facts.st_mode)
}

impl Pool {
    pub(crate) fn view(&self, tree: Tree) -> Result<View> {
        let upper = self.find(tree.id)?.join("upper");
        let context = mount::fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC)?;
        mount::fsconfig_set_string(&context, "lowerdir+", &upper)?;
        mount::fsconfig_set_string(
            &context,
            "lowerdir+",
            self.path(Kind::Template, tree.template).join("root"),
        )?;
        mount::fsconfig_set_string(&context, "redirect_dir", "follow")?;
        mount::fsconfig_set_string(&context, "xino", "off")?;
        mount::fsconfig_create(&context)?;
        let inert = MountAttrFlags::MOUNT_ATTR_RDONLY | MountAttrFlags::MOUNT_ATTR_NODEV;
        Ok(View {
            merged: mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, inert)?,
            upper: File::open(upper)?.into(),
        })
    }
}
