//! Messages about sandboxes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use hibernal_engine::model::{
    self, DeadlineAction, Depth, EventKind, PublicPorts, Reason, Size, State, Wake,
};
use hibernal_engine::{Cause, Saving, WantedResources};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Download, Mount, NetworkChange, NewMount, Quarantine, RecoveredSave, Seconds};

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewSandbox {
    /// A template, a snapshot, or `SANDBOX@POINT` with a save or a time; `base` if absent.
    pub template: Option<String>,
    /// Runs dockerd in it, and makes the template `docker` in place of `base`. Only a microvm can then hibernate.
    pub docker: bool,
    /// `container`, `gvisor` or `microvm`. By default a snapshot's, or else the server's.
    #[schema(value_type = Option<String>)]
    pub isolation: Option<model::Isolation>,
    /// Besides those that a snapshot has.
    pub mounts: Vec<NewMount>,
    /// Unique in the team, and usable wherever the id is.
    pub name: Option<String>,
    pub cpus: Option<u32>,
    #[schema(value_type = Option<u64>)]
    pub memory_bytes: Option<Size>,
    #[schema(value_type = Option<u64>)]
    pub disk_bytes: Option<Size>,
    /// Sets a deadline this far ahead. There is none by default.
    pub timeout_seconds: Option<Seconds>,
    pub on_deadline: Option<OnDeadline>,
    /// Whether a command, a file call or a request to a port wakes the sandbox. True by default.
    pub wake_on_access: Option<bool>,
    /// Makes the sandbox ephemeral: it is purged after this long, whatever its state, or as soon as it is removed.
    pub lifetime_seconds: Option<Seconds>,
    /// Pauses the sandbox after this long without activity; 0 for never. One that wakes on access gets the
    /// server's default.
    pub idle_seconds: Option<Seconds>,
    /// Removes the sandbox once it has slept this long.
    pub retention_seconds: Option<Seconds>,
    /// Removes the sandbox this long after it was made.
    pub max_age_seconds: Option<Seconds>,
    /// How often a sandbox that writes is saved.
    pub save_interval_seconds: Option<Seconds>,
    /// The sandbox is held while its oldest unsaved write is older than this; 0 for never.
    pub max_lag_seconds: Option<Seconds>,
    /// Absolute paths that are kept out of saves and exports.
    #[schema(value_type = Vec<String>)]
    pub leave_out: BTreeSet<PathBuf>,
    pub worker: Option<Worker>,
    /// False cuts the sandbox off from the internet, DNS included.
    pub outbound: Option<bool>,
    /// What it leaves out comes from the snapshot or the parent. Without either, all that is public is allowed.
    pub network: NetworkChange,
    /// The ports whose servers speak TLS.
    pub https_ports: BTreeSet<u16>,
    /// The ports that answer without a credential.
    pub public_ports: BTreeSet<u16>,
    pub metadata: BTreeMap<String, String>,
    /// Variables for every command. They are stored encrypted and never shown.
    pub env: BTreeMap<String, String>,
}

/// Makes a sandbox ephemeral, for an hour unless it is given a lifetime, and ends it with its parent.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Worker {
    pub parent: String,
    /// Gives it the parent's variables, secrets and header rules. Without this it gets no memory either, since that may hold them.
    #[serde(default)]
    pub inherit_secrets: bool,
}

impl From<Worker> for hibernal_engine::Worker {
    fn from(Worker { parent, inherit_secrets }: Worker) -> Self {
        Self { parent, inherit_secrets }
    }
}

