//! The loop that watches sandboxes for writes, starts the passes that are due, and holds writers back.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use hibernal_catalog::Change;
use hibernal_store::{Subject, SubjectKind};
use tokio::sync::Semaphore;

use super::ledger::{Ledger, Pace};
use super::{Care, Standing, of_sandbox, of_volume, upkeep};
use crate::model::{self, Event, EventKind, Reason, State};
use crate::{Engine, Sandbox};

const POLL: Duration = Duration::from_millis(500);
/// Rounds are at least this far apart, which also leaves the CPUs to whoever has just changed something.
const COURTESY: Duration = Duration::from_millis(25);
/// For a sandbox's records, however seldom its files are saved.
pub(super) const LONGEST_FOR_MARKS: Duration = Duration::from_secs(2);
/// What a save may take before the sandbox counts as behind. With the usual interval, that is the bound of 5 s.
const ALLOWANCE: Duration = Duration::from_secs(3);
const CALM: Duration = Duration::from_secs(2);
const PASSES_FOR_RUNNING: usize = 96;
/// Apart from those, so that a backlog cannot delay a running sandbox.
const OTHER_PASSES: usize = 16;
const PATIENCE_AT_START: Duration = Duration::from_secs(3);
const PATIENCE_AT_STOP: Duration = Duration::from_secs(10);
const PATIENCE_FOR_METERS: Duration = Duration::from_secs(3);

impl Engine {
    /// A server that has been replaced should know before it serves, but none waits long for its store.
    pub(crate) async fn start_saving(self: &Arc<Self>) {
        if self.saver.store.is_none() {
            return;
        }
        self.tasks.spawn(super::standing::run(self.clone()));
        self.tasks.spawn(run(self.clone()));
        self.tasks.spawn(upkeep::run(self.clone()));
        let mut standing = self.saver.standing.subscribe();
        drop(
            tokio::time::timeout(PATIENCE_AT_START, standing.wait_for(|now| *now != Standing::Unknown(None)))
                .await,
        );
    }

    /// Starts to watch a sandbox that has outlived an earlier server, and returns whether it has to be held.
    pub(crate) async fn watch_again(&self, sandbox: &Sandbox) -> bool {
        let record = sandbox.record();
        if self.saver.store.is_none() {
            return false;
        }
        if let Some(subject) = of_sandbox(&record) {
            self.saver.ledger(&subject).forget_when_clean();
            self.look_at(&subject, sandbox).await;
        }
        if record.writable_volumes().next().is_some() {
            record
                .writable_volumes()
                .for_each(|id| self.saver.ledger(&of_volume(&record.team, id)).forget_when_clean());
            self.poll_volumes().await;
        }
        let ledgers = self.saver.ledgers_of(&record);
        self.max_lag(&record).is_some_and(|most| ledgers.iter().any(|ledger| ledger.lag() >= most))
    }

    /// Finds the lag of those that an earlier server left unsaved and asleep.
    async fn look_at_backlog(self: &Arc<Self>) {
        let marked: Vec<_> = self.saver.ledgers.lock().keys().cloned().collect();
        for subject in marked.iter().filter(|subject| subject.kind == SubjectKind::Sandbox) {
            if let Ok(sandbox) = self.load_named(&subject.id).await {
                self.look_at(subject, &sandbox).await;
            }
        }
    }

    /// Saves what is unsaved before the server stops, unless that fails or takes long.
    pub(crate) async fn drain_saves(self: &Arc<Self>) {
        if !matches!(*self.saver.standing.borrow(), Standing::Owner(_)) {
            return;
        }
        self.poll(&self.watched()).await;
        self.poll_volumes().await;
        let mut unsaved = self.saver.ledgers.lock().clone();
        unsaved.retain(|_, ledger| ledger.is_unsaved());
        let saves = futures_util::StreamExt::for_each_concurrent(
            futures_util::stream::iter(unsaved),
            OTHER_PASSES,
            |(subject, _)| async {
                drop(self.save_now(subject, Care::Usual).await);
            },
        );
        // A node may never come back, and Kubernetes has its own limit.
        let patience = if self.cluster.is_some() { Duration::MAX } else { PATIENCE_AT_STOP };
        if tokio::time::timeout(patience, saves).await.is_ok() {
            drop(tokio::time::timeout(PATIENCE_FOR_METERS, self.save_usage()).await);
        }
    }

