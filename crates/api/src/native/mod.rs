//! The native API, under `/api`: all that Hibernal can do.

mod checkpoints;
mod commands;
mod events;
mod files;
mod operations;
mod ports;
mod sandboxes;
mod saves;
mod security;
mod server;
mod services;
mod snapshots;
mod store;
mod teams;
mod templates;
mod usage;
mod usage_text;
mod volumes;
pub mod wire;

use std::time::Duration;

use axum::http::header::CONTENT_TYPE;
use axum::middleware::map_response;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use hibernal_engine::Error;
use serde::Serialize;
use utoipa::openapi::path::{ParameterBuilder, ParameterIn};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Ref, RefOr, Required, ResponseBuilder};
use utoipa::{IntoParams, OpenApi, PartialSchema};
use utoipa_axum::router::OpenApiRouter;

pub(crate) use self::sandboxes::{describe as describe_sandbox, translate as new_sandbox};
use self::wire::{Interlude, Problem};
use crate::App;
use crate::access::AnyKey;
use crate::body::{kept_alive, streamed};
use crate::refusal::{Refusal, shape};

const PROBLEM: &str = "application/problem+json";
const LINES: &str = "application/x-ndjson";
const KEEPALIVE: Duration = Duration::from_secs(30);

#[derive(OpenApi)]
#[openapi(
    info(title = "Hibernal", description = "Persistent sandboxes for AI agents. `{id}` is an id or a name."),
    components(schemas(Problem, Interlude)),
    security(("key" = [])),
)]
struct Document;

#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
#[expect(dead_code, reason = "it only describes a header")]
struct Idempotency {
    /// Up to 255 bytes. A request that is repeated with it is carried out once; another request with it is a conflict.
    #[param(rename = "Idempotency-Key")]
    key: Option<String>,
}

pub(crate) fn router(app: &App) -> Router {
    let (router, document) = OpenApiRouter::with_openapi(Document::openapi())
        .merge(server::routes())
        .merge(templates::routes())
        .merge(volumes::routes())
        .merge(sandboxes::routes())
        .merge(snapshots::routes())
        .merge(saves::routes())
        .merge(store::routes())
        .merge(commands::routes())
        .merge(operations::routes())
        .merge(checkpoints::routes())
        .merge(events::routes())
        .merge(services::routes())
        .merge(files::routes())
        .merge(ports::routes())
        .merge(security::routes())
        .merge(teams::routes())
        .merge(usage::routes())
        .split_for_parts();
    let document = Json(complete(document));
    let router = router
        .route("/api/openapi.json", get(async |_: AnyKey| document))
        .route("/metrics", get(server::metrics))
        .layer(map_response(shape_errors));
    // What a sandbox's own server answers is passed on as it is.
    ports::proxy_routes().merge(router).with_state(app.clone())
}

/// Adds what is true of every route.
fn complete(mut document: utoipa::openapi::OpenApi) -> utoipa::openapi::OpenApi {
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("key", bearer);
    document.info.license = None;
    let problem = Content::new(Some(Ref::from_schema_name("Problem")));
    let problem = ResponseBuilder::new().description("An error").content(PROBLEM, problem).build();
    for (route, path) in &mut document.paths.paths {
        for operation in [&mut path.get, &mut path.put, &mut path.post, &mut path.patch, &mut path.delete]
            .into_iter()
            .flatten()
        {
            operation.responses.responses.insert("default".into(), problem.clone().into());
            // utoipa finds only those that a handler takes as a plain `Path`.
            let known = operation.parameters.get_or_insert_default();
            for name in route.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}')) {
                if !known.iter().any(|it| matches!(it, RefOr::T(it) if it.name == name && it.parameter_in == ParameterIn::Path)) {
                    let parameter = ParameterBuilder::new().name(name).parameter_in(ParameterIn::Path);
                    known.push(RefOr::T(parameter.required(Required::True).schema(Some(String::schema())).build()));
                }
            }
        }
    }
    document
}

pub(crate) async fn shape_errors(response: Response) -> Response {
    shape(response, PROBLEM, |refusal| (refusal.status, Problem::of(refusal))).await
}

/// One JSON object a line. Since the status is sent already, an error becomes the last line.
fn lines<T: Serialize>(items: impl Stream<Item = Result<T, Error>> + Send + 'static) -> Response {
    fn line(item: &impl Serialize) -> Result<Bytes, Error> {
        let mut line = serde_json::to_vec(item).map_err(|error| Error::invalid(error.to_string()))?;
        line.push(b'\n');
        Ok(line.into())
    }
    let lines = items.map(|item| match item {
        Ok(item) => line(&item),
        Err(error) => line(&Interlude::Error(Problem::of(Refusal::from(error)))),
    });
    ([(CONTENT_TYPE, LINES)], streamed(kept_alive(lines, KEEPALIVE, || line(&Interlude::Keepalive))))
        .into_response()
}
