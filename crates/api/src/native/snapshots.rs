//! Snapshots, forks, rollback, reset and diff.

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use hibernal_engine::Point;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Idempotency;
use super::sandboxes::describe;
use super::wire::{
    Diff, Fork, Forks, NewSnapshot, Problem, Reset, Rollback, RolledBack, Sandbox, Snapshot, SnapshotPage,
};
use crate::App;
use crate::access::{Key, LOOK, Named};
use crate::extract::{DEFAULT_PAGE, Input, Query, Retriable, cursor};
use crate::refusal::Result;

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(create_snapshot))
        .routes(routes!(list_snapshots))
        .routes(routes!(get_snapshot, remove_snapshot))
        .routes(routes!(fork))
        .routes(routes!(roll_back))
        .routes(routes!(reset))
        .routes(routes!(diff))
}

/// Take a snapshot
///
/// The sandbox stays in the state that it is in. To start a sandbox from the snapshot, give it as `template`.
#[utoipa::path(
    post, path = "/api/sandboxes/{id}/snapshots", request_body = NewSnapshot, params(Idempotency),
    responses((status = CREATED, body = Snapshot)),
)]
async fn create_snapshot(
    Named(sandbox): Named,
    Retriable(request, keyed): Retriable<NewSnapshot>,
) -> Result<(StatusCode, Json<Snapshot>)> {
    let new = hibernal_engine::NewSnapshot {
        name: request.name,
        replace: false,
        memory: request.memory,
        expires_after: request.expires_after_seconds.map(Into::into),
    };
    Ok((StatusCode::CREATED, Json(sandbox.snapshot(new, keyed).await?.into())))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Listing {
    /// Only those of this sandbox.
    sandbox: Option<String>,
    /// From 1 to 1000; 100 by default.
    limit: Option<u32>,
    /// The `next` of the page before.
    after: Option<String>,
}

/// List snapshots, newest first
#[utoipa::path(get, path = "/api/snapshots", params(Listing), responses((status = OK, body = SnapshotPage)))]
async fn list_snapshots(
    State(app): State<App>,
    Key(caller): Key<LOOK>,
    Query(query): Query<Listing>,
) -> Result<Json<SnapshotPage>> {
    let limit = query.limit.unwrap_or(DEFAULT_PAGE);
    let page = app.engine.snapshots(&caller, query.sandbox.as_deref(), cursor(query.after)?, limit).await?;
    let snapshots = page.items.into_iter().map(Snapshot::from).collect();
    Ok(Json(SnapshotPage { snapshots, next: page.next.map(|cursor| cursor.to_string()) }))
}

/// Describe a snapshot, by id or name
#[utoipa::path(get, path = "/api/snapshots/{name}", responses((status = OK, body = Snapshot)))]
async fn get_snapshot(
    State(app): State<App>,
    Key(caller): Key<LOOK>,
    Path(name): Path<String>,
) -> Result<Json<Snapshot>> {
    Ok(Json(app.engine.snapshot(&caller, &name).await?.into()))
}

/// Remove a snapshot
///
/// Sandboxes that started from it are not affected.
#[utoipa::path(delete, path = "/api/snapshots/{name}", responses((status = NO_CONTENT)))]
async fn remove_snapshot(
    State(app): State<App>,
    Key(caller): Key,
    Path(name): Path<String>,
) -> Result<StatusCode> {
    app.engine.remove_snapshot(&caller, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Fork a sandbox, running or asleep
#[utoipa::path(post, path = "/api/sandboxes/{id}/fork", request_body = Fork, params(Idempotency), responses((status = CREATED, body = Forks)))]
async fn fork(
    Named(sandbox): Named,
    Retriable(request, keyed): Retriable<Fork>,
) -> Result<(StatusCode, Json<Forks>)> {
    let fork = hibernal_engine::Fork {
        count: request.count.unwrap_or(1),
        name: None,
        memory: request.memory,
        timeout: request.timeout_seconds.map(Into::into),
        lifetime: request.lifetime_seconds.map(Into::into),
        worker: request.worker.map(Into::into),
    };
    let mut forks = Forks::default();
    for result in sandbox.fork(fork, keyed).await? {
        match result {
            Ok(fork) => forks.sandboxes.push(describe(&fork).await.0),
            Err(error) => forks.errors.push(Problem::of(error.into())),
        }
    }
    Ok((StatusCode::CREATED, Json(forks)))
}

/// Roll a sandbox back in place
///
/// It keeps its id, tokens and settings. The present state is kept as a snapshot first.
#[utoipa::path(
    post, path = "/api/sandboxes/{id}/rollback", request_body = Rollback,
    responses((status = OK, body = RolledBack)),
)]
async fn roll_back(Named(sandbox): Named, Input(request): Input<Rollback>) -> Result<Json<RolledBack>> {
    let undo = sandbox.roll_back(request.to.into()).await?.into();
    Ok(Json(RolledBack { sandbox: describe(&sandbox).await.0, undo }))
}

/// Reset a sandbox for its next job
///
/// Its files, processes, output, tokens, history and workers are destroyed for good.
#[utoipa::path(post, path = "/api/sandboxes/{id}/reset", request_body = Reset, responses((status = OK, body = Sandbox)))]
async fn reset(Named(sandbox): Named, Input(request): Input<Reset>) -> Result<Json<Sandbox>> {
    sandbox.reset(request.to.map_or(Point::Template, Point::from)).await?;
    Ok(describe(&sandbox).await)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Points {
    /// A snapshot, a save, a time, `now`, or `template`, the default.
    from: Option<String>,
    /// The same; `now` by default.
    to: Option<String>,
}

/// List the files that differ between two points
#[utoipa::path(get, path = "/api/sandboxes/{id}/diff", params(Points), responses((status = OK, body = Diff)))]
async fn diff(Named(sandbox): Named, Query(Points { from, to }): Query<Points>) -> Result<Json<Diff>> {
    Ok(Json(
        sandbox
            .diff(from.map_or(Point::Template, Point::from), to.map_or(Point::Now, Point::from))
            .await?
            .into(),
    ))
}
