//! The record of a sandbox.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    CommandId, Egress, Isolation, Lineage, MemoryImage, Mount, NodeId, Policy, Profile, RecoveredSave,
    RequestKey, SandboxId, SaveSettings, Size, SnapshotId, SubvolumeId, TeamId,
};

const MAX_ANCESTORS: usize = 1000;

pub type Metadata = BTreeMap<String, String>;
pub type Services = BTreeMap<String, Service>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Sandbox {
    pub id: SandboxId,
    pub team: TeamId,
    /// The name of the key that made it.
    pub owner: String,
    pub node: NodeId,
    /// Rises when another node takes the sandbox over.
    pub generation: u32,
    pub name: Option<String>,
    pub template: SubvolumeId,
    pub template_name: String,
    pub source: Option<Source>,
    /// The template's.
    pub profile: Profile,
    /// Whether it has the privileges that Docker needs.
    pub docker: bool,
    #[serde(default)]
    pub isolation: Isolation,
    pub mounts: Vec<Mount>,
    /// While the sandbox is archived, neither this nor its memory need be in the pool.
    pub disk: SubvolumeId,
    /// What the disk came with as a copy, which its quota does not count.
    #[serde(default)]
    pub shared: Size,
    /// Present while the sandbox is hibernated, or was archived from there.
    pub memory: Option<MemoryImage>,
    /// Why a frozen sandbox could not be hibernated.
    pub dump_failure: Option<String>,
    /// Also the intent: it is written before the kernel is changed, and a restarted server completes it.
    pub state: State,
    /// Set for one that ought to be running, as between two nodes or over a reboot. Its node wakes it as soon as it can.
    #[serde(default)]
    pub resumes: bool,
    /// Why the sandbox is in this state.
    pub reason: Reason,
    pub resources: Resources,
    pub deadline: Option<Deadline>,
    pub on_deadline: DeadlineAction,
    pub wake: Wake,
    /// Set for an ephemeral sandbox, which is purged then whatever its state.
    pub expires_at: Option<Timestamp>,
    pub limits: TimeLimits,
    /// Idleness does not put the sandbox to sleep before then.
    pub held_until: Option<Timestamp>,
    /// When it last stopped running. Going from one sleep to a deeper one leaves this as it is.
    pub asleep_since: Option<Timestamp>,
    /// Set for a worker, which goes when this sandbox goes.
    pub parent: Option<SandboxId>,
    pub services: Services,
    pub ingress: Ingress,
    pub egress: Egress,
    pub quarantine: Option<Quarantine>,
    /// The sandboxes whose files it has been given a copy of, the nearest last.
    pub ancestors: Vec<SandboxId>,
    pub saving: SaveSettings,
    /// Set by a reset, until the saves from before it have left the store.
    pub has_stale_saves: bool,
    pub metadata: Metadata,
    /// The environment variables, encrypted under the master key.
    pub sealed_env: String,
    pub token_rotation: u32,
    pub resets: u32,
    pub boots: u32,
    /// Those of its present instance that an event has told of.
    #[serde(default)]
    pub oom_kills: u64,
    #[serde(default)]
    pub lineage: Lineage,
    pub request: Option<RequestKey>,
    /// The last time that processes were lost although nobody had asked for that.
    pub recovery: Option<Recovery>,
    pub told: Told,
    pub created_at: Timestamp,
    pub changed_at: Timestamp,
}

impl Sandbox {
    /// When the server next has to act on the sandbox by itself.
    pub fn due_at(&self) -> Option<Timestamp> {
        match self.state {
            State::Removed { purge_at: at } | State::Purged { forget_at: at } => Some(at),
            _ => [self.deadline_at(), self.expires_at, self.too_old_at(), self.retention_ends_at()]
                .into_iter()
                .flatten()
                .min(),
        }
    }

    /// CRIU cannot dump Docker.
    pub fn can_keep_memory(&self) -> bool {
        !self.docker || self.isolation != Isolation::Container
    }

    pub fn counts_as_running(&self) -> bool {
        self.state == State::Running || self.resumes
    }

    /// While the deadline applies.
    pub fn deadline_at(&self) -> Option<Timestamp> {
        let applies = self.state == State::Running || self.on_deadline == DeadlineAction::Expire;
        self.deadline.filter(|_| applies).map(|deadline| deadline.at)
    }

    /// An expiry that nobody could have renewed in time becomes a deadline, which the next wake sets again.
    pub fn waive_expiry(&mut self) {
        if self.on_deadline == DeadlineAction::Expire
            && self.deadline_at().is_some_and(|at| at <= Timestamp::now())
        {
            self.on_deadline = DeadlineAction::Remove;
        }
    }

