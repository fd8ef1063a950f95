//! The lifecycle of sandboxes.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use hibernal_engine::model::{
    self, Depth, Ingress, Policy, PublicPorts, SaveSettings, StateKind, TimeLimits, Wake,
};
use hibernal_engine::{BASE_TEMPLATE, Caller, Filter, Page, WantedResources};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Idempotency;
use super::wire::{
    Awake, Deadline, Hold, NewSandbox, OnDeadline, Pause, Resize, Resume, Sample, Sandbox, SandboxPage,
    Settings,
};
use crate::App;
use crate::access::{Key, LOOK, Named, USE};
use crate::extract::{DEFAULT_PAGE, Input, Query, Retriable, comma_separated, cursor};
use crate::refusal::{Refusal, Result};

/// Development servers such as Vite refuse host names that they do not know.
const HOST_HEADER: &str = "localhost:${PORT}";

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(create_sandbox, list_sandboxes))
        .routes(routes!(get_sandbox, change_settings, remove_sandbox))
        .routes(routes!(hold))
        .routes(routes!(pause))
        .routes(routes!(resume))
        .routes(routes!(resize))
        .routes(routes!(set_deadline))
        .routes(routes!(undelete))
        .routes(routes!(get_metrics))
}

pub(crate) async fn describe(sandbox: &hibernal_engine::Sandbox) -> Json<Sandbox> {
    Json(Sandbox::of(&sandbox.redacted_record(), sandbox.saving().await))
}

fn wake(on_access: bool) -> Wake {
    if on_access { Wake::Always } else { Wake::Never }
}

pub(crate) fn translate(request: NewSandbox) -> Result<hibernal_engine::NewSandbox> {
    let mut egress = hibernal_engine::EgressChange::from(request.network);
    match (request.outbound, &egress.policy) {
        (Some(false), Some(_)) => return Err(Refusal::invalid("give either outbound: false, or rules")),
        (Some(false), None) => egress.policy = Some(Policy::CLOSED),
        _ => {}
    }
    Ok(hibernal_engine::NewSandbox {
        template: request.template.unwrap_or_else(|| BASE_TEMPLATE.into()),
        source: None,
        entrypoint: None,
        keeps_attachments: true,
        docker: request.docker,
        isolation: request.isolation,
        mounts: request.mounts.into_iter().map(Into::into).collect(),
        name: request.name,
        resources: WantedResources {
            cpus: request.cpus,
            memory: request.memory_bytes,
            disk: request.disk_bytes,
        },
        timeout: request.timeout_seconds.map(Into::into),
        on_deadline: request.on_deadline.unwrap_or(OnDeadline::Pause).into(),
        wake: wake(request.wake_on_access.unwrap_or(true)),
        lifetime: request.lifetime_seconds.map(Into::into),
        limits: TimeLimits {
            idle: request.idle_seconds.map(Into::into),
            retention: request.retention_seconds.map(Into::into),
            max_age: request.max_age_seconds.map(Into::into),
        },
        worker: request.worker.map(Into::into),
        egress,
        ingress: Ingress {
            https_ports: request.https_ports,
            public_ports: PublicPorts::Only(request.public_ports),
            loopback_ports: true,
            host_header: Some(HOST_HEADER.into()),
        },
        saving: SaveSettings {
            interval: request.save_interval_seconds.map(Into::into),
            max_lag: request.max_lag_seconds.map(Into::into),
            leave_out: request.leave_out,
        },
        metadata: request.metadata,
        env: request.env,
    })
}

