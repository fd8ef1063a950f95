//! A subject's newest save, and the records that stand for it on another node or server.

use hibernal_catalog::Change;
use hibernal_store::{Address, Commit, SaveId, Store, Subject, unless};
use jiff::Timestamp;

use super::{Stored, has_memory, of_sandbox, stand_ins};
use crate::model::{
    Command, Lineage, MemoryImage, NodeId, Reason, RecoveredSave, Recovery, Sandbox, Size, Snapshot, State,
    SubvolumeId, Volume,
};
use crate::{Engine, Error, ErrorKind, Result};

/// The newest commit of a subject that can be read.
pub(crate) struct Head {
    pub(crate) address: Address,
    pub(crate) commit: Commit,
    /// What is wrong with the newest of all, if this is not it.
    pub(super) damage: Option<String>,
}

impl Head {
    pub(super) fn fallback(&self) -> Option<String> {
        let (Address { subject, save }, damage) = (&self.address, self.damage.as_ref()?);
        Some(format!(
            "{damage}, so {} {} comes from the earlier save {save}",
            subject.kind.as_str(),
            subject.id
        ))
    }

    /// One that was recovered before and has not been used since keeps that report.
    pub(crate) fn report(&self, saved: &Sandbox, commands: Vec<Command>) -> RecoveredSave {
        let is_unused = saved.reason == Reason::HostLost && saved.state == State::Archived;
        let earlier = saved.recovery.as_ref().filter(|_| is_unused).and_then(|last| last.save.clone());
        let (SaveId { at, .. }, memory) =
            (self.address.save, saved.memory.is_some() && has_memory(&self.commit));
        earlier.unwrap_or(RecoveredSave { id: self.address.save.to_string(), at, memory, commands })
    }

    /// Makes the record that of a sandbox on `node`, whose files are this save's and are still to be fetched.
    pub(crate) fn revive(
        &self,
        record: Sandbox,
        save: &RecoveredSave,
        node: &NodeId,
        changes: &mut Vec<Change>,
    ) -> Result<Sandbox> {
        let (is_present, now) = (record.state.is_present(), Timestamp::now());
        let memory = record.memory.clone().filter(|_| save.memory && has_memory(&self.commit));
        let mut record = Sandbox {
            node: node.clone(),
            generation: record.generation + 1,
            disk: SubvolumeId::random(),
            shared: Size(0),
            memory: memory.map(|image| MemoryImage { id: SubvolumeId::random(), is_copy: true, ..image }),
            state: if is_present { State::Archived } else { record.state },
            reason: if is_present { Reason::HostLost } else { record.reason },
            asleep_since: record.asleep_since.or(Some(now)).filter(|_| is_present),
            dump_failure: None,
            oom_kills: 0,
            lineage: Lineage::after(record.spans_up_to(self.address.save.at)),
            recovery: Some(Recovery {
                save: Some(save.clone()),
                ..Recovery::now(Reason::HostLost, self.fallback())
            }),
            changed_at: now,
            ..record
        };
        record.waive_expiry();
        changes.extend(stand_ins(
            &self.address,
            &self.commit,
            record.disk,
            record.memory.as_ref().map(|it| it.id),
        )?);
        Ok(record)
    }

    pub(crate) fn revive_snapshot(
        &self,
        old: Snapshot,
        node: &NodeId,
        changes: &mut Vec<Change>,
    ) -> Result<Snapshot> {
        let memory = old.memory.filter(|_| has_memory(&self.commit));
        let memory = memory.map(|image| MemoryImage { id: SubvolumeId::random(), ..image });
        let disk = SubvolumeId::random();
        changes.extend(stand_ins(&self.address, &self.commit, disk, memory.as_ref().map(|image| image.id))?);
        Ok(Snapshot { node: node.clone(), disk, memory, ..old })
    }
}

