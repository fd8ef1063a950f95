//! The record of a sandbox.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{NodeId, SandboxId, Size, SubvolumeId, TeamId};

pub type Metadata = BTreeMap<String, String>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Sandbox {
    pub id: SandboxId,
    pub team: TeamId,
    pub node: NodeId,
    /// Rises when another node takes the sandbox over.
    pub generation: u32,
    pub name: Option<String>,
    pub template: SubvolumeId,
    pub template_name: String,
    pub disk: SubvolumeId,
    /// Also the intent: it is written before the kernel is changed, and a restarted server completes it.
    pub state: State,
    /// Why the sandbox is in this state.
    pub reason: Reason,
    pub resources: Resources,
    pub deadline: Option<Deadline>,
    pub on_deadline: DeadlineAction,
    pub wake: Wake,
    /// Set for an ephemeral sandbox, which is purged then whatever its state.
    pub expires_at: Option<Timestamp>,
    pub network: NetworkSettings,
    pub metadata: Metadata,
    /// The environment variables, encrypted under the master key.
    pub sealed_env: String,
    pub token_rotation: u32,
    pub boots: u32,
    /// The last time that processes were lost although nobody had asked for that.
    pub recovery: Option<Recovery>,
    pub created_at: Timestamp,
    pub changed_at: Timestamp,
}

impl Sandbox {
    /// When the server next has to act on the sandbox by itself.
    pub fn due_at(&self) -> Option<Timestamp> {
        match self.state {
            State::Running => {
                self.deadline.map(|deadline| deadline.at).into_iter().chain(self.expires_at).min()
            }
            State::Frozen | State::Stopped => self.expires_at,
            State::Removed { purge_at: at } | State::Purged { forget_at: at } => Some(at),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Running,
    Frozen,
    Stopped,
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
            Self::Stopped => StateKind::Stopped,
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

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StateKind {
    Running,
    Frozen,
    Stopped,
    Removed,
    Purged,
}

impl StateKind {
    pub const ALL: [Self; 5] = [Self::Running, Self::Frozen, Self::Stopped, Self::Removed, Self::Purged];
    pub const ASLEEP: [Self; 2] = [Self::Frozen, Self::Stopped];
    pub const PRESENT: [Self; 3] = [Self::Running, Self::Frozen, Self::Stopped];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Frozen => "frozen",
            Self::Stopped => "stopped",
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
    /// The deadline passed while no server ran, when nobody could have extended it.
    DeadlineDuringOutage,
    LifetimeEnded,
    RetentionEnded,
    PoolFull,
    HostRebooted,
    GuestDied,
    /// The change before this one could not be carried out, and was taken back.
    Reverted,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    pub cpus: u32,
    pub memory: Size,
    pub disk: Size,
}

/// Applies only while the sandbox runs.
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
}

/// How deep a pause goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Depth {
    Frozen,
    Stopped,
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
pub struct NetworkSettings {
    pub outbound: bool,
    pub public_ports: PublicPorts,
    /// Whether requests reach servers that listen on loopback only.
    pub loopback_ports: bool,
    /// The Host header that servers see, with `${PORT}` expanded. Without it they see the caller's.
    pub host_header: Option<String>,
}

/// The ports that answer without a credential.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PublicPorts {
    All,
    Only(BTreeSet<u16>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recovery {
    pub at: Timestamp,
    pub reason: Reason,
}
