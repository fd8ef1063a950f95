//! A sandbox's saves: asking for one, how they stand, and its history.

use std::sync::Arc;
use std::time::Duration;

use hibernal_catalog::Change;
use hibernal_store::{Address, Subject};

use super::{Point, Sandbox, journal};
use crate::model::{self, MemoryImage, State};
use crate::snapshots::Seed;
use crate::store::{self, Care, SandboxSave};
use crate::{Engine, Error, ErrorKind, Result, SaveId};

#[derive(Debug, Clone, Default)]
pub struct Saving {
    /// The newest save of the disk that the sandbox has now.
    pub last: Option<SaveId>,
    /// The age of the oldest write that is not in the store. Only the sandbox's own node knows it.
    pub lag: Option<Duration>,
    pub failure: Option<String>,
    /// Whether the workload stands still until the store catches up.
    pub is_held: bool,
    /// The bytes done and in all, while the sandbox is being fetched.
    pub download: Option<(u64, u64)>,
}

impl Engine {
    /// As last seen, which is at most half a second ago. `None` for a sandbox of whose writes none is saved.
    pub async fn saving_of(&self, record: &model::Sandbox) -> Option<Saving> {
        self.saver.store().ok().filter(|_| !matches!(record.state, State::Purged { .. }))?;
        let (subject, cell) = (store::of_sandbox(record), self.registry.find(&record.id));
        if subject.is_none() && record.writable_volumes().next().is_none() {
            return None;
        }
        let stored = self.stored(record.disk).await.ok().flatten();
        Some(Saving {
            last: stored
                .filter(|stored| Some(&stored.address.subject) == subject.as_ref())
                .map(|stored| stored.address.save),
            lag: (record.node == self.node).then(|| self.saver.lag_of(record).unwrap_or_default()),
            failure: self.saver.failure_of(record),
            is_held: cell.as_ref().and_then(|cell| cell.live()).is_some_and(|live| live.gate.is_held()),
            download: cell.and_then(|cell| cell.download.lock().as_ref().map(|(progress, _)| progress.get())),
        })
    }
}

impl Sandbox {
    pub(super) fn subject(&self) -> Result<Subject> {
        let record = self.record();
        self.engine.saver.store()?;
        if matches!(record.state, State::Purged { .. }) {
            self.present_record()?;
        }
        store::of_sandbox(&record)
            .ok_or_else(|| Error::new(ErrorKind::Conflict, "an ephemeral sandbox is not saved"))
    }

    async fn flush_mounts(&self) -> Result<()> {
        let record = self.record();
        let volumes = futures_util::future::try_join_all(
            record.writable_volumes().map(|id| self.engine.flush_volume(id)),
        );
        tokio::try_join!(volumes, self.engine.flush_buckets(self)).map(drop)
    }

    /// Returns once all that was written before is in the store, and what was written to its mounts is saved too.
    pub async fn save_now(&self) -> Result<SaveId> {
        self.present_record()?;
        let subject = self.subject()?;
        self.flush_mounts().await?;
        // Or a command whose end the caller has seen could be saved as running.
        drop(tokio::time::timeout(journal::PATIENCE, journal::catch_up(self)).await);
        let saved = self.engine.save_now(subject, Care::Usual).await?;
        saved.map(|address| address.save).ok_or_else(|| Error::no_sandbox(self.id()))
    }

    pub(super) fn is_saved(&self) -> bool {
        self.engine.saver.store().is_ok() && self.record().is_persistent()
    }

    /// Returns once all that was written before is in the store, or for a sandbox that is not saved on the disk.
    pub async fn flush(&self) -> Result<Option<SaveId>> {
        if self.is_saved() {
            return self.save_now().await.map(Some);
        }
        self.flush_mounts().await?;
        self.flush_cache().await?;
        // Unlike a sync, this writes out no other sandbox's data.
        let disk = self.present_record()?.disk;
        self.engine.with_pool(move |pool| pool.capture(disk.0).map(|_| None)).await
    }

    /// Like [`Engine::saving_of`], but after a look at the disk.
    pub async fn saving(&self) -> Option<Saving> {
        if let Ok(subject) = self.subject() {
            self.engine.look_at(&subject, self).await;
        }
        self.engine.saving_of(&self.record()).await
    }

    /// Oldest first.
    pub async fn history(&self) -> Result<Vec<SaveId>> {
        let (subject, store) = (self.subject()?, self.engine.saver.store()?);
        if self.record().has_stale_saves {
            self.require_own()?;
            self.engine.save_now(subject.clone(), Care::Usual).await?;
        }
        Ok(store.history(&subject).await?)
    }

    /// The saves from before a reset are gone, unless there has been another since `saved` was the record.
    pub(crate) async fn note_stale_saves_gone(&self, saved: &model::Sandbox) -> Result<()> {
        let turn = self.turn().await;
        let record = model::Sandbox { has_stale_saves: false, ..(*turn.record()).clone() };
        if record.resets == saved.resets { turn.save(record, Vec::new()).await } else { Ok(()) }
    }

    /// Its subvolumes are still to be fetched. The caller holds `template_use`.
    pub(crate) async fn seed_of_save(&self, point: Point) -> Result<Seed> {
        let (engine, history) = (&self.engine, self.history().await?);
        let address = Address { subject: self.subject()?, save: point.among(&history, "history")? };
        let commit = engine.saver.store()?.commit_at(&address).await?;
        let SandboxSave { sandbox: mut saved, template, .. } = store::definition(&address, &commit)?;
        engine.adopt_template(&template, &address, &commit).await?;

        let mut scratch = vec![engine.reserve().await?, engine.reserve().await?];
        let (disk, image) = (scratch[0].id, scratch[1].id);
        let changes: Vec<Change> = store::stand_ins(&address, &commit, disk, Some(image))?;
        engine.catalog.commit(changes).await?;
        let (spans, ancestors) = (saved.spans_up_to(address.save.at), saved.descent());
        let memory = saved.memory.filter(|_| store::has_memory(&commit)).map(|memory| MemoryImage {
            id: image,
            is_copy: true,
            ..memory
        });
        scratch.truncate(1 + usize::from(memory.is_some()));
        engine.keys.lock_if_foreign(&saved.id, &mut saved.sealed_env);
        // The policy is today's, which may be stricter.
        let (egress, mounts) = self.record().reach(&saved.mounts);
        Ok(Seed {
            egress,
            mounts,
            ancestors,
            disk,
            files: model::Size(store::tree(&address, &commit, store::UPPER)?.bytes),
            memory,
            resources: saved.resources,
            services: saved.services,
            env: engine.keys.unseal(&saved.id, &saved.sealed_env)?,
            leave_out: saved.saving.leave_out,
            spans,
            origin: Some(format!("save {} of {}", address.save, saved.id)),
            _scratch: Arc::new(scratch),
            template_name: saved.template_name,
            docker: saved.docker,
            isolation: Some(saved.isolation),
            ..engine.seed_of_template(template)
        })
    }
}
