//! Making and revoking API keys. Only their hashes are kept.

use std::sync::Arc;
use std::time::Duration;

use hibernal_catalog::{Catalog, Change, TeamChange};
use jiff::Timestamp;

use super::{Caller, Right, Teams};
use crate::admission::{check_name, check_span, require};
use crate::keys::random_api_key;
use crate::locks::SharedLocks;
use crate::model::{ApiKey, Event, EventKind, KeyId, Reason, Role, Team, TeamId};
use crate::{Engine, Error, ErrorKind, Result, store};

const MAX_KEYS: usize = 1000;
/// In the default team, the one that the server is started with.
const ADMIN: &str = "admin";
/// That of a server which this one recovered from. It works until it is revoked, or this server's own is replaced.
const FORMER_ADMIN: &str = "former admin";

#[derive(Debug, Clone)]
pub struct NewKey {
    /// By default the caller's.
    pub team: Option<String>,
    pub name: Option<String>,
    pub role: Role,
    /// A key for one sandbox needs it.
    pub expires_after: Option<Duration>,
}

pub(super) fn hash(key: &str) -> String {
    blake3::hash(key.as_bytes()).to_string()
}

fn describe(text: &str, name: &str, role: Role) -> ApiKey {
    let (hash, created_at) = (hash(text), Timestamp::now());
    let id = KeyId::of_hash(&hash);
    ApiKey { id, name: name.into(), hash, role, parent: None, created_at, expires_at: None, revoked_at: None }
}

pub(super) fn first_admin_key() -> (ApiKey, String) {
    let text = random_api_key();
    (describe(&text, ADMIN, Role::Admin), text)
}

/// Also revokes the keys that those have made for sandboxes. Returns what events say of each.
pub(super) fn revoke(team: &mut Team, which: impl Fn(&ApiKey) -> bool) -> Vec<String> {
    let ids: Vec<_> = team.keys.iter().filter(|key| which(key)).map(|key| key.id.clone()).collect();
    let ends =
        |key: &&mut ApiKey| key.is_valid() && key.parent.iter().chain([&key.id]).any(|id| ids.contains(id));
    let end = |key: &mut ApiKey| {
        key.revoked_at = Some(Timestamp::now());
        format!("{} ({})", key.name, key.id)
    };
    team.keys.iter_mut().filter(ends).map(end).collect()
}

/// A revoked key is kept so that no older record brings it back, and only the latest are likely to be in one.
fn forget_ended(team: &mut Team) {
    team.keys.retain(|key| key.expires_at.is_none_or(|at| at > Timestamp::now()));
    let mut revocations: Vec<_> = team.keys.iter().filter_map(|key| key.revoked_at).collect();
    revocations.sort_unstable();
    if let Some(last) = revocations.iter().rev().nth(MAX_KEYS) {
        team.keys.retain(|key| key.revoked_at.is_none_or(|at| at > *last));
    }
}

/// Loads the teams, and makes `admin` the server's own key.
pub(crate) async fn open(catalog: &Catalog, locks: &SharedLocks, admin: &str) -> Result<Teams> {
    let (teams, own) = (Teams::default(), describe(admin, ADMIN, Role::Admin));
    let _alone = locks.lock(super::LOCK.into()).await?;
    drop(teams.read(catalog).await?);
    let mut team = Team::clone(&teams.get(&TeamId::default()));
    if !team.keys.iter().any(|key| key.hash == own.hash && key.name == ADMIN && key.is_valid()) {
        require(teams.callers.read().get(&own.id).is_none_or(|caller| caller.team == team.id), || {
            "the API key is one of another team; give a new one".into()
        })?;
        team.keys.retain(|key| key.id != own.id);
        let revoked = revoke(&mut team, |key| [ADMIN, FORMER_ADMIN].contains(&key.name.as_str()));
        team.keys.push(own);
        let team = Arc::new(team);
        let tell = |key| {
            TeamChange::AddEvent(
                team.id.clone(),
                Event::now(EventKind::KeyRevoked, Reason::Requested).about(key),
            )
        };
        let changes = [TeamChange::Put(team.clone())].into_iter().chain(revoked.into_iter().map(tell));
        catalog.commit(changes.map(Change::Teams).collect()).await?;
        teams.put(team);
    }
    Ok(teams)
}

/// Adds another server's keys to this one's. One that either has revoked is revoked, unless it is this server's own.
pub(crate) fn merge_keys(team: &mut Team, saved: Vec<ApiKey>) {
    let is_own = |key: &ApiKey| team.id == TeamId::default() && key.name == ADMIN && key.is_valid();
    for key in saved {
        match team.keys.iter_mut().find(|known| known.id == key.id) {
            Some(known) if is_own(known) => {}
            Some(known) => known.revoked_at = known.revoked_at.or(key.revoked_at),
            None if is_own(&key) => team.keys.push(ApiKey { name: FORMER_ADMIN.into(), ..key }),
            None => team.keys.push(key),
        }
    }
    let revoked: Vec<_> =
        team.keys.iter().filter(|key| key.revoked_at.is_some()).map(|key| key.id.clone()).collect();
    revoke(team, |key| revoked.contains(&key.id));
}

