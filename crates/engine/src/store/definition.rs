//! What the commits of sandboxes, snapshots, volumes and teams hold. This is a stored format.

use hibernal_catalog::Change;
use hibernal_store::{Address, Blob, Commit, Damage, Saved, Subject, SubjectKind, Tree};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::model::{
    Command, Event, Meter, Sandbox, Snapshot, SubvolumeId, Tag, Team, TeamId, Template, Volume, VolumeId,
};

/// The names of trees. A team's are those of its templates' ids.
pub(crate) const TEMPLATE: &str = "template";
pub(crate) const UPPER: &str = "upper";
pub(crate) const MEMORY: &str = "memory";
/// The name of the blob with the program that the memory needs.
pub(crate) const GUEST: &str = "guest";

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SandboxSave {
    pub(crate) sandbox: Sandbox,
    pub(crate) template: Template,
    /// Those that were running.
    pub(crate) commands: Vec<Command>,
    /// The last few, with their numbers.
    #[serde(default)]
    pub(crate) events: Vec<(u32, Event)>,
    /// Added as the commit is written, since it is no reason for one.
    #[serde(default, skip_serializing)]
    pub(crate) meter: Option<Meter>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SnapshotSave {
    pub(crate) snapshot: Snapshot,
    pub(crate) template: Template,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct TeamSave {
    pub(crate) team: Team,
    /// The latest, oldest first.
    pub(crate) events: Vec<Event>,
    /// Also those that have lost their tags, and are still in use.
    pub(crate) templates: Vec<Template>,
    pub(crate) tags: Vec<Tag>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct VolumeSave {
    pub(crate) volume: Volume,
}

/// The catalog's note of where a subvolume is in the store.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Stored {
    /// The tree is safe for as long as this commit exists.
    pub(crate) address: Address,
    pub(crate) saved: Saved,
    /// For a memory image.
    pub(crate) guest: Option<Blob>,
}

impl Stored {
    /// For a subvolume that is not in the pool. Its version is one that no subvolume has.
    pub(crate) fn remote(address: &Address, tree: Tree, guest: Option<Blob>) -> Self {
        Self {
            address: address.clone(),
            saved: Saved { tree, version: 0, partial: Default::default() },
            guest,
        }
    }

    pub(crate) fn put(&self, id: SubvolumeId) -> Result<Change> {
        Ok(Change::PutStored(id, serde_json::to_string(self).map_err(anyhow::Error::from)?))
    }
}

pub(crate) fn of_team(team: &TeamId) -> Subject {
    Subject { team: team.to_string(), kind: SubjectKind::Team, id: team.to_string() }
}

pub(super) fn sandbox_of(subject: &Subject) -> Option<crate::model::SandboxId> {
    subject.id.parse().ok().filter(|_| subject.kind == SubjectKind::Sandbox)
}

pub(crate) fn of_sandbox(record: &Sandbox) -> Option<Subject> {
    let subject =
        || Subject { team: record.team.to_string(), kind: SubjectKind::Sandbox, id: record.id.to_string() };
    record.is_persistent().then(subject)
}

pub(crate) fn of_volume(team: &TeamId, id: &VolumeId) -> Subject {
    Subject { team: team.to_string(), kind: SubjectKind::Volume, id: id.to_string() }
}

pub(crate) fn of_snapshot(snapshot: &Snapshot) -> Subject {
    Subject { team: snapshot.team.to_string(), kind: SubjectKind::Snapshot, id: snapshot.id.to_string() }
}

pub(crate) fn malformed(address: &Address, how: impl std::fmt::Display) -> crate::Error {
    hibernal_store::Error::from(Damage {
        object: address.to_string(),
        problem: format!("is malformed: {how}"),
    })
    .into()
}

pub(crate) fn definition<T: DeserializeOwned>(address: &Address, commit: &Commit) -> Result<T> {
    T::deserialize(&commit.definition).map_err(|error| malformed(address, error))
}

pub(crate) fn tree(address: &Address, commit: &Commit, name: &str) -> Result<Tree> {
    commit.trees.get(name).copied().ok_or_else(|| malformed(address, format_args!("it has no tree {name:?}")))
}

pub(crate) fn has_memory(commit: &Commit) -> bool {
    commit.trees.contains_key(MEMORY)
}

/// Makes these ids stand for the files and memory of a sandbox's or snapshot's commit.
pub(crate) fn stand_ins(
    address: &Address,
    commit: &Commit,
    disk: SubvolumeId,
    image: Option<SubvolumeId>,
) -> Result<Vec<Change>> {
    let memory =
        commit.trees.get(MEMORY).map(|tree| Stored::remote(address, *tree, commit.blobs.get(GUEST).copied()));
    let memory = memory.zip(image).map(|(memory, id)| memory.put(id));
    [Stored::remote(address, tree(address, commit, UPPER)?, None).put(disk)]
        .into_iter()
        .chain(memory)
        .collect()
}
