//! Policies in the kernel.
//!
//! A link's group picks a chain, which marks every packet that the sandbox sends. Sandboxes whose policies come to the
//! same chain share it, so most starts and changes load no rule. The table outlives the server, and a link whose group
//! has no chain is closed.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Result;
use hibernal_catalog::model::{Hosts, Policy};
use parking_lot::Mutex;

use crate::namespace::Namespace;
use crate::{Bounds, GATEWAY, Rules, nft, proxy};

/// The marks. A packet that has neither is denied.
pub(crate) const PASS: u32 = 1;
pub(crate) const TO_PROXY: u32 = 2;
const TABLE: &str = "policies";
const KEPT: usize = 256;
/// The sandbox's policy, the operator's, and the way out.
const STAGES: [&str; 3] = ["own", "ceiling", "exit"];
/// Stands for the chain of the next stage.
const NEXT: &str = "goto NEXT";

/// The rules of each stage.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Text([String; 3]);

/// It stays in the kernel for at least as long as somebody holds it.
#[derive(Debug)]
pub(crate) struct Chain {
    pub(crate) group: u32,
}

#[derive(Debug)]
pub(crate) struct Chains {
    router: Namespace,
    loaded: Mutex<HashMap<Text, Arc<Chain>>>,
    /// Locked while the table is changed.
    next_group: tokio::sync::Mutex<u32>,
}

impl Text {
    pub(crate) fn of(rules: &Rules, bounds: &Bounds) -> Self {
        let mut exit = String::new();
        if rules.upstream.is_some() || bounds.upstream.is_some() {
            exit += &format!("meta l4proto tcp meta mark set {TO_PROXY}\n");
        } else {
            if rules.injector.is_some() {
                exit += &format!("tcp dport {} meta mark set {TO_PROXY} accept\n", proxy::HTTPS);
            }
            exit += &format!("meta mark set {PASS}\n");
        }
        Self([stage(&rules.policy), stage(&bounds.ceiling), exit])
    }
}

/// No text of a tenant's gets here, only numbers. `accept` ends the judging, with the mark that the packet has.
fn stage(policy: &Policy) -> String {
    let (mut lines, mut rules) = (Vec::new(), policy.rules.clone());
    // Among rules with one verdict the order is free, so the kernel keeps what it can decide from the proxy.
    for alike in rules.chunk_by_mut(|one, next| one.allows() == next.allows()) {
        alike.sort_by_key(|rule| matches!(rule.destination().hosts, Hosts::Names(_)));
    }
    for rule in &rules {
        let to = rule.destination();
        let (first, last) = (to.ports.start(), to.ports.end());
        let ports = match (to.has_all_ports(), first == last) {
            (true, _) => String::new(),
            (false, true) => format!("meta l4proto {{ tcp, udp }} th dport {first}"),
            (false, false) => format!("meta l4proto {{ tcp, udp }} th dport {first}-{last}"),
        };
        let verdict = if rule.allows() { NEXT } else { "accept" };
        lines.push(match &to.hosts {
            Hosts::All => format!("{ports} {verdict}\n"),
            Hosts::Range(range) if range.addr().is_ipv4() => {
                format!("ip daddr {} {ports} {verdict}\n", range.trunc())
            }
            Hosts::Address(address) if address.is_ipv4() => format!("ip daddr {address} {ports} {verdict}\n"),
            Hosts::Range(_) | Hosts::Address(_) => continue,
            Hosts::Names(_) if first == last => {
                format!("tcp dport {first} meta mark set {TO_PROXY} accept\n")
            }
            Hosts::Names(_) => format!("tcp dport {first}-{last} meta mark set {TO_PROXY} accept\n"),
        });
    }
    lines.dedup();
    lines.concat() + if policy.allows_rest { NEXT } else { "accept" }
}

fn removal(group: u32) -> String {
    let chains = STAGES.map(|stage| format!("delete chain ip {TABLE} {stage}_{group}\n")).concat();
    format!("delete element ip {TABLE} groups {{ {group} }}\n{chains}")
}