    /// Only such a sandbox is saved, and can be brought back after it is removed.
    pub fn is_persistent(&self) -> bool {
        self.expires_at.is_none()
    }

    /// If the sandbox has not run since it was recovered, the report of that stays, and is corrected.
    pub fn lose_memory(&mut self, loss: Recovery) {
        let earlier =
            self.recovery.take().filter(|earlier| self.asleep_since.is_some_and(|since| since <= earlier.at));
        let save =
            earlier.and_then(|earlier| earlier.save).map(|save| RecoveredSave { memory: false, ..save });
        (self.memory, self.recovery) = (None, Some(Recovery { save, ..loss }));
    }

    /// What it counts toward its team's quota of disk.
    pub fn footprint(&self) -> Size {
        Size(self.resources.disk.0 + self.memory.as_ref().map_or(0, |image| image.size.0))
    }

    /// For a copy of it: its own ancestors, or the nearest of very many, and itself.
    pub fn descent(&self) -> Vec<SandboxId> {
        let nearest = &self.ancestors[self.ancestors.len().saturating_sub(MAX_ANCESTORS - 1)..];
        nearest.iter().chain([&self.id]).cloned().collect()
    }

    /// For a copy of it. One that is made from quarantine has no way out, neither by network nor by mount.
    pub fn reach(&self, mounts: &[Mount]) -> (Egress, Vec<Mount>) {
        let is_shut = self.quarantine.is_some();
        let egress = if is_shut {
            Egress { policy: Policy::CLOSED, ..Egress::default() }
        } else {
            self.egress.clone()
        };
        (
            egress,
            mounts
                .iter()
                .map(|mount| Mount { read_only: mount.read_only || is_shut, ..mount.clone() })
                .collect(),
        )
    }

    pub fn too_old_at(&self) -> Option<Timestamp> {
        Some(self.created_at + self.limits.max_age?)
    }

    pub fn retention_ends_at(&self) -> Option<Timestamp> {
        Some(self.asleep_since? + self.limits.retention?)
    }

    pub fn subvolumes(&self) -> Vec<SubvolumeId> {
        let disk = Some(self.disk).filter(|_| !matches!(self.state, State::Purged { .. }));
        disk.into_iter().chain(self.memory.as_ref().map(|image| image.id)).collect()
    }
}

/// Each is off where it is absent.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimeLimits {
    /// The sandbox is paused after this long without activity.
    pub idle: Option<Duration>,
    /// It is removed after sleeping this long.
    pub retention: Option<Duration>,
    /// It is removed this long after it was made.
    pub max_age: Option<Duration>,
}

/// A command that is kept running.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    /// New with each declaration, so that a run of the last one is not taken for a run of this.
    pub revision: CommandId,
    pub argv: Vec<String>,
    pub cwd: Option<String>,
    pub user: Option<String>,
    /// Variables of its own, encrypted under the master key, for the team.
    pub sealed_env: Option<String>,
    /// After a boot, commands and requests wait until this succeeds.
    pub ready: Option<Vec<String>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Running,
    Frozen,
    Hibernated,
    Stopped,
    Archived,
    /// The disk is kept, and the sandbox can be brought back.
    Removed {
        purge_at: Timestamp,
    },
    /// Only the record is left, to tell why the sandbox ended.
    Purged {
        forget_at: Timestamp,
    },
}

impl State {
    pub fn kind(self) -> StateKind {
        match self {
            Self::Running => StateKind::Running,
            Self::Frozen => StateKind::Frozen,
            Self::Hibernated => StateKind::Hibernated,
            Self::Stopped => StateKind::Stopped,
            Self::Archived => StateKind::Archived,
            Self::Removed { .. } => StateKind::Removed,
            Self::Purged { .. } => StateKind::Purged,
        }
    }

    pub fn has_processes(self) -> bool {
        matches!(self, Self::Running | Self::Frozen)
    }

