//! Moves frozen sandboxes to disk in the background, one at a time and the longest asleep first.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use crate::model::{Isolation, Reason, SandboxId, Size, State};
use crate::{Engine, Error, ErrorKind, Result, Sandbox};

const PERIOD: Duration = Duration::from_millis(500);
const FIRST_RETRY: Duration = Duration::from_secs(60);

impl Engine {
    /// Says what dumps a container's memory here, as found by a real dump and restore, or why nothing can.
    pub async fn hibernation(self: &Arc<Self>) -> Result<String> {
        let engine = self.clone();
        let check = async move {
            let probe = async || {
                engine.runtimes.of(Isolation::Container).check().await.map_err(|error| format!("{error:#}"))
            };
            engine.hibernation.get_or_init(probe).await.clone()
        };
        // In a task of its own, since a probe that is dropped half way would leave a container behind.
        let found = self.tasks.spawn(check).await.map_err(anyhow::Error::from)?;
        found.map_err(|problem| Error::new(ErrorKind::CannotDump, problem))
    }

    /// The other runtimes need nothing for that which they do not need to boot.
    pub(crate) async fn require_dumps(self: &Arc<Self>, isolation: Isolation) -> Result<()> {
        if isolation == Isolation::Container { self.hibernation().await.map(drop) } else { Ok(()) }
    }

    pub(crate) async fn is_short_of_memory(&self) -> bool {
        let reserve = self.settings.memory_reserve.unwrap_or(Size(self.host.memory.0 / 10));
        crate::capacity::available_memory().await.is_some_and(|free| free < reserve)
    }

    /// False if none was due. `retries` holds when each that failed is next tried.
    async fn hibernate_oldest(self: &Arc<Self>, retries: &mut HashMap<SandboxId, Timestamp>) -> bool {
        let now = Timestamp::now();
        let frozen = self.registry.cells().into_iter().filter(|cell| {
            cell.record().state == State::Frozen && retries.get(&cell.record().id).is_none_or(|at| *at <= now)
        });
        let Some(oldest) = frozen.min_by_key(|cell| cell.record().changed_at) else { return false };
        let since = oldest.record().changed_at;
        let reason = match Timestamp::now().duration_since(since).try_into().unwrap_or(Duration::ZERO) {
            age if age >= self.settings.hibernate_after => Reason::FrozenLong,
            _ if self.is_short_of_memory().await => Reason::MemoryPressure,
            _ => return false,
        };
        let sandbox = Sandbox::new(self, oldest);
        let result = sandbox.hibernate_unless_wanted(since, reason).await;
        if let Err(error) = &result
            && !self.stopping.is_cancelled()
        {
            // The wait doubles each time.
            retries.insert(sandbox.id(), now + now.duration_since(since).unsigned_abs().max(FIRST_RETRY));
            tracing::warn!(sandbox = %sandbox.id(), "{error}");
        }
        result.is_ok()
    }
}

pub(crate) async fn run(engine: Arc<Engine>) {
    if let Err(error) = engine.hibernation().await {
        tracing::warn!("paused sandboxes will stay in RAM: {error}");
    }
    let mut retries = HashMap::new();
    while engine.stopping.run_until_cancelled(tokio::time::sleep(PERIOD)).await.is_some() {
        retries.retain(|_, at| *at > Timestamp::now());
        while engine.catalog.reachable_since().is_ok() && engine.hibernate_oldest(&mut retries).await {}
    }
}
