//! What a node does every second: it says how full it is, reads what the others have changed, and looks for work.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hibernal_catalog::{Change, ClusterChange};

use super::Cluster;
use crate::model::{DEFAULT_TAG, Member, MemberState, SandboxId, TeamId};
use crate::{BASE_TEMPLATE, Engine, ErrorKind, Result};

const PULSE: Duration = Duration::from_secs(1);
const TEMPLATE_CHECK: Duration = Duration::from_secs(10);
const PARALLEL_WAKES: usize = 8;
const LONGEST_RETRY: Duration = Duration::from_secs(30);

pub(super) async fn run(engine: Arc<Engine>) {
    let Some(cluster) = &engine.cluster else { return };
    let keep_in_touch = || async {
        engine.report(cluster, None).await?;
        engine.read_members(cluster).await?;
        engine.read_teams().await?;
        engine.follow_recovery().await
    };
    // Another node may have removed the last use of one.
    let tidy = || async {
        engine.janitor.look_for_unused_templates();
        Ok(())
    };
    tokio::join!(
        repeat(&engine, "keep in touch with the cluster", PULSE, keep_in_touch),
        repeat(&engine, "do what other nodes have left for this one", PULSE, || engine.read_notes()),
        repeat(&engine, "take over from a node", PULSE / 4, || engine.inherit(cluster)),
        repeat(&engine, "fetch the base template", PULSE, || engine.fetch_base()),
        repeat(&engine, "look for unused templates", TEMPLATE_CHECK, tidy),
        engine.stopping.run_until_cancelled(resume_all(&engine, cluster)),
    );
}

async fn repeat<F: Future<Output = Result<()>>>(
    engine: &Engine,
    what: &str,
    period: Duration,
    step: impl Fn() -> F,
) {
    let (mut pause, mut failure) = (Duration::ZERO, None);
    while engine.stopping.run_until_cancelled(tokio::time::sleep(pause)).await.is_some() {
        let error = step().await.err();
        pause = if error.is_some() { period.max(PULSE) } else { period };
        // The catalog and the store tell of their own outages.
        let message = error.filter(|error| error.kind != ErrorKind::Unavailable).map(|error| error.message);
        if let Some(message) = message.as_ref().filter(|_| message != failure) {
            tracing::warn!("cannot {what}: {message}");
        }
        failure = message;
    }
}

/// Wakes the sandboxes that ought to be running.
async fn resume_all(engine: &Arc<Engine>, cluster: &Cluster) {
    // When each may be tried again, and how long it has to wait after that.
    let mut tried = HashMap::<SandboxId, (Option<Instant>, Duration)>::new();
    let (mut wakes, mut due, mut pulses) =
        (FuturesUnordered::new(), Vec::new(), tokio::time::interval(PULSE));
    loop {
        let has_ended = tokio::select! {
            Some((id, result)) = wakes.next() => Some((id, result)),
            () = cluster.may_have_work.notified() => None,
            _ = pulses.tick() => None,
        };
        match has_ended {
            Some((id, Err::<(), crate::Error>(error))) if !matches!(error.kind, ErrorKind::Elsewhere(_)) => {
                let pause = tried.get(&id).map_or(PULSE, |(_, pause)| *pause);
                tracing::warn!(sandbox = %id, "cannot wake the sandbox for now: {error}");
                tried.insert(id, (Some(Instant::now() + pause), (2 * pause).min(LONGEST_RETRY)));
            }
            Some((id, _)) => drop(tried.remove(&id)),
            None if cluster.is_draining() => due.clear(),
            None => {
                let Ok(owed) = engine.catalog.to_resume(&engine.node).await else { continue };
                tried.retain(|id, (at, _)| at.is_none() || owed.contains(id));
                due = owed;
                due.retain(|id| {
                    tried.get(id).is_none_or(|(at, _)| at.is_some_and(|at| at <= Instant::now()))
                });
            }
        }
        while wakes.len() < PARALLEL_WAKES
            && let Some(id) = due.pop()
        {
            tried.entry(id.clone()).or_insert((None, PULSE)).0 = None;
            wakes.push(async move {
                let woken = async { engine.load(&id).await?.resume_if_owed().await }.await;
                (id, woken)
            });
        }
    }
}

impl Engine {
    pub(crate) async fn read_members(&self, cluster: &Cluster) -> Result<()> {
        let members = self.catalog.members(&self.node).await?;
        let is_served = |address| members.iter().any(|it| it.is_serving() && it.address() == Some(address));
        cluster
            .partings
            .lock()
            .extract_if(|address, _| !is_served(*address))
            .for_each(|(_, parting)| parting.cancel());
        *cluster.members.write() = members;
        Ok(())
    }

    /// Writes only what has changed.
    pub(super) async fn report(&self, cluster: &Cluster, state: Option<MemberState>) -> Result<()> {
        let mut reported = cluster.reported.lock().await;
        self.measure_space(cluster).await;
        let mut own = self.as_member(cluster);
        own = Member { state: state.unwrap_or(own.state), ..own };
        if own != *reported {
            self.catalog.commit(vec![Change::Cluster(ClusterChange::Report(own.clone()))]).await?;
            *reported = own;
        }
        Ok(())
    }

    /// Every node keeps what a create gets by default, so it has spares, and a recovery has little to fetch.
    async fn fetch_base(&self) -> Result<()> {
        let in_use = self.template_use.read().await;
        let Some(base) = self.catalog.template(&TeamId::default(), BASE_TEMPLATE, DEFAULT_TAG).await? else {
            return Ok(());
        };
        if self.holds(base.id).await? || self.require_ready().is_err() {
            return Ok(());
        }
        self.fetch_seed(&self.seed_of_template(base)).await?;
        drop(in_use);
        self.prime_spares().await
    }
}
