//! Keeping the store up to date, and getting things back from it.
//!
//! A change to a record marks its subject as unsaved in the same commit of the catalog, and a change to a running
//! sandbox's files is found by asking the pool. Either leads to a [pass](pass), which saves the subject as it is then.

mod definition;
mod driver;
mod fetch;
mod head;
mod horizon;
mod ledger;
mod operations;
mod pass;
mod recover;
mod rehearse;
mod standing;
mod teams;
mod upkeep;
mod usage;
mod verify;
mod volumes;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use hibernal_catalog::{Catalog, Change, Mark};
use hibernal_disk::{Owners, Pool};
use hibernal_runtime::container::{ID_COUNT, ROOT_ID};
use hibernal_store::{Store, Subject};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, SemaphorePermit, watch};

pub(crate) use self::definition::*;
pub(crate) use self::head::{Head, abandon, rehome_volume};
use self::ledger::Ledger;
pub(crate) use self::pass::Care;
pub use self::recover::{Recover, Recovered, RecoveredSandbox};
use self::standing::Membership;
pub use self::standing::Standing;
pub use self::verify::{Damaged, Verified};
pub(crate) use self::volumes::renamed;
use crate::locks::Locks;
use crate::model::{self, NodeId, SaveSettings, SubvolumeId};
use crate::{Engine, Error, ErrorKind, Result, StoreSettings, admission};

/// btrfs makes them one after another, and those that wait for it stand still and are served in no order.
const CAPTURES: usize = 3;
/// It also clears away only one deleted subvolume in each transaction, and until then that holds its space.
const MOST_PENDING_DELETIONS: usize = 4096;
const DELETION_PAUSE: Duration = Duration::from_millis(100);

pub(crate) const OWNERS: Owners = Owners { first: ROOT_ID, count: ID_COUNT };

#[derive(Debug)]
pub(crate) struct Saver {
    store: Option<Store>,
    /// Set on a server that has ever had a store, which keeps its marks for when that is back.
    keeps_marks: bool,
    /// Whether it had had one before it started.
    was_member: bool,
    standing: watch::Sender<Standing>,
    /// Locked while the standing is being changed.
    membership: tokio::sync::Mutex<Option<Membership>>,
    recovering: tokio::sync::Mutex<()>,
    /// For subjects that are unsaved or have processes.
    ledgers: Mutex<HashMap<Subject, Arc<Ledger>>>,
    changed: Notify,
    captures: Semaphore,
    clock: Mutex<Timestamp>,
    /// One for each subvolume that is being fetched.
    fetches: Locks<SubvolumeId>,
    /// One for each sandbox whose operations are being written.
    logs: Locks<Subject>,
    upkeep: upkeep::Upkeep,
}

#[derive(Debug)]
pub struct StoreStatus {
    pub url: String,
    pub standing: Standing,
    /// How many sandboxes, snapshots, volumes and teams have changes that are not in the store.
    pub unsaved: usize,
    pub greatest_lag: Duration,
    /// Why a save or a collection is failing.
    pub failure: Option<String>,
}

impl Saver {
    /// Makes no request.
    pub(crate) async fn open(
        settings: &StoreSettings,
        node: &NodeId,
        catalog: &Catalog,
        key: &[u8; 32],
    ) -> anyhow::Result<Self> {
        let defaults = SaveSettings {
            interval: Some(settings.interval),
            max_lag: Some(settings.max_lag),
            ..Default::default()
        };
        admission::check_saving(&defaults)?;
        admission::check_span(settings.grace).and(admission::from_now(settings.archive_after))?;
        admission::check_span(settings.usage_interval)?;
        anyhow::ensure!(settings.max_lag.is_zero() || settings.url.is_some(), NO_STORE_TO_WAIT_FOR);
        anyhow::ensure!(!settings.encrypts || settings.url.is_some(), "--encrypt-store needs --store");
        let open = |url| Store::open(url, OWNERS, settings.grace, key);
        let store = settings.url.as_deref().map(open).transpose().context("cannot use the store")?;
        let membership: Option<Membership> = catalog.membership().await?;
        let encrypts = Membership::expects_encryption(membership.as_ref(), settings);
        store.iter().for_each(|store| store.use_key(key, encrypts));
        let saver = Self {
            keeps_marks: store.is_some() || membership.is_some(),
            was_member: membership.is_some(),
            standing: watch::Sender::new(Standing::before_asking(membership.as_ref(), settings)),
            membership: membership.into(),
            recovering: Default::default(),
            store,
            ledgers: Mutex::default(),
            changed: Notify::new(),
            captures: Semaphore::new(CAPTURES),
            clock: Mutex::default(),
            fetches: Locks::default(),
            logs: Locks::default(),
            upkeep: Default::default(),
        };
        let marks = catalog.unsaved(node).await?;
        // A mark must be later than any before it, whatever the clock has done since.
        *saver.clock.lock() = marks.iter().map(|mark| mark.at).max().unwrap_or_default();
        saver.notice(marks);
        saver.ledgers.lock().values().for_each(|ledger| ledger.forget_when_clean());
        Ok(saver)
    }

    pub(crate) fn store(&self) -> Result<&Store> {
        let message = "this server has no store; start it with --store";
        self.store.as_ref().ok_or_else(|| Error::new(ErrorKind::Conflict, message))
    }

    pub(crate) fn keeps_marks(&self) -> bool {
        self.keeps_marks
    }

    /// The time, but never the same millisecond twice nor an earlier one, since it orders saves.
    pub(crate) fn tick(&self) -> Timestamp {
        let mut clock = self.clock.lock();
        let millis = Timestamp::now().as_millisecond().max(clock.as_millisecond() + 1);
        *clock = Timestamp::from_millisecond(millis).unwrap_or(*clock);
        *clock
    }

