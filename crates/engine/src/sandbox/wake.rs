//! Waking: by a thaw, a restore or a boot.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use hibernal_catalog::Change;
use hibernal_net::Rules;
use hibernal_protocol::{Hello, Request};
use hibernal_runtime::Instance;
use jiff::Timestamp;

use super::Sandbox;
use super::turn::Turn;
use crate::admission::from_now;
use crate::boot::{Booted, Plan, restore_failed};
use crate::guest::Guest;
use crate::meters::Watch;
use crate::model::{self, Depth, Entry, Event, EventKind, MemoryImage, Reason, State, Wake};
use crate::{Error, ErrorKind, Result, Usage, WantedResources, crash};

/// A wake that names no timeout leaves at least this much time.
const SHORTEST_WAKE: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, Copy, Default)]
pub struct Resume {
    /// Sets the deadline of a sleeper and extends that of a running sandbox. It never gives one a deadline.
    pub timeout: Option<Duration>,
    /// Boots a sleeping sandbox even though its processes were kept.
    pub discard_memory: bool,
    pub resources: WantedResources,
}

impl Sandbox {
    /// False if the sandbox was running already.
    pub async fn resume(&self, options: Resume) -> Result<bool> {
        self.cell.cancel_dump();
        let resume = self.transition(move |turn| async move {
            turn.require_not_quarantined()?;
            let may_manage = turn.caller.as_ref().map_or(Ok(()), |_| turn.require(crate::Right::Manage));
            // The SDKs send a timeout unasked, and a short one would remove the sandbox.
            let until = options.timeout.filter(|_| may_manage.is_ok()).map(from_now).transpose()?;
            if options.resources != WantedResources::default() {
                may_manage?;
            }
            if options.discard_memory && turn.present_record()?.state != State::Running {
                // The sizes are checked first, so that a refusal costs no memory.
                turn.engine.grant(options.resources, turn.record().resources).await?;
                turn.require_not_superseded()?;
                turn.download().await?;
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
        });
        self.here_or_elsewhere(resume).await
    }

    pub fn wakes_on_access(&self) -> bool {
        let record = self.record();
        match record.wake {
            _ if record.resumes => true,
            Wake::Never => false,
            Wake::IfMemoryKept => record.state == State::Frozen || record.memory.is_some(),
            Wake::Always => true,
        }
    }

    /// Takes over from an earlier server, which may have died between a record and its deed.
    pub(crate) async fn adopt(&self, instance: Option<Arc<dyn Instance>>, loss: Reason) -> Result<()> {
        let (turn, record) = (self.turn().await, self.record());
        self.engine
            .catalog
            .defer(Change::meter_since(record.changed_at, self.id(), Entry::Record(record)))
            .await;
        let Some(instance) = instance else { return turn.lose_processes(loss).await };
        if self.record().state == State::Hibernated {
            let guest = Guest::connect(&*instance).await;
            let disowned = match guest {
                Ok(guest) if self.record().memory.as_ref().is_some_and(MemoryImage::must_disown) => {
                    guest.disown().await.map(|()| guest)
                }
                guest => guest,
            };
            let Ok(guest) = disowned else {
                instance.stop().await?;
                return turn.lose_processes(Reason::RestoreFailed).await;
            };
            turn.announce(turn.awakened(None)?, Event::now(EventKind::Restored, Reason::Requested)).await?;
            turn.brief(&guest, true).await;
            // The next connection would cut that call short.
            drop(tokio::time::timeout(Duration::from_secs(1), guest.call::<Hello>(&Request::Hello)).await);
        }
        let record = self.record();
        let rules = self.engine.rules(&record).unwrap_or_else(|_| Rules::closed());
        let live = match self.engine.network.adopt(record.id.as_str(), rules).await {
            Ok(link) => turn.go_live(instance, link, true, Watch::new(true)),
            // It must not run on under rules that are not known.
            Err(error) => {
                instance.stop().await?;
                return turn.lose_processes(Reason::Policy).await.and(Err(error.into()));
            }
        };
        if self.engine.watch_again(self).await {
            live.gate.hold(|| true).await?;
        }
        match record.state {
            State::Frozen => live.gate.pause().await?,
            _ if record.quarantine.is_some() => _ = turn.sleep(Depth::Frozen, Reason::Quarantine).await?,
            _ => {
                live.gate.thaw().await?;
                turn.trust_authority(&live, &turn.connect(&live).await?).await;
            }
        }
        self.engine.apply(&*live.instance, &self.engine.plan(&record), record.resources).await
    }
}

impl Turn {
    pub(super) async fn wake_for_access(&self) -> Result<Guest> {
        if let Some(guest) = self.connected_guest() {
            return Ok(guest);
        }
        if self.present_record()?.state != State::Running && self.wakes_on_access() {
            return self.wake(None, Reason::Accessed).await;
        }
        self.require_running()?;
        let live = self.require_live()?;
        match self.connect(&live).await {
            Err(_) if !live.instance.is_alive() => {
                self.lose_processes(Reason::GuestDied).await?;
                Box::pin(self.wake_for_access()).await
            }
            result => result,
        }
    }

