//! Who is asking, and what they may do.
//!
//! A token is the id of the key that obtained it, and a MAC of that key and of what the token is for. So none is
//! stored, and each ends with its key.

use std::sync::Arc;
use std::time::{Duration, Instant};

use constant_time_eq::constant_time_eq;
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::keys::hash;
use crate::model::{self, ApiKey, KeyId, Role, TeamId};
use crate::{Engine, Error, ErrorKind, Result};

const MAC_DIGITS: usize = 64;

/// Each includes those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Right {
    /// Records, and no contents.
    Look,
    /// Commands, files and ports, and pausing and resuming.
    Use,
    /// Making, changing and removing.
    Manage,
    /// A team's keys and settings.
    Administer,
    /// Teams, quotas and the store. The administrators of the default team have it.
    Operate,
}

/// Whoever holds a valid key, or a token that was obtained with one.
#[derive(Debug, Clone)]
pub struct Caller {
    pub team: TeamId,
    /// As events show it.
    pub name: String,
    pub(crate) key: Arc<ApiKey>,
    revoked: CancellationToken,
}

/// The end of a credential, which also ends the streams that were opened with it.
#[derive(Debug, Clone, Default)]
pub struct Lapse {
    pub(crate) causes: Vec<CancellationToken>,
    pub(crate) at: Option<Timestamp>,
}

impl Lapse {
    pub async fn happened(self) {
        let left = self.at.map(|at| at.duration_since(Timestamp::now()).try_into().unwrap_or_default());
        let mut waits: Vec<futures_util::future::BoxFuture<'_, ()>> = vec![Box::pin(std::future::pending())];
        waits.extend(left.map(|left| Box::pin(tokio::time::sleep(left)) as _));
        waits.extend(self.causes.iter().map(|cause| Box::pin(cause.cancelled()) as _));
        futures_util::future::select_all(waits).await;
    }
}

impl Caller {
    pub(super) fn new(team: &TeamId, key: &ApiKey, before: Option<Self>) -> Self {
        let revoked = before.map(|before| before.revoked).filter(|it| !it.is_cancelled()).unwrap_or_default();
        if key.revoked_at.is_some() {
            revoked.cancel();
        }
        Self { team: team.clone(), name: format!("key {}", key.name), key: key.clone().into(), revoked }
    }

    /// The most that it may do, to whatever it can see.
    pub fn right(&self) -> Right {
        match self.key.role {
            Role::ReadOnly => Right::Look,
            Role::Sandbox(_) => Right::Use,
            Role::Member => Right::Manage,
            Role::Admin if self.team == TeamId::default() => Right::Operate,
            Role::Admin => Right::Administer,
        }
    }

    pub(crate) fn sees(&self, sandbox: &model::Sandbox) -> bool {
        sandbox.team == self.team && !matches!(&self.key.role, Role::Sandbox(own) if *own != sandbox.id)
    }

    /// Takes out what is not for this caller to see.
    pub(crate) fn redact(&self, record: &mut model::Sandbox) {
        if self.right() < Right::Use {
            record.recovery.iter_mut().flat_map(|it| &mut it.save).for_each(|save| save.commands.clear());
            record.services.values_mut().for_each(|service| service.argv.truncate(1));
        }
    }

    /// For anything but a single sandbox.
    pub fn require(&self, right: Right) -> Result<()> {
        match &self.key.role {
            Role::Sandbox(own) => {
                Err(Error::new(ErrorKind::Forbidden, format!("this key is for sandbox {own} alone")))
            }
            _ => self.require_on_sandbox(right),
        }
    }

    pub(crate) fn require_on_sandbox(&self, right: Right) -> Result<()> {
        let needed = match right {
            _ if self.right() >= right => return Ok(()),
            Right::Look | Right::Use => "a key that is not read-only",
            Right::Manage => "a member's key",
            Right::Administer => "an admin key",
            Right::Operate => "an admin key of the default team",
        };
        Err(Error::new(ErrorKind::Forbidden, format!("this needs {needed}")))
    }

    pub fn lapse(&self) -> Lapse {
        Lapse { causes: vec![self.revoked.clone()], at: self.key.expires_at }
    }
}

impl Engine {
    fn holder_of(&self, key: &str) -> Option<Caller> {
        let hash = hash(key);
        let found = self.teams.callers.read().get(&KeyId::of_hash(&hash)).cloned();
        found.filter(|caller| constant_time_eq(caller.key.hash.as_bytes(), hash.as_bytes()))
    }

    fn issuer_of(&self, token: &str) -> Option<Caller> {
        let id = token.get(..token.len().checked_sub(MAC_DIGITS)?)?.parse().ok()?;
        self.teams.callers.read().get(&id).cloned()
    }

    pub fn authenticate(&self, key: &str) -> Option<Caller> {
        self.holder_of(key).filter(|caller| caller.key.is_valid())
    }

    /// Whether it is a key or a token of this server, valid or not.
    pub fn is_credential(&self, text: &str) -> bool {
        self.holder_of(text).or_else(|| self.issuer_of(text)).is_some()
    }

    /// `None` for a caller who may only look.
    pub(crate) fn issue(&self, caller: &Caller, purpose: &str) -> Option<String> {
        let mac = || self.keys.derive(&format!("token {} {purpose}", caller.key.hash));
        (caller.right() >= Right::Use).then(|| format!("{}{}", caller.key.id, mac()))
    }

    pub(crate) fn redeem(&self, token: &str, purpose: &str) -> Option<Caller> {
        let caller = self.issuer_of(token).filter(|caller| caller.key.is_valid())?;
        constant_time_eq(self.issue(&caller, purpose)?.as_bytes(), token.as_bytes()).then_some(caller)
    }

    /// Everybody who has a valid key.
    pub(crate) fn callers(&self) -> Vec<Caller> {
        self.teams.callers.read().values().filter(|caller| caller.key.is_valid()).cloned().collect()
    }

    /// Counts a request. A team may make a second's worth at once.
    pub fn throttle(&self, caller: &Caller) -> Result<()> {
        const SECOND: Duration = Duration::from_secs(1);
        let Some(rate) = self.teams.get(&caller.team).quota.requests_per_second else { return Ok(()) };
        let (mut all, now) = (self.teams.rested_at.lock(), Instant::now());
        let rested_at = all.entry(caller.team.clone()).or_insert(now);
        let next = now.max(*rested_at) + SECOND.div_f64(rate.max(1) as f64);
        if next - now > SECOND {
            let message = format!("team {} may make {rate} requests a second; try again in one", caller.team);
            return Err(Error::new(ErrorKind::RateLimited, message));
        }
        *rested_at = next;
        Ok(())
    }
}
