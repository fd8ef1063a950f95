//! Taking over what an absent node had. The catalog has the newest records, and the store the newest files.
//!
//! Each thing is claimed by itself, so any node can take one that a request needs, and a node that comes back meanwhile
//! keeps the rest. From one that is only away, nothing is taken unless the store has all of it.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use hibernal_catalog::{Change, ClusterChange, Holdings, MeterChange, OperationChange};
use hibernal_disk::Version;
use hibernal_store::Subject;
use jiff::Timestamp;

use super::{Cluster, Note};
use crate::model::{
    self, Command, Event, EventKind, Member, MemberState, Reason, SandboxId, Size, Snapshot, State,
    SubvolumeId, Volume,
};
use crate::store::{self, Head, SandboxSave, Stored};
use crate::{Engine, Result, crash};

const PARALLEL: usize = 16;

fn claim(from: &Member, what: ClusterChange) -> Vec<Change> {
    vec![Change::Cluster(ClusterChange::Expect(from.clone())), Change::Cluster(what)]
}

impl Engine {
    /// Takes this node's share.
    pub(super) async fn inherit(self: &Arc<Self>, cluster: &Cluster) -> Result<()> {
        let mut outcome = Ok(());
        for from in
            cluster.members().into_iter().filter(|from| from.node != self.node && !cluster.is_draining())
        {
            let holdings = match from.state {
                MemberState::Away => {
                    Holdings { sandboxes: self.catalog.to_resume(&from.node).await?, ..Default::default() }
                }
                MemberState::Lost => self.catalog.holdings_of(&from.node).await?,
                _ => continue,
            };
            outcome = outcome.and(self.inherit_share(cluster, &from, holdings).await);
        }
        outcome
    }

    async fn inherit_share(
        self: &Arc<Self>,
        cluster: &Cluster,
        from: &Member,
        holdings: Holdings,
    ) -> Result<()> {
        let is_own =
            |key: &str| cluster.node_for(key).as_ref() == Some(&self.node) && !self.stopping.is_cancelled();
        let Holdings { sandboxes, volumes, snapshots } = holdings;
        if from.state == MemberState::Lost
            && sandboxes.is_empty()
            && volumes.is_empty()
            && snapshots.is_empty()
        {
            return if is_own(from.node.as_str()) { self.retire(cluster, from).await } else { Ok(()) };
        }
        let take = |id: SandboxId| async move {
            if is_own(id.as_str()) { self.inherit_sandbox(id, from.clone()).await } else { Ok(()) }
        };
        let mut outcomes: Vec<_> =
            stream::iter(sandboxes).map(take).buffer_unordered(PARALLEL).collect().await;
        for volume in volumes.iter().filter(|volume| is_own(volume.id.as_str())) {
            let _alone = self.volume_locks.lock(volume.id.clone()).await;
            outcomes.push(self.inherit_volume(volume, from).await);
        }
        for snapshot in snapshots.into_iter().filter(|snapshot| is_own(snapshot.id.as_str())) {
            outcomes.push(self.inherit_snapshot(snapshot, from).await);
        }
        outcomes.into_iter().collect()
    }

    /// Its last marks are of teams, and of what has to leave the store.
    async fn retire(&self, cluster: &Cluster, from: &Member) -> Result<()> {
        let marks = self.catalog.unsaved(&from.node).await?;
        let subjects: Vec<Subject> = marks.iter().filter_map(|mark| mark.subject.parse().ok()).collect();
        let mut changes =
            claim(from, ClusterChange::Report(Member { state: MemberState::Gone, ..from.clone() }));
        changes.extend(marks.into_iter().map(Change::ClearUnsaved));
        self.commit_about(subjects, changes).await?;
        self.read_members(cluster).await?;
        let leases = &cluster.tenure.leases;
        match leases.read(from.node.as_str()).await?.filter(|lease| lease.is_seized) {
            Some(lease) => Ok(leases.delete(&lease).await?),
            None => Ok(()),
        }
    }

