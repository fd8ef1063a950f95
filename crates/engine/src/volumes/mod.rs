//! Volumes: directories with a name and a quota, which outlive the sandboxes that mount them.

mod files;
mod moving;
mod saves;

use std::sync::Arc;

use hibernal_catalog::Change;
use hibernal_disk::Kind;
use jiff::Timestamp;
use tokio::sync::OwnedMutexGuard;

pub(crate) use self::moving::Users;
use crate::admission::require;
use crate::cluster::Whereabouts;
use crate::model::{self, SandboxId, Size, VolumeId};
use crate::store::{self, OWNERS};
use crate::{Caller, Engine, Error, ErrorKind, Result, Usage, WantedResources};

const MAX_NAME: usize = 63;

#[derive(Debug, Clone, Default)]
pub struct NewVolume {
    pub name: String,
    /// By default that of a sandbox's disk, or of the volume that it is a copy of.
    pub quota: Option<Size>,
    /// A volume to copy, as it is now, or as `NAME@POINT` with a save or a time.
    pub from: Option<String>,
}

/// A handle on one volume.
#[derive(Debug, Clone)]
pub struct Volume {
    engine: Arc<Engine>,
    /// As it was when the handle was made.
    pub record: model::Volume,
}

fn missing(reference: &str) -> Error {
    Error::new(
        ErrorKind::NotFound,
        format!("volume {reference:?} was not found; \"hibernal volume ls\" lists those that exist"),
    )
}

impl Engine {
    pub async fn create_volume(
        self: &Arc<Self>,
        caller: &Caller,
        NewVolume { name, quota, from }: NewVolume,
    ) -> Result<Volume> {
        let is_plain = name.chars().all(|letter| letter.is_ascii_alphanumeric() || "_-".contains(letter));
        require(is_plain && (1..=MAX_NAME).contains(&name.len()), || {
            format!(
                "a volume's name has from 1 to {MAX_NAME} letters, digits, \"_\" and \"-\", unlike {name:?}"
            )
        })?;
        self.saver.require_complete(format_args!("volume {name:?}"))?;
        if self.catalog.volume_of(&caller.team, &name).await?.is_some() {
            return Err(Error::new(ErrorKind::AlreadyExists, format!("a volume is called {name:?} already")));
        }
        self.require_open()?;
        self.check_quota(quota).await.and(self.require_room().await)?;
        let (engine, caller) = (self.clone(), caller.clone());
        self.finish(async move {
            let (disk, usual) =
                match from.as_deref().map(|from| from.split_once('@').unwrap_or((from, "now"))) {
                    Some((source, point)) => {
                        let source = engine.volume(&caller, source).await?;
                        (source.copy_at(point.to_owned().into()).await?, source.record.quota)
                    }
                    None => {
                        let disk = engine.reserve().await?;
                        let id = disk.id.0;
                        engine.with_pool(move |pool| pool.begin_volume(id, OWNERS)).await?;
                        (disk, engine.default_resources().disk)
                    }
                };
            let (id, quota, node) = (disk.id, quota.unwrap_or(usual), engine.node.clone());
            let _within_quota = engine.admit_more(&caller.team, Usage::of_disk(quota)).await?;
            engine.with_pool(move |pool| pool.set_quota(id.0, quota.0).and_then(|()| pool.commit())).await?;
            let record = model::Volume {
                id: VolumeId::random(),
                team: caller.team,
                node,
                generation: 1,
                name,
                disk: id,
                quota,
                created_at: Timestamp::now(),
            };
            let changes =
                vec![Change::PutVolume(record.clone()), Change::UnmarkDisposable(engine.node.clone(), id)];
            engine.commit_about([store::of_volume(&record.team, &record.id)], changes).await?;
            disk.keep();
            Ok(Volume { engine, record })
        })
        .await
    }

    async fn check_quota(&self, disk: Option<Size>) -> Result<()> {
        self.grant(WantedResources { disk, ..WantedResources::default() }, self.default_resources())
            .await
            .map(drop)
    }

    /// By id or name.
    pub async fn volume(self: &Arc<Self>, caller: &Caller, reference: &str) -> Result<Volume> {
        let record = self.volume_on_any_node(caller, reference).await?.record;
        if record.node == self.node {
            return Ok(Volume { engine: self.clone(), record });
        }
        if let Whereabouts::Serving(address) = self.whereabouts(&record.node).await? {
            return Err(Error::elsewhere(address));
        }
        self.require_open()?;
        let engine = self.clone();
        let obtain = async move {
            let _alone = engine.volume_locks.lock(record.id.clone()).await;
            Ok(engine.obtain_volume(record).await?.map(|record| Volume { engine: engine.clone(), record }))
        };
        self.finish(obtain).await?.ok_or_else(|| missing(reference))
    }

    pub(crate) async fn volume_on_any_node(
        self: &Arc<Self>,
        caller: &Caller,
        reference: &str,
    ) -> Result<Volume> {
        let record =
            self.catalog.volume_of(&caller.team, reference).await?.ok_or_else(|| missing(reference))?;
        Ok(Volume { engine: self.clone(), record })
    }

    /// Whoever has obtained it for the volume with that id.
    pub fn holder_of_volume_token(&self, id: &str, token: &str) -> Option<Caller> {
        self.redeem(token, &format!("volume {id}"))
    }

    pub(crate) async fn volume_of_any_team(self: &Arc<Self>, id: &str) -> Result<Volume> {
        let record =
            self.catalog.volume(&id.parse().map_err(|_| missing(id))?).await?.ok_or_else(|| missing(id))?;
        Ok(Volume { engine: self.clone(), record })
    }

