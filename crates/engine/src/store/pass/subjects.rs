//! What a save of each kind of subject holds.

use std::sync::Arc;

use hibernal_disk::Pool;
use hibernal_store::{Saved, Scope, unless};
use jiff::Timestamp;

use super::{Care, Pass, nowhere};
use crate::model::{MemoryImage, SubvolumeId, TeamId, Template, Volume};
use crate::sandbox::Capture;
use crate::store::{SandboxSave, SnapshotSave, Stored, TeamSave, VolumeSave};
use crate::{Error, ErrorKind, Result, Sandbox, crash};

const SAVED_EVENTS: u32 = 20;
const SAVED_TEAM_EVENTS: u32 = 500;

impl Pass<'_> {
    pub(super) async fn save_team(&mut self) -> Result<()> {
        let (catalog, team) = (&self.engine.catalog, TeamId::from(self.subject.team.as_str()));
        // Any node of a cluster may be saving it, or have been the last to.
        let _only_node = self.engine.shared_locks.lock(self.subject.to_string()).await?;
        if self.engine.cluster.is_some() {
            let history = unless(&self.engine.stopping, self.store.history(self.subject)).await?;
            (*self.last, self.term) = (None, history.last().map_or(1, |head| head.term + 1));
            self.engine.read_teams().await?;
        }
        let recent = catalog.last_team_event(&team).await?.saturating_sub(SAVED_TEAM_EVENTS);
        let events = catalog.team_events(&team, recent, SAVED_TEAM_EVENTS).await?;
        let (record, events) =
            (self.engine.teams.get(&team), events.into_iter().map(|(_, event)| event).collect());
        if self.last.is_none() {
            self.engine.require_no_later_self(self.subject).await?;
        }
        let mut definition = TeamSave {
            team: (*record).clone(),
            events,
            templates: Vec::new(),
            tags: catalog.tags(&team, None).await?,
        };
        for template in catalog.templates(&team).await? {
            let saved = match self.base(template.id).await? {
                Some(base) => base.saved,
                None if self.engine.holds(template.id).await? => self.read_whole(template.id).await?,
                None if self.engine.cluster.is_some() => match self.tree_in_head(template.id).await? {
                    Some(saved) => saved,
                    // The node that has made it saves it.
                    None => continue,
                },
                // It was never fetched from an earlier store, and must not keep the others from being saved.
                None => {
                    tracing::warn!("cannot save template {}: {}", template.name, nowhere(template.id));
                    continue;
                }
            };
            self.show(&template.id.to_string(), template.id, saved);
            self.add_disk_image(&template).await?;
            definition.templates.push(template);
        }
        definition.tags.retain(|tag| definition.templates.iter().any(|template| template.id == tag.template));
        self.commit(self.engine.saver.tick(), &definition).await
    }

    /// Nothing is recovered from it. It is what the first save of each VM builds on.
    async fn add_disk_image(&mut self, template: &Template) -> Result<()> {
        let Some((id, _)) = self.engine.cached(&crate::disk_image::key(template)).await? else {
            return Ok(());
        };
        let saved = match self.base(id).await? {
            Some(base) => base.saved,
            None => self.read_whole(id).await?,
        };
        self.show(&format!("{}.disk", template.id), id, saved);
        Ok(())
    }

    /// For a template of a team whose last save has reached the store, and not the catalog.
    async fn tree_in_head(&mut self, id: SubvolumeId) -> Result<Option<Saved>> {
        let Some(head) = self.engine.head_of(self.subject).await? else { return Ok(None) };
        let Some(tree) = head.commit.trees.get(&id.to_string()) else { return Ok(None) };
        let outdated = || Error::new(ErrorKind::Interrupted, "the team's last save has just been replaced");
        let saved = Stored::remote(&head.address, *tree, None).saved;
        self.writer.borrow(&head.address).await?.then_some(Some(saved)).ok_or_else(outdated)
    }

    pub(super) async fn save_snapshot(&mut self) -> Result<()> {
        let (engine, subject) = (self.engine, self.subject);
        let Some(snapshot) = engine.catalog.snapshot(&subject.team.as_str().into(), &subject.id).await?
        else {
            return self.forget().await;
        };
        if snapshot.node != engine.node {
            self.disown();
            return Ok(());
        }
        let (template, id) = (self.add_template(snapshot.template).await?, snapshot.disk);
        let base = self.base(id).await?;
        let files =
            engine.with_pool(move |pool| pool.holds(id.0)?.then(|| pool.files(id.0)).transpose()).await?;
        let leave_out: Vec<_> = snapshot.leave_out.iter().cloned().collect();
        let saved =
            self.add_upper(id, files.map(Arc::new), base, Scope { leave_out: &leave_out, thorough: false })?;
        if let Some(image) = fitting(&snapshot.memory, &saved) {
            self.add_memory(image).await?;
        }
        self.commit(engine.saver.tick(), &SnapshotSave { snapshot, template }).await
    }

    pub(super) async fn save_volume(&mut self, volume: Volume) -> Result<()> {
        let (engine, disk) = (self.engine, volume.disk);
        self.term = engine.term(volume.generation);
        self.require_no_later_self(disk, volume.created_at).await?;
        let (base, mut at) = (self.base(disk).await?, engine.saver.tick());
        let known = base.as_ref().map(|base| base.saved.version);
        let has_changed = move |pool: &Pool| {
            Ok(pool.holds(disk.0)? && known.map_or(Ok(true), |known| pool.has_changed(disk.0, known))?)
        };
        let mut files = None;
        if engine.with_pool(has_changed).await? {
            let capture = async {
                Ok((
                    engine.saver.tick(),
                    Some(engine.with_pool(move |pool| pool.capture(disk.0)).await?.into()),
                ))
            };
            (at, files) = engine.with_volume_still(&volume, capture).await?;
        }
        let saved = self.add_upper(disk, files, base, Scope::default())?;
        self.commit(at, &VolumeSave { volume }).await?;
        self.ledger.note_saved(disk, saved.version, at);
        Ok(())
    }

    /// For what an earlier start of this server has made, and this one has yet to save.
    async fn require_no_later_self(&self, disk: SubvolumeId, created_at: Timestamp) -> Result<()> {
        let is_recent = |Stored { address, .. }| {
            address.subject == *self.subject && address.save.generation == self.generation
        };
        match self.last.is_some()
            || created_at >= self.engine.started_at
            || self.engine.stored(disk).await?.is_some_and(is_recent)
        {
            true => Ok(()),
            false => self.engine.require_no_later_self(self.subject).await,
        }
    }

    pub(super) async fn save_sandbox(&mut self, sandbox: &Sandbox, care: Care) -> Result<()> {
        let (engine, before) = (self.engine, sandbox.record());
        self.term = engine.term(before.generation);
        engine.look_at(self.subject, sandbox).await;
        self.begin_reading(before.disk);
        self.require_no_later_self(before.disk, before.created_at).await?;
        let template = self.add_template(before.template).await?;
        let base = self.base(before.disk).await?;
        // What is left out may have changed, while the disk has not.
        let is_same_scope = |base: &Stored| match self.last.as_ref().filter(|last| last.0 == base.address) {
            Some((_, commit)) => serde_json::to_value(&before.saving.leave_out)
                .is_ok_and(|now| now == commit.definition["sandbox"]["saving"]["leave_out"]),
            None => before.saving.leave_out.is_empty() && base.saved.partial.is_empty(),
        };
        let known = base
            .as_ref()
            .filter(|base| care == Care::Usual && is_same_scope(base))
            .map(|base| base.saved.version);
        let Capture { at, record, commands, files } = sandbox.capture(before.disk, known).await?;
        crash::point("save.captured");

        let leave_out: Vec<_> = before.saving.leave_out.union(&record.saving.leave_out).cloned().collect();
        let saved = self.add_upper(
            record.disk,
            files,
            base,
            Scope { leave_out: &leave_out, thorough: care == Care::Thorough },
        )?;
        // Before the commit, so that no fork is recovered without the keys that it has inherited.
        engine.publish_operations(self.subject).await?;
        let recent = engine.catalog.last_event(&record.id).await?.saturating_sub(SAVED_EVENTS);
        let events = engine.catalog.events(&record.id, recent, SAVED_EVENTS).await?;
        let mut definition =
            SandboxSave { sandbox: (*record).clone(), template, commands, events, meter: None };
        definition.sandbox.saving.leave_out = leave_out.into_iter().collect();
        let (image, mut shown_at) = (fitting(&record.memory, &saved), at);
        // The files do not wait for the memory, which takes far longer and is given up at a wake.
        if let Some(image) = image
            && self.base(image.id).await?.is_none()
        {
            self.commit(at, &definition).await?;
            self.ledger.note_saved(record.disk, saved.version, at);
            self.begin_reading(image.id);
            engine.saver.interrupt_if_outdated(&sandbox.record());
            shown_at = engine.saver.tick();
        }
        if let Some(image) = image {
            self.add_memory(image).await?;
        }
        self.commit(shown_at, &definition).await?;
        self.ledger.note_saved(record.disk, saved.version, at);
        engine.look_at(self.subject, sandbox).await;
        if record.has_stale_saves {
            self.forget_before(self.last.as_ref().map(|(address, _)| address.save)).await?;
            engine.rewrite_operations(self.subject).await?;
            sandbox.note_stale_saves_gone(&record).await?;
        }
        Ok(())
    }
}

/// Memory fits only a whole disk, and may hold what was left out of it.
fn fitting<'a>(memory: &'a Option<MemoryImage>, upper: &Saved) -> Option<&'a MemoryImage> {
    memory.as_ref().filter(|image| !image.opened && upper.partial.is_empty())
}
