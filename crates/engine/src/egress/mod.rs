//! From what a caller asks of a sandbox's outward traffic to the rules that the network enforces.

mod injection;
mod vault;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use hibernal_catalog::Change;
use hibernal_net::{Denial, Rules, Upstream};
use hibernal_protocol::Env;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

pub use self::injection::Places;
pub(crate) use self::injection::{Authorities, has_random_placeholder, random_placeholder};
use self::injection::{Injection, check_header, secret_called};
pub use self::vault::{Binding, BoundHeader, Credential, Substitution, Vault};
use crate::admission::{check_exec, require};
use crate::model::{
    self, Destination, Egress, Event, EventKind, NamePattern, Policy, Reason, Rule, SocksProxy, TeamId,
};
use crate::teams::placeholder;
use crate::{Engine, Error, Result};

const MAX_RULES: usize = 256;
const MAX_SECRETS: usize = 64;
const MAX_HEADERS: usize = 256;
const DNS: u16 = 53;

/// For each host, the headers that requests to it get. A value may name secrets as `${e2b.secrets.NAME}`.
pub type HeaderRules = BTreeMap<NamePattern, BTreeMap<String, String>>;

/// What is absent stays as it is.
#[derive(Clone, Default)]
pub struct EgressChange {
    pub policy: Option<Policy>,
    /// They go with the policy.
    pub resolvers: Option<Vec<Ipv4Addr>>,
    /// For each variable, the secret whose placeholder it holds.
    pub secrets: Option<BTreeMap<String, String>>,
    pub headers: Option<HeaderRules>,
    pub vault: Option<Option<Vault>>,
    /// With its password.
    pub proxy: Option<Option<(SocksProxy, Option<String>)>>,
}

impl std::fmt::Debug for EgressChange {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("EgressChange").field("policy", &self.policy).finish_non_exhaustive()
    }
}

/// What [`Egress::sealed`] holds. This is a stored format.
#[derive(Default, Serialize, Deserialize)]
struct Confidential {
    headers: HeaderRules,
    proxy_password: Option<String>,
    vault: Option<Vault>,
}

impl Confidential {
    fn intercepts(&self, egress: &Egress) -> bool {
        !egress.secrets.is_empty() || !self.headers.is_empty() || self.vault.is_some()
    }
}

impl Engine {
    /// After a recovery without the master key it is empty, as variables are.
    fn confidential(&self, team: &TeamId, egress: &Egress) -> Confidential {
        egress.sealed.as_ref().and_then(|sealed| self.keys.unseal(team, sealed).ok()).unwrap_or_default()
    }

    pub(crate) fn header_rules(&self, team: &TeamId, egress: &Egress) -> HeaderRules {
        self.confidential(team, egress).headers
    }

    pub(crate) fn vault(&self, team: &TeamId, egress: &Egress) -> Option<Vault> {
        self.confidential(team, egress).vault
    }

    /// Whether the server may open some of its HTTPS requests.
    pub(crate) fn intercepts(&self, team: &TeamId, egress: &Egress) -> bool {
        self.confidential(team, egress).intercepts(egress)
    }

    /// A worker gets whatever bounds of its parent its snapshot has none of its own for.
    pub(crate) fn inherit_egress(
        &self,
        team: &TeamId,
        own: &mut Egress,
        parent: &Egress,
        change: &mut EgressChange,
    ) {
        if *own == Egress::default() {
            own.clone_from(parent);
        }
        if own.policy == Policy::default() {
            (own.policy, own.resolvers) = (parent.policy.clone(), parent.resolvers.clone());
        }
        if let (None, Some(proxy)) = (&own.proxy, &parent.proxy) {
            change.proxy.get_or_insert(Some((proxy.clone(), self.confidential(team, parent).proxy_password)));
        }
    }

