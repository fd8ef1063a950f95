//! Going to another node of a cluster, through the store.

use std::sync::Arc;

use hibernal_catalog::{Change, ClusterChange};
use jiff::Timestamp;

use super::Sandbox;
use super::turn::Turn;
use crate::cluster::{Note, moved};
use crate::model::{self, Depth, EventKind, Member, MemberState, Reason, State};
use crate::{Error, ErrorKind, Result, WantedResources, crash};

impl Sandbox {
    pub(crate) fn require_own(&self) -> Result<()> {
        self.engine.require_node(&self.record().node)
    }

    /// For a sandbox that was running when it had to leave its last node.
    pub(crate) async fn resume_if_owed(&self) -> Result<()> {
        let wake = self.transition(|turn| async move {
            let record = turn.present_record()?;
            if !record.resumes {
                return Ok(());
            }
            let may_pass = |kind| {
                use ErrorKind::{DiskFull, Elsewhere, NoRoom, Unavailable};
                matches!(kind, DiskFull | Elsewhere(_) | NoRoom | Unavailable)
            };
            match turn.wake(None, record.reason).await {
                Err(error) if !may_pass(error.kind) => turn.set_resumes(false).await.and(Err(error)),
                woken => woken.map(drop),
            }
        });
        self.here_or_elsewhere(wake).await
    }

    /// If `wake` fails for want of what another node has, the sandbox goes there, and the error says so.
    pub(super) async fn here_or_elsewhere<T>(&self, wake: impl Future<Output = Result<T>>) -> Result<T> {
        let (error, cluster) = match (wake.await, &self.engine.cluster) {
            (Err(error), Some(cluster)) if self.require_own().is_ok() => (error, cluster),
            (result, _) => return result,
        };
        let (to, reason) = match error.kind {
            ErrorKind::Elsewhere(address) => (cluster.member_at(address), Reason::Volume),
            ErrorKind::NoRoom if cluster.is_draining() => (self.other_node().await?, Reason::Drain),
            ErrorKind::NoRoom | ErrorKind::DiskFull if !self.is_bound_by_volume().await? => {
                (self.other_node().await?, Reason::HostFull)
            }
            _ => return Err(error),
        };
        let moved = match to.filter(|to| to.state == MemberState::Up) {
            Some(to) => Box::pin(self.move_to(to, reason)).await,
            None if reason == Reason::Volume => {
                Err(Error::new(ErrorKind::Unavailable, "that node is stopping; try again"))
            }
            None => return Err(error),
        };
        self.require_own()?;
        let stuck = moved.err().unwrap_or_else(|| error.clone());
        Err(match reason {
            Reason::Volume => {
                stuck.context("one of its volumes is in use on another node, to which it cannot move")
            }
            _ => Error { message: format!("{error}; nor can it move to another node: {stuck}"), ..error },
        })
    }

    /// Fails if its volumes are in use on two nodes.
    pub(super) async fn is_bound_by_volume(&self) -> Result<bool> {
        let (engine, mut volumes) = (&self.engine, Vec::new());
        for (id, _) in self.record().volumes() {
            volumes.extend(engine.catalog.volume(id).await?);
        }
        Ok(engine.node_bound_by(&volumes).await?.as_ref() == Some(&engine.node))
    }

    /// One that is full will do for a node that is stopping, since the sandbox can wait there.
    async fn other_node(&self) -> Result<Option<Member>> {
        let (engine, record) = (&self.engine, self.record());
        let wanted = WantedResources {
            cpus: Some(record.resources.cpus),
            memory: Some(record.resources.memory),
            disk: None,
        };
        let holders = engine.catalog.holders(record.template).await?;
        let any = || {
            engine
                .cluster
                .as_ref()
                .filter(|cluster| cluster.is_draining())?
                .draw(record.id.as_str(), Some(&engine.node))
        };
        Ok(engine.choose(wanted, &holders, false).or_else(any))
    }

