//! One save of one subject.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hibernal_catalog::{Change, Mark, Survives};
use hibernal_disk::{Files, Pool};
use hibernal_store::{
    Address, Blob, Commit, Generation, SaveId, Saved, Scope, Store, Subject, SubjectKind, Tree, Writer,
    unless,
};
use jiff::Timestamp;
use serde::Serialize;
use tokio::task::block_in_place;

use super::ledger::Ledger;
use super::{
    GUEST, MEMORY, SandboxSave, SnapshotSave, Stored, TEMPLATE, TeamSave, UPPER, VolumeSave, of_team,
};
use crate::model::{Entry, MemoryImage, SandboxId, Size, State, SubvolumeId, TeamId, Template, Volume};
use crate::sandbox::Capture;
use crate::{Engine, Error, ErrorKind, Result, Sandbox, crash};

const SAVED_EVENTS: u32 = 20;
const SAVED_TEAM_EVENTS: u32 = 500;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Care {
    Usual,
    /// Every file is compared with the last save, for when the disk is about to be deleted.
    Thorough,
}

struct Pass<'a> {
    engine: &'a Arc<Engine>,
    store: &'a Store,
    subject: &'a Subject,
    ledger: &'a Ledger,
    generation: Generation,
    term: u32,
    /// The time of the latest save that this one builds on, whose node's clock may have been ahead.
    floor: Timestamp,
    last: &'a mut Option<(Address, Commit)>,
    writer: Writer,
    trees: BTreeMap<String, Tree>,
    /// The subvolumes that the commit will show.
    shown: Vec<(SubvolumeId, Saved)>,
    /// The memory image among them, and its guest.
    guest: Option<(SubvolumeId, Blob)>,
}

impl Engine {
    /// Returns the subject's newest save, unless the subject is gone, and only if this server still owns the store.
    pub(crate) async fn save_now(self: &Arc<Self>, subject: Subject, care: Care) -> Result<Option<Address>> {
        let engine = self.clone();
        self.finish(async move {
            engine.saver.generation().await?;
            let before = engine.saver.ledger(&subject).last.lock().await.as_ref().map(|last| last.0.clone());
            let began = engine.saver.tick();
            let saved = loop {
                match engine.pass(&subject, care).await {
                    Err(error) if error.kind == ErrorKind::Interrupted => {}
                    result => break result?,
                }
            };
            // A commit that is new has read the fence itself. Its time alone may be that of another node's clock.
            if saved.as_ref().is_some_and(|address| address.save.at < began || saved == before) {
                engine.check_standing().await?;
            }
            Ok(saved)
        })
        .await
    }

    /// After damage was found in a subject's save: the next one takes nothing over for these subvolumes.
    pub(crate) async fn save_afresh(&self, subject: &Subject, subvolumes: Vec<SubvolumeId>) -> Result<()> {
        let (ledger, mut changes) = (self.saver.ledger(subject), Vec::new());
        let mut last = ledger.last.lock().await;
        *last = None;
        self.saver.store()?.distrust_packs(&subject.team);
        for id in subvolumes {
            changes.extend(self.holds(id).await?.then_some(Change::ForgetStored(id)));
        }
        self.commit_about([subject.clone()], changes).await
    }

    /// A snapshot of an archived sandbox is only a reference to a save of that, until it has been saved itself.
    pub(super) async fn save_stand_ins(self: &Arc<Self>, of: impl Fn(&Subject) -> bool) -> Result<()> {
        let mut unsaved: Vec<_> = self.saver.ledgers.lock().keys().cloned().collect();
        unsaved.retain(|subject| subject.kind == SubjectKind::Snapshot);
        for subject in unsaved {
            if let Some(snapshot) = self.catalog.snapshot(&subject.team.as_str().into(), &subject.id).await?
                && let Some(Stored { address, .. }) = self.stored(snapshot.disk).await?
                && address.subject != subject
                && of(&address.subject)
                && !self.holds(snapshot.disk).await?
                && let Err(error) = self.pass(&subject, Care::Usual).await
                && error.kind != ErrorKind::Damaged
            {
                return Err(error);
            }
        }
        Ok(())
    }

    /// It is boxed since a sandbox's pass may need its team's.
    pub(super) fn pass<'a>(
        self: &'a Arc<Self>,
        subject: &'a Subject,
        care: Care,
    ) -> BoxFuture<'a, Result<Option<Address>>> {
        async move {
            let (store, ledger) = (self.saver.store()?, self.saver.ledger(subject));
            let mut last = ledger.last.lock().await;
            let generation = self.saver.standing.borrow().generation()?;
            last.take_if(|(address, _)| address.save.generation != generation);
            let writer = store.writer(&subject.team, &self.stopping);
            let (trees, shown) = Default::default();
            let pass = Pass {
                engine: self,
                store,
                subject,
                ledger: &ledger,
                generation,
                term: 0,
                floor: Timestamp::MIN,
                last: &mut last,
                writer,
                trees,
                shown,
                guest: None,
            };
            let result = self.on_account_of(self.payer_of(subject).await, pass.run(care)).await;
            if let Err(error) = &result
                && error.kind != ErrorKind::Interrupted
                && !self.stopping.is_cancelled()
                && ledger.fail(error.message.clone())
            {
                tracing::warn!("cannot save {} {}: {error}", subject.kind.as_str(), subject.id);
            }
            self.saver.changed.notify_one();
            result.map(|()| last.as_ref().map(|(address, _)| address.clone()))
        }
        .boxed()
    }
}

