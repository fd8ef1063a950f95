//! The right to change a sandbox, and the steps from which changes are built.

use std::ops::Deref;
use std::sync::Arc;

use hibernal_catalog::{Change, MeterChange, OperationChange, Survives};
use hibernal_net::Link;
use hibernal_runtime::Instance;
use jiff::Timestamp;
use tokio::sync::OwnedMutexGuard;

use super::{Sandbox, asks, journal};
use crate::boot::Booted;
use crate::gate::Gate;
use crate::guest::Guest;
use crate::meters::Watch;
use crate::model::{self, Event, EventKind, Reason, Recovery, State, StateKind, word};
use crate::registry::Live;
use crate::{Result, crash, store};

/// Turns are taken one at a time, in the order in which they were asked for.
pub(crate) struct Turn {
    sandbox: Sandbox,
    _guard: OwnedMutexGuard<()>,
}

impl Deref for Turn {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Sandbox {
    pub(crate) async fn turn(&self) -> Turn {
        Turn { sandbox: self.clone(), _guard: self.cell.turn.clone().lock_owned().await }
    }

    /// `None` if somebody has it.
    pub(super) fn try_turn(&self) -> Option<Turn> {
        Some(Turn { sandbox: self.clone(), _guard: self.cell.turn.clone().try_lock_owned().ok()? })
    }

    /// Runs `change` in a task of its own, so that it is never left half done by a caller who hangs up.
    pub(super) async fn transition<T, F>(&self, change: impl FnOnce(Turn) -> F + Send + 'static) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let sandbox = self.clone();
        let change = async move {
            let result = change(sandbox.turn().await).await;
            if result.is_err() && sandbox.is_unattended() {
                sandbox.turn().await.attend().await;
            }
            result
        };
        self.engine.finish(change).await
    }

    fn is_unattended(&self) -> bool {
        self.record().state == State::Running
            && self.cell.live().is_some_and(|live| live.guest.lock().is_none())
    }
}

impl Turn {
    /// The sandbox may have gone to another node while this turn was waited for.
    pub(super) fn present_record(&self) -> Result<Arc<model::Sandbox>> {
        self.require_own().and_then(|()| self.sandbox.present_record())
    }

    pub(super) fn draft(&self) -> Result<model::Sandbox> {
        Ok((*self.present_record()?).clone())
    }

    /// Makes `record` the sandbox's, durably and together with `changes`. The subvolumes that it newly names
    /// are kept, and those that it no longer names are given up; a disk is for the caller to dispose of, once
    /// nothing runs on it.
    pub(super) async fn save(&self, record: model::Sandbox, mut changes: Vec<Change>) -> Result<()> {
        self.require_own()?;
        let (record, before) = (Arc::new(record), self.record());
        let missing_from = |one: &model::Sandbox, other: &model::Sandbox| {
            other.subvolumes().into_iter().filter(|id| !one.subvolumes().contains(id)).collect::<Vec<_>>()
        };
        let (gained, lost) = (missing_from(&before, &record), missing_from(&record, &before));
        changes.extend(gained.into_iter().map(|id| Change::UnmarkDisposable(record.node.clone(), id)));
        changes.extend(lost.iter().map(|id| Change::MarkDisposable(record.node.clone(), *id)));
        changes.push(Change::UpdateSandbox(record.clone()));
        // After a power cut, running and frozen come to the same thing.
        let is_freeze_or_thaw =
            before.state != record.state && before.state.has_processes() && record.state.has_processes();
        // And so does an image that has been opened.
        let is_restore =
            before.memory.as_ref().is_some_and(|image| image.opened) && record.state == State::Running;
        let survives =
            if is_freeze_or_thaw || is_restore { Survives::ServerCrash } else { Survives::PowerCut };
        let volumes = self.engine.volumes_written_by(&record).await?;
        let marks = self.engine.mark(store::of_sandbox(&record).into_iter().chain(volumes), &mut changes);
        let entries = self.engine.entries_for(&self.cell, &record);
        let mut meter = (!entries.is_empty()).then(|| Change::meter(record.id.clone(), entries));
        // A pause or a wake does not wait for its entry. If that is lost, the next server makes it.
        changes.extend(meter.take_if(|_| survives == Survives::PowerCut));
        self.engine.catalog.commit_to(survives, changes).await?;
        if let Some(meter) = meter {
            self.engine.catalog.defer(meter).await;
        }
        lost.into_iter().filter(|id| *id != before.disk).for_each(|id| self.engine.janitor.dispose(id));
        self.engine.schedule.notice(record.due_at());
        self.cell.set_record(record.clone());
        self.engine.saver.notice(marks);
        self.engine.saver.interrupt_if_outdated(&record);
        Ok(())
    }

    pub(super) async fn announce(&self, record: model::Sandbox, event: Event) -> Result<()> {
        self.announce_with(record, event, Vec::new()).await
    }

    /// Saves `record` with an event, and with all that follows from its state.
    pub(super) async fn announce_with(
        &self,
        mut record: model::Sandbox,
        event: Event,
        mut changes: Vec<Change>,
    ) -> Result<()> {
        let (id, Event { at, kind, reason, .. }) = (record.id.clone(), &event);
        let (at, kind, reason) = (*at, *kind, *reason);
        if record.state != self.record().state {
            (record.reason, record.changed_at, record.dump_failure) = (reason, at, None);
        }
        let is_asleep = StateKind::ASLEEP.contains(&record.state.kind());
        record.asleep_since = record.asleep_since.or(Some(at)).filter(|_| is_asleep);
        record.resumes &= is_asleep;
        record.memory.take_if(|_| !matches!(record.state, State::Hibernated | State::Archived));
        if !record.state.has_processes() {
            record.oom_kills = 0;
        }
        let keeps_commands = record.state.has_processes() || record.memory.is_some();
        if !keeps_commands || matches!(kind, EventKind::Booted | EventKind::RolledBack) {
            changes.push(Change::InterruptCommands { sandbox: id.clone(), at });
            changes.push(Change::Operations(id.clone(), OperationChange::Abandon));
        }
        changes.push(Change::AddEvent { sandbox: id.clone(), event: self.attribute(event) });
        // This spares the newest event, which has to be the one above.
        changes.sort_by_key(|change| matches!(change, Change::ForgetHistory(_)));
        self.save(record, changes).await?;
        self.engine.telemetry.count(kind, reason);
        tracing::info!(sandbox = %id, reason = %word(&reason), "{}", word(&kind));
        Ok(())
    }

