//! Changes of state. Each is recorded before the kernel is touched, except a boot, which an earlier record
//! of `stopped` already tells a restarted server how to undo.

use std::sync::Arc;
use std::time::Duration;

use hibernal_catalog::Change;
use hibernal_runtime::Instance;
use jiff::Timestamp;

use super::Sandbox;
use super::turn::Turn;
use crate::admission::{from_now, require};
use crate::boot::Shape;
use crate::guest::Guest;
use crate::model::{self, Deadline, DeadlineAction, Depth, EventKind, Reason, Resources, Size, State, Wake};
use crate::{Error, ErrorKind, Result, WantedResources, crash};

/// A wake that names no timeout leaves at least this much time.
const SHORTEST_WAKE: Duration = Duration::from_secs(300);
/// How long the record of a purged sandbox is kept.
const EPITAPH: Duration = Duration::from_hours(7 * 24);

#[derive(Debug, Clone, Copy, Default)]
pub struct Resume {
    /// Sets the deadline of a sleeper and extends that of a running sandbox. It never gives one a deadline.
    pub timeout: Option<Duration>,
    /// Boots a frozen sandbox instead of thawing it.
    pub discard_memory: bool,
    pub resources: WantedResources,
}

impl Sandbox {
    /// False if the sandbox already slept at least that deeply.
    pub async fn pause(&self, depth: Depth) -> Result<bool> {
        self.transition(move |turn| async move { turn.sleep(depth, Reason::Requested).await }).await
    }

    /// False if the sandbox was running already.
    pub async fn resume(&self, options: Resume) -> Result<bool> {
        self.transition(move |turn| async move {
            let until = options.timeout.map(from_now).transpose()?;
            if options.discard_memory && turn.present_record()?.state == State::Frozen {
                // The sizes are checked first, so that a refusal costs no memory.
                turn.engine.grant(options.resources, turn.record().resources).await?;
                turn.sleep(Depth::Stopped, Reason::Requested).await?;
            }
            turn.change_size(options.resources).await?;
            let mut record = turn.draft()?;
            if record.state != State::Running {
                return turn.wake(until, Reason::Requested).await.map(|_| true);
            }
            if let (Some(deadline), Some(until)) = (&mut record.deadline, until)
                && deadline.at < until
            {
                deadline.at = until;
                turn.save(record, Vec::new()).await?;
            }
            Ok(false)
        })
        .await
    }

    /// Sets, moves or clears the deadline of a running sandbox.
    pub async fn set_timeout(&self, timeout: Option<Duration>, action: Option<DeadlineAction>) -> Result<()> {
        self.transition(move |turn| async move {
            let mut record = turn.draft()?;
            if timeout.is_some() {
                turn.require_running()?;
            }
            let first = record.deadline.map(|deadline| deadline.timeout);
            let deadline =
                |timeout| from_now(timeout).map(|at| Deadline { at, timeout: first.unwrap_or(timeout) });
            record.deadline = timeout.map(deadline).transpose()?;
            record.on_deadline = action.unwrap_or(record.on_deadline);
            turn.save(record, Vec::new()).await
        })
        .await
    }

    pub async fn resize(&self, wanted: WantedResources) -> Result<()> {
        self.transition(move |turn| async move { turn.change_size(wanted).await }).await
    }

    /// Unless it is purged or ephemeral, the sandbox keeps its disk for a while and can be brought back.
    pub async fn remove(&self, purge: bool) -> Result<()> {
        self.transition(move |turn| async move {
            match turn.record().state {
                State::Removed { .. } if purge => turn.purge(Reason::Requested).await,
                _ => turn.end(purge, Reason::Requested).await,
            }
        })
        .await
    }

    /// The sandbox comes back stopped, and without its name if another has taken that.
    pub async fn undelete(&self) -> Result<()> {
        self.transition(|turn| async move {
            let mut record = match turn.record().state {
                State::Removed { .. } => model::Sandbox { state: State::Stopped, ..(*turn.record()).clone() },
                _ => {
                    return turn
                        .draft()
                        .and(Err(Error::new(ErrorKind::Conflict, "the sandbox is not removed")));
                }
            };
            match turn.announce(record.clone(), EventKind::Undeleted, Reason::Requested).await {
                Err(error) if error.kind == ErrorKind::AlreadyExists => {
                    record.name = None;
                    turn.announce(record, EventKind::Undeleted, Reason::Requested).await
                }
                result => result,
            }
        })
        .await
    }

