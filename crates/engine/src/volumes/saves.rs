//! A volume at one instant, and its saves.

use std::sync::Arc;

use futures_util::future::join_all;
use hibernal_disk::Kind;
use hibernal_store::{Address, Subject};

use super::{Volume, missing};
use crate::model::{self, VolumeId};
use crate::registry::Live;
use crate::store::{self, Care};
use crate::subvolumes::Scratch;
use crate::{Engine, Point, Result, SaveId};

impl Engine {
    /// In the order in which their gates are taken.
    pub(crate) fn writers_of(&self, volume: &VolumeId) -> Vec<Arc<Live>> {
        let mut cells = self.registry.cells();
        cells.retain(|cell| cell.record().writable_volumes().any(|id| id == volume));
        cells.sort_by_cached_key(|cell| cell.record().id.to_string());
        cells.iter().filter_map(|cell| cell.live()).collect()
    }

    /// Runs `work` while no sandbox can write to the volume. It must not be dropped before its end.
    pub(crate) async fn with_volume_still<T>(
        &self,
        volume: &model::Volume,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.flush_ahead(volume.disk).await?;
        let (_place, writers, mut stills) =
            (self.await_capture().await?, self.writers_of(&volume.id), Vec::new());
        for writer in &writers {
            stills.push(writer.gate.still().await);
        }
        let result = work.await;
        join_all(stills.into_iter().map(|still| still.release()))
            .await
            .into_iter()
            .collect::<anyhow::Result<()>>()?;
        result
    }

    async fn own_volume(&self, id: &VolumeId) -> Result<Option<model::Volume>> {
        Ok(self.catalog.volume(id).await?.filter(|volume| volume.node == self.node))
    }

    /// The subjects of the volumes that the sandbox can write to. One that this server does not know is left out, since
    /// marking that would take it out of the store.
    pub(crate) async fn volumes_written_by(&self, record: &model::Sandbox) -> Result<Vec<Subject>> {
        let mut subjects = Vec::new();
        for id in record.writable_volumes().filter(|_| self.saver.keeps_marks()) {
            subjects.extend(self.own_volume(id).await?.map(|volume| store::of_volume(&volume.team, id)));
        }
        Ok(subjects)
    }

    /// Returns once all that was written before is in the store, or without one on the disk.
    pub(crate) async fn flush_volume(self: &Arc<Self>, id: &VolumeId) -> Result<()> {
        match self.own_volume(id).await? {
            Some(record) if self.saver.store().is_ok() => {
                Volume { engine: self.clone(), record }.save_now().await.map(drop)
            }
            Some(record) => self.with_pool(move |pool| pool.capture(record.disk.0).map(drop)).await,
            None => Ok(()),
        }
    }
}

impl Volume {
    pub(super) fn subject(&self) -> Subject {
        store::of_volume(&self.record.team, &self.record.id)
    }

    /// Returns once all that was written before is in the store.
    pub async fn save_now(&self) -> Result<SaveId> {
        let saved = self.engine.save_now(self.subject(), Care::Usual).await?;
        saved.map(|address| address.save).ok_or_else(|| missing(&self.record.name))
    }

    /// Oldest first.
    pub async fn history(&self) -> Result<Vec<SaveId>> {
        Ok(self.engine.saver.store()?.history(&self.subject()).await?)
    }

    pub async fn last_save(&self) -> Result<Option<SaveId>> {
        let stored = self
            .engine
            .stored(self.record.disk)
            .await?
            .filter(|stored| stored.address.subject == self.subject());
        Ok(stored.map(|stored| stored.address.save))
    }

    pub(super) async fn copy_at(&self, point: Point) -> Result<Scratch> {
        let engine = &self.engine;
        if point == Point::Now {
            let record =
                engine.fetch_volume(&self.record.id).await?.ok_or_else(|| missing(&self.record.name))?;
            return engine.with_volume_still(&record, engine.copy(record.disk, Kind::Disk)).await;
        }
        let address =
            Address { subject: self.subject(), save: point.among(&self.history().await?, "volume history")? };
        let (commit, disk) = (engine.saver.store()?.commit_at(&address).await?, engine.reserve().await?);
        engine.catalog.commit(store::stand_ins(&address, &commit, disk.id, None)?).await?;
        engine.fetch_alone(disk).await
    }
}
