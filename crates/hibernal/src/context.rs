//! The local files of a build.

use std::fs::File;
use std::io::{BufWriter, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hibernal_engine::image::{Ignore, dockerfile};
use reqwest::Body;
use walkdir::WalkDir;

use crate::client::{Call, Client};
use crate::transfer;

pub(crate) fn read_text(path: &Path) -> Result<String> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(dockerfile::MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() <= dockerfile::MAX_BYTES, "it has over {} MiB", dockerfile::MAX_BYTES >> 20);
        String::from_utf8(bytes).ok().context("it is not UTF-8; save it in that encoding")
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// One beside the Dockerfile and named for it wins over the directory's.
fn ignored(directory: &Path, dockerfile: &Path) -> Result<Ignore> {
    match [dockerfile.with_added_extension("dockerignore"), directory.join(".dockerignore")]
        .iter()
        .find(|path| path.exists())
    {
        Some(path) => {
            Ignore::parse(&read_text(path)?).with_context(|| format!("cannot use {}", path.display()))
        }
        None => Ignore::parse(""),
    }
}

/// Sends the directory unless the server has it already, and returns its hash.
pub(crate) async fn upload(client: &Client, directory: &Path, dockerfile: &Path) -> Result<String> {
    ensure!(directory.is_dir(), "{} is no directory", directory.display());
    // /tmp is often small.
    let (archive, ignore) = (tempfile::NamedTempFile::new_in("/var/tmp")?, ignored(directory, dockerfile)?);
    pack(directory, &ignore, archive.as_file())?;
    let hash = blake3::Hasher::new().update_reader(archive.reopen()?)?.finalize().to_string();
    if !client.get(&["build-files", &hash]).fetch::<bool>().await? {
        let data = transfer::with_progress(
            transfer::file(archive.path()).await?,
            Some(archive.as_file().metadata()?.len()),
        )?;
        client.put(&["build-files", &hash]).body(Body::wrap_stream(data)).call().await?;
    }
    Ok(hash)
}

fn pack(directory: &Path, ignore: &Ignore, to: &File) -> Result<()> {
    let mut tar = tar::Builder::new(BufWriter::with_capacity(256 << 10, to));
    let name =
        |entry: &walkdir::DirEntry| entry.path().strip_prefix(directory).unwrap_or(entry.path()).to_owned();
    let walk = WalkDir::new(directory).min_depth(1).sort_by_file_name().into_iter();
    for entry in walk.filter_entry(|entry| ignore.has_exceptions() || !ignore.ignores(&name(entry))) {
        let entry = match entry {
            Err(error)
                if error
                    .path()
                    .and_then(|path| path.strip_prefix(directory).ok())
                    .is_some_and(|path| ignore.ignores(path)) =>
            {
                continue;
            }
            entry => entry?,
        };
        if !ignore.ignores(&name(&entry)) {
            add(&mut tar, entry.path(), &name(&entry))
                .with_context(|| format!("cannot read {}", entry.path().display()))?;
        }
    }
    Ok(std::io::Write::flush(&mut tar.into_inner()?)?)
}

/// Sockets, pipes and devices are left out.
fn add(tar: &mut tar::Builder<impl std::io::Write>, path: &Path, name: &Path) -> std::io::Result<()> {
    let (facts, mut header) = (path.symlink_metadata()?, tar::Header::new_gnu());
    header.set_metadata_in_mode(&facts, tar::HeaderMode::Deterministic);
    header.set_mode(facts.mode() & 0o7777);
    if facts.is_file() {
        header.set_mtime(facts.mtime().max(0) as u64);
        // A file that changes meanwhile must not put the archive out of step.
        tar.append_data(&mut header, name, File::open(path)?.chain(std::io::repeat(0)).take(facts.len()))
    } else if facts.is_symlink() {
        tar.append_link(&mut header, name, path.read_link()?)
    } else if facts.is_dir() {
        tar.append_data(&mut header, name, std::io::empty())
    } else {
        Ok(())
    }
}
