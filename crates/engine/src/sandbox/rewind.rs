//! Going back to an earlier state in place, and comparing two states.

use hibernal_catalog::Change;
use hibernal_disk::{Diff, Kind, Tree};

use super::turn::Turn;
use super::{NewSnapshot, Sandbox};
use crate::admission::{MAX_PAGE, check_image_fits};
use crate::model::{self, Event, EventKind, Reason, Snapshot, State};
use crate::snapshots::Seed;
use crate::{Error, ErrorKind, Result, crash};

const MAX_CHANGES: usize = 100_000;

/// A state of a sandbox's files.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Point {
    Template,
    /// An id or a name.
    Snapshot(String),
    Now,
}

impl From<String> for Point {
    fn from(text: String) -> Self {
        match text.as_str() {
            "template" => Self::Template,
            "now" => Self::Now,
            _ => Self::Snapshot(text),
        }
    }
}

impl Sandbox {
    /// Keeps the present state as a snapshot first, with its memory if that can be dumped, and returns that.
    pub async fn roll_back(&self, point: Point) -> Result<Snapshot> {
        self.transition(move |turn| async move {
            let seed = turn.destination(&point).await?;
            let undo = async |memory| {
                turn.keep_snapshot(NewSnapshot { memory, ..Default::default() }, true, &[]).await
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
            turn.keeping_awake(rewind).await
        })
        .await
    }

    /// Leaves nothing of what came after the point: no file, process, output, token, history or worker.
    pub async fn reset(&self, point: Point) -> Result<()> {
        self.cell.cancel_dump();
        self.transition(move |turn| async move {
            let seed = turn.destination(&point).await?;
            let mut record = model::Sandbox { held_until: None, ..turn.draft()? };
            record.token_rotation += 1;
            let rewind = async {
                turn.dismiss_workers().await?;
                turn.become_copy_of(seed, record, EventKind::Reset, vec![Change::ForgetHistory(turn.id())])
                    .await?;
                // Again, for any that was being made.
                turn.dismiss_workers().await.and(turn.forget_undo_snapshots().await)
            };
            turn.keeping_awake(rewind).await
        })
        .await
    }

    /// It wakes nothing.
    pub async fn diff(&self, old: Point, new: Point) -> Result<Diff> {
        let now = match old == Point::Now || new == Point::Now {
            true => Some(
                self.transition(|turn| async move {
                    let record = turn.record();
                    Ok((
                        turn.held_still(turn.engine.copy(record.disk, Kind::Snapshot)).await?,
                        record.template,
                    ))
                })
                .await?,
            ),
            false => None,
        };
        let tree = async |point: &Point| match &now {
            Some((copy, template)) if *point == Point::Now => {
                Ok(Tree { id: copy.id.0, template: template.0 })
            }
            _ => self.seed_at(point).await.map(|seed| Tree { id: seed.disk.0, template: seed.template.0 }),
        };
        let (old, new) = (tree(&old).await?, tree(&new).await?);
        self.engine.with_pool(move |pool| pool.diff(old, new, MAX_CHANGES)).await
    }

    async fn seed_at(&self, point: &Point) -> Result<Seed> {
        let (engine, record) = (&self.engine, self.present_record()?);
        match point {
            Point::Template => Ok(Seed {
                origin: Some("template".into()),
                ..engine.seed_of_template(record.template, record.template_name.clone())
            }),
            Point::Snapshot(reference) => {
                engine.seed_of_snapshot(engine.snapshot_of(&record.team, reference).await?)
            }
            Point::Now => Err(Error::invalid("name a snapshot, or \"template\"")),
        }
    }
}

impl Turn {
    async fn destination(&self, point: &Point) -> Result<Seed> {
        let seed = self.seed_at(point).await?;
        seed.memory.iter().try_for_each(|image| check_image_fits(image, self.record().resources))?;
        self.engine.require_room().await.map(|()| seed)
    }

    /// A sandbox that was running runs again after `rewind`, with the deadline that it had.
    async fn keeping_awake<T>(&self, rewind: impl Future<Output = Result<T>>) -> Result<T> {
        let before = self.record();
        let value = self.held_still(rewind).await?;
        if before.state == State::Running {
            self.wake(before.deadline.map(|deadline| deadline.at), Reason::Requested).await?;
        }
        Ok(value)
    }

    /// One commit swaps the disk, so a crash leaves the old state or the new.
    async fn become_copy_of(
        &self,
        seed: Seed,
        record: model::Sandbox,
        kind: EventKind,
        changes: Vec<Change>,
    ) -> Result<()> {
        self.cell.live().inspect(|live| self.disconnect(live));
        let disk = self.engine.copy(seed.disk, Kind::Disk).await?;
        let (image, memory) = match &seed.memory {
            Some(image) => Some(self.engine.copy_image(image).await?).unzip(),
            None => (None, None),
        };
        let old_disk = record.disk;
        let record = model::Sandbox {
            state: if memory.is_some() { State::Hibernated } else { State::Stopped },
            template: seed.template,
            template_name: seed.template_name,
            disk: disk.id,
            memory,
            services: seed.services,
            recovery: None,
            ..record
        };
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
    pub(super) async fn forget_undo_snapshots(&self) -> Result<()> {
        let record = self.record();
        let mut own = self.engine.catalog.snapshots(&record.team, Some(&record.id), None, u32::MAX).await?;
        own.retain(|snapshot| snapshot.is_undo);
        for batch in own.chunks(MAX_PAGE as usize) {
            self.engine.replace_snapshots(batch, Vec::new()).await?;
        }
        Ok(())
    }
}
