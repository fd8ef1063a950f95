//! Moving the contents of files and directories in and out.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Seek, SeekFrom, Write};
use std::net::Shutdown;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown, lchown};
use std::os::unix::net::UnixStream;
use std::path::{Component, Path, PathBuf};

use hibernal_protocol::frame::{self, blocking};
use hibernal_protocol::{Reply, WriteOptions};
use rustix::pipe;
use walkdir::WalkDir;

use super::entry::replace_metadata;
use super::operations::{ensure_directory, ensure_parent, owner_of};
use super::{failed, invalid};
use hibernal_protocol::accounts::{Accounts, User};

pub(super) fn open_regular(path: &Path) -> Reply<(File, Metadata)> {
    open(File::options().read(true), path)
}

/// Refuses pipes and devices, which could block or never end.
fn open(options: &mut fs::OpenOptions, path: &Path) -> Reply<(File, Metadata)> {
    let file =
        options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path).map_err(failed("open", path))?;
    match file.metadata()? {
        metadata if metadata.is_file() => Ok((file, metadata)),
        metadata if metadata.is_dir() => Err(invalid(path, "is a directory")),
        _ => Err(invalid(path, "is not a regular file")),
    }
}

pub(super) fn read(
    socket: &UnixStream,
    path: &Path,
    mut file: File,
    offset: u64,
    length: Option<u64>,
) -> Reply<()> {
    // By its blocks, since the kernel's own files may claim any size, and not all of them can be spliced.
    let is_large = file.metadata()?.blocks() * 512 > frame::BULK as u64;
    send_contents(socket, |out| {
        if offset > 0 {
            file.seek(SeekFrom::Start(offset))?;
        }
        let length = length.unwrap_or(u64::MAX);
        match is_large {
            true => splice(&file, length, socket),
            false => io::copy(&mut file.take(length), out).map(drop),
        }
    })
    .map_err(failed("read", path))
}

/// Sends the file's own pages. They pass through a pipe, which tells how many bytes a frame has before it begins.
fn splice(file: &File, mut length: u64, socket: &UnixStream) -> io::Result<()> {
    let (from_pipe, to_pipe) = io::pipe()?;
    // With the usual size it is only slower.
    _ = pipe::fcntl_setpipe_size(&to_pipe, frame::BULK);
    let flags = pipe::SpliceFlags::empty();
    while let mut count @ 1.. =
        pipe::splice(file, None, &to_pipe, None, length.min(frame::BULK as u64) as usize, flags)?
    {
        blocking::announce_data(socket, count)?;
        length -= count as u64;
        while count > 0 {
            // A failure that was reported now would pass for the rest of the frame.
            let cut = |_: &_| drop(socket.shutdown(Shutdown::Write));
            count -= pipe::splice(&from_pipe, None, socket, None, count, flags).inspect_err(cut)?;
        }
    }
    Ok(())
}

/// Such files do not say how large they are, which an archive has to know.
pub(super) fn is_kernels(path: &Path) -> bool {
    path.starts_with("/proc") || path.starts_with("/sys")
}

pub(super) fn pack(socket: &UnixStream, path: &Path, name: &str) -> Reply<()> {
    send_contents(socket, |out| {
        let mut archive = tar::Builder::new(out);
        archive.follow_symlinks(false);
        for found in
            WalkDir::new(path).follow_root_links(false).into_iter().filter_entry(|it| !is_kernels(it.path()))
        {
            let added = found.map_err(io::Error::from).and_then(|found| {
                let below = found.path().strip_prefix(path).map_err(io::Error::other)?;
                add(&mut archive, found.path(), Path::new(name).join(below).components().as_path())
            });
            // It was deleted since its directory was listed.
            added.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
        }
        archive.finish()
    })
    .map_err(failed("pack", path))
}

fn add(archive: &mut tar::Builder<impl Write>, path: &Path, name: &Path) -> io::Result<()> {
    let found = path.symlink_metadata()?;
    let is_sparse = found.is_file() && found.blocks() * 512 < found.len();
    if found.is_dir() || found.is_symlink() || is_sparse {
        archive.append_path_with_name(path, name)?;
    } else if found.is_file() {
        // The tar crate would copy all that a growing file has by then, whatever its header says.
        let (mut header, mut data) = (tar::Header::new_gnu(), File::open(path)?.take(found.len()));
        header.set_metadata(&found);
        archive.append_data(&mut header, name, &mut data)?;
        if data.limit() > 0 {
            return Err(io::Error::other(format!("{path:?} has shrunk meanwhile")));
        }
    }
    Ok(())
}

