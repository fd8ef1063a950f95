//! The server's status and metrics.

use axum::Json;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::wire::ServerStatus;
use crate::App;
use crate::access::{AnyKey, Key, OPERATE};
use crate::refusal::Result;

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(status))
}

/// Describe the server
#[utoipa::path(get, path = "/api/status", responses((status = OK, body = ServerStatus)))]
async fn status(State(app): State<App>, AnyKey(caller): AnyKey) -> Result<Json<ServerStatus>> {
    Ok(Json(ServerStatus::of(app.engine.status(&caller).await?, &app.config.domain)))
}

pub(super) async fn metrics(State(app): State<App>, Key(caller): Key<OPERATE>) -> Result<impl IntoResponse> {
    let form = [(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")];
    Ok((form, app.engine.metrics(&caller).await?))
}
