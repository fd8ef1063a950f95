//! The control plane's routes for templates and their tags.

use std::collections::BTreeSet;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{AppendHeaders, IntoResponse};
use axum::routing::{get, post};
use axum::{Json, Router};
use hibernal_engine::model::{Build, BuildState, DEFAULT_TAG, Tag, Template};
use hibernal_engine::{Caller, is_built_in};
use serde::Deserialize;
use serde_json::{Value, json};

use super::create::{bare_name, without_namespace};
use super::describe::{ENVD_VERSION, time, with};
use super::snapshots;
use crate::App;
use crate::access::{Key, LOOK};
use crate::extract::{DEFAULT_PAGE, Input, Query, comma_separated};
use crate::refusal::{Refusal, Result};

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route("/templates", get(list_all))
        .route("/v2/templates", get(list))
        .route("/templates/{name}", get(show).patch(update).delete(snapshots::remove))
        .route("/v2/templates/{name}", get(show).patch(update))
        .route("/templates/{name}/builds", get(list_builds))
        .route("/templates/{name}/tags", get(list_tags))
        .route("/templates/aliases/{name}", get(find_alias))
        .route("/templates/tags", post(assign_tags).delete(remove_tags))
}

pub(super) fn status(state: &BuildState) -> &'static str {
    match state {
        BuildState::Waiting => "waiting",
        BuildState::Building => "building",
        BuildState::Ready => "ready",
        BuildState::Failed { .. } => "error",
    }
}

/// All that has one name.
struct Family {
    name: String,
    tags: Vec<(Tag, Template)>,
    /// Newest first. A template that was imported or recovered has one that stands for that.
    builds: Vec<Build>,
}

impl Family {
    async fn find(app: &App, caller: &Caller, reference: &str) -> Result<Self> {
        let name = without_namespace(reference).split(':').next().unwrap_or_default();
        let (tags, mut builds) =
            tokio::try_join!(app.engine.tags(caller, Some(name)), app.engine.builds(caller, Some(name)))?;
        for (Tag { team, build: id, .. }, Template { defaults, created_at, .. }) in tags.iter().cloned() {
            let (cpus, memory, disk, state) =
                (defaults.cpus, defaults.memory, defaults.disk, BuildState::Ready);
            let made = Build {
                node: None,
                id,
                team,
                name: name.into(),
                tags: Vec::new(),
                cpus,
                memory,
                disk,
                state,
                description: Value::Null,
                created_at,
                changed_at: created_at,
            };
            builds.extend(builds.iter().all(|known| known.id != made.id).then_some(made));
        }
        builds.sort_by_key(|build| std::cmp::Reverse(build.created_at));
        match builds.is_empty() {
            true => Err(Refusal::new(StatusCode::NOT_FOUND, format!("template {name:?} was not found"))),
            false => Ok(Self { name: name.into(), tags, builds }),
        }
    }

    fn tags_of(&self, build: &Build) -> Vec<&str> {
        self.tags.iter().filter(|(tag, _)| tag.build == build.id).map(|(tag, _)| tag.tag.as_str()).collect()
    }

    fn describe_build(&self, app: &App, build: &Build) -> Value {
        let usual = app.engine.default_resources();
        let has_ended = matches!(build.state, BuildState::Ready | BuildState::Failed { .. });
        let facts = json!({
            "buildID": build.id,
            "status": status(&build.state),
            "createdAt": time(build.created_at),
            "updatedAt": time(build.changed_at),
            "cpuCount": build.cpus.unwrap_or(usual.cpus),
            "memoryMB": build.memory.unwrap_or(usual.memory).whole_mib(),
            "diskSizeMB": build.disk.unwrap_or(usual.disk).whole_mib(),
            "envdVersion": ENVD_VERSION,
            "tags": self.tags_of(build),
        });
        with(facts, json!({ "finishedAt": has_ended.then(|| time(build.changed_at)) }))
    }

