//! Watching a directory with inotify.

use std::collections::{HashMap, VecDeque};
use std::ffi::OsStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use hibernal_protocol::frame::blocking;
use hibernal_protocol::{End, Failure, FailureKind, FileEvent, FileEventKind, Reply};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use walkdir::WalkDir;

use super::entry::{describe, text};
use hibernal_protocol::accounts::Accounts;

/// A watch that falls further behind than this fails, rather than dropping events silently.
const MAX_QUEUED: usize = 100_000;
const MAX_BATCH: usize = 1000;

const KINDS: [(ReadFlags, FileEventKind); 6] = [
    (ReadFlags::CREATE, FileEventKind::Create),
    (ReadFlags::MOVED_TO, FileEventKind::Create),
    (ReadFlags::MODIFY, FileEventKind::Write),
    (ReadFlags::DELETE, FileEventKind::Remove),
    (ReadFlags::MOVED_FROM, FileEventKind::Rename),
    (ReadFlags::ATTRIB, FileEventKind::Chmod),
];

struct Watch<'a> {
    root: &'a Path,
    recursive: bool,
    /// Present if events should carry entries.
    accounts: Option<&'a Accounts>,
    inotify: OwnedFd,
    directories: HashMap<i32, PathBuf>,
    queue: VecDeque<FileEvent>,
}

pub(super) fn run(
    socket: &UnixStream,
    root: &Path,
    recursive: bool,
    accounts: Option<&Accounts>,
    polled: bool,
) -> Reply<()> {
    let inotify = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).map_err(exhausted)?;
    let mut watch =
        Watch { root, recursive, accounts, inotify, directories: HashMap::new(), queue: VecDeque::new() };
    watch.add(root, false)?;
    blocking::send(socket, &Reply::Ok(()))?;
    loop {
        let mut waiting = [PollFd::new(socket, PollFlags::IN), PollFd::new(&watch.inotify, PollFlags::IN)];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut waiting, None)).map_err(io::Error::from)?;
        let asked = !waiting[0].revents().is_empty();
        watch.collect()?;
        if asked {
            blocking::next::<End>(socket)?;
            watch.send_batch(socket)?;
        }
        while !polled && !watch.queue.is_empty() {
            watch.send_batch(socket)?;
        }
    }
}

fn exhausted(error: impl std::fmt::Display) -> Failure {
    Failure::new(FailureKind::Exhausted, format!("cannot watch, as the sandbox has reached a limit: {error}"))
}

impl Watch<'_> {
    /// A new directory can gain entries before its watch exists, so `announce` reports those found in it.
    fn add(&mut self, top: &Path, announce: bool) -> Reply<()> {
        let flags = KINDS.iter().map(|(flag, _)| WatchFlags::from_bits_retain(flag.bits())).collect();
        let walk = WalkDir::new(top).max_depth(if self.recursive { usize::MAX } else { 0 });
        for found in walk.into_iter().flatten() {
            if announce && found.depth() > 0 {
                self.push(found.path(), FileEventKind::Create)?;
            }
            if found.depth() == 0 || found.file_type().is_dir() {
                match inotify::add_watch(&self.inotify, found.path(), flags) {
                    Ok(id) => drop(self.directories.insert(id, found.into_path())),
                    Err(Errno::NOENT) => {}
                    Err(error) => return Err(exhausted(error)),
                }
            }
        }
        Ok(())
    }

    fn collect(&mut self) -> Reply<()> {
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(self.inotify.try_clone()?, &mut buffer);
        while let Ok(event) = reader.next() {
            let flags = event.events();
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                return Err(exhausted("files changed faster than they could be reported"));
            }
            if flags.contains(ReadFlags::IGNORED) {
                self.directories.remove(&event.wd());
            }
            let kind = KINDS.iter().find(|(flag, _)| flags.contains(*flag));
            if let (Some(directory), Some(name), Some(&(_, kind))) =
                (self.directories.get(&event.wd()), event.file_name(), kind)
            {
                let path = directory.join(OsStr::from_bytes(name.to_bytes()));
                self.push(&path, kind)?;
                match kind {
                    _ if !self.recursive || !flags.contains(ReadFlags::ISDIR) => {}
                    FileEventKind::Create => self.add(&path, flags.contains(ReadFlags::CREATE))?,
                    FileEventKind::Rename => self.forget(&path),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn forget(&mut self, top: &Path) {
        for (id, _) in self.directories.extract_if(|_, directory| directory.starts_with(top)) {
            let _ = inotify::remove_watch(&self.inotify, id);
        }
    }

    fn push(&mut self, path: &Path, kind: FileEventKind) -> Reply<()> {
        if self.queue.len() >= MAX_QUEUED {
            return Err(exhausted(format_args!("{MAX_QUEUED} events were never fetched")));
        }
        let exists = !matches!(kind, FileEventKind::Remove | FileEventKind::Rename);
        let entry = self.accounts.filter(|_| exists).and_then(|accounts| describe(path, accounts).ok());
        let name = text(path.strip_prefix(self.root).unwrap_or(path));
        self.queue.push_back(FileEvent { name, kind, entry });
        Ok(())
    }

    fn send_batch(&mut self, socket: &UnixStream) -> io::Result<()> {
        let batch: Vec<_> = self.queue.drain(..self.queue.len().min(MAX_BATCH)).collect();
        blocking::send(socket, &Reply::Ok(batch))
    }
}
