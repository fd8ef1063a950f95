//! Commands about operations, and the flag that makes a request safe to retry.

use anyhow::Result;
use clap::{ArgGroup, Args, Subcommand};
use hibernal_api::wire::{IDEMPOTENCY_KEY, Operation, Settle};
use hibernal_engine::MAX_PAGE;
use reqwest::RequestBuilder;

use crate::client::{Call, Client};
use crate::inspect::{command_line, ending};
use crate::print::{Format, time, words};

#[derive(Debug, Clone, Args)]
pub(crate) struct Once {
    /// Do this once, however often it is asked for with this key
    #[arg(long, value_name = "KEY")]
    op: Option<String>,
}

impl Once {
    pub(crate) fn apply(&self, request: RequestBuilder) -> RequestBuilder {
        self.op.iter().fold(request, |request, key| request.header(IDEMPOTENCY_KEY, key))
    }
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// List a sandbox's last 1000 operations, newest first
    Ls {
        id: String,
        /// Only those whose outcome is unknown
        #[arg(long)]
        unknown: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Describe an operation
    Info {
        id: String,
        key: String,
        #[command(flatten)]
        format: Format,
    },
    /// Say whether an operation ran whose outcome is unknown
    #[command(group = ArgGroup::new("finding").required(true))]
    Settle {
        id: String,
        key: String,
        /// It did; a retry succeeds, and runs nothing
        #[arg(long, group = "finding")]
        ran: bool,
        /// It did not; a retry runs it
        #[arg(long, group = "finding")]
        not_run: bool,
        /// The exit code that a retry gets [default: 0]
        #[arg(long, conflicts_with = "not_run")]
        code: Option<u8>,
    },
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Ls { id, unknown, format } => {
                let request = client.get(&["sandboxes", &id, "operations"]).query(&[("limit", MAX_PAGE)]);
                let all: Vec<Operation> =
                    request.query(&[("state", unknown.then_some("unknown"))]).fetch().await?;
                let row = |it: &Operation| {
                    vec![it.key.clone(), time(it.began_at), state(it), command_line(&it.argv)]
                };
                format.show(&all, &["KEY", "BEGAN", "STATE", "COMMAND"], |all| all.iter().map(row).collect())
            }
            Self::Info { id, key, format } => format.show_facts(
                &client.get(&["sandboxes", &id, "operations", &key]).fetch().await?,
                |it: &Operation| {
                    vec![
                        ("key", Some(it.key.clone())),
                        ("state", Some(state(it))),
                        ("began", Some(time(it.began_at))),
                        (
                            "command",
                            it.command.as_ref().map(|id| format!("{id}: {}", command_line(&it.argv))),
                        ),
                        ("save", it.save.clone()),
                    ]
                },
            ),
            Self::Settle { id, key, ran, code, .. } => {
                let request = client.post(&["sandboxes", &id, "operations", &key, "settle"]);
                request.json(&Settle { ran, code }).call().await.map(drop)
            }
        }
    }
}

fn state(operation: &Operation) -> String {
    let notes = [(operation.settled, ", as settled"), (operation.rolled_back, ", files rolled back")];
    let state = operation.exit.as_ref().map_or_else(|| words(&operation.state), ending);
    notes.iter().filter(|(applies, _)| *applies).fold(state, |state, (_, note)| state + note)
}
