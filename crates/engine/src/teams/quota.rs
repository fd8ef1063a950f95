//! What a team holds, against what it may.

use tokio::sync::OwnedMutexGuard;

use crate::model::{Quota, Resources, Size, Team, TeamId};
use crate::{Engine, Error, ErrorKind, Result};

#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    pub sandboxes: u64,
    pub running: u64,
    pub cpus: u64,
    pub memory: Size,
    /// The caps of disks and volumes, and what memory images, snapshots and templates take.
    pub disk: Size,
}

impl Usage {
    pub(crate) fn of_waking(resources: Resources) -> Self {
        Self { running: 1, cpus: resources.cpus.into(), memory: resources.memory, ..Self::default() }
    }

    pub(crate) fn of_new(resources: Resources) -> Self {
        Self { sandboxes: 1, disk: resources.disk, ..Self::of_waking(resources) }
    }

    pub(crate) fn of_disk(disk: Size) -> Self {
        Self { disk, ..Self::default() }
    }

    fn amounts(self) -> [u64; 5] {
        [self.sandboxes, self.running, self.cpus, self.memory.0, self.disk.0]
    }
}

/// A quota, how an amount of it is shown, and what frees some.
type Line = (Option<u64>, fn(u64) -> String, &'static str);

fn lines(quota: &Quota) -> [Line; 5] {
    [
        (quota.sandboxes, |count| format!("{count} sandboxes"), "remove one"),
        (quota.running, |count| format!("{count} running sandboxes"), "pause one"),
        (quota.cpus, |count| format!("{count} CPUs"), "pause a sandbox"),
        (quota.memory.map(|size| size.0), |bytes| format!("{} of memory", Size(bytes)), "pause a sandbox"),
        (quota.disk.map(|size| size.0), |bytes| format!("{} of disk", Size(bytes)), "remove something"),
    ]
}

pub(super) fn describe(quota: &Quota) -> Vec<String> {
    let rate = quota.requests_per_second.map(|rate| format!("{rate} requests a second"));
    lines(quota).into_iter().filter_map(|(most, show, _)| most.map(show)).chain(rate).collect()
}

impl Engine {
    pub async fn usage(&self, team: &Team) -> Result<Usage> {
        let ((sandboxes, held), volumes, templates) = tokio::try_join!(
            self.catalog.holdings(&team.id),
            self.catalog.volumes(&team.id),
            self.catalog.templates(&team.id)
        )?;
        let others = volumes.iter().map(|it| it.quota.0).chain(templates.iter().map(|it| it.size.0));
        Ok(Usage { sandboxes, disk: Size(held.0 + others.sum::<u64>()), ..self.usage_of_running(&team.id) })
    }

    fn usage_of_running(&self, team: &TeamId) -> Usage {
        let mut usage = Usage::default();
        for cell in self.registry.cells() {
            let record = cell.record();
            // One that cannot be dumped keeps its memory for as long as it is frozen.
            if record.team == *team && (cell.takes_a_place() || record.dump_failure.is_some()) {
                usage.running += u64::from(cell.takes_a_place());
                usage.cpus += if cell.takes_a_place() { record.resources.cpus.into() } else { 0 };
                usage.memory.0 += record.resources.memory.0;
            }
        }
        usage
    }

    /// Fails unless the team may hold that much more. Until the guard is dropped nothing else of it is admitted, so the
    /// caller can make it count first.
    pub(crate) async fn admit_more(&self, team: &TeamId, more: Usage) -> Result<Option<OwnedMutexGuard<()>>> {
        let team = self.teams.get(team);
        let limited = || lines(&team.quota).into_iter().zip(more.amounts());
        if !limited().any(|((most, ..), more)| most.is_some() && more > 0) {
            return Ok(None);
        }
        let alone = self.quota_locks.lock(team.id.clone()).await;
        let used = match more.sandboxes + more.disk.0 {
            0 => self.usage_of_running(&team.id),
            _ => self.usage(&team).await?,
        };
        for (((most, show, advice), more), used) in limited().zip(used.amounts()) {
            if let Some(most) = most.filter(|most| more > 0 && used.saturating_add(more) > *most) {
                let (id, most, wanted) = (&team.id, show(most), show(used.saturating_add(more)));
                let message =
                    format!("team {id} has a quota of {most}, and this would make {wanted}; {advice}");
                return Err(Error::new(ErrorKind::Exhausted, message));
            }
        }
        Ok(Some(alone))
    }
}
