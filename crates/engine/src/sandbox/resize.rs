//! Changing a sandbox's limits.

use super::Sandbox;
use super::turn::Turn;
use crate::admission::{check_image_fits, require};
use crate::model::{self, Event, EventKind, Reason, Resources, Size, State};
use crate::{Result, Usage, WantedResources};

impl Sandbox {
    pub async fn resize(&self, wanted: WantedResources) -> Result<()> {
        self.transition(move |turn| async move { turn.change_size(wanted).await }).await
    }
}

impl Turn {
    pub(super) async fn change_size(&self, wanted: WantedResources) -> Result<()> {
        let record = self.draft()?;
        let resources = self.engine.grant(wanted, record.resources).await?;
        if resources == record.resources {
            return Ok(());
        }
        self.require_fit(&record, resources).await?;
        let more = Resources {
            cpus: resources.cpus.saturating_sub(record.resources.cpus),
            memory: Size(resources.memory.0.saturating_sub(record.resources.memory.0)),
            disk: Size(resources.disk.0.saturating_sub(record.resources.disk.0)),
        };
        let awake = match record.state {
            State::Running => Usage::of_waking(more),
            State::Frozen => Usage { memory: more.memory, ..Usage::default() },
            _ => Usage::default(),
        };
        self.engine.free_team_memory(&record.team, awake.memory).await;
        let _within_quota =
            self.engine.admit_more(&record.team, Usage { running: 0, disk: more.disk, ..awake }).await?;
        let resized = model::Sandbox { resources, ..record.clone() };
        self.announce(resized, Event::now(EventKind::Resized, Reason::Requested)).await?;
        if let Some(live) = self.cell.live()
            && let Err(error) =
                self.engine.apply(&*live.instance, &self.engine.plan(&record), resources).await
        {
            self.announce(record.clone(), Event::now(EventKind::Resized, Reason::Reverted)).await?;
            return self
                .engine
                .apply(&*live.instance, &self.engine.plan(&record), record.resources)
                .await
                .and(Err(error));
        }
        Ok(())
    }

    /// Shrinking must not kill a process or leave a disk over its quota.
    async fn require_fit(&self, record: &model::Sandbox, new: Resources) -> Result<()> {
        let keeps_processes = record.state.has_processes() || record.memory.is_some();
        crate::isolation::check_size(record.isolation, Some(record.resources), new, keeps_processes)?;
        if let Some(live) = self.cell.live().filter(|_| new.memory < record.resources.memory) {
            let used = Size(live.instance.usage()?.memory_bytes);
            require(used < new.memory, || {
                format!("the sandbox uses {used} of memory, which is more than {}", new.memory)
            })?;
        }
        record.memory.iter().try_for_each(|image| check_image_fits(record.isolation, image, new))?;
        if new.disk < record.resources.disk {
            self.engine.with_pool(|pool| pool.settle()).await?;
            let used = self.disk_used().await?;
            require(used < new.disk, || {
                format!("the sandbox uses {used} of disk, which is more than {}", new.disk)
            })?;
        }
        Ok(())
    }
}