    /// It may leave the sandbox where it is, or find that another node has been quicker.
    pub(super) async fn inherit_sandbox(self: &Arc<Self>, id: SandboxId, from: Member) -> Result<()> {
        let engine = self.clone();
        self.finish(async move {
            let (_in_use, alone) = (engine.template_use.read().await, engine.registry.lock(&id).await);
            let Some(old) = engine.catalog.sandbox(&id).await?.filter(|old| old.node == from.node) else {
                return Ok(());
            };
            let mut changes = claim(&from, ClusterChange::ClaimSandbox(id.clone(), from.node.clone()));
            let Some((record, head)) = engine.bequest(&old, &from, &mut changes).await? else {
                return Ok(());
            };
            let (record, event) = match &head {
                Some(head) => (
                    record,
                    Event::now(EventKind::Recovered, Reason::HostLost)
                        .about(format_args!("from save {}", head.address.save)),
                ),
                None => (
                    record,
                    moved(
                        &old,
                        &engine.node,
                        if from.state == MemberState::Away { Reason::Drain } else { Reason::HostLost },
                    ),
                ),
            };
            let (record, kind, reason) = (Arc::new(record), event.kind, event.reason);
            changes.extend([
                Change::UpdateSandbox(record.clone()),
                Change::Meters(MeterChange::Interrupt(id.clone(), None)),
                Change::meter_record(&record),
                Change::AddEvent { sandbox: id.clone(), event },
            ]);
            let marks = engine.mark(store::of_sandbox(&record), &mut changes);
            match engine.catalog.commit(changes).await {
                Err(hibernal_catalog::Error::Contended) => return Ok(()),
                committed => committed?,
            }
            crash::point("inherit.claimed");
            engine.telemetry.count(kind, reason);
            tracing::info!(sandbox = %id, from = %from.node, "{}", model::word(&kind));
            if let Some(head) = &head {
                engine.repeat_head(head, record.generation).await;
            }
            let turn = crate::Sandbox::new(&engine, engine.registry.insert(record.clone())).turn().await;
            drop(alone);
            engine.saver.notice(marks);
            engine.schedule.notice(record.due_at());
            engine
                .cluster
                .iter()
                .filter(|_| record.resumes)
                .for_each(|cluster| cluster.may_have_work.notify_one());
            // It was ephemeral, or too young to have a save.
            if record.disk == old.disk && !matches!(old.state, State::Purged { .. }) {
                turn.purge(Reason::HostLost).await?;
            }
            Ok(())
        })
        .await
    }

    /// What becomes of the record, and the save that it goes back to if anything may be lost.
    async fn bequest(
        &self,
        old: &model::Sandbox,
        from: &Member,
        changes: &mut Vec<Change>,
    ) -> Result<Option<(model::Sandbox, Option<Head>)>> {
        let taken = model::Sandbox { node: self.node.clone(), generation: old.generation + 1, ..old.clone() };
        if matches!(old.state, State::Purged { .. }) {
            return Ok(Some((taken, None)));
        }
        let subject = store::of_sandbox(old);
        if let Some(subject) = subject.as_ref().filter(|_| !old.state.has_processes())
            && (old.state == State::Archived
                || !self.catalog.is_unsaved(&from.node, &subject.to_string()).await?)
            && let Some(record) = self.rehome(old, &self.node, changes).await?
        {
            return Ok(Some((record, None)));
        }
        if from.state == MemberState::Away {
            return Ok(None);
        }
        changes.extend(store::abandon(&from.node, old.subvolumes()));
        let head = match &subject {
            Some(subject) => self.head_of(subject).await?,
            None => None,
        };
        if subject.is_some() && old.state.is_present() {
            let lacks_memory =
                old.memory.is_some() && !head.as_ref().is_some_and(|it| store::has_memory(&it.commit));
            let saved = self.version_in(head.as_ref(), old.disk).await?.filter(|_| !lacks_memory);
            let snapshot = Snapshot::of(old, old.disk, old.memory.clone(), Size(0));
            changes.extend(self.salvage_note(snapshot, saved, Some(old.resets)).await?);
        }
        let Some(head) = head else {
            let (state, reason) = (State::Removed { purge_at: Timestamp::now() }, Reason::HostLost);
            return Ok(Some((model::Sandbox { state, reason, resumes: false, memory: None, ..taken }, None)));
        };

        let SandboxSave { sandbox: saved, template, commands, .. } =
            store::definition(&head.address, &head.commit)?;
        self.adopt_template(&template, &head.address, &head.commit).await?;
        let save = head.report(&saved, commands.clone());
        let model::Sandbox { template, template_name, profile, lineage, memory, .. } = saved;
        let memory = memory.filter(|_| old.state.is_present());
        let resumes = old.counts_as_running();
        let mixed =
            model::Sandbox { template, template_name, profile, lineage, memory, resumes, ..old.clone() };
        let record = head.revive(mixed, &save, &self.node, changes)?;
        let sandbox = || old.id.clone();
        changes.push(Change::InterruptCommands { sandbox: sandbox(), at: Timestamp::now() });
        changes.push(Change::Operations(sandbox(), OperationChange::Abandon));
        let revive = |command| Change::PutCommand {
            sandbox: sandbox(),
            command: Command { outcome: None, ..command },
        };
        changes.extend(commands.into_iter().filter(|_| record.memory.is_some()).map(revive));
        Ok(Some((record, Some(head))))
    }

