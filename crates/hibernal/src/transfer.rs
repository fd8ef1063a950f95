//! Local files as streams, and the progress of transfers.

use std::io;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use hibernal_api::wire::Sandbox;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio_util::io::ReaderStream;

use crate::client::{Call, Client};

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

/// It shows on a terminal only.
pub(crate) fn byte_bar(total: Option<u64>) -> Result<ProgressBar> {
    let (bar, template) = match total {
        Some(total) => (ProgressBar::new(total), "{msg}{bytes} of {total_bytes} {wide_bar} {eta} left"),
        None => (ProgressBar::no_length(), "{msg}{bytes}, {bytes_per_sec}"),
    };
    Ok(bar.with_style(ProgressStyle::with_template(template)?).with_finish(ProgressFinish::AndClear))
}

/// Shows how much has gone by.
pub(crate) fn with_progress(data: Data, total: Option<u64>) -> Result<Data> {
    let bar = byte_bar(total)?;
    Ok(data.inspect_ok(move |chunk| bar.inc(chunk.len() as u64)).boxed())
}

impl Client {
    /// Shows how far the sandbox has come from the store, if `work` has to wait for that.
    pub(crate) async fn showing_download<T>(
        &self,
        id: &str,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let show = async {
            let mut bar = None;
            loop {
                tokio::time::sleep(Duration::from_secs(1)).await;
                let found = self.get(&["sandboxes", id]).fetch::<Sandbox>().await;
                if let Some(download) = found.ok().and_then(|sandbox| sandbox.download) {
                    let bar = bar.get_or_insert(byte_bar(Some(0))?.with_message("Fetching from the store: "));
                    bar.set_length(download.total_bytes);
                    bar.set_position(download.done_bytes);
                }
            }
        };
        tokio::select! {
            done = work => done,
            failed = show => failed,
        }
    }
}
