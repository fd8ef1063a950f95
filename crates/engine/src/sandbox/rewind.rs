//! Going back to an earlier state in place, and comparing two states.

use std::sync::atomic::Ordering;

use hibernal_catalog::{Change, OperationChange};
use hibernal_disk::{Diff, Kind, Tree};
use jiff::Timestamp;
use tokio::sync::RwLockReadGuard;

use super::copies::Purpose;
use super::turn::Turn;
use super::{NewSnapshot, Sandbox};
use crate::admission::{MAX_PAGE, check_name};
use crate::isolation::require_plain_files;
use crate::model::{self, Event, EventKind, Lineage, Reason, Snapshot, SnapshotId, State};
use crate::snapshots::Seed;
use crate::{Error, ErrorKind, Result, SaveId, crash, parse_duration};

const MAX_CHANGES: usize = 100_000;
const TIMES: &str = "a time looks like 2026-03-01T14:30:00Z or \"10min ago\"";

/// A state of a sandbox's files.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Point {
    Template,
    /// An id or a name.
    Snapshot(String),
    Save(SaveId),
    /// The newest save that is no later.
    Time(Timestamp),
    Now,
}

impl From<String> for Point {
    fn from(text: String) -> Self {
        let ago =
            |text: &str| Timestamp::now().checked_sub(parse_duration(text.strip_suffix(" ago")?).ok()?).ok();
        match text.as_str() {
            "template" => Self::Template,
            "now" => Self::Now,
            word => (word.parse().map(Self::Save).ok())
                .or_else(|| word.parse().ok().or_else(|| ago(word)).map(Self::Time))
                .unwrap_or(Self::Snapshot(text)),
        }
    }
}

impl Point {
    /// `history` is oldest first, and `command` lists it.
    pub(crate) fn among(self, history: &[SaveId], command: &str) -> Result<SaveId> {
        let found = match self {
            Self::Save(id) => history.iter().find(|save| **save == id),
            Self::Time(time) => history.iter().rfind(|save| save.at <= time),
            Self::Now => history.last(),
            _ => return Err(Error::invalid(format!("name a save or a time; {TIMES}"))),
        };
        found.copied().ok_or_else(|| {
            let oldest = history.first().map_or(Timestamp::now(), |save| save.at);
            let advice = format!("\"hibernal {command}\" lists those there are, from {oldest:.0} on");
            Error::new(ErrorKind::NotFound, format!("there is no such save; {advice}"))
        })
    }
}

impl Sandbox {
    /// Keeps the present state as a snapshot first, with its memory if that can be dumped, and returns that.
    pub async fn roll_back(&self, point: Point) -> Result<Snapshot> {
        let (_in_use, seed) = self.destination(point).await?;
        self.cell.download.lock().iter().for_each(|(_, download)| download.cancel());
        self.transition(move |turn| async move {
            turn.require_can_become(&seed).await?;
            turn.require_disk_for_snapshot().await?;
            let undo = async |memory| {
                turn.keep_snapshot(
                    NewSnapshot { memory: Some(memory), ..Default::default() },
                    Purpose::Undo,
                    &[],
                )
                .await
            };
            let rewind = async {
                let undo = match undo(true).await {
                    Err(error) if error.kind == ErrorKind::CannotDump => undo(false).await?,
                    result => result?,
                };
                turn.become_copy_of(seed, turn.draft()?, EventKind::RolledBack, Vec::new())
                    .await
                    .map(|()| undo)
            };
            turn.keeping_awake(Box::pin(turn.held_still(rewind))).await
        })
        .await
    }

    /// Leaves nothing of what came after the point: no file, process, output, token, history or worker.
    pub async fn reset(&self, point: Point) -> Result<()> {
        let (_in_use, seed) = self.destination(point).await?;
        self.cell.cancel_dump_and_download();
        self.transition(move |turn| async move {
            turn.require_can_become(&seed).await?;
            let has_stale_saves = turn.engine.saver.keeps_marks();
            let mut record = model::Sandbox { held_until: None, has_stale_saves, ..turn.draft()? };
            (record.token_rotation, record.resets) = (record.token_rotation + 1, record.resets + 1);
            let rewind = async {
                turn.dismiss_workers().await?;
                // The point may be one of them, and is still to be copied.
                turn.forget_undo_snapshots(Some(seed.disk)).await?;
                let void = Change::Operations(turn.id(), OperationChange::Void(turn.engine.saver.tick()));
                let seed = Seed { spans: Vec::new(), ..seed };
                turn.become_copy_of(
                    seed,
                    record,
                    EventKind::Reset,
                    vec![void, Change::ForgetHistory(turn.id())],
                )
                .await?;
                // Again, for any that was being made.
                turn.dismiss_workers().await.and(turn.forget_undo_snapshots(None).await)
            };
            turn.keeping_awake(Box::pin(turn.at_last(|_| rewind))).await
        })
        .await
    }

    /// It wakes nothing.
    pub async fn diff(&self, old: Point, new: Point) -> Result<Diff> {
        require_plain_files(self.record().isolation, "show a diff")?;
        let _in_use = self.engine.template_use.read().await;
        let (old, new) = (self.files_at(old).await?, self.files_at(new).await?);
        let tree = |seed: &Seed| Tree { id: seed.disk.0, template: seed.template.0 };
        self.engine.with_pool(move |pool| pool.diff(tree(&old), tree(&new), MAX_CHANGES)).await
    }

