//! `hibernal usage`.

use std::io::{self, IsTerminal};

use anyhow::Result;
use clap::Args;
use hibernal_api::wire::{UsageQuery, UsageReport, UsageRow};
use hibernal_cost::{Part, Usage};
use hibernal_engine::Grouping;
use hibernal_engine::model::{Size, word};

use crate::client::{Call, Client};
use crate::cost::rates::EXAMPLE_PRICES;
use crate::period::Measured;
use crate::print::{self, Format, harmless, money};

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
        let query = UsageQuery { by: Some(self.by.clone()), since, until, team, sandbox, limit };
        let request = client.get(&["usage"]).query(&query).call();
        let body = print::patiently("reading the meters", async { anyhow::Ok(request.await?.text().await?) })
            .await?;
        if self.format.json {
            return print::line(body);
        }
        let report: UsageReport = serde_json::from_str(&body)?;
        if self.csv { write_csv(&report) } else { write_table(&report, &self.by) }?;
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

/// A spreadsheet would run one that starts like a formula, and make 7 of `007`.
fn text_cell(text: &str) -> String {
    let is_formula = text.starts_with(['\t', '\r', '\n'])
        || text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    let is_odd_number =
        text.parse::<f64>().is_ok_and(|it| it.is_finite() && (it.to_string() != text || it >= 1e11));
    format!("{}{text}", if is_formula || is_odd_number { "'" } else { "" })
}

fn write_csv(report: &UsageReport) -> Result<()> {
    let is_terminal = io::stdout().is_terminal();
    // Text is quoted, or a spreadsheet that splits at semicolons could find a formula within it.
    let mut csv = csv::WriterBuilder::new();
    let mut csv = csv.has_headers(false).quote_style(csv::QuoteStyle::NonNumeric).from_writer(Vec::new());
    let labels = ["key", "name", "team", "state", "since", "until", "currency"];
    let costs = Part::ALL[..5].iter().map(|part| format!("cost_{}", word(part))).chain(["cost".into()]);
    csv.write_record(labels.iter().chain(Usage::COLUMNS).map(ToString::to_string).chain(costs))?;
    let (since, until) = (print::time(report.since), print::time(report.until));
    for row in &report.rows {
        let text =
            [&row.key, &row.name, &row.team].map(|text| text_cell(text.as_deref().unwrap_or_default()));
        let text = text.map(|text| if is_terminal { harmless(&text) } else { text });
        let costs: Vec<_> =
            Part::ALL[..5].iter().map(|part| row.cost.of(*part)).chain([row.cost.total]).collect();
        csv.serialize((text, row.state, &since, &until, &report.pricing.currency, row.usage, costs))?;
    }
    Ok(io::Write::write_all(&mut io::stdout(), &csv.into_inner()?)?)
}
