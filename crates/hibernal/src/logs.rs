//! Commands about a command that was started earlier.

use anyhow::{Context, Result};
use clap::Subcommand;
use hibernal_api::wire;

use crate::client::{self, Call, Client};
use crate::exec::{relay, report};

const SIGNALS: [(&str, i32); 9] = [
    ("HUP", 1),
    ("INT", 2),
    ("QUIT", 3),
    ("KILL", 9),
    ("USR1", 10),
    ("USR2", 12),
    ("TERM", 15),
    ("CONT", 18),
    ("STOP", 19),
];

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Print a command's output
    Logs {
        id: String,
        /// As "ps" shows it [default: the newest]
        command: Option<String>,
        /// Keep printing until the command ends
        #[arg(long, short)]
        follow: bool,
        /// Start at this byte, counting all its outputs together
        #[arg(long, default_value = "0")]
        offset: u64,
    },
    /// Wait for a command to end, and exit with its code
    Wait { id: String, command: String },
    /// Signal a command and all that it started
    Signal {
        id: String,
        command: String,
        /// A name or a number
        #[arg(default_value = "TERM", value_parser = signal)]
        signal: i32,
    },
}

fn signal(text: &str) -> Result<i32, String> {
    let name = text.to_uppercase();
    let named =
        SIGNALS.iter().find(|(known, _)| *known == name.trim_start_matches("SIG")).map(|(_, number)| *number);
    named
        .or(text.parse().ok())
        .ok_or_else(|| format!("give a number, or one of {}", SIGNALS.map(|it| it.0).join(", ")))
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<u8> {
        match self {
            Self::Logs { id, command, follow, offset } => {
                let command = match command {
                    Some(command) => command,
                    None => {
                        let newest = client.get(&["sandboxes", &id, "commands"]).query(&[("limit", 1)]);
                        newest
                            .fetch::<Vec<wire::Command>>()
                            .await?
                            .pop()
                            .context("the sandbox has run no command")?
                            .id
                    }
                };
                print_output(client, &id, &command, follow, offset).await.map(|()| 0)
            }
            Self::Wait { id, command } => {
                let exit = client.get(&["sandboxes", &id, "commands", &command, "exit"]).call().await?;
                relay(client::lines(exit)).await?.map(report).context("the command's stream ended early")
            }
            Self::Signal { id, command, signal } => {
                let request = client.post(&["sandboxes", &id, "commands", &command, "signal"]);
                request.json(&wire::Signal { signal }).call().await.map(|_| 0)
            }
        }
    }
}

pub(crate) async fn print_output(
    client: &Client,
    sandbox: &str,
    command: &str,
    follow: bool,
    offset: u64,
) -> Result<()> {
    let output =
        client.get(&["sandboxes", sandbox, "commands", command, "output"]).query(&[("offset", offset)]);
    let exit = relay(client::lines(output.query(&[("follow", follow)]).call().await?)).await?;
    exit.filter(|exit| exit.code.is_none()).map(report);
    Ok(())
}
