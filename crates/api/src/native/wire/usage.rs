//! Messages about usage and cost.

use std::collections::BTreeMap;

use hibernal_engine::cost::{Overrides, Parts, Priced, RateCard, Usage};
use hibernal_engine::model::StateKind;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Sandbox;

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct UsageQuery {
    /// `sandbox`, the default; `owner`, `team`, `parent` or `metadata:KEY`.
    pub by: Option<String>,
    /// Rounded down to the hour. 30 days before `until` by default.
    pub since: Option<Timestamp>,
    /// Rounded up to the hour. Now by default.
    pub until: Option<Timestamp>,
    /// By default the key's, or all for an admin of the default team.
    pub team: Option<String>,
    /// Only this one. An id will do however long ago it was removed.
    pub sandbox: Option<String>,
    /// Only this many rows. The total still counts all.
    pub limit: Option<usize>,
    #[param(inline)]
    pub format: Option<UsageFormat>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum UsageFormat {
    /// The default.
    Json,
    /// The rows alone.
    Csv,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct UsageReport {
    pub since: Timestamp,
    pub until: Timestamp,
    pub pricing: Pricing,
    /// How many rows the limit has left out.
    pub omitted: usize,
    pub total: UsageRow,
    /// The dearest first.
    pub rows: Vec<UsageRow>,
}

/// The server's rate card.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Pricing {
    pub name: Option<String>,
    pub currency: String,
    /// True for a server that was started without `--rates`.
    pub example: bool,
}

impl From<(&RateCard, bool)> for Pricing {
    fn from((card, example): (&RateCard, bool)) -> Self {
        Self { name: card.name.clone(), currency: card.currency.clone(), example }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct UsageRow {
    /// The sandbox's id, the owner, the team or the metadata value. Null for those that lack the metadata key.
    pub key: Option<String>,
    pub team: Option<String>,
    /// This and the next are set where the key is a sandbox.
    pub name: Option<String>,
    #[schema(value_type = Option<String>)]
    pub state: Option<StateKind>,
    pub usage: Usage,
    /// Without the card's fixed cost.
    pub cost: Parts,
}

impl From<hibernal_engine::UsageRow> for UsageRow {
    fn from(
        hibernal_engine::UsageRow { key, team, name, state, usage, cost }: hibernal_engine::UsageRow,
    ) -> Self {
        Self { key, team: team.map(|team| team.to_string()), name, state, usage, cost }
    }
}

/// The period, the team and the sandbox are as for usage.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CostQuery {
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub team: Option<String>,
    pub sandbox: Option<String>,
    /// Up to 8; by default the server's.
    pub rates: Vec<RateCard>,
    /// Fields that replace those of the workload which the meters show.
    #[schema(value_type = Object)]
    pub workload: Overrides,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct CostReport {
    /// One for each card.
    pub priced: Vec<Priced>,
    /// Whether the card is the example, since neither the request nor the server has one.
    pub example: bool,
    /// The 20 that cost most under the first card, of those that are not in use.
    pub idle: Vec<IdleSandbox>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct IdleSandbox {
    pub id: String,
    pub name: Option<String>,
    pub team: String,
    pub owner: String,
    #[schema(value_type = String)]
    pub state: StateKind,
    /// When it last started or was active.
    pub active_at: Timestamp,
    /// If it is left as it is.
    pub monthly_cost: f64,
}

impl From<hibernal_engine::Idler> for IdleSandbox {
    fn from(hibernal_engine::Idler { id, team, labels, monthly_cost }: hibernal_engine::Idler) -> Self {
        let hibernal_engine::model::Labels { name, owner, state, active_at, .. } = labels;
        Self { id: id.to_string(), name, team: team.to_string(), owner, state, active_at, monthly_cost }
    }
}

#[derive(Debug, Serialize, ToSchema)]
pub struct Overview {
    pub sandboxes: Vec<OverviewRow>,
    /// Pass it as `after` for the next page. Null on the last.
    pub next: Option<String>,
    /// How many of the team's sandboxes are in each state, whatever the filter.
    pub counts: BTreeMap<String, i64>,
    pub pricing: Pricing,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct OverviewRow {
    #[serde(flatten)]
    pub sandbox: Sandbox,
    /// In the last 30 days.
    pub cost: Option<f64>,
    /// When it last started or was active.
    pub active_at: Option<Timestamp>,
}
