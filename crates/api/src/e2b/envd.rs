//! The routes of E2B's in-sandbox agent. The server answers them itself, so no token enters a sandbox.

use axum::extract::{FromRequestParts, Request, State};
use axum::http::StatusCode;
use axum::http::header::RETRY_AFTER;
use axum::http::request::Parts;
use axum::middleware::{Next, from_fn};
use axum::response::Response;
use axum::routing::get;
use axum::{Extension, Json, Router};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use hibernal_engine::protocol::Env;
use hibernal_engine::{Files, Sandbox, Token};
use tower_http::cors::CorsLayer;

use super::{JSON, connect, files, filesystem, find, opened_with, process, sandbox_error};
use crate::App;
use crate::access::let_in;
use crate::extract::credential;
use crate::refusal::{Refusal, Result, shape};
use crate::route::Target;

pub(crate) fn router(app: &App) -> Router {
    Router::new()
        .route("/health", get(health))
        .route("/envs", get(envs))
        .route("/files", get(files::download).post(files::upload))
        .nest("/process.Process", process::routes())
        .nest("/filesystem.Filesystem", filesystem::routes())
        .layer(from_fn(shape_errors))
        .layer(CorsLayer::permissive())
        .with_state(app.clone())
}

async fn shape_errors(request: Request, next: Next) -> Response {
    let id = request.extensions().get::<Target>().map(|target| target.sandbox.clone());
    let is_rpc =
        ["/process.", "/filesystem."].iter().any(|service| request.uri().path().starts_with(service));
    let is_stream = connect::is_stream(request.headers());
    let mut response = next.run(request).await;
    let rpc_error =
        response.extensions_mut().get::<Refusal>().filter(|_| is_rpc).and_then(connect::Error::of);
    match rpc_error {
        Some(error) => {
            let mut shaped = error.respond(is_stream);
            shaped.extensions_mut().extend(std::mem::take(response.extensions_mut()));
            shaped
                .headers_mut()
                .extend(response.headers_mut().remove(RETRY_AFTER).map(|wait| (RETRY_AFTER, wait)));
            shaped
        }
        None => shape(response, JSON, |refusal| sandbox_error(refusal, id.as_deref())).await,
    }
}

/// A sandbox whose access token the request holds, and the user that it names.
pub(super) struct Session {
    pub(super) sandbox: Sandbox,
    pub(super) user: Option<String>,
}

impl Session {
    pub(super) fn files(self) -> Files {
        self.sandbox.files(self.user)
    }
}

impl FromRequestParts<App> for Session {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        let target =
            parts.extensions.get().ok_or_else(|| Refusal::invalid("the request names no sandbox"))?;
        let sandbox = opened_with(&find(app, target).await?, Token::Access, &parts.headers)
            .ok_or_else(|| Refusal::unauthorized("the sandbox's access token is missing or wrong"))?;
        let_in(&parts.extensions, app, sandbox.caller()?, sandbox.lapse())?;
        let user = credential(&parts.headers, "Basic").map(|encoded| {
            let text = BASE64_STANDARD.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok());
            let user = text.and_then(|text| text.split(':').next().map(String::from));
            user.ok_or_else(|| Refusal::unauthorized("the Authorization header names no user"))
        });
        Ok(Self { sandbox, user: user.transpose()?.filter(|user| !user.is_empty()) })
    }
}

/// It needs no token, so it wakes nothing.
async fn health(State(app): State<App>, Extension(target): Extension<Target>) -> Result<StatusCode> {
    find(&app, &target).await?.require_running()?;
    Ok(StatusCode::NO_CONTENT)
}

async fn envs(session: Session) -> Result<Json<Env>> {
    Ok(Json(session.sandbox.env()?))
}
