//! What this server knows of one team's packs. It only spares uploads, so any of it may be forgotten.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;

use crate::blob::{Blob, Hash, PackId};
use crate::{SaveId, Subject};

const REMEMBERED_BLOBS: usize = 1 << 18;

/// The packs that an unfinished save refers to, each with when it was last known not to be condemned.
pub(crate) type Pins = Mutex<HashMap<PackId, Timestamp>>;

#[derive(Debug)]
pub(crate) struct Packs {
    blobs: quick_cache::sync::Cache<Hash, Blob>,
    /// When each was uploaded or last found in use. No collector deletes it within the grace period after that.
    vouched: Mutex<HashMap<PackId, Timestamp>>,
    /// When damage was last found. A collection reads no data, and so would vouch for a bad pack again.
    distrusted: Mutex<Timestamp>,
    pins: Mutex<Vec<Weak<Pins>>>,
    /// The first of each subject's commits since its last good one. Any of these may yet be taken back.
    pub(crate) doubtful: Mutex<HashMap<Subject, SaveId>>,
}

impl Default for Packs {
    fn default() -> Self {
        let blobs = quick_cache::sync::Cache::new(REMEMBERED_BLOBS);
        let (vouched, distrusted, pins, doubtful) = Default::default();
        Self { blobs, vouched, distrusted, pins, doubtful }
    }
}

impl Packs {
    pub(crate) fn remember(&self, blob: Blob) {
        self.blobs.insert(blob.hash, blob);
    }

    pub(crate) fn vouch(&self, packs: impl IntoIterator<Item = PackId>, at: Timestamp) {
        self.vouched.lock().extend(packs.into_iter().map(|pack| (pack, at)));
    }

    pub(crate) fn withdraw<'a>(&self, packs: impl Iterator<Item = &'a PackId>) {
        let mut vouched = self.vouched.lock();
        packs.for_each(|pack| _ = vouched.remove(pack));
    }

    pub(crate) fn distrust(&self) {
        *self.distrusted.lock() = Timestamp::now();
    }

    pub(crate) fn forget_before(&self, time: Timestamp) {
        self.vouched.lock().retain(|_, at| *at >= time);
    }

    /// A blob with that hash in a pack that was vouched for recently, which is then pinned.
    pub(crate) fn reuse(&self, hash: &Hash, within: Duration, pins: &Pins) -> Option<Blob> {
        let blob = self.blobs.get(hash).filter(|blob| blob.pack.made_at() > *self.distrusted.lock())?;
        let at = *self.vouched.lock().get(&blob.pack).filter(|at| **at + within > Timestamp::now())?;
        pins.lock().insert(blob.pack, at);
        Some(blob)
    }

    pub(crate) fn new_pins(&self) -> Arc<Pins> {
        let (pins, mut all) = (Arc::default(), self.pins.lock());
        all.retain(|pins| pins.strong_count() > 0);
        all.push(Arc::downgrade(&pins));
        pins
    }

    pub(crate) fn pinned(&self) -> HashSet<PackId> {
        let all = self.pins.lock();
        all.iter().filter_map(Weak::upgrade).flat_map(|pins| pins.lock().clone().into_keys()).collect()
    }
}