impl Engine {
    /// Returns the key's text too, which is never shown again. A member can make one only for a sandbox.
    pub async fn create_key(self: &Arc<Self>, caller: &Caller, new: NewKey) -> Result<(ApiKey, String)> {
        let team = self.team(caller, new.team.as_deref())?;
        new.name.as_deref().map(check_name).transpose()?;
        new.expires_after.map(check_span).transpose()?;
        let text = random_api_key();
        let mut key = describe(&text, "", new.role);
        key.name = new.name.unwrap_or_else(|| format!("{}-{}", caller.key.name.replace(' ', "-"), key.id));
        // Or a key could outlive itself through another.
        key.expires_at = new
            .expires_after
            .map(|span| key.created_at + span)
            .into_iter()
            .chain(caller.key.expires_at)
            .min();
        if let Role::Sandbox(id) = &key.role {
            caller.require(Right::Manage)?;
            require(new.expires_after.is_some(), || "a key for one sandbox needs an expiry".into())?;
            require(team.id == caller.team, || {
                "a key for one sandbox is made with a key of its team".into()
            })?;
            self.sandbox_on_any_node(caller, id.as_str()).await?.present()?.require_not_quarantined()?;
            key.parent = Some(caller.key.id.clone());
        } else {
            caller.require(Right::Administer)?;
        }
        let caller = caller.clone();
        let add = move |engine: &Engine, team: &mut Team| {
            if !engine.callers().iter().any(|valid| valid.key.id == caller.key.id) {
                return Err(Error::new(ErrorKind::Forbidden, "this key was revoked meanwhile"));
            }
            forget_ended(team);
            let valid = || team.keys.iter().filter(|key| key.is_valid());
            if valid().count() >= MAX_KEYS {
                return Err(Error::new(
                    ErrorKind::Exhausted,
                    format!("a team has at most {MAX_KEYS} valid keys"),
                ));
            }
            if valid().any(|other| other.name == key.name) {
                return Err(Error::new(
                    ErrorKind::AlreadyExists,
                    format!("a key is called {:?} already", key.name),
                ));
            }
            let role = match &key.role {
                Role::Admin => "an admin".into(),
                Role::Member => "a member".into(),
                Role::ReadOnly => "reading".into(),
                Role::Sandbox(id) => format!("sandbox {id}"),
            };
            let event =
                caller.did(EventKind::KeyCreated, format_args!("{} ({}) for {role}", key.name, key.id));
            team.keys.push(key.clone());
            Ok(((key, text), vec![event]))
        };
        self.change_team(&team.id, add).await
    }

    /// A member sees only those that it has made.
    pub fn api_keys(&self, caller: &Caller, team: Option<&str>) -> Result<Vec<ApiKey>> {
        caller.require(Right::Manage)?;
        let sees = |key: &&ApiKey| {
            caller.right() >= Right::Administer || key.parent.as_ref() == Some(&caller.key.id)
        };
        Ok(self.team(caller, team)?.keys.iter().filter(sees).cloned().collect())
    }

    /// By id, or by the name of a valid one. It holds at once, and returns when the store knows of it too.
    pub async fn revoke_key(
        self: &Arc<Self>,
        caller: &Caller,
        team: Option<&str>,
        reference: &str,
    ) -> Result<()> {
        let (keys, team) = (self.api_keys(caller, team)?, self.team(caller, team)?.id.clone());
        let found = keys.into_iter().rfind(|key| key.id.as_str() == reference || key.name == reference);
        let missing =
            || format!("key {reference:?} was not found; \"hibernal key ls\" lists those that exist");
        let key = found.ok_or_else(|| Error::new(ErrorKind::NotFound, missing()))?;
        if team == TeamId::default() && key.name == ADMIN && key.is_valid() {
            let advice =
                "that is the server's own key; to replace it, start the server with a new HIBERNAL_API_KEY";
            return Err(Error::new(ErrorKind::Conflict, advice));
        }
        self.revoke_keys(caller, &team, move |other| other.id == key.id).await
    }

    pub(crate) async fn revoke_keys(
        self: &Arc<Self>,
        caller: &Caller,
        team: &TeamId,
        which: impl Fn(&ApiKey) -> bool + Send + 'static,
    ) -> Result<()> {
        let caller = caller.clone();
        let tell = move |key| caller.did(EventKind::KeyRevoked, key);
        self.change_team(team, |_, team| Ok(((), revoke(team, which).into_iter().map(tell).collect())))
            .await?;
        self.await_store(store::of_team(team)).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_revoked_keys_are_kept() {
        let mut team = Team::new(TeamId::default());
        let key = |at: i64| ApiKey {
            revoked_at: Timestamp::from_second(at).ok().filter(|_| at > 0),
            ..describe("", &at.to_string(), Role::Member)
        };
        team.keys = (0..1003).map(key).collect();
        forget_ended(&mut team);
        assert_eq!((team.keys.len(), &team.keys[0].name[..], &team.keys[1].name[..]), (1001, "0", "3"));
    }

    #[test]
    fn merging_never_brings_a_key_back_nor_locks_the_operator_out() {
        let key = |text: &str, name| describe(text, name, Role::Admin);
        let dead = |key| ApiKey { revoked_at: Some(Timestamp::now()), ..key };
        let child = ApiKey { parent: Some(key("b", "").id), ..key("child", "child") };
        let mut team = Team::new(TeamId::default());
        team.keys = vec![key("own", ADMIN), dead(key("a", "a")), key("b", "b"), child];
        merge_keys(
            &mut team,
            vec![dead(key("own", ADMIN)), key("old", ADMIN), key("a", "a"), dead(key("b", "b"))],
        );
        let valid: Vec<_> =
            team.keys.iter().filter(|key| key.is_valid()).map(|key| key.name.as_str()).collect();
        assert_eq!(valid, [ADMIN, FORMER_ADMIN]);
    }
}
