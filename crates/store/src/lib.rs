//! Saves in object storage. `docs/store-format.md` describes what is stored, and why that is safe.
//!
//! Every object is written once and never changed. What works on a subvolume blocks its task, and so needs a
//! runtime with threads.

mod attributes;
mod blob;
mod bucket;
mod collect;
mod commit;
mod compact;
mod error;
#[cfg(test)]
mod forged;
mod generation;
mod log;
mod packs;
mod reader;
mod restore;
mod retention;
mod scan;
mod sealing;
mod tally;
mod tree;
mod usage;
mod verify;
mod window;
mod writer;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hibernal_disk::Owners;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub use self::blob::Blob;
use self::bucket::Bucket;
pub use self::collect::{Collected, Keeping};
pub use self::commit::{Address, Commit, SaveId, Subject, SubjectKind};
pub use self::error::{Damage, Error, Result};
pub use self::generation::{Generation, Marker};
use self::packs::Packs;
use self::reader::NodeCache;
pub use self::reader::Reader;
pub use self::retention::Retention;
pub use self::scan::{Saved, Scope};
use self::sealing::Sealing;
pub use self::tally::{Requests, tally};
pub use self::tree::Tree;
pub use self::usage::UsagePage;
pub use self::verify::Checker;
pub use self::window::unless;
pub use self::writer::Writer;

/// Each save or restore may always have one batch and one upload under way. These are for all of them to share.
const SPARE_BATCHES: usize = 4;
const SPARE_UPLOADS: usize = 4;
const SPARE_DOWNLOADS: usize = 12;

#[derive(Debug, Clone)]
pub struct Store(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    bucket: Bucket,
    owners: Owners,
    /// How long a pack is kept after it was first found unused.
    grace: Duration,
    life: OnceLock<String>,
    nodes: NodeCache,
    teams: Mutex<HashMap<String, Arc<Packs>>>,
    batches: Arc<Semaphore>,
    uploads: Arc<Semaphore>,
    downloads: Arc<Semaphore>,
}

impl Store {
    /// Makes no request. Credentials come from the provider's usual variables. `key` opens what is encrypted.
    pub fn open(url: &str, owners: Owners, grace: Duration, key: &[u8; 32]) -> anyhow::Result<Self> {
        Ok(Self(Arc::new(Shared {
            bucket: Bucket::open(url, Sealing::new(key, false))?,
            owners,
            grace,
            life: OnceLock::new(),
            nodes: NodeCache::default(),
            teams: Mutex::default(),
            batches: Arc::new(Semaphore::new(SPARE_BATCHES)),
            uploads: Arc::new(Semaphore::new(SPARE_UPLOADS)),
            downloads: Arc::new(Semaphore::new(SPARE_DOWNLOADS)),
        })))
    }

    /// With `encrypts`, all that is written from here on is encrypted, and a record that is not is refused.
    pub fn use_key(&self, key: &[u8; 32], encrypts: bool) {
        self.bucket().set_sealing(Sealing::new(key, encrypts));
    }

    pub fn encrypts(&self) -> bool {
        self.bucket().sealing().is_on
    }

    fn bucket(&self) -> &Bucket {
        &self.0.bucket
    }

    fn packs(&self, team: &str) -> Arc<Packs> {
        self.0.teams.lock().entry(team.into()).or_default().clone()
    }
}

/// How far a piece of work has come.
#[derive(Debug, Default)]
pub struct Progress {
    done: AtomicU64,
    total: AtomicU64,
}

impl Progress {
    pub fn expect(&self, amount: u64) {
        self.total.fetch_add(amount, Ordering::Relaxed);
    }

    pub fn advance(&self, amount: u64) {
        self.done.fetch_add(amount, Ordering::Relaxed);
    }

    /// What is done, and the total so far as it is known.
    pub fn get(&self) -> (u64, u64) {
        (self.done.load(Ordering::Relaxed), self.total.load(Ordering::Relaxed))
    }
}
