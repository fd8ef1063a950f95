//! A read-only disk as an ordinary tar: a manifest, the files, and last their checksums as `sha256sum` prints them.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rustix::fs::{FileType, OFlags, Stat};
use rustix::io::Errno;
use tar::{Builder, EntryType, Header};

use crate::sparse::Sparse;
use crate::view::{kind, names, open};
use crate::{Owners, Pool, Tree, carry_xattr};

/// The most that Linux allows for an attribute, and for the list of them.
const XATTR_BYTES: usize = 64 << 10;
/// Paths are held in memory and in the list of checksums, and a sandbox can make long ones for little quota.
const MAX_PATH_BYTES: usize = 256 << 20;
/// Holes take no room, but their zeros count in a checksum.
const MAX_HOLE_BYTES: u64 = 64 << 30;

#[derive(Debug)]
pub struct Export {
    root: OwnedFd,
    /// None is inside another.
    paths: Vec<PathBuf>,
}

struct Packer<'a, W: Write> {
    root: &'a OwnedFd,
    owners: Owners,
    tar: Builder<W>,
    sums: BufWriter<File>,
    /// The first name of each file that has several.
    linked: HashMap<u64, PathBuf>,
    path_bytes: usize,
    hole_bytes: u64,
}

impl Pool {
    /// The inner error is a path that is not there, or is reached through a link.
    pub fn begin_export(&self, tree: Tree, paths: &BTreeSet<PathBuf>) -> Result<Result<Export, PathBuf>> {
        let root = self.view(tree)?.merged;
        let mut paths: Vec<_> = paths.iter().map(|path| path.components().collect::<PathBuf>()).collect();
        for path in &paths {
            match open(&root, path, OFlags::PATH | OFlags::NOFOLLOW) {
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NAMETOOLONG) => {
                    return Ok(Err(path.clone()));
                }
                result => drop(result?),
            }
        }
        paths.dedup_by(|later, earlier| later.starts_with(earlier));
        Ok(Ok(Export { root, paths }))
    }
}

impl Export {
    /// `manifest` and `sums` are the names of those two members, and the first comes with its text.
    pub fn write(
        self,
        owners: Owners,
        leave_out: &BTreeSet<PathBuf>,
        manifest: (&str, &[u8]),
        sums: &str,
        to: impl Write,
    ) -> Result<()> {
        let spool = BufWriter::new(tempfile::tempfile_in("/var/tmp")?);
        let mut packer = Packer {
            root: &self.root,
            owners,
            tar: Builder::new(to),
            sums: spool,
            linked: HashMap::new(),
            path_bytes: 0,
            hole_bytes: 0,
        };
        packer.tar.append_data(&mut own_header(manifest.1.len() as u64), manifest.0, manifest.1)?;
        // The directories above a chosen one come too, so that they keep their owners.
        let above: BTreeSet<_> = self.paths.iter().flat_map(|path| path.ancestors().skip(1)).collect();
        above.into_iter().try_for_each(|path| packer.add(path).map(drop))?;
        let mut pending: Vec<_> = self.paths.iter().rev().cloned().collect();
        while let Some(path) = pending.pop() {
            if !leave_out.iter().any(|other| path.starts_with(other)) {
                let inside = packer
                    .add(&path)
                    .with_context(|| format!("cannot export {:.200}", path.display().to_string()))?;
                pending.extend(inside.into_iter().rev());
            }
        }
        let mut spool = packer.sums.into_inner()?;
        let length = spool.stream_position()?;
        spool.rewind()?;
        packer.tar.append_data(&mut own_header(length), sums, spool)?;
        Ok(packer.tar.into_inner()?.flush()?)
    }
}

fn own_header(size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_size(size);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
    header
}

