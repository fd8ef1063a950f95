//! Naming the sandboxes to pause or remove: one by one, or by what they have in common.

use anyhow::{Result, ensure};
use clap::Args;
use hibernal_api::wire::{Seconds, Selected, Selection};
use reqwest::RequestBuilder;

use crate::client::{self, Call};
use crate::lifecycle::{pair, seconds};
use crate::print;

#[derive(Debug, Args)]
pub(crate) struct Many {
    /// Ids or names
    #[arg(
        value_name = "ID", required_unless_present_any = ["metadata", "older_than", "all"],
        conflicts_with_all = ["metadata", "older_than", "all", "dry_run"],
    )]
    ids: Vec<String>,
    /// All that have this label; their ids are printed
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    metadata: Vec<(String, String)>,
    /// All that were made at least this long ago
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    older_than: Option<Seconds>,
    /// All of the team's
    #[arg(long)]
    all: bool,
    /// Only print the ids
    #[arg(long)]
    dry_run: bool,
}

impl Many {
    pub(crate) async fn each(
        self,
        for_one: impl Fn(&str) -> RequestBuilder,
        for_all: impl FnOnce(Selection, bool) -> RequestBuilder,
    ) -> Result<()> {
        if !self.ids.is_empty() {
            return client::each(&self.ids, for_one).await;
        }
        let (count, metadata) = (self.metadata.len(), self.metadata.into_iter().collect());
        let selection = Selection { metadata, older_than_seconds: self.older_than, all: self.all };
        ensure!(selection.metadata.len() == count, "a label has one value, so give each key once");
        let mut failures = Vec::new();
        for Selected { id, error, .. } in
            print::patiently("Working", for_all(selection, self.dry_run).fetch::<Vec<_>>()).await?
        {
            match error {
                Some(problem) => failures.push(format!("{id}: {}", problem.detail)),
                None => print::line(id)?,
            }
        }
        ensure!(failures.is_empty(), failures.join("\nhibernal: "));
        Ok(())
    }
}
