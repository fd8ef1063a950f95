//! What happens to this server's copy of a sandbox when another server has recovered it, or when this one does.

use hibernal_catalog::Change;
use hibernal_store::Address;
use jiff::Timestamp;

use super::copies::Purpose;
use super::turn::Turn;
use super::{NewSnapshot, Sandbox};
use crate::model::{self, Depth, Event, EventKind, Reason, Recovery};
use crate::store::Stored;
use crate::{Error, ErrorKind, Result};

const NOTHING_UNSAVED: &str = "it had no unsaved work";

impl Sandbox {
    /// Stops this copy, and keeps what the store never got of it.
    pub(crate) async fn give_way(&self) -> Result<()> {
        self.cell.cancel_dump_and_download();
        self.turn().await.give_way(true).await
    }

    /// Makes `recovered` the sandbox, in place of whatever this server had of it.
    pub(crate) async fn replace_with(
        &self,
        mut recovered: model::Sandbox,
        head: &Address,
        event: Event,
        changes: Vec<Change>,
    ) -> Result<()> {
        self.cell.cancel_dump_and_download();
        let turn = self.turn().await;
        // This copy's last save may have gone to another store, or to the original of which this store is a copy.
        let is_covered = match self.engine.stored(turn.record().disk).await? {
            Some(Stored { address, .. }) => {
                address.save <= head.save && self.engine.saver.store()?.has(&address).await?
            }
            None => false,
        };
        turn.give_way(is_covered).await?;
        let old = turn.record();
        if let (Some(recovery), Some(outcome)) = (&mut recovered.recovery, outcome_of_giving_way(&old)) {
            let notes = recovery
                .detail
                .take()
                .into_iter()
                .chain([format!("as for this server's own copy, {outcome}")]);
            recovery.detail = Some(notes.collect::<Vec<_>>().join("; "));
        }
        let index = Change::IndexMetadata(old.id.clone(), recovered.metadata.clone());
        let changes = changes.into_iter().chain([index]).collect();
        turn.announce_with(recovered, event, changes).await?;
        turn.halt().await?;
        self.engine.janitor.dispose(old.disk);
        Ok(())
    }
}

/// Set from when a copy has given way until it next runs.
fn outcome_of_giving_way(record: &model::Sandbox) -> Option<&str> {
    let has_slept_since = |last: &&Recovery| record.asleep_since.is_some_and(|since| since <= last.at);
    record
        .recovery
        .as_ref()
        .filter(|last| last.reason == Reason::Superseded)
        .filter(has_slept_since)?
        .detail
        .as_deref()
}

impl Turn {
    pub(super) fn require_not_superseded(&self) -> Result<()> {
        let record = self.record();
        if !self.engine.saver.has_lost(&record) {
            return Ok(());
        }
        let detail = outcome_of_giving_way(&record).map(|outcome| format!("; {outcome}")).unwrap_or_default();
        let message = format!(
            "another server has recovered sandbox {} from the store, so this copy does not run{detail}",
            record.id
        );
        Err(Error::new(ErrorKind::Conflict, message))
    }

    /// The processes end first, since two copies must not run however the snapshot fares. `is_covered` tells
    /// whether the store has this copy's last save.
    async fn give_way(&self, is_covered: bool) -> Result<()> {
        let record = self.record();
        let is_done =
            outcome_of_giving_way(&record).is_some_and(|outcome| is_covered || outcome != NOTHING_UNSAVED);
        if !record.state.is_present() || is_done {
            return Ok(());
        }
        let is_saved = self.at_last(|_| async {
            let is_saved = self.is_all_saved(is_covered).await;
            if record.state.has_processes() {
                self.sleep(Depth::Stopped, Reason::Superseded).await?;
            }
            is_saved
        });
        let outcome = match is_saved.await? {
            true => NOTHING_UNSAVED.into(),
            false => {
                let name = format!("unsaved-{}-{}", record.id, Timestamp::now().as_millisecond());
                let new =
                    NewSnapshot { name: Some(name.clone()), memory: Some(true), ..NewSnapshot::default() };
                self.keep_snapshot(new, Purpose::Asked(None), &[])
                    .await
                    .map(|_| format!("its unsaved work is in the snapshot {name}"))?
            }
        };
        tracing::warn!(sandbox = %record.id, "another server has taken the sandbox over; {outcome}");
        let event = Event::now(EventKind::Superseded, Reason::Superseded).about(&outcome);
        let recovery = Some(Recovery::now(Reason::Superseded, Some(outcome)));
        self.announce(model::Sandbox { recovery, ..self.draft()? }, event).await
    }

    async fn is_all_saved(&self, is_covered: bool) -> Result<bool> {
        let record = self.record();
        let is_whole = |base: &Stored| {
            is_covered && base.address.subject.id == record.id.as_str() && base.saved.partial.is_empty()
        };
        let (disk, base) = (record.disk.0, self.engine.stored(record.disk).await?.filter(is_whole));
        let is_saved = move |pool: &hibernal_disk::Pool| match base {
            _ if !pool.holds(disk)? => Ok(true),
            Some(base) => pool.has_changed(disk, base.saved.version).map(|changed| !changed),
            None => Ok(false),
        };
        self.engine.with_pool(is_saved).await
    }
}
