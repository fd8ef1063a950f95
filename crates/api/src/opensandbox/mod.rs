//! OpenSandbox's API, under `/v1`. The server itself answers for the two daemons that OpenSandbox runs beside a
//! sandbox, execd and the egress sidecar, at the endpoints of their ports. So no token enters a sandbox.

mod commands;
mod create;
mod diagnostics;
mod endpoints;
mod execd;
mod files;
mod pages;
mod policy;
mod sandboxes;
mod sessions;
mod snapshots;
mod stream;
mod templates;
mod vault;

use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::{Next, from_fn};
use axum::response::Response;
use axum::routing::post;
use hibernal_engine::ErrorKind;
use hibernal_engine::model::CommandId;
use serde_json::json;

use crate::App;
use crate::access::{AnyKey, given_key};
use crate::refusal::{Refusal, shape};

const REQUEST_ID: &str = "x-request-id";

pub(crate) fn router(app: &App) -> Router {
    let lifecycle = sandboxes::routes()
        .merge(snapshots::routes())
        .merge(templates::routes())
        .merge(diagnostics::routes())
        .merge(endpoints::routes())
        .merge(policy::routes())
        .merge(vault::routes())
        .route("/v1/metrics/events", post(discard_timings));
    let sidecar = policy::sidecar_routes().merge(vault::sidecar_routes());
    let finish = |routes: Router<App>, plane| {
        routes.layer(from_fn(move |request, next| answer(plane, request, next))).with_state(app.clone())
    };
    let daemons = [finish(execd::routes(), Plane::Execd), finish(sidecar, Plane::Lifecycle)];
    endpoints::proxy_routes(app, daemons).merge(finish(lifecycle, Plane::Lifecycle))
}

/// The SDKs report how long each create took, which the server knows better.
async fn discard_timings(_: AnyKey) -> StatusCode {
    StatusCode::NO_CONTENT
}

/// Each has its own codes for errors.
#[derive(Clone, Copy, PartialEq)]
enum Plane {
    Lifecycle,
    Execd,
}

async fn answer(plane: Plane, request: Request, next: Next) -> Response {
    let made_up = || HeaderValue::try_from(CommandId::random().as_str()).ok();
    let id = request.headers().get(REQUEST_ID).cloned().or_else(made_up);
    let has_key = given_key(request.headers()).is_some();
    let is_about_files = ["/files", "/directories"].iter().any(|it| request.uri().path().starts_with(it));
    let response = next.run(request).await;
    let mut response = shape_errors(response, |refusal| match (refusal.status, refusal.kind) {
        (StatusCode::UNAUTHORIZED, _) if !has_key => "MISSING_API_KEY",
        (_, Some(ErrorKind::NotFound)) if is_about_files => "FILE_NOT_FOUND",
        (StatusCode::BAD_REQUEST, _) if plane == Plane::Execd => "INVALID_REQUEST_BODY",
        _ => code(refusal),
    })
    .await;
    id.into_iter().for_each(|id| _ = response.headers_mut().insert(REQUEST_ID, id));
    response
}

async fn shape_errors(response: Response, code: impl FnOnce(&Refusal) -> &'static str) -> Response {
    let render = |it: Refusal| (it.status, json!({ "code": code(&it), "message": it.message }));
    shape(response, "application/json", render).await
}

fn code(refusal: &Refusal) -> &'static str {
    match (refusal.kind, refusal.status.as_u16()) {
        (Some(ErrorKind::NoSandbox), _) => "SANDBOX::SANDBOX_NOT_FOUND",
        (Some(ErrorKind::Asleep), _) => "SANDBOX::SANDBOX_NOT_RUNNING",
        (Some(ErrorKind::OutcomeUnknown), _) => "OUTCOME_UNKNOWN",
        (_, 401) => "INVALID_API_KEY",
        (_, 403) => "FORBIDDEN",
        (_, 404) => "NOT_FOUND",
        (_, 409) => "CONFLICT",
        (_, 429) => "TOO_MANY_REQUESTS",
        (_, 501) => "NOT_SUPPORTED",
        (_, 502 | 503) => "UNAVAILABLE",
        (_, 400..=499) => "SANDBOX::INVALID_PARAMETER",
        _ => "RUNTIME_ERROR",
    }
}

fn conflict(message: impl Into<String>) -> Refusal {
    Refusal::new(StatusCode::CONFLICT, message)
}

/// As a POSIX shell needs it.
fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}
