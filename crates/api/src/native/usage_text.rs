//! A report of usage as JSON or CSV. It can come to a hundred megabytes, so it is written as it is sent.

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use hibernal_engine::cost::{Part, Usage};

use super::wire::{UsageFormat, UsageReport, UsageRow, word};

const ROWS_A_CHUNK: usize = 256;
const LABELS: [&str; 7] = ["key", "name", "team", "state", "since", "until", "currency"];
/// Those that a sandbox can have.
const PARTS: usize = 5;

/// `report` has no rows of its own.
pub(super) fn respond(
    format: UsageFormat,
    report: UsageReport,
    rows: impl Iterator<Item = UsageRow> + Send + 'static,
) -> Response {
    let (kind, ends) = match format {
        UsageFormat::Json => ("application/json", json_ends(&report)),
        UsageFormat::Csv => ("text/csv; charset=utf-8", csv_heading().map(|heading| (heading, ""))),
    };
    let tail = Ok(ends.as_ref().map_or("", |(_, tail)| tail).into());
    let chunks = stream::iter(rows).chunks(ROWS_A_CHUNK).enumerate().map(move |(index, rows)| match format {
        UsageFormat::Json => json_rows(&rows, index == 0),
        UsageFormat::Csv => csv_rows(&rows, &report),
    });
    let body = stream::iter([ends.map(|(head, _)| head)]).chain(chunks).chain(stream::iter([tail]));
    ([(CONTENT_TYPE, kind)], Body::from_stream(body)).into_response()
}

/// The rows are its last field.
fn json_ends(report: &UsageReport) -> anyhow::Result<(Vec<u8>, &'static str)> {
    Ok((serde_json::to_string(report)?.trim_end_matches("]}").into(), "]}\n"))
}

fn json_rows(rows: &[UsageRow], is_first: bool) -> anyhow::Result<Vec<u8>> {
    let mut text = Vec::new();
    for (index, row) in rows.iter().enumerate() {
        text.extend((index > 0 || !is_first).then_some(b','));
        serde_json::to_writer(&mut text, row)?;
    }
    Ok(text)
}

/// Text is quoted, or a spreadsheet that splits at semicolons could find a formula within it.
fn csv_writer() -> csv::Writer<Vec<u8>> {
    csv::WriterBuilder::new()
        .has_headers(false)
        .quote_style(csv::QuoteStyle::NonNumeric)
        .from_writer(Vec::new())
}

fn csv_heading() -> anyhow::Result<Vec<u8>> {
    let costs = Part::ALL[..PARTS].iter().map(|part| format!("cost_{}", word(part)));
    let costs = costs.chain(["cost", "example_prices"].map(Into::into));
    let mut csv = csv_writer();
    csv.write_record(LABELS.iter().chain(Usage::COLUMNS).map(ToString::to_string).chain(costs))?;
    Ok(csv.into_inner()?)
}

fn csv_rows(rows: &[UsageRow], report: &UsageReport) -> anyhow::Result<Vec<u8>> {
    let (mut csv, period) = (csv_writer(), [report.since, report.until].map(|at| format!("{at:.0}")));
    for row in rows {
        let text =
            [&row.key, &row.name, &row.team].map(|text| text_cell(text.as_deref().unwrap_or_default()));
        let costs: [_; PARTS] = std::array::from_fn(|part| row.cost.of(Part::ALL[part]));
        csv.serialize((
            text,
            row.state,
            &period,
            &report.pricing.currency,
            row.usage,
            costs,
            row.cost.total,
            report.pricing.example,
        ))?;
    }
    Ok(csv.into_inner()?)
}

/// A spreadsheet would run one that starts like a formula, and make 7 of `007`.
fn text_cell(text: &str) -> String {
    let is_formula = text.starts_with(['\t', '\r', '\n'])
        || text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    let is_odd_number =
        text.parse::<f64>().is_ok_and(|it| it.is_finite() && (it.to_string() != text || it >= 1e11));
    format!("{}{text}", if is_formula || is_odd_number { "'" } else { "" })
}
