//! The files of a volume or a template, by path. Sandboxes may be changing them, so every path is resolved by the
//! kernel as if the top directory were the root, and what was opened is then used through its descriptor.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, ResolveFlags};
use rustix::io::Errno;

use crate::{Kind, Owners, Pool, template};

const DRAFT: &str = ".hibernal-draft-";

#[derive(Debug)]
pub struct Contents {
    top: OwnedFd,
    owners: Owners,
}

/// With ids as a sandbox sees them.
#[derive(Debug)]
pub struct Facts {
    pub path: PathBuf,
    pub kind: FileType,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    /// The last access, modification and change, in seconds.
    pub times: [i64; 3],
    pub target: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Attributes {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mode: Option<u32>,
}

/// A file that has no name until it is whole.
#[derive(Debug)]
pub struct Draft {
    pub file: File,
    directory: OwnedFd,
    path: PathBuf,
    replaces: bool,
}

impl Pool {
    pub fn contents(&self, kind: Kind, id: u64, owners: Owners) -> io::Result<Contents> {
        Ok(Contents { top: File::open(self.top(kind, id))?.into(), owners })
    }
}

/// Leads to the very file that is open, whatever has become of its name.
fn handle(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into()
}

fn split(path: &Path) -> io::Result<(&Path, &OsStr)> {
    let top = || io::Error::new(ErrorKind::InvalidInput, "that is the top directory");
    path.parent().zip(path.file_name()).ok_or_else(top)
}

impl Contents {
    fn locate(&self, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        let (flags, confined) =
            (flags | OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::IN_ROOT | ResolveFlags::NO_XDEV);
        // The kernel gives up on a ".." if anything on the machine is renamed meanwhile.
        let mut tries =
            (0..100).map(|_| rustix::fs::openat2(&self.top, path, flags, Mode::empty(), confined));
        Ok(tries.find(|opened| !matches!(opened, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN))?)
    }

    pub fn facts(&self, path: &Path) -> io::Result<Facts> {
        let file = File::from(self.locate(path, OFlags::NOFOLLOW)?);
        let found = file.metadata()?;
        let target = found.is_symlink().then(|| rustix::fs::readlinkat(&file, "", [])).transpose()?;
        Ok(Facts {
            path: path.into(),
            kind: FileType::from_raw_mode(found.mode()),
            mode: found.mode() & 0o7777,
            uid: self.owners.inside(found.uid()),
            gid: self.owners.inside(found.gid()),
            size: found.size(),
            times: [found.atime(), found.mtime(), found.ctime()],
            target: target.map(|target| target.to_string_lossy().into_owned().into()),
        })
    }

    /// In order of path, and `None` if there are more than `limit`. Links below `path` are not followed.
    pub fn list(&self, path: &Path, depth: u32, limit: usize) -> io::Result<Option<Vec<Facts>>> {
        let (mut all, mut pending) = (Vec::new(), vec![(path.to_owned(), depth)]);
        while let Some((path, depth)) = pending.pop() {
            let directory = self.locate(&path, OFlags::DIRECTORY)?;
            // Entries that vanish meanwhile are not listed.
            for facts in fs::read_dir(handle(&directory))?
                .flatten()
                .flat_map(|it| self.facts(&path.join(it.file_name())))
            {
                if all.len() == limit {
                    return Ok(None);
                }
                pending.extend(
                    (depth > 1 && facts.kind == FileType::Directory).then(|| (facts.path.clone(), depth - 1)),
                );
                all.push(facts);
            }
        }
        all.sort_by(|one, other| one.path.cmp(&other.path));
        Ok(Some(all))
    }

    pub fn read(&self, path: &Path) -> io::Result<File> {
        let file = File::from(self.locate(path, OFlags::empty())?);
        match file.metadata()?.is_file() {
            true => File::open(handle(&file)),
            false => Err(io::Error::new(ErrorKind::InvalidInput, "it is not a regular file")),
        }
    }

    /// With `parents` it makes those too, and a directory that exists is no error.
    pub fn make_directory(&self, path: &Path, attributes: Attributes, parents: bool) -> io::Result<()> {
        let is_missing = |path: &&Path| self.locate(path, OFlags::DIRECTORY).is_err();
        let missing = if parents { path.ancestors().take_while(is_missing).collect() } else { vec![path] };
        for path in missing.into_iter().rev() {
            let (parent, name) = split(path)?;
            match rustix::fs::mkdirat(self.locate(parent, OFlags::DIRECTORY)?, name, Mode::empty()) {
                Err(Errno::EXIST) if parents && !is_missing(&path) => continue,
                made => made?,
            }
            self.apply(&self.locate(path, OFlags::DIRECTORY | OFlags::NOFOLLOW)?, attributes)?;
        }
        Ok(())
    }

    pub fn set(&self, path: &Path, attributes: Attributes) -> io::Result<()> {
        self.apply(&self.locate(path, OFlags::empty())?, attributes)
    }

    fn apply(&self, file: &impl AsRawFd, Attributes { uid, gid, mode }: Attributes) -> io::Result<()> {
        let outside = |id| self.owners.outside(id);
        std::os::unix::fs::chown(handle(file), uid.map(outside), gid.map(outside))?;
        mode.map_or(Ok(()), |mode| fs::set_permissions(handle(file), fs::Permissions::from_mode(mode)))
    }

    pub fn begin_file(&self, path: &Path, attributes: Attributes, replaces: bool) -> io::Result<Draft> {
        match self.facts(path) {
            Ok(found) if found.kind == FileType::Directory => return Err(ErrorKind::IsADirectory.into()),
            Ok(_) if !replaces => return Err(ErrorKind::AlreadyExists.into()),
            _ => {}
        }
        let directory = self.locate(split(path)?.0, OFlags::DIRECTORY)?;
        let file = rustix::fs::openat(
            &directory,
            ".",
            OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        self.apply(&file, attributes)?;
        Ok(Draft { file: file.into(), directory, path: path.into(), replaces })
    }

    /// A directory goes with all in it.
    pub fn remove(&self, path: &Path) -> io::Result<()> {
        let (parent, name) = split(path)?;
        let parent = self.locate(parent, OFlags::DIRECTORY)?;
        match rustix::fs::unlinkat(&parent, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => {
                template::remove_trees(&[handle(&parent).join(name)]).map_err(io::Error::other)
            }
            result => Ok(result?),
        }
    }
}

impl Draft {
    pub fn finish(self) -> io::Result<()> {
        let (directory, draft) = (&self.directory, format!("{DRAFT}{:016x}", rand::random::<u64>()));
        self.file.sync_all()?;
        rustix::fs::linkat(CWD, handle(&self.file), directory, &draft, AtFlags::SYMLINK_FOLLOW)?;
        let flags = if self.replaces { RenameFlags::empty() } else { RenameFlags::NOREPLACE };
        rustix::fs::renameat_with(directory, &draft, directory, split(&self.path)?.1, flags)
            .inspect_err(|_| _ = rustix::fs::unlinkat(directory, &draft, AtFlags::empty()))?;
        File::open(handle(directory))?.sync_all()
    }
}
