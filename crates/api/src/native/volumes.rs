//! Volumes and their files.

use axum::Json;
use axum::extract::{FromRequestParts, Path, Request, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::Response;
use hibernal_engine::Attributes;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::wire::{NewVolume, Quota, Save, Volume, VolumeEntry};
use crate::access::{Key, LOOK, MANAGE};
use crate::extract::{Input, Query};
use crate::refusal::{Refusal, Result};
use crate::{App, body, download};

const BYTES: &str = "application/octet-stream";

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(create_volume, list_volumes))
        .routes(routes!(get_volume, resize_volume, remove_volume))
        .routes(routes!(save_volume, list_volume_saves))
        .routes(routes!(read_volume_file, write_volume_file, remove_volume_file))
        .routes(routes!(list_volume_directory))
}

/// The key holder's volume that the path names.
struct Found<const RIGHT: usize = MANAGE>(hibernal_engine::Volume);

impl<const RIGHT: usize> FromRequestParts<App> for Found<RIGHT> {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        let Key(caller) = Key::<RIGHT>::from_request_parts(parts, app).await?;
        let name = Path::<String>::from_request_parts(parts, app)
            .await
            .map_err(|rejection| Refusal::invalid(rejection.body_text()))?;
        Ok(Self(app.engine.volume(&caller, &name).await?))
    }
}

async fn describe(volume: &hibernal_engine::Volume) -> Result<Volume> {
    let (used_bytes, mounters, save) =
        tokio::try_join!(volume.used(), volume.mounters(), volume.last_save())?;
    let record = &volume.record;
    Ok(Volume {
        id: record.id.to_string(),
        name: record.name.clone(),
        quota_bytes: record.quota,
        used_bytes,
        sandboxes: mounters.iter().map(ToString::to_string).collect(),
        saved_at: save.map(|save| save.at),
        created_at: record.created_at,
    })
}

/// Create a volume
#[utoipa::path(post, path = "/api/volumes", request_body = NewVolume, responses((status = CREATED, body = Volume)))]
async fn create_volume(
    State(app): State<App>,
    Key(caller): Key,
    Input(request): Input<NewVolume>,
) -> Result<(StatusCode, Json<Volume>)> {
    let new =
        hibernal_engine::NewVolume { name: request.name, quota: request.quota_bytes, from: request.from };
    Ok((StatusCode::CREATED, Json(describe(&app.engine.create_volume(&caller, new).await?).await?)))
}

/// List volumes
#[utoipa::path(get, path = "/api/volumes", responses((status = OK, body = [Volume])))]
async fn list_volumes(State(app): State<App>, Key(caller): Key<LOOK>) -> Result<Json<Vec<Volume>>> {
    let mut all = Vec::new();
    for volume in app.engine.volumes(&caller).await? {
        all.push(describe(&volume).await?);
    }
    Ok(Json(all))
}

/// Describe a volume, by id or name
#[utoipa::path(get, path = "/api/volumes/{name}", responses((status = OK, body = Volume)))]
async fn get_volume(Found(volume): Found<LOOK>) -> Result<Json<Volume>> {
    Ok(Json(describe(&volume).await?))
}

/// Change a volume's quota
#[utoipa::path(patch, path = "/api/volumes/{name}", request_body = Quota, responses((status = OK, body = Volume)))]
async fn resize_volume(Found(volume): Found, Input(request): Input<Quota>) -> Result<Json<Volume>> {
    Ok(Json(describe(&volume.resize(request.quota_bytes).await?).await?))
}

/// Remove a volume and its saves, for good
///
/// It is refused while a sandbox mounts it.
#[utoipa::path(delete, path = "/api/volumes/{name}", responses((status = NO_CONTENT)))]
async fn remove_volume(Found(volume): Found) -> Result<StatusCode> {
    volume.remove().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Save a volume
///
/// It returns when all that was written before is in the store.
#[utoipa::path(post, path = "/api/volumes/{name}/saves", responses((status = OK, body = Save)))]
async fn save_volume(Found(volume): Found) -> Result<Json<Save>> {
    Ok(Json(volume.save_now().await?.into()))
}

/// List a volume's saves, newest first
#[utoipa::path(get, path = "/api/volumes/{name}/saves", responses((status = OK, body = [Save])))]
async fn list_volume_saves(Found(volume): Found<LOOK>) -> Result<Json<Vec<Save>>> {
    Ok(Json(volume.history().await?.into_iter().rev().map(Save::from).collect()))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Place {
    /// From the top of the volume.
    path: String,
}

/// Download a file from a volume
#[utoipa::path(get, path = "/api/volumes/{name}/files", params(Place), responses((status = OK, content_type = BYTES)))]
async fn read_volume_file(Found(volume): Found, Query(place): Query<Place>) -> Result<Response> {
    download::from_volume(&volume, &place.path).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Ownership {
    /// 1000 by default, as is `gid`.
    uid: Option<u32>,
    gid: Option<u32>,
    /// In decimal; `rw-r--r--` by default.
    mode: Option<u32>,
}

/// Upload a file to a volume
///
/// Missing directories are made. A file that exists is replaced only once all of the new one has arrived.
#[utoipa::path(put, path = "/api/volumes/{name}/files", params(Place, Ownership), request_body(content_type = BYTES), responses((status = OK, body = VolumeEntry)))]
async fn write_volume_file(
    Found(volume): Found,
    Query(place): Query<Place>,
    Query(Ownership { uid, gid, mode }): Query<Ownership>,
    request: Request,
) -> Result<Json<VolumeEntry>> {
    Ok(Json(
        volume.write(&place.path, Attributes { uid, gid, mode }, true, body::upload(request)?).await?.into(),
    ))
}

/// Remove a file from a volume, or a directory with all in it
#[utoipa::path(delete, path = "/api/volumes/{name}/files", params(Place), responses((status = NO_CONTENT)))]
async fn remove_volume_file(Found(volume): Found, Query(place): Query<Place>) -> Result<StatusCode> {
    volume.remove_file(&place.path).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Depth {
    /// How many levels to list; 1 by default.
    depth: Option<u32>,
}

/// List a directory of a volume, in order of path
#[utoipa::path(get, path = "/api/volumes/{name}/directory", params(Place, Depth), responses((status = OK, body = [VolumeEntry])))]
async fn list_volume_directory(
    Found(volume): Found,
    Query(place): Query<Place>,
    Query(Depth { depth }): Query<Depth>,
) -> Result<Json<Vec<VolumeEntry>>> {
    Ok(Json(volume.list(&place.path, depth.unwrap_or(1)).await?.into_iter().map(Into::into).collect()))
}
