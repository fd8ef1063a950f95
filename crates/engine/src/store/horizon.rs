//! Noticing that the data directory has gone back in time, as it does with a machine restored from its backup.
//!
//! The markers show that only if the server has started since the backup. So before it saves, a server notes a time
//! that its saves will not pass. A save beyond that was made by a later self, which is treated as another server.

use std::time::Duration;

use futures_util::future::try_join;
use hibernal_store::{SaveId, Subject, unless};
use jiff::Timestamp;

use super::Standing;
use crate::{Engine, Result};

/// How far ahead a horizon is set. A backup that is newer than this passes for the present.
const REACH: Duration = Duration::from_secs(5);

impl Engine {
    pub(super) async fn reach_horizon(&self, save: SaveId) -> Result<()> {
        let mut place = self.saver.membership.lock().await;
        let is_short = |known: &&super::Membership| known.horizons.get(&save.generation) < Some(&save.at);
        let Some(mut known) = place.as_ref().filter(is_short).cloned() else { return Ok(()) };
        known.horizons.insert(save.generation, save.at + REACH);
        self.remember(&mut place, known).await
    }

    /// Call it before the first save of a subject that an earlier generation may have saved.
    pub(super) async fn require_no_later_self(&self, subject: &Subject) -> Result<()> {
        if self.cluster.is_some() {
            return Ok(());
        }
        let store = self.saver.store()?;
        let (saves, log) =
            unless(&self.stopping, try_join(store.history(subject), store.log(subject))).await?;
        let Some(head) = saves.into_iter().chain(log).max() else { return Ok(()) };
        let place = self.saver.membership.lock().await;
        let horizon = place.as_ref().and_then(|known| known.horizons.get(&head.generation));
        if horizon.is_none_or(|horizon| head.at <= *horizon) {
            return Ok(());
        }
        tracing::warn!("the data directory is older than the store, which has {subject} as of {}", head.at);
        self.saver.set_standing(Standing::Fenced(Timestamp::now()));
        Err(hibernal_store::Error::Fenced.into())
    }
}