    pub fn is_present(self) -> bool {
        StateKind::PRESENT.contains(&self.kind())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StateKind {
    Running,
    Frozen,
    Hibernated,
    Stopped,
    Archived,
    Removed,
    Purged,
}

impl StateKind {
    pub const ALL: [Self; 7] = [
        Self::Running,
        Self::Frozen,
        Self::Hibernated,
        Self::Stopped,
        Self::Archived,
        Self::Removed,
        Self::Purged,
    ];
    pub const ASLEEP: [Self; 4] = [Self::Frozen, Self::Hibernated, Self::Stopped, Self::Archived];
    pub const PRESENT: [Self; 5] =
        [Self::Running, Self::Frozen, Self::Hibernated, Self::Stopped, Self::Archived];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Frozen => "frozen",
            Self::Hibernated => "hibernated",
            Self::Stopped => "stopped",
            Self::Archived => "archived",
            Self::Removed => "removed",
            Self::Purged => "purged",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Requested,
    /// A call to the sandbox woke it.
    Accessed,
    Deadline,
    /// The deadline passed while the server or its catalog was away, when nobody could have extended it.
    DeadlineDuringOutage,
    Idle,
    /// It had been frozen for the time after which sandboxes are hibernated.
    FrozenLong,
    MemoryPressure,
    /// Another sandbox needed its place.
    HostFull,
    /// Its node or its machine is stopping.
    Drain,
    /// A volume that it mounts is in use on another node.
    Volume,
    /// Another sandbox of its team needed its share of the quota of memory.
    Quota,
    Quarantine,
    /// An egress rule, or the server's own.
    Policy,
    /// The sandbox has reached its own limit.
    MemoryLimit,
    RestoreFailed,
    LifetimeEnded,
    MaxAge,
    ParentEnded,
    RetentionEnded,
    PoolFull,
    HostRebooted,
    GuestDied,
    HostLost,
    /// Another server has recovered from this one's store.
    Superseded,
    AsleepLong,
    /// Something to do with the store, which the event's detail gives.
    Store,
    /// Its processes cannot be put on disk.
    CannotHibernate,
    /// The change before this one could not be carried out, and was taken back.
    Reverted,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    pub cpus: u32,
    pub memory: Size,
    pub disk: Size,
}

/// Applies only while the sandbox runs, unless it is an expiry.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deadline {
    pub at: Timestamp,
    /// The timeout that it was first set to, from which a wake sets it again.
    pub timeout: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeadlineAction {
    Pause(Depth),
    Remove,
    /// Removes it even while it sleeps, and no wake moves the deadline.
    Expire,
}

/// How deep a pause goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Depth {
    Frozen,
    Hibernated,
    Stopped,
    Archived,
}

/// Whether a call to a sleeping sandbox wakes it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wake {
    Never,
    IfMemoryKept,
    Always,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ingress {
    pub public_ports: PublicPorts,
    /// Their servers speak TLS.
    pub https_ports: BTreeSet<u16>,
    /// Whether requests reach servers that listen on loopback only.
    pub loopback_ports: bool,
    /// The Host header that servers see, with `${PORT}` expanded. Without it they see the caller's.
    pub host_header: Option<String>,
}

/// While it lasts the sandbox has no network, and does not wake.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quarantine {
    pub at: Timestamp,
    /// Absent until it has been taken.
    pub snapshot: Option<SnapshotId>,
}

/// The ports that answer without a credential.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PublicPorts {
    All,
    AllBut(BTreeSet<u16>),
    Only(BTreeSet<u16>),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recovery {
    pub at: Timestamp,
    pub reason: Reason,
    pub detail: Option<String>,
    pub save: Option<RecoveredSave>,
    /// Set where a VM has ended with writes that may have been only in its cache.
    #[serde(default)]
    pub is_unflushed: bool,
}

impl Recovery {
    pub fn now(reason: Reason, detail: Option<String>) -> Self {
        Self { at: Timestamp::now(), reason, detail, save: None, is_unflushed: false }
    }
}

/// For whoever works in the sandbox. It has nothing that a read-only key may not see.
impl std::fmt::Display for Recovery {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let cause = match self.reason {
            Reason::HostLost => "its host was lost",
            Reason::HostRebooted => "its host was restarted",
            Reason::RestoreFailed => "its memory could not be restored",
            Reason::Superseded => "another server took its place",
            _ => "its processes died",
        };
        write!(formatter, "It was recovered at {:.0}, after {cause}. ", self.at)?;
        match &self.save {
            Some(save) => write!(formatter, "Files are as of {:.0}; later writes are lost. ", save.at)?,
            None if self.is_unflushed || self.reason == Reason::HostRebooted => {
                formatter.write_str("Its last writes may be lost. ")?
            }
            None => formatter.write_str("Its files were kept. ")?,
        }
        formatter.write_str(match self.save.as_ref().is_some_and(|save| save.memory) {
            true => "Its processes were kept.",
            false => "Its processes are gone, and no command was run again.",
        })
    }
}

/// What a sandbox was asked to be made from, where that was not the name of a template.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Image(String),
    Snapshot(String),
}

/// How far the agent that works in a sandbox has been told of its losses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Told {
    pub boots: u32,
    /// The time of the last recovery.
    pub recovery: Option<Timestamp>,
}
