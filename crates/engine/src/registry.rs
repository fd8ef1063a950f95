//! The sandboxes that are in memory: those with processes, and those that a request is using.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use hibernal_catalog::Catalog;
use hibernal_net::Link;
use hibernal_runtime::Instance;
use parking_lot::Mutex;
use tokio::task::AbortHandle;
use tokio_util::sync::CancellationToken;

use crate::activity::Activity;
use crate::gate::Gate;
use crate::guest::Guest;
use crate::locks::Locks;
use crate::meters::Watch;
use crate::model::{NodeId, Sandbox, SandboxId, State};
use crate::{Progress, Result};

type Cells = Mutex<HashMap<SandboxId, Weak<Cell>>>;

#[derive(Debug, Default)]
pub(crate) struct Registry {
    cells: Arc<Cells>,
    /// A record of this node's changes only through its cell, so one read under its lock cannot be stale.
    loading: Locks<SandboxId>,
}

/// The one place in memory for a sandbox. Only the holder of `turn` changes it.
#[derive(Debug)]
pub(crate) struct Cell {
    pub(crate) turn: Arc<tokio::sync::Mutex<()>>,
    record: Mutex<Arc<Sandbox>>,
    live: Mutex<Option<Arc<Live>>>,
    pub(crate) activity: Arc<Activity>,
    /// Cancels the dump that is going on in the background, if one is.
    dump: Mutex<Option<CancellationToken>>,
    pub(crate) download: Mutex<Option<(Arc<Progress>, CancellationToken)>>,
    /// The keys whose receipts a task is seeing to.
    pub(crate) concluding: Mutex<HashSet<String>>,
    /// Cancelled, and replaced, when the tokens are rotated.
    pub(crate) rotated: Mutex<CancellationToken>,
    /// Set from when a wake is admitted until it has ended.
    pub(crate) is_waking: AtomicBool,
    cells: Arc<Cells>,
}

/// What exists while a sandbox has processes.
#[derive(Debug)]
pub(crate) struct Live {
    pub(crate) instance: Arc<dyn Instance>,
    pub(crate) link: Arc<Link>,
    pub(crate) trusts_authority: AtomicBool,
    /// Freezes and thaws go through this.
    pub(crate) gate: Gate,
    /// Cancelled once the services that a boot has started are ready, or have had their time.
    pub(crate) ready: CancellationToken,
    /// Absent while frozen.
    pub(crate) guest: Mutex<Option<Guest>>,
    /// The revision of the guest's journal up to which commands are in the catalog.
    pub(crate) recorded: AtomicU64,
    /// How much output has gone into the catalog.
    pub(crate) kept_bytes: AtomicU64,
    pub(crate) watch: Mutex<Watch>,
    /// The tasks that look after services, by name.
    pub(crate) keepers: Mutex<HashMap<String, AbortHandle>>,
}

impl Registry {
    pub(crate) fn find(&self, id: &SandboxId) -> Option<Arc<Cell>> {
        self.cells.lock().get(id).and_then(Weak::upgrade)
    }

    pub(crate) async fn lock(&self, id: &SandboxId) -> tokio::sync::OwnedMutexGuard<()> {
        self.loading.lock(id.clone()).await
    }

    /// The cell of another node's sandbox is the caller's alone.
    pub(crate) async fn load(
        &self,
        id: &SandboxId,
        catalog: &Catalog,
        node: &NodeId,
    ) -> Result<Option<Arc<Cell>>> {
        if let Some(cell) = self.find(id) {
            return Ok(Some(cell));
        }
        let _alone = self.lock(id).await;
        let house = |record: Arc<Sandbox>| {
            if record.node == *node { self.insert(record) } else { self.cell_for(record) }
        };
        match self.find(id) {
            Some(cell) => Ok(Some(cell)),
            None => Ok(catalog.sandbox(id).await?.map(Arc::new).map(house)),
        }
    }

    /// For a sandbox that nobody else can be loading.
    pub(crate) fn insert(&self, record: Arc<Sandbox>) -> Arc<Cell> {
        let (id, cell) = (record.id.clone(), self.cell_for(record));
        self.cells.lock().insert(id, Arc::downgrade(&cell));
        cell
    }

    /// For a sandbox that has gone to another node.
    pub(crate) fn forget(&self, id: &SandboxId) {
        self.cells.lock().remove(id);
    }

    fn cell_for(&self, record: Arc<Sandbox>) -> Arc<Cell> {
        let activity = Arc::<Activity>::default();
        activity.note_state(record.state);
        let cell = Cell {
            turn: Arc::default(),
            record: Mutex::new(record),
            live: Mutex::default(),
            activity,
            dump: Mutex::default(),
            download: Mutex::default(),
            concluding: Mutex::default(),
            rotated: Mutex::default(),
            is_waking: AtomicBool::default(),
            cells: self.cells.clone(),
        };
        Arc::new(cell)
    }

    pub(crate) fn cells(&self) -> Vec<Arc<Cell>> {
        self.cells.lock().values().filter_map(Weak::upgrade).collect()
    }
}

impl Cell {
    pub(crate) fn record(&self) -> Arc<Sandbox> {
        self.record.lock().clone()
    }

    pub(crate) fn set_record(&self, record: Arc<Sandbox>) {
        self.activity.note_state(record.state);
        *self.record.lock() = record;
    }

    pub(crate) fn live(&self) -> Option<Arc<Live>> {
        self.live.lock().clone()
    }

    /// Whether it counts as running.
    pub(crate) fn takes_a_place(&self) -> bool {
        self.is_waking.load(Ordering::Acquire) || self.record().state == State::Running
    }

    pub(crate) fn set_dump(&self, dump: Option<CancellationToken>) {
        *self.dump.lock() = dump;
    }

    pub(crate) fn is_dumping(&self) -> bool {
        self.dump.lock().as_ref().is_some_and(|dump| !dump.is_cancelled())
    }

    pub(crate) fn cancel_dump(&self) {
        self.dump.lock().iter().for_each(CancellationToken::cancel);
    }

    /// For a sandbox whose present state is about to be thrown away.
    pub(crate) fn cancel_dump_and_download(&self) {
        self.cancel_dump();
        self.download.lock().iter().for_each(|(_, download)| download.cancel());
    }

    pub(crate) fn set_live(&self, live: Option<Arc<Live>>) {
        *self.live.lock() = live;
    }
}

impl Drop for Cell {
    fn drop(&mut self) {
        let id = &self.record.get_mut().id;
        let mut cells = self.cells.lock();
        // The sandbox may have been loaded again already.
        if cells.get(id).is_some_and(|cell| cell.strong_count() == 0) {
            cells.remove(id);
        }
    }
}