/// Create a sandbox
#[utoipa::path(post, path = "/api/sandboxes", request_body = NewSandbox, params(Idempotency), responses((status = CREATED, body = Sandbox)))]
async fn create_sandbox(
    State(app): State<App>,
    Key(caller): Key,
    Retriable(request, keyed): Retriable<NewSandbox>,
) -> Result<(StatusCode, Json<Sandbox>)> {
    Ok((StatusCode::CREATED, describe(&app.engine.create(&caller, translate(request)?, keyed).await?).await))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Listing {
    /// By default, all but `removed` and `purged`.
    #[serde(default)]
    state: Vec<String>,
    /// `key=value`. All that are given must match.
    #[serde(default)]
    metadata: Vec<String>,
    template: Option<String>,
    /// Part of the id, name or template, or of a metadata value.
    search: Option<String>,
    /// From 1 to 1000; 100 by default.
    limit: Option<u32>,
    /// The `next` of the page before.
    after: Option<String>,
}

impl Listing {
    pub(super) async fn page(self, app: &App, caller: &Caller) -> Result<Page<model::Sandbox>> {
        let state = |name: &str| {
            let found = StateKind::ALL.into_iter().find(|state| state.as_str() == name);
            let known = StateKind::ALL.map(StateKind::as_str).join(", ");
            found.ok_or_else(|| Refusal::invalid(format!("{name:?} is no state; the states are {known}")))
        };
        let pair = |pair: &String| {
            let parts = pair.split_once('=').map(|(key, value)| (key.into(), value.into()));
            parts.ok_or_else(|| {
                Refusal::invalid(format!("the metadata filter {pair:?} is not of the form key=value"))
            })
        };
        let filter = Filter {
            states: comma_separated(&self.state).map(state).collect::<Result<_>>()?,
            metadata: self.metadata.iter().map(pair).collect::<Result<_>>()?,
            template: self.template,
            search: self.search.map(|text| text.trim().to_owned()).filter(|text| !text.is_empty()),
            after: cursor(self.after)?,
            ..Filter::default()
        };
        Ok(app.engine.list(caller, &filter, self.limit.unwrap_or(DEFAULT_PAGE)).await?)
    }
}

/// List sandboxes, newest first
#[utoipa::path(get, path = "/api/sandboxes", params(Listing), responses((status = OK, body = SandboxPage)))]
async fn list_sandboxes(
    State(app): State<App>,
    Key(caller): Key<LOOK>,
    Query(query): Query<Listing>,
) -> Result<Json<SandboxPage>> {
    let page = query.page(&app, &caller).await?;
    let mut sandboxes = Vec::new();
    for record in &page.items {
        sandboxes.push(Sandbox::of(record, app.engine.saving_of(record).await));
    }
    Ok(Json(SandboxPage { sandboxes, next: page.next.map(|cursor| cursor.to_string()) }))
}

/// Describe a sandbox
///
/// One that has ended is still shown for a week, with the reason.
#[utoipa::path(get, path = "/api/sandboxes/{id}", responses((status = OK, body = Sandbox)))]
async fn get_sandbox(Named(sandbox): Named<LOOK>) -> Result<Json<Sandbox>> {
    // The disk may be purged this instant, which leaves the rest as true as ever.
    let (used, awake) = tokio::join!(sandbox.disk_used(), sandbox.awake());
    let awake = awake.map(|awake| Awake { because: awake.cause, until: awake.until });
    Ok(Json(Sandbox { disk_used_bytes: used.ok(), awake, ..describe(&sandbox).await.0 }))
}

/// Change when a sandbox sleeps, wakes and is removed, how it is saved, and its metadata
#[utoipa::path(patch, path = "/api/sandboxes/{id}", request_body = Settings, responses((status = OK, body = Sandbox)))]
async fn change_settings(Named(sandbox): Named, Input(request): Input<Settings>) -> Result<Json<Sandbox>> {
    if let Some(metadata) = request.metadata {
        sandbox.change_metadata(metadata).await?;
    }
    let change = move |limits: &mut TimeLimits| {
        let wanted = [request.idle_seconds, request.retention_seconds, request.max_age_seconds];
        for (limit, wanted) in
            [&mut limits.idle, &mut limits.retention, &mut limits.max_age].into_iter().zip(wanted)
        {
            if let Some(seconds) = wanted {
                *limit = Some(seconds.0).filter(|span| !span.is_zero());
            }
        }
    };
    let change_saving = move |saving: &mut SaveSettings| {
        saving.interval = request.save_interval_seconds.map(Into::into).or(saving.interval);
        saving.max_lag = request.max_lag_seconds.map(Into::into).or(saving.max_lag);
        saving.leave_out = request.leave_out.unwrap_or_else(|| std::mem::take(&mut saving.leave_out));
    };
    sandbox.change_settings(request.wake_on_access.map(wake), change, change_saving).await?;
    Ok(describe(&sandbox).await)
}

/// Keep a sandbox from sleeping for idleness, for a time
#[utoipa::path(put, path = "/api/sandboxes/{id}/hold", request_body = Hold, responses((status = OK, body = Sandbox)))]
async fn hold(Named(sandbox): Named<USE>, Input(request): Input<Hold>) -> Result<Json<Sandbox>> {
    sandbox.hold(request.seconds.into()).await?;
    Ok(describe(&sandbox).await)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Removal {
    /// Deletes the disk now, so that the sandbox cannot be brought back.
    #[serde(default)]
    purge: bool,
}

/// Remove a sandbox
#[utoipa::path(delete, path = "/api/sandboxes/{id}", params(Removal), responses((status = OK, body = Sandbox)))]
async fn remove_sandbox(Named(sandbox): Named, Query(query): Query<Removal>) -> Result<Json<Sandbox>> {
    sandbox.remove(query.purge).await?;
    Ok(describe(&sandbox).await)
}

/// Pause a sandbox
///
/// It returns when that state is reached. One that already sleeps at least that deeply is left as it is.
#[utoipa::path(post, path = "/api/sandboxes/{id}/pause", request_body = Pause, responses((status = OK, body = Sandbox)))]
async fn pause(Named(sandbox): Named<USE>, Input(request): Input<Pause>) -> Result<Json<Sandbox>> {
    sandbox.pause(request.to.unwrap_or(Depth::Frozen)).await?;
    Ok(describe(&sandbox).await)
}

/// Resume a sandbox
#[utoipa::path(post, path = "/api/sandboxes/{id}/resume", request_body = Resume, responses((status = OK, body = Sandbox)))]
async fn resume(Named(sandbox): Named<USE>, Input(request): Input<Resume>) -> Result<Json<Sandbox>> {
    let options = hibernal_engine::Resume {
        timeout: request.timeout_seconds.map(Into::into),
        discard_memory: request.discard_memory,
        resources: WantedResources::default(),
    };
    sandbox.resume(options).await?;
    Ok(describe(&sandbox).await)
}

/// Change a sandbox's limits, in any state
#[utoipa::path(post, path = "/api/sandboxes/{id}/resize", request_body = Resize, responses((status = OK, body = Sandbox)))]
async fn resize(Named(sandbox): Named, Input(request): Input<Resize>) -> Result<Json<Sandbox>> {
    sandbox.resize(request.into()).await?;
    Ok(describe(&sandbox).await)
}

/// Set or clear the deadline
#[utoipa::path(put, path = "/api/sandboxes/{id}/deadline", request_body = Deadline, responses((status = OK, body = Sandbox)))]
async fn set_deadline(Named(sandbox): Named, Input(request): Input<Deadline>) -> Result<Json<Sandbox>> {
    sandbox.set_timeout(request.timeout_seconds.map(Into::into), request.on_deadline.map(Into::into)).await?;
    Ok(describe(&sandbox).await)
}

/// Bring a removed sandbox back, stopped
#[utoipa::path(post, path = "/api/sandboxes/{id}/undelete", responses((status = OK, body = Sandbox)))]
async fn undelete(Named(sandbox): Named) -> Result<Json<Sandbox>> {
    sandbox.undelete().await?;
    Ok(describe(&sandbox).await)
}

/// Get the last hour's samples, taken every 5 s while the sandbox runs
#[utoipa::path(get, path = "/api/sandboxes/{id}/metrics", responses((status = OK, body = [Sample])))]
async fn get_metrics(Named(sandbox): Named<LOOK>) -> Result<Json<Vec<Sample>>> {
    Ok(Json(sandbox.present()?.metrics().into_iter().map(Sample::from).collect()))
}
