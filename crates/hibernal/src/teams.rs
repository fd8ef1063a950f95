//! `hibernal team` and `hibernal key`.

use std::str::FromStr;

use anyhow::Result;
use clap::{Args, Subcommand, ValueEnum};
use hibernal_api::wire::{
    self, ApiKey, NewKey, NewTeam, Seconds, ServerStatus, Team, TeamQuota, TeamSettings, TimeLimits,
};
use hibernal_engine::model::Size;
use reqwest::Method;

use crate::client::{self, Call, Client};
use crate::lifecycle::seconds;
use crate::print::{self, Format};

#[derive(Debug, Subcommand)]
pub(crate) enum TeamCommand {
    /// Create a team and print its first admin key, which is never shown again
    Create {
        name: String,
        /// Give it a copy of one of the default team's templates; may be repeated
        #[arg(long, short, value_name = "NAME")]
        template: Vec<String>,
        #[command(flatten)]
        settings: Settings,
    },
    /// List teams, with what each uses of its quota
    Ls(Format),
    /// Describe a team [default: the key's]
    Info {
        name: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Change a team's quota, defaults and ceilings; each takes "off"
    Set {
        name: Option<String>,
        #[command(flatten)]
        settings: Settings,
    },
    /// List a team's administrative acts
    Events {
        name: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Remove a team that has no sandboxes, snapshots or volumes
    Rm { name: String },
}

/// A limit, or `off`.
#[derive(Debug, Clone, Copy)]
struct OrOff<T>(Option<T>);

fn or_off<T: FromStr<Err: ToString>>(text: &str) -> Result<OrOff<T>, String> {
    (text.trim() != "off")
        .then(|| text.trim().parse())
        .transpose()
        .map(OrOff)
        .map_err(|error: T::Err| error.to_string())
}

#[derive(Debug, Args)]
pub(crate) struct Settings {
    /// Quota of sandboxes that are not removed
    #[arg(long, value_name = "COUNT", value_parser = or_off::<u64>)]
    sandboxes: Option<OrOff<u64>>,
    /// Quota of sandboxes that run
    #[arg(long, value_name = "COUNT", value_parser = or_off::<u64>)]
    running: Option<OrOff<u64>>,
    /// Quota of the CPUs of those that run
    #[arg(long, value_name = "COUNT", value_parser = or_off::<u64>)]
    cpus: Option<OrOff<u64>>,
    /// Quota of the memory of those that run
    #[arg(long, value_name = "SIZE", value_parser = or_off::<Size>)]
    memory: Option<OrOff<Size>>,
    /// Quota of disks, volumes, memory images, snapshots and templates
    #[arg(long, value_name = "SIZE", value_parser = or_off::<Size>)]
    disk: Option<OrOff<Size>>,
    /// Requests a second
    #[arg(long, value_name = "COUNT", value_parser = or_off::<u64>)]
    rate: Option<OrOff<u64>>,
    /// The idle time of a sandbox that asks for none
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    default_idle: Option<Seconds>,
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    default_retention: Option<Seconds>,
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    default_max_age: Option<Seconds>,
    /// The longest idle time that a sandbox can have
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    ceiling_idle: Option<Seconds>,
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    ceiling_retention: Option<Seconds>,
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    ceiling_max_age: Option<Seconds>,
}

impl Settings {
    fn request(self) -> TeamSettings {
        let limits = |spans: [Option<Seconds>; 3]| {
            let [idle_seconds, retention_seconds, max_age_seconds] =
                spans.map(|span| span.map(|span| Some(span).filter(|span| !span.0.is_zero())));
            TimeLimits { idle_seconds, retention_seconds, max_age_seconds }
        };
        TeamSettings {
            quota: TeamQuota {
                sandboxes: self.sandboxes.map(|most| most.0),
                running: self.running.map(|most| most.0),
                cpus: self.cpus.map(|most| most.0),
                memory_bytes: self.memory.map(|most| most.0),
                disk_bytes: self.disk.map(|most| most.0),
                requests_per_second: self.rate.map(|most| most.0),
            },
            defaults: limits([self.default_idle, self.default_retention, self.default_max_age]),
            ceilings: limits([self.ceiling_idle, self.ceiling_retention, self.ceiling_max_age]),
        }
    }
}

const USES: [&str; 6] = ["team", "sandboxes", "running", "cpus", "memory", "disk"];

fn uses(Team { name, quota, usage, .. }: &Team) -> Vec<String> {
    fn of<T: std::fmt::Display>(used: T, most: wire::Limit<T>) -> String {
        most.flatten().map_or(used.to_string(), |most| format!("{used} of {most}"))
    }
    vec![
        name.clone(),
        of(usage.sandboxes, quota.sandboxes),
        of(usage.running, quota.running),
        of(usage.cpus, quota.cpus),
        of(usage.memory_bytes, quota.memory_bytes),
        of(usage.disk_bytes, quota.disk_bytes),
    ]
}

fn facts(team: &Team) -> Vec<(&'static str, Option<String>)> {
    let limits = |limits: TimeLimits| {
        let spans = [
            ("idle", limits.idle_seconds),
            ("retention", limits.retention_seconds),
            ("maximum age", limits.max_age_seconds),
        ];
        let set =
            spans.into_iter().filter_map(|(name, span)| Some(format!("{name} {}", print::duration(span??))));
        Some(set.collect::<Vec<_>>().join(", ")).filter(|text| !text.is_empty())
    };
    let rate = team.quota.requests_per_second.flatten().map(|rate| format!("{rate} requests a second"));
    let more = [("rate", rate), ("defaults", limits(team.defaults)), ("ceilings", limits(team.ceilings))];
    USES.into_iter().zip(uses(team).into_iter().map(Some)).chain(more).collect()
}

impl TeamCommand {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let or_own = async |name: Option<String>| match name {
            Some(name) => Ok(name),
            None => client.get(&["status"]).fetch().await.map(|status: ServerStatus| status.team),
        };
        match self {
            Self::Create { name, template, settings } => {
                let new = NewTeam { name, templates: template, settings: settings.request() };
                let team: Team =
                    print::patiently("Creating", client.post(&["teams"]).json(&new).fetch()).await?;
                print::line(team.key.unwrap_or_default())
            }
            Self::Ls(format) => {
                let (teams, heading): (Vec<Team>, _) =
                    (client.get(&["teams"]).fetch().await?, USES.map(str::to_uppercase));
                format.show(&teams, &heading.each_ref().map(String::as_str), |all| {
                    all.iter().map(uses).collect()
                })
            }
            Self::Info { name, format } => {
                format.show_facts(&client.get(&["teams", &or_own(name).await?]).fetch().await?, facts)
            }
            Self::Set { name, settings } => {
                let request = client.request(Method::PATCH, &["teams", &or_own(name).await?]);
                request.json(&settings.request()).call().await.map(drop)
            }
            Self::Events { name, format } => {
                crate::inspect::show_events(client, &["teams", &or_own(name).await?, "events"], 0, format)
                    .await
            }
            Self::Rm { name } => client.delete(&["teams", &name]).call().await.map(drop),
        }
    }
}

#[derive(Debug, Args)]
pub(crate) struct KeyCommand {
    /// For an admin of the default team, another team
    #[arg(long, global = true)]
    team: Option<String>,
    #[command(subcommand)]
    action: KeyAction,
}

#[derive(Debug, Subcommand)]
enum KeyAction {
    /// Create a key and print it; it is never shown again
    Create {
        /// Events and owners show it
        name: Option<String>,
        /// [default: member]
        #[arg(long, value_enum)]
        role: Option<Role>,
        /// Make it a key for the commands, files and ports of this sandbox alone
        #[arg(long, value_name = "ID", conflicts_with = "role", requires = "expires")]
        sandbox: Option<String>,
        /// How long it lasts, such as 2h
        #[arg(long, value_name = "DURATION", value_parser = seconds)]
        expires: Option<Seconds>,
    },
    /// List keys
    Ls(Format),
    /// Revoke keys, with their tokens, links and streams
    Revoke {
        /// Ids or names
        #[arg(value_name = "KEY", required = true)]
        keys: Vec<String>,
    },
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Role {
    /// Also manages the team's keys and settings
    Admin,
    /// Makes, uses and removes anything in the team
    Member,
    /// Sees records, and no contents or tokens
    ReadOnly,
}

fn key_row(key: &ApiKey) -> Vec<String> {
    let end = match (key.revoked_at, key.expires_at) {
        (Some(at), _) => format!("revoked at {}", print::time(at)),
        (None, at) => at.map_or("-".into(), print::time),
    };
    let role = format!("{} {}", print::words(&key.role), key.sandbox.as_deref().unwrap_or_default());
    vec![key.id.clone(), key.name.clone(), role, print::time(key.created_at), end]
}

impl KeyCommand {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let whose = [("team", &self.team)];
        match self.action {
            KeyAction::Create { name, role, sandbox, expires } => {
                let role = role.map(|role| match role {
                    Role::Admin => wire::Role::Admin,
                    Role::Member => wire::Role::Member,
                    Role::ReadOnly => wire::Role::ReadOnly,
                });
                let new = NewKey { name, role, sandbox, expires_after_seconds: expires, team: self.team };
                print::line(
                    client.post(&["keys"]).json(&new).fetch::<ApiKey>().await?.key.unwrap_or_default(),
                )
            }
            KeyAction::Ls(format) => {
                let keys: Vec<ApiKey> = client.get(&["keys"]).query(&whose).fetch().await?;
                format.show(&keys, &["ID", "NAME", "ROLE", "CREATED", "ENDS"], |all| {
                    all.iter().map(key_row).collect()
                })
            }
            KeyAction::Revoke { keys } => {
                client::each(&keys, |key| client.delete(&["keys", key]).query(&whose)).await
            }
        }
    }
}
