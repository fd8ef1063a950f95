//! The one timer behind deadlines, lifetimes, retention and the expiry of snapshots. It works from the catalog, so a sleeping sandbox
//! costs no memory and a restart forgets nothing.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::model::SandboxId;
use crate::{Engine, ErrorKind, Result};

const BATCH: u32 = 64;
/// The timer runs on monotonic time and deadlines on the wall's, which can jump.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct Schedule {
    /// `None` while the timer is awake.
    sleeping_until: Mutex<Option<Timestamp>>,
    changed: Notify,
}

impl Schedule {
    /// Call it after a record has been committed.
    pub(crate) fn notice(&self, due: Option<Timestamp>) {
        if due.is_some_and(|due| self.sleeping_until.lock().is_none_or(|until| due < until)) {
            self.changed.notify_one();
        }
    }
}

pub(crate) async fn run(engine: Arc<Engine>) {
    while !engine.stopping.is_cancelled() {
        *engine.schedule.sleeping_until.lock() = None;
        let pause = step(&engine).await.unwrap_or_else(|error| {
            tracing::error!("cannot act on a deadline: {error}");
            RETRY
        });
        *engine.schedule.sleeping_until.lock() = Some(Timestamp::now() + pause);
        engine
            .stopping
            .run_until_cancelled(tokio::time::timeout(pause, engine.schedule.changed.notified()))
            .await;
    }
}

/// Acts on all that is due, and returns how long there is nothing to do.
async fn step(engine: &Arc<Engine>) -> Result<Duration> {
    let (catalog, node) = (&engine.catalog, &engine.node);
    let look =
        || async { Ok((catalog.due(node, BATCH).await?, catalog.next_snapshot_to_expire(node).await?)) };
    let Some((sandboxes, snapshot)) = engine.despite_outages(look).await.transpose()? else {
        return Ok(RETRY);
    };
    let now = Timestamp::now();
    let (due, later): (Vec<_>, Vec<_>) = sandboxes.into_iter().partition(|(_, at)| *at <= now);
    let expiry = snapshot.as_ref().and_then(|snapshot| snapshot.expires_at);
    if expiry.is_some_and(|at| at <= now) {
        engine.replace_snapshots(snapshot.as_slice(), Vec::new()).await?;
    } else if due.is_empty() {
        let next = later.first().map(|(_, at)| *at).into_iter().chain(expiry).min();
        return Ok(next.map_or(LONGEST_SLEEP, |at| at.duration_since(now).unsigned_abs().min(LONGEST_SLEEP)));
    }
    let act = async |id: SandboxId| match async { engine.load(&id).await?.act_if_due().await }.await {
        Err(error) if matches!(error.kind, ErrorKind::Elsewhere(_)) => Ok(()),
        result => result,
    };
    join_all(due.into_iter().map(|(id, _)| act(id))).await.into_iter().collect::<Result<()>>()?;
    Ok(Duration::ZERO)
}
