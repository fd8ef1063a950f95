//! The control plane's routes for secrets, and the one that names the key's team.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{AppendHeaders, IntoResponse};
use axum::routing::get;
use axum::{Json, Router};
use hibernal_engine::model::{Metadata, Secret};
use hibernal_engine::{Caller, MAX_PAGE, Right, SecretChange};
use serde::Deserialize;
use serde_json::{Value, json};

use super::describe::{time, with};
use crate::App;
use crate::access::{Key, LOOK};
use crate::extract::{DEFAULT_PAGE, Input, Query};
use crate::refusal::{Refusal, Result};

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route("/secrets", get(list).post(create))
        .route("/secrets/{secret}", get(show).post(update).delete(remove))
        .route("/teams", get(teams))
}

/// A random placeholder lets its holder use the secret, so it is only for those who could set that.
fn describe(caller: &Caller, secret: &Secret, with_placeholder: bool) -> Value {
    let facts = json!({
        "secretID": format!("sec_{}", secret.id),
        "name": secret.name,
        "currentVersion": secret.version,
        "metadata": secret.metadata,
        "createdAt": time(secret.created_at),
        "updatedAt": time(secret.changed_at),
    });
    let shown =
        secret.random_placeholder.as_ref().filter(|_| with_placeholder && caller.right() >= Right::Manage);
    with(facts, json!({ "placeholder": shown }))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Create {
    name: String,
    value: String,
    metadata: Option<Metadata>,
    randomized_placeholder: Option<bool>,
}

async fn create(
    State(app): State<App>,
    Key(caller): Key,
    Input(request): Input<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    let change = SecretChange {
        value: request.value,
        hosts: None,
        metadata: request.metadata,
        randomizes_placeholder: request.randomized_placeholder.unwrap_or_default(),
        must_exist: Some(false),
    };
    let secret = app.engine.set_secret(&caller, &request.name, change).await?;
    Ok((StatusCode::CREATED, Json(describe(&caller, &secret, true))))
}

#[derive(Deserialize)]
struct Update {
    value: String,
    metadata: Option<Metadata>,
}

async fn update(
    State(app): State<App>,
    Key(caller): Key,
    Path(reference): Path<String>,
    Input(Update { value, metadata }): Input<Update>,
) -> Result<Json<Value>> {
    let change = SecretChange { value, metadata, must_exist: Some(true), ..SecretChange::default() };
    Ok(Json(describe(&caller, &app.engine.set_secret(&caller, &reference, change).await?, false)))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Listing {
    limit: Option<u32>,
    next_token: Option<String>,
    include_placeholder: Option<bool>,
}

async fn list(
    State(app): State<App>,
    Key(caller): Key<LOOK>,
    Query(query): Query<Listing>,
) -> Result<impl IntoResponse> {
    let (team, limit) = (app.engine.team(&caller, None)?, query.limit.unwrap_or(DEFAULT_PAGE));
    if !(1..=MAX_PAGE).contains(&limit) {
        return Err(Refusal::invalid(format!("limit must be from 1 to {MAX_PAGE}")));
    }
    let mut rest = team.secrets.range(query.next_token.unwrap_or_default()..);
    let show = |(_, secret)| describe(&caller, secret, query.include_placeholder.unwrap_or_default());
    let page: Value = rest.by_ref().take(limit as usize).map(show).collect();
    Ok((AppendHeaders(rest.next().map(|(name, _)| ("x-next-token", name.clone()))), Json(page)))
}

async fn show(
    State(app): State<App>,
    Key(caller): Key<LOOK>,
    Path(reference): Path<String>,
) -> Result<Json<Value>> {
    Ok(Json(describe(&caller, &app.engine.secret(&caller, &reference)?, true)))
}

async fn remove(
    State(app): State<App>,
    Key(caller): Key,
    Path(reference): Path<String>,
) -> Result<StatusCode> {
    app.engine.remove_secret(&caller, &reference).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn teams(Key(caller): Key<LOOK>) -> Json<Value> {
    Json(json!([{ "teamID": caller.team, "name": caller.team, "apiKey": "", "isDefault": true }]))
}
