//! Secrets. A value is sealed when it arrives, and opened only to go into a request.

use std::sync::Arc;

use jiff::Timestamp;

use super::{Caller, Right};
use crate::admission::{check_metadata, require};
use crate::model::{EventKind, Metadata, NamePattern, Secret, SecretId, Team};
use crate::{Engine, Error, ErrorKind, Result, store};

const MAX_SECRETS: usize = 1000;
const MAX_NAME: usize = 128;
const MAX_VALUE: usize = 16 << 10;
const MAX_HOSTS: usize = 64;
const ID_PREFIX: &str = "sec_";

/// What is absent stays as it is. Every change brings a value, so that nobody can send an old one somewhere new.
#[derive(Default)]
pub struct SecretChange {
    pub value: String,
    pub hosts: Option<Vec<NamePattern>>,
    pub metadata: Option<Metadata>,
    /// For a new secret.
    pub randomizes_placeholder: bool,
    /// Fails unless the secret exists already, or unless it does not.
    pub must_exist: Option<bool>,
}

impl std::fmt::Debug for SecretChange {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("SecretChange").field("hosts", &self.hosts).finish_non_exhaustive()
    }
}

/// What a sandbox holds in place of the team's secret of that name. It stays the same through every rotation.
pub fn placeholder(team: &Team, name: &str) -> String {
    let random = team.secrets.get(name).and_then(|secret| secret.random_placeholder.clone());
    random.unwrap_or_else(|| format!("hibernal_secret_{:.24}", blake3::hash(name.as_bytes()).to_hex()))
}

fn find<'a>(team: &'a Team, reference: &str) -> Result<&'a Secret> {
    let found = match reference.strip_prefix(ID_PREFIX) {
        Some(id) => team.secrets.values().find(|secret| secret.id.as_str() == id),
        None => team.secrets.get(&reference.to_ascii_lowercase()),
    };
    let missing =
        || format!("secret {reference:.200} was not found; \"hibernal secret ls\" lists those that exist");
    found.ok_or_else(|| Error::new(ErrorKind::NotFound, missing()))
}

fn check_name(name: &str) -> Result<()> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    require(is_plain && (1..=MAX_NAME).contains(&name.len()) && !name.starts_with(ID_PREFIX), || {
        format!(
            "a secret's name has up to {MAX_NAME} letters, digits, \"_\" and \"-\", and does not start with {ID_PREFIX}"
        )
    })
}

pub(crate) fn check_secret_value(value: &str) -> Result<()> {
    require((1..=MAX_VALUE).contains(&value.len()), || {
        format!("a secret's value has from 1 byte to {} KiB", MAX_VALUE >> 10)
    })?;
    require(!value.contains(char::is_control), || {
        "a secret's value goes into headers, so it cannot hold a line break or another control character"
            .into()
    })
}

impl SecretChange {
    fn check(&self) -> Result<()> {
        check_secret_value(&self.value)?;
        require(self.hosts.as_ref().is_none_or(|hosts| hosts.len() <= MAX_HOSTS), || {
            format!("a secret names at most {MAX_HOSTS} hosts")
        })?;
        self.metadata.iter().try_for_each(|metadata| check_metadata(metadata.iter()))
    }
}

impl Engine {
    /// By name, or by `sec_` and its id.
    pub fn secret(&self, caller: &Caller, reference: &str) -> Result<Secret> {
        find(&self.teams.get(&caller.team), reference).cloned()
    }

    /// The next request of every sandbox gets the new value, whether that sandbox is awake now or not.
    pub async fn set_secret(
        self: &Arc<Self>,
        caller: &Caller,
        reference: &str,
        change: SecretChange,
    ) -> Result<Secret> {
        caller.require(Right::Manage).and(change.check())?;
        self.saver
            .require_complete(format_args!("secret {reference:?}"))
            .and(self.saver.require_not_fenced())?;
        let (name, by) = (reference.to_ascii_lowercase(), caller.clone());
        let set = move |engine: &Engine, team: &mut Team| {
            let now = Timestamp::now();
            let mut secret = match (find(team, &name), change.must_exist) {
                (Ok(_), Some(false)) => {
                    return Err(Error::new(
                        ErrorKind::AlreadyExists,
                        format!("a secret is called {name:?} already"),
                    ));
                }
                (Ok(old), _) => old.clone(),
                (Err(missing), Some(true)) => return Err(missing),
                (Err(_), _) if team.secrets.len() >= MAX_SECRETS => {
                    return Err(Error::new(
                        ErrorKind::Exhausted,
                        format!("a team has at most {MAX_SECRETS} secrets"),
                    ));
                }
                (Err(_), _) => Secret {
                    id: check_name(&name).map(|()| SecretId::random())?,
                    name,
                    hosts: Vec::new(),
                    random_placeholder: change.randomizes_placeholder.then(crate::egress::random_placeholder),
                    sealed_value: String::new(),
                    version: 0,
                    metadata: Metadata::new(),
                    created_at: now,
                    changed_at: now,
                },
            };
            secret.sealed_value = engine.keys.seal(&secret.id, &change.value)?;
            secret.hosts = change.hosts.unwrap_or(secret.hosts);
            secret.metadata = change.metadata.unwrap_or(secret.metadata);
            (secret.version, secret.changed_at) = (secret.version + 1, now);
            let hosts: String = secret.hosts.iter().map(|host| format!(", for {host}")).collect();
            let event = by.did(
                EventKind::SecretSet,
                format_args!("{}, version {}{hosts}", secret.name, secret.version),
            );
            team.secrets.insert(secret.name.clone(), secret.clone());
            Ok((secret, vec![event]))
        };
        let secret = self.change_team(&caller.team, set).await?;
        if secret.version > 1 {
            self.await_store(store::of_team(&caller.team)).await?;
        }
        Ok(secret)
    }

    pub async fn remove_secret(self: &Arc<Self>, caller: &Caller, reference: &str) -> Result<()> {
        let name = caller.require(Right::Manage).and(self.secret(caller, reference))?.name;
        let event = caller.did(EventKind::SecretRemoved, &name);
        self.change_team(&caller.team, move |_, team| Ok((drop(team.secrets.remove(&name)), vec![event])))
            .await?;
        self.await_store(store::of_team(&caller.team)).await
    }
}
