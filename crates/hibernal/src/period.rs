//! The flags that pick meters and a period.

use clap::Args;
use hibernal_engine::parse_duration;
use jiff::civil::Date;
use jiff::{Timestamp, ToSpan};

const HEADING: &str = "What was measured";

#[derive(Debug, Args)]
#[group(id = "measured")]
pub(crate) struct Measured {
    /// The period's start: a day in UTC, a time with its zone, or how long ago [default: 30d]
    #[arg(long, value_name = "TIME", value_parser = time, help_heading = HEADING)]
    since: Option<Timestamp>,
    /// Its end; a day means its first moment [default: now]
    #[arg(long, value_name = "TIME", value_parser = time, help_heading = HEADING)]
    until: Option<Timestamp>,
    /// A calendar month in UTC, such as 2026-11
    #[arg(long, value_parser = month, conflicts_with_all = ["since", "until"], help_heading = HEADING)]
    month: Option<(Timestamp, Timestamp)>,
    /// Only this team [default: the key's, or all for an admin of the default team]
    #[arg(long, value_name = "NAME", help_heading = HEADING)]
    pub(crate) team: Option<String>,
    /// Only this sandbox
    #[arg(long, value_name = "ID", help_heading = HEADING)]
    pub(crate) sandbox: Option<String>,
}

impl Measured {
    pub(crate) fn period(&self) -> (Option<Timestamp>, Option<Timestamp>) {
        if self.month.is_some() { self.month.unzip() } else { (self.since, self.until) }
    }
}

fn midnight(day: Date) -> Option<Timestamp> {
    format!("{day}T00:00Z").parse().ok()
}

fn time(text: &str) -> Result<Timestamp, &'static str> {
    let text = text.trim();
    let ago = || Timestamp::now().checked_sub(parse_duration(text.trim_end_matches("ago")).ok()?).ok();
    // A time without a zone would also parse as its day.
    let day = || midnight(text.parse().ok().filter(|_| !text.contains(':'))?);
    let found = text.parse().ok().or_else(day).or_else(ago).or((text == "now").then(Timestamp::now));
    found.ok_or("a time looks like 2026-11-02, 2026-11-02T14:00Z or 7d")
}

fn month(text: &str) -> Result<(Timestamp, Timestamp), &'static str> {
    let first = format!("{}-01", text.trim()).parse::<Date>().ok();
    let bounds = |first: Date| midnight(first).zip(midnight(first.checked_add(1.month()).ok()?));
    first.and_then(bounds).ok_or("a month looks like 2026-11")
}
