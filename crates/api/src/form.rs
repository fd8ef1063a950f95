//! Uploads in `multipart/form-data`, streamed in bounded memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use hibernal_engine::{Error, Result};
use multer::{Field, Multipart};

use crate::body::Upload;
use crate::extract::header;

const MAX_FILES: usize = 10_000;
/// How much of a form may go by without any of it being a file's contents.
const MAX_OVERHEAD: usize = 4 << 20;

pub(crate) struct Form {
    parts: Multipart<'static>,
    unaccounted: Arc<AtomicUsize>,
    files: usize,
}

/// `None` if the body is no form.
pub(crate) fn boundary(headers: &HeaderMap) -> Result<Option<String>> {
    let kind = header(headers, CONTENT_TYPE).filter(|kind| kind.starts_with("multipart/"));
    kind.map(multer::parse_boundary).transpose().map_err(malformed)
}

pub(crate) fn malformed(error: multer::Error) -> Error {
    match error {
        multer::Error::StreamReadFailed(cause) => Error::invalid(cause.to_string()),
        error => Error::invalid(format!("the form is malformed: {error}")),
    }
}

impl Form {
    /// multer keeps all that it can read without waiting, and a part's header however long it is. It also calls a
    /// form incomplete if the first bytes and the end arrive together on its second look.
    pub(crate) fn new(data: Upload, boundary: String) -> Self {
        let unaccounted = Arc::new(AtomicUsize::new(0));
        let count = unaccounted.clone();
        let paced = data.chain(stream::iter([Ok(Bytes::new())])).and_then(move |chunk| {
            let within_bounds = count.fetch_add(chunk.len(), Ordering::Relaxed) <= MAX_OVERHEAD;
            async move {
                tokio::task::yield_now().await;
                within_bounds
                    .then_some(chunk)
                    .ok_or_else(|| Error::invalid("the form has over 4 MiB that is no file"))
            }
        });
        Self { parts: Multipart::new(paced, boundary), unaccounted, files: 0 }
    }

    /// Fails at the end of a form that has had no file.
    pub(crate) async fn next(&mut self) -> Result<Option<Field<'static>>> {
        match self.parts.next_field().await.map_err(malformed)? {
            None if self.files == 0 => Err(Error::invalid("the form has no part named \"file\"")),
            part => Ok(part),
        }
    }

    pub(crate) fn contents(&mut self, file: Field<'static>) -> Result<Upload> {
        self.files += 1;
        if self.files > MAX_FILES {
            return Err(Error::invalid(format!("an upload has at most {MAX_FILES} files")));
        }
        let unaccounted = self.unaccounted.clone();
        Ok(file.map_err(malformed).inspect(move |_| unaccounted.store(0, Ordering::Relaxed)).boxed())
    }
}