/// What is absent stays as it is, and 0 turns a limit off.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub idle_seconds: Option<Seconds>,
    pub retention_seconds: Option<Seconds>,
    pub max_age_seconds: Option<Seconds>,
    pub wake_on_access: Option<bool>,
    /// How often a sandbox that writes is saved.
    pub save_interval_seconds: Option<Seconds>,
    /// The sandbox is held while its oldest unsaved write is older than this; 0 for never.
    pub max_lag_seconds: Option<Seconds>,
    /// In place of those that it has.
    #[schema(value_type = Option<Vec<String>>)]
    pub leave_out: Option<BTreeSet<PathBuf>>,
    /// Merged with what it has. `null` removes a key.
    pub metadata: Option<BTreeMap<String, Option<String>>>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Hold {
    /// From now, in place of any earlier hold. 0 ends it.
    pub seconds: Seconds,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Awake {
    /// What is going on, or else what happened last: `command`, `request`, `network`, `cpu`, `hold` or `woke`.
    #[schema(value_type = String)]
    pub because: Cause,
    /// When it goes to sleep if nothing more happens. Null during a command or a request, or if it never does.
    pub until: Option<Timestamp>,
}

/// What happens at the deadline. The default is `pause`.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnDeadline {
    /// Keeps the processes.
    Pause,
    /// Keeps only the files.
    Stop,
    Remove,
}

