//! Commands with keys.

use axum::Json;
use axum::extract::Path;
use hibernal_engine::Settlement;
use hibernal_engine::model::Stage;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::wire::{Operation, Settle};
use crate::App;
use crate::access::{Named, USE};
use crate::extract::{DEFAULT_PAGE, Input, Query};
use crate::refusal::{Refusal, Result};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_operations))
        .routes(routes!(get_operation))
        .routes(routes!(settle))
}

#[derive(Deserialize)]
struct Which {
    key: String,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Listing {
    #[param(value_type = Option<String>)]
    state: Option<Stage>,
    /// From 1 to 1000; 100 by default.
    limit: Option<u32>,
}

/// List operations, newest first
#[utoipa::path(get, path = "/api/sandboxes/{id}/operations", params(Listing), responses((status = OK, body = [Operation])))]
async fn list_operations(
    Named(sandbox): Named<USE>,
    Query(query): Query<Listing>,
) -> Result<Json<Vec<Operation>>> {
    let found = sandbox.operations(query.state, query.limit.unwrap_or(DEFAULT_PAGE)).await?;
    Ok(Json(found.into_iter().map(Operation::from).collect()))
}

/// Describe an operation
#[utoipa::path(get, path = "/api/sandboxes/{id}/operations/{key}", responses((status = OK, body = Operation)))]
async fn get_operation(Named(sandbox): Named<USE>, Path(which): Path<Which>) -> Result<Json<Operation>> {
    Ok(Json(sandbox.operation(&which.key).await?.into()))
}

/// Say whether an operation ran whose outcome is unknown
#[utoipa::path(
    post, path = "/api/sandboxes/{id}/operations/{key}/settle", request_body = Settle,
    responses((status = OK, body = Operation)),
)]
async fn settle(
    Named(sandbox): Named<USE>,
    Path(which): Path<Which>,
    Input(request): Input<Settle>,
) -> Result<Json<Operation>> {
    let settlement = match request {
        Settle { ran: true, code } => Settlement::Ran { code: code.unwrap_or(0) },
        Settle { code: None, .. } => Settlement::NotRun,
        _ => return Err(Refusal::invalid("a command that did not run has no code")),
    };
    Ok(Json(sandbox.settle(which.key, settlement).await?.into()))
}
