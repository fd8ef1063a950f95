//! A sandbox's events and its entrypoint's output, as text.

use std::collections::VecDeque;

use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use hibernal_engine::{ENTRYPOINT, ErrorKind, MAX_PAGE, Right, Sandbox};
use serde::Deserialize;
use serde_json::json;

use super::sandboxes::state_of;
use crate::App;
use crate::access::{LOOK, Named};
use crate::extract::Query;
use crate::refusal::{Refusal, Result};
use crate::wire::{self, word};

const SCOPES: [&str; 4] = ["container", "lifecycle", "runtime", "all"];

pub(super) fn routes() -> Router<App> {
    Router::new().route("/v1/sandboxes/{id}/diagnostics/{kind}", get(report))
}

/// With a scope the answer is JSON. The rest belong to the older routes, which answer in plain text.
#[derive(Deserialize)]
struct Wanted {
    scope: Option<String>,
    tail: Option<usize>,
    #[serde(alias = "event_limit")]
    limit: Option<usize>,
    since: Option<String>,
}

struct Excerpt {
    text: String,
    is_cut: bool,
}

async fn events(sandbox: &Sandbox, limit: Option<usize>) -> Result<Excerpt> {
    let (limit, mut after) = (limit.unwrap_or(usize::MAX).min(MAX_PAGE as usize), 0);
    let (mut lines, mut is_cut) = (VecDeque::new(), false);
    loop {
        let page = sandbox.events(after, MAX_PAGE).await?;
        let is_last = page.len() < MAX_PAGE as usize;
        for (number, event) in page {
            let detail =
                event.detail.map(|detail| format!(": {}", detail.replace('\n', " "))).unwrap_or_default();
            let by = event.by.map(|by| format!(", by {by}")).unwrap_or_default();
            lines.push_back(format!(
                "{:.3} {} ({}{by}){detail}\n",
                event.at,
                word(&event.kind),
                word(&event.reason)
            ));
            is_cut |= lines.len() > limit && lines.pop_front().is_some();
            after = number;
        }
        if is_last {
            return Ok(Excerpt { text: lines.into_iter().collect(), is_cut });
        }
    }
}

/// Of the entrypoint's newest run.
async fn logs(sandbox: &Sandbox, tail: Option<usize>) -> Result<Excerpt> {
    sandbox.require(Right::Use)?;
    let run = match sandbox.service(ENTRYPOINT).await {
        Err(error) if error.kind == ErrorKind::NotFound => None,
        service => service?.run,
    };
    let Some(run) = run else { return Ok(Excerpt { text: String::new(), is_cut: false }) };
    let output = sandbox.transcript(run.id.as_str(), 0).await?;
    let text = String::from_utf8_lossy(&output.data);
    let left_out = text.lines().count().saturating_sub(tail.unwrap_or(usize::MAX));
    Ok(Excerpt {
        text: text.split_inclusive('\n').skip(left_out).collect(),
        is_cut: left_out > 0 || output.start > 0,
    })
}

async fn inspect(sandbox: &Sandbox) -> String {
    let Json::<wire::Sandbox>(native) = crate::native::describe_sandbox(sandbox).await;
    format!("{:#}\n", json!(native))
}

async fn report(
    Named(sandbox): Named<LOOK>,
    Path((_, kind)): Path<(String, String)>,
    Query(Wanted { scope, tail, limit, since }): Query<Wanted>,
) -> Result<Response> {
    if since.is_some() {
        return Err(Refusal::unsupported("since"));
    }
    if let Some(scope) = scope.as_deref().filter(|scope| !SCOPES.contains(scope)) {
        return Err(Refusal::invalid(format!("the scope {scope:?} is none of {}", SCOPES.join(", "))));
    }
    let (record, whole) = (sandbox.record(), |text| Excerpt { text, is_cut: false });
    let Excerpt { text, is_cut } = match (kind.as_str(), scope.as_deref()) {
        ("events", _) | ("logs", Some("lifecycle")) => events(&sandbox, limit).await?,
        ("logs", _) => logs(&sandbox, tail).await?,
        ("inspect", _) => whole(inspect(&sandbox).await),
        ("summary", _) => {
            let (events, logs) = (events(&sandbox, limit).await?.text, logs(&sandbox, tail).await);
            let logs = logs.map_or_else(|refusal| refusal.message, |logs| logs.text);
            whole(format!("{}\nEvents\n{events}\nLogs\n{logs}", inspect(&sandbox).await))
        }
        ("context", _) => {
            let backend =
                json!({ "node": record.node, "team": record.team, "template": record.template_name });
            let context = json!({
                "sandboxId": record.id, "backendType": "hibernal", "backendIdentifiers": backend,
                "state": state_of(&record),
            });
            return Ok(Json(context).into_response());
        }
        _ => {
            return Err(Refusal::new(
                StatusCode::NOT_FOUND,
                format!("there are no diagnostics called {kind:?}"),
            ));
        }
    };
    let Some(scope) = scope else { return Ok(text.into_response()) };
    let content = json!({
        "sandboxId": record.id, "kind": kind, "scope": scope, "delivery": "inline",
        "contentType": "text/plain; charset=utf-8", "truncated": is_cut, "contentLength": text.len(), "content": text,
    });
    Ok(Json(content).into_response())
}
