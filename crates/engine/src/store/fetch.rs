//! Bringing subvolumes from the store into the pool. One that is only in the store has an id all the same, and the
//! catalog notes which tree it stands for.

use std::sync::Arc;

use hibernal_catalog::{Change, TemplateChange};
use hibernal_disk::{Kind, Pool};
use hibernal_store::{Address, Commit, unless};
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

use super::{Stored, TEMPLATE, of_team, tree};
use crate::model::{Size, SubvolumeId, Template};
use crate::snapshots::Seed;
use crate::subvolumes::Scratch;
use crate::{Engine, Error, ErrorKind, Progress, Result};

pub(crate) struct Fetch<'a> {
    engine: &'a Engine,
    /// What a disk or snapshot lies over. It has to be fetched first. A volume has none.
    template: Option<SubvolumeId>,
    progress: &'a Arc<Progress>,
    cancelled: &'a CancellationToken,
}

impl Engine {
    async fn require_stored(&self, id: SubvolumeId) -> Result<Stored> {
        let gone = || {
            Error::new(
                ErrorKind::NotFound,
                format!("subvolume {id} is neither in the pool nor known to be in the store"),
            )
        };
        self.stored(id).await?.ok_or_else(gone)
    }

    /// A new id for what the store has of `source`.
    pub(crate) async fn stand_in_for(&self, source: SubvolumeId) -> Result<Scratch> {
        let (stored, scratch) = (self.require_stored(source).await?, self.reserve().await?);
        self.catalog
            .commit(vec![Stored::remote(&stored.address, stored.saved.tree, stored.guest).put(scratch.id)?])
            .await?;
        Ok(scratch)
    }

    /// Makes the template of a sandbox's or snapshot's commit known, if it is not.
    pub(crate) async fn adopt_template(
        &self,
        template: &Template,
        address: &Address,
        commit: &Commit,
    ) -> Result<()> {
        if self.catalog.template_by_id(template.id).await?.is_some() {
            return Ok(());
        }
        // An earlier copy of it may be about to be deleted.
        self.delete_disposed().await?;
        let stored = Stored::remote(address, tree(address, commit, TEMPLATE)?, None);
        let changes = vec![Change::AddTemplate(template.clone().into()), stored.put(template.id)?];
        self.commit_about([of_team(&template.team)], changes).await?;
        self.janitor.look_for_unused_templates();
        Ok(())
    }

    pub(crate) async fn fetch_seed(&self, seed: &Seed) -> Result<()> {
        if !self.saver.keeps_marks {
            return Ok(());
        }
        let layer = Some((seed.disk, Kind::Snapshot)).filter(|_| seed.disk != seed.template);
        let image = seed.memory.as_ref().map(|image| (image.id, Kind::Image));
        let (parts, progress): (Vec<_>, _) = (
            [(seed.template, Kind::Template)].into_iter().chain(layer).chain(image).collect(),
            Arc::default(),
        );
        let fetch = self.begin_fetch(&parts, Some(seed.template), &progress, &self.stopping).await?;
        for (id, kind) in parts {
            fetch.subvolume(id, kind).await?;
        }
        Ok(())
    }

    /// Adds the size of those that are not in the pool to `progress`, and refuses what cannot fit.
    pub(crate) async fn begin_fetch<'a>(
        &'a self,
        parts: &[(SubvolumeId, Kind)],
        template: Option<SubvolumeId>,
        progress: &'a Arc<Progress>,
        cancelled: &'a CancellationToken,
    ) -> Result<Fetch<'a>> {
        let mut bytes = 0;
        for (id, _) in parts {
            bytes +=
                if self.holds(*id).await? { 0 } else { self.require_stored(*id).await?.saved.tree.bytes };
        }
        progress.expect(bytes);
        self.require_room_for(bytes).await.map(|()| Fetch { engine: self, template, progress, cancelled })
    }

    pub(super) async fn require_room_for(&self, bytes: u64) -> Result<()> {
        match if bytes == 0 { 0 } else { self.with_pool(Pool::room).await? } {
            room if room < bytes => {
                let message =
                    format!("this needs {} in the pool, which has room for {}", Size(bytes), Size(room));
                Err(Error::new(ErrorKind::DiskFull, message))
            }
            _ => Ok(()),
        }
    }
}

impl Fetch<'_> {
    /// Does nothing if it is in the pool. A disk must be a [`Scratch`], as nothing else tells a partial one.
    pub(crate) async fn subvolume(&self, id: SubvolumeId, kind: Kind) -> Result<()> {
        let (engine, template) = (self.engine, self.template);
        let _alone = engine.saver.fetches.lock(id).await;
        if engine.holds(id).await? {
            return Ok(());
        }
        let stored = engine.require_stored(id).await?;
        if kind == Kind::Template {
            engine
                .catalog
                .commit(vec![Change::Templates(TemplateChange::AddCopy(engine.node.clone(), id))])
                .await?;
        }
        let reader = engine.saver.store()?.reader(&stored.address.subject.team);
        if let Some(guest) = stored.guest {
            let program = unless(self.cancelled, reader.blob(guest)).await?;
            block_in_place(|| engine.runtimes.add_guest(&program))?;
        }
        let files = engine.with_pool(move |pool| {
            pool.delete(id.0)?;
            match (kind, template) {
                (Kind::Template, _) => pool.begin_template(id.0, None, u64::MAX).map(drop),
                (Kind::Image, _) => pool.begin_image(id.0, u64::MAX).map(drop),
                (_, Some(template)) => pool.begin_layer(template.0, id.0, kind),
                (_, None) => pool.begin_volume(id.0, super::OWNERS),
            }?;
            pool.files(id.0)
        });
        let filled = reader
            .restore(&stored.saved.tree, files.await?, self.progress, self.cancelled)
            .map_err(Error::from);
        let is_filled = filled.is_ok();
        let sealed = engine.with_pool(move |pool| {
            match kind {
                _ if !is_filled => return pool.delete(id.0).map(|()| 0),
                Kind::Template => pool.seal_template(id.0).map(drop),
                Kind::Image => pool.seal_image(id.0).map(drop),
                _ => pool.seal_layer(id.0),
            }?;
            Ok(pool.files(id.0)?.version()?)
        });
        let version = filled.and(sealed.await)?;
        // It never changes, and its row is every node's.
        if kind == Kind::Template {
            return Ok(());
        }
        // A newer commit may have taken the tree over meanwhile, and the old one is then about to go.
        let now = engine.stored(id).await?.filter(|now| now.saved.tree == stored.saved.tree);
        let mut stored = now.unwrap_or(stored);
        stored.saved.version = version;
        Ok(engine.catalog.commit(vec![stored.put(id)?]).await?)
    }
}
