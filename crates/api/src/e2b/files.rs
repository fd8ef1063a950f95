//! envd's `/files`: downloads and uploads, by token or by signed URL.

use axum::Json;
use axum::extract::{FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method};
use axum::response::Response;
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use constant_time_eq::constant_time_eq;
use hibernal_engine::protocol::{FileMetadata, WriteOptions};
use hibernal_engine::{Files, Token};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{find, opened_with};
use crate::access::let_in;
use crate::body::Upload;
use crate::extract::Query;
use crate::form::{self, Form};
use crate::refusal::{Refusal, Result};
use crate::{App, body, download};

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
    let boundary = form::boundary(request.headers())?;
    let data = body::upload(request)?;
    Ok(Json(match boundary {
        Some(boundary) => writer.write_form(&grant.path, Form::new(data, boundary)).await?,
        None => vec![writer.write(&grant.path, data).await?],
    }))
}

fn metadata(headers: &HeaderMap) -> FileMetadata {
    let pairs =
        headers.iter().filter_map(|(name, value)| Some((name.as_str().strip_prefix("x-metadata-")?, value)));
    pairs.map(|(key, value)| (key.into(), String::from_utf8_lossy(value.as_bytes()).into())).collect()
}

/// Undoes what the SDKs' HTTP libraries do to fit a path into a part's header.
fn unescape(file_name: &str) -> String {
    [("\\\\", "\\"), ("%22", "\""), ("%0A", "\n"), ("%0D", "\r")]
        .into_iter()
        .fold(file_name.into(), |name: String, (escape, character)| name.replace(escape, character))
}

struct Writer {
    files: Files,
    metadata: FileMetadata,
}

impl Writer {
    async fn write(&self, path: &str, data: Upload) -> Result<Value> {
        if path.is_empty() {
            return Err(Refusal::invalid("the upload names no path"));
        }
        // In place, since programs that watch a file expect the events of a plain write.
        let options = WriteOptions { metadata: self.metadata.clone(), ..WriteOptions::default() };
        let entry = self.files.write(path, options, data).await?;
        let mut written = json!({ "name": entry.name, "type": "file", "path": entry.path });
        if !entry.metadata.is_empty() {
            written["metadata"] = json!(entry.metadata);
        }
        Ok(written)
    }

    async fn write_form(&self, path: &str, mut form: Form) -> Result<Vec<Value>> {
        let mut written = Vec::new();
        while let Some(part) = form.next().await? {
            if part.name() != Some("file") {
                continue;
            }
            let path = match (path, written.len()) {
                ("", _) => unescape(part.file_name().unwrap_or_default()),
                (path, 0) => path.into(),
                _ => return Err(Refusal::invalid("several files cannot be uploaded to one path")),
            };
            written.push(self.write(&path, form.contents(part)?).await?);
        }
        Ok(written)
    }
}
