//! The routes of OpenSandbox's in-sandbox daemon, and its smaller ones: liveness, metrics and code.

use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get};
use axum::{Extension, Json, Router};
use futures_util::stream;
use hibernal_engine::{ErrorKind, INTERPRETER_PORTS, Sandbox};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::endpoints::Opened;
use super::stream::EVENT_STREAM;
use super::{commands, files, sessions};
use crate::access::{LOOK, USE};
use crate::body::streamed;
use crate::refusal::{Refusal, Result, Shaped};
use crate::{App, ingress, proxy};

pub(super) fn routes() -> Router<App> {
    commands::routes()
        .merge(sessions::routes())
        .merge(files::routes())
        .route("/ping", get(ping))
        .route("/metrics", get(metrics))
        .route("/metrics/watch", get(watch_metrics))
        .route("/code", any(code))
        .route("/code/{*rest}", any(code))
        .route("/v1/isolated/{*rest}", any(refuse))
        .route("/v1/filesystem/{*rest}", any(refuse))
        .route("/pty", any(refuse))
}

async fn refuse(_: Opened<LOOK>, uri: Uri) -> Refusal {
    Refusal { status: StatusCode::NOT_IMPLEMENTED, ..Refusal::unsupported(uri.path()) }
}

/// It wakes nothing, or checks of health would keep a sandbox awake.
async fn ping(Opened(sandbox): Opened<LOOK>) -> Result<()> {
    if sandbox.wakes_on_access() { Ok(()) } else { Ok(sandbox.require_running()?) }
}

fn measure(sandbox: &Sandbox) -> hibernal_engine::Result<Value> {
    let ((memory, cpu_percent), resources) = (sandbox.clone().present()?.load()?, sandbox.record().resources);
    let mib = |bytes: u64| bytes as f64 / f64::from(1 << 20);
    Ok(json!({
        "cpu_count": resources.cpus, "cpu_used_pct": cpu_percent, "mem_total_mib": mib(resources.memory.0),
        "mem_used_mib": mib(memory.0), "timestamp": Timestamp::now().as_millisecond(),
    }))
}

async fn metrics(Opened(sandbox): Opened<LOOK>) -> Result<Json<Value>> {
    Ok(Json(measure(&sandbox)?))
}

/// Until the sandbox is gone.
async fn watch_metrics(Opened(sandbox): Opened<LOOK>) -> Response {
    let lines = stream::unfold((sandbox, Duration::ZERO), async |(sandbox, wait)| {
        tokio::time::sleep(wait).await;
        let line = format!("{}\n", measure(&sandbox).ok()?);
        Some((Ok(line.into()), (sandbox, Duration::from_secs(1))))
    });
    ([(CONTENT_TYPE, EVENT_STREAM)], streamed(lines)).into_response()
}

/// The interpreter's template serves these routes itself.
async fn code(
    State(app): State<App>,
    Opened(sandbox): Opened<USE>,
    mut request: Request,
) -> Result<Response> {
    ingress::withhold_credentials(&app, request.headers_mut());
    let answer = proxy::forward(&sandbox, INTERPRETER_PORTS[0], request).await;
    answer.map(|answer| (Extension(Shaped), answer).into_response()).map_err(|refusal| match refusal.kind {
        Some(ErrorKind::PortClosed) => Refusal::invalid(
            "no interpreter runs in this sandbox; make it from the image opensandbox/code-interpreter",
        ),
        _ => refusal,
    })
}
