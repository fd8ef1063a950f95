//! The records of snapshots and memory images.

use std::collections::BTreeSet;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Egress, Isolation, Mount, NodeId, Profile, RequestKey, Resources, Sandbox, SandboxId, Services, Size,
    SnapshotId, Span, SubvolumeId, TeamId,
};

/// A sandbox's processes, on disk. It fits only the files as they were when it was dumped.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryImage {
    pub id: SubvolumeId,
    pub size: Size,
    pub fingerprint: String,
    /// Set when a restore begins. Unless that is known to have let no process run, the disk may have changed.
    pub opened: bool,
    /// Whether a command with a key may be running in it.
    #[serde(default)]
    pub has_operations: bool,
    /// Set where the processes may have gone on elsewhere since the dump, as for a snapshot or a save.
    #[serde(default)]
    pub is_copy: bool,
}

impl MemoryImage {
    /// Whether it has commands that would run a second time.
    pub fn must_disown(&self) -> bool {
        self.has_operations && self.is_copy
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Snapshot {
    pub id: SnapshotId,
    pub team: TeamId,
    pub node: NodeId,
    pub name: Option<String>,
    /// It may be long gone.
    pub sandbox: SandboxId,
    /// Made by a rollback, of the state that it replaced.
    pub is_undo: bool,
    pub template: SubvolumeId,
    pub template_name: String,
    pub profile: Profile,
    pub docker: bool,
    #[serde(default)]
    pub isolation: Isolation,
    pub mounts: Vec<Mount>,
    pub egress: Egress,
    /// Those of `sandbox`, and that one itself.
    pub ancestors: Vec<SandboxId>,
    pub disk: SubvolumeId,
    /// What the sandbox's disk held then, and the memory. It counts toward the team's quota.
    pub footprint: Size,
    /// All of its files, also those that the sandbox had as a copy.
    #[serde(default)]
    pub files: Size,
    pub memory: Option<MemoryImage>,
    pub resources: Resources,
    pub services: Services,
    /// These stay out of the store, also in sandboxes that start from the snapshot.
    pub leave_out: BTreeSet<PathBuf>,
    /// Sealed for `sandbox`.
    pub sealed_env: String,
    #[serde(default)]
    pub spans: Vec<Span>,
    pub request: Option<RequestKey>,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
}

impl Snapshot {
    /// Of the sandbox as it is now, whose files take `used`. It has no name, and does not expire.
    pub fn of(record: &Sandbox, disk: SubvolumeId, memory: Option<MemoryImage>, used: Size) -> Self {
        let (now, (egress, mounts)) = (Timestamp::now(), record.reach(&record.mounts));
        Self {
            id: SnapshotId::random(),
            team: record.team.clone(),
            node: record.node.clone(),
            name: None,
            sandbox: record.id.clone(),
            is_undo: false,
            template: record.template,
            template_name: record.template_name.clone(),
            profile: record.profile.clone(),
            docker: record.docker,
            isolation: record.isolation,
            mounts,
            egress,
            ancestors: record.descent(),
            footprint: Size(used.0 + memory.as_ref().map_or(0, |image| image.size.0)),
            files: Size(used.0 + record.shared.0),
            disk,
            memory,
            resources: record.resources,
            services: record.services.clone(),
            leave_out: record.saving.leave_out.clone(),
            sealed_env: record.sealed_env.clone(),
            spans: record.spans_up_to(now),
            request: None,
            created_at: now,
            expires_at: None,
        }
    }

    pub fn subvolumes(&self) -> impl Iterator<Item = SubvolumeId> + use<> {
        [self.disk].into_iter().chain(self.memory.as_ref().map(|image| image.id))
    }
}
