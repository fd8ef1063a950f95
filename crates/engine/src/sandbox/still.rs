//! A sandbox at one instant. A copy of a live disk is like a power cut, so its workload is frozen meanwhile.

use std::sync::Arc;

use hibernal_disk::{Files, Version};
use jiff::Timestamp;

use super::Sandbox;
use super::turn::Turn;
use crate::model::{self, Command, State, SubvolumeId};
use crate::{Engine, Error, ErrorKind, Result};

/// With more than this still to be written out, that is done before the workload is held still.
const LITTLE_UNWRITTEN: u64 = 4 << 20;
const MOST_COMMANDS: u32 = 100;

/// What a save shows.
#[derive(Debug)]
pub(crate) struct Capture {
    pub(crate) at: Timestamp,
    pub(crate) record: Arc<model::Sandbox>,
    pub(crate) commands: Vec<Command>,
    /// Absent if the disk is as it was, or is not in the pool.
    pub(crate) files: Option<Arc<Files>>,
}

impl Engine {
    /// Writes most of a disk's data out while its writers still run.
    pub(crate) async fn flush_ahead(&self, SubvolumeId(disk): SubvolumeId) -> Result<()> {
        let flush = move |pool: &hibernal_disk::Pool| match pool.unwritten(disk)? > LITTLE_UNWRITTEN {
            true => pool.capture(disk).map(drop),
            false => Ok(()),
        };
        self.with_pool(flush).await
    }
}

impl Sandbox {
    /// Brings what a VM has cached into the pool.
    pub(super) async fn flush_cache(&self) -> Result<()> {
        let Some(live) = self.cell.live().filter(|_| self.record().state.has_processes()) else {
            return Ok(());
        };
        live.instance.flush().await.map_err(|error| Error::new(ErrorKind::Unavailable, format!("{error:#}")))
    }

    /// Whether no process can have written since `earlier` was the record. Those of a sandbox that was put to sleep
    /// run on for a moment after its record says so.
    fn has_rested_since(&self, earlier: &model::Sandbox) -> bool {
        let (record, live) = (self.record(), self.cell.live());
        let is_still = match record.state {
            State::Running => false,
            State::Frozen => live.is_some_and(|live| live.guest.lock().is_none()),
            State::Hibernated => record.memory.as_ref().is_some_and(|image| !image.opened),
            _ => live.is_none(),
        };
        is_still
            && earlier.state != State::Running
            && (record.disk, record.asleep_since) == (earlier.disk, earlier.asleep_since)
    }

    /// The files are left out if `disk` is still the sandbox's and has that version. A sleeper is captured without
    /// its turn, so that a save never waits for a dump, nor a wake for a save.
    pub(crate) async fn capture(&self, disk: SubvolumeId, known: Option<Version>) -> Result<Capture> {
        let (engine, record) = (&self.engine, self.record());
        let take = async |record: Arc<model::Sandbox>, wants_files: bool| {
            if record.disk != disk {
                return Err(Error::new(
                    ErrorKind::Interrupted,
                    "the sandbox got another disk during the save",
                ));
            }
            let at = engine.saver.tick();
            let files = engine.with_pool(move |pool| {
                (wants_files && pool.holds(disk.0)?).then(|| pool.capture(disk.0)).transpose()
            });
            let commands = async {
                engine.catalog.flush().await?;
                engine.catalog.commands(&record.id, true, MOST_COMMANDS).await
            };
            let (files, commands) = tokio::join!(files, commands);
            Ok(Capture { at, files: files?.map(Arc::new), commands: commands?, record })
        };
        let has_changed = async || {
            let check = move |pool: &hibernal_disk::Pool| match known {
                Some(version) => Ok(pool.holds(disk.0)? && pool.has_changed(disk.0, version)?),
                None => Ok(true),
            };
            engine.with_pool(check).await
        };

        let unchanged = take(record.clone(), false).await?;
        let was_resting = self.has_rested_since(&record);
        self.flush_cache().await?;
        if !has_changed().await? {
            return Ok(unchanged);
        }
        if was_resting {
            let captured = take(record.clone(), true).await?;
            if self.has_rested_since(&record) {
                return Ok(captured);
            }
        }
        self.engine.flush_ahead(self.record().disk).await?;
        let turn = self.turn().await;
        let _place = engine.await_capture().await?;
        turn.frozen(take(turn.record(), true)).await
    }
}

impl Turn {
    /// Runs `work` with no process running.
    pub(super) async fn held_still<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        if self.present_record()?.state == State::Running {
            self.engine.flush_ahead(self.record().disk).await?;
        }
        self.frozen(work).await
    }

    async fn frozen<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let Some(live) = self.cell.live().filter(|_| self.record().state == State::Running) else {
            self.flush_cache().await?;
            return work.await;
        };
        live.gate.freeze().await?;
        let result = work.await;
        self.carry_on().await.and(result)
    }

    /// Runs `work`, which ends the processes, with none running. No guest can prevent that, so `work` is told if the
    /// disk may lack the last writes.
    pub(super) async fn at_last<T, F: Future<Output = Result<T>>>(
        &self,
        work: impl FnOnce(Option<String>) -> F,
    ) -> Result<T> {
        let Some(live) = self.cell.live() else { return work(None).await };
        live.gate.pause().await?;
        let loss =
            self.flush_cache().await.err().map(|error| format!("its last writes may be lost: {error}"));
        let result = work(loss).await;
        Box::pin(self.carry_on()).await.and(result)
    }

    /// As [`Self::at_last`], but it leaves a sandbox alone whose writes are on the disk at once.
    pub(super) async fn before_stop<T, F: Future<Output = Result<T>>>(
        &self,
        work: impl FnOnce(Option<String>) -> F,
    ) -> Result<T> {
        if self.record().isolation.has_disk_image() { self.at_last(work).await } else { work(None).await }
    }

    async fn carry_on(&self) -> Result<()> {
        if let Some(live) = self.cell.live().filter(|_| self.record().state == State::Running) {
            live.gate.thaw().await?;
            self.wake_for_access().await?;
        }
        Ok(())
    }
}
