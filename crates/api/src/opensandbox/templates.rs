//! Templates. Their id is their name, so those that were made in any other way are among them.

use std::collections::BTreeMap;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use hibernal_engine::image::{Action, Base, Recipe, Stage, Start, Step, Word};
use hibernal_engine::model::{Build, BuildId, BuildState, DEFAULT_TAG, Metadata};
use hibernal_engine::protocol::Env;
use hibernal_engine::{Caller, Error, ErrorKind, Right};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::create::{IDLE_ENTRYPOINT, Limits, resources};
use super::pages::{Pager, Wanted};
use super::quoted;
use crate::App;
use crate::access::{Key, LOOK};
use crate::e2b::with;
use crate::extract::{Input, Query, metadata_pairs};
use crate::refusal::{Refusal, Result};

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route("/v1/templates", post(create).get(list))
        .route("/v1/templates/{name}", get(show).delete(remove))
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Create {
    image: String,
    publish: Option<String>,
    format: Option<String>,
    resource_limits: Option<Limits>,
    entrypoint: Option<Vec<String>>,
    env: Option<Env>,
    metadata: Option<Metadata>,
    readiness: Option<Readiness>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Readiness {
    #[serde(skip_serializing_if = "Option::is_none")]
    probe: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    warmup_seconds: Option<u32>,
}

impl Readiness {
    fn command(&self) -> Result<Option<String>> {
        let Some(probe) = &self.probe else { return Ok(self.warmup_seconds.map(|it| format!("sleep {it}"))) };
        match probe.split_once("://").map(|(scheme, rest)| (scheme, rest, rest.rsplit_once(':'))) {
            Some(("cmd", command, _)) => Ok(Some(command.into())),
            // That of execd, which is always there.
            Some(("tcp", _, Some((_, "44772")))) => Ok(None),
            Some(("tcp", _, Some((host, port)))) => {
                let (host, port) = (quoted(host), quoted(port));
                Ok(Some(format!("nc -z {host} {port} || bash -c ': < /dev/tcp/$0/$1' {host} {port}")))
            }
            _ => Err(Refusal::invalid("readiness.probe is tcp://HOST:PORT or cmd://COMMAND")),
        }
    }
}

impl Create {
    fn recipe(self, template: Option<String>) -> Result<Recipe> {
        let argv = self.entrypoint.filter(|argv| !argv.is_empty() && *argv != IDLE_ENTRYPOINT);
        let command =
            argv.map(|argv| argv.iter().fold("exec".into(), |line: String, it| line + " " + &quoted(it)));
        let ready = self.readiness.unwrap_or_default().command()?;
        let pairs =
            |env: Env| env.iter().map(|(name, value)| (Word::literal(name), Word::literal(value))).collect();
        let step = |env| Step {
            name: "env".into(),
            text: "ENV".into(),
            force: false,
            action: Action::Env(pairs(env)),
        };
        let base = template.map_or(Base::Image(self.image), Base::Template);
        Ok(Recipe {
            stages: vec![Stage { name: None, base, steps: self.env.into_iter().map(step).collect() }],
            start: (command.is_some() || ready.is_some()).then_some(Start { command, ready }),
            pull: true,
            ..Recipe::default()
        })
    }
}

fn bare(name: &str, status: Value, created_at: Timestamp, updated_at: Timestamp) -> Value {
    json!({
        "templateId": name, "image": name, "publish": "", "format": "native", "status": status,
        "createdAt": created_at, "updatedAt": updated_at,
    })
}

fn describe(caller: &Caller, mut build: Build) -> Value {
    let status = match build.state {
        BuildState::Waiting => json!({ "phase": "Pending" }),
        BuildState::Building => json!({ "phase": "Building" }),
        BuildState::Ready => json!({ "phase": "Succeeded" }),
        BuildState::Failed { message, .. } => json!({ "phase": "Failed", "message": message }),
    };
    if let Some(fields) = build.description.as_object_mut().filter(|_| caller.right() < Right::Use) {
        fields.retain(|name, _| !["env", "entrypoint", "readiness"].contains(&name.as_str()));
    }
    with(bare(&build.name, status, build.created_at, build.changed_at), build.description)
}

/// A template may have no build, as after a recovery, and a build that has not succeeded has no template.
async fn find(app: &App, caller: &Caller, name: Option<&str>) -> Result<BTreeMap<String, Value>> {
    let mut all = BTreeMap::new();
    for (tag, template) in app.engine.tags(caller, name).await?.iter().filter(|it| it.0.tag == DEFAULT_TAG) {
        all.insert(
            tag.name.clone(),
            bare(&tag.name, json!({ "phase": "Succeeded" }), template.created_at, tag.created_at),
        );
    }
    let builds = app.engine.builds(caller, name).await?.into_iter().rev();
    all.extend(
        builds.filter(|it| it.description.is_object()).map(|it| (it.name.clone(), describe(caller, it))),
    );
    Ok(all)
}

async fn create(
    State(app): State<App>,
    Key(caller): Key,
    Input(request): Input<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    if let Some(format) = request.format.as_deref().filter(|it| !["native", "overlaybd"].contains(it)) {
        return Err(Refusal::unsupported(format_args!("the format {format:?}")));
    }
    let (engine, description) = (&app.engine, json!(request));
    let wanted = request.resource_limits.as_ref().map(resources).transpose()?.unwrap_or_default();
    let template = engine.template_called(&caller, &request.image).await?;
    let (recipe, name) = (request.recipe(template)?, format!("template-{}", BuildId::random()));
    let build = engine.request_described_build(&caller, &name, Vec::new(), wanted, description).await?;
    let started = engine.start_build(&caller, build.id.as_str(), recipe).await;
    if started.is_err() {
        engine.remove_template(&caller, &name).await?;
    }
    Ok((StatusCode::CREATED, Json(describe(&caller, started?))))
}

#[derive(Deserialize)]
struct Listing {
    #[serde(default)]
    metadata: String,
}

async fn list(
    State(app): State<App>,
    Key(caller): Key<LOOK>,
    Query(query): Query<Listing>,
    Query(page): Query<Wanted>,
) -> Result<Json<Value>> {
    let (mut pager, pairs) = (Pager::new(page)?, metadata_pairs(&query.metadata)?);
    let fits = |template: &Value| pairs.iter().all(|(key, value)| template["metadata"][key] == *value);
    find(&app, &caller, None).await?.into_values().filter(fits).for_each(|template| pager.count(|| template));
    Ok(pager.finish())
}

async fn show(
    State(app): State<App>,
    Key(caller): Key<LOOK>,
    Path(name): Path<String>,
) -> Result<Json<Value>> {
    let missing = || Error::new(ErrorKind::NotFound, format!("template {name:?} was not found"));
    Ok(Json(find(&app, &caller, Some(&name)).await?.remove(&name).ok_or_else(missing)?))
}

async fn remove(State(app): State<App>, Key(caller): Key, Path(name): Path<String>) -> Result<StatusCode> {
    app.engine.remove_template(&caller, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}
