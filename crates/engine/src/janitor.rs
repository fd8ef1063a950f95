//! Looks after the pool in the background: deletes what is disposable, and keeps room in it.

use std::sync::Arc;
use std::time::Duration;

use hibernal_catalog::Change;
use hibernal_disk::Pool;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::admission::MIN_POOL_FREE;
use crate::model::{Reason, StateKind, SubvolumeId};
use crate::{Engine, Result, crash};

/// Often enough that no writer can use up a loop file's headroom in between.
const SPACE_CHECK: Duration = Duration::from_millis(500);
/// btrfs frees a deleted disk's space in the background; this is how long that gets before the next goes.
const RECLAIM_PAUSE: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub(crate) struct Janitor {
    disposed: Mutex<Vec<SubvolumeId>>,
    work: Notify,
}

impl Janitor {
    /// The catalog must already list the subvolume as disposable, and nothing may be using it.
    pub(crate) fn dispose(&self, id: SubvolumeId) {
        self.disposed.lock().push(id);
        self.work.notify_one();
    }

    pub(crate) fn look_for_unused_templates(&self) {
        self.work.notify_one();
    }
}

impl Engine {
    /// What cannot be deleted stays marked, and is tried again at the next start.
    pub(crate) async fn delete_disposed(&self) -> Result<()> {
        let mut ids = std::mem::take(&mut *self.janitor.disposed.lock());
        if ids.is_empty() {
            return Ok(());
        }
        let deleted = self.with_pool(move |pool| {
            let complain = |id: &SubvolumeId, error: &anyhow::Error| {
                tracing::error!("cannot delete subvolume {id}: {error:#}")
            };
            ids.retain(|id| pool.delete(id.0).inspect_err(|error| complain(id, error)).is_ok());
            pool.commit().map(|()| ids)
        });
        let forget = |id| Change::Deleted(self.node.clone(), id);
        let deleted = deleted.await?;
        crash::point("purge.disk_deleted");
        let commit =
            || async { Ok(self.catalog.commit(deleted.iter().copied().map(forget).collect()).await?) };
        self.despite_outages(commit).await.unwrap_or(Ok(()))
    }

    /// Purges the sandboxes that were removed longest ago, until their disks should make enough room.
    async fn reclaim(self: &Arc<Self>) -> Result<()> {
        // What can be made again goes first, even if that means waiting for a build to end.
        if self.evict_unused_since(None, jiff::Timestamp::MAX).await? != Some(0) {
            return Ok(());
        }
        let mut freed = 0;
        for removed in self.catalog.sandboxes_in(&self.node, StateKind::Removed).await? {
            if freed >= MIN_POOL_FREE.0 || self.stopping.is_cancelled() {
                break;
            }
            let sandbox = self.load(&removed.id).await?;
            if !self.holds(removed.disk).await? {
                continue;
            }
            freed += sandbox.disk_used().await?.0;
            sandbox.purge_if_removed(Reason::PoolFull).await?;
        }
        Ok(())
    }
}

pub(crate) async fn run(engine: Arc<Engine>) {
    let clean = async {
        loop {
            let Some(collected) = engine.despite_outages(|| engine.collect_templates()).await else { return };
            let pause = if matches!(collected, Ok(false)) { SPACE_CHECK } else { Duration::MAX };
            if let Err(error) = collected.and(engine.delete_disposed().await) {
                tracing::error!("cannot clean the pool: {error}");
            }
            let next = tokio::time::timeout(pause, engine.janitor.work.notified());
            if engine.stopping.run_until_cancelled(next).await.is_none() {
                return;
            }
        }
    };
    let keep_room = async {
        let mut next_reclaim = Instant::now();
        while engine.stopping.run_until_cancelled(tokio::time::sleep(SPACE_CHECK)).await.is_some() {
            let result = match engine.with_pool(Pool::maintain).await {
                Ok(space) if space.free < MIN_POOL_FREE.0 && Instant::now() >= next_reclaim => {
                    next_reclaim = Instant::now() + RECLAIM_PAUSE;
                    engine.reclaim().await
                }
                result => result.map(drop),
            };
            if let Err(error) = result {
                tracing::error!("cannot keep room in the pool: {error}");
            }
        }
    };
    tokio::join!(clean, keep_room, crate::cache::expire(&engine));
}
