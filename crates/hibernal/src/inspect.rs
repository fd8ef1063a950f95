//! Commands that report on sandboxes. None wakes one.

use std::future::ready;

use anyhow::Result;
use clap::Subcommand;
use futures_util::TryStreamExt;
use hibernal_api::wire::{self, Event, Sandbox, SandboxPage};
use hibernal_engine::MAX_PAGE;
use hibernal_engine::model::{Size, StateKind};

use crate::client::{self, Call, Client};
use crate::print::{self, Format, time, words};

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// List sandboxes, newest first
    Ls {
        /// Only those in this state
        #[arg(long)]
        state: Vec<String>,
        /// Also those that were removed or purged
        #[arg(long, short, conflicts_with = "state")]
        all: bool,
        /// Only those with this label
        #[arg(long, value_name = "KEY=VALUE")]
        metadata: Vec<String>,
        /// Print only ids
        #[arg(long, short, conflicts_with = "json")]
        quiet: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Describe a sandbox
    Info {
        id: String,
        #[command(flatten)]
        format: Format,
    },
    /// List a sandbox's running commands, newest first
    Ps {
        id: String,
        /// Also those that have ended, up to 1000
        #[arg(long, short)]
        all: bool,
        #[command(flatten)]
        format: Format,
    },
    /// List what has happened to a sandbox
    Events {
        id: String,
        /// Keep printing them as they happen; with --json, one object a line
        #[arg(long, short)]
        follow: bool,
        /// Only those after this number
        #[arg(long, value_name = "N", default_value = "0")]
        after: u32,
        #[command(flatten)]
        format: Format,
    },
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Ls { state, all, metadata, quiet, format } => {
                let states =
                    if all { StateKind::ALL.map(|state| state.as_str().into()).into() } else { state };
                let states = states.into_iter().map(|state| ("state", state));
                let filter: Vec<_> =
                    states.chain(metadata.into_iter().map(|pair| ("metadata", pair))).collect();
                let request = || client.get(&["sandboxes"]).query(&filter);
                let sandboxes =
                    client::pages(request, |page: SandboxPage| (page.sandboxes, page.next)).await?;
                if quiet {
                    return sandboxes.iter().try_for_each(|sandbox| print::line(&sandbox.id));
                }
                let heading = ["ID", "NAME", "STATE", "TEMPLATE", "CPUS", "MEMORY", "CREATED"];
                format.show(&sandboxes, &heading, |all| all.iter().map(sandbox_row).collect())
            }
            Self::Info { id, format } => {
                format.show_facts(&client.get(&["sandboxes", &id]).fetch().await?, facts)
            }
            Self::Ps { id, all, format } => {
                let request = client.get(&["sandboxes", &id, "commands"]).query(&[("running", !all)]);
                let commands: Vec<wire::Command> = request.query(&[("limit", MAX_PAGE)]).fetch().await?;
                let heading = ["ID", "PID", "USER", "STARTED", "STATUS", "COMMAND"];
                format.show(&commands, &heading, |all| all.iter().map(command_row).collect())
            }
            Self::Events { id, follow: false, after, format } => {
                show_events(client, &["sandboxes", &id, "events"], after, format).await
            }
            Self::Events { id, after, format, .. } => {
                let request = client.get(&["sandboxes", &id, "events", "stream"]).query(&[("after", after)]);
                client::lines(request.call().await?)
                    .try_for_each(|event| ready(format.show_line(&event, event_row)))
                    .await
            }
        }
    }
}

fn event_row(event: &Event) -> Vec<String> {
    let (by, detail) =
        (event.by.clone().unwrap_or_else(|| "-".into()), event.detail.clone().unwrap_or_default());
    vec![event.sequence.to_string(), time(event.at), words(&event.kind), words(&event.reason), by, detail]
}

pub(crate) async fn show_events(client: &Client, path: &[&str], after: u32, format: Format) -> Result<()> {
    let mut all = Vec::<Event>::new();
    loop {
        let page = [("after", all.last().map_or(after, |event| event.sequence)), ("limit", MAX_PAGE)];
        let page: Vec<Event> = client.get(path).query(&page).fetch().await?;
        if page.is_empty() {
            let heading = ["N", "TIME", "EVENT", "REASON", "BY", "DETAIL"];
            return format.show(&all, &heading, |all| all.iter().map(event_row).collect());
        }
        all.extend(page);
    }
}

fn sandbox_row(sandbox: &Sandbox) -> Vec<String> {
    vec![
        sandbox.id.clone(),
        sandbox.name.clone().unwrap_or_else(|| "-".into()),
        sandbox.state.clone(),
        sandbox.template.clone(),
        sandbox.cpus.to_string(),
        sandbox.memory_bytes.to_string(),
        time(sandbox.created_at),
    ]
}

pub(crate) fn status(command: &wire::Command) -> String {
    command.exit.as_ref().map_or("running".into(), ending)
}

pub(crate) fn ending(exit: &wire::Exit) -> String {
    exit.code.map_or_else(|| words(&exit.reason), |code| format!("{} ({code})", words(&exit.reason)))
}

