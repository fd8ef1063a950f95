//! Messages about templates and builds.

use std::collections::BTreeMap;

use hibernal_engine::image;
use hibernal_engine::model::{self, BuildState, Size};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Template {
    pub name: String,
    /// The name alone stands for the tag `default`.
    pub tag: String,
    #[schema(value_type = u64)]
    pub size_bytes: Size,
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    /// Those that its sandboxes start with.
    pub services: Vec<String>,
    pub docker: bool,
    pub created_at: Timestamp,
}

impl From<(model::Tag, model::Template)> for Template {
    fn from((model::Tag { name, tag, .. }, template): (model::Tag, model::Template)) -> Self {
        let model::Defaults { profile: model::Profile { env, user, workdir }, services, docker, .. } =
            template.defaults;
        let services = services.into_keys().collect();
        Self {
            name,
            tag,
            size_bytes: template.size,
            env,
            user,
            workdir,
            services,
            docker,
            created_at: template.created_at,
        }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewTags {
    pub tags: Vec<String>,
}

/// With neither a Dockerfile nor an image, it builds the built-in template of that name.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewBuild {
    /// `name` or `name:tag`.
    pub name: String,
    /// Its text.
    pub dockerfile: Option<String>,
    /// In a registry.
    pub image: Option<String>,
    /// The hash under which the files for COPY were uploaded.
    pub files: Option<String>,
    /// Values for ARG.
    pub args: BTreeMap<String, String>,
    /// The stage that is wanted; the last by default.
    pub target: Option<String>,
    pub no_cache: bool,
    /// Asks registries again what the names in FROM stand for.
    pub pull: bool,
    /// They are used for this build, and not kept.
    pub logins: Vec<Login>,
    /// A shell command that is running already in every new sandbox.
    pub start: Option<String>,
    /// A shell command that succeeds once that one is up.
    pub ready: Option<String>,
    /// This and the next two are the defaults of the template's sandboxes.
    pub cpus: Option<u32>,
    #[schema(value_type = Option<u64>)]
    pub memory_bytes: Option<Size>,
    #[schema(value_type = Option<u64>)]
    pub disk_bytes: Option<Size>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Login {
    /// As the names of its images begin; `docker.io` for Docker Hub.
    pub registry: String,
    pub username: String,
    pub password: String,
}

impl From<Login> for image::Login {
    fn from(Login { registry, username, password }: Login) -> Self {
        Self { registry, username, password }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Build {
    pub id: String,
    pub name: String,
    pub tags: Vec<String>,
    /// `waiting`, `building`, `ready` or `failed`.
    pub state: String,
    /// It names the step, and ends with that step's last output.
    pub error: Option<String>,
    pub created_at: Timestamp,
    pub changed_at: Timestamp,
}

impl From<model::Build> for Build {
    fn from(model::Build { id, name, tags, state, created_at, changed_at, .. }: model::Build) -> Self {
        let (state, error) = match state {
            BuildState::Failed { message, .. } => ("failed".into(), Some(message)),
            other => (super::word(&other), None),
        };
        Self { id: id.to_string(), name, tags, state, error, created_at, changed_at }
    }
}

/// A line of a build's log.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum BuildLine {
    Log { at: Timestamp, step: String, text: String },
    Ended(Build),
}
