//! A sandbox's operations in the store: a log of their records, in which a later one replaces an earlier.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use hibernal_catalog::{Change, OperationChange, Survives};
use hibernal_store::{SaveId, Subject, unless};

use crate::model::{Operation, SandboxId, Stage};
use crate::{Engine, Result};

/// In one entry. Each may come with 256 KiB of output.
const BATCH: u32 = 64;
const PARALLEL: usize = 32;

fn id_of(subject: &Subject) -> Result<SandboxId> {
    Ok(subject.id.parse().map_err(anyhow::Error::from)?)
}

impl Engine {
    /// Those who ask at the same time share an entry.
    pub(crate) async fn publish_operations(self: &Arc<Self>, subject: &Subject) -> Result<()> {
        self.on_account_of(Some(id_of(subject)?), self.append_operations(subject)).await
    }

    async fn append_operations(self: &Arc<Self>, subject: &Subject) -> Result<()> {
        let (store, id) = (self.saver.store()?, id_of(subject)?);
        let _alone = self.saver.logs.lock(subject.clone()).await;
        loop {
            let (operations, times): (Vec<_>, Vec<_>) =
                self.catalog.unsaved_operations(&id, BATCH).await?.into_iter().unzip();
            if operations.is_empty() {
                return Ok(());
            }
            let term = self.term(self.load(&id).await?.record().generation);
            let entry = SaveId::new(self.saver.generation().await?, term, self.saver.tick());
            self.reach_horizon(entry).await?;
            self.heed(unless(&self.stopping, store.append(subject, entry, &operations)).await).await?;
            let is_last = operations.len() < BATCH as usize;
            let saved = operations
                .into_iter()
                .zip(times)
                .filter_map(|(it, at)| Some(OperationChange::MarkSaved(it.key, at?)));
            let saved = saved.map(|change| Change::Operations(id.clone(), change)).collect();
            self.catalog.commit_to(Survives::ServerCrash, saved).await?;
            if is_last {
                return Ok(());
            }
        }
    }

    /// Writes the log afresh from the catalog, and deletes the old one.
    pub(super) async fn rewrite_operations(self: &Arc<Self>, subject: &Subject) -> Result<()> {
        let store = self.saver.store()?;
        let old = unless(&self.stopping, store.log(subject)).await?;
        if old.is_empty() {
            return Ok(());
        }
        let all = Change::Operations(id_of(subject)?, OperationChange::MarkUnsaved(self.saver.tick()));
        self.catalog.commit(vec![all]).await?;
        self.publish_operations(subject).await?;
        let generation = self.saver.generation().await?;
        self.heed(unless(&self.stopping, store.drop_entries(generation, subject, &old)).await).await
    }

    /// What a recovery makes of a log, and what is wrong with the entries that it cannot read.
    pub(super) async fn read_operations(
        &self,
        subject: &Subject,
        log: Vec<SaveId>,
    ) -> Result<(Vec<Change>, Vec<(SaveId, String)>)> {
        let (store, id) = (self.saver.store()?, id_of(subject)?);
        let (mut latest, mut damaged) = (HashMap::new(), Vec::new());
        let read = |entry| async move {
            (entry, unless(&self.stopping, store.entry::<Vec<Operation>>(subject, entry)).await)
        };
        let mut entries = stream::iter(log).map(read).buffered(PARALLEL);
        while let Some((entry, found)) = entries.next().await {
            match found {
                Err(hibernal_store::Error::Damaged(damage)) => damaged.push((entry, damage.to_string())),
                found => {
                    latest.extend(found?.into_iter().map(|operation| (operation.key.clone(), operation)))
                }
            }
        }
        let put = |mut operation: Operation| {
            if operation.stage == Stage::Started {
                operation.stage = Stage::Unknown;
            }
            Change::Operations(id.clone(), OperationChange::Put(operation.into(), None))
        };
        let abandon = Change::Operations(id.clone(), OperationChange::Abandon);
        Ok((latest.into_values().map(put).chain([abandon]).collect(), damaged))
    }
}
