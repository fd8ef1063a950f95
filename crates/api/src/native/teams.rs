//! Teams, their keys, and acting on many sandboxes at once.

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use hibernal_engine::model::{self, Depth};
use hibernal_engine::{BulkAction, Caller};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::events::Page;
use super::wire::{
    ApiKey, BulkPause, BulkRemoval, Event, NewKey, NewTeam, Problem, Role, Selected, Selection, Team,
    TeamSettings,
};
use crate::App;
use crate::access::{ADMINISTER, Key, LOOK, OPERATE};
use crate::extract::{DEFAULT_PAGE, Input, Query};
use crate::refusal::{Refusal, Result};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(create_team, list_teams))
        .routes(routes!(get_team, change_team, remove_team))
        .routes(routes!(list_team_events))
        .routes(routes!(create_key, list_keys))
        .routes(routes!(revoke_key))
        .routes(routes!(pause_many))
        .routes(routes!(remove_many))
}

async fn describe(app: &App, team: &model::Team) -> Result<Team> {
    Ok(Team::of(team, app.engine.usage(team).await?))
}

/// Create a team, with its first admin key
#[utoipa::path(post, path = "/api/teams", request_body = NewTeam, responses((status = CREATED, body = Team)))]
async fn create_team(
    State(app): State<App>,
    Key(caller): Key<OPERATE>,
    Input(NewTeam { name, templates, settings }): Input<NewTeam>,
) -> Result<(StatusCode, Json<Team>)> {
    let new = hibernal_engine::NewTeam { name, templates };
    let (team, key) = app.engine.create_team(&caller, new, |own| settings.apply(own)).await?;
    Ok((StatusCode::CREATED, Json(Team { key: Some(key), ..describe(&app, &team).await? })))
}

/// List teams
///
/// Only an admin of the default team sees more than its own.
#[utoipa::path(get, path = "/api/teams", responses((status = OK, body = [Team])))]
async fn list_teams(State(app): State<App>, Key(caller): Key<LOOK>) -> Result<Json<Vec<Team>>> {
    let mut all = Vec::new();
    for team in app.engine.teams(&caller) {
        all.push(describe(&app, &team).await?);
    }
    Ok(Json(all))
}

/// Describe a team
#[utoipa::path(get, path = "/api/teams/{team}", responses((status = OK, body = Team)))]
async fn get_team(
    State(app): State<App>,
    Key(caller): Key<LOOK>,
    Path(team): Path<String>,
) -> Result<Json<Team>> {
    describe(&app, &*app.engine.team(&caller, Some(&team))?).await.map(Json)
}

/// Change a team's quota, defaults and ceilings
#[utoipa::path(patch, path = "/api/teams/{team}", request_body = TeamSettings, responses((status = OK, body = Team)))]
async fn change_team(
    State(app): State<App>,
    Key(caller): Key<ADMINISTER>,
    Path(team): Path<String>,
    Input(settings): Input<TeamSettings>,
) -> Result<Json<Team>> {
    describe(&app, &*app.engine.change_team_settings(&caller, &team, |own| settings.apply(own)).await?)
        .await
        .map(Json)
}

