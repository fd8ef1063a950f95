//! A lock for each key, which exists only while somebody holds it or waits for it.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use hibernal_catalog::{Catalog, Change, ClusterChange};
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::model::NodeId;
use crate::{Error, ErrorKind, Result};

/// For another node to let go.
const PATIENCE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(crate) struct Locks<K>(parking_lot::Mutex<HashMap<K, Weak<Mutex<()>>>>);

impl<K> Default for Locks<K> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<K: Hash + Eq> Locks<K> {
    pub(crate) async fn lock(&self, key: K) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.0.lock();
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(&key).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(key, Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}

/// The same throughout a cluster, where each is also a row of the catalog. A node that dies holds it until it is fenced.
#[derive(Debug)]
pub(crate) struct SharedLocks {
    local: Locks<String>,
    shared: Option<(Arc<Catalog>, NodeId)>,
}

#[derive(Debug)]
pub(crate) struct Guard {
    local: Option<OwnedMutexGuard<()>>,
    release: Option<(Arc<Catalog>, Change)>,
}

impl SharedLocks {
    pub(crate) fn new(shared: Option<(Arc<Catalog>, NodeId)>) -> Self {
        Self { local: Locks::default(), shared }
    }

    pub(crate) async fn lock(&self, name: String) -> Result<Guard> {
        let local = Some(self.local.lock(name.clone()).await);
        let Some((catalog, node)) = &self.shared else { return Ok(Guard { local, release: None }) };
        // Made first, since the row may be written although the caller has hung up.
        let unlock = Change::Cluster(ClusterChange::Unlock(name.clone(), node.clone()));
        let (guard, began) = (Guard { local, release: Some((catalog.clone(), unlock)) }, Instant::now());
        while began.elapsed() < PATIENCE {
            match catalog.commit(vec![Change::Cluster(ClusterChange::Lock(name.clone(), node.clone()))]).await
            {
                Err(hibernal_catalog::Error::Contended) => {}
                taken => return taken.map(|()| guard).map_err(Error::from),
            }
            tokio::time::sleep((began.elapsed() / 4).min(LONGEST_PAUSE).mul_f64(rand::random())).await;
        }
        Err(Error::new(
            ErrorKind::Unavailable,
            "another node has been busy with the same for a minute; try again",
        ))
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if let Some(((catalog, unlock), local)) = self.release.take().zip(self.local.take()) {
            tokio::spawn(async move {
                catalog.defer(unlock).await;
                drop((catalog.flush().await, local));
            });
        }
    }
}
