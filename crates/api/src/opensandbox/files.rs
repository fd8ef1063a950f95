//! Files and directories. A mode is written as its octal digits: 755 means `rwxr-xr-x`.

use std::collections::BTreeMap;

use axum::extract::Request;
use axum::http::HeaderMap;
use axum::http::header::RANGE;
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use bytes::Bytes;
use futures_util::TryStreamExt;
use globset::GlobBuilder;
use hibernal_engine::protocol::{Entry, EntryKind, Permissions, WriteOptions};
use hibernal_engine::{ErrorKind, Files, Occurrences, Sandbox};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::conflict;
use super::endpoints::Opened;
use crate::access::USE;
use crate::extract::{Input, Items, Query, parse_json};
use crate::form::{self, Form};
use crate::refusal::{Refusal, Result};
use crate::{App, body, download};

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route("/files", delete(remove_files))
        .route("/files/upload", post(upload))
        .route("/files/download", get(download))
        .route("/files/info", get(info))
        .route("/files/search", get(search))
        .route("/files/permissions", post(set_permissions))
        .route("/files/mv", post(rename))
        .route("/files/replace", post(replace))
        .route("/directories", post(make_directories).delete(remove_directories))
        .route("/directories/list", get(list))
}

pub(super) fn files_of(sandbox: &Sandbox) -> Files {
    sandbox.files(Some(sandbox.image_user())).in_workdir()
}

fn describe(entry: Entry) -> Value {
    let modified_at = Timestamp::from_millisecond(entry.modified_at_ms).unwrap_or_default();
    let mode: Option<u32> = format!("{:o}", entry.mode & 0o7777).parse().ok();
    json!({
        "type": if entry.link_target.is_some() { EntryKind::Symlink } else { entry.kind },
        "path": entry.path, "size": entry.size, "owner": entry.owner, "group": entry.group, "mode": mode,
        "modified_at": modified_at, "created_at": modified_at,
    })
}

#[derive(Deserialize)]
struct Attributes {
    /// Only in an upload.
    path: Option<String>,
    mode: Option<u32>,
    owner: Option<String>,
    group: Option<String>,
}

impl Attributes {
    /// 0 and an empty name stand for none.
    fn translate(self) -> Result<Permissions> {
        let octal = |digits: u32| {
            let mode = u32::from_str_radix(&digits.to_string(), 8).ok().filter(|mode| *mode <= 0o7777);
            mode.ok_or_else(|| {
                Refusal::invalid(format!("the mode {digits} is not octal digits, such as 644"))
            })
        };
        let given = |name: Option<String>| name.filter(|name| !name.is_empty());
        let mode = self.mode.filter(|digits| *digits != 0).map(octal).transpose()?;
        Ok(Permissions { mode, owner: given(self.owner), group: given(self.group) })
    }
}

async fn existing(files: &Files, path: &str) -> Result<Option<Entry>> {
    match files.stat(path).await {
        Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
        found => Ok(Some(found?)),
    }
}

/// Each part called `file` follows one called `metadata`.
async fn upload(Opened(sandbox): Opened<USE>, request: Request) -> Result<()> {
    let boundary =
        form::boundary(request.headers())?.ok_or_else(|| Refusal::invalid("the body must be a form"))?;
    let (files, mut form, mut next) = (files_of(&sandbox), Form::new(body::upload(request)?, boundary), None);
    while let Some(part) = form.next().await? {
        if part.name() == Some("metadata") {
            next = Some(parse_json::<Attributes>(&part.bytes().await.map_err(form::malformed)?)?);
        } else if part.name() == Some("file") {
            let named =
                next.take().and_then(|mut it| Some((it.path.take().filter(|path| !path.is_empty())?, it)));
            let (path, attributes) =
                named.ok_or_else(|| Refusal::invalid("a file has no metadata with a path before it"))?;
            let permissions = attributes.translate()?;
            let options = WriteOptions { atomic: true, permissions, ..WriteOptions::default() };
            files.write(&path, options, form.contents(part)?).await?;
        }
    }
    Ok(())
}

#[derive(Deserialize)]
struct Reading {
    path: String,
    /// In lines, from 1.
    offset: Option<u64>,
    limit: Option<u64>,
}

async fn download(
    Opened(sandbox): Opened<USE>,
    Query(Reading { path, offset, limit }): Query<Reading>,
    headers: HeaderMap,
) -> Result<Response> {
    let files = files_of(&sandbox);
    match (offset, limit) {
        (None, None) => return download::respond(&files, &path, &headers).await,
        (Some(0), _) | (_, Some(0)) => return Err(Refusal::invalid("offset and limit count lines, from 1")),
        _ if headers.contains_key(RANGE) => {
            return Err(Refusal::invalid("give a Range, or offset and limit"));
        }
        _ => {}
    }
    let lines =
        files.read_lines(&path, offset.map_or(0, |first| first - 1), limit.unwrap_or(u64::MAX)).await?;
    // The last line goes without its end, so each end waits for what follows it.
    let mut held = Bytes::new();
    let lines = lines.map_ok(move |mut part| {
        let end = [&b"\r\n"[..], b"\n"].into_iter().find(|end| part.ends_with(end)).map_or(0, <[u8]>::len);
        let before = std::mem::replace(&mut held, part.split_off(part.len() - end));
        Bytes::from([before, part].concat())
    });
    Ok((download::attachment(path.rsplit('/').next().unwrap_or(&path)), body::streamed(lines))
        .into_response())
}

