//! `hibernal usage`.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use clap::Args;
use hibernal_api::wire::{UsageFormat, UsageQuery, UsageReport, UsageRow};
use hibernal_cost::Usage;
use hibernal_engine::Grouping;
use hibernal_engine::model::Size;

use crate::client::{Call, Client};
use crate::cost::rates::EXAMPLE_PRICES;
use crate::period::Measured;
use crate::print::{self, Format, harmless_lines, money};

const TABLE_ROWS: usize = 50;

#[derive(Debug, Args)]
pub(crate) struct Options {
    /// sandbox, owner, team, parent (which counts workers toward theirs) or metadata:KEY
    #[arg(long, value_name = "GROUP", default_value = "sandbox", value_parser = grouping)]
    by: String,
    /// Only this many rows, the dearest first [default: 50 in a table, and otherwise all]
    #[arg(long, value_name = "COUNT")]
    limit: Option<usize>,
    #[command(flatten)]
    format: Format,
    /// Print CSV, with every meter
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    measured: Measured,
}

fn grouping(text: &str) -> Result<String, String> {
    text.parse::<Grouping>().map(|_| text.trim().into())
}

impl Options {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let ((since, until), Measured { team, sandbox, .. }) = (self.measured.period(), self.measured);
        let limit = self.limit.or((!self.csv && !self.format.json).then_some(TABLE_ROWS));
        let format = self.csv.then_some(UsageFormat::Csv);
        let query = UsageQuery { by: Some(self.by.clone()), since, until, team, sandbox, limit, format };
        let mut answer =
            print::patiently("reading the meters", client.get(&["usage"]).query(&query).call()).await?;
        if self.csv && io::stdout().is_terminal() {
            return print::line(harmless_lines(&answer.text().await?));
        }
        if self.csv || self.format.json {
            while let Some(chunk) = answer.chunk().await? {
                io::stdout().write_all(&chunk)?;
            }
            return Ok(io::stdout().flush()?);
        }
        let report = answer.json().await?;
        write_table(&report, &self.by)?;
        if report.omitted > 0 {
            eprintln!("{} cheaper rows are left out; see --limit", report.omitted);
        }
        if report.pricing.example {
            eprintln!("{EXAMPLE_PRICES}");
        }
        Ok(())
    }
}

/// To three digits or so.
fn span(seconds: f64) -> String {
    match seconds {
        0.0 => "-".into(),
        ..100.0 => format!("{seconds:.1}s"),
        ..6000.0 => format!("{:.1}m", seconds / 60.0),
        ..360_000.0 => format!("{:.1}h", seconds / 3600.0),
        _ => format!("{:.1}d", seconds / 86_400.0),
    }
}

fn write_table(report: &UsageReport, by: &str) -> Result<()> {
    let row = |label: &str, it: &UsageRow| {
        let Usage {
            active_seconds, waiting_seconds, frozen_seconds, asleep_seconds, archived_seconds, ..
        } = it.usage;
        let times = [
            active_seconds,
            it.usage.setup_seconds,
            waiting_seconds,
            frozen_seconds,
            asleep_seconds,
            archived_seconds,
            it.usage.cpu_used_seconds,
        ];
        let kept = [
            it.usage.memory_used_gib_seconds,
            it.usage.pool_logical_gib_seconds,
            it.usage.store_physical_gib_seconds,
        ];
        let labels = [
            label.chars().take(60).collect(),
            it.team.clone().unwrap_or_default(),
            it.usage.sandboxes.to_string(),
        ];
        (labels.into_iter().chain(times.map(span)))
            .chain(kept.map(|gib_seconds| format!("{:.2}", gib_seconds / 3600.0)))
            .chain([Size(it.usage.egress_bytes).to_string(), money(it.cost.total)])
            .collect()
    };
    let label = |it: &'_ UsageRow| it.name.clone().or(it.key.clone()).unwrap_or_else(|| "(none)".into());
    let rows =
        report.rows.iter().map(|it| row(&label(it), it)).chain([row("TOTAL", &report.total)]).collect();
    let group = if by.starts_with("metadata") { by.into() } else { by.to_uppercase() };
    let heading = [
        &group,
        "TEAM",
        "COUNT",
        "ACTIVE",
        "SET-UP",
        "WAITING",
        "FROZEN",
        "ASLEEP",
        "ARCHIVED",
        "CPU",
        "MEMORY",
        "POOL",
        "STORE",
        "EGRESS",
        &report.pricing.currency,
    ];
    let (since, until) = (print::time(report.since), print::time(report.until));
    print::line(format_args!("From {since} to {until}. Memory, pool and store are in GiB-hours.\n"))?;
    print::table(&heading, rows, 2)
}
