//! Messages about a sandbox's outward traffic, secrets and quarantine.

use std::collections::BTreeMap;

use hibernal_engine::model::{self, Destination, NamePattern, Policy, ProxyTls, SocksProxy};
use hibernal_engine::{EgressChange, HeaderRules};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Sandbox, Snapshot};

/// What is absent stays as it is. `allow` and `deny` are one policy, so to give either replaces both.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NetworkChange {
    /// With any, all else is denied. Each is `HOST[:PORT[-PORT]]`, where a host is an address, a CIDR range, a name,
    /// `*.` and a name, or `*`.
    #[schema(value_type = Option<Vec<String>>)]
    pub allow: Option<Vec<Destination>>,
    /// These win over `allow`. `*` cuts the sandbox off, DNS included.
    #[schema(value_type = Option<Vec<String>>)]
    pub deny: Option<Vec<Destination>>,
    /// For each variable, the secret whose placeholder it holds.
    pub secrets: Option<BTreeMap<String, String>>,
    /// For each name or wildcard, the headers that HTTPS requests to it get. A value may hold `${e2b.secrets.NAME}`.
    #[schema(value_type = Option<BTreeMap<String, BTreeMap<String, String>>>)]
    pub headers: Option<HeaderRules>,
    pub proxy: Option<Proxy>,
}

impl std::fmt::Debug for NetworkChange {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("NetworkChange")
            .field("allow", &self.allow)
            .field("deny", &self.deny)
            .finish_non_exhaustive()
    }
}

/// A SOCKS5 proxy through which all allowed TCP goes. All else is then denied.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Proxy {
    /// `HOST:PORT`, or empty for none.
    pub address: String,
    pub username: Option<String>,
    pub password: Option<String>,
    /// Whether the proxy itself is reached by TLS.
    pub tls: bool,
    pub tls_server_name: Option<String>,
    /// In PEM, in place of the system's.
    pub tls_authorities: Option<String>,
}

impl From<NetworkChange> for EgressChange {
    fn from(NetworkChange { allow, deny, secrets, headers, proxy }: NetworkChange) -> Self {
        let is_given = allow.is_some() || deny.is_some();
        let proxy_of = |Proxy { address, username, password, tls, tls_server_name, tls_authorities }| {
            let is_secure = tls || tls_server_name.is_some() || tls_authorities.is_some();
            let tls =
                is_secure.then_some(ProxyTls { server_name: tls_server_name, authorities: tls_authorities });
            (!address.is_empty()).then_some((SocksProxy { address, username, tls }, password))
        };
        Self {
            vault: None,
            policy: is_given.then(|| Policy::of_lists(allow.unwrap_or_default(), deny.unwrap_or_default())),
            resolvers: None,
            secrets,
            headers,
            proxy: proxy.map(proxy_of),
        }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Network {
    /// Each is `{"allow": DESTINATION}` or `{"deny": DESTINATION}`. The first that matches decides.
    #[schema(value_type = Vec<BTreeMap<String, String>>)]
    pub rules: Vec<model::Rule>,
    /// Whether what no rule matches is allowed.
    pub allows_rest: bool,
    /// For each variable, the secret whose placeholder it holds.
    pub secrets: BTreeMap<String, String>,
    /// The hosts that have header rules.
    #[schema(value_type = Vec<String>)]
    pub header_hosts: Vec<NamePattern>,
    /// The address of the sandbox's proxy.
    pub proxy: Option<String>,
}

impl Network {
    pub(crate) fn of(sandbox: &hibernal_engine::Sandbox) -> Self {
        let model::Egress { policy, secrets, proxy, .. } = sandbox.record().egress.clone();
        Self {
            rules: policy.rules,
            allows_rest: policy.allows_rest,
            secrets,
            header_hosts: sandbox.header_rules().into_keys().collect(),
            proxy: proxy.map(|proxy| proxy.address),
        }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSecret {
    /// Up to 16 KiB, on one line. It is never shown again.
    pub value: String,
    /// The names or wildcards to which it may be sent. If absent, they stay as they are.
    #[schema(value_type = Option<Vec<String>>)]
    pub hosts: Option<Vec<NamePattern>>,
    pub metadata: Option<BTreeMap<String, String>>,
}

impl std::fmt::Debug for NewSecret {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("NewSecret").field("hosts", &self.hosts).finish_non_exhaustive()
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Secret {
    pub name: String,
    #[schema(value_type = Vec<String>)]
    pub hosts: Vec<NamePattern>,
    /// What sandboxes hold in its place. Null for a random one, which only E2B's API shows.
    pub placeholder: Option<String>,
    /// Rises with each new value.
    pub version: u64,
    pub metadata: BTreeMap<String, String>,
    pub created_at: Timestamp,
    pub changed_at: Timestamp,
}

impl Secret {
    pub(crate) fn of(team: &model::Team, secret: model::Secret) -> Self {
        let model::Secret {
            name, hosts, random_placeholder, version, metadata, created_at, changed_at, ..
        } = secret;
        let placeholder = random_placeholder.is_none().then(|| hibernal_engine::placeholder(team, &name));
        Self { name, hosts, placeholder, version, metadata, created_at, changed_at }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Quarantine {
    pub at: Timestamp,
    /// For review. A sandbox that is made from it has no network, and cannot write to its mounts.
    pub snapshot: Option<String>,
}

/// What may carry the same files or processes as a sandbox, at any remove.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Descendants {
    /// Set while the sandbox itself is in quarantine.
    pub quarantine: Option<Quarantine>,
    pub sandboxes: Vec<Sandbox>,
    pub snapshots: Vec<Snapshot>,
}

impl From<model::Quarantine> for Quarantine {
    fn from(model::Quarantine { at, snapshot }: model::Quarantine) -> Self {
        Self { at, snapshot: snapshot.map(|id| id.to_string()) }
    }
}
