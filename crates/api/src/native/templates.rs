//! Templates and their builds.

use axum::Json;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::response::Response;
use futures_util::{TryStreamExt, stream};
use hibernal_engine::WantedResources;
use hibernal_engine::image::{Recipe, Start, dockerfile};
use hibernal_engine::model::BuildState;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::wire::{Build, BuildLine, NewBuild, NewTags, Template};
use super::{LINES, lines};
use crate::access::{Key, LOOK};
use crate::extract::{Input, Query};
use crate::refusal::{Refusal, Result};
use crate::{App, body};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_templates))
        .routes(routes!(import_template, remove_template))
        .routes(routes!(tag_template))
        .routes(routes!(start_build, list_builds))
        .routes(routes!(get_build, cancel_build))
        .routes(routes!(follow_build))
        .routes(routes!(find_build_files, upload_build_files))
        .routes(routes!(prune_cache))
}

/// List templates, once for each tag
#[utoipa::path(get, path = "/api/templates", responses((status = OK, body = [Template])))]
async fn list_templates(State(app): State<App>, Key(caller): Key<LOOK>) -> Result<Json<Vec<Template>>> {
    Ok(Json(app.engine.tags(&caller, None).await?.into_iter().map(Template::from).collect()))
}

/// Make or replace a template from a tar
///
/// The name may end in `:tag`. The body is a tar of a root directory or of an OCI layout, or what `docker save` writes:
/// plain, gzip, xz or zstd. Existing sandboxes keep the old template.
#[utoipa::path(put, path = "/api/templates/{name}", request_body(content_type = "application/x-tar"), responses((status = OK, body = Template)))]
async fn import_template(
    State(app): State<App>,
    Key(caller): Key,
    Path(name): Path<String>,
    request: Request,
) -> Result<Json<Template>> {
    Ok(Json(app.engine.import_template(&caller, &name, body::archive(request)?).await?.into()))
}

