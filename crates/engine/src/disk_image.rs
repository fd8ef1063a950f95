//! A template as a VM's disk. It is made once, kept in the cache, and shared by the VMs' disks, which are copies of it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use hibernal_disk::{Kind, Pool};
use serde_json::json;

use crate::cache::Key;
use crate::model::{Isolation, Resources, SubvolumeId, Template};
use crate::store::{Care, of_team};
use crate::{Engine, Result};

const SAVE_PATIENCE: Duration = Duration::from_secs(30);

pub(crate) fn key(template: &Template) -> Key {
    Key::new(&template.team, json!(["disk image", template.id]))
}

impl Engine {
    /// What a new disk is a copy of. The caller holds `template_use`.
    pub(crate) async fn pristine_disk(
        self: &Arc<Self>,
        template: SubvolumeId,
        isolation: Isolation,
    ) -> Result<SubvolumeId> {
        if !isolation.has_disk_image() {
            return Ok(template);
        }
        let template = self.catalog.template_by_id(template).await?.context("the template has gone")?;
        let key = key(&template);
        let _alone = self.cache_locks.lock(key.text.clone()).await;
        if let Some((id, _)) = self.cached(&key).await? {
            return Ok(id);
        }
        let disk = self.copy(template.id, Kind::Disk).await?;
        self.runtimes.make_disk_image(&self.layers(disk.id, template.id)).await?;
        self.with_pool(|pool| pool.settle()).await?;
        let id = self.cache(&key, disk, String::new()).await?;
        // A copy of what is saved uploads only its own writes. If this fails, the first save of each is only larger.
        drop(tokio::time::timeout(SAVE_PATIENCE, self.save_now(of_team(&template.team), Care::Usual)).await);
        Ok(id)
    }
}

/// An image limits its VM by its size. Its quota is only a backstop, and has to hold the old blocks too that btrfs keeps of
/// what is partly overwritten. Blocks.
pub(crate) fn quota(
    pool: &Pool,
    disk: SubvolumeId,
    isolation: Isolation,
    resources: Resources,
) -> anyhow::Result<u64> {
    Ok(match isolation.has_disk_image() {
        true => 3 * hibernal_runtime::disk_image_bytes(&pool.top(Kind::Disk, disk.0), resources.disk.0)?,
        false => resources.disk.0,
    })
}
