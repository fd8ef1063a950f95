//! What a team holds, against what it may.

use std::sync::Arc;

use crate::locks::Guard;
use crate::model::{Depth, Quota, Reason, Resources, Size, State, Team, TeamId};
use crate::{Engine, Error, ErrorKind, Result, Sandbox};

#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    pub sandboxes: u64,
    pub running: u64,
    pub cpus: u64,
    pub memory: Size,
    /// The caps of disks and volumes, and what memory images, snapshots and templates take.
    pub disk: Size,
}

/// A sandbox that is being made. It counts for as long as this is held.
#[derive(Debug)]
pub(crate) struct Reservation(TeamId, Resources);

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
        (
            quota.memory.map(|size| size.0),
            |bytes| format!("{} of memory", Size(bytes)),
            "pause or stop a sandbox",
        ),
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
        let live = self.usage_awake(&team.id).await?;
        let disk = Size(live.disk.0 + held.0 + others.sum::<u64>());
        Ok(Usage { sandboxes: live.sandboxes + sandboxes, disk, ..live })
    }

    /// The sandboxes that have processes, and those that are being made. Only the catalog knows of other nodes'.
    async fn usage_awake(&self, team: &TeamId) -> Result<Usage> {
        if self.cluster.is_none() {
            return Ok(self.usage_in_memory(Some(team)));
        }
        let (running, cpus, memory) = self.catalog.in_memory(team).await?;
        Ok(self.with_reservations(Usage { running, cpus, memory, ..Usage::default() }, |owner| owner == team))
    }

    /// What needs no query: the sandboxes that have processes, and those that are being made. Of one team, or of all.
    pub(crate) fn usage_in_memory(&self, team: Option<&TeamId>) -> Usage {
        let (mut usage, counts) = (Usage::default(), |owner: &TeamId| team.is_none_or(|team| team == owner));
        for cell in self.registry.cells() {
            let record = cell.record();
            if counts(&record.team) && (cell.takes_a_place() || record.state == State::Frozen) {
                usage.running += u64::from(cell.takes_a_place());
                usage.cpus += if cell.takes_a_place() { record.resources.cpus.into() } else { 0 };
                usage.memory.0 += record.resources.memory.0;
            }
        }
        self.with_reservations(usage, counts)
    }

    fn with_reservations(&self, mut usage: Usage, counts: impl Fn(&TeamId) -> bool) -> Usage {
        let mut reservations = self.teams.reservations.lock();
        reservations.retain(|held| held.strong_count() > 0);
        for held in reservations.iter().filter_map(|held| held.upgrade()).filter(|held| counts(&held.0)) {
            (usage.sandboxes, usage.running) = (usage.sandboxes + 1, usage.running + 1);
            usage.cpus += u64::from(held.1.cpus);
            usage.memory.0 += held.1.memory.0;
            usage.disk.0 += held.1.disk.0;
        }
        usage
    }

    /// Hibernates the team's frozen sandboxes, the oldest first, until its quota has room for that much more.
    pub(crate) async fn free_team_memory(self: &Arc<Self>, team: &TeamId, more: Size) {
        let Some(most) = self.teams.get(team).quota.memory.filter(|most| (1..=most.0).contains(&more.0))
        else {
            return;
        };
        let mut frozen = self.registry.cells();
        frozen.retain(|cell| cell.record().team == *team);
        frozen.sort_by_cached_key(|cell| cell.record().changed_at);
        for cell in frozen {
            if cell.record().state == State::Frozen
                && self.usage_awake(team).await.is_ok_and(|used| used.memory.0 + more.0 > most.0)
            {
                Sandbox::new(self, cell).make_way(Depth::Hibernated, Reason::Quota).await;
            }
        }
    }

    pub(crate) async fn reserve_quota(
        self: &Arc<Self>,
        team: &TeamId,
        resources: Resources,
    ) -> Result<Option<Arc<Reservation>>> {
        self.free_team_memory(team, resources.memory).await;
        let Some(_alone) = self.admit_more(team, Usage::of_new(resources)).await? else { return Ok(None) };
        let reservation = Arc::new(Reservation(team.clone(), resources));
        self.teams.reservations.lock().push(Arc::downgrade(&reservation));
        Ok(Some(reservation))
    }

    /// Fails unless the team may hold that much more. Until the guard is dropped nothing else of it is admitted, so the
    /// caller can make it count first.
    pub(crate) async fn admit_more(&self, team: &TeamId, more: Usage) -> Result<Option<Guard>> {
        let team = self.teams.get(team);
        let limited = || lines(&team.quota).into_iter().zip(more.amounts());
        if !limited().any(|((most, ..), more)| most.is_some() && more > 0) {
            return Ok(None);
        }
        let alone = self.shared_locks.lock(format!("quota {}", team.id)).await?;
        let used = match more.sandboxes + more.disk.0 {
            0 => self.usage_awake(&team.id).await?,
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
