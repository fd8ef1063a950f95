//! The record of a team, with its keys and secrets.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{KeyId, Metadata, NamePattern, SandboxId, SecretId, Size, TeamId, TimeLimits};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Team {
    pub id: TeamId,
    pub quota: Quota,
    /// For a sandbox that asks for none.
    pub defaults: TimeLimits,
    pub ceilings: TimeLimits,
    pub keys: Vec<ApiKey>,
    /// By name.
    pub secrets: BTreeMap<String, Secret>,
    pub authority: Option<Authority>,
    pub created_at: Timestamp,
    /// The record stays, so that no other team gets the name and with it this one's history.
    pub removed_at: Option<Timestamp>,
}

impl Team {
    pub fn new(id: TeamId) -> Self {
        let (quota, defaults, ceilings, keys, secrets) = Default::default();
        let created_at = Timestamp::now();
        Self { id, quota, defaults, ceilings, keys, secrets, authority: None, created_at, removed_at: None }
    }
}

/// Each is unlimited where it is absent.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quota {
    pub sandboxes: Option<u64>,
    pub running: Option<u64>,
    /// This and `memory` are for the limits of those that run.
    pub cpus: Option<u64>,
    pub memory: Option<Size>,
    pub disk: Option<Size>,
    pub requests_per_second: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ApiKey {
    pub id: KeyId,
    pub name: String,
    pub hash: String,
    pub role: Role,
    /// The key that has made a sandbox's key, and with which that one ends.
    pub parent: Option<KeyId>,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    /// A revoked key is remembered, so that no older copy of the team brings it back.
    pub revoked_at: Option<Timestamp>,
}

impl ApiKey {
    pub fn is_valid(&self) -> bool {
        self.revoked_at.is_none() && self.expires_at.is_none_or(|at| at > Timestamp::now())
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Admin,
    Member,
    ReadOnly,
    Sandbox(SandboxId),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Secret {
    pub id: SecretId,
    pub name: String,
    /// Without any, only a header rule can use it, and names the host.
    pub hosts: Vec<NamePattern>,
    /// Where it has one, no placeholder that is made from its name stands for it.
    pub random_placeholder: Option<String>,
    /// Encrypted under the master key, for this id.
    pub sealed_value: String,
    pub version: u64,
    pub metadata: Metadata,
    pub created_at: Timestamp,
    pub changed_at: Timestamp,
}

/// What signs the certificates that a team's sandboxes see for the hosts which get secrets.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Authority {
    /// In PEM.
    pub certificate: String,
    /// Encrypted under the master key, for the team.
    pub sealed_key: String,
}