    /// A read-only disk in the pool. The caller holds `template_use`.
    pub(super) async fn files_at(&self, point: Point) -> Result<Seed> {
        if point != Point::Now {
            let mut seed = Seed { memory: None, ..self.seed_at(point).await? };
            seed.move_to(self.record().isolation)?;
            return self.fetched(seed).await;
        }
        self.transition(|turn| async move {
            turn.download().await?;
            let record = turn.record();
            let copy = turn.held_still(turn.engine.copy(record.disk, Kind::Snapshot)).await?;
            let template = turn.engine.seed_under(&record).await?;
            Ok(Seed { disk: copy.id, _scratch: vec![copy].into(), ..template })
        })
        .await
    }

    /// It is fetched before the turn is taken, so that the sandbox goes on meanwhile.
    async fn destination(&self, point: Point) -> Result<(RwLockReadGuard<'_, ()>, Seed)> {
        let in_use = self.engine.template_use.read().await;
        let (mut seed, isolation) = (self.seed_at(point).await?, self.record().isolation);
        seed.move_to(isolation)?;
        let (mut seed, engine) = (self.fetched(seed).await?, self.engine.clone());
        if seed.disk == seed.template {
            seed.disk = self
                .engine
                .finish(async move { engine.pristine_disk(seed.template, isolation).await })
                .await?;
        }
        Ok((in_use, seed))
    }

    async fn fetched(&self, seed: Seed) -> Result<Seed> {
        let engine = self.engine.clone();
        self.engine.finish(async move { engine.fetch_seed(&seed).await.map(|()| seed) }).await
    }

    async fn seed_at(&self, point: Point) -> Result<Seed> {
        let (engine, record) = (&self.engine, self.present_record()?);
        match point {
            Point::Template => {
                Ok(Seed { origin: Some("template".into()), ..engine.seed_under(&record).await? })
            }
            Point::Snapshot(text) if check_name(&text).is_err() && text.parse::<SnapshotId>().is_err() => {
                Err(Error::invalid(format!("{text:?} is no snapshot, save or time; {TIMES}")))
            }
            Point::Snapshot(reference) => {
                engine.seed_of_snapshot(engine.snapshot_of(&record.team, &reference).await?).await
            }
            Point::Save(_) | Point::Time(_) => self.seed_of_save(point).await,
            Point::Now => Err(Error::invalid("name a snapshot, a save, a time, or \"template\"")),
        }
    }
}

impl Turn {
    async fn require_can_become(&self, seed: &Seed) -> Result<()> {
        self.require_not_superseded().and(self.require_not_quarantined())?;
        if self.record().state == State::Running {
            self.engine.require_isolation(self.record().isolation).await?;
        }
        seed.check_fits(self.record().isolation, self.record().resources)?;
        self.engine.require_room().await
    }

    /// A sandbox that was running runs again after `rewind`, with the deadline that it had.
    async fn keeping_awake<T>(&self, rewind: impl Future<Output = Result<T>>) -> Result<T> {
        let before = self.record();
        let was_running = before.state == State::Running;
        // It keeps its place, so that no quota can refuse it half way.
        self.cell.is_waking.store(was_running, Ordering::Release);
        let rewound = async {
            let value = rewind.await?;
            if was_running {
                self.require_not_superseded()?;
                Box::pin(self.wake_admitted(before.deadline.map(|deadline| deadline.at), Reason::Requested))
                    .await?;
            }
            Ok(value)
        };
        let rewound = rewound.await;
        self.cell.is_waking.store(false, Ordering::Release);
        rewound
    }

    /// One commit swaps the disk, so a crash leaves the old state or the new.
    async fn become_copy_of(
        &self,
        seed: Seed,
        mut record: model::Sandbox,
        kind: EventKind,
        changes: Vec<Change>,
    ) -> Result<()> {
        self.cell.live().inspect(|live| self.disconnect(live));
        let disk = self.engine.copy(seed.disk, Kind::Disk).await?;
        let (image, memory) = match seed.memory.as_ref().filter(|_| record.can_keep_memory()) {
            Some(image) => Some(self.engine.copy_image(image).await?).unzip(),
            None => (None, None),
        };
        let old_disk = record.disk;
        record.saving.leave_out.extend(seed.leave_out);
        let news = |id: &model::SandboxId| *id != record.id && !record.ancestors.contains(id);
        let inherited: Vec<_> = seed.ancestors.into_iter().filter(news).collect();
        record.ancestors.extend(inherited);
        let mut record = model::Sandbox {
            profile: seed.profile,
            state: if memory.is_some() { State::Hibernated } else { State::Stopped },
            template: seed.template,
            template_name: seed.template_name,
            disk: disk.id,
            shared: seed.files,
            memory,
            services: seed.services,
            lineage: Lineage::after(seed.spans),
            recovery: None,
            ..record
        };
        crate::docker::fit_services(&mut record.services, record.docker);
        self.announce_with(
            record,
            Event { detail: seed.origin, ..Event::now(kind, Reason::Requested) },
            changes,
        )
        .await?;
        image.into_iter().chain([disk]).for_each(|scratch| _ = scratch.keep());
        crash::point("rewind.recorded");
        self.halt().await?;
        self.engine.janitor.dispose(old_disk);
        Ok(())
    }

    /// Nobody asked for these by name, and they hold files that a reset or a purge is meant to destroy.
    pub(super) async fn forget_undo_snapshots(&self, spared: Option<model::SubvolumeId>) -> Result<()> {
        let record = self.record();
        let mut own = self.engine.catalog.snapshots(&record.team, Some(&record.id), None, u32::MAX).await?;
        own.retain(|snapshot| snapshot.is_undo && Some(snapshot.disk) != spared);
        for batch in own.chunks(MAX_PAGE as usize) {
            self.engine.replace_snapshots(batch, Vec::new()).await?;
        }
        Ok(())
    }
}