impl Pass<'_> {
    async fn run(mut self, care: Care) -> Result<()> {
        let engine = self.engine;
        let sandbox = match (self.subject.kind, self.subject.id.parse()) {
            (SubjectKind::Sandbox, Ok(id)) => match engine.peek(&id).await {
                Err(error) if error.kind == ErrorKind::NoSandbox => None,
                found => Some(found?),
            },
            _ => None,
        };
        let live = sandbox.as_ref().and_then(Sandbox::live);
        let mark = self.ledger.begin(live.map(|live| live.recorded.load(Ordering::Acquire)));
        match (self.subject.kind, sandbox) {
            (SubjectKind::Team, _) => self.save_team().await?,
            (SubjectKind::Snapshot, _) => self.save_snapshot().await?,
            (SubjectKind::Volume, _) if let Some(volume) = engine.volume_for(self.subject).await? => {
                if volume.node == engine.node { self.save_volume(volume).await? } else { self.disown() }
            }
            (_, Some(sandbox)) if sandbox.record().node != engine.node => self.disown(),
            (_, Some(sandbox)) if !matches!(sandbox.record().state, State::Purged { .. }) => {
                let before = sandbox.record().subvolumes();
                self.save_sandbox(&sandbox, care).await.map_err(|error| {
                    match sandbox.record().subvolumes() == before {
                        true => error,
                        false => Error::new(ErrorKind::Interrupted, "the sandbox changed during the save"),
                    }
                })?;
            }
            // Only a recorded intent takes anything out of the store.
            _ if mark.is_some() => self.forget().await?,
            _ => self.ledger.note_gone(),
        }
        if let Some(at) = mark {
            let mark = Mark { node: engine.node.clone(), subject: self.subject.to_string(), at };
            engine.catalog.commit_to(Survives::ServerCrash, vec![Change::ClearUnsaved(mark)]).await?;
        }
        self.ledger.succeed(mark);
        self.engine.saver.upkeep.note_write();
        Ok(())
    }

    /// It has gone to another node, which saves it from here on.
    fn disown(&mut self) {
        *self.last = None;
        self.ledger.note_gone();
    }

    async fn forget(&mut self) -> Result<()> {
        *self.last = None;
        self.forget_before(None).await?;
        if self.subject.kind == SubjectKind::Sandbox {
            // The catalog has none left.
            self.engine.rewrite_operations(self.subject).await?;
        }
        self.ledger.note_gone();
        Ok(())
    }

    async fn forget_before(&self, kept: Option<SaveId>) -> Result<()> {
        if self.subject.kind == SubjectKind::Sandbox {
            self.engine.save_stand_ins(|source| source == self.subject).await?;
        }
        let forget =
            self.store.forget(self.generation, self.subject, |save| kept.is_none_or(|kept| *save < kept));
        self.engine.heed(unless(&self.engine.stopping, forget).await).await
    }

    async fn save_team(&mut self) -> Result<()> {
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

    async fn save_snapshot(&mut self) -> Result<()> {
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

    async fn save_volume(&mut self, volume: Volume) -> Result<()> {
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

    async fn save_sandbox(&mut self, sandbox: &Sandbox, care: Care) -> Result<()> {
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

    /// From here on, the pass is given up if the sandbox lets go of that subvolume.
    fn begin_reading(&mut self, id: SubvolumeId) {
        self.ledger.begin_reading(id, self.writer.cancellation());
    }

    /// What the store has of a subvolume, if it still has that.
    async fn base(&mut self, id: SubvolumeId) -> Result<Option<Stored>> {
        let Some(stored) = self.engine.stored(id).await? else { return Ok(None) };
        if stored.address.subject == *self.subject && stored.address.save.generation == self.generation {
            self.floor = self.floor.max(stored.address.save.at);
        }
        let is_own = self.last.as_ref().is_some_and(|(address, _)| *address == stored.address);
        Ok((is_own || self.writer.borrow(&stored.address).await?).then_some(stored))
    }

    fn show(&mut self, name: &str, id: SubvolumeId, saved: Saved) {
        self.trees.insert(name.into(), saved.tree);
        self.shown.push((id, saved));
    }

    async fn read_whole(&mut self, id: SubvolumeId) -> Result<Saved> {
        let files = self
            .engine
            .with_pool(move |pool| pool.holds(id.0)?.then(|| pool.files(id.0)).transpose())
            .await?;
        Ok(self.writer.add_tree(&Arc::new(files.ok_or_else(|| nowhere(id))?), None, Scope::default())?)
    }

    /// Its team's pass uploads a template, so that twenty new sandboxes do not each.
    async fn add_template(&mut self, id: SubvolumeId) -> Result<Template> {
        let template = self.engine.catalog.template_by_id(id).await?.ok_or_else(|| nowhere(id))?;
        let last = self.last.as_ref().filter(|(_, commit)| commit.definition["template"]["id"] == id.0);
        let tree = match last.and_then(|(_, commit)| commit.trees.get(TEMPLATE)) {
            Some(tree) => *tree,
            None => {
                if self.base(id).await?.is_none() {
                    self.engine.pass(&of_team(&template.team), Care::Usual).await?;
                }
                self.base(id).await?.ok_or_else(|| nowhere(id))?.saved.tree
            }
        };
        self.trees.insert(TEMPLATE.into(), tree);
        Ok(template)
    }

    fn add_upper(
        &mut self,
        id: SubvolumeId,
        files: Option<Arc<Files>>,
        base: Option<Stored>,
        scope: Scope<'_>,
    ) -> Result<Saved> {
        let base = base.map(|base| base.saved);
        let saved = match files {
            // Dropping a capture deletes it.
            Some(files) => block_in_place(|| self.writer.add_tree(&{ files }, base.as_ref(), scope))?,
            None => base.ok_or_else(|| nowhere(id))?,
        };
        self.show(UPPER, id, saved.clone());
        Ok(saved)
    }

    async fn add_memory(&mut self, image: &MemoryImage) -> Result<()> {
        let (saved, guest) = match self.base(image.id).await?.and_then(|base| Some((base.saved, base.guest?)))
        {
            Some(known) => known,
            None => {
                // One that is damaged would fail every pass, and cannot be restored here either.
                let Ok(opened) = self.engine.open_image(image).await else { return Ok(()) };
                let Ok(program) = block_in_place(|| self.engine.runtimes.guest_of(&opened.directory)) else {
                    return Ok(());
                };
                (self.read_whole(image.id).await?, self.writer.add_blob(&program)?)
            }
        };
        self.guest = Some((image.id, guest));
        self.show(MEMORY, image.id, saved);
        Ok(())
    }

    fn sandbox_id(&self) -> Option<SandboxId> {
        self.subject.id.parse().ok().filter(|_| self.subject.kind == SubjectKind::Sandbox)
    }

    async fn with_meter(&self, mut commit: Commit) -> Result<Commit> {
        if let Some(sandbox) = self.sandbox_id() {
            commit.definition["meter"] = serde_json::json!(self.engine.catalog.meter(&sandbox).await?);
        }
        Ok(commit)
    }

    /// Writes nothing if the last commit says the same.
    async fn commit(&mut self, at: Timestamp, definition: &impl Serialize) -> Result<()> {
        let commit = Commit {
            trees: self.trees.clone(),
            blobs: self.guest.iter().map(|(_, guest)| (GUEST.into(), *guest)).collect(),
            definition: serde_json::to_value(definition).map_err(anyhow::Error::from)?,
        };
        let same = self.last.take().filter(|(_, last)| *last == commit);
        let is_new = same.is_none();
        let address = match same {
            Some((address, _)) => address,
            None => {
                let at = at.max(self.floor + Duration::from_millis(1));
                self.floor = at;
                let address = Address {
                    subject: self.subject.clone(),
                    save: SaveId::new(self.generation, self.term, at),
                };
                self.engine.reach_horizon(address.save).await?;
                let whole = self.with_meter(commit.clone()).await?;
                self.engine.heed(self.writer.commit(&address, &whole).await).await?;
                crash::point("save.committed");
                address
            }
        };
        let note = |(id, saved): &(SubvolumeId, Saved)| {
            let guest = self.guest.filter(|(image, _)| image == id).map(|(_, guest)| guest);
            Stored { address: address.clone(), saved: saved.clone(), guest }.put(*id)
        };
        let mut changes: Vec<_> = self.shown.iter().map(note).collect::<Result<_>>()?;
        if let Some(sandbox) = self.sandbox_id().filter(|_| is_new) {
            let own = [UPPER, MEMORY].iter().filter_map(|name| commit.trees.get(*name));
            changes.push(Change::meter(sandbox, vec![Entry::Saved(Size(own.map(|tree| tree.bytes).sum()))]));
        }
        *self.last = Some((address, commit));
        Ok(self.engine.catalog.commit_to(Survives::ServerCrash, changes).await?)
    }
}

/// Memory fits only a whole disk, and may hold what was left out of it.
fn fitting<'a>(memory: &'a Option<MemoryImage>, upper: &Saved) -> Option<&'a MemoryImage> {
    memory.as_ref().filter(|image| !image.opened && upper.partial.is_empty())
}

fn nowhere(id: SubvolumeId) -> Error {
    Error::new(ErrorKind::Damaged, format!("subvolume {id} is neither in the pool nor in this store"))
}