/// Remove a template with all its tags, or with `name:tag` that one
///
/// Its files are kept for as long as sandboxes use them.
#[utoipa::path(delete, path = "/api/templates/{name}", responses((status = NO_CONTENT)))]
async fn remove_template(
    State(app): State<App>,
    Key(caller): Key,
    Path(name): Path<String>,
) -> Result<StatusCode> {
    app.engine.remove_template(&caller, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Give further tags to what `name[:tag]` stands for
#[utoipa::path(post, path = "/api/templates/{name}/tags", request_body = NewTags, responses((status = NO_CONTENT)))]
async fn tag_template(
    State(app): State<App>,
    Key(caller): Key,
    Path(name): Path<String>,
    Input(request): Input<NewTags>,
) -> Result<StatusCode> {
    app.engine.tag_template(&caller, &name, &request.tags).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// `None` for a built-in template.
fn translate(request: NewBuild) -> Result<Option<Recipe>> {
    let NewBuild { start, ready, .. } = request;
    let recipe = match (request.dockerfile, request.image) {
        (Some(_), Some(_)) => return Err(Refusal::invalid("give a dockerfile or an image, and not both")),
        (None, Some(image)) => Recipe::of_image(image),
        (Some(text), None) => dockerfile::parse(&text, request.files.as_deref(), request.target.as_deref())
            .map_err(|error| Refusal::invalid(format!("{error:#}")))?,
        (None, None) if hibernal_engine::is_built_in(&request.name) && start.is_none() && ready.is_none() => {
            return Ok(None);
        }
        (None, None) => {
            return Err(Refusal::invalid(
                "give a dockerfile or an image, or only the name of a built-in template",
            ));
        }
    };
    Ok(Some(Recipe {
        given: request.args,
        logins: request.logins.into_iter().map(Into::into).collect(),
        no_cache: request.no_cache,
        pull: recipe.pull || request.pull,
        start: (start.is_some() || ready.is_some()).then_some(Start { command: start, ready }),
        ..recipe
    }))
}

/// Start to build a template
///
/// The build goes on whether or not anybody follows its log. Only one that succeeds replaces a template.
#[utoipa::path(post, path = "/api/builds", request_body = NewBuild, responses((status = ACCEPTED, body = Build)))]
async fn start_build(
    State(app): State<App>,
    Key(caller): Key,
    Input(request): Input<NewBuild>,
) -> Result<(StatusCode, Json<Build>)> {
    let resources =
        WantedResources { cpus: request.cpus, memory: request.memory_bytes, disk: request.disk_bytes };
    let (name, no_cache, recipe) = (request.name.clone(), request.no_cache, translate(request)?);
    let id = app.engine.request_build(&caller, &name, Vec::new(), resources).await?.id;
    let build = match recipe {
        Some(recipe) => app.engine.start_build(&caller, id.as_str(), recipe).await?,
        None => app.engine.start_built_in(&caller, id.as_str(), no_cache).await?,
    };
    Ok((StatusCode::ACCEPTED, Json(build.into())))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Listing {
    /// Only those of this template.
    name: Option<String>,
}

/// List the last 1000 builds, newest first
#[utoipa::path(get, path = "/api/builds", params(Listing), responses((status = OK, body = [Build])))]
async fn list_builds(
    State(app): State<App>,
    Key(caller): Key<LOOK>,
    Query(query): Query<Listing>,
) -> Result<Json<Vec<Build>>> {
    Ok(Json(app.engine.builds(&caller, query.name.as_deref()).await?.into_iter().map(Build::from).collect()))
}

/// Describe a build
#[utoipa::path(get, path = "/api/builds/{build}", responses((status = OK, body = Build)))]
async fn get_build(
    State(app): State<App>,
    Key(caller): Key<LOOK>,
    Path(build): Path<String>,
) -> Result<Json<Build>> {
    Ok(Json(app.engine.build(&caller, &build).await?.into()))
}

/// Cancel a build, if it is running
#[utoipa::path(delete, path = "/api/builds/{build}", responses((status = OK, body = Build)))]
async fn cancel_build(
    State(app): State<App>,
    Key(caller): Key,
    Path(build): Path<String>,
) -> Result<Json<Build>> {
    Ok(Json(app.engine.cancel_build(&caller, &build).await?.into()))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Place {
    /// How many lines to leave out.
    #[serde(default)]
    offset: usize,
}

/// Follow a build's log to its end
#[utoipa::path(get, path = "/api/builds/{build}/log", params(Place), responses((status = OK, content_type = LINES, body = BuildLine)))]
async fn follow_build(
    State(app): State<App>,
    Key(caller): Key,
    Path(build): Path<String>,
    Query(place): Query<Place>,
) -> Result<Response> {
    app.engine.build(&caller, &build).await?;
    let batches = app.engine.follow_build(caller, build, place.offset).map_ok(|(build, log)| {
        let log =
            log.into_iter().map(|line| BuildLine::Log { at: line.at, step: line.step, text: line.text });
        stream::iter(
            log.chain((build.state != BuildState::Building).then(|| BuildLine::Ended(build.into()))).map(Ok),
        )
    });
    Ok(lines(batches.try_flatten()))
}

/// Find out whether files for a build are on the server
#[utoipa::path(get, path = "/api/build-files/{hash}", responses((status = OK, body = bool, content_type = "application/json")))]
async fn find_build_files(
    State(app): State<App>,
    Key(caller): Key,
    Path(hash): Path<String>,
) -> Result<Json<bool>> {
    Ok(Json(app.engine.has_build_files(&caller, &hash).await?))
}

/// Upload the files that a build copies from
///
/// The body is a tar. The hash is any text that changes whenever they do.
#[utoipa::path(put, path = "/api/build-files/{hash}", request_body(content_type = "application/x-tar"), responses((status = NO_CONTENT)))]
async fn upload_build_files(
    State(app): State<App>,
    Key(caller): Key,
    Path(hash): Path<String>,
    request: Request,
) -> Result<StatusCode> {
    app.engine.put_build_files(&caller.team, &hash, body::archive(request)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Empty the cache of layers, steps and files
#[utoipa::path(delete, path = "/api/build-cache", responses((status = NO_CONTENT)))]
async fn prune_cache(State(app): State<App>, Key(caller): Key) -> Result<StatusCode> {
    app.engine.prune(&caller).await?;
    Ok(StatusCode::NO_CONTENT)
}
