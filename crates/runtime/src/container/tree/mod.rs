//! The helpers that make and change a root directory.
//!
//! Each works as a sandbox's root, confined to the directory. So no name or link in what it is given leads out,
//! and the kernel stores owners, ACLs and file capabilities as sandboxes will see them.

mod copy;
pub mod export;
mod layer;
mod member;
mod meter;
pub(super) mod unpack;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, WaitOptions};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncRead;

pub use self::copy::{Copy, Selection};
pub use self::unpack::{Otherwise, Unpack, Unpacked, unpack};
use super::helper;
use super::user_namespace::{self, ROOT_ID};

/// The tar crate reads a long name or a pax header into memory whole, however large it claims to be.
const MEMORY_LIMIT: u64 = 1 << 30;

pub enum Input<'a> {
    None,
    File(File),
    Stream(Pin<Box<dyn AsyncRead + Send + 'a>>),
}

impl std::fmt::Debug for Input<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Input")
    }
}

/// What was given is at fault, for this reason.
#[derive(Debug)]
pub struct Refusal(pub String);

#[derive(Debug, Serialize, Deserialize)]
pub enum Edit {
    /// Applies the input as a layer of an image. The digests are those of the input, and of the tar in it.
    Layer { digest: Option<String>, diff_id: String },
    /// Adds what every sandbox needs, and these files.
    Prepare(Vec<(PathBuf, String)>),
    /// Writes the input to a file.
    Write(PathBuf),
    /// Those that are missing get this owner, who is the default user if absent.
    MakeDirectories(PathBuf, Option<String>),
    /// Changes nothing, and answers with a digest of all that a copy would take from the files.
    Digest(Selection),
    /// Copies from another root directory.
    Copy(PathBuf, Copy),
}

pub async fn edit(root: &Path, edit: &Edit, input: Input<'_>) -> Result<Result<String, Refusal>> {
    run_helper(helper::EDIT, &(root, edit), input).await
}

async fn run_helper(role: &str, job: &impl Serialize, input: Input<'_>) -> Result<Result<String, Refusal>> {
    let mut command = tokio::process::Command::from(helper::command(role, job)?);
    let (stdin, stream) = match input {
        Input::None => (Stdio::null(), None),
        Input::File(file) => (file.into(), None),
        Input::Stream(stream) => (Stdio::piped(), Some(stream)),
    };
    let (mut child, mut sent) = (command.stdin(stdin).kill_on_drop(true).spawn()?, Ok(0));
    if let Some((stream, mut pipe)) = stream.zip(child.stdin.take()) {
        sent =
            tokio::io::copy_buf(&mut tokio::io::BufReader::with_capacity(1 << 16, stream), &mut pipe).await;
    }
    Ok(match (sent, helper::answer(child.wait_with_output().await?)) {
        (Err(error), _) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Refusal(format!("the transfer was cut: {error}")))
        }
        (_, answer) => {
            answer.map(|answer| answer.trim().into()).map_err(|complaint| Refusal(complaint.to_string()))
        }
    })
}

/// Forks. In the child, which has `root` as its root, it returns true. In the parent it waits for that.
fn confine(root: &Path) -> Result<bool> {
    if root.metadata()?.uid() == 0 {
        std::os::unix::fs::chown(root, Some(ROOT_ID), Some(ROOT_ID))?;
    }
    std::env::set_current_dir(root)?;
    rustix::process::setrlimit(
        Resource::As,
        Rlimit { current: Some(MEMORY_LIMIT), maximum: Some(MEMORY_LIMIT) },
    )?;
    if let Some(child) = user_namespace::fork(user_namespace::owner_for(""), 0)? {
        let ended = rustix::process::waitpid(Some(child), WaitOptions::empty())?;
        ensure!(ended.is_some_and(|(_, status)| status.exited()), "the files are too complex to handle");
        return Ok(false);
    }
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    rustix::process::chroot(".")?;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    Ok(true)
}

pub(super) fn run((root, edit): (PathBuf, Edit)) -> Result<()> {
    let (first, target) =
        (if let Edit::Copy(source, _) = &edit { source } else { &root }, File::open(&root)?);
    if !confine(first)? {
        return Ok(());
    }
    match edit {
        Edit::Layer { digest, diff_id } => layer::apply(digest.as_deref(), &diff_id),
        Edit::Prepare(files) => prepare(&files),
        Edit::Write(path) => Ok(io::copy(&mut io::stdin().lock(), &mut File::create(path)?).map(drop)?),
        Edit::MakeDirectories(path, owner) => copy::make_directories(&path, &copy::owner(owner.as_deref())?),
        Edit::Digest(selection) => Ok(writeln!(io::stdout(), "{}", copy::digest(&selection)?)?),
        Edit::Copy(_, copy) => copy.run(&target),
    }
}

/// A file is left out where the root lacks its directory.
fn prepare(files: &[(PathBuf, String)]) -> Result<()> {
    let prepare = || {
        for directory in ["/dev", "/proc", "/sys", "/etc"] {
            if !fs::symlink_metadata(directory).is_ok_and(|found| found.is_dir()) {
                remove(directory.as_ref())?;
                fs::create_dir(directory)?;
            }
        }
        if fs::symlink_metadata("/tmp").is_err() {
            fs::create_dir("/tmp")?;
            fs::set_permissions("/tmp", fs::Permissions::from_mode(0o1777))?;
        }
        let mut wanted = files.iter().filter(|(path, _)| path.parent().is_some_and(Path::is_dir));
        wanted.try_for_each(|(path, text)| remove(path).and_then(|()| fs::write(path, text)))
    };
    prepare().context("cannot prepare the root directory")
}

/// Whatever is there, if anything.
fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}
