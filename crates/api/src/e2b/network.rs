//! E2B's fields for a sandbox's outward traffic.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use hibernal_engine::model::{
    Destination, Hosts, NamePattern, Policy, ProxyTls, PublicPorts, Rule, SocksProxy,
};
use hibernal_engine::{EgressChange, Sandbox};
use serde::Deserialize;
use serde_json::{Value, json};

use super::describe::with;
use crate::refusal::{Refusal, Result};

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Egress {
    allow_out: Option<Vec<Destination>>,
    deny_out: Option<Vec<Destination>>,
    dns_servers: Option<Vec<Ipv4Addr>>,
    rules: Option<BTreeMap<NamePattern, Vec<HostRule>>>,
    egress_proxy: Option<Proxy>,
}

#[derive(Deserialize)]
struct HostRule {
    transform: Option<Transform>,
}

#[derive(Deserialize)]
struct Transform {
    headers: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct Proxy {
    address: String,
    username: Option<String>,
    password: Option<String>,
    tls: Option<Tls>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Tls {
    enabled: bool,
    server_name: Option<String>,
    ca_cert: Option<String>,
}

impl Egress {
    /// What is absent is left to be inherited.
    pub(super) fn translate(self, allows_internet: Option<bool>) -> Result<EgressChange> {
        let is_given = self.allow_out.is_some() || self.deny_out.is_some() || self.dns_servers.is_some();
        let (allowed, denied) = (self.allow_out.unwrap_or_default(), self.deny_out.unwrap_or_default());
        let is_name = |to: &Destination| matches!(to.hosts, Hosts::Names(_));
        if let Some(name) = denied.iter().find(|to| is_name(to)) {
            return Err(Refusal::invalid(format!(
                "denyOut takes addresses and CIDR ranges, and no domain such as {name}"
            )));
        }
        let denies_all =
            allows_internet == Some(false) || denied.iter().any(|to| to.to_string() == "0.0.0.0/0");
        if allowed.iter().any(is_name) && !denies_all {
            return Err(Refusal::invalid("domains in allowOut need ALL_TRAFFIC (0.0.0.0/0) in denyOut"));
        }
        let rules = allowed.into_iter().map(Rule::Allow).chain(denied.into_iter().map(Rule::Deny)).collect();
        let policy = Policy { rules, allows_rest: allows_internet != Some(false) };
        let headers_of = |(host, rules): (_, Vec<HostRule>)| {
            (host, rules.into_iter().filter_map(|rule| rule.transform?.headers).flatten().collect())
        };
        let proxy_of = |Proxy { address, username, password, tls }| {
            let tls = tls
                .filter(|tls| tls.enabled)
                .map(|tls| ProxyTls { server_name: tls.server_name, authorities: tls.ca_cert });
            Some((SocksProxy { address, username, tls }, password))
        };
        Ok(EgressChange {
            // The SDKs send `true` whether or not it was asked for, which must not open a snapshot's policy.
            policy: (is_given || allows_internet == Some(false)).then_some(policy),
            resolvers: self.dns_servers,
            secrets: None,
            vault: None,
            headers: self.rules.map(|rules| rules.into_iter().map(headers_of).collect()),
            proxy: self.egress_proxy.map(proxy_of),
        })
    }
}

/// It replaces all that it could have said.
#[derive(Deserialize)]
pub(super) struct Update {
    allow_internet_access: Option<bool>,
    #[serde(flatten)]
    egress: Egress,
}

impl Update {
    pub(super) fn translate(self) -> Result<EgressChange> {
        let mut change = self.egress.translate(self.allow_internet_access)?;
        change.policy.get_or_insert_default();
        change.headers.get_or_insert_default();
        change.proxy.get_or_insert_default();
        Ok(change)
    }
}

pub(super) fn describe(sandbox: &Sandbox) -> Value {
    let record = sandbox.record();
    let (ingress, egress) = (&record.ingress, &record.egress);
    let listed = |allows| {
        let rules = egress.policy.rules.iter().filter(|rule| rule.allows() == allows);
        Some(rules.map(Rule::destination).collect::<Vec<_>>()).filter(|list| !list.is_empty())
    };
    let rule = |(host, headers)| (host, json!([{ "transform": { "headers": headers } }]));
    let rules: BTreeMap<_, _> = sandbox.header_rules().into_iter().map(rule).collect();
    let proxy = egress.proxy.as_ref().map(|proxy| {
        let tls = proxy
            .tls
            .as_ref()
            .map(|tls| with(json!({ "enabled": true }), json!({ "serverName": tls.server_name })));
        with(json!({ "address": proxy.address }), json!({ "username": proxy.username, "tls": tls }))
    });
    let always = json!({
        "allowPublicTraffic": !matches!(ingress.public_ports, PublicPorts::Only(_)),
        "exposeLocalhostPorts": ingress.loopback_ports,
    });
    let optional = json!({
        "maskRequestHost": ingress.host_header,
        "httpsPorts": Some(&ingress.https_ports).filter(|ports| !ports.is_empty()),
        "allowOut": listed(true),
        "denyOut": listed(false),
        "dnsServers": egress.resolvers,
        "rules": Some(rules).filter(|rules| !rules.is_empty()),
        "egressProxy": proxy,
    });
    with(always, optional)
}
