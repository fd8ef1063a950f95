//! What a provider charges.

use std::sync::LazyLock;

use jiff::civil::Date;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

const MAX_PRICE: f64 = 1e12;
const MAX_TEXT: usize = 500;

/// In the card's currency.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, ToSchema)]
pub struct Price(pub f64);

impl TryFrom<f64> for Price {
    type Error = String;

    fn try_from(amount: f64) -> Result<Self, String> {
        match amount {
            ..0.0 => Err(format!("a price cannot be negative, as {amount} is")),
            0.0..=MAX_PRICE => Ok(Self(amount.abs())),
            _ => Err(format!("{amount:e} is no price")),
        }
    }
}

impl<'de> Deserialize<'de> for Price {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "a price is a bare number such as 0.09, with no quotes or currency")]
        enum Bare {
            Number(f64),
        }
        let Bare::Number(amount) = Bare::deserialize(from)?;
        amount.try_into().map_err(D::Error::custom)
    }
}

/// Which amount of a resource is billed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    #[default]
    Requested,
    Actual,
    Greater,
}

impl Basis {
    pub(crate) fn pick(self, requested: f64, actual: f64) -> f64 {
        match self {
            Self::Requested => requested,
            Self::Actual => actual,
            Self::Greater => requested.max(actual),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RateCard {
    #[serde(default, deserialize_with = "text")]
    pub name: Option<String>,
    /// The day on which the prices held.
    #[serde(default, deserialize_with = "date")]
    #[schema(value_type = Option<String>, format = Date)]
    pub date: Option<Date>,
    /// Where they come from.
    #[serde(default, deserialize_with = "text")]
    pub source: Option<String>,
    /// Three capitals; `USD` by default.
    #[serde(default = "dollars", deserialize_with = "currency")]
    pub currency: String,
    pub cpu_core_second: Price,
    pub memory_gib_second: Price,
    pub storage_gib_month: Price,
    /// 1 by default.
    #[serde(default = "one", deserialize_with = "vcpus")]
    pub vcpus_per_core: f64,
    #[serde(default)]
    pub cpu_basis: Basis,
    #[serde(default)]
    pub memory_basis: Basis,
    /// `actual` by default.
    #[serde(default = "actual")]
    pub storage_basis: Basis,
    /// Each run is rounded up to a multiple of this, such as `1min`.
    #[serde(default, with = "increment")]
    #[schema(value_type = String)]
    pub minimum_increment: f64,
    /// By default that of storage.
    pub snapshot_gib_month: Option<Price>,
    /// For all that is in the object store. Without it, one copy of a disk is billed as storage wherever it is.
    pub archive_gib_month: Option<Price>,
    /// For each request to the object store.
    #[serde(default)]
    pub request: Price,
    #[serde(default)]
    pub egress_gib: Price,
    #[serde(default)]
    pub fixed_month: Price,
}

impl RateCard {
    pub const EXAMPLE: &str = include_str!("../../../examples/rates.toml");

    pub fn example() -> &'static Self {
        static CARD: LazyLock<RateCard> =
            LazyLock::new(|| RateCard::from_toml(RateCard::EXAMPLE).expect("a test reads the example"));
        &CARD
    }

    /// A complaint names the line at fault.
    pub fn from_toml(text: &str) -> Result<Self, String> {
        toml::from_str(text).map_err(|error: toml::de::Error| {
            let message = error.message().replace("field", "key");
            let Some(span) = error.span().filter(|_| !message.starts_with("missing key")) else {
                return message;
            };
            let index = text.bytes().take(span.start).filter(|byte| *byte == b'\n').count();
            let line = text.lines().nth(index).unwrap_or_default().trim();
            format!("line {} ({line:.80}): {message}", index + 1)
        })
    }

    pub(crate) fn vcpu_second(&self) -> f64 {
        self.cpu_core_second.0 / self.vcpus_per_core
    }

    pub(crate) fn snapshot_price(&self) -> f64 {
        self.snapshot_gib_month.unwrap_or(self.storage_gib_month).0
    }

    /// The seconds that the minimum increment adds to a run.
    pub(crate) fn rounding(&self, run: f64) -> f64 {
        // A run that is a multiple but for a float's error is not rounded up.
        let steps = (crate::ratio(run, self.minimum_increment) - 1e-9).ceil();
        (steps * self.minimum_increment - run).max(0.0)
    }
}

fn dollars() -> String {
    "USD".into()
}

fn one() -> f64 {
    1.0
}

fn actual() -> Basis {
    Basis::Actual
}

fn require<T, E: serde::de::Error>(value: T, holds: impl FnOnce(&T) -> bool, rule: &str) -> Result<T, E> {
    Some(value).filter(holds).ok_or_else(|| E::custom(rule))
}

fn text<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    let fits = |text: &Option<String>| text.as_ref().is_none_or(|text| text.len() <= MAX_TEXT);
    require(Option::deserialize(from)?, fits, &format!("this has at most {MAX_TEXT} bytes"))
}

fn currency<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    let is_code = |code: &String| code.len() == 3 && code.bytes().all(|byte| byte.is_ascii_uppercase());
    require(String::deserialize(from)?.trim().to_uppercase(), is_code, "a currency is a code such as EUR")
}