impl From<OnDeadline> for DeadlineAction {
    fn from(action: OnDeadline) -> Self {
        match action {
            OnDeadline::Pause => Self::Pause(Depth::Frozen),
            OnDeadline::Stop => Self::Pause(Depth::Stopped),
            OnDeadline::Remove => Self::Remove,
        }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Sandbox {
    pub id: String,
    pub name: Option<String>,
    /// `running`, `frozen`, `hibernated`, `stopped`, `archived`, `removed` or `purged`.
    pub state: String,
    /// Why the sandbox is in that state: `requested`, `accessed`, `deadline`, `deadline_during_outage`,
    /// `idle`, `frozen_long`, `memory_pressure`, `restore_failed`, `lifetime_ended`, `max_age`, `parent_ended`,
    /// `retention_ended`, `pool_full`, `host_rebooted`, `guest_died`, `host_lost`, `superseded`, `asleep_long`,
    /// `cannot_hibernate`, `host_full`, `drain`, `quarantine`, `policy` or `reverted`.
    #[schema(value_type = String)]
    pub reason: Reason,
    pub template: String,
    pub docker: bool,
    /// `container`, `gvisor` or `microvm`.
    #[serde(default)]
    #[schema(value_type = String)]
    pub isolation: model::Isolation,
    pub mounts: Vec<Mount>,
    pub team: String,
    /// The name of the key that made it.
    pub owner: String,
    pub node: String,
    pub generation: u32,
    pub cpus: u32,
    #[schema(value_type = u64)]
    pub memory_bytes: Size,
    #[schema(value_type = u64)]
    pub disk_bytes: Size,
    /// Only where one sandbox is asked for.
    #[schema(value_type = Option<u64>)]
    pub disk_used_bytes: Option<Size>,
    /// Applies only while the sandbox runs.
    pub deadline: Option<Timestamp>,
    pub on_deadline: OnDeadline,
    pub wake_on_access: bool,
    pub idle_seconds: Option<Seconds>,
    pub retention_seconds: Option<Seconds>,
    pub max_age_seconds: Option<Seconds>,
    /// Why a running sandbox is awake. Only where one sandbox is asked for.
    pub awake: Option<Awake>,
    /// Set while the sandbox is hibernated, or archived with its memory.
    #[schema(value_type = Option<u64>)]
    pub memory_image_bytes: Option<Size>,
    /// Why a frozen sandbox could not be hibernated.
    pub dump_failure: Option<String>,
    /// Set for a worker.
    pub parent: Option<String>,
    /// When an ephemeral sandbox will be purged.
    pub expires_at: Option<Timestamp>,
    /// Until when a removed sandbox can be brought back.
    pub purge_at: Option<Timestamp>,
    /// False if its policy allows nothing at all.
    pub outbound: bool,
    pub quarantine: Option<Quarantine>,
    /// Null if all ports are public.
    pub public_ports: Option<BTreeSet<u16>>,
    /// The exceptions, where all are public.
    pub private_ports: BTreeSet<u16>,
    pub metadata: BTreeMap<String, String>,
    /// How often the sandbox has started without its processes, the first time included.
    pub boots: u32,
    /// When the disk was last saved to a store. Null without one.
    pub saved_at: Option<Timestamp>,
    /// The age of the oldest write that is not in the store. Null without one.
    pub save_lag_seconds: Option<Seconds>,
    /// Why saves are failing.
    pub save_failure: Option<String>,
    /// Whether the sandbox stands still until the store catches up.
    pub held: bool,
    /// Set while an archived sandbox is being fetched.
    pub download: Option<Download>,
    /// This and the next are null where the server's applies.
    pub save_interval_seconds: Option<Seconds>,
    pub max_lag_seconds: Option<Seconds>,
    #[schema(value_type = Vec<String>)]
    pub leave_out: BTreeSet<PathBuf>,
    pub recovery: Option<Recovery>,
    pub created_at: Timestamp,
    /// When the state last changed.
    pub changed_at: Timestamp,
}

/// The last time that the sandbox lost its processes although nobody had asked for that.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Recovery {
    pub at: Timestamp,
    #[schema(value_type = String)]
    pub reason: Reason,
    pub detail: Option<String>,
    /// Set if the sandbox came back from the store.
    pub save: Option<RecoveredSave>,
}

impl Sandbox {
    pub(crate) fn of(record: &model::Sandbox, saving: Option<Saving>) -> Self {
        let lag = saving.as_ref().and_then(|saving| saving.lag).map(Seconds);
        let Saving { last, failure, is_held, download, .. } = saving.unwrap_or_default();
        Self {
            id: record.id.to_string(),
            name: record.name.clone(),
            state: record.state.kind().as_str().into(),
            reason: record.reason,
            template: record.template_name.clone(),
            docker: record.docker,
            isolation: record.isolation,
            mounts: record.mounts.iter().cloned().map(Into::into).collect(),
            team: record.team.to_string(),
            owner: record.owner.clone(),
            node: record.node.to_string(),
            generation: record.generation,
            cpus: record.resources.cpus,
            memory_bytes: record.resources.memory,
            disk_bytes: record.resources.disk,
            disk_used_bytes: None,
            deadline: record.deadline_at(),
            on_deadline: match record.on_deadline {
                DeadlineAction::Pause(Depth::Stopped) => OnDeadline::Stop,
                DeadlineAction::Pause(_) => OnDeadline::Pause,
                DeadlineAction::Remove | DeadlineAction::Expire => OnDeadline::Remove,
            },
            wake_on_access: record.wake != Wake::Never,
            idle_seconds: record.limits.idle.map(Seconds),
            retention_seconds: record.limits.retention.map(Seconds),
            max_age_seconds: record.limits.max_age.map(Seconds),
            awake: None,
            memory_image_bytes: record.memory.as_ref().map(|image| image.size),
            dump_failure: record.dump_failure.clone(),
            parent: record.parent.as_ref().map(ToString::to_string),
            expires_at: record.expires_at,
            purge_at: if let State::Removed { purge_at } = record.state { Some(purge_at) } else { None },
            outbound: !record.egress.policy.is_closed(),
            quarantine: record.quarantine.clone().map(Into::into),
            private_ports: match &record.ingress.public_ports {
                PublicPorts::AllBut(ports) => ports.clone(),
                _ => BTreeSet::new(),
            },
            public_ports: match &record.ingress.public_ports {
                PublicPorts::All | PublicPorts::AllBut(_) => None,
                PublicPorts::Only(ports) => Some(ports.clone()),
            },
            metadata: record.metadata.clone(),
            boots: record.boots,
            saved_at: last.map(|save| save.at),
            save_lag_seconds: lag,
            save_failure: failure,
            held: is_held,
            download: download.map(|(done_bytes, total_bytes)| Download { done_bytes, total_bytes }),
            save_interval_seconds: record.saving.interval.map(Seconds),
            max_lag_seconds: record.saving.max_lag.map(Seconds),
            leave_out: record.saving.leave_out.clone(),
            recovery: record.recovery.clone().map(|model::Recovery { at, reason, detail, save, .. }| {
                Recovery { at, reason, detail, save: save.map(Into::into) }
            }),
            created_at: record.created_at,
            changed_at: record.changed_at,
        }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SandboxPage {
    pub sandboxes: Vec<Sandbox>,
    /// Pass it as `after` for the next page. Null on the last.
    pub next: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Pause {
    /// `frozen` (the default) keeps the processes in RAM and `hibernated` on disk; `stopped` keeps only the files.
    /// `archived` hibernates the sandbox, and then leaves it in the store alone.
    #[schema(value_type = Option<String>)]
    pub to: Option<Depth>,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Resume {
    /// For a sandbox that has a deadline, how far ahead it should be at least.
    pub timeout_seconds: Option<Seconds>,
    /// Boots from the disk even though the processes were kept.
    pub discard_memory: bool,
}

/// What is absent stays as it is.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Resize {
    pub cpus: Option<u32>,
    #[schema(value_type = Option<u64>)]
    pub memory_bytes: Option<Size>,
    #[schema(value_type = Option<u64>)]
    pub disk_bytes: Option<Size>,
}

impl From<Resize> for WantedResources {
    fn from(Resize { cpus, memory_bytes: memory, disk_bytes: disk }: Resize) -> Self {
        Self { cpus, memory, disk }
    }
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Deadline {
    /// From now. Null clears the deadline.
    pub timeout_seconds: Option<Seconds>,
    pub on_deadline: Option<OnDeadline>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Port {
    pub port: u16,
    pub public: bool,
    pub url: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewLink {
    pub expires_after_seconds: Seconds,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Link {
    /// A browser that opens it gets a cookie for the port.
    pub url: String,
    /// For the header `Hibernal-Port-Token`, or the parameter `hibernal_token`.
    pub token: String,
    pub expires_at: Timestamp,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Event {
    /// Rises with each event. It skips numbers at a recovery.
    pub sequence: u32,
    pub at: Timestamp,
    /// `created`, `frozen`, `thawed`, `hibernated`, `restored`, `dump_failed`, `stopped`, `booted`, `archived`,
    /// `downloaded`, `recovered`, `superseded`, `saves_behind`, `saves_caught_up`, `out_of_memory`, `resized`,
    /// `mount_failed`, `snapshotted`, `rolled_back`, `reset`, `removed`, `undeleted`, `purged`, `egress_changed`,
    /// `egress_denied`, `port_published`, `port_unpublished`, `link_created`, `tokens_rotated`, `quarantined` or
    /// `released`. A team's are `team_created`, `team_changed`, `team_removed`, `key_created`, `key_revoked`,
    /// `secret_set`, `secret_removed`, `bulk_paused`, `bulk_removed`, `store_repaired` and `store_recovered`.
    #[schema(value_type = String)]
    pub kind: EventKind,
    #[schema(value_type = String)]
    pub reason: Reason,
    pub detail: Option<String>,
    /// Who asked. Null where the server acted by itself.
    pub by: Option<String>,
}

impl From<(u32, model::Event)> for Event {
    fn from((sequence, model::Event { at, kind, reason, detail, by }): (u32, model::Event)) -> Self {
        Self { sequence, at, kind, reason, detail, by }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Sample {
    pub at: Timestamp,
    /// Of all the sandbox's CPUs together.
    pub cpu_percent: f32,
    #[schema(value_type = u64)]
    pub memory_used_bytes: Size,
    #[schema(value_type = u64)]
    pub memory_cache_bytes: Size,
    #[schema(value_type = u64)]
    pub disk_used_bytes: Size,
    /// Null for a sandbox that is not saved.
    pub save_lag_seconds: Option<Seconds>,
}

impl From<hibernal_engine::Sample> for Sample {
    fn from(sample: hibernal_engine::Sample) -> Self {
        Self {
            at: sample.at,
            cpu_percent: sample.cpu_percent,
            memory_used_bytes: sample.memory_used,
            memory_cache_bytes: sample.memory_cache,
            disk_used_bytes: sample.disk_used,
            save_lag_seconds: sample.save_lag.map(Seconds),
        }
    }
}