    pub(crate) async fn purge_if_removed(&self, reason: Reason) -> Result<()> {
        self.transition(move |turn| async move {
            match turn.record().state {
                State::Removed { .. } => turn.purge(reason).await,
                _ => Ok(()),
            }
        })
        .await
    }

    pub(crate) async fn act_if_due(&self) -> Result<()> {
        self.transition(|turn| async move {
            let (record, now) = (turn.record(), Timestamp::now());
            let Some(due) = record.due_at().filter(|due| *due <= now) else { return Ok(()) };
            match (record.state, record.on_deadline) {
                (State::Purged { .. }, _) => {
                    Ok(turn.engine.catalog.commit(vec![Change::ForgetSandbox(turn.id())]).await?)
                }
                (State::Removed { .. }, _) => turn.purge(Reason::RetentionEnded).await,
                _ if record.expires_at.is_some_and(|at| at <= now) => turn.purge(Reason::LifetimeEnded).await,
                (_, DeadlineAction::Pause(depth)) => turn.sleep(depth, Reason::Deadline).await.map(drop),
                (_, DeadlineAction::Remove) if due <= turn.engine.started_at => {
                    turn.sleep(Depth::Frozen, Reason::DeadlineDuringOutage).await.map(drop)
                }
                (_, DeadlineAction::Remove) => turn.end(false, Reason::Deadline).await,
            }
        })
        .await
    }

    /// Takes over from an earlier server, which may have died between a record and its deed.
    pub(crate) async fn adopt(&self, instance: Option<Arc<dyn Instance>>, loss: Reason) -> Result<()> {
        let (turn, record) = (self.turn().await, self.record());
        let Some(instance) = instance else { return turn.lose_processes(loss).await };
        let live = turn.go_live(instance, None);
        match record.state {
            State::Frozen => live.instance.freeze().await?,
            _ => live.instance.thaw().await.map_err(Error::from).and(turn.connect(&live).await.map(drop))?,
        }
        self.engine.apply(&*live.instance, record.disk, record.resources).await
    }
}

impl Turn {
    async fn sleep(&self, depth: Depth, reason: Reason) -> Result<bool> {
        let record = self.draft()?;
        match (record.state, depth, self.cell.live()) {
            (State::Running, Depth::Frozen, Some(live)) => {
                self.announce(
                    model::Sandbox { state: State::Frozen, ..record.clone() },
                    EventKind::Frozen,
                    reason,
                )
                .await?;
                crash::point("pause.recorded");
                let frozen = live.instance.freeze().await;
                if let Err(error) = frozen {
                    self.announce(record, EventKind::Thawed, Reason::Reverted).await?;
                    return Err(Error::new(
                        ErrorKind::Unavailable,
                        format!("cannot pause the sandbox: {error:#}"),
                    ));
                }
                self.disconnect(&live);
            }
            (State::Stopped, ..) | (State::Frozen, Depth::Frozen, _) => return Ok(false),
            _ => {
                self.announce(model::Sandbox { state: State::Stopped, ..record }, EventKind::Stopped, reason)
                    .await?;
                crash::point("pause.recorded");
                self.halt().await?;
            }
        }
        Ok(true)
    }

    pub(super) async fn wake_for_access(&self) -> Result<Guest> {
        if let Some(guest) = self.connected_guest() {
            return Ok(guest);
        }
        let record = self.present_record()?;
        match (record.state, record.wake, self.cell.live()) {
            (State::Running, _, Some(live)) => match self.connect(&live).await {
                Err(_) if !live.instance.is_alive() => {
                    self.lose_processes(Reason::GuestDied).await?;
                    Box::pin(self.wake_for_access()).await
                }
                result => result,
            },
            (_, Wake::Always, _) | (State::Frozen, Wake::IfMemoryKept, _) => {
                self.wake(None, Reason::Accessed).await
            }
            _ => self.require_running().and(Err(Error::new(ErrorKind::Internal, "the sandbox has no guest"))),
        }
    }

