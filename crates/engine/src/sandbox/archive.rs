//! Giving up a sandbox's place in the pool, and fetching it from the store again.

use std::sync::Arc;

use hibernal_disk::Kind;
use hibernal_store::{Address, Subject, unless};
use tokio_util::sync::CancellationToken;

use super::Sandbox;
use super::turn::Turn;
use crate::model::{self, Depth, Event, EventKind, MemoryImage, Reason, Recovery, Size, State};
use crate::store::{self, Care};
use crate::subvolumes::Scratch;
use crate::{Error, ErrorKind, Progress, Result, crash};

/// How many earlier saves are tried, in search of one that is intact.
const MOST_FALLBACKS: usize = 200;

impl Sandbox {
    /// False if it was archived already.
    pub(super) async fn archive(&self, reason: Reason) -> Result<bool> {
        self.subject()?;
        self.engine.saver.generation().await?;
        self.transition(move |turn| async move { turn.sleep(Depth::Hibernated, reason).await }).await?;
        self.archive_if_on_disk(reason).await
    }

    /// The disk goes only after a save of every file has been read back from the store. A wake meanwhile wins.
    pub(crate) async fn archive_if_on_disk(&self, reason: Reason) -> Result<bool> {
        let (engine, subject, before) = (&self.engine, self.subject()?, self.present_record()?);
        let wanted = || {
            Error::new(ErrorKind::Interrupted, "the sandbox was woken or changed while it was being archived")
        };
        match before.state {
            State::Archived => return Ok(false),
            State::Hibernated | State::Stopped => {}
            _ => return Err(wanted()),
        }
        let address = engine.save_now(subject.clone(), Care::Thorough).await?.ok_or_else(wanted)?;
        let stored = engine.stored(before.disk).await?.ok_or_else(wanted)?;
        if !stored.saved.partial.is_empty() {
            let message = "the sandbox has files that are left out of its saves, and archiving would lose them; \
                           delete them, or stop leaving them out";
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        let store = engine.saver.store()?;
        let mut commit = store.commit_at(&address).await?;
        if before.memory.is_some() && !store::has_memory(&commit) {
            let message =
                "the sandbox's memory image cannot be read; stop the sandbox to archive its files alone";
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        // It stays in the pool.
        commit.trees.remove(store::TEMPLATE);
        let read_back = engine.read_back(&subject, &commit, before.subvolumes());
        let verified = engine.on_account_of(Some(self.id()), read_back).await;
        verified.map_err(|error| error.context("the sandbox stays in the pool"))?;
        crash::point("archive.verified");
        self.transition(move |turn| async move {
            let (engine, record) = (&turn.engine, turn.draft()?);
            let is_same = (record.changed_at, record.disk, &record.memory)
                == (before.changed_at, before.disk, &before.memory);
            let (disk, version) = (record.disk, stored.saved.version);
            if !is_same || engine.with_pool(move |pool| pool.has_changed(disk.0, version)).await? {
                return Err(wanted());
            }
            let (stand_in, image) = (engine.reserve().await?, engine.reserve().await?);
            let memory = record.memory.clone().map(|memory| MemoryImage { id: image.id, ..memory });
            let changes = store::stand_ins(&address, &commit, stand_in.id, Some(image.id))?;
            let image = memory.is_some().then_some(image);
            let record = model::Sandbox {
                state: State::Archived,
                disk: stand_in.id,
                shared: Size(0),
                memory,
                ..record
            };
            turn.announce_with(record, Event::now(EventKind::Archived, reason).about(address.save), changes)
                .await?;
            image.into_iter().chain([stand_in]).for_each(|scratch| _ = scratch.keep());
            crash::point("archive.recorded");
            turn.halt().await?;
            engine.janitor.dispose(disk);
            Ok(true)
        })
        .await
    }

    /// Brings an archived sandbox into the pool, and leaves it asleep.
    pub(crate) async fn prefetch(&self, progress: Arc<Progress>) -> Result<()> {
        self.transition(|turn| async move { turn.download_with(progress).await }).await
    }

    /// Adds to the report of damage the newest save that has none.
    async fn offer_earlier_save(&self, error: Error, subject: Subject) -> Error {
        let search = async {
            let store = self.engine.saver.store()?;
            let mut checker = store.checker(&subject.team, Arc::default());
            for save in store.history(&subject).await?.into_iter().rev().take(MOST_FALLBACKS) {
                let address = Address { subject: subject.clone(), save };
                let check = async { checker.check(&store.commit_at(&address).await?).await };
                match unless(&self.engine.stopping, check).await.map_err(Error::from) {
                    Err(error) if error.kind == ErrorKind::Damaged => {}
                    result => return result.map(|()| Some(save)),
                }
            }
            Ok(None)
        };
        let advice = match search.await {
            Ok(Some(save)) => {
                let command = format!("hibernal rollback {} {save}", subject.id);
                format!("the newest intact save is from {:.0}, and \"{command}\" goes back to it", save.at)
            }
            _ => "\"hibernal verify\" shows which saves are intact".into(),
        };
        Error { message: format!("cannot fetch the sandbox: {error}; {advice}"), ..error }
    }
}

impl Turn {
    /// Leaves an archived sandbox hibernated or stopped.
    pub(super) async fn download(&self) -> Result<()> {
        Box::pin(self.download_with(Arc::default())).await
    }

    async fn download_with(&self, progress: Arc<Progress>) -> Result<()> {
        if self.present_record()?.state != State::Archived {
            return Ok(());
        }
        let (mut record, cancelled) = (self.draft()?, self.engine.stopping.child_token());
        *self.cell.download.lock() = Some((progress.clone(), cancelled.clone()));
        let fetch = self.fetch_all(&mut record, &progress, &cancelled);
        let fetched = self.engine.on_account_of(Some(self.id()), fetch).await;
        *self.cell.download.lock() = None;
        let disk = match fetched {
            Err(error) if error.kind == ErrorKind::Damaged => {
                return Err(self.offer_earlier_save(error, self.subject()?).await);
            }
            fetched => fetched?,
        };
        crash::point("download.filled");
        let (stand_in, state) =
            (record.disk, if record.memory.is_some() { State::Hibernated } else { State::Stopped });
        let event = Event::now(EventKind::Downloaded, Reason::Requested);
        self.announce(model::Sandbox { state, disk: disk.id, ..record }, event).await?;
        disk.keep();
        self.engine.janitor.dispose(stand_in);
        Ok(())
    }

    /// Damaged memory costs only the processes.
    async fn fetch_all(
        &self,
        record: &mut model::Sandbox,
        progress: &Arc<Progress>,
        cancelled: &CancellationToken,
    ) -> Result<Scratch> {
        let engine = &self.engine;
        let disk = engine.stand_in_for(record.disk).await?;
        let image = record.memory.as_ref().map(|image| (image.id, Kind::Image));
        let parts: Vec<_> =
            [(record.template, Kind::Template), (disk.id, Kind::Disk)].into_iter().chain(image).collect();
        let fetch = engine.begin_fetch(&parts, Some(record.template), progress, cancelled).await?;
        for (id, kind) in parts {
            match fetch.subvolume(id, kind).await {
                Err(error) if error.kind == ErrorKind::Damaged && kind == Kind::Image => {
                    record.lose_memory(Recovery::now(Reason::RestoreFailed, Some(error.message)));
                }
                result => result?,
            }
        }
        // Files that shared blocks, or that a fork had for free, each count now. That must not leave the disk over its quota.
        let id = disk.id;
        let used = Size(engine.with_pool(move |pool| pool.usage(id.0)).await?);
        let fits = used < record.resources.disk;
        record.shared = if fits { Size(0) } else { used };
        if fits { Ok(disk) } else { engine.copy(id, Kind::Disk).await }
    }
}
