//! `hibernal cp`.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use futures_util::{StreamExt, TryStreamExt};
use hibernal_api::wire::Entry;
use hibernal_engine::protocol::EntryKind;
use reqwest::{Body, Method, RequestBuilder};
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::client::{Call, Client, Refused};
use crate::exec::waking;
use crate::transfer::{self, Data};

#[derive(Debug, Args)]
pub(crate) struct Copy {
    /// A local path, or ID:PATH. DIR/. copies what is in the directory
    source: String,
    /// The same. If it is a directory, the copy goes inside it
    destination: String,
    /// Who owns the copy in a sandbox, and whose home a relative path starts from
    #[arg(long, short)]
    user: Option<String>,
}

/// A file's bytes, or a tar of what is in a directory.
struct Contents {
    data: Data,
    /// Absent for a directory.
    file: Option<FileFacts>,
}

#[derive(Clone, Copy)]
struct FileFacts {
    size: u64,
    mode: u32,
}

struct Remote<'a> {
    client: &'a Client,
    sandbox: &'a str,
    user: &'a Option<String>,
}

impl Copy {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let (from, source) = self.place(client, &self.source);
        let (to, destination) = self.place(client, &self.destination);
        ensure!(from.is_some() || to.is_some(), "one of the two paths must be in a sandbox, as in ID:PATH");
        let is_directory = match &to {
            Some(remote) => remote.is_directory(destination).await?,
            None => Path::new(destination).is_dir(),
        };
        let name = Path::new(source).file_name().filter(|_| !source.ends_with("/."));
        let target = match name {
            Some(name) if is_directory || destination.ends_with('/') => Path::new(destination).join(name),
            _ => destination.into(),
        };
        let Contents { data, file } = match &from {
            Some(remote) => remote.read(source).await?,
            None => read_local(Path::new(source)).await?,
        };
        let contents = Contents { data: transfer::with_progress(data, file.map(|file| file.size))?, file };
        match &to {
            Some(remote) => remote.write(&target, contents).await,
            None => tokio::task::spawn_blocking(move || write_local(target, contents)).await?,
        }
    }

    fn place<'a>(&'a self, client: &'a Client, text: &'a str) -> (Option<Remote<'a>>, &'a str) {
        match text.split_once(':').filter(|(sandbox, _)| !sandbox.is_empty() && !sandbox.contains('/')) {
            Some((sandbox, path)) => (Some(Remote { client, sandbox, user: &self.user }), path),
            None => (None, text),
        }
    }
}

impl Remote<'_> {
    fn request(&self, method: Method, route: &[&str], path: &Path) -> RequestBuilder {
        let request = self.client.request(method, &[&["sandboxes", self.sandbox], route].concat());
        request.query(&[("path", path)]).query(&[("user", self.user)])
    }

    async fn stat(&self, path: &str) -> Result<Entry> {
        let stat = || self.request(Method::GET, &["files", "stat"], path.as_ref());
        Ok(waking(self.client, self.sandbox, stat).await?.json().await?)
    }

    async fn is_directory(&self, path: &str) -> Result<bool> {
        match self.stat(path).await {
            Err(error) if Refused::has_code(&error, "not_found") => Ok(false),
            found => Ok(found?.kind == EntryKind::Directory),
        }
    }

    async fn read(&self, path: &str) -> Result<Contents> {
        let entry = self.stat(path).await?;
        let (route, path, file) = match entry.kind {
            EntryKind::Directory => ("archive", entry.link_target.as_deref().unwrap_or(path), None),
            _ => ("files", path, Some(FileFacts { size: entry.size_bytes, mode: entry.mode & 0o777 })),
        };
        let response = self.request(Method::GET, &[route], path.as_ref()).call().await?;
        let data = response.bytes_stream().map_err(|_| io::Error::other("the download was cut short"));
        Ok(Contents { data: data.boxed(), file })
    }

    async fn write(&self, path: &Path, contents: Contents) -> Result<()> {
        let request = match contents.file {
            Some(file) => self.request(Method::PUT, &["files"], path).query(&[("mode", file.mode)]),
            None => self.request(Method::PUT, &["archive"], path),
        };
        request.body(Body::wrap_stream(contents.data)).call().await.map(drop)
    }
}

async fn read_local(path: &Path) -> Result<Contents> {
    let found = path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
    Ok(match found.is_dir() {
        true => Contents { data: transfer::archive(path, &[])?, file: None },
        false => {
            let file = FileFacts { size: found.len(), mode: found.permissions().mode() & 0o777 };
            Contents { data: transfer::file(path).await?, file: Some(file) }
        }
    })
}

/// Whatever the sandbox sends, nothing is written outside `target`.
fn write_local(target: PathBuf, contents: Contents) -> Result<()> {
    let mut data = SyncIoBridge::new(StreamReader::new(contents.data));
    let mut write = || {
        let Some(FileFacts { mode, .. }) = contents.file else {
            tar::Archive::new(&mut data).unpack(&target)?;
            return Ok(io::copy(&mut data, &mut io::sink()).map(drop)?);
        };
        if target.metadata().is_ok_and(|found| !found.is_file()) {
            bail!("it exists and is not a regular file");
        }
        let directory = std::path::absolute(&target)?.with_file_name("");
        std::fs::create_dir_all(&directory)?;
        let mut draft =
            tempfile::Builder::new().permissions(Permissions::from_mode(mode)).tempfile_in(directory)?;
        io::copy(&mut data, &mut draft)?;
        Ok(draft.persist(&target).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", target.display()))
}
