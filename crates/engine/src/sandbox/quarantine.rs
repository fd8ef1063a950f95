//! Shutting away a sandbox that may be hostile, with the evidence kept.

use hibernal_catalog::Filter;
use jiff::Timestamp;

use super::copies::Purpose;
use super::turn::Turn;
use super::{NewSnapshot, Sandbox};
use crate::model::{self, Depth, Event, EventKind, Quarantine, Reason, Role, Snapshot, StateKind};
use crate::{Error, ErrorKind, Result};

/// What may carry the same files or processes. None of it is touched.
#[derive(Debug)]
pub struct Descendants {
    /// Forks, workers, and those that were made from or rolled back to a copy of it, at any remove.
    pub sandboxes: Vec<model::Sandbox>,
    pub snapshots: Vec<Snapshot>,
}

impl Sandbox {
    /// It can be repeated, and then completes whatever is left to do.
    pub async fn quarantine(&self) -> Result<()> {
        let (sandbox, caller) = (self.clone(), self.caller()?.clone());
        self.cell.cancel_dump_and_download();
        let work = async move {
            let turn = sandbox.turn().await;
            let (engine, record) = (&sandbox.engine, turn.present_record()?);
            let kept = turn.shut_away().await;
            drop(turn);
            let role = Role::Sandbox(record.id.clone());
            let revoked = engine.revoke_keys(&caller, &record.team, move |key| key.role == role).await;
            kept.and(revoked)?;
            sandbox.await_store().await
        };
        self.engine.finish(work).await
    }

    /// It stays asleep, and has its own policy again.
    pub async fn release(&self) -> Result<()> {
        self.transition(|turn| async move {
            let mut record = turn.draft()?;
            if record.quarantine.take().is_none() {
                return Err(Error::new(ErrorKind::Conflict, "the sandbox is not in quarantine"));
            }
            let rules = turn.engine.rules(&record)?;
            // It is frozen, so nothing is sent before the record says that it may be.
            turn.sleep(Depth::Frozen, Reason::Quarantine).await?;
            if let Some(live) = turn.live() {
                turn.engine.network.enforce(&live.link, rules).await?;
            }
            let record = model::Sandbox { quarantine: None, ..turn.draft()? };
            turn.announce(record, Event::now(EventKind::Released, Reason::Requested)).await
        })
        .await
    }

    pub async fn descendants(&self) -> Result<Descendants> {
        let (catalog, record) = (&self.engine.catalog, self.record());
        let states = StateKind::PRESENT.into_iter().chain([StateKind::Removed]).collect();
        let mut sandboxes =
            catalog.sandboxes(&record.team, &Filter { states, ..Filter::default() }, u32::MAX).await?;
        sandboxes.retain(|other| {
            other.ancestors.contains(&record.id) || other.parent.as_ref() == Some(&record.id)
        });
        let mut snapshots = catalog.snapshots(&record.team, None, None, u32::MAX).await?;
        snapshots.retain(|snapshot| snapshot.ancestors.contains(&record.id));
        Ok(Descendants { sandboxes, snapshots })
    }

    pub(crate) fn require_not_quarantined(&self) -> Result<()> {
        let record = self.record();
        let message = || {
            format!("sandbox {} is in quarantine; an admin ends that with \"hibernal release\"", record.id)
        };
        record.quarantine.as_ref().map_or(Ok(()), |_| Err(Error::new(ErrorKind::Forbidden, message())))
    }
}

impl Turn {
    async fn shut_away(&self) -> Result<()> {
        let (record, at) = (self.draft()?, Timestamp::now());
        if record.quarantine.is_none() {
            let record = model::Sandbox { quarantine: Some(Quarantine { at, snapshot: None }), ..record };
            self.rotate(record, Event::now(EventKind::Quarantined, Reason::Requested)).await?;
        }
        // Either stops it from sending, so neither waits on the other's success.
        let cut = async {
            let Some(live) = self.live() else { return Ok(()) };
            self.engine.network.enforce(&live.link, hibernal_net::Rules::closed()).await
        };
        let (cut, frozen) = tokio::join!(cut, self.sleep(Depth::Frozen, Reason::Quarantine));
        frozen.and(cut.map_err(Error::from))?;
        let Some(Quarantine { at, snapshot: None }) = self.record().quarantine else { return Ok(()) };
        let name = format!("quarantine-{}-{}", self.id(), Timestamp::now().as_millisecond());
        // If the guest does not obey, the disk is as after a power cut.
        drop(self.flush_cache().await);
        let keep = |memory| {
            let new =
                NewSnapshot { name: Some(name.clone()), memory: Some(memory), ..NewSnapshot::default() };
            self.keep_snapshot(new, Purpose::Asked(None), &[])
        };
        let snapshot = match keep(true).await {
            Err(error) if matches!(error.kind, ErrorKind::CannotDump | ErrorKind::DiskFull) => {
                keep(false).await
            }
            result => result,
        };
        let snapshot =
            Some(snapshot.map_err(|error| error.context("it is in quarantine, but has no snapshot yet"))?.id);
        self.save(
            model::Sandbox { quarantine: Some(Quarantine { at, snapshot }), ..self.draft()? },
            Vec::new(),
        )
        .await
    }
}