    pub async fn volumes(self: &Arc<Self>, caller: &Caller) -> Result<Vec<Volume>> {
        let records = self.catalog.volumes(&caller.team).await?;
        Ok(records.into_iter().map(|record| Volume { engine: self.clone(), record }).collect())
    }

    /// Keeps the volumes of a new sandbox from being removed until it is recorded.
    pub(crate) async fn hold_volumes(&self, record: &model::Sandbox) -> Result<Vec<OwnedMutexGuard<()>>> {
        let (mut ids, mut guards) =
            (record.volumes().map(|(id, _)| id.clone()).collect::<Vec<_>>(), Vec::new());
        ids.sort_by_key(VolumeId::to_string);
        ids.dedup();
        for id in ids {
            guards.push(self.volume_locks.lock(id.clone()).await);
            self.catalog.volume(&id).await?.ok_or_else(|| missing(id.as_str()))?;
        }
        Ok(guards)
    }

    /// Brings it into the pool if it is only in the store. `None` for one that has been removed.
    pub(crate) async fn fetch_volume(&self, id: &VolumeId) -> Result<Option<model::Volume>> {
        let _alone = self.volume_locks.lock(id.clone()).await;
        let Some(found) = self.catalog.volume(id).await? else { return Ok(None) };
        let Some(old) = Box::pin(self.obtain_volume(found)).await? else { return Ok(None) };
        if self.holds(old.disk).await? {
            return Ok(Some(old));
        }
        let disk = self.fetch_alone(self.stand_in_for(old.disk).await?).await?;
        let new = model::Volume { disk: disk.id, ..old.clone() };
        self.with_pool(move |pool| pool.set_quota(new.disk.0, new.quota.0)).await?;
        let node = &self.node;
        let changes = vec![
            Change::PutVolume(new.clone()),
            Change::UnmarkDisposable(node.clone(), new.disk),
            Change::MarkDisposable(node.clone(), old.disk),
        ];
        self.commit_about([store::of_volume(&new.team, id)], changes).await?;
        disk.keep();
        self.janitor.dispose(old.disk);
        Ok(Some(new))
    }

    /// Fills a stand-in for a volume's files.
    async fn fetch_alone(&self, disk: crate::subvolumes::Scratch) -> Result<crate::subvolumes::Scratch> {
        let progress = Arc::default();
        self.begin_fetch(&[(disk.id, Kind::Disk)], None, &progress, &self.stopping)
            .await?
            .subvolume(disk.id, Kind::Disk)
            .await?;
        Ok(disk)
    }
}

impl Volume {
    /// `None` for a caller who may only look.
    pub fn token(&self, caller: &Caller) -> Option<String> {
        self.engine.issue(caller, &format!("volume {}", self.record.id))
    }

    /// For one that is only in the store, what it would take.
    pub async fn used(&self) -> Result<Size> {
        let (engine, disk) = (&self.engine, self.record.disk);
        match engine.holds(disk).await? {
            true => engine.with_pool(move |pool| pool.usage(disk.0)).await.map(Size),
            false => Ok(Size(engine.stored(disk).await?.map_or(0, |stored| stored.saved.tree.bytes))),
        }
    }

    /// The sandboxes that mount it, asleep or not.
    pub async fn mounters(&self) -> Result<Vec<SandboxId>> {
        Ok(self.engine.catalog.mounters(&self.record.id).await?)
    }

    /// Runs `change` to its end, with the newest record and with nobody else changing that.
    async fn transition<T, F>(&self, change: impl FnOnce(Self) -> F + Send + 'static) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let (engine, id) = (self.engine.clone(), self.record.id.clone());
        let work = async move {
            let _alone = engine.volume_locks.lock(id.clone()).await;
            let volume = engine.volume_of_any_team(id.as_str()).await?;
            engine.require_node(&volume.record.node)?;
            change(volume).await
        };
        self.engine.finish(work).await
    }

    pub async fn resize(&self, quota: Size) -> Result<Self> {
        self.engine.check_quota(Some(quota)).await?;
        self.transition(move |mut volume| async move {
            let (engine, disk) = (volume.engine.clone(), volume.record.disk.0);
            if quota < volume.record.quota {
                engine.with_pool(|pool| pool.settle()).await?;
                let used = volume.used().await?;
                require(used < quota, || format!("the volume holds {used}, which is more than {quota}"))?;
            }
            let more = Usage::of_disk(Size(quota.0.saturating_sub(volume.record.quota.0)));
            let _within_quota = engine.admit_more(&volume.record.team, more).await?;
            volume.record.quota = quota;
            engine
                .with_pool(move |pool| if pool.holds(disk)? { pool.set_quota(disk, quota.0) } else { Ok(()) })
                .await?;
            engine
                .commit_about([volume.subject()], vec![Change::PutVolume(volume.record.clone())])
                .await
                .map(|()| volume)
        })
        .await
    }

    /// Its files and saves go for good.
    pub async fn remove(&self) -> Result<()> {
        self.transition(|volume| async move {
            let Self { engine, record } = &volume;
            if let Some(sandbox) = volume.mounters().await?.first() {
                let message =
                    format!("volume {:?} is mounted by sandbox {sandbox}; remove that first", record.name);
                return Err(Error::new(ErrorKind::Conflict, message));
            }
            let changes = vec![
                Change::DeleteVolume(record.id.clone()),
                Change::MarkDisposable(engine.node.clone(), record.disk),
            ];
            engine.commit_about([volume.subject()], changes).await?;
            engine.janitor.dispose(record.disk);
            Ok(())
        })
        .await
    }
}
