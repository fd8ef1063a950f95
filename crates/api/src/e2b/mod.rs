//! E2B's API: the control plane, the services of the agent that E2B runs in each sandbox (envd), and ports.

mod builds;
mod connect;
mod create;
mod describe;
mod envd;
mod files;
mod filesystem;
mod network;
mod process;
mod recipe;
mod sandboxes;
mod secrets;
mod snapshots;
mod templates;
mod volumes;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::middleware::map_response;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use hibernal_engine::{ErrorKind, Sandbox, Token};
use serde_json::{Value, json};
use tower_http::cors::CorsLayer;

pub(crate) use self::describe::with;
pub(crate) use self::envd::router as envd_router;
use crate::extract::header;
use crate::refusal::{Refusal, Result, shape};
use crate::route::Target;
use crate::{App, ingress};

pub(crate) const ENVD_PORT: u16 = 49983;
pub(crate) const SANDBOX_HEADER: &str = "e2b-sandbox-id";
pub(crate) const PORT_HEADER: &str = "e2b-sandbox-port";
pub(crate) const ACCESS_TOKEN_HEADER: &str = "x-access-token";
pub(crate) const TRAFFIC_TOKEN_HEADER: &str = "e2b-traffic-access-token";
const JSON: &str = "application/json";

pub(crate) fn control_router(app: &App) -> Router {
    let render = |refusal: Refusal| {
        let status = match refusal.kind {
            Some(ErrorKind::Asleep) => StatusCode::NOT_FOUND,
            // The SDKs take any 409 to mean that the sandbox was paused already.
            Some(ErrorKind::Interrupted) => StatusCode::SERVICE_UNAVAILABLE,
            _ => refusal.status,
        };
        error(status, &refusal.message)
    };
    sandboxes::routes()
        .merge(snapshots::routes())
        .merge(templates::routes())
        .merge(builds::routes())
        .merge(secrets::routes())
        .merge(volumes::routes())
        .route("/health", get(health))
        .layer(map_response(move |response| shape(response, JSON, render)))
        .layer(CorsLayer::permissive())
        .with_state(app.clone())
}

/// With `?ready` it fails on a node that should be sent no new work.
async fn health(State(app): State<App>, uri: Uri) -> Result<&'static str> {
    if uri.query() == Some("ready") {
        app.engine.require_ready()?;
    }
    Ok("ok\n")
}

fn error(status: StatusCode, message: &str) -> (StatusCode, Value) {
    (status, json!({ "code": status.as_u16(), "message": message }))
}

/// For every route that ends in a sandbox. The SDKs match on these statuses and phrases.
fn sandbox_error(refusal: Refusal, id: Option<&str>) -> (StatusCode, Value) {
    let message = match refusal.kind {
        Some(ErrorKind::NoSandbox | ErrorKind::Asleep | ErrorKind::Interrupted) => {
            "The sandbox was not found"
        }
        Some(ErrorKind::PortClosed) => "The sandbox is running but the port is not open",
        Some(ErrorKind::UnknownUser) => return error(StatusCode::UNAUTHORIZED, &refusal.message),
        _ => return error(refusal.status, &refusal.message),
    };
    let body = json!({ "code": 502, "message": message, "sandboxId": id, "detail": refusal.message });
    (StatusCode::BAD_GATEWAY, body)
}

pub(crate) fn opened_with(sandbox: &Sandbox, token: Token, headers: &HeaderMap) -> Option<Sandbox> {
    let name = match token {
        Token::Access | Token::Egress => ACCESS_TOKEN_HEADER,
        Token::Traffic => TRAFFIC_TOKEN_HEADER,
    };
    sandbox.opened_with(token, header(headers, name)?)
}

async fn find(app: &App, target: &Target) -> Result<Sandbox> {
    Ok(app
        .engine
        .sandbox_of_any_team(&target.sandbox)
        .await?
        .present()?
        .asked_by("a client of a public port"))
}

/// Answers a request for any port but envd's.
pub(crate) async fn forward(app: &App, target: Target, request: Request) -> Response {
    let forwarded = async {
        ingress::forward(app, find(app, &target).await?, target.port, request, ingress::private_port).await
    };
    match forwarded.await {
        Ok(response) => response,
        Err(refusal) => {
            shape(refusal.into_response(), JSON, |refusal| sandbox_error(refusal, Some(&target.sandbox)))
                .await
        }
    }
}