    /// Refuses the whole change if any part of it is unfit.
    pub(crate) async fn admit_egress(
        self: &Arc<Self>,
        team: &TeamId,
        mut egress: Egress,
        change: EgressChange,
    ) -> Result<Egress> {
        let mut hidden = self.confidential(team, &egress);
        if let Some(policy) = change.policy {
            require(policy.rules.len() + change.resolvers.as_ref().map_or(0, Vec::len) <= MAX_RULES, || {
                format!("a policy has at most {MAX_RULES} rules")
            })?;
            (egress.policy, egress.resolvers) = (policy, change.resolvers);
        }
        if let Some(secrets) = change.secrets {
            egress.secrets = self.admit_secrets(team, secrets)?;
        }
        if let Some(headers) = change.headers {
            require(
                headers.values().map(|of_host| of_host.len().max(1)).sum::<usize>() <= MAX_HEADERS,
                || format!("header rules set at most {MAX_HEADERS} headers"),
            )?;
            headers.values().flatten().try_for_each(|(name, value)| check_header(name, value))?;
            hidden.headers = headers;
        }
        if let Some(proxy) = change.proxy {
            let (proxy, password) = proxy.unzip();
            (egress.proxy, hidden.proxy_password) = (proxy, password.flatten());
        }
        if let Some(vault) = change.vault {
            hidden.vault = vault.iter().try_for_each(Vault::check).map(|()| vault)?;
        }
        let is_needed =
            !hidden.headers.is_empty() || hidden.proxy_password.is_some() || hidden.vault.is_some();
        egress.sealed = is_needed.then(|| self.keys.seal(team, &hidden)).transpose()?;
        if self.rules_of(team, &egress)?.injector.is_some() {
            self.authority_of(team).await?;
        }
        Ok(egress)
    }

    fn admit_secrets(&self, team: &TeamId, mut secrets: Env) -> Result<Env> {
        require(secrets.len() <= MAX_SECRETS, || format!("a sandbox has at most {MAX_SECRETS} secrets"))?;
        check_exec(&[], &secrets)?;
        let team = self.teams.get(team);
        for name in secrets.values_mut() {
            name.make_ascii_lowercase();
            let unfit = |problem| Error::invalid(format!("secret {name:?} {problem}"));
            let secret = team
                .secrets
                .get(name)
                .ok_or_else(|| unfit("was not found; \"hibernal secret set\" makes it"))?;
            if secret.hosts.is_empty() {
                return Err(unfit("names no host, so only a header rule can use it"));
            }
        }
        Ok(secrets)
    }

    /// A variable whose whole value is a placeholder asks for that secret, which is how any SDK can.
    pub(crate) fn take_placeholders(&self, team: &TeamId, env: &mut Env) -> Env {
        let (team, mut found) = (self.teams.get(team), Env::new());
        env.retain(|variable, value| {
            let secret = secret_called(&team, value).filter(|secret| !secret.hosts.is_empty());
            secret.map(|secret| found.insert(variable.clone(), secret.name.clone())).is_none()
        });
        found
    }

    pub(crate) fn placeholders(&self, record: &model::Sandbox) -> Env {
        let team = self.teams.get(&record.team);
        record
            .egress
            .secrets
            .iter()
            .map(|(variable, name)| (variable.clone(), placeholder(&team, name)))
            .collect()
    }

    pub(crate) fn rules(&self, record: &model::Sandbox) -> Result<Rules> {
        match record.quarantine {
            Some(_) => Ok(Rules::closed()),
            None => self.rules_of(&record.team, &record.egress),
        }
    }

    pub(crate) fn rules_of(&self, team: &TeamId, egress: &Egress) -> Result<Rules> {
        let (hidden, mut policy) = (self.confidential(team, egress), egress.policy.clone());
        let (intercepts, Confidential { headers, proxy_password, vault }) =
            (hidden.intercepts(egress), hidden);
        if policy.names().any(|(_, rule)| rule.allows()) {
            let allow =
                |address: &Ipv4Addr| Rule::Allow(Destination { ports: DNS..=DNS, ..(*address).into() });
            policy.rules.splice(..0, egress.resolvers.iter().flatten().map(allow));
        }
        let upstream = egress.proxy.as_ref().map(|proxy| Upstream::socks(proxy, proxy_password));
        let injection = intercepts.then(|| Injection {
            team: team.clone(),
            secrets: egress.secrets.values().cloned().collect(),
            headers,
            vault: vault.unwrap_or_default(),
            teams: self.teams.clone(),
            keys: self.keys.clone(),
            authorities: self.authorities.clone(),
        });
        let injector = injection.map(|injection| Arc::new(injection) as _);
        Ok(Rules { policy, upstream: upstream.transpose().map_err(Error::unfit)?, injector })
    }
}

/// Puts denials into the sandboxes' events.
pub(crate) async fn run(engine: Arc<Engine>, mut denials: mpsc::Receiver<Denial>) {
    while let Some(Denial { owner, detail }) =
        engine.stopping.run_until_cancelled(denials.recv()).await.flatten()
    {
        // Spares, builds and buckets have no events.
        let has_record = |id: &_| engine.registry.find(id).is_some_and(|cell| cell.live().is_some());
        if let Some(sandbox) = owner.parse().ok().filter(has_record) {
            let event = Event::now(EventKind::EgressDenied, Reason::Policy).about(detail);
            engine.catalog.defer(Change::AddEvent { sandbox, event }).await;
        }
    }
}
