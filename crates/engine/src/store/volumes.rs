//! Watching volumes for writes, and taking them over from a store.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hibernal_catalog::Change;
use hibernal_store::{Address, Commit, Subject};
use jiff::Timestamp;

use super::driver::LONGEST_FOR_MARKS;
use super::ledger::Pace;
use super::{Recovered, VolumeSave, definition, of_volume, stand_ins};
use crate::model::{Depth, SubvolumeId, Volume, VolumeId};
use crate::{Engine, Result, Sandbox};

pub(crate) fn renamed(volume: &Volume, why: &str) -> String {
    format!("{:.40}-{why}-{}", volume.name, Timestamp::now().as_second())
}

impl Engine {
    pub(super) async fn volume_for(&self, subject: &Subject) -> Result<Option<Volume>> {
        let Ok(id) = subject.id.parse() else { return Ok(None) };
        Ok(self.catalog.volume(&id).await?)
    }

    /// Returns the volumes that sandboxes can write to now, each at the pace of the keenest of those.
    pub(super) async fn poll_volumes(&self) -> HashMap<Subject, Pace> {
        let (mut intervals, mut paces) = (HashMap::<_, Duration>::new(), HashMap::new());
        for record in
            self.registry.cells().iter().filter(|cell| cell.live().is_some()).map(|cell| cell.record())
        {
            for id in record.writable_volumes() {
                let interval = intervals.entry(of_volume(&record.team, id)).or_insert(Duration::MAX);
                *interval = self.interval(&record).min(*interval);
            }
        }
        for (subject, interval) in intervals {
            // While the catalog is away the lag still has to grow, on the disk that was being watched.
            let found = self.volume_for(&subject).await;
            if matches!(found, Ok(None)) {
                continue;
            }
            let ledger = self.saver.ledger(&subject);
            if let Some(volume) = found.ok().flatten().filter(|volume| !ledger.watches(volume.disk)) {
                let own = self
                    .stored(volume.disk)
                    .await
                    .ok()
                    .flatten()
                    .filter(|base| base.address.subject == subject);
                let clean_at = own.as_ref().map_or(volume.created_at, |base| base.address.save.at);
                ledger.watch(volume.disk, own.map(|base| base.saved.version), clean_at);
            }
            let poll = move |pool: &hibernal_disk::Pool| {
                ledger.poll(pool, std::time::Duration::ZERO);
                Ok(())
            };
            drop(self.with_pool(poll).await);
            paces.insert(
                subject,
                Pace { for_marks: interval.min(LONGEST_FOR_MARKS), for_writes: interval, journal: None },
            );
        }
        paces
    }

    /// With `replaces`, the save takes the place of this server's own copy, whose unsaved writes become another volume.
    pub(super) async fn adopt_volume(
        self: &Arc<Self>,
        address: &Address,
        commit: &Commit,
        replaces: bool,
        report: &mut Recovered,
    ) -> Result<()> {
        let VolumeSave { volume } = definition(address, commit)?;
        // They would go on with the old copy. This comes before the lock, for which one that wakes may be waiting.
        for cell in self.registry.cells().into_iter().filter(|cell| replaces && cell.live().is_some()) {
            if cell.record().volumes().any(|(id, _)| *id == volume.id) {
                Sandbox::new(self, cell).pause(Depth::Stopped).await?;
            }
        }
        let (_alone, here) =
            (self.volume_locks.lock(volume.id.clone()).await, self.catalog.volume(&volume.id).await?);
        if here.as_ref().is_some_and(|here| !replaces || here.node != self.node) {
            return Ok(());
        }
        let mut volume = Volume { node: self.node.clone(), disk: SubvolumeId::random(), ..volume };
        let (mut changes, mut outdated, mut disposable) =
            (stand_ins(address, commit, volume.disk, None)?, Vec::new(), None);
        if self
            .catalog
            .volume_of(&volume.team, &volume.name)
            .await?
            .is_some_and(|other| other.id != volume.id)
        {
            let name = renamed(&volume, "recovered");
            report.problems.push(format!(
                "this server has a volume {:?} of its own, so the recovered one is {name}",
                volume.name
            ));
            volume.name = name;
            outdated.push(address.subject.clone());
        }
        changes.push(Change::PutVolume(volume));
        match here {
            Some(own) if self.has_unsaved_writes(&own, address).await? => {
                let kept = Volume { id: VolumeId::random(), name: renamed(&own, "unsaved"), ..own.clone() };
                report.problems.push(format!(
                    "this server's own copy of volume {:?} had unsaved writes, and is kept as {}",
                    own.name, kept.name
                ));
                outdated.push(of_volume(&kept.team, &kept.id));
                changes.push(Change::PutVolume(kept));
            }
            own => disposable = own.map(|own| own.disk),
        }
        changes.extend(disposable.map(|disk| Change::MarkDisposable(self.node.clone(), disk)));
        self.commit_about(outdated, changes).await?;
        disposable.into_iter().for_each(|disk| self.janitor.dispose(disk));
        report.volumes += 1;
        Ok(())
    }

    /// Whether the history that ends in `head` lacks anything of this copy, or soon may.
    async fn has_unsaved_writes(&self, own: &Volume, head: &Address) -> Result<bool> {
        let disk = own.disk;
        if !self.holds(disk).await? {
            return Ok(false);
        }
        let base = self
            .stored(disk)
            .await?
            .filter(|base| base.address.subject == head.subject && base.address.save <= head.save);
        match base.filter(|_| self.writers_of(&own.id).is_empty()) {
            Some(base) if self.saver.store()?.has(&base.address).await? => {
                self.with_pool(move |pool| pool.has_changed(disk.0, base.saved.version)).await
            }
            _ => Ok(true),
        }
    }
}
