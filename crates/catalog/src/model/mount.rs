//! The records of volumes, and of what sandboxes mount.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{NodeId, Size, SubvolumeId, TeamId, VolumeId};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Volume {
    pub id: VolumeId,
    pub team: TeamId,
    pub node: NodeId,
    /// Rises when another node takes the volume over.
    #[serde(default)]
    pub generation: u32,
    pub name: String,
    /// After a recovery it is not in the pool until it is first used.
    pub disk: SubvolumeId,
    pub quota: Size,
    pub created_at: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    /// In the sandbox.
    pub path: PathBuf,
    pub read_only: bool,
    pub source: MountSource,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MountSource {
    Volume { id: VolumeId, name: String, subpath: PathBuf },
    Host(PathBuf),
    Bucket(Bucket),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bucket {
    /// Its name, and perhaps a prefix after a slash.
    pub location: String,
    /// Amazon's if absent.
    pub endpoint: Option<String>,
    pub region: Option<String>,
    /// Encrypted under the master key, for the team.
    pub sealed_keys: String,
}

impl super::Sandbox {
    pub fn volumes(&self) -> impl Iterator<Item = (&VolumeId, &Mount)> {
        self.mounts.iter().filter_map(|mount| match &mount.source {
            MountSource::Volume { id, .. } => Some((id, mount)),
            _ => None,
        })
    }

    pub fn writable_volumes(&self) -> impl Iterator<Item = &VolumeId> {
        self.volumes().filter(|(_, mount)| !mount.read_only).map(|(id, _)| id)
    }
}
