//! The control plane's routes for building templates. A template's id is its name.

use axum::extract::{Path, Request, State};
use axum::http::header::HOST;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post, put};
use axum::{Json, Router};
use hibernal_engine::WantedResources;
use hibernal_engine::model::{BuildState, LogLine, Size};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::create::{resources, without_namespace};
use super::describe::{time, with};
use super::recipe::Description;
use super::templates::status;
use crate::access::{Key, let_in};
use crate::extract::{DEFAULT_PAGE, Input, Query, header};
use crate::refusal::{Refusal, Result};
use crate::{App, body};

const UPLOAD_SECONDS: i64 = 3600;

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route("/v3/templates", post(request))
        .route("/templates/{name}/files/{hash}", get(find_files))
        .route("/template-files", put(upload_files))
        .route("/v2/templates/{name}/builds/{build}", post(start))
        .route("/templates/{name}/builds/{build}/status", get(progress))
        .route("/templates/{name}/builds/{build}/logs", get(logs))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Wanted {
    name: Option<String>,
    alias: Option<String>,
    tags: Option<Vec<String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    min_free_disk_mb: Option<u32>,
}

/// Any sandbox can be resized up to the host, so `maxCpuCount` and `maxMemoryMB` ask for nothing.
async fn request(
    State(app): State<App>,
    Key(caller): Key,
    Input(wanted): Input<Wanted>,
) -> Result<(StatusCode, Json<Value>)> {
    let reference =
        wanted.name.or(wanted.alias).ok_or_else(|| Refusal::invalid("the template needs a name"))?;
    let disk = wanted.min_free_disk_mb.map(|count| Size::mib(count.into())).filter(|size| size.0 > 0);
    let sizes = WantedResources { disk, ..resources(wanted.cpu_count, wanted.memory_mb) };
    let build = app
        .engine
        .request_build(&caller, without_namespace(&reference), wanted.tags.unwrap_or_default(), sizes)
        .await?;
    let answer = json!({
        "templateID": build.name,
        "buildID": build.id,
        "public": false,
        "names": [build.name],
        "aliases": [build.name],
        "tags": build.tags,
    });
    Ok((StatusCode::ACCEPTED, Json(answer)))
}

#[derive(Serialize, Deserialize)]
struct Permit {
    hash: String,
    expiry: i64,
    signature: String,
}

async fn find_files(
    State(app): State<App>,
    Key(caller): Key,
    Path((_, hash)): Path<(String, String)>,
    headers: HeaderMap,
) -> Result<(StatusCode, Json<Value>)> {
    let (present, expiry) =
        (app.engine.has_build_files(&caller, &hash).await?, Timestamp::now().as_second() + UPLOAD_SECONDS);
    let signature = app.engine.build_files_token(&caller, &hash, expiry).unwrap_or_default();
    let permit = serde_html_form::to_string(Permit { hash, expiry, signature });
    // The client is sent back to the address by which it has reached the server.
    let scheme = header(&headers, "x-forwarded-proto").filter(|scheme| *scheme == "https").unwrap_or("http");
    let host = header(&headers, HOST).unwrap_or(&app.config.domain);
    let url = format!(
        "{scheme}://{host}/template-files?{}",
        permit.map_err(|error| Refusal::invalid(error.to_string()))?
    );
    Ok((StatusCode::CREATED, Json(json!({ "present": present, "url": url }))))
}

async fn upload_files(
    State(app): State<App>,
    Query(permit): Query<Permit>,
    request: Request,
) -> Result<StatusCode> {
    let caller = app.engine.holder_of_build_files_token(&permit.signature, &permit.hash, permit.expiry);
    let caller =
        caller.ok_or_else(|| Refusal::unauthorized("the upload's signature is wrong, or has expired"))?;
    let_in(request.extensions(), &app, &caller, caller.lapse())?;
    app.engine.put_build_files(&caller.team, &permit.hash, body::archive(request)?).await?;
    Ok(StatusCode::OK)
}

async fn start(
    State(app): State<App>,
    Key(caller): Key,
    Path((_, build)): Path<(String, String)>,
    Input(description): Input<Description>,
) -> Result<StatusCode> {
    app.engine.start_build(&caller, &build, description.translate()?).await?;
    Ok(StatusCode::ACCEPTED)
}

fn entry(line: &LogLine) -> Value {
    json!({ "timestamp": time(line.at), "level": "info", "message": line.text, "step": line.step })
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Window {
    #[serde(default)]
    logs_offset: usize,
    limit: Option<usize>,
    /// In milliseconds.
    cursor: Option<i64>,
    direction: Option<String>,
}

async fn progress(
    State(app): State<App>,
    Key(caller): Key,
    Path((_, build)): Path<(String, String)>,
    Query(window): Query<Window>,
) -> Result<Json<Value>> {
    let (build, mut lines) = app.engine.build_log(&caller, &build, window.logs_offset).await?;
    lines.truncate(window.limit.unwrap_or(usize::MAX));
    let reason = match &build.state {
        BuildState::Failed { step, message } => {
            Some(with(json!({ "message": message }), json!({ "step": step })))
        }
        _ => None,
    };
    let answer = json!({
        "templateID": build.name,
        "buildID": build.id,
        "status": status(&build.state),
        "logs": lines.iter().map(|line| line.text.as_str()).collect::<Value>(),
        "logEntries": lines.iter().map(entry).collect::<Value>(),
    });
    Ok(Json(with(answer, json!({ "reason": reason }))))
}

async fn logs(
    State(app): State<App>,
    Key(caller): Key,
    Path((_, build)): Path<(String, String)>,
    Query(window): Query<Window>,
) -> Result<Json<Value>> {
    let (_, mut lines) = app.engine.build_log(&caller, &build, 0).await?;
    if window.direction.as_deref() == Some("backward") {
        lines.retain(|line| window.cursor.is_none_or(|cursor| line.at.as_millisecond() <= cursor));
        lines.reverse();
    } else {
        lines.retain(|line| window.cursor <= Some(line.at.as_millisecond()));
    }
    Ok(Json(
        json!({ "logs": lines.iter().take(window.limit.unwrap_or(DEFAULT_PAGE as usize)).map(entry).collect::<Value>() }),
    ))
}
