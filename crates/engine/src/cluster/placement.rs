//! Which node gets new work.

use std::sync::atomic::Ordering;

use hibernal_disk::Pool;
use rand::seq::IndexedRandom;

use super::{Cluster, SETTLED, Whereabouts, hops};
use crate::model::{Facts, Member, MemberState, MountSource, NodeId, Size, TeamId, Volume};
use crate::{Caller, Engine, Error, ErrorKind, NewSandbox, NewSource, Result, WantedResources, capacity};

/// A node may have this much more load than the emptiest, and still be chosen for what it holds.
const SLACK: u32 = 25;
const LEAST_POOL_ROOM: Size = Size::mib(512);

impl Cluster {
    /// Every node names the same one for a key, and few keys change theirs when a node comes or goes.
    pub(super) fn node_for(&self, key: &str) -> Option<NodeId> {
        self.draw(key, None).map(|member| member.node)
    }

    pub(crate) fn draw(&self, key: &str, but: Option<&NodeId>) -> Option<Member> {
        let members = self.members.read();
        let open = members
            .iter()
            .filter(|it| it.state == MemberState::Up && it.facts.is_some() && Some(&it.node) != but);
        open.max_by_key(|member| *blake3::hash(format!("{} {key}", member.node).as_bytes()).as_bytes())
            .cloned()
    }
}

impl Engine {
    pub(super) async fn measure_space(&self, cluster: &Cluster) {
        let has_memory =
            capacity::available_memory().await.is_none_or(|free| free >= self.settings.min_free_memory);
        let has_space =
            has_memory && self.with_pool(Pool::room).await.is_ok_and(|room| room >= LEAST_POOL_ROOM.0);
        cluster.has_space.store(has_space, Ordering::Release);
    }

    /// This node as it is now.
    pub(super) fn as_member(&self, cluster: &Cluster) -> Member {
        let (usage, most) = (self.usage_in_memory(None), self.settings.max_running.map(|most| most as u64));
        let loads =
            [Some(usage.memory.0 * 100 / self.host.memory.0), most.map(|most| usage.running * 100 / most)];
        let facts = cluster.joined.facts.clone().map(|facts| Facts {
            cpus: self.host.cpus,
            memory: self.host.memory,
            has_room: cluster.has_space.load(Ordering::Acquire)
                && most.is_none_or(|most| usage.running < most)
                && self.require_ready().is_ok(),
            load: loads.into_iter().max().flatten().unwrap_or(0) as u32,
            ..facts
        });
        let state = if cluster.is_draining() { MemberState::Draining } else { MemberState::Up };
        Member { state, facts, ..cluster.joined.clone() }
    }

    /// Of the nodes with room and little load, one of `holders` if it can be, and then this one if it `may_stay`.
    pub(crate) fn choose(
        &self,
        wanted: WantedResources,
        holders: &[NodeId],
        may_stay: bool,
    ) -> Option<Member> {
        let cluster = self.cluster.as_ref()?;
        let fits =
            |it: &Facts| it.has_room && wanted.cpus <= Some(it.cpus) && wanted.memory <= Some(it.memory);
        let (mut nodes, is_own) = (cluster.members(), |member: &Member| member.node == self.node);
        nodes.retain(|member| !is_own(member) && hops() < SETTLED);
        nodes.extend(may_stay.then(|| self.as_member(cluster)));
        nodes.retain(|member| member.state == MemberState::Up && member.facts.as_ref().is_some_and(fits));

        let load = |member: &Member| member.facts.as_ref().map_or(0, |facts| facts.load);
        let least = nodes.iter().map(load).min()?;
        let preferences: [&dyn Fn(&Member) -> bool; 4] = [
            &|member| is_own(member) && hops() > 0,
            &|member| load(member) <= least + SLACK,
            &|member| holders.contains(&member.node),
            &is_own,
        ];
        for is_preferred in preferences {
            if nodes.iter().any(is_preferred) {
                nodes.retain(is_preferred);
            }
        }
        nodes.choose(&mut rand::rng()).cloned()
    }

