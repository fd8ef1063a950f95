//! The rules on the host: a table of Hibernal's own, and a way through other firewalls' forward chains.

use std::fs;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tokio::task::spawn_blocking;

use crate::nft::{self, Chain, Changes};

const TABLE_PREFIX: &str = "hibernal_";
/// Where Docker wants other programs' rules, as it puts its own first in the forward chain.
const DOCKER_USER: &str = "DOCKER-USER";
/// Legacy iptables announces no changes.
const RECHECK: Duration = Duration::from_secs(30);
/// On a host whose rules change all the time, checks stay this far apart.
const REST: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(crate) struct Firewall {
    /// The name of the table, and the comment on the rules in other tables.
    tag: String,
    link: String,
}

impl Firewall {
    pub(crate) fn new(owner: &str, link: &str) -> Self {
        Self { tag: format!("{TABLE_PREFIX}{owner}"), link: link.into() }
    }

    pub(crate) async fn install(self: &Arc<Self>) -> Result<()> {
        let this = self.clone();
        spawn_blocking(move || nft::apply(&this.table()).and_then(|()| this.repair())).await?
    }

    /// Puts the rules back when a firewall is started or reloaded.
    pub(crate) async fn keep(self: Arc<Self>, changes: Changes) {
        loop {
            drop(tokio::time::timeout(RECHECK, changes.next()).await);
            let this = self.clone();
            if let Ok(Err(error)) = spawn_blocking(move || this.repair()).await {
                tracing::warn!("cannot repair the host's firewall: {error:#}");
            }
            tokio::time::sleep(REST).await;
        }
    }

    pub(crate) async fn remove(self: &Arc<Self>) -> Result<()> {
        let this = self.clone();
        spawn_blocking(move || {
            for chain in nft::chains()?.iter().filter(|chain| is_forward(chain) || chain.name == DOCKER_USER) {
                let delete = |handle| {
                    json!({"delete": {"rule":
                        {"family": chain.family, "table": chain.table, "chain": chain.name, "handle": handle}}})
                };
                nft::apply_json(this.our_rules(chain)?.into_iter().map(delete).collect())?;
            }
            for (chain, direction) in legacy_chains().iter().flat_map(|chain| [(chain, "-i"), (chain, "-o")]) {
                this.legacy("--delete", chain, direction)?;
            }
            nft::apply(&format!("table inet {0}; delete table inet {0}", this.tag))
        })
        .await?
    }

    fn table(&self) -> String {
        let Self { tag, link } = self;
        format!(
            r#"table inet {tag}; delete table inet {tag}
            table inet {tag} {{
                chain input {{
                    type filter hook input priority -10;
                    iifname "{link}" goto refuse
                }}
                chain forward {{
                    type filter hook forward priority -10;
                    # A port that the host publishes for a container is the host's too.
                    iifname "{link}" ct status dnat goto refuse
                    iifname "{link}" tcp flags syn tcp option maxseg size set rt mtu
                    oifname "{link}" ct state {{ new, invalid, untracked }} drop
                }}
                chain refuse {{
                    meta l4proto tcp reject with tcp reset
                    reject with icmpx type admin-prohibited
                }}
                chain translate {{
                    type nat hook postrouting priority srcnat;
                    iifname "{link}" masquerade
                }}
            }}"#
        )
    }

    /// Changes nothing where all is in place, since a change would set off another check.
    fn repair(&self) -> Result<()> {
        let chains = nft::chains()?;
        if !chains.iter().any(|chain| chain.table == self.tag) {
            nft::apply(&self.table())?;
        }
        let forwarding = "/proc/sys/net/ipv4/ip_forward";
        if fs::read_to_string(forwarding)?.trim() == "0" {
            fs::write(forwarding, "1").context("cannot turn on forwarding")?;
        }
        // A packet has to pass every table's forward chain; an accept in one does not help in another.
        for forward in chains.iter().filter(|chain| is_forward(chain)) {
            let is_docker = |chain: &&Chain| {
                (&chain.family, &chain.table, &*chain.name) == (&forward.family, &forward.table, DOCKER_USER)
            };
            let chain = chains.iter().find(is_docker).unwrap_or(forward);
            if let Err(error) = self.open(chain) {
                tracing::warn!("allow forwarding for link {} in table {}: {error:#}", self.link, chain.table);
            }
        }
        if let Some(chain) = legacy_chains().first() {
            for direction in ["-i", "-o"] {
                let open =
                    self.legacy("--check", chain, direction)? || self.legacy("--insert", chain, direction)?;
                ensure!(open, "cannot add a rule to {chain} with iptables-legacy");
            }
        }
        Ok(())
    }

    /// These rules are plain enough for iptables to go on reading a table that it manages.
    fn open(&self, chain: &Chain) -> Result<()> {
        if !self.our_rules(chain)?.is_empty() {
            return Ok(());
        }
        let accept = |side| {
            json!({"insert": {"rule": {
                "family": chain.family, "table": chain.table, "chain": chain.name, "comment": self.tag,
                "expr": [{"match": {"op": "==", "left": {"meta": {"key": side}}, "right": self.link}}, {"accept": null}],
            }}})
        };
        nft::apply_json(vec![accept("iifname"), accept("oifname")])
    }

    /// `iptables-restore` rewrites a comment in a form that nft does not show, so they are known by the link.
    fn our_rules(&self, chain: &Chain) -> Result<Vec<u64>> {
        let ours = |rule: &nft::Rule| rule.accepts_link(&self.link);
        Ok(nft::rules(chain)?.into_iter().filter(ours).map(|rule| rule.handle).collect())
    }

    fn legacy(&self, action: &str, chain: &str, direction: &str) -> Result<bool> {
        let rule = [direction, &self.link, "-m", "comment", "--comment", &self.tag, "-j", "ACCEPT"];
        let output = Command::new("iptables-legacy").args(["--wait", action, chain]).args(rule).output();
        Ok(output.context("cannot run iptables-legacy, whose rules this host uses")?.status.success())
    }
}

fn is_forward(chain: &Chain) -> bool {
    matches!(&*chain.family, "ip" | "inet")
        && (chain.hook.as_deref(), chain.kind.as_deref()) == (Some("forward"), Some("filter"))
        && !chain.table.starts_with(TABLE_PREFIX)
}

/// The chains of legacy iptables that may hold the rules, the best first.
fn legacy_chains() -> Vec<&'static str> {
    let tables = fs::read_to_string("/proc/thread-self/net/ip_tables_names").unwrap_or_default();
    let exists = |chain: &&str| {
        let listed = Command::new("iptables-legacy").args(["--wait", "--list-rules", chain]).output();
        listed.is_ok_and(|output| output.status.success())
    };
    match tables.lines().any(|table| table == "filter") {
        true => [DOCKER_USER, "FORWARD"].into_iter().filter(exists).collect(),
        false => Vec::new(),
    }
}
