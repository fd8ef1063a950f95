//! Commands about application checkpoints.

use std::io::{Read, Write};

use anyhow::{Context, Result};
use clap::Subcommand;
use hibernal_api::wire::Checkpoint;
use hibernal_engine::protocol::MAX_CHECKPOINT;

use crate::client::{Client, Refused};
use crate::exec::waking;
use crate::print::{Format, time};

/// Apart from any failure, so that a script starts afresh only when there really is none.
const NO_CHECKPOINT: u8 = 3;

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Write the document on standard input, and return when it is saved with the sandbox's files
    Put {
        id: String,
        name: String,
        /// Of the document's own format
        #[arg(long, value_name = "N")]
        version: u32,
    },
    /// Print a document; exits with 3 if there is none
    Get {
        id: String,
        name: String,
        /// The versions that the reader understands; any other is an error
        #[arg(long, value_name = "N", value_delimiter = ',', required = true)]
        accept: Vec<u32>,
    },
    /// List a sandbox's checkpoints
    Ls {
        id: String,
        #[command(flatten)]
        format: Format,
    },
    /// Remove a checkpoint
    Rm { id: String, name: String },
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<u8> {
        match self {
            Self::Put { id, name, version } => {
                let mut document = Vec::new();
                // Enough for the server to see if it is too large.
                let input = std::io::stdin().take(MAX_CHECKPOINT as u64 + 1).read_to_end(&mut document);
                input.context("cannot read the input")?;
                let put =
                    || client.put(&["sandboxes", &id, "checkpoints", &name]).query(&[("version", version)]);
                waking(client, &id, || put().body(document.clone())).await?;
            }
            Self::Get { id, name, accept } => {
                let accept: Vec<_> = accept.iter().map(|version| ("accept", version)).collect();
                match waking(client, &id, || {
                    client.get(&["sandboxes", &id, "checkpoints", &name]).query(&accept)
                })
                .await
                {
                    Err(error) if Refused::has_code(&error, "not_found") => {
                        eprintln!("hibernal: {error}");
                        return Ok(NO_CHECKPOINT);
                    }
                    found => {
                        let Checkpoint { document, .. } = found?.json().await?;
                        std::io::stdout().write_all(document.unwrap_or_default().as_bytes())?;
                    }
                }
            }
            Self::Ls { id, format } => {
                let all = waking(client, &id, || client.get(&["sandboxes", &id, "checkpoints"])).await?;
                let row =
                    |it: &Checkpoint| vec![it.name.clone(), it.version.to_string(), time(it.written_at)];
                format.show(&all.json().await?, &["NAME", "VERSION", "WRITTEN"], |all: &Vec<_>| {
                    all.iter().map(row).collect()
                })?;
            }
            Self::Rm { id, name } => {
                waking(client, &id, || client.delete(&["sandboxes", &id, "checkpoints", &name])).await?;
            }
        }
        Ok(0)
    }
}
