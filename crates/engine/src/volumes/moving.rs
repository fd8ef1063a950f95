//! A volume is in one node's pool. It goes to another through the store, and only while nothing uses it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use hibernal_catalog::{Change, ClusterChange};
use parking_lot::Mutex;

use crate::cluster::{Ask, Note, Whereabouts};
use crate::model::{MemberState, NodeId, Volume, VolumeId};
use crate::store::{self, Care};
use crate::{Engine, Error, ErrorKind, Result};

/// Whoever holds the volume's lock may be waiting for the node that asks.
const PATIENCE: Duration = Duration::from_secs(20);

/// For those that write to a volume and are no sandbox, or none yet.
#[derive(Debug, Default)]
pub(crate) struct Users(Mutex<HashMap<VolumeId, Weak<()>>>);

impl Users {
    /// Once it has been fetched after this, the volume stays for as long as the result is held.
    pub(crate) fn add(&self, id: &VolumeId) -> Arc<()> {
        let mut all = self.0.lock();
        all.retain(|_, users| users.strong_count() > 0);
        let user = all.get(id).and_then(Weak::upgrade).unwrap_or_default();
        all.insert(id.clone(), Arc::downgrade(&user));
        user
    }

    fn has_any(&self, id: &VolumeId) -> bool {
        self.0.lock().get(id).is_some_and(|users| users.strong_count() > 0)
    }
}

impl Engine {
    /// Makes the volume this node's, or says where it is in use. The caller holds its lock.
    pub(super) async fn obtain_volume(&self, volume: Volume) -> Result<Option<Volume>> {
        if volume.node == self.node {
            return Ok(Some(volume));
        }
        match self.whereabouts(&volume.node).await? {
            Whereabouts::Serving(address) => {
                self.ask(address, Ask::YieldVolume { volume: volume.id.clone(), to: self.node.clone() })
                    .await?;
            }
            Whereabouts::Absent(member) => self.inherit_volume(&volume, &member).await?,
        }
        match self.catalog.volume(&volume.id).await? {
            Some(now) if now.node != self.node => {
                let message =
                    format!("volume {:?} is on a node that does not serve just now; try again", now.name);
                Err(Error::new(ErrorKind::Unavailable, message))
            }
            now => Ok(now),
        }
    }

    pub(crate) async fn yield_volume(self: &Arc<Self>, id: &VolumeId, to: &NodeId) -> Result<()> {
        let busy = |_| Error::new(ErrorKind::Unavailable, "the volume is busy on its node; try again");
        let _alone =
            tokio::time::timeout(PATIENCE, self.volume_locks.lock(id.clone())).await.map_err(busy)?;
        let (Some(old), Some(cluster)) = (self.catalog.volume(id).await?, &self.cluster) else {
            return Ok(());
        };
        if old.node != self.node {
            return Ok(());
        }
        let mut cells = self.registry.cells();
        cells.retain(|cell| cell.record().volumes().any(|(mounted, _)| mounted == id));
        if self.volume_users.has_any(id)
            || cells.iter().any(|cell| cell.takes_a_place() || cell.live().is_some())
        {
            return Err(Error::elsewhere(cluster.address()));
        }
        self.read_members(cluster).await?;
        let closed = || Error::new(ErrorKind::Unavailable, "the node is stopping; try again");
        let to = cluster.member(to).filter(|to| to.state == MemberState::Up).ok_or_else(closed)?;
        let subject = store::of_volume(&old.team, id);
        let Some(address) = self.save_now(subject.clone(), Care::Usual).await? else { return Ok(()) };
        let commit = self.saver.store()?.commit_at(&address).await?;
        self.read_back(&subject, &commit, vec![old.disk]).await?;

        let mut changes = store::rehome_volume(&old, &to.node, &address, &commit)?;
        changes.push(Note::Changed(subject.clone(), Vec::new()).to(&to.node)?);
        changes.insert(0, Change::Cluster(ClusterChange::Expect(to)));
        self.between_passes(&subject, self.catalog.commit(changes)).await?;
        self.janitor.dispose(old.disk);
        Ok(())
    }
}
