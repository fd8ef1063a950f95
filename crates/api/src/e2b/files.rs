//! envd's `/files`: downloads and uploads, by token or by signed URL.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::Json;
use axum::extract::{FromRequestParts, Request};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method};
use axum::response::Response;
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use bytes::Bytes;
use constant_time_eq::constant_time_eq;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use hibernal_engine::protocol::{FileMetadata, WriteOptions};
use hibernal_engine::{Error, Files, Token};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{find, opened_with};
use crate::access::let_in;
use crate::body::Upload;
use crate::extract::{Query, header};
use crate::refusal::{Refusal, Result};
use crate::{App, body, download};

const MAX_PARTS: usize = 10_000;
/// How much of a form may go by without any of it being a file's contents.
const MAX_OVERHEAD: usize = 4 << 20;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Parameters {
    path: String,
    username: String,
    signature: Option<String>,
    signature_expiration: Option<i64>,
}

impl Parameters {
    /// Tells whether a token has signed these. It is asked about many, so the path is hashed only once.
    fn signature_test(&self, operation: &str) -> impl Fn(&str) -> bool + use<> {
        let start = Sha256::new_with_prefix(format!("{}:{operation}:{}:", self.path, self.username));
        let expiry = self.signature_expiration.map(|at| format!(":{at}")).unwrap_or_default();
        // A `+` that was not escaped arrives as a space.
        let given = self.signature.as_deref().unwrap_or_default().replace(' ', "+");
        move |token| {
            let digest = start.clone().chain_update(token).chain_update(&expiry).finalize();
            let expected = format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest));
            constant_time_eq(expected.as_bytes(), given.as_bytes())
        }
    }
}

/// A path that the request may read or write.
pub(super) struct Grant {
    files: Files,
    path: String,
}

impl FromRequestParts<App> for Grant {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        let Query(query) = Query::<Parameters>::from_request_parts(parts, app).await?;
        let operation = if parts.method == Method::POST { "write" } else { "read" };
        let named = match parts.extensions.get() {
            Some(target) => Some(find(app, target).await?),
            None => None,
        };
        let sandbox = match named.as_ref().and_then(|named| opened_with(named, Token::Access, &parts.headers))
        {
            Some(sandbox) => Some(sandbox),
            _ if query.signature.is_none() => {
                return Err(Refusal::unauthorized(
                    "the request has neither a signature nor the access token",
                ));
            }
            _ if query.signature_expiration.is_some_and(|at| at < Timestamp::now().as_second()) => {
                return Err(Refusal::unauthorized("signature is already expired"));
            }
            None => app.engine.sandbox_by_token(named, query.signature_test(operation)).await?,
        };
        let sandbox = sandbox.ok_or_else(|| Refusal::unauthorized("invalid signature"))?;
        let_in(&parts.extensions, app, sandbox.caller()?, sandbox.lapse())?;
        Ok(Self {
            files: sandbox.files(Some(query.username).filter(|name| !name.is_empty())),
            path: query.path,
        })
    }
}

pub(super) async fn download(grant: Grant, headers: HeaderMap) -> Result<Response> {
    download::respond(&grant.files, &grant.path, &headers).await
}

pub(super) async fn upload(grant: Grant, request: Request) -> Result<Json<Vec<Value>>> {
    let writer = Writer { files: grant.files, metadata: metadata(request.headers()) };
    let kind = header(request.headers(), CONTENT_TYPE).filter(|kind| kind.starts_with("multipart/"));
    let boundary = kind.map(multer::parse_boundary).transpose().map_err(malformed)?;
    let data = body::upload(request)?;
    Ok(Json(match boundary {
        Some(boundary) => writer.write_form(&grant.path, data, boundary).await?,
        None => vec![writer.write(&grant.path, data).await?],
    }))
}

fn metadata(headers: &HeaderMap) -> FileMetadata {
    let pairs =
        headers.iter().filter_map(|(name, value)| Some((name.as_str().strip_prefix("x-metadata-")?, value)));
    pairs.map(|(key, value)| (key.into(), String::from_utf8_lossy(value.as_bytes()).into())).collect()
}

fn malformed(error: multer::Error) -> Error {
    match error {
        multer::Error::StreamReadFailed(cause) => Error::invalid(cause.to_string()),
        error => Error::invalid(format!("the form is malformed: {error}")),
    }
}

/// Undoes what the SDKs' HTTP libraries do to fit a path into a part's header.
fn unescape(file_name: &str) -> String {
    [("\\\\", "\\"), ("%22", "\""), ("%0A", "\n"), ("%0D", "\r")]
        .into_iter()
        .fold(file_name.into(), |name: String, (escape, character)| name.replace(escape, character))
}

/// multer keeps all that it can read without waiting, and a part's header however long it is. It also calls a
/// form incomplete if the first bytes and the end arrive together on its second look.
fn paced(data: Upload, unaccounted: Arc<AtomicUsize>) -> impl Stream<Item = hibernal_engine::Result<Bytes>> {
    data.chain(stream::iter([Ok(Bytes::new())])).and_then(move |chunk| {
        let within_bounds = unaccounted.fetch_add(chunk.len(), Ordering::Relaxed) <= MAX_OVERHEAD;
        async move {
            tokio::task::yield_now().await;
            within_bounds
                .then_some(chunk)
                .ok_or_else(|| Error::invalid("the form has over 4 MiB that is no file"))
        }
    })
}

struct Writer {
    files: Files,
    metadata: FileMetadata,
}

impl Writer {
    async fn write(
        &self,
        path: &str,
        data: impl Stream<Item = hibernal_engine::Result<Bytes>>,
    ) -> Result<Value> {
        if path.is_empty() {
            return Err(Refusal::invalid("the upload names no path"));
        }
        // In place, since programs that watch a file expect the events of a plain write.
        let options = WriteOptions { atomic: false, mode: None, metadata: self.metadata.clone() };
        let entry = self.files.write(path, options, data).await?;
        let mut written = json!({ "name": entry.name, "type": "file", "path": entry.path });
        if !entry.metadata.is_empty() {
            written["metadata"] = json!(entry.metadata);
        }
        Ok(written)
    }

    async fn write_form(&self, path: &str, data: Upload, boundary: String) -> Result<Vec<Value>> {
        let unaccounted = Arc::new(AtomicUsize::new(0));
        let data = paced(data, unaccounted.clone());
        let (mut form, mut written) = (multer::Multipart::new(data, boundary), Vec::new());
        while let Some(part) = form.next_field().await.map_err(malformed)? {
            if part.name() != Some("file") {
                continue;
            }
            let path = match (path, written.len()) {
                ("", MAX_PARTS) => {
                    return Err(Refusal::invalid(format!("an upload has at most {MAX_PARTS} files")));
                }
                ("", _) => unescape(part.file_name().unwrap_or_default()),
                (path, 0) => path.into(),
                _ => return Err(Refusal::invalid("several files cannot be uploaded to one path")),
            };
            let contents = part.map_err(malformed).inspect(|_| unaccounted.store(0, Ordering::Relaxed));
            written.push(self.write(&path, contents).await?);
        }
        match written.is_empty() {
            true => Err(Refusal::invalid("the form has no part named \"file\"")),
            false => Ok(written),
        }
    }
}