fn vcpus<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
    require(f64::deserialize(from)?, |count| (0.01..=1024.0).contains(count), "a core has 0.01 to 1024 vCPUs")
}

/// With or without quotes.
fn date<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Date>, D::Error> {
    let day = |value: toml::Value| {
        let text = value.as_datetime().map(ToString::to_string).or(value.as_str().map(String::from));
        let day = text.and_then(|text| text.trim().parse().ok());
        day.ok_or_else(|| D::Error::custom("a date looks like 2026-11-02"))
    };
    Option::deserialize(from)?.map(day).transpose()
}

mod increment {
    use std::time::Duration;

    use serde::de::Error as _;
    use serde::{Deserialize, Deserializer, Serializer};

    const LONGEST: Duration = Duration::from_hours(24);

    pub(super) fn serialize<S: Serializer>(seconds: &f64, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&humantime::format_duration(Duration::from_secs_f64(*seconds)))
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
        let span =
            String::deserialize(from).ok().and_then(|text| humantime::parse_duration(text.trim()).ok());
        let unfit = || D::Error::custom("this is a duration of up to a day, with a unit, such as \"1min\"");
        span.filter(|span| *span <= LONGEST).map(|span| span.as_secs_f64()).ok_or_else(unfit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn card_reads_the_same_however_it_is_saved_and_through_json() {
        let text = format!("{}minimum_increment = \"1.5 min\"\n", RateCard::EXAMPLE);
        let card = RateCard::from_toml(&text).unwrap();
        assert_eq!((card.minimum_increment, card.date), (90.0, Some(Date::constant(2026, 11, 2))));
        let quoted = text.replace("2026-11-02", "\"2026-11-02\"");
        for other in [format!("\u{feff}{text}"), text.replace('\n', " \r\n"), quoted] {
            assert_eq!(RateCard::from_toml(&other).unwrap(), card);
        }
        assert_eq!(serde_json::from_value::<RateCard>(serde_json::json!(card)).unwrap(), card);
    }

    #[test]
    fn fault_is_named_with_its_line() {
        for (line, complaint) in [
            ("egress_gib = -0.01", "cannot be negative"),
            ("egress_gib = nan", "is no price"),
            ("egress_gib = \"$0.09\"", "a bare number"),
            ("egress_gb = 1", "unknown key `egress_gb`"),
            ("minimum_increment = 60", "with a unit"),
            ("cpu_basis = \"peak\"", "`requested`, `actual`, `greater`"),
            ("currency = \"$\"", "such as EUR"),
        ] {
            let error = RateCard::from_toml(&format!("{}{line}\n", RateCard::EXAMPLE)).unwrap_err();
            assert!(
                error.starts_with(&format!("line 10 ({line}): ")) && error.contains(complaint),
                "{error}"
            );
        }
        assert_eq!(RateCard::from_toml("name = \"x\"").unwrap_err(), "missing key `cpu_core_second`");
    }
}
