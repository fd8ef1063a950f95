//! What the server does to its store by itself: collecting it, archiving sandboxes, and saving the meters.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures_util::{FutureExt, TryFutureExt};
use hibernal_store::{Keeping, Subject, SubjectKind, unless};
use jiff::Timestamp;
use parking_lot::Mutex;

use crate::model::{Reason, SandboxId, Size};
use crate::{Collected, Engine, ErrorKind, Progress, Result};

/// Unless something was written, or waits to be deleted, there is only history to thin.
const LONGEST_BETWEEN_COLLECTIONS: Duration = Duration::from_hours(24);
const ARCHIVE_CHECK: Duration = Duration::from_secs(2);
const ARCHIVE_RETRY: Duration = Duration::from_mins(10);
/// btrfs frees a deleted disk's space in the background; this is how long that gets before the next goes.
const RECLAIM_PAUSE: Duration = Duration::from_secs(8);
/// The pool is filling when it has less room than this, or than a tenth of its capacity.
const LEAST_ROOM: Size = Size::mib(512);

#[derive(Debug, Default)]
pub(super) struct Upkeep {
    collecting: tokio::sync::Mutex<()>,
    has_work: AtomicBool,
    failure: Mutex<Option<String>>,
}

impl Upkeep {
    pub(super) fn note_write(&self) {
        self.has_work.store(true, Ordering::Release);
    }

    pub(super) fn failure(&self) -> Option<String> {
        self.failure.lock().clone()
    }
}

impl Engine {
    /// `progress` counts saves.
    pub async fn collect(self: &Arc<Self>, progress: Arc<Progress>) -> Result<Collected> {
        let engine = self.clone();
        self.finish(async move {
            let (store, upkeep) = (engine.saver.store()?, &engine.saver.upkeep);
            let (_alone, generation) = (upkeep.collecting.lock().await, engine.saver.generation().await?);
            let _only_node = engine.shared_locks.lock("collection".into()).await?;
            engine.save_stand_ins(|_| true).await?;
            upkeep.has_work.store(false, Ordering::Release);
            let spared = || {
                engine.in_transit().map_err(|error| hibernal_store::Error::Unavailable(error.message)).boxed()
            };
            let keeping = Keeping { retention: &engine.settings.store.retention, spared: &spared };
            let collect = store.collect(generation, &keeping, &progress);
            let mut result = engine.heed(unless(&engine.stopping, collect).await).await;
            if let Err(error) = &mut result
                && error.kind == ErrorKind::Damaged
            {
                error.message = format!("nothing is collected while {error}; see \"hibernal verify\"");
            }
            if result.as_ref().map_or(true, |report| report.bytes_condemned > 0) {
                upkeep.note_write();
            }
            if let Ok(report) = &result {
                engine.count_stored(&report.bytes_by_subject).await?;
            }
            *upkeep.failure.lock() = result.as_ref().err().map(|error| error.message.clone());
            result
        })
        .await
    }

    /// The subjects whose older saves another node may still stand on: those that have just come to it, and the sources
    /// of its unsaved snapshots.
    async fn in_transit(&self) -> Result<HashSet<Subject>> {
        let mut subjects = HashSet::new();
        if self.cluster.is_none() {
            return Ok(subjects);
        }
        for subject in
            self.catalog.unsaved_anywhere().await?.iter().filter_map(|it| it.parse::<Subject>().ok())
        {
            if subject.kind == SubjectKind::Snapshot
                && let Some(snapshot) =
                    self.catalog.snapshot(&subject.team.as_str().into(), &subject.id).await?
            {
                subjects.extend(self.stored(snapshot.disk).await?.map(|stored| stored.address.subject));
            }
            subjects.insert(subject);
        }
        Ok(subjects)
    }

    /// Archives the sandbox that has slept longest, if any is due, and returns why. `retries` holds when each that
    /// failed is next tried.
    async fn archive_oldest(
        self: &Arc<Self>,
        retries: &mut HashMap<SandboxId, Instant>,
    ) -> Result<Option<Reason>> {
        let (room, capacity) = self.with_pool(|pool| Ok((pool.room()?, pool.capacity()?))).await?;
        let (after, now) = (self.settings.store.archive_after, Timestamp::now());
        let (reason, since) = match room < LEAST_ROOM.0.max(capacity / 10) {
            true => (Reason::PoolFull, now),
            false if after.is_zero() => return Ok(None),
            false => (Reason::AsleepLong, now - after),
        };
        retries.retain(|_, at| *at > Instant::now());
        let due = self.catalog.on_disk_since(&self.node, since, retries.len() as u32 + 1).await?;
        let Some(oldest) = due.into_iter().find(|record| !retries.contains_key(&record.id)) else {
            return Ok(None);
        };
        let archived = self.load(&oldest.id).await?.archive_if_on_disk(reason).await;
        if let Err(error) = &archived
            && error.kind != ErrorKind::Interrupted
        {
            retries.insert(oldest.id.clone(), Instant::now() + ARCHIVE_RETRY);
            if oldest.is_persistent() && !self.stopping.is_cancelled() {
                tracing::warn!(sandbox = %oldest.id, "cannot archive the sandbox: {error}");
            }
        }
        Ok(Some(if archived.is_ok() { reason } else { Reason::Reverted }))
    }
}

pub(super) async fn run(engine: Arc<Engine>) {
    let is_owner = || engine.saver.standing.borrow().generation().is_ok();
    let collect = async {
        let mut last = Instant::now();
        while engine
            .stopping
            .run_until_cancelled(tokio::time::sleep(engine.settings.store.grace / 2))
            .await
            .is_some()
        {
            // No node knows whether the others have written.
            if is_owner()
                && engine.is_steward()
                && (engine.cluster.is_some()
                    || engine.saver.upkeep.has_work.load(Ordering::Acquire)
                    || last.elapsed() > LONGEST_BETWEEN_COLLECTIONS)
            {
                last = Instant::now();
                if let Err(error) = engine.collect(Arc::default()).await {
                    tracing::warn!("cannot collect the store: {error}");
                }
            }
        }
    };
    let archive = async {
        let (mut retries, mut pause) = (HashMap::new(), ARCHIVE_CHECK);
        while engine.stopping.run_until_cancelled(tokio::time::sleep(pause)).await.is_some() {
            pause = match if is_owner() { engine.archive_oldest(&mut retries).await } else { Ok(None) } {
                Ok(Some(Reason::PoolFull)) => RECLAIM_PAUSE,
                Ok(Some(_)) => Duration::ZERO,
                _ => ARCHIVE_CHECK,
            };
        }
    };
    let save_usage = async {
        let pause = || tokio::time::sleep(engine.settings.store.usage_interval);
        while engine.stopping.run_until_cancelled(pause()).await.is_some() {
            if is_owner()
                && engine.is_steward()
                && let Err(error) = engine.save_usage().await
                && !engine.stopping.is_cancelled()
            {
                tracing::warn!("cannot save the meters: {error}");
            }
        }
    };
    tokio::join!(collect, archive, save_usage);
}
