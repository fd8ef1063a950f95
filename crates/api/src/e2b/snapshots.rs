//! The control plane's routes for snapshots and forks. To E2B a snapshot is a template.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use hibernal_engine::model::Snapshot;
use hibernal_engine::{ErrorKind, Fork, NewSnapshot, Page};
use serde::Deserialize;
use serde_json::{Value, json};

use super::create::{bare_name, seconds, without_namespace};
use super::describe;
use super::sandboxes::paged;
use crate::App;
use crate::access::{Key, LOOK, Named};
use crate::extract::{DEFAULT_PAGE, Query, Retriable, cursor};
use crate::refusal::{Refusal, Result};

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route("/sandboxes/{id}/snapshots", post(create))
        .route("/sandboxes/{id}/fork", post(fork))
        .route("/snapshots", get(list))
}

fn describe(snapshot: &Snapshot) -> Value {
    let name = snapshot.name.as_ref().map(|name| format!("{}/{name}:default", snapshot.team));
    json!({ "snapshotID": name.clone().unwrap_or_else(|| format!("{}:default", snapshot.id)), "names": name.as_slice() })
}

#[derive(Deserialize)]
struct Create {
    name: Option<String>,
    memory: Option<bool>,
}

async fn create(
    Named(sandbox): Named,
    Retriable(request, keyed): Retriable<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    let name = request.name.map(|name| bare_name(&name).into());
    let new = NewSnapshot { name, replace: true, memory: request.memory, expires_after: None };
    Ok((StatusCode::CREATED, Json(describe(&sandbox.snapshot(new, keyed).await?))))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Listing {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
    limit: Option<u32>,
    next_token: Option<String>,
}

async fn list(
    State(app): State<App>,
    Key(caller): Key<LOOK>,
    Query(query): Query<Listing>,
) -> Result<impl IntoResponse> {
    let found = match &query.name {
        Some(name) => app.engine.snapshot(&caller, bare_name(name)).await.map(|found| {
            let is_of_sandbox =
                |found: &Snapshot| query.sandbox.as_ref().is_none_or(|id| id == found.sandbox.as_str());
            Page { items: [found].into_iter().filter(is_of_sandbox).collect(), next: None }
        }),
        None => {
            let limit = query.limit.unwrap_or(DEFAULT_PAGE);
            app.engine.snapshots(&caller, query.sandbox.as_deref(), cursor(query.next_token)?, limit).await
        }
    };
    let page = found.or_else(|error| match error.kind {
        ErrorKind::NotFound | ErrorKind::NoSandbox => Ok(Page { items: Vec::new(), next: None }),
        _ => Err(error),
    })?;
    Ok(paged(page, describe))
}

pub(super) async fn remove(
    State(app): State<App>,
    Key(caller): Key,
    Path(reference): Path<String>,
) -> Result<StatusCode> {
    match app.engine.remove_snapshot(&caller, bare_name(&reference)).await {
        Err(error) if error.kind == ErrorKind::NotFound => {
            app.engine.remove_template(&caller, without_namespace(&reference)).await?
        }
        result => result?,
    }
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
struct Forks {
    count: Option<u32>,
    timeout: Option<u32>,
}

async fn fork(
    State(app): State<App>,
    Named(sandbox): Named,
    Retriable(request, keyed): Retriable<Forks>,
) -> Result<(StatusCode, Json<Value>)> {
    let sandbox = sandbox.present()?;
    sandbox.require_running().map_err(|error| Refusal::new(StatusCode::CONFLICT, error.message))?;
    let timeout = Some(seconds(request.timeout.unwrap_or(15)));
    let forks = sandbox.fork(Fork { count: request.count.unwrap_or(1), timeout, ..Fork::default() }, keyed);
    let results = forks.await?.into_iter().map(|fork| match fork.map_err(Refusal::from) {
        Ok(fork) => json!({ "sandbox": describe::handle(&app, &fork) }),
        Err(refusal) => json!({ "error": super::error(refusal.status, &refusal.message).1 }),
    });
    Ok((StatusCode::CREATED, Json(results.collect())))
}