    pub(crate) async fn run_on(&self, Booted { instance, link, guest, has_memory }: Booted) {
        self.brief(&guest, has_memory).await;
        let live = self.go_live(instance, link, has_memory, Watch::new(false));
        self.trust_authority(&live, &guest).await;
        self.use_guest(&live, guest.clone());
        if !has_memory {
            self.watch_readiness(live, guest);
        }
    }

    /// From here on the sandbox stays in memory, and the guest's death is noticed.
    pub(super) fn go_live(
        &self,
        instance: Arc<dyn Instance>,
        link: Arc<Link>,
        is_ready: bool,
        watch: Watch,
    ) -> Arc<Live> {
        let live = Live {
            gate: Gate::new(instance.clone()),
            instance,
            link,
            trusts_authority: Default::default(),
            guest: Default::default(),
            recorded: Default::default(),
            kept_bytes: Default::default(),
            watch: watch.into(),
            keepers: Default::default(),
            ready: Default::default(),
        };
        if is_ready {
            live.ready.cancel();
        }
        let live = Arc::new(live);
        self.cell.set_live(Some(live.clone()));
        tokio::spawn(supervise(self.sandbox.clone(), live.clone()));
        live
    }

    pub(super) fn use_guest(&self, live: &Arc<Live>, guest: Guest) {
        self.cell.activity.restart();
        *live.guest.lock() = Some(guest.clone());
        self.record().services.keys().for_each(|name| self.keep_service(live, &guest, name));
        tokio::spawn(asks::answer(self.sandbox.clone(), guest.clone()));
        tokio::spawn(journal::follow(self.sandbox.clone(), live.clone(), guest));
    }

    pub(super) async fn connect(&self, live: &Arc<Live>) -> Result<Guest> {
        let guest = Guest::connect(&*live.instance).await?;
        self.use_guest(live, guest.clone());
        Ok(guest)
    }

    /// For a change that has hung up and then failed. Without a guest, no service is kept and no idleness is noticed.
    pub(super) async fn attend(&self) {
        if let Some(live) = self.cell.live().filter(|_| self.is_unattended()) {
            drop(self.connect(&live).await);
        }
    }

    pub(super) fn disconnect(&self, live: &Live) {
        live.keepers.lock().drain().for_each(|(_, keeper)| keeper.abort());
        live.guest.lock().take().inspect(Guest::disconnect);
    }

    /// Ends the sandbox's processes, if it has any.
    pub(super) async fn halt(&self) -> Result<()> {
        if let Some(live) = self.cell.live() {
            self.disconnect(&live);
            live.gate.stop().await?;
            // For one that was reported between the record and the hang-up.
            if self.record().state != State::Hibernated {
                self.engine
                    .catalog
                    .defer(Change::InterruptCommands { sandbox: self.id(), at: Timestamp::now() })
                    .await;
            }
            // From here on nothing watches its volumes for it, and it may have written since they were last marked.
            let volumes = self.engine.volumes_written_by(&self.record()).await;
            self.cell.set_live(None);
            crash::point("stop.halted");
            if let volumes @ [_, ..] = &volumes?[..] {
                self.engine.commit_about(volumes.to_vec(), Vec::new()).await?;
            }
        }
        Ok(())
    }

    /// Records that the processes are gone although nobody asked for that.
    pub(super) async fn lose_processes(&self, reason: Reason) -> Result<()> {
        let ended = self.cell.live().filter(|live| !live.instance.is_alive());
        let detail = ended.and_then(|live| live.instance.cause_of_death());
        let is_unflushed = self.record().isolation.has_disk_image()
            && self.record().state.has_processes()
            && (self.cell.live().is_none() || self.flush_cache().await.is_err());
        let recovery = Some(Recovery { is_unflushed, ..Recovery::now(reason, detail.clone()) });
        let record = model::Sandbox { state: State::Stopped, recovery, ..self.draft()? };
        let unseen =
            self.cell.live().is_none().then(|| Change::Meters(MeterChange::Interrupt(self.id(), None)));
        let event = Event { detail, ..Event::now(EventKind::Stopped, reason) };
        self.announce_with(record, event, unseen.into_iter().collect()).await?;
        self.halt().await
    }
}

async fn supervise(sandbox: Sandbox, live: Arc<Live>) {
    live.instance.ended().await;
    let note = || {
        let live = live.clone();
        sandbox.transition(|turn| async move {
            match turn.cell.live() {
                Some(current) if !Arc::ptr_eq(&current, &live) => Ok(()),
                Some(_) if turn.record().state.has_processes() => {
                    turn.lose_processes(Reason::GuestDied).await
                }
                _ => turn.halt().await,
            }
        })
    };
    if let Some(Err(error)) = sandbox.engine.despite_outages(note).await
        && !sandbox.engine.stopping.is_cancelled()
    {
        tracing::error!(sandbox = %sandbox.id(), "cannot clean up after the guest: {error}");
    }
}
