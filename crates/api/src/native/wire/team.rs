//! Messages about teams and their keys.

use std::collections::BTreeMap;
use std::time::Duration;

use hibernal_engine::model::{self, Depth, Size};
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

use super::{Problem, Seconds};

/// Absent leaves a limit as it is, and null turns it off.
pub type Limit<T> = Option<Option<T>>;

fn present<'de, T: Deserialize<'de>, D: Deserializer<'de>>(from: D) -> Result<Limit<T>, D::Error> {
    Option::deserialize(from).map(Some)
}

macro_rules! limits {
    ($(#[$doc:meta])* $name:ident for $model:ty { $($(#[$own:meta])* $field:ident: $kind:ty = $target:ident,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Default, Clone, Copy, Serialize, Deserialize, ToSchema)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name {$(
            $(#[$own])*
            #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
            pub $field: Option<Option<$kind>>,
        )*}

        impl $name {
            fn of(model: $model) -> Self {
                Self { $($field: Some(model.$target.map(Into::into)),)* }
            }

            fn apply(self, model: &mut $model) {
                $(model.$target = self.$field.map_or(model.$target, |limit| limit.map(Into::into));)*
            }
        }
    };
}

limits! {
    /// Null is unlimited. In a change, what is absent stays as it is.
    TeamQuota for model::Quota {
        /// Those that are not removed.
        sandboxes: u64 = sandboxes,
        running: u64 = running,
        /// This and the memory are the limits of the sandboxes that run, added up.
        cpus: u64 = cpus,
        #[schema(value_type = Option<u64>)]
        memory_bytes: Size = memory,
        /// The caps of disks and volumes, and what memory images, snapshots and templates take.
        #[schema(value_type = Option<u64>)]
        disk_bytes: Size = disk,
        requests_per_second: u64 = requests_per_second,
    }
}

limits! {
    /// Null is none. In a change, what is absent stays as it is.
    TimeLimits for model::TimeLimits {
        idle_seconds: Seconds = idle,
        retention_seconds: Seconds = retention,
        max_age_seconds: Seconds = max_age,
    }
}

impl From<Duration> for Seconds {
    fn from(duration: Duration) -> Self {
        Self(duration)
    }
}

/// It applies to what is made, woken or changed from then on.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TeamSettings {
    /// Only an admin of the default team can change it.
    pub quota: TeamQuota,
    /// For a sandbox that asks for none.
    pub defaults: TimeLimits,
    /// No sandbox can ask for longer, nor turn one of these off.
    pub ceilings: TimeLimits,
}

impl TeamSettings {
    pub(crate) fn apply(self, settings: &mut hibernal_engine::TeamSettings) {
        self.quota.apply(&mut settings.quota);
        self.defaults.apply(&mut settings.defaults);
        self.ceilings.apply(&mut settings.ceilings);
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewTeam {
    /// Lower-case letters, digits and hyphens. It can never be given to another.
    pub name: String,
    /// Templates of the default team, of which the new one gets copies.
    #[serde(default)]
    pub templates: Vec<String>,
    #[serde(default)]
    pub settings: TeamSettings,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Team {
    pub name: String,
    pub quota: TeamQuota,
    pub defaults: TimeLimits,
    pub ceilings: TimeLimits,
    pub usage: TeamUsage,
    pub created_at: Timestamp,
    /// Its first admin key, only when it is made.
    pub key: Option<String>,
}

/// What counts against the quota.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct TeamUsage {
    pub sandboxes: u64,
    pub running: u64,
    pub cpus: u64,
    #[schema(value_type = u64)]
    pub memory_bytes: Size,
    #[schema(value_type = u64)]
    pub disk_bytes: Size,
}

impl Team {
    pub(crate) fn of(team: &model::Team, usage: hibernal_engine::Usage) -> Self {
        let hibernal_engine::Usage { sandboxes, running, cpus, memory, disk } = usage;
        Self {
            name: team.id.to_string(),
            quota: TeamQuota::of(team.quota),
            defaults: TimeLimits::of(team.defaults),
            ceilings: TimeLimits::of(team.ceilings),
            usage: TeamUsage { sandboxes, running, cpus, memory_bytes: memory, disk_bytes: disk },
            created_at: team.created_at,
            key: None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// All that a member may, and the team's keys and settings.
    Admin,
    Member,
    /// Records, and no contents or tokens.
    ReadOnly,
    /// Commands, files and ports of one sandbox, and pausing and resuming it.
    Sandbox,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewKey {
    /// Events and owners show it. It is unique among the team's valid keys.
    pub name: Option<String>,
    /// `member` by default, or `sandbox` if one is named.
    pub role: Option<Role>,
    /// Such a key needs an expiry, and also ends with the key that makes it.
    pub sandbox: Option<String>,
    /// No key lasts longer than the one that makes it.
    pub expires_after_seconds: Option<Seconds>,
    /// For an admin of the default team, another team.
    pub team: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ApiKey {
    pub id: String,
    pub name: String,
    pub role: Role,
    pub sandbox: Option<String>,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    pub revoked_at: Option<Timestamp>,
    /// The key itself, only when it is made.
    pub key: Option<String>,
}

impl From<model::ApiKey> for ApiKey {
    fn from(model::ApiKey { id, name, role, created_at, expires_at, revoked_at, .. }: model::ApiKey) -> Self {
        let (role, sandbox) = match role {
            model::Role::Admin => (Role::Admin, None),
            model::Role::Member => (Role::Member, None),
            model::Role::ReadOnly => (Role::ReadOnly, None),
            model::Role::Sandbox(id) => (Role::Sandbox, Some(id.to_string())),
        };
        Self { id: id.to_string(), name, role, sandbox, created_at, expires_at, revoked_at, key: None }
    }
}

/// A sandbox has to match all that is given.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Selection {
    pub metadata: BTreeMap<String, String>,
    pub older_than_seconds: Option<Seconds>,
    /// Needed to select every sandbox of the team.
    pub all: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BulkPause {
    pub select: Selection,
    /// As for one sandbox.
    #[schema(value_type = Option<String>)]
    pub to: Option<Depth>,
    /// Only lists them.
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BulkRemoval {
    pub select: Selection,
    #[serde(default)]
    pub purge: bool,
    /// Only lists them.
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Selected {
    pub id: String,
    pub name: Option<String>,
    /// Set if it failed for this one.
    pub error: Option<Problem>,
}
