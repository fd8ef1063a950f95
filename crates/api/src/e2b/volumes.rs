//! The control plane's routes for volumes, and the API for their contents.

use axum::extract::{FromRequestParts, Path, Request, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::Response;
use axum::routing::get;
use axum::{Json, Router};
use hibernal_engine::{Attributes, Caller, ErrorKind, Facts, NewVolume, Volume};
use serde::Deserialize;
use serde_json::{Value, json};

use super::describe::{time, with};
use crate::access::{Key, LOOK};
use crate::extract::{Input, Query, credential};
use crate::refusal::{Refusal, Result};
use crate::wire::VolumeEntry;
use crate::{App, body, download};

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route("/volumes", get(list).post(create))
        .route("/volumes/{id}", get(show).delete(remove))
        .route("/volumecontent/{id}/file", get(read_file).put(write_file))
        .route("/volumecontent/{id}/dir", get(list_directory).post(make_directory))
        .route("/volumecontent/{id}/path", get(stat).patch(set_attributes).delete(remove_file))
}

fn describe(volume: &Volume) -> Value {
    json!({ "volumeID": volume.record.id, "name": volume.record.name })
}

fn with_token(caller: &Caller, volume: &Volume) -> Json<Value> {
    Json(with(describe(volume), json!({ "token": volume.token(caller) })))
}

#[derive(Deserialize)]
struct Create {
    name: String,
}

async fn create(
    State(app): State<App>,
    Key(caller): Key,
    Input(Create { name }): Input<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    match app.engine.create_volume(&caller, NewVolume { name, ..NewVolume::default() }).await {
        Err(error) if error.kind == ErrorKind::AlreadyExists => Err(Refusal::invalid(error.message)),
        made => Ok((StatusCode::CREATED, with_token(&caller, &made?))),
    }
}

async fn list(State(app): State<App>, Key(caller): Key<LOOK>) -> Result<Json<Value>> {
    Ok(Json(app.engine.volumes(&caller).await?.iter().map(describe).collect()))
}

async fn show(State(app): State<App>, Key(caller): Key<LOOK>, Path(id): Path<String>) -> Result<Json<Value>> {
    Ok(with_token(&caller, &app.engine.volume(&caller, &id).await?))
}

async fn remove(State(app): State<App>, Key(caller): Key, Path(id): Path<String>) -> Result<StatusCode> {
    app.engine.volume(&caller, &id).await?.remove().await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
struct Fields {
    #[serde(default)]
    path: String,
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
    force: Option<bool>,
    depth: Option<u32>,
}

impl Fields {
    fn attributes(&self) -> Attributes {
        Attributes { uid: self.uid, gid: self.gid, mode: self.mode }
    }
}

/// A volume whose token the request holds, and its query.
struct Grant(Volume, Fields);

impl FromRequestParts<App> for Grant {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        let id = Path::<String>::from_request_parts(parts, app)
            .await
            .map_err(|rejection| Refusal::invalid(rejection.body_text()))?;
        let token = credential(&parts.headers, "Bearer").unwrap_or_default();
        let caller = app.engine.holder_of_volume_token(&id, token);
        let caller = caller.ok_or_else(|| Refusal::unauthorized("the volume's token is missing or wrong"))?;
        crate::access::let_in(&parts.extensions, app, &caller, caller.lapse())?;
        let volume = app.engine.volume(&caller, &id).await?;
        Ok(Self(volume, Query::from_request_parts(parts, app).await?.0))
    }
}

fn entry(facts: Facts) -> Value {
    // Clients fail on the whole listing for a year that has more or fewer than four digits.
    let [atime, mtime, ctime] =
        facts.times.map(|at| time(jiff::Timestamp::from_second(at.max(0)).unwrap_or_default()));
    let VolumeEntry { name, path, kind, mode, size_bytes, uid, gid, link_target, .. } = facts.into();
    let facts = json!({
        "name": name,
        "type": if kind == "other" { "unknown" } else { &kind },
        "path": path,
        "size": size_bytes,
        "mode": mode,
        "uid": uid,
        "gid": gid,
        "atime": atime,
        "mtime": mtime,
        "ctime": ctime,
    });
    with(facts, json!({ "target": link_target }))
}

async fn read_file(Grant(volume, query): Grant) -> Result<Response> {
    download::from_volume(&volume, &query.path).await
}

async fn write_file(Grant(volume, query): Grant, request: Request) -> Result<(StatusCode, Json<Value>)> {
    let written = volume.write(
        &query.path,
        query.attributes(),
        query.force.unwrap_or_default(),
        body::upload(request)?,
    );
    Ok((StatusCode::CREATED, Json(entry(written.await?))))
}

async fn list_directory(Grant(volume, query): Grant) -> Result<Json<Value>> {
    Ok(Json(volume.list(&query.path, query.depth.unwrap_or(1)).await?.into_iter().map(entry).collect()))
}

async fn make_directory(Grant(volume, query): Grant) -> Result<(StatusCode, Json<Value>)> {
    let made =
        volume.make_directory(&query.path, query.attributes(), query.force.unwrap_or_default()).await?;
    Ok((StatusCode::CREATED, Json(entry(made))))
}

async fn stat(Grant(volume, query): Grant) -> Result<Json<Value>> {
    Ok(Json(entry(volume.stat(&query.path).await?)))
}

async fn set_attributes(Grant(volume, query): Grant, Input(wanted): Input<Fields>) -> Result<Json<Value>> {
    Ok(Json(entry(volume.set_attributes(&query.path, wanted.attributes()).await?)))
}

async fn remove_file(Grant(volume, query): Grant) -> Result<StatusCode> {
    volume.remove_file(&query.path).await?;
    Ok(StatusCode::NO_CONTENT)
}
