//! Messages about saves and the store.

use std::path::PathBuf;

use hibernal_engine::model::{self, Size};
use hibernal_engine::{SaveId, Standing};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Seconds;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Save {
    /// Usable wherever a snapshot of the sandbox is.
    pub id: String,
    /// The instant that it shows.
    pub at: Timestamp,
}

impl From<SaveId> for Save {
    fn from(save: SaveId) -> Self {
        Self { id: save.to_string(), at: save.at }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Download {
    pub done_bytes: u64,
    pub total_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RecoveredSave {
    pub id: String,
    pub at: Timestamp,
    /// Whether the processes came back too.
    pub memory: bool,
    /// Those that were running. Without memory they are gone, and none is started again.
    pub commands: Vec<RecoveredCommand>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RecoveredCommand {
    pub id: String,
    pub argv: Vec<String>,
    pub service: Option<String>,
    pub started_at: Timestamp,
}

impl From<model::RecoveredSave> for RecoveredSave {
    fn from(model::RecoveredSave { id, at, memory, commands }: model::RecoveredSave) -> Self {
        let command = |model::Command { id, argv, service, started_at, .. }| RecoveredCommand {
            id: id.to_string(),
            argv,
            service,
            started_at,
        };
        Self { id, at, memory, commands: commands.into_iter().map(command).collect() }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct StoreStatus {
    pub url: String,
    /// `owner`; `unknown` until the store has answered; `foreign` if it is another installation's; or `fenced` once
    /// another server has taken it over. Only an owner saves.
    pub standing: String,
    pub generation: Option<u32>,
    /// How many sandboxes, snapshots, volumes and teams have changes that are not in the store.
    pub unsaved: usize,
    pub greatest_lag_seconds: Seconds,
    /// What is wrong, if anything.
    pub problem: Option<String>,
}

impl From<hibernal_engine::StoreStatus> for StoreStatus {
    fn from(status: hibernal_engine::StoreStatus) -> Self {
        let (standing, generation) = match status.standing {
            Standing::Owner(generation) => ("owner", Some(generation)),
            Standing::Unknown(_) => ("unknown", None),
            Standing::Foreign => ("foreign", None),
            Standing::Fenced(_) => ("fenced", None),
        };
        Self {
            url: status.url,
            standing: standing.into(),
            generation,
            unsaved: status.unsaved,
            greatest_lag_seconds: Seconds(status.greatest_lag),
            problem: status.standing.problem().or(status.failure),
        }
    }
}

/// A line of the answer to a request that takes long. The work goes on if the caller hangs up.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Work<R> {
    /// The total may still grow, and is 0 where it is not known.
    Progress {
        done: u64,
        total: u64,
    },
    Done {
        report: R,
    },
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Recover {
    /// Restores everything and throws it away, without writing to the store or fencing anyone.
    pub rehearse: bool,
    /// Fetches every sandbox now, and not on first use.
    pub prefetch: bool,
    /// The text of the lost server's `master.key`.
    pub master_key: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Recovered {
    pub sandboxes: Vec<RecoveredSandbox>,
    pub snapshots: usize,
    pub templates: usize,
    pub volumes: usize,
    /// Without it, sandboxes have new tokens and no variables.
    pub has_master_key: bool,
    /// What could not be recovered, or not from its newest save.
    pub problems: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RecoveredSandbox {
    pub id: String,
    pub name: Option<String>,
    pub save: RecoveredSave,
}

impl From<hibernal_engine::Recovered> for Recovered {
    fn from(report: hibernal_engine::Recovered) -> Self {
        let hibernal_engine::Recovered { sandboxes, snapshots, templates, volumes, has_master_key, problems } =
            report;
        let sandbox = |hibernal_engine::RecoveredSandbox { id, name, save }| RecoveredSandbox {
            id: id.to_string(),
            name,
            save: save.into(),
        };
        Self {
            sandboxes: sandboxes.into_iter().map(sandbox).collect(),
            snapshots,
            templates,
            volumes,
            has_master_key,
            problems,
        }
    }
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Verify {
    /// Saves afresh what the pool still has, and deletes the damaged saves of whatever then has an intact newest one.
    pub repair: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Verified {
    /// How many were read.
    pub saves: usize,
    pub damaged: Vec<Damaged>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Damaged {
    /// `sandbox`, `snapshot`, `volume`, `team` for templates and keys, or `operations` for a sandbox's log of those.
    pub kind: String,
    pub id: String,
    /// Newest first.
    pub saves: Vec<DamagedSave>,
    pub newest_intact: Option<Save>,
    pub repaired: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct DamagedSave {
    pub id: String,
    /// It names the object.
    pub problem: String,
}

impl From<hibernal_engine::Verified> for Verified {
    fn from(report: hibernal_engine::Verified) -> Self {
        let damaged = report.damaged.into_iter().map(|found| Damaged {
            kind: found.kind.into(),
            id: found.id,
            saves: found
                .saves
                .into_iter()
                .map(|(id, problem)| DamagedSave { id: id.to_string(), problem })
                .collect(),
            newest_intact: found.newest_intact.map(Into::into),
            repaired: found.is_repaired,
        });
        Self { saves: report.saves, damaged: damaged.collect() }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Collected {
    pub saves_kept: usize,
    pub saves_thinned: usize,
    pub in_use_bytes: u64,
    /// They go with the first collection after the grace period.
    pub condemned_bytes: u64,
    pub deleted_bytes: u64,
    /// Copied out of packs that were small or mostly unused.
    pub moved_bytes: u64,
}

impl From<hibernal_engine::Collected> for Collected {
    fn from(report: hibernal_engine::Collected) -> Self {
        Self {
            saves_kept: report.saves_kept,
            saves_thinned: report.saves_thinned,
            in_use_bytes: report.bytes_in_use,
            condemned_bytes: report.bytes_condemned,
            deleted_bytes: report.bytes_deleted,
            moved_bytes: report.bytes_moved,
        }
    }
}

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Import {
    pub name: Option<String>,
    /// What the files are laid over; `base` if absent. An export of a whole root needs none.
    pub template: Option<String>,
    /// Puts a plain tar's files in this directory, and gives them its owner.
    #[param(value_type = Option<String>)]
    pub into: Option<PathBuf>,
    /// Takes a plain tar as the whole root directory.
    pub root: bool,
    #[param(value_type = Option<u64>)]
    pub disk_bytes: Option<Size>,
}
