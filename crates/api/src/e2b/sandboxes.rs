//! The control plane's routes for sandboxes, in both versions.

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{AppendHeaders, IntoResponse};
use axum::routing::{get, post, put};
use axum::{Json, Router};
use hibernal_engine::model::StateKind;
use hibernal_engine::{Filter, MAX_PAGE, Page, Resume};
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::Value;

use super::create::{Create, depth, resources, retention, seconds};
use super::{describe, network};
use crate::App;
use crate::access::{Key, LOOK, Named, USE};
use crate::extract::{DEFAULT_PAGE, Input, Query, Retriable, comma_separated, cursor, metadata_pairs};
use crate::refusal::{Refusal, Result};

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route("/sandboxes", post(create::<15>).get(list_running))
        .route("/v2/sandboxes", post(create::<300>).get(list))
        .route("/sandboxes/{id}", get(show).delete(kill))
        .route("/sandboxes/{id}/connect", post(connect))
        .route("/v2/sandboxes/{id}/connect", post(connect))
        .route("/sandboxes/{id}/resume", post(resume))
        .route("/sandboxes/{id}/pause", post(pause))
        .route("/sandboxes/{id}/timeout", post(set_timeout))
        .route("/sandboxes/{id}/metrics", get(metrics))
        .route("/sandboxes/{id}/logs", get(logs))
        .route("/sandboxes/{id}/network", put(set_network))
        .route("/sandboxes/{id}/paused-retention", put(set_retention))
}