pub(crate) fn command_line(argv: &[String]) -> String {
    let line = argv.iter().map(|argument| print::quoted(argument)).collect::<Vec<_>>().join(" ");
    if line.chars().count() > 100 { format!("{line:.99}…") } else { line }
}

pub(crate) fn with_memory(save: &wire::RecoveredSave) -> &'static str {
    if save.memory { "with memory" } else { "files only" }
}

fn command_row(command: &wire::Command) -> Vec<String> {
    let service = command.service.as_ref().map(|name| format!("(service {name}) ")).unwrap_or_default();
    let line = format!("{service}{}", command_line(&command.argv));
    vec![
        command.id.clone(),
        command.pid.to_string(),
        command.user.clone(),
        time(command.started_at),
        status(command),
        line,
    ]
}

fn facts(sandbox: &Sandbox) -> Vec<(&'static str, Option<String>)> {
    let listed = |items: Vec<String>| Some(items.join(", ")).filter(|text| !text.is_empty());
    let used = sandbox.disk_used_bytes.map(|used| format!("{used} of ")).unwrap_or_default();
    let ports = sandbox.public_ports.as_ref().map(|ports| ports.iter().map(u16::to_string).collect());
    let awake = |awake: &wire::Awake| match awake.until {
        Some(at) => format!("{}; sleeps at {} if nothing happens", words(&awake.because), time(at)),
        None => words(&awake.because),
    };
    let loss = |loss: &wire::Recovery| {
        format!("{} ({}) {}", time(loss.at), words(&loss.reason), loss.detail.as_deref().unwrap_or_default())
    };
    let saved = |lag: wire::Seconds| {
        format!(
            "{}, with a lag of {:.1} s",
            sandbox.saved_at.map_or("not yet".into(), time),
            lag.0.as_secs_f64()
        )
    };
    let recovered = sandbox.recovery.as_ref().and_then(|recovery| recovery.save.as_ref());
    vec![
        ("id", Some(sandbox.id.clone())),
        ("name", sandbox.name.clone()),
        (
            "state",
            Some(format!(
                "{} since {} ({})",
                sandbox.state,
                time(sandbox.changed_at),
                words(&sandbox.reason)
            )),
        ),
        ("in quarantine", sandbox.quarantine.as_ref().map(|it| format!("since {}", time(it.at)))),
        ("owner", Some(format!("{} in team {}", sandbox.owner, sandbox.team))),
        ("awake for", sandbox.awake.as_ref().map(awake)),
        ("not hibernated", sandbox.dump_failure.clone()),
        ("memory image", sandbox.memory_image_bytes.map(|size| size.to_string())),
        ("parent", sandbox.parent.clone()),
        ("template", Some(sandbox.template.clone())),
        ("isolation", Some(sandbox.isolation.to_string())),
        (
            "docker",
            sandbox.docker.then(|| {
                format!(
                    "yes{}",
                    if sandbox.isolation.has_disk_image() {
                        ""
                    } else {
                        ", so it is stopped instead of hibernated"
                    }
                )
            }),
        ),
        ("mounts", listed(sandbox.mounts.iter().map(crate::volumes::describe).collect())),
        ("created", Some(time(sandbox.created_at))),
        ("cpus", Some(sandbox.cpus.to_string())),
        ("memory", Some(sandbox.memory_bytes.to_string())),
        ("disk", Some(format!("{used}{}", sandbox.disk_bytes))),
        ("deadline", sandbox.deadline.map(|at| format!("{} at {}", words(&sandbox.on_deadline), time(at)))),
        ("idle limit", sandbox.idle_seconds.map(print::duration)),
        ("retention", sandbox.retention_seconds.map(print::duration)),
        ("maximum age", sandbox.max_age_seconds.map(print::duration)),
        ("expires", sandbox.expires_at.map(time)),
        ("undelete until", sandbox.purge_at.map(time)),
        ("outbound", (!sandbox.outbound).then(|| "off".into())),
        ("public ports", ports.map_or(Some("all".into()), listed)),
        ("but private", listed(sandbox.private_ports.iter().map(u16::to_string).collect())),
        ("metadata", listed(sandbox.metadata.iter().map(|(key, value)| format!("{key}={value}")).collect())),
        ("saved", sandbox.save_lag_seconds.map(saved)),
        ("saves fail", sandbox.save_failure.clone()),
        ("held", sandbox.held.then(|| "until the store catches up".into())),
        ("save interval", sandbox.save_interval_seconds.map(print::duration)),
        ("maximum lag", sandbox.max_lag_seconds.map(print::duration)),
        ("left out", listed(sandbox.leave_out.iter().map(|path| path.display().to_string()).collect())),
        (
            "fetching",
            sandbox
                .download
                .as_ref()
                .map(|it| format!("{} of {}", Size(it.done_bytes), Size(it.total_bytes))),
        ),
        (
            if recovered.is_some() { "recovered" } else { "processes lost" },
            sandbox.recovery.as_ref().map(loss),
        ),
        (
            "from",
            recovered.map(|save| format!("save {} of {}, {}", save.id, time(save.at), with_memory(save))),
        ),
        (
            "was running",
            recovered
                .and_then(|save| listed(save.commands.iter().map(|it| command_line(&it.argv)).collect())),
        ),
    ]
}