    /// The version, in its own pool, of a disk that the history up to `head` has whole.
    async fn version_in(&self, head: Option<&Head>, disk: SubvolumeId) -> Result<Option<Version>> {
        let is_whole = |Stored { address, saved, .. }: &Stored| {
            head.is_some_and(|head| {
                address.subject == head.address.subject && address.save <= head.address.save
            }) && saved.partial.is_empty()
        };
        Ok(self.stored(disk).await?.filter(is_whole).map(|stored| stored.saved.version))
    }

    async fn salvage_note(
        &self,
        snapshot: Snapshot,
        saved: Option<Version>,
        resets: Option<u32>,
    ) -> Result<Option<Change>> {
        let (template, node) = (self.catalog.template_by_id(snapshot.template).await?, snapshot.node.clone());
        let note = |template: model::Template| Note::Salvage {
            snapshot: snapshot.into(),
            template: template.into(),
            saved,
            resets,
        };
        template.map(|template| note(template).to(&node)).transpose()
    }

    /// The caller holds the volume's lock. It may leave the volume where it is.
    pub(crate) async fn inherit_volume(&self, volume: &Volume, from: &Member) -> Result<()> {
        let subject = store::of_volume(&volume.team, &volume.id);
        let Some(old) = self.catalog.volume(&volume.id).await?.filter(|old| old.node == from.node) else {
            return Ok(());
        };
        if from.state == MemberState::Away
            && self.catalog.is_unsaved(&from.node, &subject.to_string()).await?
        {
            return Ok(());
        }
        let (head, mut changes) = (
            self.head_of(&subject).await?,
            claim(from, ClusterChange::ClaimVolume(old.id.clone(), from.node.clone())),
        );
        let saved = self.version_in(head.as_ref(), old.disk).await?;
        changes.push(Note::SalvageVolume { volume: old.clone(), saved }.to(&from.node)?);
        match &head {
            Some(head) => {
                changes.extend(store::rehome_volume(&old, &self.node, &head.address, &head.commit)?)
            }
            None => {
                tracing::warn!("volume {} is lost with its node, since it had no save yet", old.id);
                changes.extend(store::abandon(&from.node, [old.disk]).chain([Change::DeleteVolume(old.id)]));
            }
        }
        self.commit_about([subject], changes).await?;
        if let Some(head) = &head {
            self.repeat_head(head, old.generation + 1).await;
        }
        Ok(())
    }

    async fn inherit_snapshot(&self, old: Snapshot, from: &Member) -> Result<()> {
        let subject = store::of_snapshot(&old);
        let mut changes = claim(from, ClusterChange::ClaimSnapshot(old.clone().into()));
        changes.extend(
            store::abandon(&from.node, old.subvolumes()).chain([Change::DeleteSnapshot(old.id.clone())]),
        );
        match self.head_of(&subject).await? {
            Some(head) => {
                let lacks_memory = old.memory.is_some() && !store::has_memory(&head.commit);
                if lacks_memory || self.stored(old.disk).await?.is_some_and(|it| !it.saved.partial.is_empty())
                {
                    changes.extend(self.salvage_note(old.clone(), None, None).await?);
                }
                let snapshot = head.revive_snapshot(old, &self.node, &mut changes)?;
                self.commit_about(
                    [],
                    changes.into_iter().chain([Change::AddSnapshot(snapshot.into())]).collect(),
                )
                .await?;
                self.schedule.notice(Some(Timestamp::now()));
                Ok(())
            }
            None => {
                tracing::warn!("snapshot {} is lost with its node, since it had no save yet", old.id);
                changes.extend(self.salvage_note(old, None, None).await?);
                self.commit_about([subject], changes).await
            }
        }
    }
}

pub(crate) fn moved(old: &model::Sandbox, to: &model::NodeId, reason: Reason) -> Event {
    Event::now(EventKind::Moved, reason).about(format_args!("from node {} to {to}", old.node))
}
