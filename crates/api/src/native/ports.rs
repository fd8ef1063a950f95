//! Publishing ports, and reaching them by path where there is no wildcard DNS.

use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::any;
use axum::{Json, Router};
use hibernal_engine::Sandbox;
use serde::Deserialize;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::shape_errors;
use super::wire::{Link, NewLink, Port};
use crate::access::{LOOK, Named, USE};
use crate::extract::Input;
use crate::refusal::{Refusal, Result};
use crate::route::Target;
use crate::{App, ingress};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(get_port, publish_port, unpublish_port)).routes(routes!(create_link))
}

pub(super) fn proxy_routes() -> Router<App> {
    let add_slash = async |uri: Uri| {
        let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        Redirect::permanent(&format!("{}/{query}", uri.path()))
    };
    Router::new()
        .route("/api/sandboxes/{id}/proxy/{port}", any(add_slash))
        .route("/api/sandboxes/{id}/proxy/{port}/", any(forward))
        .route("/api/sandboxes/{id}/proxy/{port}/{*path}", any(forward))
}

#[derive(Deserialize)]
struct Which {
    id: String,
    port: u16,
}

fn describe(app: &App, sandbox: &Sandbox, port: u16) -> Json<Port> {
    Json(Port { port, public: sandbox.is_public(port), url: ingress::url(app, sandbox, port) })
}

/// Get a port's URL
///
/// The port is also served under `/api/sandboxes/{id}/proxy/{port}/`. Either way, a private one needs a key or a link.
#[utoipa::path(get, path = "/api/sandboxes/{id}/ports/{port}", responses((status = OK, body = Port)))]
async fn get_port(
    State(app): State<App>,
    Named(sandbox): Named<LOOK>,
    Path(which): Path<Which>,
) -> Result<Json<Port>> {
    Ok(describe(&app, &sandbox.present()?, which.port))
}

/// Let anyone who has its URL reach a port
#[utoipa::path(put, path = "/api/sandboxes/{id}/ports/{port}", responses((status = OK, body = Port)))]
async fn publish_port(
    State(app): State<App>,
    Named(sandbox): Named,
    Path(which): Path<Which>,
) -> Result<Json<Port>> {
    sandbox.set_public(which.port, true).await?;
    Ok(describe(&app, &sandbox, which.port))
}

/// Make a port private again
#[utoipa::path(delete, path = "/api/sandboxes/{id}/ports/{port}", responses((status = OK, body = Port)))]
async fn unpublish_port(
    State(app): State<App>,
    Named(sandbox): Named,
    Path(which): Path<Which>,
) -> Result<Json<Port>> {
    sandbox.set_public(which.port, false).await?;
    Ok(describe(&app, &sandbox, which.port))
}

/// Make a link by which anybody can reach one private port, for a time
///
/// It also ends with the key that makes it, and when the sandbox's tokens are rotated.
#[utoipa::path(post, path = "/api/sandboxes/{id}/ports/{port}/links", request_body = NewLink, responses((status = CREATED, body = Link)))]
async fn create_link(
    State(app): State<App>,
    Named(sandbox): Named<USE>,
    Path(which): Path<Which>,
    Input(request): Input<NewLink>,
) -> Result<(StatusCode, Json<Link>)> {
    let (token, expires_at) = sandbox.link(which.port, request.expires_after_seconds.into()).await?;
    let url = ingress::link_url(&app, &sandbox, which.port, &token);
    Ok((StatusCode::CREATED, Json(Link { url, token, expires_at })))
}

async fn forward(
    State(app): State<App>,
    which: std::result::Result<Path<Which>, axum::extract::rejection::PathRejection>,
    mut request: Request,
) -> Response {
    let forwarded = async {
        let Path(Which { id, port }) = which.map_err(|rejection| Refusal::invalid(rejection.body_text()))?;
        ingress::strip_prefix(&mut request)?;
        ingress::forward_by_path(&app, Target { sandbox: id, port }, request).await
    };
    match forwarded.await {
        Ok(response) => response,
        Err(refusal) => shape_errors(refusal.into_response()).await,
    }
}
