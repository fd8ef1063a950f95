//! Deadlines, removal, and bringing a removed sandbox back.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use hibernal_catalog::{Change, OperationChange};
use jiff::Timestamp;

use super::Sandbox;
use super::turn::Turn;
use crate::admission::from_now;
use crate::cluster::Note;
use crate::model::{self, Deadline, DeadlineAction, Depth, Event, EventKind, Reason, SandboxId, State};
use crate::{Engine, Error, ErrorKind, Result, Usage, crash};

/// How long the record of a purged sandbox is kept.
const EPITAPH: Duration = Duration::from_hours(7 * 24);

impl Sandbox {
    /// Sets, moves or clears the deadline of a running sandbox, or the expiry of any.
    pub async fn set_timeout(&self, timeout: Option<Duration>, action: Option<DeadlineAction>) -> Result<()> {
        self.transition(move |turn| async move {
            let mut record = turn.draft()?;
            if timeout.is_some() && action.unwrap_or(record.on_deadline) != DeadlineAction::Expire {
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

    /// Unless it is purged or ephemeral, the sandbox keeps its disk for a while and can be brought back.
    pub async fn remove(&self, purge: bool) -> Result<()> {
        self.cell.cancel_dump_and_download();
        self.transition(move |turn| async move {
            match turn.record().state {
                State::Removed { .. } if purge => turn.purge(Reason::Requested).await,
                _ => turn.end(purge, Reason::Requested).await,
            }
        })
        .await
    }

    /// The sandbox comes back stopped. It loses its name if another has taken that, and a maximum age if it is past it.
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
            if !turn.engine.holds(record.disk).await? {
                record.state = State::Archived;
            }
            record.waive_expiry();
            if record.too_old_at().is_some_and(|at| at <= Timestamp::now()) {
                // Under a ceiling it starts again from now.
                let age = Timestamp::now().duration_since(record.created_at).unsigned_abs();
                record.limits.max_age =
                    turn.engine.teams.get(&record.team).ceilings.max_age.map(|most| age + most);
            }
            let more = Usage { sandboxes: 1, ..Usage::of_disk(record.footprint()) };
            let _within_quota = turn.engine.admit_more(&record.team, more).await?;
            let event = Event::now(EventKind::Undeleted, Reason::Requested);
            match turn.announce(record.clone(), event.clone()).await {
                Err(error) if error.kind == ErrorKind::AlreadyExists => {
                    turn.announce(model::Sandbox { name: None, ..record }, event).await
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
        self.cell.cancel_dump();
        self.transition(|turn| async move {
            let (record, now) = (turn.record(), Timestamp::now());
            let passed = |at: Option<Timestamp>| at.is_some_and(|at| at <= now);
            let Some(due) = record.due_at().filter(|due| *due <= now) else { return Ok(()) };
            match (record.state, record.on_deadline) {
                (State::Purged { .. }, _) => {
                    Ok(turn.engine.catalog.commit(vec![Change::ForgetSandbox(turn.id())]).await?)
                }
                (State::Removed { .. }, _) if record.reason == Reason::HostLost => {
                    turn.purge(record.reason).await
                }
                (State::Removed { .. }, _) => turn.purge(Reason::RetentionEnded).await,
                _ if passed(record.expires_at) => turn.purge(Reason::LifetimeEnded).await,
                _ if passed(record.too_old_at()) => turn.end(false, Reason::MaxAge).await,
                _ if passed(record.retention_ends_at()) => turn.end(false, Reason::RetentionEnded).await,
                (_, DeadlineAction::Pause(depth)) => turn.sleep(depth, Reason::Deadline).await.map(drop),
                _ if due <= turn.engine.started_at.max(turn.engine.catalog.reachable_since()?) => {
                    let mut waived = turn.draft()?;
                    waived.waive_expiry();
                    turn.save(waived, Vec::new()).await?;
                    turn.sleep(Depth::Frozen, Reason::DeadlineDuringOutage).await.map(drop)
                }
                _ => turn.end(false, Reason::Deadline).await,
            }
        })
        .await
    }
}

impl Engine {
    /// It may have workers of its own, hence the box.
    pub(crate) fn dismiss_worker<'a>(self: &'a Arc<Self>, id: &'a SandboxId) -> BoxFuture<'a, Result<()>> {
        let dismiss = async move {
            let worker = match self.peek(id).await {
                Err(error) if error.kind == ErrorKind::NoSandbox => return Ok(()),
                found => found?,
            };
            worker.cell.cancel_dump();
            let (turn, node) = (worker.turn().await, &worker.record().node);
            if *node != self.node {
                self.catalog.commit(vec![Note::Dismiss(id.clone()).to(node)?]).await?;
                self.nudge(|member| member.node == *node).await;
            } else if turn.record().state.is_present() {
                turn.purge(Reason::ParentEnded).await?;
            }
            Ok(())
        };
        dismiss.boxed()
    }
}

impl Turn {
    async fn end(&self, purge: bool, reason: Reason) -> Result<()> {
        let (record, period) = (self.draft()?, self.engine.settings.undelete_period);
        if purge || !record.is_persistent() || period.is_zero() {
            return self.purge(reason).await;
        }
        let state = State::Removed { purge_at: from_now(period)? };
        let removed = model::Sandbox { state, ..record };
        self.before_stop(|detail| {
            self.announce(removed, Event { detail, ..Event::now(EventKind::Removed, reason) })
        })
        .await?;
        crash::point("remove.recorded");
        self.halt().await.and(self.dismiss_workers().await)
    }

    pub(crate) async fn purge(&self, reason: Reason) -> Result<()> {
        let state = State::Purged { forget_at: from_now(EPITAPH)? };
        let mut record = model::Sandbox { state, sealed_env: String::new(), ..(*self.record()).clone() };
        record.egress.sealed = None;
        let disk = record.disk;
        let forget = vec![
            Change::Operations(self.id(), OperationChange::Forget),
            Change::TrimOutput { sandbox: self.id(), keep: 0 },
        ];
        // First, since after a crash nothing would come back for them.
        self.forget_undo_snapshots(None).await?;
        self.announce_with(record, Event::now(EventKind::Purged, reason), forget).await?;
        crash::point("remove.recorded");
        self.halt().await?;
        self.engine.janitor.dispose(disk);
        self.dismiss_workers().await
    }

    pub(super) async fn dismiss_workers(&self) -> Result<()> {
        let dismiss = async |id| self.engine.dismiss_worker(&id).await;
        join_all(self.engine.catalog.workers(&self.id()).await?.into_iter().map(dismiss))
            .await
            .into_iter()
            .collect()
    }
}
