//! Teams. Their records are small and every request needs one, so all are kept in memory.

mod access;
mod bulk;
mod keys;
mod limits;
mod manage;
mod quota;
mod secrets;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use hibernal_catalog::{Catalog, Change, TeamChange};
use parking_lot::{Mutex, RwLock};

pub use self::access::{Caller, Lapse, Right};
pub use self::bulk::{Bulk, BulkAction, Selection};
pub use self::keys::NewKey;
pub(crate) use self::keys::{merge_keys, open};
pub use self::manage::{NewTeam, TeamSettings};
pub(crate) use self::quota::Reservation;
pub use self::quota::Usage;
pub(crate) use self::secrets::check_secret_value;
pub use self::secrets::{SecretChange, placeholder};
use crate::model::{Event, EventKind, KeyId, Reason, Team, TeamId};
use crate::store::{self, Care};
use crate::{Engine, Error, Result};

/// One for all teams, so that their revisions are committed in order.
const LOCK: &str = "teams";

#[derive(Debug, Default)]
pub(crate) struct Teams {
    records: RwLock<HashMap<TeamId, Arc<Team>>>,
    callers: RwLock<HashMap<KeyId, Caller>>,
    /// That of the last record that was read, and held while more are read or one is changed.
    revision: tokio::sync::Mutex<i64>,
    pub(crate) searching: tokio::sync::Mutex<()>,
    reservations: Mutex<Vec<Weak<Reservation>>>,
    /// For each team with a rate limit, when it will have its whole allowance again.
    rested_at: Mutex<HashMap<TeamId, std::time::Instant>>,
}

impl Teams {
    /// A team that has no record has no keys and no limits.
    pub(crate) fn get(&self, id: &TeamId) -> Arc<Team> {
        self.find(id).unwrap_or_else(|| Team::new(id.clone()).into())
    }

    pub(crate) fn find(&self, id: &TeamId) -> Option<Arc<Team>> {
        self.records.read().get(id).cloned()
    }

    /// By name, with those that were removed.
    pub(crate) fn all(&self) -> Vec<Arc<Team>> {
        let mut all: Vec<_> = self.records.read().values().cloned().collect();
        all.sort_by(|one, other| one.id.as_str().cmp(other.id.as_str()));
        all
    }

    /// Reads the records that have changed. No other is put in force until the guard is dropped.
    async fn read(&self, catalog: &Catalog) -> Result<tokio::sync::MutexGuard<'_, i64>> {
        let mut known = self.revision.lock().await;
        for (revision, team) in catalog.teams_since(*known).await? {
            self.put(team.into());
            *known = revision;
        }
        Ok(known)
    }

    fn put(&self, team: Arc<Team>) {
        let mut callers = self.callers.write();
        let mut before: HashMap<_, _> = callers.extract_if(|_, caller| caller.team == team.id).collect();
        for key in &team.keys {
            callers.insert(key.id.clone(), Caller::new(&team.id, key, before.remove(&key.id)));
        }
        self.records.write().insert(team.id.clone(), team);
    }
}

impl Caller {
    fn did(&self, kind: EventKind, detail: impl ToString) -> Event {
        Event { by: Some(self.name.clone()), ..Event::now(kind, Reason::Requested).about(detail) }
    }
}

impl Engine {
    pub(crate) async fn read_teams(&self) -> Result<()> {
        self.teams.read(&self.catalog).await.map(drop)
    }

    /// `change` returns the events that tell of it. If it fails, nothing changes.
    pub(crate) async fn change_team<T: Send + 'static>(
        self: &Arc<Self>,
        id: &TeamId,
        change: impl FnOnce(&Engine, &mut Team) -> Result<(T, Vec<Event>)> + Send + 'static,
    ) -> Result<T> {
        let (engine, id) = (self.clone(), id.clone());
        self.finish(async move {
            let alone =
                (engine.shared_locks.lock(LOCK.into()).await?, engine.teams.read(&engine.catalog).await?);
            let mut team = Team::clone(&engine.teams.get(&id));
            let (value, events) = change(&engine, &mut team)?;
            let team = Arc::new(team);
            let events = events.into_iter().map(|event| TeamChange::AddEvent(id.clone(), event));
            let changes = [TeamChange::Put(team.clone())].into_iter().chain(events);
            let mut changes: Vec<_> = changes.map(Change::Teams).collect();
            let marks = engine.mark([store::of_team(&id)], &mut changes);
            engine.catalog.commit(changes).await?;
            engine.teams.put(team);
            engine.saver.notice(marks);
            drop(alone);
            engine.nudge(|_| true).await;
            Ok(value)
        })
        .await
    }

    pub(crate) async fn log_act(&self, caller: &Caller, kind: EventKind, detail: String) -> Result<()> {
        let event = TeamChange::AddEvent(caller.team.clone(), caller.did(kind, detail));
        self.commit_about([store::of_team(&caller.team)], vec![Change::Teams(event)]).await
    }

    /// For access that was taken away, which a recovery must not give back.
    pub(crate) async fn await_store(self: &Arc<Self>, subject: hibernal_store::Subject) -> Result<()> {
        if self.saver.store().is_err() {
            return Ok(());
        }
        let late =
            |error: Error| error.context("it is done here, but a recovery would undo it until it is saved");
        self.save_now(subject, Care::Usual).await.map(drop).map_err(late)
    }
}
