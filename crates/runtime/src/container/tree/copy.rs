//! COPY and ADD. The files are found while the helper is confined to their source, and written while it is confined to
//! the destination. In between they are known by paths that have no link in them, and the source cannot change.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hibernal_protocol::accounts::{Accounts, User};
use rustix::fs::XattrFlags;
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use super::member::{Members, PORTABLE};
use super::remove;

/// The most that Linux allows for an attribute, and for the list of them.
const XATTR_BYTES: usize = 64 << 10;
const WILDCARDS: [char; 3] = ['*', '?', '['];

/// Paths in the source, in which a name may be a pattern. A directory stands for what is in it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Selection(pub Vec<String>);

#[derive(Debug, Serialize, Deserialize)]
pub struct Copy {
    pub selection: Selection,
    /// A directory if it ends in a slash. Unless it is absolute, it is in the owner's home.
    pub destination: String,
    /// The default user if absent.
    pub owner: Option<String>,
    /// Whether files stay with the owners that they have in the source.
    pub keeps_owners: bool,
    pub mode: Option<u32>,
    /// Whether a selected tar stands for its members.
    pub unpacks: bool,
}

/// One that was selected, and all that is below it.
struct Found {
    /// As it was asked for, which may be a link to `real`.
    named: PathBuf,
    real: PathBuf,
    files: Vec<(PathBuf, Metadata)>,
}

impl Selection {
    fn find(&self) -> Result<Vec<Found>> {
        let mut all = Vec::new();
        for pattern in &self.0 {
            let matches = expand(pattern)?;
            ensure!(
                !matches.is_empty() || pattern.contains(WILDCARDS),
                "{pattern:?} is not in the source, or is ignored"
            );
            for named in matches {
                // A link that dangles is copied as it is.
                let beside = |_| {
                    Ok::<_, io::Error>(
                        named.with_file_name("").canonicalize()?.join(named.file_name().unwrap_or_default()),
                    )
                };
                let real = named.canonicalize().or_else(beside)?;
                let walk = WalkDir::new(&real).follow_root_links(false).sort_by_file_name().into_iter();
                let files = walk.map(|entry| {
                    entry
                        .and_then(|entry| Ok((entry.metadata()?, entry.into_path())))
                        .map(|(facts, path)| (path, facts))
                });
                all.push(Found { files: files.collect::<Result<_, _>>()?, named, real });
            }
        }

        Ok(all)
    }
}

fn expand(pattern: &str) -> Result<Vec<PathBuf>> {
    let mut found = vec![PathBuf::from("/")];
    for part in Path::new(pattern)
        .components()
        .filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir))
    {
        let text = part.as_os_str().to_string_lossy();
        let glob = text
            .contains(WILDCARDS)
            .then(|| globset::Glob::new(&text.replace('{', "[{]").replace('}', "[}]")));
        let matcher = glob.and_then(Result::ok).map(|glob| glob.compile_matcher());
        let children = |directory: &PathBuf| {
            let literal = directory.join(part);
            let Some(matcher) = matcher.as_ref().filter(|_| literal.symlink_metadata().is_err()) else {
                return vec![literal];
            };
            let entries = fs::read_dir(directory).into_iter().flatten().flatten();
            entries.filter(|entry| matcher.is_match(entry.file_name())).map(|entry| entry.path()).collect()
        };
        found = found.iter().flat_map(children).filter(|path| path.symlink_metadata().is_ok()).collect();
    }
    found.sort();
    Ok(found)
}

/// Times are left out, so that a fresh checkout still finds its steps in the cache.
pub(super) fn digest(selection: &Selection) -> Result<String> {
    let mut all = blake3::Hasher::new();
    for Found { named, files, .. } in selection.find()? {
        for (path, facts) in files {
            let mut content = blake3::Hasher::new();
            if facts.is_file() {
                content.update_reader(File::open(&path)?)?;
            } else if facts.is_symlink() {
                content.update(path.read_link()?.as_os_str().as_bytes());
            }
            let (ids, xattrs) = ((facts.mode(), facts.uid(), facts.gid()), xattrs(&path)?);
            all.update(format!("{named:?} {path:?} {ids:?} {xattrs:?} {}\n", content.finalize()).as_bytes());
        }
    }
    Ok(all.finalize().to_string())
}

