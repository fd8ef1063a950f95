//! A sandbox's saves, and its files as a tar.

use std::collections::BTreeSet;
use std::path::PathBuf;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};

use hibernal_engine::{Placement, Point};
use serde::Deserialize;

use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::sandboxes::{describe, translate};
use super::wire::{Import, NewSandbox, Sandbox, Save};
use crate::access::{Key, LOOK, Named, USE};
use crate::extract::Query;
use crate::refusal::{Refusal, Result};
use crate::{App, body};

const TAR: &str = "application/x-tar";

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(save, list_saves))
        .routes(routes!(flush))
        .routes(routes!(export))
        .routes(routes!(import))
}

/// Save a sandbox
///
/// It returns when all that was written before is in the store. If nothing has changed, that may be the last save.
#[utoipa::path(post, path = "/api/sandboxes/{id}/saves", responses((status = OK, body = Save)))]
async fn save(Named(sandbox): Named<USE>) -> Result<Json<Save>> {
    Ok(Json(sandbox.save_now().await?.into()))
}

/// Make all that a sandbox has written durable
///
/// It returns when its disk and volumes are in the store, or without one on the server's disk, and every file that it
/// has closed in a bucket mount is in the bucket.
#[utoipa::path(post, path = "/api/sandboxes/{id}/flush", responses((status = NO_CONTENT)))]
async fn flush(Named(sandbox): Named<USE>) -> Result<StatusCode> {
    sandbox.flush().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List a sandbox's saves, newest first
#[utoipa::path(get, path = "/api/sandboxes/{id}/saves", responses((status = OK, body = [Save])))]
async fn list_saves(Named(sandbox): Named<LOOK>) -> Result<Json<Vec<Save>>> {
    Ok(Json(sandbox.history().await?.into_iter().rev().map(Save::from).collect()))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Selection {
    /// A file or directory; it may be repeated. By default, the whole root.
    #[serde(default)]
    #[param(value_type = Vec<String>)]
    path: BTreeSet<PathBuf>,
    /// A snapshot, a save or a time; `now` by default.
    from: Option<String>,
}

/// Get a sandbox's files as a tar, with a manifest and checksums
#[utoipa::path(get, path = "/api/sandboxes/{id}/export", params(Selection), responses((status = OK, content_type = TAR)))]
async fn export(
    Named(sandbox): Named,
    Query(Selection { path, from }): Query<Selection>,
) -> Result<Response> {
    let archive = sandbox.export(from.map_or(Point::Now, Point::from), path).await?;
    Ok(([(CONTENT_TYPE, TAR)], body::streamed(archive)).into_response())
}

/// Create a sandbox from a tar
///
/// The body is an export or any other tar: plain, gzip, xz or zstd.
#[utoipa::path(
    post, path = "/api/imports", params(Import), request_body(content_type = TAR),
    responses((status = CREATED, body = Sandbox)),
)]
async fn import(
    State(app): State<App>,
    Key(caller): Key,
    Query(query): Query<Import>,
    request: Request,
) -> Result<(StatusCode, Json<Sandbox>)> {
    let Import { name, template, into, root, disk_bytes } = query;
    let placement = match (root, into) {
        (true, into) if into.is_some() || template.is_some() => {
            return Err(Refusal::invalid("root goes with neither into nor template"));
        }
        (true, _) => Placement::Root,
        (false, into) => into.map_or(Placement::Over, Placement::Into),
    };
    let new = translate(NewSandbox { name, template, disk_bytes, ..NewSandbox::default() })?;
    let archive = body::archive(request)?;
    Ok((StatusCode::CREATED, describe(&app.engine.import(&caller, new, placement, archive).await?).await))
}
