//! `hibernal catalog`, which works on the data directory of a server that is stopped.

use anyhow::{Context, Result};
use clap::Subcommand;
use hibernal_engine::Database;
use indicatif::ProgressBar;

use crate::client::Location;

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Move the catalog of a stopped server into an empty PostgreSQL database; its sandboxes may go on running
    Move {
        /// postgres://USER:PASSWORD@HOST:PORT/DATABASE
        #[arg(env = "HIBERNAL_CATALOG", hide_env_values = true)]
        url: String,
    },
}

impl Command {
    pub(crate) async fn run(self, location: &Location) -> Result<()> {
        let Self::Move { url } = self;
        let (database, spinner): (Database, _) = (url.parse()?, ProgressBar::new_spinner());
        let show = |table: &str, rows| spinner.set_message(format!("{table}: {rows} rows"));
        let moved = hibernal_engine::move_catalog(&location.data_dir, &database, show).await;
        spinner.finish_and_clear();
        let left = moved.context("cannot move the catalog")?;
        eprintln!(
            "The catalog is in {database}; start the server with --catalog. {} is no longer used.",
            left.display()
        );
        Ok(())
    }
}
