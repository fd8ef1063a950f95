//! The record of a node of a cluster.

use std::net::SocketAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{NodeId, Size};

#[derive(Debug, Clone, PartialEq)]
pub struct Member {
    pub node: NodeId,
    /// When it last started, which tells its starts apart.
    pub life: Timestamp,
    pub state: MemberState,
    /// Absent for a single server whose catalog the cluster has taken on.
    pub facts: Option<Facts>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemberState {
    Up,
    /// It still serves, but takes nothing on, and sends away what runs.
    Draining,
    /// It has stopped in good order, and may come back with its disks.
    Away,
    /// It can commit nothing, and others are taking over what it had.
    Lost,
    /// The same, once they have all of it.
    Gone,
}

/// What a node says of itself.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Facts {
    pub host: String,
    /// Where other nodes reach it.
    pub address: SocketAddr,
    pub version: String,
    /// Tells master keys apart, and reveals nothing of them.
    pub master_key: String,
    pub cpus: u32,
    pub memory: Size,
    /// Whether one more sandbox could start without another making way.
    pub has_room: bool,
    /// In percent, of its memory or of its limit on running sandboxes. Limits are caps, so it can pass 100.
    pub load: u32,
}

impl Member {
    pub fn is_serving(&self) -> bool {
        matches!(self.state, MemberState::Up | MemberState::Draining)
    }

    pub fn is_lost(&self) -> bool {
        matches!(self.state, MemberState::Lost | MemberState::Gone)
    }

    pub fn address(&self) -> Option<SocketAddr> {
        self.facts.as_ref().map(|facts| facts.address)
    }
}
