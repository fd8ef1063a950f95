//! A sum that can show its arithmetic.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Rebuilds,
    ActiveCompute,
    RetainedStorage,
    IdleTime,
    Lifecycle,
    Platform,
    Operations,
}

impl Part {
    pub const ALL: [Self; 7] = [
        Self::Rebuilds,
        Self::ActiveCompute,
        Self::RetainedStorage,
        Self::IdleTime,
        Self::Lifecycle,
        Self::Platform,
        Self::Operations,
    ];

    pub fn title(self) -> &'static str {
        match self {
            Self::Rebuilds => "rebuilds",
            Self::ActiveCompute => "active compute",
            Self::RetainedStorage => "retained storage",
            Self::IdleTime => "idle time",
            Self::Lifecycle => "export, reset, clean-up",
            Self::Platform => "platform",
            Self::Operations => "operating effort",
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Parts {
    pub rebuilds: f64,
    pub active_compute: f64,
    pub retained_storage: f64,
    pub idle_time: f64,
    /// Export, reset and clean-up.
    pub lifecycle: f64,
    pub platform: f64,
    /// People's time.
    pub operations: f64,
    pub total: f64,
}

impl Parts {
    fn slot(&mut self, part: Part) -> &mut f64 {
        match part {
            Part::Rebuilds => &mut self.rebuilds,
            Part::ActiveCompute => &mut self.active_compute,
            Part::RetainedStorage => &mut self.retained_storage,
            Part::IdleTime => &mut self.idle_time,
            Part::Lifecycle => &mut self.lifecycle,
            Part::Platform => &mut self.platform,
            Part::Operations => &mut self.operations,
        }
    }

    pub fn of(mut self, part: Part) -> f64 {
        *self.slot(part)
    }
}

/// Takes products, each of amounts with their units.
pub(crate) trait Adder {
    fn add(&mut self, part: Part, factors: &[(f64, &str)]);
}

fn product(factors: &[(f64, &str)]) -> f64 {
    factors.iter().map(|(amount, _)| amount).product()
}

impl Adder for Parts {
    fn add(&mut self, part: Part, factors: &[(f64, &str)]) {
        let cost = product(factors);
        let slot = self.slot(part);
        *slot = tidy(*slot + cost);
        self.total = tidy(self.total + cost);
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Line {
    pub part: Part,
    /// The product that gives the cost.
    pub arithmetic: String,
    pub cost: f64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Sheet {
    #[serde(flatten)]
    pub parts: Parts,
    /// Those that are not 0.
    pub lines: Vec<Line>,
}

impl Adder for Sheet {
    fn add(&mut self, part: Part, factors: &[(f64, &str)]) {
        if product(factors) > 0.0 {
            let terms: Vec<_> = factors.iter().map(|(it, unit)| format!("{} {unit}", plain(*it))).collect();
            self.lines.push(Line { part, arithmetic: terms.join(" × "), cost: tidy(product(factors)) });
            self.parts.add(part, factors);
        }
    }
}

/// Without the noise in a float's last digits.
pub(crate) fn tidy(amount: f64) -> f64 {
    (amount * 1e12).round() / 1e12
}

/// To six significant digits, or else whole, and never with an exponent.
pub fn plain(amount: f64) -> String {
    let decimals = (5.0 - amount.abs().log10().floor()).clamp(0.0, 20.0) as usize;
    let text = format!("{amount:.decimals$}");
    if decimals == 0 { text } else { text.trim_end_matches('0').trim_end_matches('.').into() }
}
