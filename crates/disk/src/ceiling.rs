//! One quota over everything in the pool, which keeps a reserve free.
//!
//! Data that is allowed to fill btrfs takes the last unallocated chunks, and then metadata cannot grow: an
//! overlay mounts read-only, and nothing can be deleted from it.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};

use crate::backing::{self, Space};
use crate::btrfs::{self, Qgroup};

/// Mounting an overlay writes a little, so a full disk or pool gets this much more room while one boots.
pub(crate) const BOOT_SLACK: u64 = 32 << 20;
/// btrfs gives data a tenth of the filesystem at a time, up to this.
const DATA_CHUNK: u64 = 1 << 30;
const METADATA_RESERVE: u64 = 128 << 20;
/// Setting a limit is a write, which an idle pool should be spared.
const TOLERANCE: u64 = 4 << 20;

#[derive(Debug)]
pub(crate) struct Ceiling {
    root: PathBuf,
    qgroups: PathBuf,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    limit: Option<u64>,
    boots: usize,
}

/// Keeps room in the pool for one boot.
#[derive(Debug)]
pub struct BootRoom(Arc<Ceiling>);

impl Ceiling {
    pub(crate) fn open(root: &Path, qgroups: &Path) -> Result<Arc<Self>> {
        let unless_done = |result| btrfs::unless(ErrorKind::AlreadyExists, result);
        unless_done(btrfs::create_qgroup(root, Qgroup::POOL))?;
        for shard in (0..Qgroup::SHARDS).map(Qgroup::shard) {
            unless_done(btrfs::create_qgroup(root, shard))?;
            unless_done(btrfs::attach_qgroup(root, shard, Qgroup::POOL))?;
        }
        let ceiling = Self { root: root.into(), qgroups: qgroups.into(), state: Mutex::default() };
        ceiling.fit().map(|()| Arc::new(ceiling))
    }

    /// The reserve is not counted as free.
    pub(crate) fn space(&self) -> Result<Space> {
        let Space { total, free } = backing::space(&self.root)?;
        Ok(Space { total, free: free.saturating_sub((total / 10).min(DATA_CHUNK) + METADATA_RESERVE) })
    }

    /// Follows the free space, which changes as a loop file grows or others use the same filesystem.
    pub(crate) fn fit(&self) -> Result<()> {
        self.fit_after(|_| ())
    }

    pub(crate) fn boot_room(self: &Arc<Self>) -> Result<BootRoom> {
        let room = BootRoom(self.clone());
        self.fit_after(|state| state.boots += 1).map(|()| room)
    }

    /// Freed blocks count as free at once, but until the next commit a writer gets new chunks in their place.
    fn pinned(&self) -> Result<u64> {
        let path = self.qgroups.with_file_name("allocation/data/bytes_pinned");
        std::fs::read_to_string(&path)?.trim().parse().with_context(|| path.display().to_string())
    }

    fn fit_after(&self, change: impl FnOnce(&mut State)) -> Result<()> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut state);
        let usage = Qgroup::POOL.usage(&self.qgroups)?;
        let least = if state.boots > 0 { usage.unwritten + BOOT_SLACK } else { 1 };
        let wanted = usage.written + self.space()?.free.saturating_sub(self.pinned()?).max(least);
        if state.limit.is_none_or(|limit| limit.abs_diff(wanted) > TOLERANCE) {
            btrfs::limit_qgroup(&self.root, Qgroup::POOL, wanted)?;
            state.limit = Some(wanted);
        }
        Ok(())
    }
}

impl Drop for BootRoom {
    fn drop(&mut self) {
        // If it fails, the next `fit` does the same.
        drop(self.0.fit_after(|state| state.boots -= 1));
    }
}
