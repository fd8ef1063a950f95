//! Declared services.

use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use serde::Deserialize;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::wire::{NewService, Service};
use crate::App;
use crate::access::{Named, USE};
use crate::extract::Input;
use crate::refusal::Result;

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(list_services)).routes(routes!(
        get_service,
        put_service,
        remove_service
    ))
}

#[derive(Deserialize)]
struct Which {
    name: String,
}

/// List a sandbox's services
#[utoipa::path(get, path = "/api/sandboxes/{id}/services", responses((status = OK, body = [Service])))]
async fn list_services(Named(sandbox): Named<USE>) -> Result<Json<Vec<Service>>> {
    Ok(Json(sandbox.services().await?.into_iter().map(Service::from).collect()))
}

/// Describe a service
#[utoipa::path(get, path = "/api/sandboxes/{id}/services/{name}", responses((status = OK, body = Service)))]
async fn get_service(Named(sandbox): Named<USE>, Path(which): Path<Which>) -> Result<Json<Service>> {
    Ok(Json(sandbox.service(&which.name).await?.into()))
}

/// Declare a service and start it
///
/// It is started at every boot, and again whenever it fails. One that has the name is stopped first.
#[utoipa::path(
    put, path = "/api/sandboxes/{id}/services/{name}", request_body = NewService,
    responses((status = OK, body = Service)),
)]
async fn put_service(
    Named(sandbox): Named<USE>,
    Path(which): Path<Which>,
    Input(request): Input<NewService>,
) -> Result<Json<Service>> {
    let NewService { argv, cwd, user } = request;
    sandbox.put_service(which.name.clone(), hibernal_engine::NewService { argv, cwd, user }).await?;
    Ok(Json(sandbox.service(&which.name).await?.into()))
}

/// Stop a service and forget it
#[utoipa::path(delete, path = "/api/sandboxes/{id}/services/{name}", responses((status = NO_CONTENT)))]
async fn remove_service(Named(sandbox): Named<USE>, Path(which): Path<Which>) -> Result<StatusCode> {
    sandbox.remove_service(which.name).await?;
    Ok(StatusCode::NO_CONTENT)
}
