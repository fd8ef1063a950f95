//! Where a sandbox's ports are, and who may use those of the two daemons.

use std::collections::BTreeMap;

use axum::extract::rejection::PathRejection;
use axum::extract::{FromRequestParts, Path, Request, State};
use axum::http::HeaderMap;
use axum::http::header::HOST;
use axum::http::request::Parts;
use axum::response::IntoResponse;
use axum::routing::{any, get};
use axum::{Json, Router};
use hibernal_engine::{Sandbox, Token};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use tower::ServiceExt;

use super::{code, shape_errors};
use crate::access::{LOOK, MANAGE, Named, RIGHTS, given_key, key_holder, let_in};
use crate::extract::{Query, header};
use crate::refusal::{Refusal, Result};
use crate::route::Target;
use crate::{App, e2b, ingress};

const EXECD_PORT: u16 = 44772;
const SIDECAR_PORT: u16 = 18080;

#[derive(Deserialize)]
struct Which {
    id: String,
    port: u16,
}

pub(super) fn routes() -> Router<App> {
    Router::new().route("/v1/sandboxes/{id}/endpoints/{port}", get(describe))
}

/// What a sandbox's own server answers is passed on as it is.
pub(super) fn proxy_routes(app: &App, [execd, sidecar]: [Router; 2]) -> Router {
    let app = app.clone();
    let handler = async move |which: std::result::Result<Path<Which>, PathRejection>,
                              mut request: Request| {
        let forwarded = async {
            let Path(Which { id, port }) =
                which.map_err(|rejection| Refusal::invalid(rejection.body_text()))?;
            let target = Target { sandbox: id, port };
            ingress::strip_prefix(&mut request)?;
            let daemon = match port {
                EXECD_PORT => execd,
                SIDECAR_PORT => sidecar,
                _ => return ingress::forward_by_path(&app, target, request).await,
            };
            request.extensions_mut().insert(target);
            let Ok(response) = daemon.oneshot(request).await;
            Ok(response)
        };
        match forwarded.await {
            Ok(response) => response,
            Err(refusal) => shape_errors(refusal.into_response(), code).await,
        }
    };
    let [bare, root, below] = [handler.clone(), handler.clone(), handler];
    Router::new()
        .route("/v1/sandboxes/{id}/proxy/{port}", any(bare))
        .route("/v1/sandboxes/{id}/proxy/{port}/", any(root))
        .route("/v1/sandboxes/{id}/proxy/{port}/{*path}", any(below))
}

fn token_for(port: u16) -> Option<Token> {
    match port {
        EXECD_PORT => Some(Token::Access),
        SIDECAR_PORT => Some(Token::Egress),
        _ => None,
    }
}

#[derive(Deserialize)]
struct Wanted {
    /// In seconds since 1970.
    expires: Option<i64>,
}

async fn describe(
    State(app): State<App>,
    Named(sandbox): Named<LOOK>,
    Path(Which { port, .. }): Path<Which>,
    Query(Wanted { expires }): Query<Wanted>,
    request: HeaderMap,
) -> Result<Json<Value>> {
    let sandbox = sandbox.present()?;
    let (name, token) = match (token_for(port), expires) {
        _ if port == 0 => return Err(Refusal::invalid("there is no port 0")),
        (Some(_), Some(_)) => return Err(Refusal::unsupported(format_args!("expires for port {port}"))),
        (Some(token), None) => (e2b::ACCESS_TOKEN_HEADER, sandbox.token(token)),
        (None, Some(at)) => {
            let at = Timestamp::from_second(at)
                .map_err(|_| Refusal::invalid("expires is in seconds since 1970"))?;
            (
                ingress::LINK_HEADER,
                Some(sandbox.link(port, super::create::time_until(at, "expires")?).await?.0),
            )
        }
        (None, None) => {
            (e2b::TRAFFIC_TOKEN_HEADER, sandbox.token(Token::Traffic).filter(|_| !sandbox.is_public(port)))
        }
    };
    let host = header(&request, HOST).unwrap_or(&app.config.domain);
    let prefix = header(&request, ingress::PREFIX_HEADER).unwrap_or_default().trim_end_matches('/');
    Ok(Json(json!({
        "endpoint": format!("{host}{prefix}/v1/sandboxes/{}/proxy/{port}", sandbox.id()),
        "headers": BTreeMap::from_iter(token.map(|token| (name, token))),
    })))
}

/// The sandbox that a route names, on which the key, or at a daemon's endpoint that daemon's token, has the right.
pub(super) struct Opened<const RIGHT: usize = MANAGE>(pub(super) Sandbox);

impl<const RIGHT: usize> FromRequestParts<App> for Opened<RIGHT> {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        let sandbox = match parts.extensions.get() {
            Some(target) => open(app, target, parts).await?,
            None => Named::<LOOK>::from_request_parts(parts, app).await?.0,
        };
        sandbox.require(RIGHTS[RIGHT])?;
        Ok(Self(sandbox.present()?))
    }
}

/// A token that has ended is not made up for by a key beside it, which one SDK always sends.
async fn open(app: &App, Target { sandbox, port }: &Target, parts: &Parts) -> Result<Sandbox> {
    let headers = &parts.headers;
    let sandbox = if given_key(headers).is_some() && !headers.contains_key(e2b::ACCESS_TOKEN_HEADER) {
        app.engine.sandbox(&key_holder(headers, app)?, sandbox).await?
    } else {
        let found = app.engine.sandbox_of_any_team(sandbox).await?;
        let opened = token_for(*port).and_then(|token| e2b::opened_with(&found, token, headers));
        opened.ok_or_else(|| {
            Refusal::unauthorized("the endpoint's token is missing or wrong; look it up again")
        })?
    };
    let_in(&parts.extensions, app, sandbox.caller()?, sandbox.lapse()).map(|()| sandbox)
}