/// For subvolumes of that node, which no record names any more.
pub(crate) fn abandon(
    node: &NodeId,
    ids: impl IntoIterator<Item = SubvolumeId>,
) -> impl Iterator<Item = Change> {
    ids.into_iter().flat_map(|id| [Change::MarkDisposable(node.clone(), id), Change::ForgetStored(id)])
}

pub(crate) fn rehome_volume(
    old: &Volume,
    to: &NodeId,
    address: &Address,
    commit: &Commit,
) -> Result<Vec<Change>> {
    let new = Volume {
        node: to.clone(),
        generation: old.generation + 1,
        disk: SubvolumeId::random(),
        ..old.clone()
    };
    let changes =
        stand_ins(address, commit, new.disk, None)?.into_iter().chain(abandon(&old.node, [old.disk]));
    Ok(changes.chain([Change::PutVolume(new)]).collect())
}

impl Engine {
    /// `None` for a subject that has no save.
    pub(crate) async fn head_of(&self, subject: &Subject) -> Result<Option<Head>> {
        let store = self.saver.store()?;
        let saves = unless(&self.stopping, store.history(subject)).await?;
        if saves.is_empty() { Ok(None) } else { self.head_among(store, subject, saves).await.map(Some) }
    }

    pub(super) async fn head_among(
        &self,
        store: &Store,
        subject: &Subject,
        saves: Vec<SaveId>,
    ) -> Result<Head> {
        let mut first_error = None::<Error>;
        for save in saves.into_iter().rev() {
            let address = Address { subject: subject.clone(), save };
            match unless(&self.stopping, store.commit_at(&address)).await {
                Ok(commit) => {
                    return Ok(Head { address, commit, damage: first_error.map(|error| error.message) });
                }
                Err(error @ hibernal_store::Error::Damaged(_)) => _ = first_error.get_or_insert(error.into()),
                Err(error) => return Err(error.into()),
            }
        }
        Err(first_error.unwrap_or_else(|| Error::new(ErrorKind::Damaged, format!("{subject} has no save"))))
    }

    /// Commits it again in this node's term, so that nothing which its last node still commits is history. Without that,
    /// such a save only sorts before this node's first.
    pub(crate) async fn repeat_head(&self, Head { address, commit, .. }: &Head, term: u32) {
        let repeat = async {
            let save = SaveId::new(self.saver.generation().await?, term, address.save.at);
            let mut writer = self.saver.store()?.writer(&address.subject.team, &self.stopping);
            Ok::<_, Error>(writer.commit(&Address { save, ..address.clone() }, commit).await?)
        };
        if let Err(error) = repeat.await {
            tracing::warn!("cannot note in the store that {address} was taken over: {error}");
        }
    }

    /// The record of a sleeper on another node, if the catalog says that the store has all of it. It makes no request.
    pub(crate) async fn rehome(
        &self,
        old: &Sandbox,
        to: &NodeId,
        changes: &mut Vec<Change>,
    ) -> Result<Option<Sandbox>> {
        let mut record = Sandbox {
            node: to.clone(),
            generation: old.generation + 1,
            disk: SubvolumeId::random(),
            shared: Size(0),
            memory: old.memory.clone().map(|image| MemoryImage { id: SubvolumeId::random(), ..image }),
            ..old.clone()
        };
        let mut rows = Vec::new();
        for (before, after) in old.subvolumes().into_iter().zip(record.subvolumes()) {
            let is_whole = |it: &Stored| {
                Some(&it.address.subject) == of_sandbox(old).as_ref() && it.saved.partial.is_empty()
            };
            let Some(stored) = self.stored(before).await?.filter(is_whole) else { return Ok(None) };
            rows.push(Stored::remote(&stored.address, stored.saved.tree, stored.guest).put(after)?);
        }
        if old.memory.as_ref().is_some_and(|image| image.opened) {
            return Ok(None);
        }
        if old.state.is_present() {
            record.state = State::Archived;
        }
        record.waive_expiry();
        changes.extend(rows.into_iter().chain(abandon(&old.node, old.subvolumes())));
        Ok(Some(record))
    }
}
