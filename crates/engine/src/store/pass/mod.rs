//! One save of one subject.

mod subjects;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hibernal_catalog::{Change, Mark, Survives};
use hibernal_disk::Files;
use hibernal_store::{
    Address, Blob, Commit, Generation, SaveId, Saved, Scope, Store, Subject, SubjectKind, Tree, Writer,
    unless,
};
use jiff::Timestamp;
use serde::Serialize;
use tokio::task::block_in_place;

use super::ledger::Ledger;
use super::{GUEST, MEMORY, Stored, TEMPLATE, UPPER, of_team, sandbox_of};
use crate::model::{Entry, MemoryImage, Size, State, SubvolumeId, Template};
use crate::{Engine, Error, ErrorKind, Result, Sandbox, crash};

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
        let sandbox = match sandbox_of(self.subject) {
            Some(id) => match engine.peek(&id).await {
                Err(error) if error.kind == ErrorKind::NoSandbox => None,
                found => Some(found?),
            },
            None => None,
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

    async fn with_meter(&self, mut commit: Commit) -> Result<Commit> {
        if let Some(sandbox) = sandbox_of(self.subject) {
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
        if let Some(sandbox) = sandbox_of(self.subject).filter(|_| is_new) {
            let own = [UPPER, MEMORY].iter().filter_map(|name| commit.trees.get(*name));
            changes.push(Change::meter(sandbox, vec![Entry::Saved(Size(own.map(|tree| tree.bytes).sum()))]));
        }
        *self.last = Some((address, commit));
        Ok(self.engine.catalog.commit_to(Survives::ServerCrash, changes).await?)
    }
}

fn nowhere(id: SubvolumeId) -> Error {
    Error::new(ErrorKind::Damaged, format!("subvolume {id} is neither in the pool nor in this store"))
}
