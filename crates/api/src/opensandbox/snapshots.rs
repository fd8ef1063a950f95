//! Snapshots. OpenSandbox's hold no memory, and these are ready when the request is answered.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use hibernal_engine::model::Snapshot;
use hibernal_engine::{ErrorKind, MAX_PAGE, NewSnapshot};
use serde::Deserialize;
use serde_json::{Value, json};

use super::pages::{Pager, Wanted};
use crate::App;
use crate::access::{Key, LOOK, Named};
use crate::e2b::with;
use crate::extract::{Query, Retriable, comma_separated};
use crate::refusal::Result;

const READY: &str = "Ready";

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route("/v1/sandboxes/{id}/snapshots", post(create))
        .route("/v1/snapshots", get(list))
        .route("/v1/snapshots/{name}", get(show).delete(remove))
}

fn describe(Snapshot { id, sandbox, name, created_at, .. }: &Snapshot) -> Value {
    let status = json!({ "state": READY, "lastTransitionAt": created_at });
    with(
        json!({ "id": id, "sandboxId": sandbox, "status": status, "createdAt": created_at }),
        json!({ "name": name }),
    )
}

#[derive(Deserialize)]
struct Create {
    name: Option<String>,
}

async fn create(
    Named(sandbox): Named,
    Retriable(Create { name }, keyed): Retriable<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    let new = NewSnapshot { name, memory: Some(false), ..NewSnapshot::default() };
    Ok((StatusCode::ACCEPTED, Json(describe(&sandbox.snapshot(new, keyed).await?))))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Listing {
    sandbox_id: Option<String>,
    name: Option<String>,
    #[serde(default)]
    state: Vec<String>,
}

async fn list(
    State(app): State<App>,
    Key(caller): Key<LOOK>,
    Query(query): Query<Listing>,
    Query(page): Query<Wanted>,
) -> Result<Json<Value>> {
    let (mut pager, mut after) = (Pager::new(page)?, None);
    let mut has_more =
        query.state.is_empty() || comma_separated(&query.state).any(|it| it.eq_ignore_ascii_case(READY));
    while has_more {
        let found = match app.engine.snapshots(&caller, query.sandbox_id.as_deref(), after, MAX_PAGE).await {
            Err(error) if error.kind == ErrorKind::NoSandbox => break,
            found => found?,
        };
        let named = found.items.iter().filter(|it| query.name.is_none() || it.name == query.name);
        named.for_each(|snapshot| pager.count(|| describe(snapshot)));
        (has_more, after) = (found.next.is_some(), found.next);
    }
    Ok(pager.finish())
}

async fn show(
    State(app): State<App>,
    Key(caller): Key<LOOK>,
    Path(name): Path<String>,
) -> Result<Json<Value>> {
    Ok(Json(describe(&app.engine.snapshot(&caller, &name).await?)))
}

async fn remove(State(app): State<App>, Key(caller): Key, Path(name): Path<String>) -> Result<StatusCode> {
    app.engine.remove_snapshot(&caller, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}
