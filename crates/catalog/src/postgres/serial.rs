//! How far a node has come, as its data directory knows it. The file also says that the catalog is not there.
//!
//! It is one line of a fixed length: `v1:`, the count of starts, `:` and the count of commits, in 19 digits each. A start
//! is noted durably before the database hears of it, and a commit without an fsync afterwards. So a database with more
//! starts has been used by a copy of the directory, and one with fewer commits has lost some.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::task::spawn_blocking;

const FILE: &str = "catalog.serial";

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Counts {
    pub(crate) starts: i64,
    pub(crate) commits: i64,
}

impl Counts {
    fn line(self) -> String {
        format!("v1:{:019}:{:019}\n", self.starts, self.commits)
    }

    fn parse(line: &str) -> Option<Self> {
        let (starts, commits) = line.trim().strip_prefix("v1:")?.split_once(':')?;
        Some(Self { starts: starts.parse().ok()?, commits: commits.parse().ok()? })
    }
}

pub(crate) struct Serial {
    pub(super) counts: Counts,
    file: Arc<File>,
}

impl Serial {
    pub(crate) async fn read(directory: &Path) -> Result<Option<Counts>> {
        let path = directory.join(FILE);
        let text = match tokio::fs::read_to_string(&path).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let damaged = || format!("{} is damaged, or needs a newer Hibernal", path.display());
        Counts::parse(&text).map(Some).with_context(damaged)
    }

    /// Durably. One that exists is overwritten in place, since a server has to start on a full disk too.
    pub(crate) async fn write(directory: &Path, counts: Counts) -> Result<Self> {
        let (directory, path) = (directory.to_owned(), directory.join(FILE));
        let write = move || {
            if !path.try_exists()? {
                let mut draft = tempfile::NamedTempFile::new_in(&directory)?;
                draft.write_all(counts.line().as_bytes())?;
                draft.as_file().sync_all()?;
                draft.persist(&path)?;
                File::open(directory)?.sync_all()?;
            }
            let file = File::options().write(true).open(path)?;
            file.write_all_at(counts.line().as_bytes(), 0)?;
            file.sync_data().map(|()| file)
        };
        let file = spawn_blocking(write).await?.with_context(|| format!("cannot write {FILE}"))?;
        Ok(Self { counts, file: file.into() })
    }

    pub(super) async fn note_commit(&mut self) {
        self.counts.commits += 1;
        let (file, line) = (self.file.clone(), self.counts.line());
        drop(spawn_blocking(move || file.write_all_at(line.as_bytes(), 0)).await);
    }
}
