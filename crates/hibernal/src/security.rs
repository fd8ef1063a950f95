//! Commands that contain a sandbox: egress rules, secrets, tokens and quarantine.

use std::io::{IsTerminal, Read};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use hibernal_api::wire::{Descendants, Network, NetworkChange, NewSecret, Secret};
use hibernal_engine::model::{Destination, NamePattern, Policy};
use reqwest::Method;

use crate::client::{self, Call, Client};
use crate::print::{self, Format};

/// The server says what is too long. This only keeps a wrong file from being read whole.
const MAX_INPUT: u64 = 1 << 20;

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Show or change where a sandbox may connect to, and which secrets it has
    Network {
        id: String,
        #[command(flatten)]
        egress: Egress,
        /// Drop every rule, so that all that is public is allowed
        #[arg(long, conflicts_with_all = ["allow", "deny"])]
        open: bool,
        /// Take every secret away
        #[arg(long, conflicts_with = "secret")]
        no_secrets: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Manage the values that go into sandboxes' HTTPS requests, and never into sandboxes
    #[command(subcommand)]
    Secret(SecretCommand),
    /// End sandboxes' tokens, signed URLs and links
    Rotate {
        #[arg(value_name = "ID", required = true)]
        ids: Vec<String>,
    },
    /// Cut a sandbox off, freeze it, end its tokens, keep a snapshot, and list what descends from it
    Quarantine {
        id: String,
        #[command(flatten)]
        format: Format,
    },
    /// End a sandbox's quarantine
    Release { id: String },
}

#[derive(Debug, Args)]
pub(crate) struct Egress {
    /// Allow only these: addresses, CIDR ranges, names or *.names, each perhaps with :PORT or :FIRST-LAST
    #[arg(long, value_name = "RULE,...", value_delimiter = ',')]
    allow: Vec<Destination>,
    /// Deny these, even if they are allowed; '*' is everything
    #[arg(long, value_name = "RULE,...", value_delimiter = ',')]
    deny: Vec<Destination>,
    /// Put a secret's placeholder in a variable, by default its name in capitals; may be repeated
    #[arg(long, value_name = "[VARIABLE=]NAME")]
    secret: Vec<String>,
}

impl Egress {
    pub(crate) fn request(self) -> NetworkChange {
        let pair = |text: &String| match text.split_once('=') {
            Some((variable, name)) => (variable.into(), name.into()),
            None => (text.to_uppercase().replace('-', "_"), text.clone()),
        };
        let given = |rules: Vec<_>| Some(rules).filter(|rules| !rules.is_empty());
        let secrets = (!self.secret.is_empty()).then(|| self.secret.iter().map(pair).collect());
        NetworkChange {
            allow: given(self.allow),
            deny: given(self.deny),
            secrets,
            ..NetworkChange::default()
        }
    }
}

#[derive(Debug, Subcommand)]
pub(crate) enum SecretCommand {
    /// Create or rotate a secret, with the value from standard input, and print its placeholder
    Set {
        name: String,
        /// The names or *.names to which it may be sent [default: those that it has]
        #[arg(long, value_name = "HOST,...", value_delimiter = ',')]
        host: Vec<NamePattern>,
    },
    /// List secrets, without their values
    Ls(Format),
    /// Remove secrets
    Rm {
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
    },
}

fn listed<T: ToString>(items: impl IntoIterator<Item = T>) -> Option<String> {
    Some(items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", "))
        .filter(|text| !text.is_empty())
}

fn network_facts(network: &Network) -> Vec<(&'static str, Option<String>)> {
    vec![
        (
            "policy",
            Some(Policy { rules: network.rules.clone(), allows_rest: network.allows_rest }.to_string()),
        ),
        ("secrets", listed(network.secrets.iter().map(|(variable, name)| format!("{variable}={name}")))),
        ("header rules", listed(&network.header_hosts)),
        ("proxy", network.proxy.clone()),
    ]
}

fn descendant_rows(found: &Descendants) -> Vec<Vec<String>> {
    let review = found.quarantine.as_ref().and_then(|quarantine| quarantine.snapshot.as_ref());
    let row = |kind: &str, id: &String, name: &Option<String>, note: &str| {
        vec![kind.into(), id.clone(), name.clone().unwrap_or_else(|| "-".into()), note.into()]
    };
    let snapshots = found
        .snapshots
        .iter()
        .map(|it| row("snapshot", &it.id, &it.name, if Some(&it.id) == review { "for review" } else { "" }));
    snapshots.chain(found.sandboxes.iter().map(|it| row("sandbox", &it.id, &it.name, &it.state))).collect()
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Network { id, egress, open, no_secrets, format } => {
                let (path, mut change) = (["sandboxes", &id, "network"], egress.request());
                change.allow = change.allow.or(open.then(Vec::new));
                change.secrets = change.secrets.or(no_secrets.then(Default::default));
                let request = match (&change.allow, &change.deny, &change.secrets) {
                    (None, None, None) => client.get(&path),
                    _ => client.request(Method::PATCH, &path).json(&change),
                };
                format.show_facts(&request.fetch().await?, network_facts)
            }
            Self::Secret(command) => command.run(client).await,
            Self::Rotate { ids } => client::each(&ids, |id| client.post(&["sandboxes", id, "rotate"])).await,
            Self::Quarantine { id, format } => {
                let found =
                    print::patiently(&id, client.put(&["sandboxes", &id, "quarantine"]).fetch()).await?;
                format.show(&found, &["KIND", "ID", "NAME", "NOTE"], descendant_rows)
            }
            Self::Release { id } => client.delete(&["sandboxes", &id, "quarantine"]).call().await.map(drop),
        }
    }
}

/// It is no argument, since every user of the machine can read those.
fn read_value() -> Result<String> {
    ensure!(
        !std::io::stdin().is_terminal(),
        "give the value on standard input, as in: hibernal secret set NAME < FILE"
    );
    let mut bytes = Vec::new();
    std::io::stdin().take(MAX_INPUT).read_to_end(&mut bytes)?;
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    Ok(text
        .context("the value is not UTF-8; save it in that encoding")?
        .trim_start_matches('\u{feff}')
        .trim()
        .into())
}

impl SecretCommand {
    async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Set { name, host } => {
                let new = NewSecret {
                    value: read_value()?,
                    hosts: (!host.is_empty()).then_some(host),
                    metadata: None,
                };
                let secret: Secret = client.put(&["secrets", &name]).json(&new).fetch().await?;
                if secret.hosts.is_empty() {
                    eprintln!("hibernal: it names no --host, so only a header rule can use it");
                }
                secret.placeholder.map_or(Ok(()), print::line)
            }
            Self::Ls(format) => {
                let row = |it: &Secret| {
                    let hosts = listed(&it.hosts).unwrap_or_else(|| "-".into());
                    vec![it.name.clone(), hosts, it.version.to_string(), print::time(it.changed_at)]
                };
                let secrets: Vec<Secret> = client.get(&["secrets"]).fetch().await?;
                format.show(&secrets, &["NAME", "HOSTS", "VERSION", "CHANGED"], |all| {
                    all.iter().map(row).collect()
                })
            }
            Self::Rm { names } => client::each(&names, |name| client.delete(&["secrets", name])).await,
        }
    }
}