    /// The record as it will be once the sandbox runs.
    fn awakened(&self, until: Option<Timestamp>) -> Result<model::Sandbox> {
        let mut record = model::Sandbox { state: State::Running, ..self.draft()? };
        if let Some(deadline) = &mut record.deadline {
            deadline.at = match (record.on_deadline, until) {
                (model::DeadlineAction::Expire, until) => deadline.at.max(until.unwrap_or_default()),
                (_, Some(until)) => until,
                (_, None) => from_now(deadline.timeout.max(SHORTEST_WAKE))?,
            };
        }
        Ok(record)
    }

    pub(super) async fn wake(&self, until: Option<Timestamp>, reason: Reason) -> Result<Guest> {
        self.require_not_superseded().and(self.require_not_quarantined())?;
        let (began, from) = (Instant::now(), self.record().state.kind());
        let (until, was_owed) = (until.max(self.kept_deadline()), self.record().resumes);
        let woken = async {
            self.admit_wake().await?;
            self.wake_admitted(until, reason).await
        };
        let woken = woken.await;
        self.cell.is_waking.store(false, Ordering::Release);
        self.set_resumes(was_owed && woken.is_err()).await?;
        woken.inspect(|_| self.engine.telemetry.note_wake(from, began))
    }

    async fn admit_wake(&self) -> Result<()> {
        let (engine, record) = (&self.engine, self.record());
        engine.require_ready()?;
        engine.require_isolation(record.isolation).await?;
        let mut more = Usage::of_waking(record.resources);
        if record.state == State::Frozen {
            more.memory = Default::default();
        } else {
            engine.free_team_memory(&record.team, more.memory).await;
            engine.find_memory().await?;
        }
        // One that ought to be running counts as running already.
        let more = if record.resumes { Usage::default() } else { more };
        let (within_quota, _place) =
            (engine.admit_more(&record.team, more).await?, engine.find_place().await?);
        self.cell.is_waking.store(true, Ordering::Release);
        // So does this one from here on, for the other nodes.
        if within_quota.is_some() && engine.cluster.is_some() { self.set_resumes(true).await } else { Ok(()) }
    }