impl Chains {
    /// The chains of the groups that are `in_use` go on applying until their links are adopted.
    pub(crate) async fn open(router: Namespace, in_use: BTreeSet<u32>) -> Result<Self> {
        let set_up = move || {
            let own = nft::chains()?.into_iter().filter(|chain| chain.table == TABLE);
            let found: BTreeSet<u32> =
                own.filter_map(|chain| chain.name.strip_prefix("own_")?.parse().ok()).collect();
            let unused: String = found.difference(&in_use).copied().map(removal).collect();
            nft::apply(&format!(
                r#"table ip {TABLE} {{
                    map groups {{ type devgroup: verdict; }}
                    chain judge {{ type filter hook prerouting priority -150; }}
                }}
                flush chain ip {TABLE} judge
                add rule ip {TABLE} judge ip daddr != {GATEWAY} iifgroup vmap @groups
                {unused}"#
            ))?;
            Ok(found.union(&in_use).max().map_or(1, |last| last + 1))
        };
        Ok(Self { next_group: router.run(set_up).await?.into(), router, loaded: Mutex::default() })
    }

    pub(crate) async fn obtain(&self, text: Text) -> Result<Arc<Chain>> {
        let known = || self.loaded.lock().get(&text).cloned();
        if let Some(chain) = known() {
            return Ok(chain);
        }
        let mut next_group = self.next_group.lock().await;
        if let Some(chain) = known() {
            return Ok(chain);
        }
        let (group, mut script) = (*next_group, self.forget_unused());
        *next_group += 1;
        let mut next = String::new();
        for (stage, rules) in STAGES.iter().zip(&text.0).rev() {
            script += &format!(
                "table ip {TABLE} {{ chain {stage}_{group} {{\n{}\n}}; }}\n",
                rules.replace(NEXT, &next)
            );
            next = format!("goto {stage}_{group}");
        }
        script += &format!("add element ip {TABLE} groups {{ {group}: {next} }}");
        self.router.run(move || nft::apply(&script)).await?;
        Ok(self.loaded.lock().entry(text).or_insert(Chain { group }.into()).clone())
    }

    /// Returns the script that deletes them.
    fn forget_unused(&self) -> String {
        let mut loaded = self.loaded.lock();
        let is_full = loaded.len() >= KEPT;
        let unused = loaded.extract_if(|_, chain| is_full && Arc::strong_count(chain) == 1);
        unused.map(|(_, chain)| removal(chain.group)).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use hibernal_catalog::model::{Destination, Rule};
    use ipnet::Ipv4Net;

    use super::*;

    /// What the kernel makes of a TCP packet: true or false, or `None` where it leaves that to the proxy.
    fn judge(stage: &str, address: Ipv4Addr, port: u16) -> Option<bool> {
        'rules: for rule in stage.lines() {
            let rule = rule.replace("meta l4proto { tcp, udp } th", "tcp");
            let mut words = &rule.split_whitespace().collect::<Vec<_>>()[..];
            loop {
                let matches;
                (matches, words) = match words {
                    ["ip", "daddr", to, rest @ ..] => {
                        let range =
                            to.parse().unwrap_or_else(|_| Ipv4Net::from(to.parse::<Ipv4Addr>().unwrap()));
                        (range.contains(&address), rest)
                    }
                    ["tcp", "dport", ports, rest @ ..] => {
                        let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
                        ((first.parse::<u16>().unwrap()..=last.parse().unwrap()).contains(&port), rest)
                    }
                    ["goto", "NEXT"] => return Some(true),
                    ["accept"] => return Some(false),
                    ["meta", "mark", "set", "2", "accept"] => return None,
                    _ => panic!("a tenant's text has reached the kernel: {rule}"),
                };
                if !matches {
                    continue 'rules;
                }
            }
        }
        panic!("the stage comes to no verdict")
    }

    /// Each line is a sign and a destination.
    fn compare(input: &[u8]) {
        let rule = |line: &str| {
            let to: Destination = line.get(1..)?.parse().ok()?;
            assert_eq!(to.to_string().parse().as_ref(), Ok(&to));
            Some(if line.starts_with('+') { Rule::Allow(to) } else { Rule::Deny(to) })
        };
        let rules = String::from_utf8_lossy(input).lines().take(8).filter_map(rule).collect();
        let policy = Policy { rules, allows_rest: input.len().is_multiple_of(2) };
        let text = stage(&policy);
        let names: Vec<_> =
            policy.names().map(|(pattern, _)| pattern.to_string().replace('*', "x")).collect();
        for to in policy.rules.iter().map(Rule::destination) {
            let address = to.to_string().split([':', '/']).next().and_then(|it| it.parse().ok());
            let address = address.unwrap_or(Ipv4Addr::new(203, 0, 113, 1));
            for port in
                [to.ports.start().saturating_sub(1), *to.ports.start(), to.ports.end().saturating_add(1)]
            {
                for name in names.iter().map(|name| Some(name.as_str())).chain([None]) {
                    let is_allowed = policy.allows(address, port, name);
                    assert!(
                        judge(&text, address, port).is_none_or(|verdict| verdict == is_allowed),
                        "{policy}"
                    );
                    assert!(!is_allowed || !policy.is_closed(), "{policy}");
                }
            }
        }
    }

    #[test]
    fn fuzz_egress_rules() {
        let seeds = [
            "-bad.a.test\n+*.a.test:443\n+203.0.113.0/24:80-90\n-*:25",
            "+10.1.2.3/8\n-[2001:db8::1]:80\n-10.1.2.3:22\n+a.test\n-0.0.0.0/0",
        ];
        hibernal_fuzz::check(&seeds.map(Into::into), compare);
    }
}
