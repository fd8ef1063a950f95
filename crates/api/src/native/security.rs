//! What contains a sandbox: its egress rules, secrets, tokens and quarantine.

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use hibernal_engine::SecretChange;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::sandboxes::describe;
use super::wire::{Descendants, Network, NetworkChange, NewSecret, Sandbox, Secret};
use crate::App;
use crate::access::{ADMINISTER, Key, LOOK, Named};
use crate::extract::Input;
use crate::refusal::Result;

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(get_network, change_network))
        .routes(routes!(rotate_tokens))
        .routes(routes!(quarantine, release))
        .routes(routes!(list_descendants))
        .routes(routes!(list_secrets))
        .routes(routes!(get_secret, set_secret, remove_secret))
}

/// Get a sandbox's egress rules and secrets
#[utoipa::path(get, path = "/api/sandboxes/{id}/network", responses((status = OK, body = Network)))]
async fn get_network(Named(sandbox): Named<LOOK>) -> Json<Network> {
    Json(Network::of(&sandbox))
}

/// Change a sandbox's egress rules and secrets, in any state
///
/// Rules apply to open connections too. If any part is refused, nothing changes.
#[utoipa::path(patch, path = "/api/sandboxes/{id}/network", request_body = NetworkChange, responses((status = OK, body = Network)))]
async fn change_network(Named(sandbox): Named, Input(change): Input<NetworkChange>) -> Result<Json<Network>> {
    sandbox.change_egress(change.into()).await?;
    Ok(Json(Network::of(&sandbox)))
}

/// End a sandbox's tokens, signed URLs and links, and the streams that they have opened
#[utoipa::path(post, path = "/api/sandboxes/{id}/rotate", responses((status = NO_CONTENT)))]
async fn rotate_tokens(Named(sandbox): Named) -> Result<StatusCode> {
    sandbox.rotate_tokens().await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn descendants_of(sandbox: &hibernal_engine::Sandbox) -> Result<Json<Descendants>> {
    let found = sandbox.descendants().await?;
    Ok(Json(Descendants {
        quarantine: sandbox.record().quarantine.clone().map(Into::into),
        sandboxes: found.sandboxes.iter().map(|record| Sandbox::of(record, None)).collect(),
        snapshots: found.snapshots.into_iter().map(Into::into).collect(),
    }))
}

/// Put a sandbox in quarantine
///
/// It is cut off and frozen, its tokens and keys end, and a snapshot is kept. What descends from it is only listed.
#[utoipa::path(put, path = "/api/sandboxes/{id}/quarantine", responses((status = OK, body = Descendants)))]
async fn quarantine(Named(sandbox): Named) -> Result<Json<Descendants>> {
    sandbox.quarantine().await?;
    descendants_of(&sandbox).await
}

/// Release a sandbox from quarantine, asleep
#[utoipa::path(delete, path = "/api/sandboxes/{id}/quarantine", responses((status = OK, body = Sandbox)))]
async fn release(Named(sandbox): Named<ADMINISTER>) -> Result<Json<Sandbox>> {
    sandbox.release().await?;
    Ok(describe(&sandbox).await)
}

/// List the forks, workers and snapshots that descend from a sandbox
#[utoipa::path(get, path = "/api/sandboxes/{id}/descendants", responses((status = OK, body = Descendants)))]
async fn list_descendants(Named(sandbox): Named<LOOK>) -> Result<Json<Descendants>> {
    sandbox.caller()?.require(hibernal_engine::Right::Look)?;
    descendants_of(&sandbox).await
}

/// List secrets, without their values
#[utoipa::path(get, path = "/api/secrets", responses((status = OK, body = [Secret])))]
async fn list_secrets(State(app): State<App>, Key(caller): Key<LOOK>) -> Result<Json<Vec<Secret>>> {
    let team = app.engine.team(&caller, None)?;
    Ok(Json(team.secrets.values().map(|secret| Secret::of(&team, secret.clone())).collect()))
}

/// Describe a secret, without its value
#[utoipa::path(get, path = "/api/secrets/{secret}", responses((status = OK, body = Secret)))]
async fn get_secret(
    State(app): State<App>,
    Key(caller): Key<LOOK>,
    Path(secret): Path<String>,
) -> Result<Json<Secret>> {
    Ok(Json(Secret::of(&*app.engine.team(&caller, None)?, app.engine.secret(&caller, &secret)?)))
}

/// Create or rotate a secret
///
/// The next request of every sandbox that has it gets the new value.
#[utoipa::path(put, path = "/api/secrets/{secret}", request_body = NewSecret, responses((status = OK, body = Secret)))]
async fn set_secret(
    State(app): State<App>,
    Key(caller): Key,
    Path(secret): Path<String>,
    Input(NewSecret { value, hosts, metadata }): Input<NewSecret>,
) -> Result<Json<Secret>> {
    let change = SecretChange { value, hosts, metadata, ..SecretChange::default() };
    let secret = app.engine.set_secret(&caller, &secret, change).await?;
    Ok(Json(Secret::of(&*app.engine.team(&caller, None)?, secret)))
}

/// Remove a secret
///
/// Sandboxes keep its placeholder, which then goes out as it is.
#[utoipa::path(delete, path = "/api/secrets/{secret}", responses((status = NO_CONTENT)))]
async fn remove_secret(
    State(app): State<App>,
    Key(caller): Key,
    Path(secret): Path<String>,
) -> Result<StatusCode> {
    app.engine.remove_secret(&caller, &secret).await?;
    Ok(StatusCode::NO_CONTENT)
}
