//! A sandbox's files. The guest does the work; the host never resolves a path inside a sandbox.

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use hibernal_protocol::{Entry, FileEvent, FileOp, FileRequest, Request, WriteOptions};

use super::Sandbox;
use crate::admission::require;
use crate::guest::Call;
use crate::model::CommandId;
use crate::{Error, ErrorKind, Result};

const MAX_PATH: usize = 4095;
const MAX_ENTRIES: usize = 100_000;
const MAX_LISTING_BYTES: usize = 32 << 20;
const MAX_FILE_METADATA: usize = 4096;

/// The files of a sandbox, as one user.
#[derive(Debug, Clone)]
pub struct Files {
    pub(super) sandbox: Sandbox,
    user: Option<String>,
    /// Where relative paths start, if not in the user's home.
    base: Option<String>,
}

pub type Download = BoxStream<'static, Result<Bytes>>;

#[derive(Debug, Clone, Copy)]
pub struct WatchOptions {
    pub recursive: bool,
    pub entries: bool,
}

impl Sandbox {
    pub fn files(&self, user: Option<String>) -> Files {
        Files { sandbox: self.clone(), user: user.or(self.record().profile.user.clone()), base: None }
    }
}

fn check_path(path: &str) -> Result<()> {
    require(path.len() <= MAX_PATH && !path.contains('\0'), || {
        format!("a path has at most {MAX_PATH} bytes, and no NUL")
    })
}

fn check_mode(mode: Option<u32>) -> Result<()> {
    require(mode <= Some(0o7777), || "a mode is at most 7777 in octal".into())
}

impl Files {
    /// Makes a relative path mean what it means to a command.
    pub fn in_workdir(self) -> Self {
        Self { base: self.sandbox.record().profile.workdir.clone(), ..self }
    }

    fn locate(&self, path: &str) -> Result<String> {
        check_path(path)?;
        Ok(match (&self.base, path.chars().next()) {
            (_, None) => self.sandbox.record().profile.workdir.clone().unwrap_or_default(),
            (None, _) | (_, Some('/' | '~')) => path.into(),
            (Some(base), _) => format!("{}/{path}", base.trim_end_matches('/')),
        })
    }

    fn request(&self, path: &str, op: FileOp) -> Result<FileRequest> {
        Ok(FileRequest { user: self.user.clone(), path: self.locate(path)?, op })
    }

    async fn begin(&self, path: &str, op: FileOp) -> Result<Call> {
        let request = Request::File(self.request(path, op)?);
        self.sandbox.guest().await?.begin(&request).await
    }

    pub async fn change(&self, path: &str, wanted: hibernal_protocol::Permissions) -> Result<Entry> {
        check_mode(wanted.mode)?;
        self.begin(path, FileOp::Change(wanted)).await?.reply().await
    }

    pub async fn stat(&self, path: &str) -> Result<Entry> {
        self.begin(path, FileOp::Stat).await?.reply().await
    }

    /// Makes missing parents too.
    pub async fn make_directory(&self, path: &str) -> Result<Entry> {
        self.begin(path, FileOp::MakeDir).await?.reply().await
    }

    pub async fn rename(&self, from: &str, to: &str) -> Result<Entry> {
        self.begin(from, FileOp::Move { to: self.locate(to)? }).await?.reply().await
    }

    /// Removes a directory with all in it. A missing path is no error.
    pub async fn remove(&self, path: &str) -> Result<()> {
        // An empty path means the home directory, which nobody should lose to an unset variable.
        require(!path.is_empty(), || "the path to remove is empty".into())?;
        self.begin(path, FileOp::Remove).await?.reply().await
    }

    pub async fn list(&self, path: &str, depth: u32) -> Result<Vec<Entry>> {
        self.find(path, depth, &|_| true).await
    }

