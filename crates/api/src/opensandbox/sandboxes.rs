//! The lifecycle of sandboxes.

use std::collections::BTreeMap;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, patch, post};
use axum::{Json, Router};
use hibernal_engine::image::architecture;
use hibernal_engine::model::{self, Depth, Source, StateKind};
use hibernal_engine::{ENTRYPOINT, Error, ErrorKind, Filter, MAX_PAGE, Resume};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::conflict;
use super::create::{Create, IDLE_ENTRYPOINT, time_until};
use super::endpoints::Opened;
use super::pages::{Pager, Wanted};
use crate::App;
use crate::access::{Key, LOOK, USE};
use crate::e2b::with;
use crate::extract::{Input, Query, Retriable, comma_separated, metadata_pairs};
use crate::refusal::Result;
use crate::wire::word;

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route("/v1/sandboxes", post(create).get(list))
        .route("/v1/sandboxes/{id}", get(show).delete(remove))
        .route("/v1/sandboxes/{id}/pause", post(pause))
        .route("/v1/sandboxes/{id}/resume", post(resume))
        .route("/v1/sandboxes/{id}/renew-expiration", post(renew))
        .route("/v1/sandboxes/{id}/metadata", patch(change_metadata))
}

pub(super) fn state_of(record: &model::Sandbox) -> &'static str {
    match record.state.kind() {
        StateKind::Running => "Running",
        StateKind::Removed | StateKind::Purged => "Terminated",
        _ => "Paused",
    }
}

fn describe(record: &model::Sandbox) -> Value {
    let mut message = format!("The sandbox is {}.", record.state.kind().as_str());
    message.extend(record.recovery.as_ref().map(|it| format!(" {it}")));
    let status = json!({
        "state": state_of(record), "reason": word(&record.reason), "message": message,
        "lastTransitionAt": record.changed_at,
    });
    let always = json!({
        "id": record.id, "status": status, "createdAt": record.created_at, "metadata": record.metadata,
        "entrypoint": record.services.get(ENTRYPOINT).map_or(json!(IDLE_ENTRYPOINT), |it| json!(it.argv)),
        "platform": { "os": "linux", "arch": architecture() },
    });
    let source = match &record.source {
        Some(Source::Snapshot(id)) => json!({ "snapshotId": id }),
        Some(Source::Image(uri)) => json!({ "image": { "uri": uri } }),
        None => json!({ "image": { "uri": record.template_name } }),
    };
    with(with(always, source), json!({ "expiresAt": record.deadline_at().or(record.expires_at) }))
}

async fn create(
    State(app): State<App>,
    Key(caller): Key,
    Retriable(request, keyed): Retriable<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    let (new, volumes) = request.prepare(&app, &caller).await?;
    let sandbox = app.engine.create_with_volumes(&caller, new, volumes, keyed).await?;
    Ok((StatusCode::ACCEPTED, Json(describe(&sandbox.record()))))
}

#[derive(Deserialize)]
struct Listing {
    #[serde(default)]
    state: Vec<String>,
    #[serde(default)]
    metadata: String,
}

async fn list(
    State(app): State<App>,
    Key(caller): Key<LOOK>,
    Query(query): Query<Listing>,
    Query(page): Query<Wanted>,
) -> Result<Json<Value>> {
    let asked = |state: &str| comma_separated(&query.state).any(|it| it.eq_ignore_ascii_case(state));
    let mut filter = Filter { metadata: metadata_pairs(&query.metadata)?, ..Filter::default() };
    filter.states.extend(asked("Running").then_some(StateKind::Running));
    filter.states.extend(StateKind::ASLEEP.into_iter().filter(|_| asked("Paused")));
    // No sandbox is ever seen in any other state.
    let (mut pager, mut has_more) = (Pager::new(page)?, query.state.is_empty() || !filter.states.is_empty());
    while has_more {
        let found = app.engine.list(&caller, &filter, MAX_PAGE).await?;
        found.items.iter().for_each(|record| pager.count(|| describe(record)));
        (has_more, filter.after) = (found.next.is_some(), found.next);
    }
    Ok(pager.finish())
}

async fn show(Opened(sandbox): Opened<LOOK>) -> Json<Value> {
    Json(describe(&sandbox.redacted_record()))
}

async fn remove(Opened(sandbox): Opened) -> Result<StatusCode> {
    sandbox.remove(false).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn pause(Opened(sandbox): Opened<USE>) -> Result<StatusCode> {
    match sandbox.pause(Depth::Frozen).await? {
        true => Ok(StatusCode::ACCEPTED),
        false => Err(Error::new(ErrorKind::Asleep, "the sandbox is paused already").into()),
    }
}

async fn resume(Opened(sandbox): Opened<USE>) -> Result<StatusCode> {
    match sandbox.resume(Resume::default()).await? {
        true => Ok(StatusCode::ACCEPTED),
        false => Err(conflict("the sandbox is not paused")),
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Expiry {
    expires_at: Timestamp,
}

async fn renew(Opened(sandbox): Opened, Input(Expiry { expires_at }): Input<Expiry>) -> Result<Json<Value>> {
    if sandbox.record().deadline.is_none() {
        return Err(conflict("the sandbox has no expiry to renew"));
    }
    sandbox.set_timeout(Some(time_until(expires_at, "expiresAt")?), None).await?;
    Ok(Json(json!({ "expiresAt": sandbox.record().deadline_at().unwrap_or(expires_at) })))
}

async fn change_metadata(
    Opened(sandbox): Opened,
    Input(change): Input<BTreeMap<String, Option<String>>>,
) -> Result<Json<Value>> {
    sandbox.change_metadata(change).await?;
    Ok(Json(describe(&sandbox.record())))
}
