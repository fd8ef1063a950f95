//! The meters in the store: keeping their readings there, counting what each sandbox takes there, and recovering them.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use hibernal_catalog::{Change, MeterChange, Survives};
use hibernal_store::{Subject, SubjectKind, unless};
use jiff::Timestamp;

use super::Recovered;
use crate::model::{Entry, Meter, SandboxId, Size, TeamId};
use crate::{Engine, Result};

/// Meters in one object. Each may come with all of a sandbox's metadata.
const PAGE: u32 = 1000;
const PARALLEL: usize = 8;

impl Engine {
    /// The sandbox that pays for a subject's saves.
    pub(super) async fn payer_of(&self, subject: &Subject) -> Option<SandboxId> {
        match subject.kind {
            SubjectKind::Sandbox => subject.id.parse().ok(),
            SubjectKind::Snapshot => {
                Some(self.catalog.snapshot(&subject.team.as_str().into(), &subject.id).await.ok()??.sandbox)
            }
            SubjectKind::Team | SubjectKind::Volume => None,
        }
    }

    /// Writes each hour that has news afresh. It makes no request if there is none.
    pub(super) async fn save_usage(self: &Arc<Self>) -> Result<()> {
        let _only_node = self.shared_locks.lock("usage".into()).await?;
        self.catalog.flush().await?;
        for (team, hour) in self.catalog.unsaved_hours().await? {
            self.save_hour(&team, hour).await?;
        }
        Ok(())
    }

    async fn save_hour(self: &Arc<Self>, team: &TeamId, hour: Timestamp) -> Result<()> {
        let (store, generation) = (self.saver.store()?, self.saver.standing.borrow().generation()?);
        self.heed(unless(&self.stopping, store.check_fence(generation)).await).await?;
        let old = unless(&self.stopping, store.usage_pages_of(team.as_str(), hour)).await?;
        let mut after = None;
        loop {
            let page = self.catalog.meters_in(team, hour, after.as_ref(), PAGE).await?;
            let Some((last, _)) = page.last() else { break };
            after = Some(last.sandbox.clone());
            let meters: Vec<_> = page.iter().map(|(meter, _)| meter).collect();
            unless(&self.stopping, store.add_usage_page(team.as_str(), hour, &meters)).await?;
            for (meter, _) in page.into_iter().filter(|(_, is_saved)| !is_saved) {
                self.catalog
                    .defer(Change::Meters(MeterChange::MarkSaved(meter.sandbox, meter.reading.into())))
                    .await;
            }
        }
        self.heed(unless(&self.stopping, store.drop_usage_pages(generation, old)).await).await
    }

    /// Corrects the meters, which between collections only add up what is uploaded.
    pub(super) async fn count_stored(&self, by_subject: &HashMap<Subject, u64>) -> Result<()> {
        let mut found = HashMap::<_, u64>::new();
        for (subject, bytes) in by_subject {
            if let Some(sandbox) = self.payer_of(subject).await {
                *found.entry(sandbox).or_default() += bytes;
            }
        }
        self.catalog.flush().await?;
        for team in self.teams.all() {
            for (sandbox, counted) in self.catalog.stored_bytes(&team.id).await? {
                let bytes = found.get(&sandbox).copied().unwrap_or(0);
                if bytes != counted {
                    self.catalog.defer(Change::meter(sandbox, vec![Entry::Stored(Size(bytes))])).await;
                }
            }
        }
        Ok(())
    }

    /// The first step of a recovery. No meter counts running time past its last reading.
    pub(super) async fn recover_meters(&self, report: &mut Recovered) -> Result<()> {
        let store = self.saver.store()?;
        let read = |page| async move { unless(&self.stopping, store.usage_page::<Vec<Meter>>(&page)).await };
        let mut pages =
            stream::iter(unless(&self.stopping, store.all_usage_pages()).await?).map(read).buffered(PARALLEL);
        while let Some(page) = pages.next().await {
            match page {
                Err(hibernal_store::Error::Damaged(damage)) => {
                    report
                        .problems
                        .push(format!("{damage}, so some usage may count toward a later hour, or be lost"));
                }
                page => {
                    let restore = |meter: Meter| Change::Meters(MeterChange::Restore(meter.into()));
                    self.catalog
                        .commit_to(Survives::ServerCrash, page?.into_iter().map(restore).collect())
                        .await?;
                }
            }
        }
        for sandbox in self.catalog.stray_meters().await? {
            self.catalog.defer(Change::meter_since(Timestamp::UNIX_EPOCH, sandbox, Entry::Halted)).await;
        }
        Ok(self.catalog.flush().await?)
    }

    /// The last step, for the sandboxes that have not come back.
    pub(super) async fn end_stray_meters(&self) -> Result<()> {
        for sandbox in self.catalog.stray_meters().await? {
            let recount =
                Change::Meters(MeterChange::Interrupt(sandbox.clone(), Some(Timestamp::UNIX_EPOCH)));
            self.catalog
                .defer_all(vec![recount, Change::meter_since(Timestamp::UNIX_EPOCH, sandbox, Entry::Lost)])
                .await;
        }
        Ok(self.catalog.flush().await?)
    }
}
