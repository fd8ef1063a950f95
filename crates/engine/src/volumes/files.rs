//! A volume's files, reached without a sandbox.

use std::io;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt};
use hibernal_disk::{Attributes, Contents, Facts, Kind};
use hibernal_protocol::Failure;
use hibernal_protocol::frame::CHUNK;
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use super::{Volume, missing};
use crate::admission::{check_plain_path, require};
use crate::store::OWNERS;
use crate::{Download, Error, Result};

const MAX_ENTRIES: usize = 100_000;
/// `user` in the built-in templates, so that a sandbox can change what was uploaded.
const DEFAULT_OWNER: u32 = 1000;

fn place(path: &str) -> Result<PathBuf> {
    let path = Path::new("/").join(path);
    check_plain_path(&path).map(|()| path.components().collect())
}

fn check(Attributes { uid, gid, mode }: Attributes) -> Result<()> {
    require(uid.max(gid) < Some(OWNERS.count), || format!("a uid or gid is below {}", OWNERS.count))?;
    require(mode <= Some(0o7777), || "a mode is at most 7777 in octal".into())
}

fn or_default(given: Attributes, mode: u32) -> Attributes {
    Attributes {
        uid: given.uid.or(Some(DEFAULT_OWNER)),
        gid: given.gid.or(Some(DEFAULT_OWNER)),
        mode: given.mode.or(Some(mode)),
    }
}

fn failed(verb: &str, path: &Path, error: io::Error) -> Error {
    Failure::io(format_args!("{verb} {path:?}"), error).into()
}

impl Volume {
    async fn look<T: Send + 'static>(
        &self,
        verb: &str,
        path: &Path,
        action: impl FnOnce(&Contents, &Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (engine, id, own) = (self.engine.clone(), self.record.id.clone(), path.to_owned());
        let fetched = self.engine.finish(async move { engine.fetch_volume(&id).await }).await?;
        let disk = fetched.ok_or_else(|| missing(&self.record.name))?.disk.0;
        let done = self
            .engine
            .with_pool(move |pool| Ok(action(&pool.contents(Kind::Disk, disk, OWNERS)?, &own)))
            .await?;
        done.map_err(|error| failed(verb, path, error))
    }

    /// The volume is marked before, in case the server dies, and after, in case it was saved in between.
    async fn change<T: Send + 'static>(
        &self,
        verb: &'static str,
        path: &Path,
        action: impl FnOnce(&Contents, &Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.engine.saver.require_not_fenced()?;
        let (volume, path) = (self.clone(), path.to_owned());
        self.engine
            .finish(async move {
                let _stays = volume.engine.volume_users.add(&volume.record.id);
                let mark = || volume.engine.commit_about([volume.subject()], Vec::new());
                mark().await?;
                let done = volume.look(verb, &path, action).await;
                mark().await.and(done)
            })
            .await
    }

    pub async fn stat(&self, path: &str) -> Result<Facts> {
        self.look("find", &place(path)?, Contents::facts).await
    }

    pub async fn list(&self, path: &str, depth: u32) -> Result<Vec<Facts>> {
        let found = self
            .look("list", &place(path)?, move |contents, path| contents.list(path, depth, MAX_ENTRIES))
            .await?;
        found.ok_or_else(|| {
            Error::invalid(format!("a listing has at most {MAX_ENTRIES} entries; ask for less depth"))
        })
    }

    pub async fn read(&self, path: &str) -> Result<Download> {
        let file = tokio::fs::File::from(self.look("read", &place(path)?, Contents::read).await?);
        Ok(ReaderStream::with_capacity(file, CHUNK)
            .map_err(|error| anyhow::Error::from(error).into())
            .boxed())
    }

    /// The file appears once all of it has arrived. With `force` it replaces one that is there, and missing directories
    /// are made.
    pub async fn write(
        &self,
        path: &str,
        given: Attributes,
        force: bool,
        data: impl Stream<Item = Result<Bytes>>,
    ) -> Result<Facts> {
        let (path, _stays) = (check(given).and(place(path))?, self.engine.volume_users.add(&self.record.id));
        let begin = move |contents: &Contents, path: &Path| {
            if let Some(parent) = path.parent().filter(|_| force) {
                contents.make_directory(
                    parent,
                    or_default(Attributes { mode: None, ..given }, 0o755),
                    true,
                )?;
            }
            contents.begin_file(path, or_default(given, 0o644), force)
        };
        let (draft, unwritten) =
            (self.change("write", &path, begin).await?, |error| failed("write", &path, error));
        let (mut file, mut data) =
            (tokio::fs::File::from(draft.file.try_clone().map_err(unwritten)?), std::pin::pin!(data));
        while let Some(chunk) = data.try_next().await? {
            file.write_all(&chunk).await.map_err(unwritten)?;
        }
        file.flush().await.map_err(unwritten)?;
        self.change("write", &path, |contents, path| draft.finish().and_then(|()| contents.facts(path))).await
    }

    /// With `force` it makes missing parents too, and a directory that exists is no error.
    pub async fn make_directory(&self, path: &str, given: Attributes, force: bool) -> Result<Facts> {
        let make = move |contents: &Contents, path: &Path| {
            contents.make_directory(path, or_default(given, 0o755), force).and_then(|()| contents.facts(path))
        };
        self.change("make the directory", &check(given).and(place(path))?, make).await
    }

    /// Like the top of a volume, it is open to every user of a sandbox.
    pub(crate) async fn make_subpath(&self, path: &Path) -> Result<()> {
        let open = Attributes { uid: Some(0), gid: Some(0), mode: Some(0o777) };
        self.change("make the directory", path, move |contents, path| {
            contents.make_directory(path, open, true)
        })
        .await
    }

    pub async fn set_attributes(&self, path: &str, given: Attributes) -> Result<Facts> {
        let set = move |contents: &Contents, path: &Path| {
            contents.set(path, given).and_then(|()| contents.facts(path))
        };
        self.change("change", &check(given).and(place(path))?, set).await
    }

    /// A directory goes with all in it.
    pub async fn remove_file(&self, path: &str) -> Result<()> {
        self.change("remove", &place(path)?, Contents::remove).await
    }
}
