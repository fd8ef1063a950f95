//! Leaving the cluster in good order.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::{StreamExt, stream};

use crate::model::{MemberState, SandboxId};
use crate::{Engine, ErrorKind, Result};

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
            stream::iter(left).for_each_concurrent(PARALLEL, |id| self.send_away(id)).await;
        }
    }

    async fn send_away(self: &Arc<Self>, id: SandboxId) {
        match async { self.load(&id).await?.leave().await }.await {
            Err(error) if !matches!(error.kind, ErrorKind::Elsewhere(_) | ErrorKind::NoSandbox) => {
                tracing::warn!(sandbox = %id, "the sandbox stays on this node: {error}");
            }
            _ => {}
        }
    }

    /// The last thing that a node does. Its sleepers stay its own for a while, but whoever needs one may take it.
    pub(crate) async fn depart(&self) -> Result<()> {
        let Some(cluster) = &self.cluster else { return Ok(()) };
        self.report(cluster, Some(MemberState::Away)).await?;
        Ok(cluster.tenure.leave().await?)
    }
}