/// Remove a team, with its keys, secrets and templates
///
/// It is refused while the team has sandboxes, snapshots or volumes.
#[utoipa::path(delete, path = "/api/teams/{team}", responses((status = NO_CONTENT)))]
async fn remove_team(
    State(app): State<App>,
    Key(caller): Key<OPERATE>,
    Path(team): Path<String>,
) -> Result<StatusCode> {
    app.engine.remove_team(&caller, &team).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List a team's administrative acts, oldest first
#[utoipa::path(get, path = "/api/teams/{team}/events", params(Page), responses((status = OK, body = [Event])))]
async fn list_team_events(
    State(app): State<App>,
    Key(caller): Key<ADMINISTER>,
    Path(team): Path<String>,
    Query(page): Query<Page>,
) -> Result<Json<Vec<Event>>> {
    let team = app.engine.team(&caller, Some(&team))?;
    let events = app.engine.team_events(&team, page.after, page.limit.unwrap_or(DEFAULT_PAGE)).await?;
    Ok(Json(events.into_iter().map(Event::from).collect()))
}

/// Create an API key
///
/// An admin makes any, and a member those for one sandbox.
#[utoipa::path(post, path = "/api/keys", request_body = NewKey, responses((status = CREATED, body = ApiKey)))]
async fn create_key(
    State(app): State<App>,
    Key(caller): Key,
    Input(request): Input<NewKey>,
) -> Result<(StatusCode, Json<ApiKey>)> {
    let role = match (request.role, request.sandbox) {
        (None | Some(Role::Sandbox), Some(sandbox)) => {
            model::Role::Sandbox(app.engine.sandbox_on_any_node(&caller, &sandbox).await?.id())
        }
        (Some(Role::Sandbox), None) | (_, Some(_)) => {
            return Err(Refusal::invalid("a key names a sandbox if, and only if, its role is sandbox"));
        }
        (Some(Role::Admin), None) => model::Role::Admin,
        (None | Some(Role::Member), None) => model::Role::Member,
        (Some(Role::ReadOnly), None) => model::Role::ReadOnly,
    };
    let expires_after = request.expires_after_seconds.map(Into::into);
    let new = hibernal_engine::NewKey { team: request.team, name: request.name, role, expires_after };
    let (key, text) = app.engine.create_key(&caller, new).await?;
    Ok((StatusCode::CREATED, Json(ApiKey { key: Some(text), ..key.into() })))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Whose {
    /// For an admin of the default team, another team.
    team: Option<String>,
}

/// List API keys
///
/// A member sees only those that it has made.
#[utoipa::path(get, path = "/api/keys", params(Whose), responses((status = OK, body = [ApiKey])))]
async fn list_keys(
    State(app): State<App>,
    Key(caller): Key,
    Query(whose): Query<Whose>,
) -> Result<Json<Vec<ApiKey>>> {
    Ok(Json(app.engine.api_keys(&caller, whose.team.as_deref())?.into_iter().map(Into::into).collect()))
}

/// Revoke an API key, by id or name
///
/// Its tokens, links and streams end at once. It returns when the store knows too.
#[utoipa::path(delete, path = "/api/keys/{key}", params(Whose), responses((status = NO_CONTENT)))]
async fn revoke_key(
    State(app): State<App>,
    Key(caller): Key,
    Path(key): Path<String>,
    Query(whose): Query<Whose>,
) -> Result<StatusCode> {
    app.engine.revoke_key(&caller, whose.team.as_deref(), &key).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn in_bulk(
    app: &App,
    caller: &Caller,
    select: Selection,
    action: BulkAction,
    dry_run: bool,
) -> Result<Json<Vec<Selected>>> {
    let (metadata, older_than) =
        (select.metadata.into_iter().collect(), select.older_than_seconds.map(Into::into));
    let selection = hibernal_engine::Selection { metadata, older_than, all: select.all };
    let done =
        app.engine.in_bulk(caller, selection, action, dry_run).await?.into_iter().map(|(record, outcome)| {
            Selected {
                id: record.id.to_string(),
                name: record.name,
                error: outcome.err().map(|error| Problem::of(error.into())),
            }
        });
    Ok(Json(done.collect()))
}

/// Pause sandboxes by metadata or age
#[utoipa::path(post, path = "/api/bulk/pause", request_body = BulkPause, responses((status = OK, body = [Selected])))]
async fn pause_many(
    State(app): State<App>,
    Key(caller): Key,
    Input(request): Input<BulkPause>,
) -> Result<Json<Vec<Selected>>> {
    in_bulk(
        &app,
        &caller,
        request.select,
        BulkAction::Pause(request.to.unwrap_or(Depth::Frozen)),
        request.dry_run,
    )
    .await
}

/// Remove sandboxes by metadata or age
#[utoipa::path(post, path = "/api/bulk/remove", request_body = BulkRemoval, responses((status = OK, body = [Selected])))]
async fn remove_many(
    State(app): State<App>,
    Key(caller): Key,
    Input(request): Input<BulkRemoval>,
) -> Result<Json<Vec<Selected>>> {
    in_bulk(&app, &caller, request.select, BulkAction::Remove { purge: request.purge }, request.dry_run).await
}
