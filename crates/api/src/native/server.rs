//! The server's status, and its templates.

use axum::Json;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use futures_util::TryStreamExt;
use tokio_util::io::StreamReader;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::wire::{ServerStatus, Template};
use crate::extract::Key;
use crate::refusal::Result;
use crate::{App, body};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(status))
        .routes(routes!(list_templates))
        .routes(routes!(import_template, remove_template))
}

/// Describe the server
#[utoipa::path(get, path = "/api/status", responses((status = OK, body = ServerStatus)))]
async fn status(State(app): State<App>, Key(caller): Key) -> Result<Json<ServerStatus>> {
    Ok(Json(ServerStatus::of(app.engine.status(&caller).await?, &app.config.domain)))
}

/// List templates
#[utoipa::path(get, path = "/api/templates", responses((status = OK, body = [Template])))]
async fn list_templates(State(app): State<App>, Key(caller): Key) -> Result<Json<Vec<Template>>> {
    Ok(Json(app.engine.templates(&caller).await?.into_iter().map(Template::from).collect()))
}

/// Make or replace a template
///
/// The body is a tar of a root directory: plain, gzip, xz or zstd. Existing sandboxes keep the old template.
#[utoipa::path(
    put, path = "/api/templates/{name}",
    request_body(content_type = "application/x-tar"),
    responses((status = OK, body = Template)),
)]
async fn import_template(
    State(app): State<App>,
    Key(caller): Key,
    Path(name): Path<String>,
    request: Request,
) -> Result<Json<Template>> {
    let archive = StreamReader::new(body::upload(request)?.map_err(std::io::Error::other));
    Ok(Json(app.engine.import_template(&caller, &name, archive).await?.into()))
}

/// Remove a template
///
/// Its files are kept for as long as sandboxes use them.
#[utoipa::path(delete, path = "/api/templates/{name}", responses((status = NO_CONTENT)))]
async fn remove_template(
    State(app): State<App>,
    Key(caller): Key,
    Path(name): Path<String>,
) -> Result<StatusCode> {
    app.engine.remove_template(&caller, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}
