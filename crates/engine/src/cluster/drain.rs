//! Leaving the cluster in good order.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::{FutureExt, StreamExt, stream};

use crate::model::{MemberState, SandboxId};
use crate::{Engine, ErrorKind, Result, Sandbox};

const PARALLEL: usize = 4;

impl Engine {
    /// Sends every sandbox that has processes to another node, and takes no new work. The server has to go on serving
    /// meanwhile. On a single server it does nothing.
    pub async fn drain(self: &Arc<Self>) {
        let Some(cluster) = &self.cluster else { return };
        cluster.is_draining.store(true, Ordering::Release);
        let mut tried = HashSet::new();
        loop {
            // From the report on, no sandbox can be handed to this node.
            let look = || async {
                self.report(cluster, None).await?;
                self.read_members(cluster).await?;
                Ok(self.catalog.to_resume(&self.node).await?)
            };
            let mut left = self.despite_outages(look).await.and_then(Result::ok).unwrap_or_default();
            let cells = self.registry.cells();
            left.extend(
                cells
                    .iter()
                    .filter(|it| it.takes_a_place() || it.live().is_some())
                    .map(|it| it.record().id.clone()),
            );
            left.retain(|id| tried.insert(id.clone()));
            if left.is_empty() {
                return;
            }
            tracing::info!("sending {} sandboxes to other nodes", left.len());
            // All are dumped first, so that a node which is killed before it is done has their memory on its volume.
            let rest = |id| self.try_on(id, |sandbox| async move { sandbox.come_to_rest().await });
            let resting: Vec<_> = stream::iter(left).map(rest).buffer_unordered(PARALLEL).collect().await;
            let leave = |id| self.try_on(id, |sandbox| async move { sandbox.leave().await }).map(drop);
            stream::iter(resting.into_iter().flatten().collect::<Vec<_>>())
                .for_each_concurrent(PARALLEL, leave)
                .await;
        }
    }

    /// Returns the id if the step was made.
    async fn try_on<F>(self: &Arc<Self>, id: SandboxId, step: impl FnOnce(Sandbox) -> F) -> Option<SandboxId>
    where
        F: Future<Output = Result<()>>,
    {
        let Err(error) = async { step(self.load(&id).await?).await }.await else { return Some(id) };
        if !matches!(error.kind, ErrorKind::Elsewhere(_) | ErrorKind::NoSandbox) {
            tracing::warn!(sandbox = %id, "the sandbox stays on this node: {error}");
        }
        None
    }

    /// The last thing that a node does. Its sleepers stay its own for a while, but whoever needs one may take it.
    pub(crate) async fn depart(&self) -> Result<()> {
        let Some(cluster) = &self.cluster else { return Ok(()) };
        self.report(cluster, Some(MemberState::Away)).await?;
        Ok(cluster.tenure.leave().await?)
    }
}
