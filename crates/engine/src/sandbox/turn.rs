//! The right to change a sandbox, and the steps from which changes are built.

use std::ops::Deref;
use std::sync::Arc;

use hibernal_catalog::{Change, Survives};
use hibernal_runtime::Instance;
use jiff::Timestamp;
use tokio::sync::OwnedMutexGuard;

use super::{Sandbox, journal};
use crate::guest::Guest;
use crate::model::{self, Event, EventKind, Reason, Recovery, State};
use crate::registry::Live;
use crate::{Result, crash};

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

    /// Runs `change` in a task of its own, so that it is never left half done by a caller who hangs up.
    pub(super) async fn transition<T, F>(&self, change: impl FnOnce(Turn) -> F + Send + 'static) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let sandbox = self.clone();
        self.engine.finish(async move { change(sandbox.turn().await).await }).await
    }
}

impl Turn {
    pub(super) fn draft(&self) -> Result<model::Sandbox> {
        Ok((*self.present_record()?).clone())
    }

    /// Makes `record` the sandbox's, durably and together with `changes`.
    pub(super) async fn save(&self, record: model::Sandbox, mut changes: Vec<Change>) -> Result<()> {
        let (record, before) = (Arc::new(record), self.record().state);
        // After a power cut, running and frozen come to the same thing.
        let is_freeze_or_thaw =
            before != record.state && before.has_processes() && record.state.has_processes();
        let survives = if is_freeze_or_thaw { Survives::ServerCrash } else { Survives::PowerCut };
        changes.push(Change::UpdateSandbox(record.clone()));
        self.engine.catalog.commit_to(survives, changes).await?;
        self.engine.schedule.notice(&record);
        self.cell.set_record(record);
        Ok(())
    }

    /// Saves `record` with an event, and with all that follows from its state.
    pub(super) async fn announce(
        &self,
        mut record: model::Sandbox,
        kind: EventKind,
        reason: Reason,
    ) -> Result<()> {
        let (id, at, before) = (record.id.clone(), Timestamp::now(), self.record().state);
        let mut changes = vec![Change::AddEvent { sandbox: id.clone(), event: Event { at, kind, reason } }];
        if record.state != before {
            (record.reason, record.changed_at) = (reason, at);
        }
        // `halt` does this sooner, but not durably, and a reboot leaves nothing to halt.
        if kind == EventKind::Booted || reason == Reason::HostRebooted || reason == Reason::GuestDied {
            changes.push(Change::InterruptCommands { sandbox: id.clone(), at });
        }
        if let State::Purged { .. } = record.state {
            record.sealed_env.clear();
            changes.push(Change::MarkDisposable(record.node.clone(), record.disk));
        }
        self.save(record, changes).await?;
        tracing::info!(sandbox = %id, ?reason, "{}", format!("{kind:?}").to_lowercase());
        Ok(())
    }

    /// From here on the sandbox stays in memory, and the guest's death is noticed.
    pub(crate) fn go_live(&self, instance: Arc<dyn Instance>, guest: Option<Guest>) -> Arc<Live> {
        let live = Live {
            instance,
            guest: Default::default(),
            recorded: Default::default(),
            history: Default::default(),
        };
        let live = Arc::new(live);
        self.cell.set_live(Some(live.clone()));
        if let Some(guest) = guest {
            self.use_guest(&live, guest);
        }
        tokio::spawn(supervise(self.sandbox.clone(), live.clone()));
        live
    }

    fn use_guest(&self, live: &Arc<Live>, guest: Guest) {
        *live.guest.lock() = Some(guest.clone());
        tokio::spawn(journal::follow(self.sandbox.clone(), live.clone(), guest));
    }

    pub(super) async fn connect(&self, live: &Arc<Live>) -> Result<Guest> {
        let guest = Guest::connect(&*live.instance).await?;
        self.use_guest(live, guest.clone());
        Ok(guest)
    }

    pub(super) fn disconnect(&self, live: &Live) {
        live.guest.lock().take().inspect(Guest::disconnect);
    }

    /// Ends the sandbox's processes, if it has any.
    pub(super) async fn halt(&self) -> Result<()> {
        if let Some(live) = self.cell.live() {
            self.disconnect(&live);
            live.instance.stop().await?;
            self.engine
                .catalog
                .defer(Change::InterruptCommands { sandbox: self.id(), at: Timestamp::now() })
                .await;
            self.cell.set_live(None);
            crash::point("stop.halted");
        }
        Ok(())
    }

    /// Records that the processes are gone although nobody asked for that.
    pub(super) async fn lose_processes(&self, reason: Reason) -> Result<()> {
        let recovery = Some(Recovery { at: Timestamp::now(), reason });
        let record = model::Sandbox { state: State::Stopped, recovery, ..self.draft()? };
        self.announce(record, EventKind::Stopped, reason).await?;
        self.halt().await
    }
}

async fn supervise(sandbox: Sandbox, live: Arc<Live>) {
    live.instance.ended().await;
    let noted = sandbox.transition(|turn| async move {
        match turn.cell.live() {
            Some(current) if !Arc::ptr_eq(&current, &live) => Ok(()),
            Some(_) if turn.record().state.has_processes() => turn.lose_processes(Reason::GuestDied).await,
            _ => turn.halt().await,
        }
    });
    if let Err(error) = noted.await
        && !sandbox.engine.stopping.is_cancelled()
    {
        tracing::error!(sandbox = %sandbox.id(), "cannot clean up after the guest: {error}");
    }
}
