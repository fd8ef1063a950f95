//! Whether the host has room for one more running sandbox. Idle ones make way before anybody is refused.

use std::sync::Arc;

use tokio::sync::MutexGuard;

use crate::model::{Depth, Reason, Size, State};
use crate::{Engine, Error, ErrorKind, Result, Sandbox};

pub(crate) async fn available_memory() -> Option<Size> {
    let table = tokio::fs::read_to_string("/proc/meminfo").await.ok()?;
    let kibibytes =
        table.lines().find_map(|line| line.strip_prefix("MemAvailable:")?.split_whitespace().next());
    Some(Size(kibibytes?.parse::<u64>().ok()? << 10))
}

impl Engine {
    /// Until the guard is dropped no other sandbox is admitted, so the caller can make its own count first.
    pub(crate) async fn find_place(self: &Arc<Self>) -> Result<Option<MutexGuard<'_, ()>>> {
        self.require_ready()?;
        let Some(most) = self.settings.max_running else { return Ok(None) };
        let alone = self.placing.lock().await;
        while self.registry.cells().iter().filter(|cell| cell.takes_a_place()).count() >= most {
            self.evict_one(Depth::Frozen, || format!("the host runs its limit of {most} sandboxes")).await?;
        }
        Ok(Some(alone))
    }

    pub(crate) async fn find_memory(self: &Arc<Self>) -> Result<()> {
        while let Some(free) = available_memory().await.filter(|free| *free < self.settings.min_free_memory) {
            self.evict_one(Depth::Hibernated, || format!("the host has only {free} of memory free")).await?;
        }
        Ok(())
    }

    /// Frozen ones go first, and then those that have been quiet longest.
    async fn evict_one(self: &Arc<Self>, depth: Depth, problem: impl FnOnce() -> String) -> Result<()> {
        let mut cells = self.registry.cells();
        cells.sort_by_cached_key(|cell| {
            (cell.record().state != State::Frozen, cell.activity.last().map(|last| last.0))
        });
        for cell in cells {
            if Sandbox::new(self, cell).make_way(depth, Reason::HostFull).await {
                return Ok(());
            }
        }
        self.telemetry.note_refusal();
        Err(Error::new(ErrorKind::NoRoom, format!("{}, and no sandbox is idle; try again later", problem())))
    }
}
