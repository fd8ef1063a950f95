//! Watching the other nodes' Leases, and giving up a node whose Lease has run out.
//!
//! No two clocks are compared. A Lease has run out when this node has seen it unchanged for its whole duration, and
//! all that time could reach Kubernetes and the catalog itself. So an outage of either moves nothing.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hibernal_catalog::{Change, ClusterChange};
use hibernal_kubernetes::Lease;

use super::{Cluster, life_of};
use crate::model::{Member, NodeId};
use crate::{Engine, Result};

/// Each Lease, and since when it has been so.
type Sightings = HashMap<NodeId, (Lease, Instant)>;

pub(super) async fn run(engine: Arc<Engine>) {
    let Some(cluster) = &engine.cluster else { return };
    let watch = async {
        let mut seen = Sightings::new();
        loop {
            let pause = engine.look_at_leases(cluster, &mut seen).await.unwrap_or_else(|error| {
                tracing::debug!("cannot watch the other nodes: {error}");
                seen.clear();
                cluster.tenure.period
            });
            tokio::time::sleep(pause).await;
        }
    };
    engine.stopping.run_until_cancelled(watch).await;
}

impl Engine {
    /// Returns when to look again.
    async fn look_at_leases(self: &Arc<Self>, cluster: &Cluster, seen: &mut Sightings) -> Result<Duration> {
        self.require_tenure()?;
        self.catalog.reachable_since()?;
        // Read first, so that a life which begins after the seizure is not the one that is lost.
        let mut members = cluster.members();
        members.retain(|it| it.node != self.node && !it.is_lost());
        let (leases, mut pause) = (cluster.tenure.leases.list().await?, cluster.tenure.period);
        seen.retain(|node, _| members.iter().any(|member| member.node == *node));
        for member in members {
            let found = leases.iter().find(|lease| lease.node == member.node.as_str()).cloned();
            let lease = found.unwrap_or(Lease::missing(member.node.as_str(), cluster.settings.lease));
            let since = seen
                .get(&member.node)
                .filter(|(known, _)| *known == lease)
                .map_or_else(Instant::now, |it| it.1);
            seen.insert(member.node.clone(), (lease.clone(), since));
            match lease.duration.checked_sub(since.elapsed()) {
                Some(left) => pause = pause.min(left),
                None => self.give_up(cluster, member, lease).await?,
            }
        }
        Ok(pause)
    }

    async fn give_up(self: &Arc<Self>, cluster: &Cluster, member: Member, lease: Lease) -> Result<()> {
        // Without the store nothing could be recovered, and the node may yet come back.
        self.check_standing().await?;
        let seized = Lease { is_seized: true, duration: cluster.settings.lease, ..lease };
        if cluster.tenure.leases.write(&seized).await?.is_none() {
            return Ok(());
        }
        self.saver.store()?.dismiss(&life_of(&member)).await?;
        self.catalog.commit(vec![Change::Cluster(ClusterChange::Lose(member.clone()))]).await?;
        tracing::warn!(node = %member.node, "a node's Lease has run out, so its sandboxes go to the others");
        self.read_members(cluster).await
    }
}
