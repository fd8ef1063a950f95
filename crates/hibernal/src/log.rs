//! The log of the commands that keep running.

use std::io::IsTerminal;

use clap::{Args, ValueEnum};
use tracing_subscriber::EnvFilter;

use crate::client::variable;

/// kube logs every failed request as an error, and its callers say what that means.
const USUAL: &str = "warn,hibernal=info,kube_client=off";

#[derive(Debug, Args)]
pub(crate) struct Log {
    /// How the log on stderr is written
    #[arg(
        long,
        env = "HIBERNAL_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    log_format: Format,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Log {
    pub(crate) fn start(&self) {
        let log = tracing_subscriber::fmt()
            .with_env_filter(EnvFilter::new(variable("HIBERNAL_LOG").as_deref().unwrap_or(USUAL)))
            .with_writer(std::io::stderr)
            .with_target(false);
        match self.log_format {
            Format::Text => log.with_ansi(std::io::stderr().is_terminal()).init(),
            Format::Json => log.json().flatten_event(true).init(),
        }
    }
}
