//! `hibernal service`.

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use hibernal_api::wire::{NewService, Service};

use crate::client::{Call, Client};
use crate::exec::waking;
use crate::inspect::{command_line, status};
use crate::logs::print_output;
use crate::print::{Format, time};

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Start a service now, at every boot, and whenever it fails
    Add {
        #[command(flatten)]
        which: Which,
        #[arg(long, short)]
        user: Option<String>,
        #[arg(long, value_name = "DIR")]
        cwd: Option<String>,
        /// The program and its arguments
        #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
        argv: Vec<String>,
    },
    /// List a sandbox's services
    Ls {
        id: String,
        #[command(flatten)]
        format: Format,
    },
    /// Print the output of a service's newest run; "ps --all" lists the earlier ones
    Logs {
        #[command(flatten)]
        which: Which,
        /// Keep printing until the run ends
        #[arg(long, short)]
        follow: bool,
    },
    /// Stop a service and start it again
    Restart(Which),
    /// Stop a service and forget it
    Rm(Which),
}

#[derive(Debug, Args)]
pub(crate) struct Which {
    id: String,
    name: String,
}

impl Which {
    fn path(&self) -> [&str; 4] {
        ["sandboxes", &self.id, "services", &self.name]
    }

    async fn put(&self, client: &Client, service: NewService) -> Result<()> {
        waking(client, &self.id, || client.put(&self.path()).json(&service)).await.map(drop)
    }
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Add { which, user, cwd, argv } => which.put(client, NewService { argv, cwd, user }).await,
            Self::Ls { id, format } => {
                let row = |service: &Service| {
                    let (state, started) =
                        service.run.as_ref().map(|run| (status(run), time(run.started_at))).unzip();
                    vec![
                        service.name.clone(),
                        state.unwrap_or_default(),
                        started.unwrap_or_default(),
                        command_line(&service.argv),
                    ]
                };
                let services: Vec<Service> = client.get(&["sandboxes", &id, "services"]).fetch().await?;
                format.show(&services, &["NAME", "STATUS", "STARTED", "COMMAND"], |all| {
                    all.iter().map(row).collect()
                })
            }
            Self::Logs { which, follow } => {
                let run = client
                    .get(&which.path())
                    .fetch::<Service>()
                    .await?
                    .run
                    .context("the service has not run yet")?;
                print_output(client, &which.id, &run.id, follow, 0).await
            }
            Self::Restart(which) => {
                let Service { argv, cwd, user, .. } = client.get(&which.path()).fetch().await?;
                which.put(client, NewService { argv, cwd, user }).await
            }
            Self::Rm(which) => waking(client, &which.id, || client.delete(&which.path())).await.map(drop),
        }
    }
}