#[derive(Deserialize)]
struct Paths {
    #[serde(default)]
    path: Vec<String>,
}

async fn info(Opened(sandbox): Opened<USE>, Query(paths): Query<Paths>) -> Result<Json<Value>> {
    let (files, mut all) = (files_of(&sandbox), json!({}));
    for path in paths.path {
        all[&path] = describe(files.stat(&path).await?);
    }
    Ok(Json(all))
}

#[derive(Deserialize)]
struct Walk {
    path: String,
    pattern: Option<String>,
    depth: Option<u32>,
}

/// A pattern with a slash is for the path below the directory, and any other for the name.
async fn search(
    Opened(sandbox): Opened<USE>,
    Query(Walk { path, pattern, .. }): Query<Walk>,
) -> Result<Json<Value>> {
    let pattern = pattern.filter(|it| !it.is_empty()).unwrap_or("*".into());
    if pattern.len() > 1024 {
        return Err(Refusal::invalid("a pattern has at most 1024 bytes"));
    }
    let glob =
        GlobBuilder::new(&pattern).literal_separator(true).build().and_then(|it| globset::GlobSet::new([it]));
    let (glob, files) = (glob.map_err(|error| Refusal::invalid(error.to_string()))?, files_of(&sandbox));
    let (top, is_for_paths) = (files.stat(&path).await?.path, pattern.contains('/'));
    let fits = |entry: &Entry| {
        let below = entry.path.strip_prefix(&top).unwrap_or(&entry.path).trim_start_matches('/');
        entry.kind != EntryKind::Directory && glob.is_match(if is_for_paths { below } else { &entry.name })
    };
    Ok(Json(files.find(&top, u32::MAX, &fits).await?.into_iter().map(describe).collect()))
}

async fn list(
    Opened(sandbox): Opened<USE>,
    Query(Walk { path, depth, .. }): Query<Walk>,
) -> Result<Json<Value>> {
    let entries = files_of(&sandbox).find(&path, depth.unwrap_or(1), &|_| depth != Some(0)).await?;
    Ok(Json(entries.into_iter().map(describe).collect()))
}

async fn remove_files(Opened(sandbox): Opened<USE>, Query(paths): Query<Paths>) -> Result<()> {
    let files = files_of(&sandbox);
    for path in paths.path {
        if existing(&files, &path)
            .await?
            .is_some_and(|it| it.kind == EntryKind::Directory && it.link_target.is_none())
        {
            return Err(Refusal::invalid(format!("{path:?} is a directory")));
        }
        files.remove(&path).await?;
    }
    Ok(())
}

async fn remove_directories(Opened(sandbox): Opened<USE>, Query(paths): Query<Paths>) -> Result<()> {
    for path in paths.path {
        files_of(&sandbox).remove(&path).await?;
    }
    Ok(())
}

/// One that exists is left as it is.
async fn make_directories(
    Opened(sandbox): Opened<USE>,
    Input(all): Input<BTreeMap<String, Attributes>>,
) -> Result<()> {
    let files = files_of(&sandbox);
    for (path, attributes) in all {
        let wanted = attributes.translate()?;
        match files.make_directory(&path).await {
            Err(error) if error.kind == ErrorKind::AlreadyExists => {}
            made => drop(files.change(&made?.path, wanted).await?),
        }
    }
    Ok(())
}

async fn set_permissions(
    Opened(sandbox): Opened<USE>,
    Input(all): Input<BTreeMap<String, Attributes>>,
) -> Result<()> {
    for (path, attributes) in all {
        files_of(&sandbox).change(&path, attributes.translate()?).await?;
    }
    Ok(())
}

#[derive(Deserialize)]
struct Move {
    src: String,
    dest: String,
}

async fn rename(Opened(sandbox): Opened<USE>, Items(moves): Items<Move>) -> Result<()> {
    let files = files_of(&sandbox);
    for Move { src, dest } in moves {
        if existing(&files, &dest).await?.is_some() {
            return Err(conflict(format!("{dest:?} exists already")));
        }
        files.rename(&src, &dest).await?;
    }
    Ok(())
}

#[derive(Deserialize)]
struct Replacement {
    old: String,
    new: String,
}

async fn replace(
    Opened(sandbox): Opened<USE>,
    Input(all): Input<BTreeMap<String, Replacement>>,
) -> Result<Json<Value>> {
    let (files, mut counts) = (files_of(&sandbox), json!({}));
    for (path, Replacement { old, new }) in all {
        counts[&path] = json!({ "replacedCount": files.replace(&path, &old, &new, Occurrences::Any).await? });
    }
    Ok(Json(counts))
}