fn xattrs(path: &Path) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let mut list = Vec::with_capacity(XATTR_BYTES);
    rustix::fs::llistxattr(path, rustix::buffer::spare_capacity(&mut list))?;
    let read = |name: &[u8]| {
        let mut value = Vec::with_capacity(XATTR_BYTES);
        rustix::fs::lgetxattr(path, name, rustix::buffer::spare_capacity(&mut value))?;
        Ok((name.into(), value))
    };
    list.split(|byte| *byte == 0)
        .filter(|name| PORTABLE.iter().any(|prefix| name.starts_with(prefix)))
        .map(read)
        .collect()
}

pub(super) fn owner(name: Option<&str>) -> Result<User> {
    Ok(Accounts::load().user(name)?)
}

pub(super) fn make_directories(path: &Path, owner: &User) -> Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|ancestor| !ancestor.is_dir()).collect();
    for directory in missing.into_iter().rev().filter(|directory| !directory.is_dir()) {
        fs::create_dir(directory).with_context(|| format!("cannot make the directory {directory:?}"))?;
        lchown(directory, Some(owner.uid), Some(owner.gid))?;
    }
    Ok(())
}

/// A file of the source, once that is the working directory and no longer the root.
fn in_source(path: &Path) -> PathBuf {
    Path::new(".").join(path.strip_prefix("/").unwrap_or(path))
}

impl Copy {
    pub(super) fn run(&self, target: &File) -> Result<()> {
        let (all, source) = (self.selection.find()?, File::open("/")?);
        rustix::process::fchdir(target)?;
        rustix::process::chroot(".")?;
        rustix::process::fchdir(source)?;
        let owner = owner(self.owner.as_deref())?;
        let destination = owner.resolve(&self.destination)?;
        let is_directory = all.len() > 1 || self.destination.ends_with(['/', '.']) || destination.is_dir();
        for Found { named, real, files } in all {
            if self.unpacks && files[0].1.is_file() && unpack(&in_source(&real), &destination, &owner)? {
                continue;
            }
            let top = match named.file_name() {
                Some(name) if is_directory && !files[0].1.is_dir() => destination.join(name),
                _ => destination.clone(),
            };
            make_directories(top.parent().unwrap_or(&top), &owner)?;
            for (path, facts) in files.iter().skip(usize::from(files[0].1.is_dir() && top.is_dir())) {
                let to: PathBuf = top.join(path.strip_prefix(&real)?).components().collect();
                self.copy_one(&in_source(path), facts, &to, &owner)
                    .with_context(|| format!("cannot copy {path:?} to {to:?}"))?;
            }
        }
        Ok(())
    }

    fn copy_one(&self, from: &Path, facts: &Metadata, to: &Path, owner: &User) -> Result<()> {
        match to.symlink_metadata() {
            // As with /bin, where that leads to /usr/bin.
            Ok(there) if facts.is_dir() && there.is_symlink() && to.is_dir() => return Ok(()),
            Ok(there) if there.is_dir() && !facts.is_dir() => bail!("a directory is in the way"),
            Ok(there) if !there.is_dir() => remove(to)?,
            _ => {}
        }
        if facts.is_dir() {
            fs::create_dir_all(to)?;
        } else if facts.is_symlink() {
            std::os::unix::fs::symlink(from.read_link()?, to)?;
        } else if facts.is_file() {
            let mut copy = File::create_new(to)?;
            io::copy(&mut File::open(from)?, &mut copy)?;
            copy.set_modified(facts.modified()?)?;
        } else {
            return Ok(());
        }
        let (uid, gid) = if self.keeps_owners { (facts.uid(), facts.gid()) } else { (owner.uid, owner.gid) };
        lchown(to, Some(uid), Some(gid))?;
        if !facts.is_symlink() {
            fs::set_permissions(to, fs::Permissions::from_mode(self.mode.unwrap_or(facts.mode() & 0o7777)))?;
        }
        Ok(xattrs(from)?
            .iter()
            .try_for_each(|(name, value)| rustix::fs::lsetxattr(to, name, value, XattrFlags::empty()))?)
    }
}

/// False for a file that is no tar.
fn unpack(file: &Path, directory: &Path, owner: &User) -> Result<bool> {
    let Ok(mut input) = super::meter::decompress(File::open(file)?, true) else {
        return Ok(false);
    };
    let mut head = [0; 512];
    if input.read_exact(&mut head).is_err() || !head[257..].starts_with(b"ustar") {
        return Ok(false);
    }
    make_directories(directory, owner)?;
    let (mut archive, mut members) = (tar::Archive::new(head.chain(input)), Members::default());
    archive.set_preserve_permissions(true);
    archive.set_preserve_ownerships(true);
    archive.entries()?.try_for_each(|entry| members.unpack(&mut entry?, directory))?;
    members.finish().map(|()| true)
}
