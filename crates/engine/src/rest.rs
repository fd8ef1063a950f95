//! Putting every sandbox on disk because the machine is going down, and waking them when it is back.

use std::sync::Arc;

use futures_util::{StreamExt, stream};

use crate::{Engine, Sandbox};

const PARALLEL: usize = 4;

/// What a server that stops does with the sandboxes that have processes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Parting {
    LeaveRunning,
    Hibernate,
}

impl Engine {
    /// One that cannot be dumped is stopped, and says so.
    pub(crate) async fn rest(self: &Arc<Self>) {
        let mut cells = self.registry.cells();
        cells.retain(|cell| cell.record().state.has_processes());
        let count = cells.len();
        let rest = |cell| async {
            let sandbox = Sandbox::new(self, cell);
            if let Err(error) = sandbox.come_to_rest().await {
                tracing::warn!(sandbox = %sandbox.id(), "cannot hibernate the sandbox: {error}");
            }
        };
        let mut done = stream::iter(cells).map(rest).buffer_unordered(PARALLEL).enumerate();
        while let Some((index, ())) = done.next().await {
            tracing::info!("{} of {count} sandboxes are at rest", index + 1);
        }
    }
}

/// For a single server; a node's pulse does the same. One that finds no room is tried again by its next request.
pub(crate) async fn wake_those_that_ran(engine: Arc<Engine>) {
    let owed = engine.despite_outages(|| async { Ok(engine.catalog.to_resume(&engine.node).await?) }).await;
    let engine = &engine;
    let wake = |id| async move {
        if let Err(error) = async { engine.load(&id).await?.resume_if_owed().await }.await {
            tracing::warn!(sandbox = %id, "cannot wake the sandbox: {error}");
        }
    };
    let owed = stream::iter(owed.and_then(Result::ok).unwrap_or_default());
    owed.take_until(engine.stopping.cancelled()).for_each_concurrent(PARALLEL, wake).await;
}