impl<W: Write> Packer<'_, W> {
    /// Returns what is in it, in order.
    fn add(&mut self, path: &Path) -> Result<Vec<PathBuf>> {
        let itself = open(self.root, path, OFlags::PATH | OFlags::NOFOLLOW)?;
        let (facts, name) = (rustix::fs::fstat(&itself)?, Path::new(".").join(path.strip_prefix("/")?));
        let mut header = self.header(&facts);
        match kind(&facts) {
            FileType::Directory => {
                let directory = open(self.root, path, OFlags::DIRECTORY)?;
                self.add_xattrs(&directory)?;
                header.set_entry_type(EntryType::Directory);
                self.tar.append_data(&mut header, name.join(""), io::empty())?;
                let mut inside = names(&directory)?;
                inside.sort_unstable();
                self.path_bytes +=
                    inside.iter().map(|name| path.as_os_str().len() + name.len()).sum::<usize>();
                ensure!(
                    self.path_bytes <= MAX_PATH_BYTES,
                    "an export's paths come to at most {} MiB; choose fewer directories",
                    MAX_PATH_BYTES >> 20
                );
                return Ok(inside.into_iter().map(|name| path.join(name)).collect());
            }
            FileType::RegularFile => self.add_file(path, &name, &facts, header)?,
            FileType::Symlink => {
                let target = rustix::fs::readlinkat(&itself, "", [])?;
                header.set_entry_type(EntryType::Symlink);
                self.tar.append_link(&mut header, name, std::ffi::OsStr::from_bytes(target.as_bytes()))?;
            }
            FileType::Fifo => {
                header.set_entry_type(EntryType::Fifo);
                self.tar.append_data(&mut header, name, io::empty())?;
            }
            // A tar has no place for a socket.
            _ => {}
        }
        Ok(Vec::new())
    }

    fn header(&self, facts: &Stat) -> Header {
        let mut header = own_header(0);
        header.set_mode(facts.st_mode & 0o7777);
        header.set_uid(self.owners.inside(facts.st_uid).into());
        header.set_gid(self.owners.inside(facts.st_gid).into());
        header.set_mtime(facts.st_mtime.try_into().unwrap_or(0));
        header
    }

    fn add_file(&mut self, path: &Path, name: &Path, facts: &Stat, mut header: Header) -> Result<()> {
        match (facts.st_nlink > 1).then(|| self.linked.entry(facts.st_ino)) {
            Some(Entry::Occupied(first)) => {
                header.set_entry_type(EntryType::Link);
                return Ok(self.tar.append_link(&mut header, name, first.get())?);
            }
            Some(Entry::Vacant(place)) => drop(place.insert(name.strip_prefix(".")?.into())),
            None => {}
        }
        let file = open(self.root, path, OFlags::RDONLY)?;
        self.add_xattrs(&file)?;
        let mut content = Sparse::new(file.into(), facts.st_size as u64, &mut header)?;
        self.hole_bytes += content.holes();
        ensure!(
            self.hole_bytes <= MAX_HOLE_BYTES,
            "an export's sparse files have at most {} GiB of holes; leave this one out",
            MAX_HOLE_BYTES >> 30
        );
        self.tar.append_data(&mut header, name, &mut content)?;
        let plain = name.as_os_str().as_bytes();
        let escape = |byte: &u8| match byte {
            b'\\' => b"\\\\".to_vec(),
            b'\n' => b"\\n".to_vec(),
            b'\r' => b"\\r".to_vec(),
            other => vec![*other],
        };
        let escaped: Vec<_> = plain.iter().flat_map(escape).collect();
        let flag = if escaped == plain { "" } else { "\\" };
        write!(self.sums, "{flag}{}  ", content.checksum())?;
        Ok(self.sums.write_all(&[&escaped[..], b"\n"].concat())?)
    }

    fn add_xattrs(&mut self, file: &OwnedFd) -> Result<()> {
        let mut list = Vec::with_capacity(XATTR_BYTES);
        rustix::fs::flistxattr(file, rustix::buffer::spare_capacity(&mut list))?;
        let mut records = Vec::new();
        for name in list.split(|byte| *byte == 0).filter(|name| !name.is_empty()) {
            let mut value = Vec::with_capacity(XATTR_BYTES);
            rustix::fs::fgetxattr(file, name, rustix::buffer::spare_capacity(&mut value))?;
            let Some(value) = carry_xattr(name, &value, |id| self.owners.inside(id)) else { continue };
            records.push(match str::from_utf8(name) {
                Ok(name) if !name.contains(['=', '\n']) && !value.contains(&b'\n') => {
                    (format!("SCHILY.xattr.{name}"), value)
                }
                // Some readers take any newline for the end of a record.
                _ => (
                    format!("LIBARCHIVE.xattr.{}", percent_encode(name, NON_ALPHANUMERIC)),
                    BASE64_STANDARD_NO_PAD.encode(value).into(),
                ),
            });
        }
        Ok(self.tar.append_pax_extensions(records.iter().map(|(key, value)| (key.as_str(), &value[..])))?)
    }
}
