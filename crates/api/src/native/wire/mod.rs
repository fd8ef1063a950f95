//! The messages of the native API, for the server and its clients. Their comments are the OpenAPI document's.

mod command;
mod file;
mod network;
mod operation;
mod sandbox;
mod snapshot;
mod store;
mod team;
mod template;
mod usage;
mod volume;

use std::collections::BTreeMap;
use std::time::Duration;

pub use hibernal_engine::model::word;
use hibernal_engine::model::{Member, MemberState, Size};
use hibernal_engine::{ErrorKind, Status};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::command::*;
pub use self::file::*;
pub use self::network::*;
pub use self::operation::*;
pub use self::sandbox::*;
pub use self::snapshot::*;
pub use self::store::*;
pub use self::team::*;
pub use self::template::*;
pub use self::usage::*;
pub use self::volume::*;
pub use crate::extract::IDEMPOTENCY_KEY;
use crate::refusal::Refusal;

/// A length of time in seconds, which may have a fraction.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "f64", into = "f64")]
#[schema(value_type = f64)]
pub struct Seconds(pub Duration);

impl TryFrom<f64> for Seconds {
    type Error = String;

    fn try_from(count: f64) -> Result<Self, String> {
        Duration::try_from_secs_f64(count)
            .map(Self)
            .map_err(|_| format!("{count} seconds is no length of time"))
    }
}

impl From<Seconds> for Duration {
    fn from(Seconds(duration): Seconds) -> Self {
        duration
    }
}

impl From<Seconds> for f64 {
    fn from(Seconds(duration): Seconds) -> Self {
        duration.as_secs_f64()
    }
}

/// An error, in the form of RFC 9457.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    pub status: u16,
    pub title: String,
    /// What failed and what to do, for people.
    pub detail: String,
    /// For programs: `invalid`, `unauthorized`, `forbidden`, `rate_limited`,
    /// `sandbox_not_found`, `not_found`, `already_exists`, `conflict`,
    /// `asleep`, `interrupted`, `cannot_dump`, `damaged`, `unknown_user`, `port_closed`, `disk_full`, `limit_reached`,
    /// `building`, `unavailable`, `unanswered` or `internal`.
    pub code: String,
}

impl Problem {
    pub const ASLEEP: &str = "asleep";
    pub const BUILDING: &str = "building";
    pub const OUTCOME_UNKNOWN: &str = "outcome_unknown";

    pub(crate) fn of(Refusal { status, kind, message }: Refusal) -> Self {
        let code = match (kind, status.as_u16()) {
            (Some(ErrorKind::NoSandbox), _) => "sandbox_not_found",
            (Some(ErrorKind::AlreadyExists), _) => "already_exists",
            (Some(ErrorKind::Conflict), _) => "conflict",
            (Some(ErrorKind::Asleep), _) => Self::ASLEEP,
            (Some(ErrorKind::Building), _) => Self::BUILDING,
            (Some(ErrorKind::Interrupted), _) => "interrupted",
            (Some(ErrorKind::CannotDump), _) => "cannot_dump",
            (Some(ErrorKind::Damaged), _) => "damaged",
            (Some(ErrorKind::OutcomeUnknown), _) => Self::OUTCOME_UNKNOWN,
            (Some(ErrorKind::UnknownVersion), _) => "unknown_version",
            (Some(ErrorKind::UnknownUser), _) => "unknown_user",
            (Some(ErrorKind::DiskFull), _) => "disk_full",
            (Some(ErrorKind::Exhausted), _) => "limit_reached",
            (Some(ErrorKind::RateLimited), _) => "rate_limited",
            (Some(ErrorKind::Forbidden), _) => "forbidden",
            (_, 401 | 403) => "unauthorized",
            (_, 404) => "not_found",
            (_, 502) => "port_closed",
            (_, 503) => "unavailable",
            (_, 504) => "unanswered",
            (_, ..500) => "invalid",
            _ => "internal",
        };
        let title = status.canonical_reason().unwrap_or_default().into();
        Self { status: status.as_u16(), title, detail: message, code: code.into() }
    }
}

/// Lines that any stream may hold besides its own.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Interlude {
    /// Sent after 30 s of silence.
    Keepalive,
    /// Ends the stream.
    Error(Problem),
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ServerStatus {
    pub version: String,
    /// The key's.
    pub team: String,
    pub node: String,
    pub started_at: Timestamp,
    /// Ports are reached as `<port>-<id>.<domain>`.
    pub domain: String,
    pub cpus: u32,
    #[schema(value_type = u64)]
    pub memory_bytes: Size,
    /// Where the disks are kept. Only an admin of the default team sees this, and the store's URL.
    pub pool: String,
    #[schema(value_type = u64)]
    pub pool_bytes: Size,
    #[schema(value_type = u64)]
    pub pool_free_bytes: Size,
    /// How many of the team's sandboxes are in each state.
    pub sandboxes: BTreeMap<String, i64>,
    /// How many booted sandboxes wait for a create.
    pub spares: usize,
    /// Whether a real dump and restore has worked here.
    pub can_hibernate: bool,
    /// With what, or why not.
    pub hibernation: String,
    /// Null without a store, when a lost host loses its sandboxes.
    pub store: Option<StoreStatus>,
    /// Those of a cluster, for an admin of the default team. All else but `sandboxes` is of the node that has answered.
    #[serde(default)]
    pub nodes: Vec<Node>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Node {
    pub id: String,
    /// `up`, `draining`, `away` or `lost`.
    pub state: String,
    pub host: Option<String>,
    pub version: Option<String>,
    pub started_at: Timestamp,
    /// Whether one more sandbox could start without another making way.
    pub has_room: bool,
    /// The limits of its sandboxes against its memory, or their number against its limit if that is more.
    pub load_percent: u32,
}

impl From<Member> for Node {
    fn from(Member { node, life, state, facts }: Member) -> Self {
        let (has_room, load_percent) =
            facts.as_ref().map_or((false, 0), |facts| (facts.has_room, facts.load));
        let (host, version) = facts.map(|facts| (facts.host, facts.version)).unzip();
        let has_room = has_room && state == MemberState::Up;
        Self {
            id: node.to_string(),
            state: word(&state),
            host,
            version,
            started_at: life,
            has_room,
            load_percent,
        }
    }
}

impl ServerStatus {
    pub(crate) fn of(status: Status, domain: &str) -> Self {
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            team: status.team.to_string(),
            node: status.node.to_string(),
            started_at: status.started_at,
            domain: domain.into(),
            cpus: status.cpus,
            memory_bytes: status.memory,
            pool: status.pool,
            pool_bytes: status.pool_size,
            pool_free_bytes: status.pool_free,
            sandboxes: status.sandboxes.into_iter().collect(),
            spares: status.spares,
            can_hibernate: status.hibernation.is_ok(),
            hibernation: status.hibernation.unwrap_or_else(|error| error.message),
            store: status.store.map(Into::into),
            nodes: status.nodes.into_iter().map(Into::into).collect(),
        }
    }
}
