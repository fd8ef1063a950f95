//! Keeping the meters. A change of state is entered with the change itself, and what processes do is found by looking at
//! them every few seconds. `docs/meters.md` says what is counted.

mod report;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use hibernal_catalog::{Among, Change, MeterChange};
use jiff::Timestamp;

pub use self::report::{Costs, Grouping, Idler, Scope, Tab, UsageReport, UsageRow};
pub use self::watch::Sample;
pub(crate) use self::watch::Watch;
use crate::model::{self, Entry, SandboxId, Size};
use crate::registry::Cell;
use crate::{Engine, Result, Sandbox};

/// A command that has it, with a value other than `0`, `false` or none, counts as set-up.
pub const SETUP_VARIABLE: &str = "HIBERNAL_SETUP";
const PERIOD: Duration = Duration::from_secs(5);
/// A round makes this many entries, the most overdue first, or more if four minutes' rounds would not get through all.
const ENTRIES_A_ROUND: usize = 20;
const MOST_ROUNDS: usize = 48;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Round {
    Periodic,
    /// It enters all that there is, and takes no samples.
    Exact,
}

impl Engine {
    /// What the meter has to be told when the cell's record is replaced with `record`.
    pub(crate) fn entries_for(&self, cell: &Cell, record: &Arc<model::Sandbox>) -> Vec<Entry> {
        let before = cell.record();
        let image = |it: &model::Sandbox| it.memory.as_ref().map(|image| image.size);
        let facts = |it: &model::Sandbox| (it.state.kind(), it.resources, it.disk, image(it), it.generation);
        if (facts(&before), &before.name, &before.metadata) == (facts(record), &record.name, &record.metadata)
        {
            return Vec::new();
        }
        let mut entries = Vec::new();
        if let Some(live) =
            cell.live().filter(|_| before.state.has_processes() && !record.state.has_processes())
        {
            let mut watch = live.watch.lock();
            // What was seen before is still entered.
            drop(watch.look(cell, &live, &self.pool, true));
            entries = watch.take_entries();
        }
        entries.push(Entry::Record(record.clone()));
        // A disk that is only in the store has no usage.
        let written = (record.disk != before.disk).then(|| self.pool.usage(record.disk.0).ok());
        entries.extend(written.flatten().map(|bytes| Entry::Written(Size(bytes))));
        entries
    }

    /// Counts the requests that `work` makes of the store toward a sandbox.
    pub(crate) async fn on_account_of<T>(
        &self,
        sandbox: Option<SandboxId>,
        work: impl Future<Output = T>,
    ) -> T {
        let (value, requests) = hibernal_store::tally(Box::pin(work)).await;
        if let Some(sandbox) = sandbox.filter(|_| requests != Default::default()) {
            let hibernal_store::Requests { reads, writes, uploaded_bytes } = requests;
            let entry = Entry::Requests { reads, writes, uploaded: Size(uploaded_bytes) };
            self.catalog.defer(Change::meter(sandbox, vec![entry])).await;
        }
        value
    }

    /// Returns once the catalog has all that they have used on this node so far.
    pub(crate) async fn settle_meters(&self, among: Among<'_>) -> Result<()> {
        self.meter(Round::Exact, among).await?;
        Ok(self.catalog.flush().await?)
    }

    /// Returns the sandboxes that may have changed.
    async fn meter(&self, round: Round, among: Among<'_>) -> Result<Vec<Arc<Cell>>> {
        let with_facts = |cell: Arc<Cell>| {
            let (live, record) = (cell.live()?, cell.record());
            (record.state.has_processes() && among.includes(&record))
                .then(|| (cell, live, self.saver.lag_of(&record)))
        };
        let all: Vec<_> = self.registry.cells().into_iter().filter_map(with_facts).collect();
        let count = all.len();
        if count == 0 {
            return Ok(Vec::new());
        }
        let look = move |pool: &hibernal_disk::Pool| {
            let (mut stirred, mut owed) = (Vec::new(), Vec::new());
            for (cell, live, lag) in all {
                let mut watch = live.watch.lock();
                // One that has stopped meanwhile has had its last entry.
                let Ok(has_stirred) = watch.look(&cell, &live, pool, false) else { continue };
                if round == Round::Periodic {
                    watch.keep_sample(&cell, lag);
                }
                let since = watch.owed_since(round == Round::Exact);
                owed.extend(since.map(|since| (since, cell.clone(), live.clone())));
                stirred.extend(has_stirred.then_some(cell));
            }
            Ok((stirred, owed))
        };
        let (stirred, mut owed) = self.with_pool(look).await?;
        // While the catalog is away, what is owed adds up here.
        self.catalog.reachable_since()?;
        if round == Round::Periodic {
            owed.sort_unstable_by_key(|(since, ..)| *since);
            owed.truncate(ENTRIES_A_ROUND.max(count.div_ceil(MOST_ROUNDS)));
        }
        for (_, cell, live) in owed {
            let record = cell.record();
            if record.state.has_processes() && cell.live().is_some_and(|now| Arc::ptr_eq(&now, &live)) {
                let entries = live.watch.lock().take_entries();
                self.catalog.defer(Change::meter(record.id.clone(), entries)).await;
            }
        }
        self.catalog.defer(Change::Meters(MeterChange::Seen(self.node.clone(), Timestamp::now()))).await;
        Ok(stirred)
    }
}

pub(crate) async fn run(engine: Arc<Engine>) {
    while engine.stopping.run_until_cancelled(tokio::time::sleep(PERIOD)).await.is_some() {
        for cell in engine.meter(Round::Periodic, Among::All).await.unwrap_or_default() {
            Sandbox::new(&engine, cell).notice_oom_kills();
        }
    }
}
