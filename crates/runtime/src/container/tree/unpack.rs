//! The helper that unpacks a tar: of a root directory, of an image, or of files to lay over a root.

use std::fs;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Gid, Uid};
use serde::{Deserialize, Serialize};
use tar::Archive;

use super::member::Members;
use super::{Input, Refusal, confine, export, meter, prepare, run_helper};
use crate::container::{helper, mounts};
use crate::{Layers, Mode};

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
    /// As a root, or else as the files of an image.
    TakeAsTemplate,
    /// As whatever files it has.
    Keep,
    /// With a directory, its files go there and get that directory's owner.
    LayOver(Layers, Option<PathBuf>),
    Refuse(String),
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unpacked {
    Root,
    /// The files of an OCI layout, or those that `docker save` writes.
    Image,
    Files,
}

/// The tar may be compressed.
pub async fn unpack(archive: Input<'_>, job: &Unpack) -> Result<Result<Unpacked, Refusal>> {
    let answer = run_helper(helper::UNPACK, job, archive).await?;
    answer.map_or_else(|refusal| Ok(Err(refusal)), |answer| Ok(Ok(serde_json::from_str(&answer)?)))
}

pub(in crate::container) fn run(job: Unpack) -> Result<()> {
    let overlay = if let Otherwise::LayOver(layers, _) = &job.other {
        Some(mounts::overlay(layers, Mode::Plain)?)
    } else {
        None
    };
    if !confine(&job.root)? {
        return Ok(());
    }
    // A sandbox's own files may well be all zeros.
    let is_bounded = matches!(job.other, Otherwise::TakeAsTemplate | Otherwise::Keep);
    let input = meter::decompress(io::stdin().lock(), is_bounded).ok().context(NO_TAR)?;
    let mut archive = Archive::new(input);
    let directory =
        if let Otherwise::LayOver(_, directory) = &job.other { directory.as_deref() } else { None };
    archive.set_preserve_permissions(true);
    let disowns = directory.is_some() || matches!(job.other, Otherwise::Keep);
    archive.set_preserve_ownerships(!disowns);
    let mut entries = archive.entries()?.map(|entry| entry.ok().context(NO_TAR)).peekable();
    let manifest =
        entries.next_if(|first| first.as_ref().is_ok_and(|first| export::is_named(first, export::MANIFEST)));
    let is_whole = manifest.map(|manifest| export::is_of_whole_root(manifest?)).transpose()?;
    ensure!(
        is_whole.is_none() || directory.is_none(),
        "an export's files go where they were, and not into a directory"
    );
    let is_root = match (&job.other, overlay) {
        (Otherwise::Keep, _) => false,
        _ if is_whole == Some(true) => true,
        (Otherwise::Refuse(reason), _) => bail!("{reason}"),
        (_, Some(overlay)) => lay_over(&overlay, directory).map(|()| false)?,
        (_, None) => true,
    };

    let (mut members, mut is_checked) = (Members { disowns, ..Members::default() }, is_whole.is_none());
    for entry in entries {
        let (mut entry, directory) = (entry?, directory.unwrap_or(Path::new("/")));
        if is_whole.is_some() && export::is_named(&entry, export::CHECKSUMS) {
            is_checked = export::check(entry).map(|()| true)?;
            continue;
        }
        members.unpack(&mut entry, directory)?;
    }
    // A tar ends in two empty blocks, of which the first has been read. One that was cut has neither.
    ensure!(io::copy(&mut archive.into_inner(), &mut io::sink()).is_ok_and(|rest| rest >= 512), NO_TAR);
    ensure!(is_checked, "the export lacks its checksums, so it is not whole");
    members.finish()?;
    let is_image = ["/manifest.json", "/oci-layout"].iter().any(|file| Path::new(file).exists());
    let unpacked = match is_root {
        false => Unpacked::Files,
        true if ["/bin", "/sbin", "/usr"].iter().any(|directory| Path::new(directory).is_dir()) => {
            Unpacked::Root
        }
        true if is_image && matches!(job.other, Otherwise::TakeAsTemplate) => Unpacked::Image,
        true if is_image => {
            bail!("this is a container image, not a root directory; use \"hibernal template import\"")
        }
        true => {
            let top: Vec<_> = fs::read_dir("/")?.flatten().take(5).map(|entry| entry.file_name()).collect();
            bail!(
                "this is not a root directory: its top has no bin, sbin or usr, but {top:?}; pack it with \"tar -C ROOT .\""
            )
        }
    };
    if unpacked == Unpacked::Root {
        prepare(if is_whole.is_some() { &[] } else { &job.files })?;
    }
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&unpacked)?)?)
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