    async fn wake(&self, until: Option<Timestamp>, reason: Reason) -> Result<Guest> {
        if self.record().state == State::Frozen
            && !self.cell.live().is_some_and(|live| live.instance.is_alive())
        {
            // Where the freezer keeps even a dying process from ending, only now can the loss be seen.
            self.lose_processes(Reason::GuestDied).await?;
        }
        let mut record = self.draft()?;
        if let Some(deadline) = &mut record.deadline {
            deadline.at = until.map_or_else(|| from_now(deadline.timeout.max(SHORTEST_WAKE)), Ok)?;
        }
        let before = std::mem::replace(&mut record.state, State::Running);
        if let (State::Frozen, Some(live)) = (before, self.cell.live()) {
            self.announce(record, EventKind::Thawed, reason).await?;
            crash::point("resume.recorded");
            live.instance.thaw().await?;
            return self.connect(&live).await;
        }
        // Two mounts of one disk would corrupt it, so a stop that failed has to be finished first.
        self.halt().await?;
        let shape = Shape { template: record.template, outbound: record.network.outbound };
        let booted = self.engine.boot(&record.id, record.disk, shape, record.resources).await?;
        record.boots += 1;
        if let Err(error) = self.announce(record, EventKind::Booted, reason).await {
            booted.instance.stop().await?;
            return Err(error);
        }
        self.go_live(booted.instance, Some(booted.guest.clone()));
        Ok(booted.guest)
    }

    async fn change_size(&self, wanted: WantedResources) -> Result<()> {
        let record = self.draft()?;
        let resources = self.engine.grant(wanted, record.resources).await?;
        if resources == record.resources {
            return Ok(());
        }
        self.require_fit(&record, resources).await?;
        self.announce(model::Sandbox { resources, ..record.clone() }, EventKind::Resized, Reason::Requested)
            .await?;
        if let Some(live) = self.cell.live()
            && let Err(error) = self.engine.apply(&*live.instance, record.disk, resources).await
        {
            self.announce(record.clone(), EventKind::Resized, Reason::Reverted).await?;
            return self.engine.apply(&*live.instance, record.disk, record.resources).await.and(Err(error));
        }
        Ok(())
    }

    /// Shrinking must not kill a process or leave a disk over its quota.
    async fn require_fit(&self, record: &model::Sandbox, new: Resources) -> Result<()> {
        if let Some(live) = self.cell.live().filter(|_| new.memory < record.resources.memory) {
            let used = Size(live.instance.usage()?.memory_bytes);
            require(used < new.memory, || {
                format!("the sandbox uses {used} of memory, which is more than {}", new.memory)
            })?;
        }
        if new.disk < record.resources.disk {
            self.engine.with_pool(|pool| pool.settle()).await?;
            let used = self.disk_used().await?;
            require(used < new.disk, || {
                format!("the sandbox uses {used} of disk, which is more than {}", new.disk)
            })?;
        }
        Ok(())
    }

    async fn end(&self, purge: bool, reason: Reason) -> Result<()> {
        let (record, period) = (self.draft()?, self.engine.settings.undelete_period);
        if purge || record.expires_at.is_some() || period.is_zero() {
            return self.purge(reason).await;
        }
        let state = State::Removed { purge_at: from_now(period)? };
        self.announce(model::Sandbox { state, ..record }, EventKind::Removed, reason).await?;
        crash::point("remove.recorded");
        self.halt().await
    }

    async fn purge(&self, reason: Reason) -> Result<()> {
        let record = model::Sandbox {
            state: State::Purged { forget_at: from_now(EPITAPH)? },
            ..(*self.record()).clone()
        };
        let disk = record.disk;
        self.announce(record, EventKind::Purged, reason).await?;
        crash::point("remove.recorded");
        self.halt().await?;
        self.engine.janitor.dispose(disk);
        Ok(())
    }
}
