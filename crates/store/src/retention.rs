//! Which past saves are kept.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use jiff::Timestamp;

use crate::SaveId;

/// Rules of the form "one for each `every`, up to this `age`". A save stays if any rule keeps it, or if it is the newest.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Retention(Vec<(Duration, Duration)>);

impl Default for Retention {
    fn default() -> Self {
        let rules = [(10, 0), (2 * 60, 1), (48 * 60, 60), (30 * 24 * 60, 24 * 60)];
        Self(rules.map(|(age, every)| (Duration::from_mins(age), Duration::from_mins(every))).into())
    }
}

impl FromStr for Retention {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let rule = |text: &str| {
            let (age, every) = text.split_once('/')?;
            let every = if every.trim() == "all" { "0s" } else { every.trim() };
            humantime::parse_duration(age.trim()).ok().zip(humantime::parse_duration(every).ok())
        };
        let rules = if text.trim() == "off" { Some(Vec::new()) } else { text.split(',').map(rule).collect() };
        rules
            .map(Self)
            .ok_or_else(|| format!("{text:?} is neither \"off\" nor a list like \"{}\"", Self::default()))
    }
}

impl fmt::Display for Retention {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let span = |span: &Duration| {
            if span.is_zero() { "all".into() } else { humantime::format_duration(*span).to_string() }
        };
        let rules: Vec<_> =
            self.0.iter().map(|(age, every)| format!("{}/{}", span(age), span(every))).collect();
        formatter.write_str(&if rules.is_empty() { "off".into() } else { rules.join(",") })
    }
}

impl Retention {
    pub(crate) const NEWEST_ONLY: Self = Self(Vec::new());

    /// Periods are counted from 1970 and keep their last save, so thinning twice drops no more than thinning once.
    pub(crate) fn thin(&self, history: &[SaveId], now: Timestamp) -> Vec<SaveId> {
        let keeps = |save: &SaveId, next: &SaveId, (age, every): &(Duration, Duration)| {
            let period = |save: &SaveId| (save.at.as_millisecond() as u128).checked_div(every.as_millis());
            now.duration_since(save.at).as_millis() < age.as_millis() as i128
                && (period(save).is_none() || period(save) != period(next))
        };
        let past =
            history.windows(2).filter(|pair| self.0.iter().any(|rule| keeps(&pair[0], &pair[1], rule)));
        past.map(|pair| pair[0]).chain(history.last().copied()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn history_thins_with_age_and_never_loses_the_newest() {
        let retention: Retention = " 1min/all, 1h/10min ".parse().unwrap();
        let at = |seconds: i64| Timestamp::from_second(1_800_000_000 + seconds).unwrap();
        let history: Vec<_> =
            (0..7200).step_by(20).map(|second| SaveId { generation: 1, term: 0, at: at(second) }).collect();
        let kept = retention.thin(&history, at(7200));
        let seconds: Vec<_> = kept.iter().map(|save| save.at.duration_since(at(0)).as_secs()).collect();
        assert_eq!(seconds, [4180, 4780, 5380, 5980, 6580, 7160, 7180]);
        assert_eq!(retention.thin(&kept, at(7200)), kept);
        assert_eq!(retention.thin(&history, at(1_000_000)), [history[359]]);
        assert_eq!(Retention::default().to_string().parse(), Ok(Retention::default()));
        assert!("1h".parse::<Retention>().is_err() && "".parse::<Retention>().is_err());
    }
}
