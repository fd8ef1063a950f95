//! An image as files: an OCI layout, or what `docker save` writes.

use std::fs::File;
use std::io::{self, ErrorKind, Read};

use anyhow::{Context, Result, bail, ensure};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::Deserialize;

use crate::Image;
use crate::manifest::{self, Documents, MAX_DOCUMENT, is_hash};

pub(crate) const SEVERAL: &str = "the archive holds several images; save only the one that is wanted";

struct Archive<F>(F);

impl<F: Fn(&str) -> io::Result<File> + Sync> Archive<F> {
    fn read(&self, path: &str) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let read = self.0(path).and_then(|file| file.take(MAX_DOCUMENT as u64 + 1).read_to_end(&mut bytes));
        ensure!(
            read.with_context(|| format!("cannot read {path:?} in the archive"))? <= MAX_DOCUMENT,
            "{path:?} is too large"
        );
        Ok(bytes)
    }
}

impl<F: Fn(&str) -> io::Result<File> + Sync> Documents for Archive<F> {
    fn fetch<'a>(&'a self, digest: &'a str, _: bool) -> BoxFuture<'a, Result<Vec<u8>>> {
        async move { self.read(&manifest::blob_path(digest)?) }.boxed()
    }
}

/// `open` opens a file of the archive. Each document is read whole, which blocks for a moment.
pub async fn read_archive(open: impl Fn(&str) -> io::Result<File> + Sync) -> Result<Image> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Saved {
        config: String,
        layers: Option<Vec<String>>,
    }
    let archive = Archive(open);
    // Newer versions of Docker write both forms, and their index may name platforms that they have left out.
    if archive.0("manifest.json").is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        return manifest::resolve(archive.read("index.json")?, &archive).await;
    }
    let Ok([Saved { config, layers }]) =
        <[_; 1]>::try_from(manifest::json::<Vec<_>>(&archive.read("manifest.json")?, "manifest")?)
    else {
        bail!(SEVERAL)
    };
    let digest = |hash: &str| is_hash(hash).then(|| format!("sha256:{hash}"));
    let mut text = archive.read(&config)?;
    if let Some(digest) = config.trim_end_matches(".json").rsplit(['/', ':']).next().and_then(digest) {
        text = manifest::verified(text, &digest)?;
    }
    let place = |path: String| (path.clone(), path.strip_prefix("blobs/sha256/").and_then(digest), None);
    manifest::assemble(&text, layers.into_iter().flatten().map(place).collect())
}