    /// For a node or a machine that is stopping. It leaves the sandbox with no processes.
    pub(crate) async fn come_to_rest(&self) -> Result<()> {
        self.cell.cancel_dump();
        let rest = || self.transition(|turn| async move { turn.come_to_rest().await });
        self.engine.despite_outages(rest).await.unwrap_or_else(|| Err(Error::shutting_down()))
    }

    pub(crate) async fn leave(&self) -> Result<()> {
        let alone = || Error::new(ErrorKind::NoRoom, "there is no other node");
        self.move_to(self.other_node().await?.ok_or_else(alone)?, Reason::Drain).await
    }

    async fn move_to(&self, to: Member, reason: Reason) -> Result<()> {
        let sandbox = self.clone();
        let work = async move {
            let (engine, subject) = (&sandbox.engine, sandbox.subject()?);
            let Some(cluster) = &engine.cluster else { return Ok(()) };
            let _alone = cluster.moves.lock(sandbox.id()).await;
            sandbox.require_own()?;
            engine.flush_buckets(&sandbox).await?;
            sandbox.archive(reason).await?;
            crash::point("move.archived");
            engine
                .between_passes(&subject, async { sandbox.turn().await.hand_over(&to, reason).await })
                .await?;
            crash::point("move.handed");
            engine.nudge(|member| member.node == to.node).await;
            Ok(())
        };
        self.engine.finish(work).await
    }
}

impl Turn {
    pub(super) async fn set_resumes(&self, resumes: bool) -> Result<()> {
        match self.record().resumes == resumes {
            true => Ok(()),
            false => self.save(model::Sandbox { resumes, ..self.draft()? }, Vec::new()).await,
        }
    }

    /// The deadline that one which ought to be running still has.
    pub(super) fn kept_deadline(&self) -> Option<Timestamp> {
        let record = self.record();
        record.deadline.map(|deadline| deadline.at).filter(|at| record.resumes && *at > Timestamp::now())
    }

    async fn come_to_rest(&self) -> Result<()> {
        if !self.present_record()?.state.has_processes() {
            return Ok(());
        }
        // A first commit, which fails while the catalog is away. So a failure after it is the sandbox's own.
        self.save(self.draft()?, Vec::new()).await?;
        let frozen = self.sleep(Depth::Frozen, Reason::Drain).await;
        match frozen.and(self.sleep(Depth::Hibernated, Reason::Drain).await) {
            Err(_) if self.record().state.has_processes() => {
                self.take_leave(&*self.require_live()?).await?;
                self.lose_processes(Reason::CannotHibernate).await
            }
            slept => slept.map(drop),
        }
    }

    async fn hand_over(&self, to: &Member, reason: Reason) -> Result<()> {
        let (engine, old) = (&self.engine, self.present_record()?);
        let mut changes = vec![Change::Cluster(ClusterChange::Expect(to.clone()))];
        let record = match old.state {
            State::Archived => engine.rehome(&old, &to.node, &mut changes).await?,
            _ => None,
        };
        let woken = || Error::new(ErrorKind::Unavailable, "it was woken or changed meanwhile; try again");
        let record = Arc::new(model::Sandbox { reason, ..record.ok_or_else(woken)? });
        changes.extend([
            Change::UpdateSandbox(record.clone()),
            Change::meter_record(&record),
            Change::AddEvent { sandbox: self.id(), event: moved(&old, &to.node, reason) },
            Note::Changed(self.subject()?, Vec::new()).to(&to.node)?,
        ]);
        engine.catalog.commit(changes).await?;
        self.cell.set_record(record);
        engine.registry.forget(&old.id);
        old.subvolumes().into_iter().for_each(|id| engine.janitor.dispose(id));
        engine.telemetry.count(EventKind::Moved, reason);
        tracing::info!(sandbox = %old.id, to = %to.node, reason = %model::word(&reason), "moved");
        Ok(())
    }
}
