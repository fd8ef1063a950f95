//! Standard output, for people and for programs.

use std::fmt::Display;
use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use comfy_table::{CellAlignment, Table, presets};
use hibernal_api::wire::Seconds;
use indicatif::{ProgressBar, ProgressFinish};
use jiff::Timestamp;
use serde::Serialize;

#[derive(Debug, Clone, Copy, Args)]
pub(crate) struct Format {
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
}

impl Format {
    /// Prints `value`, or the table that `rows` makes of it.
    pub(crate) fn show<T: Serialize>(
        self,
        value: &T,
        heading: &[&str],
        rows: impl FnOnce(&T) -> Vec<Vec<String>>,
    ) -> Result<()> {
        if self.json {
            return line(serde_json::to_string_pretty(value)?);
        }
        table(heading, rows(value), usize::MAX)
    }

    /// Prints one line, for a list that has no end.
    pub(crate) fn show_line<T: Serialize>(
        self,
        value: &T,
        cells: impl FnOnce(&T) -> Vec<String>,
    ) -> Result<()> {
        line(if self.json {
            serde_json::to_string(value)?
        } else {
            harmless(cells(value).join("  ").trim_end())
        })
    }

    /// Prints `value`, or a line for each of its facts that is present.
    pub(crate) fn show_facts<T: Serialize>(
        self,
        value: &T,
        facts: impl FnOnce(&T) -> Vec<(&'static str, Option<String>)>,
    ) -> Result<()> {
        let row = |(name, fact): (&str, Option<String>)| Some(vec![name.into(), fact?]);
        self.show(value, &[], |value| facts(value).into_iter().filter_map(row).collect())
    }
}

/// The columns from `figures` on are aligned to the right.
pub(crate) fn table(heading: &[&str], rows: Vec<Vec<String>>, figures: usize) -> Result<()> {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING);
    if !heading.is_empty() {
        table.add_row(heading.iter().map(|cell| harmless(cell)));
    }
    table.add_rows(rows.iter().map(|row| row.iter().map(|cell| harmless(cell))));
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        column.set_cell_alignment(if index < figures { CellAlignment::Left } else { CellAlignment::Right });
    }
    if table.is_empty() { Ok(()) } else { line(table.trim_fmt()) }
}

/// Unlike `println!`, it does not panic when the reader has gone.
pub(crate) fn line(text: impl Display) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

/// Text from a sandbox must not steer the terminal, nor turn the rest of its line round.
pub(crate) fn harmless(text: &str) -> String {
    let steers = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().flat_map(|c| if steers(c) { c.escape_default().collect() } else { vec![c] }).collect()
}

pub(crate) fn harmless_lines(text: &str) -> String {
    text.lines().map(harmless).collect::<Vec<_>>().join("\n")
}

/// Shows on a terminal that `work` is still going on, if it takes over a second.
pub(crate) async fn patiently<T>(what: &str, work: impl Future<Output = T>) -> T {
    let spin = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let spinner =
            ProgressBar::new_spinner().with_message(what.to_owned()).with_finish(ProgressFinish::AndClear);
        loop {
            spinner.tick();
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::select! {
        done = work => done,
        never = spin => never,
    }
}

pub(crate) fn duration(seconds: Seconds) -> String {
    humantime::format_duration(seconds.0).to_string()
}

/// With four decimals, or as many as show two digits.
pub(crate) fn money(amount: f64) -> String {
    let decimals = if amount == 0.0 { 4.0 } else { (1.0 - amount.abs().log10().floor()).clamp(4.0, 8.0) };
    format!("{amount:.*}", decimals as usize)
}

pub(crate) fn time(at: Timestamp) -> String {
    format!("{at:.0}")
}

/// `in_snake_case` as words.
pub(crate) fn words(value: &impl Serialize) -> String {
    hibernal_api::wire::word(value).replace('_', " ")
}

/// As a POSIX shell would need it.
pub(crate) fn quoted(text: &str) -> String {
    match !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-./:=@,+%".contains(c)) {
        true => text.into(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}
