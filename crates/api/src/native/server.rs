//! The server's status.

use axum::Json;
use axum::extract::State;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::wire::ServerStatus;
use crate::App;
use crate::access::AnyKey;
use crate::refusal::Result;

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(status))
}

/// Describe the server
#[utoipa::path(get, path = "/api/status", responses((status = OK, body = ServerStatus)))]
async fn status(State(app): State<App>, AnyKey(caller): AnyKey) -> Result<Json<ServerStatus>> {
    Ok(Json(ServerStatus::of(app.engine.status(&caller).await?, &app.config.domain)))
}
