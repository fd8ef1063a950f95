//! A node's count of its transactions, as its data directory knows it. The file also says that the catalog is not there.
//!
//! It is one line of a fixed length, `v1:` and 19 digits, which is overwritten without an fsync. So it may be behind
//! the database, and is never ahead of one that has lost nothing.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::task::spawn_blocking;

const FILE: &str = "catalog.serial";

pub(crate) struct Serial {
    pub(super) count: i64,
    file: Arc<File>,
}

fn line(count: i64) -> String {
    format!("v1:{count:019}\n")
}

impl Serial {
    pub(crate) async fn read(directory: &Path) -> Result<Option<i64>> {
        let path = directory.join(FILE);
        let text = match tokio::fs::read_to_string(&path).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let count = text.trim().strip_prefix("v1:").and_then(|digits| digits.parse().ok());
        count.map(Some).with_context(|| format!("{} is damaged, or needs a newer Hibernal", path.display()))
    }

    /// One that exists is kept, since a server has to start on a full disk too.
    pub(crate) async fn create(directory: &Path, count: i64) -> Result<Self> {
        let (directory, path) = (directory.to_owned(), directory.join(FILE));
        let create = move || {
            if !path.try_exists()? {
                let mut draft = tempfile::NamedTempFile::new_in(&directory)?;
                draft.write_all(line(count).as_bytes())?;
                draft.persist(&path)?.sync_all()?;
                File::open(directory)?.sync_all()?;
            }
            File::options().write(true).open(path)
        };
        let file = spawn_blocking(create).await?.with_context(|| format!("cannot write {FILE}"))?;
        Ok(Self { count, file: file.into() })
    }

    pub(super) async fn advance(&mut self) {
        self.count += 1;
        let (file, line) = (self.file.clone(), line(self.count));
        drop(spawn_blocking(move || file.write_all_at(line.as_bytes(), 0)).await);
    }
}
