//! Files.

use axum::Json;
use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, TryStreamExt, stream};
use hibernal_engine::WatchOptions;
use hibernal_engine::protocol::{Permissions, WriteOptions};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::wire::{Entry, WatchLine};
use super::{LINES, lines};
use crate::access::{Named, USE};
use crate::extract::Query;
use crate::refusal::Result;
use crate::{App, body, download};

const BYTES: &str = "application/octet-stream";
const TAR: &str = "application/x-tar";

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(read_file, write_file, remove_file))
        .routes(routes!(stat_file))
        .routes(routes!(move_file))
        .routes(routes!(list_directory, make_directory))
        .routes(routes!(download_archive, upload_archive))
        .routes(routes!(watch_directory))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Place {
    /// Absolute, or relative to the user's home.
    path: String,
    /// Who owns what is created. Access is not checked: file calls act as the sandbox's root.
    user: Option<String>,
}

/// Download a file
///
/// One range of bytes can be asked for with a Range header.
#[utoipa::path(get, path = "/api/sandboxes/{id}/files", params(Place), responses((status = "2XX", content_type = BYTES)))]
async fn read_file(
    Named(sandbox): Named<USE>,
    Query(place): Query<Place>,
    headers: HeaderMap,
) -> Result<Response> {
    download::respond(&sandbox.files(place.user), &place.path, &headers).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Mode {
    /// In decimal. By default a file keeps its mode, and a new one gets `rw-r--r--`.
    mode: Option<u32>,
}

/// Upload a file
///
/// Missing directories are made. A file that exists is replaced only once all of the new one has arrived.
#[utoipa::path(
    put, path = "/api/sandboxes/{id}/files", params(Place, Mode), request_body(content_type = BYTES),
    responses((status = OK, body = Entry)),
)]
async fn write_file(
    Named(sandbox): Named<USE>,
    Query(place): Query<Place>,
    Query(Mode { mode }): Query<Mode>,
    request: Request,
) -> Result<Json<Entry>> {
    let permissions = Permissions { mode, ..Permissions::default() };
    let options = WriteOptions { atomic: true, permissions, ..WriteOptions::default() };
    Ok(Json(sandbox.files(place.user).write(&place.path, options, body::upload(request)?).await?.into()))
}

/// Remove a file, or a directory with all in it
///
/// A missing path is no error.
#[utoipa::path(delete, path = "/api/sandboxes/{id}/files", params(Place), responses((status = NO_CONTENT)))]
async fn remove_file(Named(sandbox): Named<USE>, Query(place): Query<Place>) -> Result<StatusCode> {
    sandbox.files(place.user).remove(&place.path).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Describe a file or directory
#[utoipa::path(get, path = "/api/sandboxes/{id}/files/stat", params(Place), responses((status = OK, body = Entry)))]
async fn stat_file(Named(sandbox): Named<USE>, Query(place): Query<Place>) -> Result<Json<Entry>> {
    Ok(Json(sandbox.files(place.user).stat(&place.path).await?.into()))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Destination {
    to: String,
}

/// Move a file or directory
#[utoipa::path(post, path = "/api/sandboxes/{id}/files/move", params(Place, Destination), responses((status = OK, body = Entry)))]
async fn move_file(
    Named(sandbox): Named<USE>,
    Query(place): Query<Place>,
    Query(destination): Query<Destination>,
) -> Result<Json<Entry>> {
    Ok(Json(sandbox.files(place.user).rename(&place.path, &destination.to).await?.into()))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Depth {
    /// How many levels to list; 1 by default.
    depth: Option<u32>,
}

/// List a directory, depth first in order of name
#[utoipa::path(get, path = "/api/sandboxes/{id}/directory", params(Place, Depth), responses((status = OK, body = [Entry])))]
async fn list_directory(
    Named(sandbox): Named<USE>,
    Query(place): Query<Place>,
    Query(Depth { depth }): Query<Depth>,
) -> Result<Json<Vec<Entry>>> {
    let entries = sandbox.files(place.user).list(&place.path, depth.unwrap_or(1)).await?;
    Ok(Json(entries.into_iter().map(Entry::from).collect()))
}

/// Make a directory and its parents
#[utoipa::path(post, path = "/api/sandboxes/{id}/directory", params(Place), responses((status = OK, body = Entry)))]
async fn make_directory(Named(sandbox): Named<USE>, Query(place): Query<Place>) -> Result<Json<Entry>> {
    Ok(Json(sandbox.files(place.user).make_directory(&place.path).await?.into()))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct TopEntry {
    /// What the path is called in the archive; `.` by default.
    name: Option<String>,
}

/// Download a file or directory as a tar
///
/// Sockets, pipes and devices are left out, and so are `/proc` and `/sys`.
#[utoipa::path(get, path = "/api/sandboxes/{id}/archive", params(Place, TopEntry), responses((status = OK, content_type = TAR)))]
async fn download_archive(
    Named(sandbox): Named<USE>,
    Query(place): Query<Place>,
    Query(top): Query<TopEntry>,
) -> Result<Response> {
    let archive = sandbox.files(place.user).pack(&place.path, top.name.as_deref().unwrap_or(".")).await?;
    Ok(([(CONTENT_TYPE, TAR)], body::streamed(archive)).into_response())
}

/// Unpack a tar into a directory
#[utoipa::path(
    put, path = "/api/sandboxes/{id}/archive", params(Place), request_body(content_type = TAR),
    responses((status = OK, body = Entry)),
)]
async fn upload_archive(
    Named(sandbox): Named<USE>,
    Query(place): Query<Place>,
    request: Request,
) -> Result<Json<Entry>> {
    Ok(Json(sandbox.files(place.user).unpack(&place.path, body::upload(request)?).await?.into()))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Reach {
    #[serde(default)]
    recursive: bool,
}

/// Watch a directory
#[utoipa::path(
    get, path = "/api/sandboxes/{id}/watch", params(Place, Reach),
    responses((status = OK, content_type = LINES, body = WatchLine)),
)]
async fn watch_directory(
    Named(sandbox): Named<USE>,
    Query(place): Query<Place>,
    Query(reach): Query<Reach>,
) -> Result<Response> {
    let options = WatchOptions { recursive: reach.recursive, entries: false };
    let changes = sandbox.files(place.user).watch(&place.path, options).await?;
    let changes = changes.map_ok(|event| WatchLine::Changed { name: event.name, kind: event.kind });
    Ok(lines(stream::iter([Ok(WatchLine::Started)]).chain(changes)))
}
