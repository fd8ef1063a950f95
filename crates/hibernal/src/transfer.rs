//! Local files as streams, with progress.

use std::io;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio_util::io::ReaderStream;

const CHUNK: usize = 256 << 10;

pub(crate) type Data = BoxStream<'static, io::Result<Bytes>>;

pub(crate) async fn file(path: &Path) -> Result<Data> {
    let file =
        tokio::fs::File::open(path).await.with_context(|| format!("cannot read {}", path.display()))?;
    Ok(ReaderStream::with_capacity(file, CHUNK).boxed())
}

/// A tar of what is in `directory`. If any of it cannot be read, the stream ends in an error.
pub(crate) fn archive(directory: &Path, options: &[&str]) -> Result<Data> {
    let mut tar = tokio::process::Command::new("tar");
    tar.args(["--create", "--file", "-"]).args(options).arg(".").current_dir(directory);
    let mut tar = tar.stdout(Stdio::piped()).kill_on_drop(true).spawn().context("cannot run tar")?;
    let output = ReaderStream::with_capacity(tar.stdout.take().context("tar has no output")?, CHUNK);
    let verdict = stream::once(async move {
        match tar.wait().await?.success() {
            true => Ok(Bytes::new()),
            false => Err(io::Error::other("tar could not read the whole directory")),
        }
    });
    Ok(output.chain(verdict).boxed())
}

/// Shows on a terminal how much has gone by.
pub(crate) fn with_progress(data: Data, total: Option<u64>) -> Result<Data> {
    let (bar, template) = match total {
        Some(total) => (ProgressBar::new(total), "{bytes} of {total_bytes} {wide_bar} {eta} left"),
        None => (ProgressBar::no_length(), "{bytes}, {bytes_per_sec}"),
    };
    let bar = bar.with_style(ProgressStyle::with_template(template)?).with_finish(ProgressFinish::AndClear);
    Ok(data.inspect_ok(move |chunk| bar.inc(chunk.len() as u64)).boxed())
}
