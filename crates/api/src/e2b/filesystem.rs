//! envd's filesystem service.

use axum::response::Response;
use axum::routing::post;
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use hibernal_engine::WatchOptions;
use hibernal_engine::protocol::{Entry, EntryKind, FileEvent};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::connect::{Opening, Pace};
use super::envd::Session;
use crate::App;
use crate::extract::Input;
use crate::refusal::Result;
use crate::wire::word;

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route("/Stat", post(stat))
        .route("/MakeDir", post(make_directory))
        .route("/Move", post(rename))
        .route("/Remove", post(remove))
        .route("/ListDir", post(list))
        .route("/WatchDir", post(watch))
        .route("/CreateWatcher", post(create_watcher))
        .route("/GetWatcherEvents", post(drain_watcher))
        .route("/RemoveWatcher", post(remove_watcher))
}

/// The fields of all the service's requests. Protobuf's JSON leaves out whatever is empty, so none is required.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Fields {
    path: String,
    source: String,
    destination: String,
    depth: u32,
    recursive: bool,
    include_entry: bool,
    watcher_id: String,
}

impl Fields {
    fn watch_options(&self) -> WatchOptions {
        WatchOptions { recursive: self.recursive, entries: self.include_entry }
    }
}

/// As in the envd version that is reported, a link has its target's type, and `symlinkTarget` marks it.
fn describe(entry: Entry) -> Value {
    let (kind, letter) = match entry.kind {
        EntryKind::Directory => ("FILE_TYPE_DIRECTORY", 'd'),
        EntryKind::Symlink => ("FILE_TYPE_SYMLINK", 'L'),
        // Clients would drop a socket or a pipe from a listing if it had no type.
        EntryKind::File | EntryKind::Other => ("FILE_TYPE_FILE", '-'),
    };
    let letter = if entry.link_target.is_some() { 'L' } else { letter };
    let bits =
        "rwxrwxrwx".chars().zip(0..).map(|(bit, at)| if entry.mode & (0o400 >> at) == 0 { '-' } else { bit });
    // A file can have any time, and clients fail on the whole listing for one that protobuf cannot hold.
    let modified = Timestamp::from_millisecond(entry.modified_at_ms.max(-62_135_596_800_000));
    json!({
        "name": entry.name,
        "type": kind,
        "path": entry.path,
        "size": entry.size.to_string(),
        "mode": entry.mode & 0o777,
        "permissions": std::iter::once(letter).chain(bits).collect::<String>(),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": super::describe::time(modified.unwrap_or(Timestamp::MAX)),
        "symlinkTarget": entry.link_target,
        "metadata": entry.metadata,
    })
}

fn describe_event(event: FileEvent) -> Value {
    let kind = format!("EVENT_TYPE_{}", word(&event.kind).to_uppercase());
    json!({ "name": event.name, "type": kind, "entry": event.entry.map(describe) })
}

fn one(entry: Entry) -> Json<Value> {
    Json(json!({ "entry": describe(entry) }))
}

async fn stat(session: Session, Input(request): Input<Fields>) -> Result<Json<Value>> {
    Ok(one(session.files().stat(&request.path).await?))
}

async fn make_directory(session: Session, Input(request): Input<Fields>) -> Result<Json<Value>> {
    Ok(one(session.files().make_directory(&request.path).await?))
}

async fn rename(session: Session, Input(request): Input<Fields>) -> Result<Json<Value>> {
    Ok(one(session.files().rename(&request.source, &request.destination).await?))
}

async fn remove(session: Session, Input(request): Input<Fields>) -> Result<Json<Value>> {
    session.files().remove(&request.path).await?;
    Ok(Json(json!({})))
}

async fn list(session: Session, Input(request): Input<Fields>) -> Result<Json<Value>> {
    let entries = session.files().list(&request.path, request.depth).await?;
    Ok(Json(json!({ "entries": entries.into_iter().map(describe).collect::<Value>() })))
}

async fn watch(session: Session, pace: Pace, Opening(request): Opening<Fields>) -> Result<Response> {
    let events = session.files().watch(&request.path, request.watch_options()).await?;
    let events = events.map(|event| Ok(json!({ "filesystem": describe_event(event?) })));
    Ok(pace
        .respond(stream::iter([Ok(json!({ "start": {} }))]).chain(events), || Ok(json!({ "keepalive": {} }))))
}

async fn create_watcher(session: Session, Input(request): Input<Fields>) -> Result<Json<Value>> {
    let id = session.files().create_watcher(&request.path, request.watch_options()).await?;
    Ok(Json(json!({ "watcherId": id })))
}

async fn drain_watcher(session: Session, Input(request): Input<Fields>) -> Result<Json<Value>> {
    let events = session.files().drain_watcher(request.watcher_id).await?;
    Ok(Json(json!({ "events": events.into_iter().map(describe_event).collect::<Value>() })))
}

async fn remove_watcher(session: Session, Input(request): Input<Fields>) -> Result<Json<Value>> {
    session.files().remove_watcher(request.watcher_id).await?;
    Ok(Json(json!({})))
}
