//! The helper that unpacks a tar of a root directory.
//!
//! It works as a sandbox's root, confined to the destination. So no name or link in the archive leads out,
//! and the kernel stores owners, ACLs and file capabilities as sandboxes will see them.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{CWD, FileType, Mode, XattrFlags};
use rustix::process::WaitOptions;
use serde::{Deserialize, Serialize};
use tar::{Archive, Entry};
use tokio::io::AsyncRead;

use super::helper;
use super::user_namespace::{self, ID_COUNT, ROOT_ID};

/// The tar crate reads a long name or a pax header into memory whole, however large it claims to be.
const MEMORY_LIMIT: u64 = 1 << 30;

#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    root: PathBuf,
    files: Vec<(PathBuf, String)>,
}

#[derive(Debug)]
pub enum Unpacked {
    Done,
    /// The archive is at fault, for this reason.
    Refused(String),
}

/// Fills the empty directory `root` from a tar, which may be compressed, and then writes `files` into it.
pub async fn unpack_root(
    mut archive: impl AsyncRead + Unpin,
    root: PathBuf,
    files: Vec<(PathBuf, String)>,
) -> Result<Unpacked> {
    let mut command = tokio::process::Command::from(helper::command(helper::UNPACK, &Job { root, files })?);
    let mut child = command.stdin(Stdio::piped()).spawn()?;
    let mut input = child.stdin.take().context("the helper has no input")?;
    let sent =
        tokio::io::copy_buf(&mut tokio::io::BufReader::with_capacity(1 << 16, &mut archive), &mut input)
            .await;
    drop(input);
    Ok(match (sent, helper::answer(child.wait_with_output().await?)) {
        (Err(error), _) if error.kind() != io::ErrorKind::BrokenPipe => {
            Unpacked::Refused(format!("the upload was cut: {error}"))
        }
        (_, Err(complaint)) => Unpacked::Refused(complaint.to_string()),
        (_, Ok(_)) => Unpacked::Done,
    })
}

pub(super) fn run(job: Job) -> Result<()> {
    std::os::unix::fs::chown(&job.root, Some(ROOT_ID), Some(ROOT_ID))?;
    std::env::set_current_dir(&job.root)?;
    let limit = rustix::process::Rlimit { current: Some(MEMORY_LIMIT), maximum: Some(MEMORY_LIMIT) };
    rustix::process::setrlimit(rustix::process::Resource::As, limit)?;
    if let Some(child) = user_namespace::fork(user_namespace::owner_for(""), 0)? {
        let ended = rustix::process::waitpid(Some(child), WaitOptions::empty())?;
        ensure!(ended.is_some_and(|(_, status)| status.exited()), "the archive is too complex to unpack");
        return Ok(());
    }
    rustix::process::chroot(".")?;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    unpack_all()?;
    require_root_directory()?;
    finish(&job.files).context("cannot prepare the root directory")
}

fn unpack_all() -> Result<()> {
    const NO_TAR: &str = "this is not a whole tar archive (plain, or compressed with gzip, xz or zstd)";
    let (input, _) = niffler::get_reader(Box::new(io::stdin().lock())).ok().context(NO_TAR)?;
    let mut archive = Archive::new(input);
    archive.set_preserve_permissions(true);
    archive.set_preserve_ownerships(true);
    for entry in archive.entries()? {
        let mut entry = entry.ok().context(NO_TAR)?;
        let path = Path::new("/").join(entry.path()?);
        unpack(&mut entry, &path).with_context(|| format!("cannot unpack {path:?}"))?;
    }
    // A tar ends in two empty blocks, of which the first has been read. One that was cut has neither.
    ensure!(io::copy(&mut archive.into_inner(), &mut io::sink()).is_ok_and(|rest| rest >= 512), NO_TAR);
    Ok(())
}

fn unpack(entry: &mut Entry<impl Read>, path: &Path) -> Result<()> {
    let kind = entry.header().entry_type();
    // A sandbox gets its devices at boot, and could not use these.
    if kind.is_character_special() || kind.is_block_special() || kind.is_pax_global_extensions() {
        return Ok(());
    }
    ensure!(path.components().all(|part| part != Component::ParentDir), "its name leads out of the archive");
    let highest = entry.header().uid()?.max(entry.header().gid()?);
    ensure!(highest < ID_COUNT.into(), "its owner {highest} is above the highest id, {}", ID_COUNT - 1);
    entry.unpack_in("/")?;
    if kind.is_fifo() {
        fs::remove_file(path)?;
        rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::empty(), 0)?;
        let header = entry.header();
        std::os::unix::fs::chown(path, Some(header.uid()? as u32), Some(header.gid()? as u32))?;
        fs::set_permissions(path, fs::Permissions::from_mode(header.mode()?))?;
    }
    for extension in entry.pax_extensions()?.into_iter().flatten().flatten() {
        // The others belong to the machine that made the archive, as security labels do.
        let portable = [&b"user."[..], b"security.capability", b"system.posix_acl_"];
        if let Some(name) = extension.key_bytes().strip_prefix(b"SCHILY.xattr.")
            && portable.iter().any(|prefix| name.starts_with(prefix))
        {
            rustix::fs::lsetxattr(
                path,
                OsStr::from_bytes(name),
                extension.value_bytes(),
                XattrFlags::empty(),
            )?;
        }
    }
    Ok(())
}

fn require_root_directory() -> Result<()> {
    if ["/bin", "/sbin", "/usr"].iter().any(|directory| Path::new(directory).is_dir()) {
        return Ok(());
    }
    if ["/manifest.json", "/oci-layout"].iter().any(|file| Path::new(file).exists()) {
        bail!("this is a container image, not a root directory; flatten it with \"docker export\"");
    }
    let top: Vec<_> = fs::read_dir("/")?.flatten().take(5).map(|entry| entry.file_name()).collect();
    bail!(
        "this is not a root directory: its top has no bin, sbin or usr, but {top:?}; pack it with \"tar -C ROOT .\""
    )
}

fn finish(files: &[(PathBuf, String)]) -> io::Result<()> {
    for directory in ["/dev", "/proc", "/sys", "/etc"] {
        if !fs::symlink_metadata(directory).is_ok_and(|found| found.is_dir()) {
            remove_if_present(directory.as_ref())?;
            fs::create_dir(directory)?;
        }
    }
    if !Path::new("/tmp").exists() {
        fs::create_dir("/tmp")?;
        fs::set_permissions("/tmp", fs::Permissions::from_mode(0o1777))?;
    }
    files.iter().try_for_each(|(path, text)| remove_if_present(path).and_then(|()| fs::write(path, text)))
}

fn remove_if_present(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
