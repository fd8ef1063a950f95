//! Commands that copy a sandbox, or take it back to an earlier state.

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use hibernal_api::wire::{
    Diff, Fork, Forks, NewSnapshot, Reset, Rollback, RolledBack, Seconds, Snapshot, SnapshotPage,
};

use crate::client::{self, Call, Client};
use crate::lifecycle::{Mortality, seconds};
use crate::operations::Once;
use crate::print::{self, Format, time};

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Take a snapshot and print its id; "create --template" starts a sandbox from it
    Snapshot(Take),
    /// Copy a sandbox, with its processes, and print the copies' ids
    Fork {
        id: String,
        #[arg(long, default_value = "1")]
        count: u32,
        /// Copy only the files
        #[arg(long)]
        no_memory: bool,
        #[command(flatten)]
        mortality: Mortality,
        #[command(flatten)]
        once: Once,
    },
    /// Go back to an earlier point, and print the id of a snapshot that undoes this
    Rollback {
        id: String,
        /// A snapshot, a save, a time such as 2026-03-01T14:30:00Z or "10min ago", or "template"
        point: String,
    },
    /// List the files that differ between two points
    Diff {
        id: String,
        /// A snapshot, a save, a time, "template" or "now"
        #[arg(default_value = "template")]
        from: String,
        #[arg(default_value = "now")]
        to: String,
        #[command(flatten)]
        format: Format,
    },
    /// Destroy all that a job left: files, processes, output, tokens, history and workers
    Reset {
        id: String,
        /// A snapshot, or "template"
        #[arg(default_value = "template")]
        point: String,
    },
}

#[derive(Debug, Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub(crate) struct Take {
    #[arg(required = true)]
    id: Option<String>,
    #[arg(long)]
    name: Option<String>,
    /// Keep only the files
    #[arg(long)]
    no_memory: bool,
    /// Remove the snapshot after this long
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    expires: Option<Seconds>,
    #[command(flatten)]
    once: Once,
    #[command(subcommand)]
    manage: Option<Manage>,
}

#[derive(Debug, Subcommand)]
enum Manage {
    /// List snapshots, newest first
    Ls {
        /// Only those of this sandbox
        id: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Remove snapshots
    Rm {
        #[arg(value_name = "SNAPSHOT", required = true)]
        snapshots: Vec<String>,
    },
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let act = |id: &str, verb| client.post(&["sandboxes", id, verb]);
        match self {
            Self::Snapshot(Take { manage: Some(manage), .. }) => manage.run(client).await,
            Self::Snapshot(Take { id, name, no_memory, expires, once, .. }) => {
                let new =
                    NewSnapshot { name, memory: no_memory.then_some(false), expires_after_seconds: expires };
                let request = once.apply(act(&id.context("name a sandbox")?, "snapshots")).json(&new);
                print::line(print::patiently("Taking the snapshot", request.fetch::<Snapshot>()).await?.id)
            }
            Self::Fork { id, count, no_memory, mortality, once } => {
                let (lifetime_seconds, worker) = mortality.split();
                let fork = Fork {
                    count: Some(count),
                    memory: no_memory.then_some(false),
                    lifetime_seconds,
                    worker,
                    ..Fork::default()
                };
                let forks: Forks =
                    print::patiently("Forking", once.apply(act(&id, "fork")).json(&fork).fetch()).await?;
                forks.sandboxes.iter().try_for_each(|fork| print::line(&fork.id))?;
                ensure!(
                    forks.errors.is_empty(),
                    "{} of the forks failed: {}",
                    forks.errors.len(),
                    forks.errors[0].detail
                );
                Ok(())
            }
            Self::Rollback { id, point } => {
                let request = act(&id, "rollback").json(&Rollback { to: point });
                let done: RolledBack = print::patiently("Rolling back", request.fetch()).await?;
                print::line(done.undo.id)
            }
            Self::Diff { id, from, to, format } => {
                let request = client.get(&["sandboxes", &id, "diff"]).query(&[("from", from), ("to", to)]);
                let diff: Diff = print::patiently("Comparing", request.fetch()).await?;
                format.show(&diff, &[], |diff| {
                    diff.changes.iter().map(|change| vec![change.kind.clone(), change.path.clone()]).collect()
                })?;
                if diff.truncated {
                    eprintln!("hibernal: there are more changes than these {}", diff.changes.len());
                }
                Ok(())
            }
            Self::Reset { id, point } => {
                act(&id, "reset").json(&Reset { to: Some(point) }).call().await.map(drop)
            }
        }
    }
}

impl Manage {
    async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Ls { id, format } => {
                let request = || client.get(&["snapshots"]).query(&[("sandbox", &id)]);
                let snapshots =
                    client::pages(request, |page: SnapshotPage| (page.snapshots, page.next)).await?;
                let heading = ["ID", "NAME", "SANDBOX", "MEMORY", "CREATED", "EXPIRES"];
                format.show(&snapshots, &heading, |all| all.iter().map(row).collect())
            }
            Self::Rm { snapshots } => {
                client::each(&snapshots, |snapshot| client.delete(&["snapshots", snapshot])).await
            }
        }
    }
}

fn row(snapshot: &Snapshot) -> Vec<String> {
    let or_dash = |cell: Option<String>| cell.unwrap_or_else(|| "-".into());
    vec![
        snapshot.id.clone(),
        or_dash(snapshot.name.clone().or(snapshot.undo.then(|| "(before a rollback)".into()))),
        snapshot.sandbox.clone(),
        or_dash(snapshot.memory_image_bytes.map(|size| size.to_string())),
        time(snapshot.created_at),
        or_dash(snapshot.expires_at.map(time)),
    ]
}
