//! `hibernal cost`.

pub(crate) mod flags;
pub(crate) mod rates;
mod show;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, ValueHint};
use hibernal_api::wire::{CostQuery, CostReport};
use hibernal_cost::{RateCard, Workload};

use crate::client::{Call, Client, Location, Refused};
use crate::period::Measured;
use crate::print::{self, Format};

#[derive(Debug, Args)]
#[command(
    args_conflicts_with_subcommands = true,
    after_help = "With --active, the flags describe the whole workload, and no server is needed. Without it the workload \
    is what the server has measured, and a flag replaces that part of it."
)]
pub(crate) struct Options {
    #[command(subcommand)]
    command: Option<rates::Command>,
    /// A rate card; repeat it to compare several [default: the server's, or the example]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    rates: Vec<PathBuf>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    measured: Measured,
    #[command(flatten)]
    described: flags::Described,
}

impl Options {
    pub(crate) async fn run(self, location: &Location) -> Result<()> {
        if let Some(command) = self.command {
            return command.run();
        }
        let rates = self.rates.iter().map(|path| rates::read(path)).collect::<Result<Vec<_>>>()?;
        let workload = self.described.overrides()?;
        let report = if self.described.is_whole() {
            let (workload, example) =
                (Workload::default().with(&workload).map_err(anyhow::Error::msg)?, rates.is_empty());
            let cards = rates.into_iter().chain(example.then(|| RateCard::example().clone()));
            CostReport {
                priced: cards.map(|card| card.priced(&workload, None)).collect(),
                example,
                idle: Vec::new(),
            }
        } else {
            let ((since, until), Measured { team, sandbox, .. }) = (self.measured.period(), self.measured);
            let query = CostQuery { since, until, team, sandbox, rates, workload };
            let ask = async { Client::new(location)?.post(&["cost"]).json(&query).fetch().await };
            match print::patiently("reading the meters", ask).await {
                Err(error) if !error.is::<Refused>() => {
                    Err(error).context("to price a workload without a server, describe it with --active")
                }
                answer => answer,
            }?
        };
        match (self.format.json, &report.priced[..]) {
            (true, [one]) => print::line(serde_json::to_string_pretty(one)?),
            (true, several) => print::line(serde_json::to_string_pretty(several)?),
            (false, _) => show::report(&report),
        }?;
        if report.example {
            eprintln!("{}", rates::EXAMPLE_PRICES);
        }
        Ok(())
    }
}