    /// The sandboxes whose files can change.
    fn watched(self: &Arc<Self>) -> HashMap<Subject, Sandbox> {
        let live = self.registry.cells().into_iter().filter(|cell| cell.live().is_some());
        live.filter_map(|cell| Some((of_sandbox(&cell.record())?, Sandbox::new(self, cell)))).collect()
    }

    async fn poll(&self, sandboxes: &HashMap<Subject, Sandbox>) {
        let mut ledgers = Vec::new();
        for (subject, sandbox) in sandboxes {
            let (ledger, record) = (self.saver.ledger(subject), sandbox.record());
            if matches!(record.state, State::Purged { .. }) {
                continue;
            }
            if !ledger.watches(record.disk) {
                let own = self
                    .stored(record.disk)
                    .await
                    .ok()
                    .flatten()
                    .filter(|base| base.address.subject == *subject);
                let clean_at = own.as_ref().map_or(record.created_at, |base| base.address.save.at);
                ledger.watch(record.disk, own.map(|base| base.saved.version), clean_at);
            }
            let delay = sandbox.live().map_or(Duration::ZERO, |live| live.instance.write_delay());
            if record.state == State::Frozen && !delay.is_zero() {
                ledger.assume_dirty();
            }
            ledgers.push((ledger, delay));
        }
        if !ledgers.is_empty() {
            let poll = move |pool: &hibernal_disk::Pool| {
                ledgers.iter().for_each(|(ledger, delay)| ledger.poll(pool, *delay));
                Ok(())
            };
            drop(self.with_pool(poll).await);
        }
    }

    /// Brings the sandbox's lag up to date.
    pub(crate) async fn look_at(&self, subject: &Subject, sandbox: &Sandbox) {
        if self.saver.ledgers.lock().contains_key(subject) {
            self.poll(&[(subject.clone(), sandbox.clone())].into()).await;
        }
    }

    fn max_lag(&self, record: &model::Sandbox) -> Option<Duration> {
        Some(record.saving.max_lag.unwrap_or(self.settings.store.max_lag)).filter(|lag| !lag.is_zero())
    }

    /// Short enough that a store which keeps up never gets the sandbox held.
    pub(super) fn interval(&self, record: &model::Sandbox) -> Duration {
        let wanted = record.saving.interval.unwrap_or(self.settings.store.interval);
        self.max_lag(record).map_or(wanted, |lag| wanted.min(lag / 2))
    }

    fn pace(&self, sandbox: &Sandbox) -> Pace {
        let (record, live) = (sandbox.record(), sandbox.live());
        let (interval, journal) =
            (self.interval(&record), live.map(|live| live.recorded.load(Ordering::Acquire)));
        match record.state {
            State::Running => {
                Pace { for_marks: interval.min(LONGEST_FOR_MARKS), for_writes: interval, journal }
            }
            _ => Pace::default(),
        }
    }

    /// Returns how long it will be until the sandbox has to be held.
    fn hold_if_late(self: &Arc<Self>, sandbox: &Sandbox) -> Option<Duration> {
        let (max_lag, live) = (self.max_lag(&sandbox.record()), sandbox.live()?);
        let ledgers = self.saver.ledgers_of(&sandbox.record());
        let lag = move || ledgers.iter().map(|ledger| ledger.lag()).max().unwrap_or_default();
        let left = max_lag.and_then(|most| most.checked_sub(lag()));
        let is_late = move || max_lag.is_some_and(|most| lag() >= most);
        if is_late() != live.gate.is_held() {
            self.tasks.spawn(async move {
                if let Err(error) = live.gate.hold(is_late).await {
                    tracing::warn!("cannot hold or release a sandbox for its lag: {error:#}");
                }
            });
        }
        left
    }