    pub async fn find(
        &self,
        path: &str,
        depth: u32,
        is_wanted: &(dyn Fn(&Entry) -> bool + Sync),
    ) -> Result<Vec<Entry>> {
        let mut found =
            std::pin::pin!(self.begin(path, FileOp::List { depth: depth.max(1) }).await?.replies::<Entry>());
        let (mut entries, mut bytes) = (Vec::new(), 0);
        while let Some(entry) = found.try_next().await? {
            if !is_wanted(&entry) {
                continue;
            }
            let texts =
                [&entry.name, &entry.path, &entry.owner, &entry.group].into_iter().chain(&entry.link_target);
            bytes += texts
                .chain(entry.metadata.iter().flat_map(|(key, value)| [key, value]))
                .map(String::len)
                .sum::<usize>();
            if entries.len() == MAX_ENTRIES || bytes > MAX_LISTING_BYTES {
                let message =
                    format!("a listing has at most {MAX_ENTRIES} entries and 32 MiB; ask for less depth");
                return Err(Error::new(ErrorKind::Invalid, message));
            }
            entries.push(entry);
        }
        Ok(entries)
    }

    /// Reads to the end of the file, whatever size it claims, or for `length` bytes.
    pub async fn read(&self, path: &str, offset: u64, length: Option<u64>) -> Result<(Entry, Download)> {
        download(self.begin(path, FileOp::Read { offset, length }).await?).await
    }

    /// A tar of a file or directory, whose top entry is called `name`.
    pub async fn pack(&self, path: &str, name: &str) -> Result<Download> {
        check_path(name)?;
        Ok(download(self.begin(path, FileOp::Pack { name: name.into() }).await?).await?.1)
    }

    pub async fn write(
        &self,
        path: &str,
        options: WriteOptions,
        data: impl Stream<Item = Result<Bytes>>,
    ) -> Result<Entry> {
        let bytes: usize = options.metadata.iter().map(|(key, value)| key.len() + value.len()).sum();
        require(bytes <= MAX_FILE_METADATA, || {
            format!("a file's metadata has at most {MAX_FILE_METADATA} bytes")
        })?;
        check_mode(options.permissions.mode)?;
        require(options.metadata.keys().all(|key| key.len() <= 246), || {
            "a metadata key has at most 246 bytes".into()
        })?;
        // An upload that is bad from its first byte should not cost the file that is there.
        let mut data = std::pin::pin!(data.fuse());
        let first = stream::iter(data.try_next().await?.map(Ok));
        self.begin(path, FileOp::Write(options)).await?.upload(first.chain(data)).await
    }

    pub async fn unpack(&self, directory: &str, archive: impl Stream<Item = Result<Bytes>>) -> Result<Entry> {
        self.begin(directory, FileOp::Unpack).await?.upload(archive).await
    }

    /// Returns once the watch is armed. It ends when the stream is dropped.
    pub async fn watch(
        &self,
        path: &str,
        options: WatchOptions,
    ) -> Result<BoxStream<'static, Result<FileEvent>>> {
        let mut call = self.begin(path, watch_op(options, false)).await?;
        call.reply::<()>().await?;
        let batches = stream::try_unfold(call, |mut call| async {
            let events = call.reply::<Vec<FileEvent>>().await?;
            Result::Ok(Some((stream::iter(events).map(Ok), call)))
        });
        Ok(batches.try_flatten().boxed())
    }

    /// Starts a watch that lasts through pauses and server restarts, and returns its id.
    pub async fn create_watcher(&self, path: &str, options: WatchOptions) -> Result<String> {
        let (id, watch) = (CommandId::random().to_string(), self.request(path, watch_op(options, true))?);
        self.sandbox.guest().await?.call::<()>(&Request::CreateWatcher { id: id.clone(), watch }).await?;
        Ok(id)
    }

    pub async fn drain_watcher(&self, id: String) -> Result<Vec<FileEvent>> {
        self.sandbox.guest_for_polling().await?.call(&Request::DrainWatcher { id }).await
    }

    pub async fn remove_watcher(&self, id: String) -> Result<()> {
        self.sandbox.guest().await?.call(&Request::RemoveWatcher { id }).await
    }
}

fn watch_op(WatchOptions { recursive, entries }: WatchOptions, polled: bool) -> FileOp {
    FileOp::Watch { recursive, entries, polled }
}

async fn download(mut call: Call) -> Result<(Entry, Download)> {
    Ok((call.reply().await?, call.download().boxed()))
}
