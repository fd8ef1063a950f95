//! The helper that unpacks a tar: of a root directory, or of files to lay over one.
//!
//! It works as a sandbox's root, confined to the destination. So no name or link in the archive leads out,
//! and the kernel stores owners, ACLs and file capabilities as sandboxes will see them.

use std::fs;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Gid, Mode, Uid};
use rustix::process::WaitOptions;
use serde::{Deserialize, Serialize};
use tar::Archive;
use tokio::io::AsyncRead;

use super::member::Members;
use super::user_namespace::{self, ROOT_ID};
use super::{export, helper, mounts};
use crate::Layers;

/// The tar crate reads a long name or a pax header into memory whole, however large it claims to be.
const MEMORY_LIMIT: u64 = 1 << 30;
const NO_TAR: &str = "this is not a whole tar archive (plain, or compressed with gzip, xz or zstd)";

#[derive(Debug, Serialize, Deserialize)]
pub struct Unpack {
    /// An empty directory, for an archive of a whole root.
    pub root: PathBuf,
    /// Written into that root afterwards, unless the archive is an export, which has its own.
    pub files: Vec<(PathBuf, String)>,
    pub other: Otherwise,
}

/// What is done with an archive that is no export of a whole root.
#[derive(Debug, Serialize, Deserialize)]
pub enum Otherwise {
    TakeAsRoot,
    /// With a directory, its files go there and get that directory's owner.
    LayOver(Layers, Option<PathBuf>),
    Refuse(String),
}

#[derive(Debug)]
pub enum Unpacked {
    Root,
    Layer,
    /// The archive is at fault, for this reason.
    Refused(String),
}

const LAYER: &str = "layer";

/// The tar may be compressed.
pub async fn unpack(mut archive: impl AsyncRead + Unpin, job: &Unpack) -> Result<Unpacked> {
    let mut command = tokio::process::Command::from(helper::command(helper::UNPACK, job)?);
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
        (_, Ok(answer)) if answer.trim() == LAYER => Unpacked::Layer,
        (_, Ok(_)) => Unpacked::Root,
    })
}

pub(super) fn run(job: Unpack) -> Result<()> {
    let overlay =
        if let Otherwise::LayOver(layers, _) = &job.other { Some(mounts::overlay(layers)?) } else { None };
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

    let (input, _) = niffler::get_reader(Box::new(io::stdin().lock())).ok().context(NO_TAR)?;
    let mut archive = Archive::new(input);
    let directory =
        if let Otherwise::LayOver(_, directory) = &job.other { directory.as_deref() } else { None };
    archive.set_preserve_permissions(true);
    archive.set_preserve_ownerships(directory.is_none());
    let mut entries = archive.entries()?.map(|entry| entry.ok().context(NO_TAR)).peekable();
    let manifest =
        entries.next_if(|first| first.as_ref().is_ok_and(|first| export::is_named(first, export::MANIFEST)));
    let is_whole = manifest.map(|manifest| export::is_of_whole_root(manifest?)).transpose()?;
    ensure!(
        is_whole.is_none() || directory.is_none(),
        "an export's files go where they were, and not into a directory"
    );
    let is_root = match (&job.other, overlay) {
        _ if is_whole == Some(true) => true,
        (Otherwise::Refuse(reason), _) => bail!("{reason}"),
        (_, Some(overlay)) => lay_over(&overlay, directory).map(|()| false)?,
        (_, None) => true,
    };

    let (mut members, mut is_checked) = (Members::default(), is_whole.is_none());
    for entry in entries {
        let (mut entry, directory) = (entry?, directory.unwrap_or(Path::new("/")));
        if is_whole.is_some() && export::is_named(&entry, export::CHECKSUMS) {
            is_checked = export::check(entry).map(|()| true)?;
            continue;
        }
        let path = directory
            .join(entry.path()?.components().filter(|part| *part != Component::RootDir).collect::<PathBuf>());
        members.unpack(&mut entry, directory, &path).with_context(|| format!("cannot unpack {path:?}"))?;
    }
    // A tar ends in two empty blocks, of which the first has been read. One that was cut has neither.
    ensure!(io::copy(&mut archive.into_inner(), &mut io::sink()).is_ok_and(|rest| rest >= 512), NO_TAR);
    ensure!(is_checked, "the export lacks its checksums, so it is not whole");
    members.finish()?;
    if is_root {
        require_root_directory()?;
        finish(if is_whole.is_some() { &[] } else { &job.files })
            .context("cannot prepare the root directory")?;
    }
    Ok(writeln!(io::stdout(), "{}", if is_root { "" } else { LAYER })?)
}

/// Moves this process into the overlay, and with a directory makes it the owner of as much of that as exists.
fn lay_over(overlay: &OwnedFd, directory: Option<&Path>) -> Result<()> {
    rustix::process::fchdir(overlay)?;
    rustix::process::chroot(".")?;
    if let Some(directory) = directory {
        let owner =
            directory.ancestors().find_map(|path| path.metadata().ok()).context("there is no root")?;
        rustix::thread::set_thread_gid(Gid::from_raw(owner.gid()))?;
        rustix::thread::set_thread_uid(Uid::from_raw(owner.uid()))?;
        fs::create_dir_all(directory).with_context(|| format!("cannot make {directory:?}"))?;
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
