//! Small documents in which an agent notes how far it has come. Each is a file on the sandbox's own disk, so no save,
//! snapshot or rollback can part it from the other files.
//!
//! ```text
//! hibernal-checkpoint 1 <the document's version>
//! <the document>
//! ```

use std::path::Path;

use bytes::Bytes;
use futures_util::{TryStreamExt, stream};
use hibernal_protocol::{MAX_CHECKPOINT, WriteOptions, checkpoint_text};
use jiff::Timestamp;

use super::{Files, Sandbox};
use crate::admission::require;
use crate::{Error, ErrorKind, Result, SaveId};

const DIRECTORY: &str = "/.hibernal/checkpoints";
const MAGIC: &str = "hibernal-checkpoint 1 ";
const LONGEST_HEAD: usize = MAGIC.len() + 11;
const MAX_NAME: usize = 128;

#[derive(Debug)]
pub struct Checkpoint {
    pub name: String,
    pub version: u32,
    pub written_at: Timestamp,
    /// Empty in a list.
    pub document: String,
}

fn is_name(name: &str) -> bool {
    name.len() <= MAX_NAME
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter))
}

fn path_of(name: &str) -> Result<String> {
    let rule = || {
        format!(
            "a checkpoint's name has up to {MAX_NAME} letters, digits, \".\", \"_\" and \"-\", and starts with a letter or digit"
        )
    };
    require(is_name(name), rule).map(|()| format!("{DIRECTORY}/{name}"))
}

impl Sandbox {
    fn files_as_root(&self) -> Files {
        self.files(Some("root".into()))
    }

    /// Returns once it is saved with all that was written before it, and with the save if there is a store.
    pub async fn put_checkpoint(
        &self,
        name: &str,
        version: u32,
        document: Vec<u8>,
    ) -> Result<Option<SaveId>> {
        let (path, document) = (path_of(name)?, checkpoint_text(document)?);
        let is_left_out =
            self.record().saving.leave_out.iter().any(|other| Path::new(&path).starts_with(other));
        require(!is_left_out, || format!("{path} is left out of the sandbox's saves"))?;
        let content = stream::iter([Ok(Bytes::from(format!("{MAGIC}{version}\n{document}")))]);
        self.files_as_root()
            .write(&path, WriteOptions { atomic: true, ..WriteOptions::default() }, content)
            .await?;
        self.flush().await
    }

    /// Fails unless its version is one of those that the reader understands.
    pub async fn checkpoint(&self, name: &str, accept: &[u32]) -> Result<Checkpoint> {
        require(!accept.is_empty(), || "name the versions that the reader understands".into())?;
        match self.read_checkpoint(name, true).await? {
            found if accept.contains(&found.version) => Ok(found),
            Checkpoint { version, .. } => {
                let message = format!(
                    "checkpoint {name:?} has version {version}, and the reader understands only {accept:?}"
                );
                Err(Error::new(ErrorKind::UnknownVersion, message))
            }
        }
    }

    pub async fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        let (mut all, entries) = match self.files_as_root().list(DIRECTORY, 1).await {
            Err(error) if error.kind == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => (Vec::new(), entries?),
        };
        for entry in entries.iter().filter(|entry| is_name(&entry.name)) {
            all.push(self.read_checkpoint(&entry.name, false).await?);
        }
        Ok(all)
    }

    pub async fn remove_checkpoint(&self, name: &str) -> Result<()> {
        self.files_as_root().remove(&path_of(name)?).await?;
        self.flush().await.map(drop)
    }

    async fn read_checkpoint(&self, name: &str, whole: bool) -> Result<Checkpoint> {
        let length = LONGEST_HEAD + if whole { MAX_CHECKPOINT + 1 } else { 0 };
        let (entry, mut data) = match self.files_as_root().read(&path_of(name)?, 0, Some(length as u64)).await
        {
            Err(error) if error.kind == ErrorKind::NotFound => {
                return Err(Error::new(
                    ErrorKind::NotFound,
                    format!("the sandbox has no checkpoint {name:?}"),
                ));
            }
            found => found?,
        };
        let mut bytes = Vec::new();
        while let Some(part) = data.try_next().await?.filter(|_| bytes.len() < length) {
            bytes.extend(part);
        }
        let parse = || {
            let (head, rest) = bytes.split_at(bytes.iter().position(|byte| *byte == b'\n')?);
            Some(Checkpoint {
                name: name.into(),
                version: str::from_utf8(head).ok()?.strip_prefix(MAGIC)?.parse().ok()?,
                written_at: Timestamp::from_millisecond(entry.modified_at_ms).ok()?,
                document: if whole { checkpoint_text(rest[1..].into()).ok()? } else { String::new() },
            })
        };
        let damaged =
            || format!("{DIRECTORY}/{name} was overwritten in the sandbox, or written by a newer Hibernal");
        parse().ok_or_else(|| Error::new(ErrorKind::Damaged, damaged()))
    }
}
