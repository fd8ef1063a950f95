//! A sandbox's files as text: some of their lines, and replacements.

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use hibernal_protocol::WriteOptions;
use memchr::{memchr_iter, memmem};

use super::{Download, Files};
use crate::admission::require;
use crate::model::Size;
use crate::{Error, Result};

const MAX_EDITED: Size = Size::mib(16);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Occurrences {
    /// However many there are, and exactly as given.
    Any,
    /// For these two, plain line ends also match a file whose own are CRLF.
    AtLeastOne,
    ExactlyOne,
}

impl Files {
    /// With their ends. It reads no further than it has to.
    pub async fn read_lines(&self, path: &str, skip: u64, count: u64) -> Result<Download> {
        let data = self.read(path, 0, None).await?.1;
        let parts = stream::try_unfold((data, skip, count), |(mut data, mut skip, mut count)| async move {
            let Some(mut chunk) = (if count > 0 { data.try_next().await? } else { None }) else {
                return Ok(None);
            };
            drop(take_lines(&mut chunk, &mut skip));
            Ok(Some((take_lines(&mut chunk, &mut count), (data, skip, count))))
        });
        Ok(parts.try_filter(|part| std::future::ready(!part.is_empty())).boxed())
    }

    /// Returns how many there were. The file changes all at once, and keeps its owner and mode.
    pub async fn replace(&self, path: &str, old: &str, new: &str, wanted: Occurrences) -> Result<usize> {
        require(!old.is_empty(), || "the text to replace is empty".into())?;
        let too_large = || format!("a file that is edited has at most {MAX_EDITED}, before and after");
        // Agents edit in parallel, and two paths may be one file.
        let _alone = self.sandbox.engine.edit_locks.lock(self.sandbox.id()).await;
        let (entry, data) = self.read(path, 0, Some(MAX_EDITED.0 + 1)).await?;
        let gather = async |mut all: Vec<u8>, chunk: Bytes| {
            all.extend(chunk);
            require(all.len() as u64 <= MAX_EDITED.0, too_large).map(|()| all)
        };
        let text = data.try_fold(Vec::new(), gather).await?;
        let has_crlf = memchr_iter(b'\n', &text).next().is_some_and(|at| text[..at].ends_with(b"\r"));
        let fitted = |part: &str| match wanted != Occurrences::Any && has_crlf && !old.contains('\r') {
            true => part.replace("\r\n", "\n").replace('\n', "\r\n"),
            false => part.into(),
        };
        let (old, new) = (fitted(old), fitted(new));
        let count = memmem::find_iter(&text, &old).count();
        match (count, wanted) {
            (0, Occurrences::Any) => return Ok(0),
            (0, _) => return Err(Error::invalid(format!("the text to replace is not in {:?}", entry.path))),
            (2.., Occurrences::ExactlyOne) => {
                let advice = "give more of what is around it, or ask for all";
                return Err(Error::invalid(format!("the text to replace occurs {count} times; {advice}")));
            }
            _ => require(
                (text.len() - count * old.len() + count * new.len()) as u64 <= MAX_EDITED.0,
                too_large,
            )?,
        }
        let (mut edited, mut done) = (Vec::new(), 0);
        for at in memmem::find_iter(&text, &old) {
            edited.extend_from_slice(&text[done..at]);
            edited.extend_from_slice(new.as_bytes());
            done = at + old.len();
        }
        edited.extend_from_slice(&text[done..]);
        let options = WriteOptions { atomic: true, metadata: entry.metadata, ..WriteOptions::default() };
        self.write(&entry.path, options, stream::iter([Ok(edited.into())])).await.map(|_| count)
    }
}

/// Takes up to `count` lines from the front, and counts those that end there off.
fn take_lines(chunk: &mut Bytes, count: &mut u64) -> Bytes {
    let ends = memchr_iter(b'\n', chunk).take(usize::try_from(*count).unwrap_or(usize::MAX));
    let (found, end) = ends.fold((0, 0), |(found, _), at| (found + 1, at + 1));
    *count -= found;
    chunk.split_to(if *count == 0 { end } else { chunk.len() })
}
