//! What one node leaves in the catalog for another, in the commit that makes it necessary. This is a stored format.

use std::sync::Arc;

use hibernal_catalog::{Change, ClusterChange, TemplateChange};
use hibernal_disk::{Kind, Version};
use hibernal_store::Subject;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{
    CommandId, Event, EventKind, NodeId, Reason, Sandbox, SandboxId, Snapshot, SnapshotId, State,
    SubvolumeId, Template, Volume, VolumeId,
};
use crate::{Engine, Result, store};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Note {
    /// The subject has come to this node or is gone, and those of its subvolumes have become disposable.
    Changed(Subject, Vec<SubvolumeId>),
    /// For a worker whose parent has ended.
    Dismiss(SandboxId),
    /// For a lost node, whose copy is marked disposable. It becomes this snapshot unless its version is `saved`.
    Salvage {
        snapshot: Box<Snapshot>,
        template: Box<Template>,
        saved: Option<Version>,
        /// Those of the sandbox that it was the disk of. Absent where it was a snapshot already.
        resets: Option<u32>,
    },
    SalvageVolume {
        volume: Volume,
        saved: Option<Version>,
    },
}

impl Note {
    pub(crate) fn to(&self, node: &NodeId) -> Result<Change> {
        let (id, record) =
            (CommandId::random().to_string(), serde_json::to_string(self).map_err(anyhow::Error::from)?);
        Ok(Change::Cluster(ClusterChange::AddNote { node: node.clone(), id, record }))
    }
}

impl Engine {
    /// One that fails keeps no other from being tried.
    pub(crate) async fn read_notes(self: &Arc<Self>) -> Result<()> {
        let Some(cluster) = &self.cluster else { return Ok(()) };
        let (_alone, mut outcome) = (cluster.reading_notes.lock().await, Ok(()));
        for (id, note) in self.catalog.notes(&self.node).await? {
            outcome = outcome.and(self.heed_note(id, note).await);
        }
        outcome
    }

    async fn heed_note(self: &Arc<Self>, id: String, note: Note) -> Result<()> {
        let done = Change::Cluster(ClusterChange::DropNote(self.node.clone(), id));
        match note {
            Note::Changed(subject, disposed) => {
                self.commit_about([subject], vec![done]).await?;
                disposed.into_iter().for_each(|id| self.janitor.dispose(id));
                self.schedule.notice(Some(Timestamp::now()));
                return Ok(());
            }
            Note::Dismiss(worker) => self.dismiss_worker(&worker).await?,
            Note::Salvage { snapshot, template, saved, resets } => {
                // A purge or a reset is meant to destroy these files.
                let is_wanted = |now: Sandbox| {
                    Some(now.resets) == resets
                        && (!matches!(now.state, State::Purged { .. }) || now.reason == Reason::HostLost)
                };
                if (resets.is_none() || self.catalog.sandbox(&snapshot.sandbox).await?.is_some_and(is_wanted))
                    && self.has_changed_since(snapshot.disk, saved).await?
                {
                    return self.salvage(*snapshot, *template, done).await;
                }
            }
            Note::SalvageVolume { volume, saved } => {
                if self.has_changed_since(volume.disk, saved).await? {
                    let kept =
                        Volume { id: VolumeId::random(), name: store::renamed(&volume, "unsaved"), ..volume };
                    tracing::warn!(
                        "this node's copy of a volume had unsaved writes, and is kept as {}",
                        kept.name
                    );
                    let subject = store::of_volume(&kept.team, &kept.id);
                    let changes = vec![
                        Change::UnmarkDisposable(self.node.clone(), kept.disk),
                        Change::PutVolume(kept),
                        done,
                    ];
                    return self.commit_about([subject], changes).await;
                }
            }
        }
        Ok(self.catalog.commit(vec![done]).await?)
    }

    async fn has_changed_since(
        &self,
        SubvolumeId(disk): SubvolumeId,
        saved: Option<Version>,
    ) -> Result<bool> {
        self.with_pool(move |pool| {
            Ok(pool.holds(disk)? && saved.map_or(Ok(true), |saved| pool.has_changed(disk, saved))?)
        })
        .await
    }

    async fn salvage(&self, old: Snapshot, template: Template, done: Change) -> Result<()> {
        let (disk, node) = (self.copy(old.disk, Kind::Snapshot).await?, &self.node);
        let (image, memory) = match old.memory.as_ref().filter(|image| !image.opened) {
            Some(image) if self.holds(image.id).await? => Some(self.copy_image(image).await?).unzip(),
            _ => (None, None),
        };
        let name = format!("unsaved-{}-{}", old.sandbox, Timestamp::now().as_millisecond());
        let outcome = format!("its unsaved work is in the snapshot {name}");
        let snapshot = Snapshot {
            id: SnapshotId::random(),
            name: Some(name),
            disk: disk.id,
            memory,
            request: None,
            ..old
        };
        let (sandbox, event) =
            (snapshot.sandbox.clone(), Event::now(EventKind::Superseded, Reason::HostLost).about(&outcome));
        // The template may have been deleted meanwhile, but not yet from this pool.
        let mut changes = vec![
            Change::AddTemplate(template.into()),
            Change::Templates(TemplateChange::AddCopy(node.clone(), snapshot.template)),
            done,
        ];
        changes.extend(
            snapshot
                .subvolumes()
                .chain([snapshot.template])
                .map(|id| Change::UnmarkDisposable(node.clone(), id)),
        );
        changes.extend([
            Change::AddSnapshot(snapshot.into()),
            Change::AddEvent { sandbox: sandbox.clone(), event },
        ]);
        self.replace_snapshots(&[], changes).await?;
        image.into_iter().chain([disk]).for_each(|scratch| _ = scratch.keep());
        tracing::warn!(%sandbox, "another node has taken the sandbox over; {outcome}");
        Ok(())
    }
}
