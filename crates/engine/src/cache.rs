//! Subvolumes that can be made again: layers, the results of build steps, uploaded files and warm starts. They belong
//! to this node and are not saved. Whoever uses one holds `template_use`.

use std::time::Duration;

use hibernal_catalog::{Change, Survives, TemplateChange};
use jiff::Timestamp;
use serde_json::Value;

use crate::model::{SubvolumeId, TeamId};
use crate::requests::fingerprint;
use crate::subvolumes::Scratch;
use crate::{Caller, Engine, Error, ErrorKind, Result};

const KEPT_FOR: Duration = Duration::from_hours(7 * 24);
const CHECK: Duration = Duration::from_mins(10);
const PRUNE_TRIES: u32 = 50;
const PRUNE_PAUSE: Duration = Duration::from_millis(100);

#[derive(Debug, Clone)]
pub(crate) struct Key {
    team: TeamId,
    pub(crate) text: String,
}

impl Key {
    /// `parts` has all that the value depends on.
    pub(crate) fn new(team: &TeamId, parts: Value) -> Self {
        Self { team: team.clone(), text: fingerprint([team.as_str().into(), parts].into()) }
    }

    fn put(&self, subvolume: SubvolumeId, note: String) -> Change {
        Change::Templates(TemplateChange::PutKey { key: self.text.clone(), subvolume, note })
    }
}

impl Engine {
    /// With the note that was left with it.
    pub(crate) async fn cached(&self, key: &Key) -> Result<Option<(SubvolumeId, String)>> {
        let found = self.catalog.cached(&self.node, &key.text).await?;
        if let Some((id, _)) = found {
            self.catalog.defer(Change::Templates(TemplateChange::Touch(id))).await;
        }
        Ok(found)
    }

    /// The subvolume must be durable.
    pub(crate) async fn cache(&self, key: &Key, whole: Scratch, note: String) -> Result<SubvolumeId> {
        let (node, subvolume) = (self.node.clone(), whole.id);
        let cache = Change::Templates(TemplateChange::Cache {
            node: node.clone(),
            team: key.team.clone(),
            subvolume,
        });
        self.catalog
            .commit(vec![cache, key.put(subvolume, note), Change::UnmarkDisposable(node, subvolume)])
            .await?;
        Ok(whole.keep())
    }

    /// Gives another key to a subvolume, if that is in the cache.
    pub(crate) async fn also_cache(&self, key: &Key, id: SubvolumeId, note: String) -> Result<()> {
        Ok(self.catalog.commit_to(Survives::ServerCrash, vec![key.put(id, note)]).await?)
    }

    /// The caller holds `template_use` for writing.
    pub(crate) async fn evict(&self, ids: Vec<SubvolumeId>) -> Result<()> {
        let evict = |id: &SubvolumeId| {
            [Change::Templates(TemplateChange::Evict(*id)), Change::MarkDisposable(self.node.clone(), *id)]
        };
        self.catalog.commit(ids.iter().flat_map(evict).collect()).await?;
        ids.into_iter().for_each(|id| self.janitor.dispose(id));
        Ok(())
    }

    /// Returns how many have gone, or `None` if the cache is in use.
    pub(crate) async fn evict_unused_since(
        &self,
        team: Option<&TeamId>,
        time: Timestamp,
    ) -> Result<Option<usize>> {
        if self.catalog.cached_before(&self.node, team, time).await?.is_empty() {
            return Ok(Some(0));
        }
        let Ok(_alone) = self.template_use.try_write() else { return Ok(None) };
        self.catalog.flush().await?;
        let ids = self.catalog.cached_before(&self.node, team, time).await?;
        let count = ids.len();
        self.evict(ids).await.map(|()| Some(count))
    }

    /// Empties the team's cache. Its templates have copies of their own.
    pub async fn prune(&self, caller: &Caller) -> Result<()> {
        self.require_builder(&caller.team)?;
        for _ in 0..PRUNE_TRIES {
            if self.evict_unused_since(Some(&caller.team), Timestamp::MAX).await?.is_some() {
                return Ok(());
            }
            tokio::time::sleep(PRUNE_PAUSE).await;
        }
        Err(Error::new(
            ErrorKind::Conflict,
            "the cache is in use, as by a build; try again when that has ended",
        ))
    }
}

pub(crate) async fn expire(engine: &Engine) {
    while engine.stopping.run_until_cancelled(tokio::time::sleep(CHECK)).await.is_some() {
        let evict = || engine.evict_unused_since(None, Timestamp::now() - KEPT_FOR);
        if let Some(Err(error)) = engine.despite_outages(evict).await {
            tracing::error!("cannot clean the cache: {error}");
        }
    }
}