    async fn report_lag(&self, subject: &Subject, ledger: &Ledger, sandbox: Option<&Sandbox>) {
        let Some(id) = super::sandbox_of(subject) else { return };
        let interval =
            sandbox.map_or(self.settings.store.interval, |sandbox| self.interval(&sandbox.record()));
        let is_held = sandbox.and_then(Sandbox::live).is_some_and(|live| live.gate.is_held());
        let is_slow = is_held || ledger.lag() > interval + ALLOWANCE;
        let event = match ledger.note_behind(is_slow || ledger.failure().is_some(), CALM) {
            Some(true) => {
                let cause = self
                    .saver
                    .why_unsaved(ledger)
                    .unwrap_or_else(|| "the store or the pool is not keeping up".into());
                Event::now(EventKind::SavesBehind, Reason::Store).about(cause)
            }
            Some(false) => Event::now(EventKind::SavesCaughtUp, Reason::Store),
            None => return,
        };
        self.catalog.defer(Change::AddEvent { sandbox: id, event }).await;
    }

    /// Returns how long the next round can wait.
    async fn round(self: &Arc<Self>, [running, others]: &[Arc<Semaphore>; 2]) -> Duration {
        let (watched, mut pause) = (self.watched(), POLL);
        self.poll(&watched).await;
        let volumes = self.poll_volumes().await;
        let ledgers: Vec<_> = {
            let mut all = self.saver.ledgers.lock();
            all.retain(|subject, ledger| {
                Arc::strong_count(ledger) > 1
                    || watched.contains_key(subject)
                    || volumes.contains_key(subject)
                    || !ledger.is_settled()
            });
            all.iter().map(|(subject, ledger)| (subject.clone(), ledger.clone())).collect()
        };
        // An ephemeral sandbox has no saves of its own, but its volumes do.
        for cell in self.registry.cells().into_iter().filter(|_| !volumes.is_empty()) {
            if !cell.record().is_persistent() && cell.record().writable_volumes().next().is_some() {
                pause = self.hold_if_late(&Sandbox::new(self, cell)).map_or(pause, |left| left.min(pause));
            }
        }
        let may_write = self.saver.standing.borrow().generation().is_ok();
        for (subject, ledger) in ledgers {
            let sandbox = watched.get(&subject);
            let hold = sandbox.and_then(|sandbox| self.hold_if_late(sandbox));
            self.report_lag(&subject, &ledger, sandbox).await;
            let pace = sandbox.map(|sandbox| self.pace(sandbox)).or(volumes.get(&subject).copied());
            let due = may_write.then(|| ledger.queue_if_due(pace.unwrap_or_default())).flatten();
            pause =
                [hold, due.filter(|wait| !wait.is_zero())].into_iter().flatten().fold(pause, Duration::min);
            if due == Some(Duration::ZERO) {
                let (engine, lane) = (self.clone(), if pace.is_some() { running } else { others }.clone());
                self.tasks.spawn(async move {
                    if let Some(_place) = engine.stopping.run_until_cancelled(lane.acquire()).await {
                        drop(engine.pass(&subject, Care::Usual).await);
                    }
                    ledger.dequeue();
                });
            }
        }
        pause
    }
}

async fn run(engine: Arc<Engine>) {
    let lanes = [PASSES_FOR_RUNNING, OTHER_PASSES].map(|places| Arc::new(Semaphore::new(places)));
    let rounds = async {
        loop {
            let pause = engine.round(&lanes).await;
            tokio::time::sleep(COURTESY).await;
            drop(tokio::time::timeout(pause.saturating_sub(COURTESY), engine.saver.changed.notified()).await);
        }
    };
    engine.stopping.run_until_cancelled(futures_util::future::join(rounds, engine.look_at_backlog())).await;
}
