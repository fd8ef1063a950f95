//! What a file worker does with its request.

use std::fs;
use std::io::{BufWriter, ErrorKind, Write};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::net::UnixStream;
use std::path::Path;

use hibernal_protocol::frame::blocking::send;
use hibernal_protocol::{Entry, Failure, FailureKind, FileOp, FileRequest, Permissions, Reply};
use walkdir::WalkDir;

use super::entry::describe;
use super::{failed, invalid, transfer, watch};
use hibernal_protocol::accounts::{Accounts, User};

pub(super) fn run(socket: &UnixStream, request: FileRequest) -> Reply<()> {
    let accounts = Accounts::load();
    let user = accounts.user(request.user.as_deref())?;
    let path = &user.resolve(&request.path)?;
    let send_entry = |path: &Path| Ok(send(socket, &Reply::Ok(describe(path, &accounts)?))?);
    match request.op {
        FileOp::Stat => send_entry(path),
        FileOp::MakeDir => make_directory(path, &user).and_then(|()| send_entry(path)),
        FileOp::Move { to } => {
            let to = &user.resolve(&to)?;
            rename(path, to, &user).and_then(|()| send_entry(to))
        }
        FileOp::Change(wanted) => change(path, wanted, &accounts).and_then(|()| send_entry(path)),
        FileOp::Remove => remove(path).and_then(|()| Ok(send(socket, &Reply::Ok(()))?)),
        FileOp::List { depth } => list(socket, path, depth, &accounts),
        FileOp::Read { offset, length } => {
            let (file, _) = transfer::open_regular(path)?;
            send_entry(path)?;
            transfer::read(socket, path, file, offset, length)
        }
        FileOp::Pack { .. } if transfer::is_kernels(path) => {
            Err(invalid(path, "is the kernel's, and cannot be archived; read its files one by one"))
        }
        FileOp::Pack { name } => send_entry(path).and_then(|()| transfer::pack(socket, path, &name)),
        FileOp::Write(options) => {
            transfer::write(socket, path, &user, &accounts, &options).and_then(|()| send_entry(path))
        }
        FileOp::Unpack => transfer::unpack(socket, path, &user).and_then(|()| send_entry(path)),
        FileOp::Watch { recursive, entries, polled } => {
            require_directory(path)?;
            watch::run(socket, path, recursive, entries.then_some(&accounts), polled)
        }
    }
}

fn require_directory(path: &Path) -> Reply<()> {
    match path.metadata().map_err(failed("find", path))?.is_dir() {
        true => Ok(()),
        false => Err(invalid(path, "is not a directory")),
    }
}

fn make_directory(path: &Path, user: &User) -> Reply<()> {
    if path.is_dir() {
        return Err(Failure::new(FailureKind::AlreadyExists, format!("directory {path:?} already exists")));
    }
    ensure_directory(path, user)
}

/// Makes the directory and its missing parents, which the user then owns.
pub(super) fn ensure_directory(path: &Path, user: &User) -> Reply<()> {
    let missing: Vec<_> = path.ancestors().take_while(|ancestor| !ancestor.is_dir()).collect();
    for directory in missing.into_iter().rev() {
        match fs::create_dir(directory).and_then(|()| chown(directory, Some(user.uid), Some(user.gid))) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => require_directory(directory)?,
            result => result.map_err(failed("make the directory", directory))?,
        }
    }
    Ok(())
}

pub(super) fn ensure_parent(path: &Path, user: &User) -> Reply<()> {
    path.parent().map_or(Ok(()), |parent| ensure_directory(parent, user))
}

fn rename(from: &Path, to: &Path, user: &User) -> Reply<()> {
    from.symlink_metadata().map_err(failed("find", from))?;
    ensure_parent(to, user)?;
    fs::rename(from, to).map_err(failed("move", from))
}

pub(super) fn owner_of(wanted: &Permissions, accounts: &Accounts) -> Reply<(Option<u32>, Option<u32>)> {
    let user = wanted.owner.as_ref().map(|owner| accounts.user(Some(owner))).transpose()?;
    let group = wanted.group.as_ref().map(|group| accounts.user(Some(&format!("0:{group}")))).transpose()?;
    Ok((user.map(|it| it.uid), group.map(|it| it.gid)))
}

/// The owner goes first, since a change of it clears the set-id bits.
fn change(path: &Path, wanted: Permissions, accounts: &Accounts) -> Reply<()> {
    let (uid, gid) = owner_of(&wanted, accounts)?;
    if uid.or(gid).is_some() {
        chown(path, uid, gid).map_err(failed("set the owner of", path))?;
    }
    let set = |mode| fs::set_permissions(path, fs::Permissions::from_mode(mode));
    wanted.mode.map_or(Ok(()), set).map_err(failed("set the mode of", path))
}

fn remove(path: &Path) -> Reply<()> {
    let removed = path.symlink_metadata().and_then(|metadata| match metadata.is_dir() {
        true => fs::remove_dir_all(path),
        false => fs::remove_file(path),
    });
    match removed {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.map_err(failed("remove", path)),
    }
}

fn list(socket: &UnixStream, path: &Path, depth: u32, accounts: &Accounts) -> Reply<()> {
    require_directory(path)?;
    let mut out = BufWriter::new(socket);
    let walk = WalkDir::new(path).min_depth(1).max_depth(depth as usize).sort_by_file_name();
    // Entries that vanish during the walk are not listed.
    for entry in walk.into_iter().flatten().flat_map(|found| describe(found.path(), accounts)) {
        send(&mut out, &Reply::Ok(Some(entry)))?;
    }
    send(&mut out, &Reply::Ok(None::<Entry>))?;
    Ok(out.flush()?)
}