    pub(super) async fn wake_admitted(&self, until: Option<Timestamp>, reason: Reason) -> Result<Guest> {
        if self.engine.cluster.is_some() && self.record().state != State::Frozen {
            self.is_bound_by_volume().await?;
        }
        // A store that is away must not cost the sandbox its memory. And one that has to move need not be fetched.
        for (id, _) in self.record().volumes().filter(|_| self.record().state != State::Frozen) {
            let fetched = self.engine.fetch_volume(id).await.map(drop);
            fetched.or_else(|error| if error.kind == ErrorKind::Damaged { Ok(()) } else { Err(error) })?;
        }
        self.download().await?;
        let live = self.cell.live().filter(|live| live.instance.is_alive());
        match (self.record().state, live) {
            (State::Frozen, Some(live)) => {
                self.announce(self.awakened(until)?, Event::now(EventKind::Thawed, reason)).await?;
                crash::point("resume.recorded");
                live.gate.thaw().await?;
                let guest = Guest::connect(&*live.instance).await?;
                self.brief(&guest, true).await;
                self.trust_authority(&live, &guest).await;
                self.use_guest(&live, guest.clone());
                return Ok(guest);
            }
            // Where the freezer keeps even a dying process from ending, only now can the loss be seen.
            (State::Frozen, None) => self.lose_processes(Reason::GuestDied).await?,
            // Two mounts of one disk would corrupt it, so a stop that failed has to be finished first.
            _ => self.halt().await?,
        }
        let (plan, rules) = (self.engine.plan(&self.record()), self.engine.rules(&self.record())?);
        let restored = match self.record().memory.clone() {
            Some(image) => {
                self.engine.await_buckets(&self.record()).await?;
                Some(self.restore(&plan, rules.clone(), image).await?)
            }
            None => None,
        };
        // A loss is recorded only with the boot. If that fails too, the host is at fault, and the image is kept.
        let (booted, kind, loss) = match restored {
            Some(Ok(booted)) => (booted, EventKind::Restored, None),
            failed => {
                (self.engine.boot(&plan, rules).await?, EventKind::Booted, failed.and_then(Result::err))
            }
        };
        let recorded = async {
            let (mut record, mut event) = (self.awakened(until)?, Event::now(kind, reason));
            record.boots += u32::from(kind == EventKind::Booted);
            if let Some(loss) = loss.map(|error| restore_failed(&plan.id, error)) {
                (event.reason, event.detail) = (loss.reason, loss.detail.clone());
                record.lose_memory(loss);
            }
            let failures = self.engine.attach_or_cover(&*booted.instance, &record).await?;
            let tell = |error| Change::AddEvent {
                sandbox: plan.id.clone(),
                event: Event::now(EventKind::MountFailed, reason).about(error),
            };
            self.announce_with(record, event, failures.into_iter().map(tell).collect()).await
        };
        if let Err(error) = recorded.await {
            booted.instance.stop().await?;
            return Err(error);
        }
        let guest = booted.guest.clone();
        self.run_on(booted).await;
        Ok(guest)
    }

    /// The outer error is the catalog's, and the inner the restore's.
    async fn restore(&self, plan: &Plan, rules: Rules, image: MemoryImage) -> Result<Result<Booted>> {
        let opened =
            model::Sandbox { memory: Some(MemoryImage { opened: true, ..image.clone() }), ..self.draft()? };
        let (mut saved, record) = (Ok(()), self.record());
        let note_opening = async {
            saved = self.save(opened, Vec::new()).await;
            saved.clone()
        };
        let restored = async {
            self.engine
                .restore(
                    plan,
                    rules,
                    &self.engine.open_image(&image).await?,
                    &record.team,
                    &record.mounts,
                    note_opening,
                )
                .await
        }
        .await;
        if restored.is_err()
            && !image.opened
            && self.engine.runtimes.unrun().iter().any(|name| name == plan.id.as_str())
        {
            self.close_image().await?;
        }
        saved.map(|()| restored)
    }

    /// For an image whose restore let no process run, and which therefore still fits the disk.
    pub(crate) async fn close_image(&self) -> Result<()> {
        let record = (*self.record()).clone();
        match record.memory.clone().filter(|image| image.opened) {
            Some(image) => {
                self.save(
                    model::Sandbox { memory: Some(MemoryImage { opened: false, ..image }), ..record },
                    Vec::new(),
                )
                .await
            }
            None => Ok(()),
        }
    }

    pub(super) fn require_live(&self) -> Result<Arc<crate::registry::Live>> {
        self.cell
            .live()
            .ok_or_else(|| Error::new(ErrorKind::Internal, "the sandbox's processes are not known"))
    }
}
