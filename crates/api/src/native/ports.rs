//! Publishing ports, and reaching them by path where there is no wildcard DNS.

use axum::extract::{Path, Request, State};
use axum::http::header::CONTENT_SECURITY_POLICY;
use axum::http::{HeaderValue, Uri};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::any;
use axum::{Json, Router};
use hibernal_engine::Sandbox;
use serde::Deserialize;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::shape_errors;
use super::wire::Port;
use crate::extract::{Key, Named};
use crate::refusal::{Refusal, Result};
use crate::{App, proxy};

/// Such a page shares the server's origin, and so must not be given it.
const POLICY: &str = "sandbox allow-downloads allow-forms allow-modals allow-popups allow-scripts";

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(get_port, publish_port, unpublish_port))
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
    let url = format!("http://{port}-{}.{}", sandbox.id(), app.config.domain);
    Json(Port { port, public: sandbox.is_public(port), url })
}

/// Get a port's URL
///
/// The port is also served under `/api/sandboxes/{id}/proxy/{port}/`. Either way, a private one needs the key.
#[utoipa::path(get, path = "/api/sandboxes/{id}/ports/{port}", responses((status = OK, body = Port)))]
async fn get_port(
    State(app): State<App>,
    Named(sandbox): Named,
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

async fn forward(
    State(app): State<App>,
    which: std::result::Result<Path<Which>, axum::extract::rejection::PathRejection>,
    mut request: Request,
) -> Response {
    let forwarded = async {
        let Path(Which { id, port }) = which.map_err(|rejection| Refusal::invalid(rejection.body_text()))?;
        let sandbox = match Key::check(request.headers(), &app) {
            Ok(Key(caller)) => app.engine.sandbox(&caller, &id).await?,
            Err(refusal) => app
                .engine
                .sandbox_of_any_team(&id)
                .await
                .ok()
                .filter(|found| found.is_public(port))
                .ok_or(refusal)?,
        };
        strip_prefix(&mut request)?;
        proxy::forward(&app, &sandbox, port, request).await
    };
    match forwarded.await {
        Ok(mut response) => {
            response.headers_mut().append(CONTENT_SECURITY_POLICY, HeaderValue::from_static(POLICY));
            response
        }
        Err(refusal) => shape_errors(refusal.into_response()).await,
    }
}

/// Works on the path as it was sent, so that the sandbox's server sees the same escapes.
fn strip_prefix(request: &mut Request) -> Result<()> {
    let whole = request.uri().path_and_query().map_or("", |whole| whole.as_str());
    let (prefix, rest) = whole.split_at(whole.match_indices('/').nth(5).map_or(0, |(at, _)| at));
    let malformed = || Refusal::invalid("the path is malformed");
    let (prefix, rest) = (prefix.parse().map_err(|_| malformed())?, rest.parse().map_err(|_| malformed())?);
    request.headers_mut().insert("x-forwarded-prefix", prefix);
    *request.uri_mut() = rest;
    Ok(())
}