    /// With the fields of every version of the API. Sandboxes are not counted by template.
    fn describe(&self, app: &App) -> Value {
        let (newest, oldest) = (&self.builds[0], &self.builds[self.builds.len() - 1]);
        let default = self.builds.iter().find(|build| self.tags_of(build).contains(&DEFAULT_TAG));
        let mut facts = self.describe_build(app, default.unwrap_or(newest));
        (facts["createdBy"], facts["lastSpawnedAt"]) = (Value::Null, Value::Null);
        let own = json!({
            "templateID": self.name,
            "public": false,
            "names": [self.name],
            "aliases": [self.name],
            "createdAt": time(oldest.created_at),
            "updatedAt": time(newest.changed_at),
            "spawnCount": 0,
            "buildCount": self.builds.len(),
            "buildStatus": status(&default.unwrap_or(newest).state),
            "isDefault": is_built_in(&self.name),
            "defaultBuild": default.map(|build| self.describe_build(app, build)),
        });
        with(facts, own)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Listing {
    limit: Option<usize>,
    next_token: Option<usize>,
    #[serde(default)]
    statuses: Vec<String>,
    #[serde(default)]
    tags: Vec<String>,
}

impl Listing {
    fn page(&self, all: Vec<Value>) -> impl IntoResponse + use<> {
        let (start, limit) =
            (self.next_token.unwrap_or_default(), self.limit.unwrap_or(DEFAULT_PAGE as usize).max(1));
        let next = Some(start.saturating_add(limit)).filter(|next| *next < all.len());
        (
            AppendHeaders(next.map(|next| ("x-next-token", next.to_string()))),
            Json(all.into_iter().skip(start).take(limit).collect::<Value>()),
        )
    }
}

async fn list_all(State(app): State<App>, Key(caller): Key<LOOK>) -> Result<Json<Vec<Value>>> {
    let (tags, builds) = tokio::try_join!(app.engine.tags(&caller, None), app.engine.builds(&caller, None))?;
    let names: BTreeSet<_> =
        tags.into_iter().map(|(tag, _)| tag.name).chain(builds.into_iter().map(|build| build.name)).collect();
    let mut all = Vec::new();
    for name in names {
        // It may have been removed meanwhile.
        all.extend(Family::find(&app, &caller, &name).await.ok().map(|family| family.describe(&app)));
    }
    Ok(Json(all))
}

async fn list(app: State<App>, key: Key<LOOK>, Query(query): Query<Listing>) -> Result<impl IntoResponse> {
    Ok(query.page(list_all(app, key).await?.0))
}

async fn show(
    State(app): State<App>,
    Key(caller): Key<LOOK>,
    Path(name): Path<String>,
) -> Result<Json<Value>> {
    let family = Family::find(&app, &caller, &name).await?;
    let builds: Value = family.builds.iter().map(|build| family.describe_build(&app, build)).collect();
    Ok(Json(with(family.describe(&app), json!({ "builds": builds }))))
}

#[derive(Deserialize)]
struct Update {
    public: Option<bool>,
}

async fn update(
    app: State<App>,
    Key(caller): Key,
    name: Path<String>,
    Input(request): Input<Update>,
) -> Result<Json<Value>> {
    match request.public {
        Some(true) => Err(Refusal::invalid("public templates are not supported by this server")),
        _ => show(app, Key(caller), name).await,
    }
}

async fn list_builds(
    State(app): State<App>,
    Key(caller): Key<LOOK>,
    Path(name): Path<String>,
    Query(query): Query<Listing>,
) -> Result<impl IntoResponse> {
    let family = Family::find(&app, &caller, &name).await?;
    let admits = |wanted: &[String], found: &[&str]| {
        wanted.is_empty() || comma_separated(wanted).any(|one| found.contains(&one))
    };
    let builds = family.builds.iter().filter(|build| {
        admits(&query.statuses, &[status(&build.state)]) && admits(&query.tags, &family.tags_of(build))
    });
    Ok(query.page(builds.map(|build| family.describe_build(&app, build)).collect()))
}

async fn list_tags(
    State(app): State<App>,
    Key(caller): Key<LOOK>,
    Path(name): Path<String>,
) -> Result<Json<Value>> {
    let describe = |(tag, _): &(Tag, _)| json!({ "tag": tag.tag, "buildID": tag.build, "createdAt": time(tag.created_at) });
    Ok(Json(Family::find(&app, &caller, &name).await?.tags.iter().map(describe).collect()))
}

async fn find_alias(
    State(app): State<App>,
    Key(caller): Key<LOOK>,
    Path(reference): Path<String>,
) -> Result<Json<Value>> {
    let name = bare_name(&reference);
    let has_tags = !app.engine.tags(&caller, Some(name)).await?.is_empty();
    if !has_tags && !is_built_in(name) && app.engine.snapshot(&caller, name).await.is_err() {
        app.engine.template(&caller, name).await?;
    }
    Ok(Json(json!({ "templateID": name, "public": false })))
}

#[derive(Deserialize)]
struct Tagging {
    #[serde(alias = "name")]
    target: String,
    tags: Vec<String>,
}

async fn assign_tags(
    State(app): State<App>,
    Key(caller): Key,
    Input(request): Input<Tagging>,
) -> Result<(StatusCode, Json<Value>)> {
    let tags = app.engine.tag_template(&caller, without_namespace(&request.target), &request.tags).await?;
    Ok((
        StatusCode::CREATED,
        Json(json!({ "buildID": tags.first().map(|tag| &tag.build), "tags": request.tags })),
    ))
}

async fn remove_tags(
    State(app): State<App>,
    Key(caller): Key,
    Input(request): Input<Tagging>,
) -> Result<StatusCode> {
    app.engine.untag_template(&caller, without_namespace(&request.target), &request.tags).await?;
    Ok(StatusCode::NO_CONTENT)
}
