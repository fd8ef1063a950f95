//! Application checkpoints.

use axum::Json;
use axum::body::Body;
use axum::extract::Path;
use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::wire::{Checkpoint, CheckpointSaved};
use crate::App;
use crate::access::{Named, USE};
use crate::extract::{Query, comma_separated, whole};
use crate::refusal::{Refusal, Result};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(list_checkpoints)).routes(routes!(
        put_checkpoint,
        get_checkpoint,
        remove_checkpoint
    ))
}

#[derive(Deserialize)]
struct Which {
    name: String,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Writing {
    /// Of the document's own format.
    version: u32,
}

/// Write a checkpoint
///
/// The body is the document: UTF-8 text of up to 256 KiB. It returns once that is saved with the sandbox's files.
#[utoipa::path(
    put, path = "/api/sandboxes/{id}/checkpoints/{name}", params(Writing), request_body(content_type = "text/plain"),
    responses((status = OK, body = CheckpointSaved)),
)]
async fn put_checkpoint(
    Named(sandbox): Named<USE>,
    Path(which): Path<Which>,
    Query(query): Query<Writing>,
    body: Body,
) -> Result<Json<CheckpointSaved>> {
    let save = sandbox.put_checkpoint(&which.name, query.version, whole(body).await?.into()).await?;
    Ok(Json(CheckpointSaved { save: save.map(Into::into) }))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Reading {
    /// The versions that the reader understands. Any other is refused with the code `unknown_version`.
    #[serde(default)]
    accept: Vec<String>,
}

/// Read a checkpoint
#[utoipa::path(get, path = "/api/sandboxes/{id}/checkpoints/{name}", params(Reading), responses((status = OK, body = Checkpoint)))]
async fn get_checkpoint(
    Named(sandbox): Named<USE>,
    Path(which): Path<Which>,
    Query(query): Query<Reading>,
) -> Result<Json<Checkpoint>> {
    let version = |text: &str| {
        text.parse().map_err(|_| Refusal::invalid(format!("{text:?} is no version; one is a whole number")))
    };
    let accept = comma_separated(&query.accept).map(version).collect::<Result<Vec<_>>>()?;
    Ok(Json(sandbox.checkpoint(&which.name, &accept).await?.into()))
}

/// List checkpoints, without their documents
#[utoipa::path(get, path = "/api/sandboxes/{id}/checkpoints", responses((status = OK, body = [Checkpoint])))]
async fn list_checkpoints(Named(sandbox): Named<USE>) -> Result<Json<Vec<Checkpoint>>> {
    Ok(Json(
        sandbox
            .checkpoints()
            .await?
            .into_iter()
            .map(|found| Checkpoint { document: None, ..found.into() })
            .collect(),
    ))
}

/// Remove a checkpoint
#[utoipa::path(delete, path = "/api/sandboxes/{id}/checkpoints/{name}", responses((status = NO_CONTENT)))]
async fn remove_checkpoint(Named(sandbox): Named<USE>, Path(which): Path<Which>) -> Result<StatusCode> {
    sandbox.remove_checkpoint(&which.name).await?;
    Ok(StatusCode::NO_CONTENT)
}