    /// Fails unless a new sandbox is to be made here. Where no node has room, it is, and idle ones make way.
    pub(crate) async fn place(&self, caller: &Caller, new: &NewSandbox) -> Result<()> {
        if self.cluster.is_none() {
            return Ok(());
        }
        let (team, mut volumes) = (&caller.team, Vec::new());
        let mut holders = match self.template(caller, &new.template).await {
            Ok(template) => self.catalog.holders(template.id).await?,
            Err(error) if error.kind != ErrorKind::NotFound => return Err(error),
            Err(_) if crate::is_built_in(&new.template) => return self.require_builder(team),
            Err(_) => {
                let snapshot = self.catalog.snapshot(team, &new.template).await?;
                // No other node has the files that are left out of its save.
                if let Some(snapshot) = snapshot.as_ref().filter(|it| !it.leave_out.is_empty())
                    && matches!(self.whereabouts(&snapshot.node).await?, Whereabouts::Serving(_))
                {
                    return self.require_node(&snapshot.node);
                }
                for mount in snapshot.iter().flat_map(|it| &it.mounts).filter(|_| new.keeps_attachments) {
                    if let MountSource::Volume { id, .. } = &mount.source {
                        volumes.extend(self.catalog.volume(id).await?);
                    }
                }
                snapshot.map(|snapshot| snapshot.node).into_iter().collect()
            }
        };
        for mount in &new.mounts {
            if let NewSource::Volume { name, .. } = &mount.source {
                volumes.extend(self.catalog.volume_of(team, name).await?);
            }
        }
        if let Some(node) = self.node_bound_by(&volumes).await? {
            return self.require_node(&node);
        }
        if !volumes.is_empty() {
            holders = volumes.into_iter().map(|volume| volume.node).collect();
        }
        self.choose(new.resources, &holders, true)
            .map_or_else(|| self.require_open(), |it| self.require_node(&it.node))
    }

    /// The node on which any of these is in use, and where all that mount it therefore have to run.
    pub(crate) async fn node_bound_by(&self, volumes: &[Volume]) -> Result<Option<NodeId>> {
        let mut bound: Option<&Volume> = None;
        for volume in volumes {
            if !self.catalog.is_in_use(volume).await?
                || matches!(self.whereabouts(&volume.node).await?, Whereabouts::Absent(_))
            {
                continue;
            }
            if let Some(other) = bound.replace(volume).filter(|other| other.node != volume.node) {
                let message = format!(
                    "the volumes {:?} and {:?} are in use on different nodes, so no sandbox can have both; hibernate \
                     or stop those that mount one of them",
                    other.name, volume.name
                );
                return Err(Error::new(ErrorKind::Conflict, message));
            }
        }
        Ok(bound.map(|volume| volume.node.clone()))
    }

    /// For a sandbox that has found no room here after all.
    pub(crate) fn pass_on(&self, error: Error, wanted: WantedResources) -> Error {
        let other = || self.choose(wanted, &[], false)?.address();
        (error.kind == ErrorKind::NoRoom).then(other).flatten().map_or(error, Error::elsewhere)
    }

    /// For new work that any node can do, unless it is stopping.
    pub(crate) fn require_open(&self) -> Result<()> {
        match self.cluster.as_ref().filter(|cluster| cluster.is_draining()) {
            Some(cluster) => match cluster.draw(self.node.as_str(), Some(&self.node)) {
                Some(other) => self.require_node(&other.node),
                None => self.require_ready(),
            },
            None => self.require_tenure(),
        }
    }

    /// One node makes all of a team's builds, since their uploads and their cache are in its pool alone.
    pub(crate) fn require_builder(&self, team: &TeamId) -> Result<()> {
        let builder = self.cluster.as_ref().filter(|_| hops() == 0).and_then(|it| it.node_for(team.as_str()));
        builder.map_or(Ok(()), |node| self.require_node(&node)).and_then(|()| self.require_open())
    }

    /// Whether this is the node that does what only one has to.
    pub(crate) fn is_steward(&self) -> bool {
        self.cluster.as_ref().is_none_or(|cluster| cluster.node_for("").as_ref() == Some(&self.node))
    }
}
