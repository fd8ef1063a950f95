//! Reading rate cards, and writing them.

use std::path::Path;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use hibernal_cost::{GIB, Machine, RateCard};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::flags::{amount, bytes, share, taking_negatives};
use crate::{print, text_file};

pub(crate) const EXAMPLE_PRICES: &str = "These prices are an example. Give your own with --rates; \"hibernal cost derive\" makes a card for a machine.";

pub(crate) fn read(path: &Path) -> Result<RateCard> {
    let parse = |text: String| RateCard::from_toml(&text).map_err(anyhow::Error::msg);
    let card = text_file::read(path).and_then(parse);
    let mut card = card.with_context(|| format!("cannot use the rate card {}", path.display()))?;
    if card.date.is_none() || card.source.is_none() {
        eprintln!("hibernal: give {} a date and a source, or nobody can check its prices", path.display());
    }
    card.name = card.name.or_else(|| path.file_stem().map(|stem| stem.to_string_lossy().into()));
    Ok(card)
}

#[derive(Debug, Subcommand)]
pub(super) enum Command {
    /// Print an example of a rate card
    Example,
    /// Print a rate card for a machine of your own, from its monthly price
    #[command(mut_args = taking_negatives)]
    Derive(Derive),
}

#[derive(Debug, Args)]
pub(super) struct Derive {
    #[arg(long, value_name = "PRICE", value_parser = amount)]
    monthly_price: f64,
    #[arg(long, value_name = "CODE", default_value = "USD")]
    currency: String,
    /// The machine's vCPUs
    #[arg(long, value_name = "COUNT", value_parser = amount)]
    cpus: f64,
    #[arg(long, value_name = "SIZE", value_parser = bytes)]
    memory: f64,
    #[arg(long, value_name = "SIZE", value_parser = bytes)]
    disk: f64,
    /// How much of the machine sandboxes are billed for on average
    #[arg(long, value_name = "PERCENT", value_parser = share, default_value = "50%")]
    utilization: f64,
    /// The weights with which the price goes to each
    #[arg(long, value_name = "CPU:MEMORY:DISK", value_parser = weights, default_value = "50:40:10")]
    shares: [f64; 3],
}

fn weights(text: &str) -> Result<[f64; 3], &'static str> {
    let weights: Vec<_> = text.split([':', ',']).map(amount).collect::<Result<_, _>>()?;
    weights.try_into().map_err(|_| "it is three numbers, such as 50:40:10")
}

impl Command {
    pub(super) fn run(self) -> Result<()> {
        let Self::Derive(Derive { monthly_price, currency, cpus, memory, disk, utilization, shares }) = self
        else {
            return print::line(RateCard::EXAMPLE.trim_end());
        };
        let (memory_gib, disk_gib) = (memory / GIB, disk / GIB);
        let machine = Machine { monthly_price, currency, cpus, memory_gib, disk_gib, utilization, shares };
        print::line(
            machine
                .rate_card(TimeZone::UTC.to_datetime(Timestamp::now()).date())
                .map_err(anyhow::Error::msg)?,
        )
    }
}