fn send_contents(
    socket: &UnixStream,
    produce: impl FnOnce(&mut BufWriter<Outgoing>) -> io::Result<()>,
) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(frame::CHUNK, Outgoing(socket));
    produce(&mut out)?;
    out.flush()?;
    blocking::send(socket, &Reply::Ok(()))
}

pub(super) fn write(
    socket: &UnixStream,
    path: &Path,
    user: &User,
    accounts: &Accounts,
    options: &WriteOptions,
) -> Reply<()> {
    if path.is_dir() {
        return Err(invalid(path, "is a directory"));
    }
    let replaced = path.metadata().ok().filter(|_| options.atomic);
    let (uid, gid) = owner_of(&options.permissions, accounts)?;
    let (usual_uid, usual_gid) = replaced.as_ref().map_or((user.uid, user.gid), |it| (it.uid(), it.gid()));
    let mode = options.permissions.mode.map(Permissions::from_mode).or(replaced.map(|it| it.permissions()));
    ensure_parent(path, user)?;
    let fill = |at: &Path| -> Reply<()> {
        let (mut file, _) = open(File::options().write(true).create(true).truncate(true).mode(0o644), at)?;
        fchown(&file, uid.or(Some(usual_uid)), gid.or(Some(usual_gid)))
            .map_err(failed("set the owner of", path))?;
        replace_metadata(&file, &options.metadata).map_err(failed("set the metadata of", path))?;
        // A draft has its mode from the start, or it would show what a private file is to hold.
        if let Some(mode) = mode.clone() {
            file.set_permissions(mode).map_err(failed("set the mode of", path))?;
        }
        // In whole blocks, since btrfs has much to do for each write, and more for a part of a page.
        let (mut data, mut block) = (blocking::Reader::new(socket), vec![0; frame::BULK]);
        while let count @ 1.. = data.read(&mut block)? {
            file.write_all(&block[..count]).map_err(failed("write", path))?;
        }
        Ok(())
    };
    if !options.atomic {
        return fill(path);
    }
    let target = path.canonicalize().unwrap_or_else(|_| path.into());
    let draft = Draft(target.with_file_name(format!(".hibernal-upload-{}", std::process::id())));
    fill(&draft.0)?;
    fs::rename(&draft.0, &target).map_err(failed("replace", path))
}

/// A file that is removed unless it has been renamed.
struct Draft(PathBuf);

impl Drop for Draft {
    fn drop(&mut self) {
        drop(fs::remove_file(&self.0));
    }
}

pub(super) fn unpack(socket: &UnixStream, path: &Path, user: &User) -> Reply<()> {
    ensure_directory(path, user)?;
    let mut archive = tar::Archive::new(blocking::Reader::new(BufReader::with_capacity(frame::BULK, socket)));
    for entry in archive.entries()? {
        let mut entry = entry.map_err(failed("unpack into", path))?;
        let name = entry.path()?.into_owned();
        if name.components().any(|part| part == Component::ParentDir) {
            return Err(invalid(&name, "leads out of the archive"));
        }
        let target = path.join(name.strip_prefix("/").unwrap_or(&name));
        ensure_parent(&target, user)?;
        let was_directory = target.is_dir();
        entry.unpack_in(path).map_err(root_cause).map_err(failed("unpack", &target))?;
        if !was_directory && !entry.header().entry_type().is_pax_global_extensions() {
            lchown(&target, Some(user.uid), Some(user.gid)).map_err(failed("set the owner of", &target))?;
        }
    }
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    Ok(())
}

/// The tar crate's own message names only the file.
fn root_cause(error: io::Error) -> io::Error {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source());
    io::Error::new(error.kind(), causes.last().map(ToString::to_string).unwrap_or_default())
}

struct Outgoing<'a>(&'a UnixStream);

impl Write for Outgoing<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        blocking::send_data(self.0, data).map(|()| data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
