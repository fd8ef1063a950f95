//! The records of templates, their names and their builds.

use hibernal_protocol::Env;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{BuildId, NodeId, Services, Size, SubvolumeId, TeamId};

pub const DEFAULT_TAG: &str = "default";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Template {
    pub id: SubvolumeId,
    pub team: TeamId,
    /// The one that it was made under. Its tags decide how it is found.
    pub name: String,
    pub size: Size,
    pub defaults: Defaults,
    /// Equal for two templates only if a build gave them the same files and defaults.
    pub recipe: Option<String>,
    pub created_at: Timestamp,
}

/// What the sandboxes of a template get unless they ask otherwise.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Defaults {
    pub profile: Profile,
    pub services: Services,
    pub docker: bool,
    pub cpus: Option<u32>,
    pub memory: Option<Size>,
    pub disk: Option<Size>,
}

/// An image's ENV, USER and WORKDIR.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    pub env: Env,
    pub user: Option<String>,
    pub workdir: Option<String>,
}

/// Makes `name:tag` stand for a template.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Tag {
    pub team: TeamId,
    pub name: String,
    pub tag: String,
    pub template: SubvolumeId,
    pub build: BuildId,
    pub created_at: Timestamp,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Build {
    pub id: BuildId,
    pub team: TeamId,
    /// Where it runs.
    pub node: Option<NodeId>,
    pub name: String,
    pub tags: Vec<String>,
    pub cpus: Option<u32>,
    pub memory: Option<Size>,
    pub disk: Option<Size>,
    pub state: BuildState,
    /// What the API that has asked for it shows of that request.
    pub description: serde_json::Value,
    pub created_at: Timestamp,
    pub changed_at: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BuildState {
    /// For its files and steps.
    Waiting,
    Building,
    Ready,
    Failed {
        step: Option<String>,
        message: String,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LogLine {
    pub at: Timestamp,
    pub step: String,
    pub text: String,
}