async fn create<const TIMEOUT: u32>(
    State(app): State<App>,
    Key(caller): Key,
    Retriable(request, keyed): Retriable<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    let sandbox = app.engine.create(&caller, request.translate(TIMEOUT, &app.config)?, keyed).await?;
    Ok((StatusCode::CREATED, Json(describe::handle(&app, &sandbox))))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Listing {
    metadata: Option<String>,
    #[serde(default)]
    state: Vec<String>,
    template: Option<String>,
    started_after: Option<Timestamp>,
    order: Option<Order>,
    limit: Option<u32>,
    next_token: Option<String>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    Desc,
}

impl Listing {
    fn filter(self) -> Result<Filter> {
        let mut states = Vec::new();
        for state in comma_separated(&self.state) {
            match state {
                "running" => states.push(StateKind::Running),
                "paused" => states.extend(StateKind::ASLEEP),
                _ => return Err(Refusal::invalid(format!("a state is running or paused, not {state:?}"))),
            }
        }
        Ok(Filter {
            search: None,
            states,
            metadata: metadata_filter(&self.metadata.unwrap_or_default())?,
            template: self.template,
            created_from: self.started_after,
            oldest_first: self.order == Some(Order::Asc),
            after: cursor(self.next_token)?,
        })
    }
}

/// The SDKs escape each key and value, then build a query from them, and that goes into the real query.
fn metadata_filter(query: &str) -> Result<Vec<(String, String)>> {
    let unescape = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    Ok(metadata_pairs(query)?.iter().map(|(key, value)| (unescape(key), unescape(value))).collect())
}

async fn list(
    State(app): State<App>,
    Key(caller): Key<LOOK>,
    Query(query): Query<Listing>,
) -> Result<impl IntoResponse> {
    let limit = query.limit.unwrap_or(DEFAULT_PAGE);
    Ok(paged(app.engine.list(&caller, &query.filter()?, limit).await?, describe::listed))
}

pub(super) fn paged<T>(page: Page<T>, describe: fn(&T) -> Value) -> impl IntoResponse {
    let next = AppendHeaders(page.next.map(|cursor| ("x-next-token", cursor.to_string())));
    (next, Json(page.items.iter().map(describe).collect::<Value>()))
}

/// The first version has no pages. Running sandboxes are bounded by the host's memory.
async fn list_running(
    State(app): State<App>,
    Key(caller): Key<LOOK>,
    Query(query): Query<Listing>,
) -> Result<Json<Value>> {
    let (mut filter, mut all) = (Filter { states: vec![StateKind::Running], ..query.filter()? }, Vec::new());
    loop {
        let page = app.engine.list(&caller, &filter, MAX_PAGE).await?;
        all.extend(page.items.iter().map(describe::listed));
        filter.after = page.next;
        if filter.after.is_none() {
            return Ok(Json(all.into()));
        }
    }
}

async fn show(State(app): State<App>, Named(sandbox): Named<LOOK>) -> Result<Json<Value>> {
    Ok(Json(describe::detail(&app, &sandbox.present()?)))
}

async fn kill(Named(sandbox): Named) -> Result<StatusCode> {
    sandbox.remove(false).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Connect {
    timeout: Option<u32>,
    memory: Option<bool>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
}

async fn connect(
    State(app): State<App>,
    Named(sandbox): Named<USE>,
    Input(request): Input<Connect>,
) -> Result<(StatusCode, Json<Value>)> {
    let options = Resume {
        timeout: Some(seconds(request.timeout.unwrap_or(300))),
        discard_memory: request.memory == Some(false),
        resources: resources(request.cpu_count, request.memory_mb),
    };
    let status = if sandbox.resume(options).await? { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(describe::handle(&app, &sandbox))))
}

/// What SDKs called before there was `connect`.
async fn resume(
    app: State<App>,
    sandbox: Named<USE>,
    request: Input<Connect>,
) -> Result<(StatusCode, Json<Value>)> {
    match connect(app, sandbox, request).await? {
        (StatusCode::OK, _) => Err(Refusal::new(StatusCode::CONFLICT, "the sandbox is running already")),
        resumed => Ok(resumed),
    }
}

#[derive(Deserialize)]
struct Pause {
    memory: Option<bool>,
}

async fn pause(Named(sandbox): Named<USE>, Input(request): Input<Pause>) -> Result<StatusCode> {
    match sandbox.pause(depth(request.memory)).await? {
        true => Ok(StatusCode::NO_CONTENT),
        false => Err(Refusal::new(StatusCode::CONFLICT, "the sandbox is paused already")),
    }
}

#[derive(Deserialize)]
struct Timeout {
    timeout: u32,
}

async fn set_timeout(Named(sandbox): Named, Input(request): Input<Timeout>) -> Result<StatusCode> {
    sandbox.set_timeout(Some(seconds(request.timeout)), None).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Retention {
    paused_retention_seconds: Option<u32>,
}

async fn set_retention(Named(sandbox): Named, Input(request): Input<Retention>) -> Result<StatusCode> {
    let period = retention(request.paused_retention_seconds)?;
    sandbox.change_settings(None, move |limits| limits.retention = period, |_| ()).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn set_network(Named(sandbox): Named, Input(request): Input<network::Update>) -> Result<StatusCode> {
    sandbox.change_egress(request.translate()?).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// In seconds for metrics, and in milliseconds for logs.
#[derive(Deserialize)]
struct Period {
    start: Option<i64>,
    end: Option<i64>,
}

impl Period {
    fn contains(&self, time: i64) -> bool {
        (self.start.unwrap_or(i64::MIN)..=self.end.unwrap_or(i64::MAX)).contains(&time)
    }
}

async fn metrics(Named(sandbox): Named<LOOK>, Query(period): Query<Period>) -> Result<Json<Value>> {
    let samples = sandbox.present()?.metrics();
    Ok(Json(
        samples
            .iter()
            .filter(|sample| period.contains(sample.at.as_second()))
            .map(describe::sample)
            .collect(),
    ))
}

async fn logs(Named(sandbox): Named<LOOK>, Query(period): Query<Period>) -> Result<Json<Value>> {
    let events = sandbox.events(0, MAX_PAGE).await?.into_iter().map(|(_, event)| event);
    Ok(Json(describe::logs(
        &events.filter(|event| period.contains(event.at.as_millisecond())).collect::<Vec<_>>(),
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_filter_undoes_both_layers_of_escaping() {
        let pairs = metadata_filter("a%2520b=x%2526y%253Dz%252B&empty=").unwrap();
        assert_eq!(pairs, [("a b".into(), "x&y=z+".into()), ("empty".into(), String::new())]);
        assert!(metadata_filter("novalue").is_err());
    }
}