    fn ledger(&self, subject: &Subject) -> Arc<Ledger> {
        self.ledgers.lock().entry(subject.clone()).or_default().clone()
    }

    /// Call it once the marks are committed, and whatever they are about can be read.
    pub(crate) fn notice(&self, marks: Vec<Mark>) {
        for mark in marks.into_iter().filter(|_| self.store.is_some()) {
            if let Ok(subject) = mark.subject.parse() {
                self.ledger(&subject).mark(mark.at);
                self.changed.notify_one();
            }
        }
    }

    /// Gives up a save in progress that would only hold up the next.
    pub(crate) fn interrupt_if_outdated(&self, record: &model::Sandbox) {
        if let Some(ledger) = self.known_ledger(record) {
            ledger.interrupt_unless_in(&record.subvolumes());
        }
    }

    fn known_ledger(&self, record: &model::Sandbox) -> Option<Arc<Ledger>> {
        self.store.as_ref()?;
        self.ledgers.lock().get(&of_sandbox(record)?).cloned()
    }

    fn why_unsaved(&self, ledger: &Ledger) -> Option<String> {
        self.standing.borrow().problem().filter(|_| ledger.is_unsaved()).or_else(|| ledger.failure())
    }

    pub(crate) fn failure_of(&self, record: &model::Sandbox) -> Option<String> {
        self.ledgers_of(record).iter().find_map(|ledger| self.why_unsaved(ledger))
    }

    /// As last seen.
    pub(crate) fn lag_of(&self, record: &model::Sandbox) -> Option<Duration> {
        self.ledgers_of(record).iter().map(|ledger| ledger.lag()).max()
    }

    /// Its own, and those of the volumes that it can write to.
    fn ledgers_of(&self, record: &model::Sandbox) -> Vec<Arc<Ledger>> {
        let volumes = record
            .writable_volumes()
            .filter_map(|id| self.ledgers.lock().get(&of_volume(&record.team, id)).cloned());
        self.known_ledger(record).into_iter().chain(volumes).collect()
    }
}

const NO_STORE_TO_WAIT_FOR: &str = "a maximum lag needs a store; start the server with --store";

impl Engine {
    /// Adds marks for the subjects to `changes`, and returns them for [`Saver::notice`].
    pub(crate) fn mark(
        &self,
        subjects: impl IntoIterator<Item = Subject>,
        changes: &mut Vec<Change>,
    ) -> Vec<Mark> {
        let mut subjects = subjects.into_iter().filter(|_| self.saver.keeps_marks).peekable();
        let Some(at) = subjects.peek().map(|_| self.saver.tick()) else { return Vec::new() };
        let marks: Vec<_> = subjects
            .map(|subject| Mark { node: self.node.clone(), subject: subject.to_string(), at })
            .collect();
        changes.extend(marks.iter().cloned().map(Change::MarkUnsaved));
        marks
    }

    /// Commits changes that the store has to learn of.
    pub(crate) async fn commit_about(
        &self,
        subjects: impl IntoIterator<Item = Subject>,
        mut changes: Vec<Change>,
    ) -> Result<()> {
        let marks = self.mark(subjects, &mut changes);
        self.catalog.commit(changes).await?;
        self.saver.notice(marks);
        Ok(())
    }

    pub(crate) async fn stored(&self, id: SubvolumeId) -> Result<Option<Stored>> {
        if self.saver.keeps_marks { Ok(self.catalog.stored(id).await?) } else { Ok(None) }
    }

    /// Runs `work` while the subject is not being saved.
    pub(crate) async fn between_passes<T>(&self, subject: &Subject, work: impl Future<Output = T>) -> T {
        let ledger = self.saver.ledger(subject);
        let mut last = ledger.last.lock().await;
        *last = None;
        work.await
    }

    /// Where the pool cannot keep up, sandboxes queue here in order, and run meanwhile.
    pub(crate) async fn await_capture(&self) -> Result<SemaphorePermit<'_>> {
        let place = self.saver.captures.acquire().await.map_err(anyhow::Error::from)?;
        while self.with_pool(Pool::pending_deletions).await? > MOST_PENDING_DELETIONS
            && !self.stopping.is_cancelled()
        {
            tokio::time::sleep(DELETION_PAUSE).await;
        }
        Ok(place)
    }

    /// A bound that nothing could keep is refused.
    pub(crate) fn check_can_hold(&self, saving: &SaveSettings) -> Result<()> {
        admission::require(
            saving.max_lag.is_none_or(|lag| lag.is_zero()) || self.saver.store.is_some(),
            || NO_STORE_TO_WAIT_FOR.into(),
        )
    }

    pub(crate) async fn store_status(self: &Arc<Self>) -> Option<StoreStatus> {
        let unreachable =
            self.check_standing().await.err().filter(|error| error.kind == ErrorKind::Unavailable);
        let status = self.store_as_last_seen()?;
        Some(StoreStatus { failure: unreachable.map(|error| error.message).or(status.failure), ..status })
    }

    /// Makes no request.
    pub(crate) fn store_as_last_seen(&self) -> Option<StoreStatus> {
        let url = self.settings.store.url.clone()?;
        let ledgers: Vec<_> = self.saver.ledgers.lock().values().cloned().collect();
        let failure = ledgers.iter().find_map(|ledger| ledger.failure());
        Some(StoreStatus {
            url,
            standing: self.saver.standing.borrow().clone(),
            unsaved: ledgers.iter().filter(|ledger| ledger.is_unsaved()).count(),
            greatest_lag: ledgers.iter().map(|ledger| ledger.lag()).max().unwrap_or_default(),
            failure: failure.or_else(|| self.saver.upkeep.failure()),
        })
    }
}
