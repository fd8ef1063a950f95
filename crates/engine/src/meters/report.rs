//! Reading the meters over a period, and pricing what they show.

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use hibernal_catalog::{Among, Metered, Period};
use hibernal_cost::{Billable, MONTH, Overrides, Parts, Priced, RateCard, Survey, Usage};
use jiff::Timestamp;

use crate::admission::require;
use crate::model::{self, Figures, Quantity, Reading, SandboxId, StateKind, TeamId};
use crate::{Caller, Engine, Error, Result, Right};

const USUAL_PERIOD: Duration = Duration::from_hours(30 * 24);
const MOST_CARDS: usize = 8;
const IDLERS: usize = 20;
/// A running sandbox that was active more recently is in use.
const IDLE_AFTER: Duration = Duration::from_mins(1);

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Grouping {
    #[default]
    Sandbox,
    Owner,
    Team,
    /// Workers count toward their parent, and the others stand for themselves.
    Parent,
    Metadata(String),
}

impl FromStr for Grouping {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        match (text.trim(), text.trim().split_once([':', '.', '='])) {
            ("sandbox", _) => Ok(Self::Sandbox),
            ("owner", _) => Ok(Self::Owner),
            ("team", _) => Ok(Self::Team),
            ("parent", _) => Ok(Self::Parent),
            (_, Some(("metadata", key))) if !key.is_empty() => Ok(Self::Metadata(key.into())),
            _ => Err(format!("{text:?} is none of sandbox, owner, team, parent and metadata:KEY")),
        }
    }
}

/// Which meters, and when.
#[derive(Debug, Clone, Default)]
pub struct Scope {
    /// 30 days before `until` by default.
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// By default the caller's, or for the operator all.
    pub team: Option<String>,
    /// A name, or an id, even one that is long gone.
    pub sandbox: Option<String>,
}

#[derive(Debug, Default)]
pub struct UsageRow {
    /// Absent for those that lack the metadata key.
    pub key: Option<String>,
    pub team: Option<TeamId>,
    /// This and the next are set where the key is a sandbox.
    pub name: Option<String>,
    pub state: Option<StateKind>,
    pub usage: Usage,
    pub cost: Parts,
}

#[derive(Debug)]
pub struct UsageReport {
    pub period: Period,
    /// The dearest first.
    pub rows: Vec<UsageRow>,
    pub total: UsageRow,
}

/// What one sandbox has cost in the usual period.
#[derive(Debug, Clone, Copy)]
pub struct Tab {
    pub cost: f64,
    pub active_at: Timestamp,
}

#[derive(Debug)]
pub struct Idler {
    pub id: SandboxId,
    pub team: TeamId,
    pub labels: model::Labels,
    /// If it is left as it is.
    pub monthly_cost: f64,
}

#[derive(Debug)]
pub struct Costs {
    /// One for each card.
    pub priced: Vec<Priced>,
    /// The dearest under the first card.
    pub idlers: Vec<Idler>,
}

fn usage_of(figures: &Figures) -> Usage {
    let seconds = |quantity| figures[quantity] as f64 / 1000.0;
    let gib_seconds = |quantity| figures[quantity] as f64 / f64::from(1 << 20);
    // Work is entered a little after it was done, which may be in the next period.
    let active = figures[Quantity::Active].min(figures[Quantity::Running]);
    Usage {
        sandboxes: 1,
        starts: figures[Quantity::Starts] as u64,
        active_seconds: active as f64 / 1000.0,
        waiting_seconds: (figures[Quantity::Running] - active) as f64 / 1000.0,
        frozen_seconds: seconds(Quantity::Frozen),
        asleep_seconds: seconds(Quantity::Asleep),
        archived_seconds: seconds(Quantity::Archived),
        removed_seconds: seconds(Quantity::Removed),
        setup_seconds: seconds(Quantity::Setup),
        cpu_requested_seconds: seconds(Quantity::CpuRequested),
        cpu_used_seconds: seconds(Quantity::CpuUsed),
        memory_requested_gib_seconds: gib_seconds(Quantity::MemoryRequested),
        memory_used_gib_seconds: gib_seconds(Quantity::MemoryUsed),
        disk_requested_gib_seconds: gib_seconds(Quantity::DiskRequested),
        pool_logical_gib_seconds: gib_seconds(Quantity::PoolLogical),
        pool_physical_gib_seconds: gib_seconds(Quantity::PoolPhysical),
        snapshot_logical_gib_seconds: gib_seconds(Quantity::SnapshotLogical),
        snapshot_physical_gib_seconds: gib_seconds(Quantity::SnapshotPhysical),
        store_logical_gib_seconds: gib_seconds(Quantity::StoreLogical),
        store_physical_gib_seconds: gib_seconds(Quantity::StorePhysical),
        store_reads: figures[Quantity::StoreReads] as u64,
        store_writes: figures[Quantity::StoreWrites] as u64,
        egress_bytes: figures[Quantity::EgressBytes] as u64,
    }
}

impl Scope {
    fn period(&self) -> Result<Period> {
        let end = self.until.unwrap_or(Timestamp::MAX).clamp(Timestamp::UNIX_EPOCH, Timestamp::now());
        let since = self.since.unwrap_or(end - USUAL_PERIOD);
        require(since <= end, || format!("the period would start at {since:.0}, after its end at {end:.0}"))?;
        Ok(Period::around(since, self.until))
    }
}

/// One that is present, and not in use.
fn idler(meter: Metered, card: &RateCard, period: Period) -> Option<Idler> {
    let Metered { sandbox: id, team, labels, rates, .. } = meter;
    let is_in_use = labels.state == StateKind::Running && labels.active_at + IDLE_AFTER > period.until;
    let month = Reading { rates, ..Reading::default() }.totals_at(1000 * MONTH as i64);
    let monthly_cost = card.price(&card.billable(&usage_of(&month))).total;
    (StateKind::PRESENT.contains(&labels.state) && !is_in_use).then_some(Idler {
        id,
        team,
        labels,
        monthly_cost,
    })
}

impl Engine {
    /// The card by which reports are priced, and whether it is only the example.
    pub fn rates(&self) -> (&RateCard, bool) {
        (self.settings.rates.as_ref().unwrap_or_else(|| RateCard::example()), self.settings.rates.is_none())
    }

    async fn read_meters(
        self: &Arc<Self>,
        caller: &Caller,
        scope: &Scope,
        with_metadata: bool,
        mut visit: impl FnMut(Metered, Period) + Send,
    ) -> Result<Period> {
        caller.require(Right::Look)?;
        let is_one = scope.team.is_some() || caller.right() < Right::Operate;
        let team = is_one.then(|| self.team(caller, scope.team.as_deref())).transpose()?;
        let team = team.as_ref().map(|team| &team.id);
        let own = match scope.sandbox.as_deref() {
            Some(reference) => Some([self.metered_sandbox(caller, team, reference).await?]),
            None => None,
        };
        // A report over many holds a connection for a second or so, and the other queries need theirs.
        let _alone =
            futures_util::future::OptionFuture::from(own.is_none().then(|| self.reporting.lock())).await;
        scope.period()?;
        let among = own.as_ref().map_or(team.map_or(Among::All, Among::Team), |own| Among::Sandboxes(own));
        self.settle_meters(among).await?;
        let period = scope.period()?;
        self.catalog.usage(among, period, with_metadata, |meter| visit(meter, period)).await?;
        Ok(period)
    }

    async fn metered_sandbox(
        &self,
        caller: &Caller,
        team: Option<&TeamId>,
        reference: &str,
    ) -> Result<SandboxId> {
        let id = match reference.parse() {
            Ok(id) => Some(id),
            Err(_) => self.catalog.sandbox_named(team.unwrap_or(&caller.team), reference).await?,
        };
        let meter = self.catalog.meter(&id.ok_or_else(|| Error::no_sandbox(reference))?).await?;
        let meter = meter.filter(|meter| team.is_none_or(|team| meter.team == *team));
        meter.map(|meter| meter.sandbox).ok_or_else(|| Error::no_sandbox(reference))
    }

    pub async fn usage_report(
        self: &Arc<Self>,
        caller: &Caller,
        scope: &Scope,
        by: &Grouping,
    ) -> Result<UsageReport> {
        let (card, mut total) = (self.rates().0, (Usage::default(), Billable::default()));
        let (mut places, mut rows) = (HashMap::new(), Vec::<(UsageRow, Billable)>::new());
        let visit = |Metered { sandbox, team, labels, mut metadata, figures, .. }, _| {
            let is_own = *by == Grouping::Sandbox || (*by == Grouping::Parent && labels.parent.is_none());
            let key = match by {
                Grouping::Sandbox => Some(sandbox.to_string()),
                Grouping::Parent => Some(labels.parent.unwrap_or(sandbox).to_string()),
                Grouping::Owner => Some(labels.owner),
                Grouping::Team => Some(team.to_string()),
                Grouping::Metadata(key) => metadata.remove(key),
            };
            let place = match by {
                Grouping::Sandbox => rows.len(),
                _ => *places.entry((team.clone(), key.clone())).or_insert(rows.len()),
            };
            if place == rows.len() {
                rows.push((UsageRow { key, team: Some(team), ..UsageRow::default() }, Billable::default()));
            }
            let ((row, billable), usage) = (&mut rows[place], usage_of(&figures));
            if is_own {
                (row.name, row.state) = (labels.name, Some(labels.state));
            }
            let more = card.billable(&usage);
            for sums in [(&mut row.usage, billable), (&mut total.0, &mut total.1)] {
                *sums.0 += usage;
                *sums.1 += more;
            }
        };
        let period = self.read_meters(caller, scope, matches!(by, Grouping::Metadata(_)), visit).await?;
        let rows = tokio::task::block_in_place(|| {
            let price = |(row, billable)| UsageRow { cost: card.price(&billable), ..row };
            let mut rows: Vec<_> = rows.into_iter().map(price).collect();
            // Costs are not negative, so their bits are in their order.
            rows.sort_by_cached_key(|row| (std::cmp::Reverse(row.cost.total.to_bits()), row.key.clone()));
            rows
        });
        let total = UsageRow { usage: total.0, cost: card.price(&total.1), ..UsageRow::default() };
        Ok(UsageReport { period, rows, total })
    }

    /// For some of the caller's records. What processes have done in the last few seconds may be missing.
    pub async fn tabs(&self, records: &[model::Sandbox]) -> Result<HashMap<SandboxId, Tab>> {
        let ids: Vec<_> = records.iter().map(|record| record.id.clone()).collect();
        let (card, mut tabs) = (self.rates().0, HashMap::new());
        let visit = |meter: Metered| {
            let cost = card.price(&card.billable(&usage_of(&meter.figures))).total;
            tabs.insert(meter.sandbox, Tab { cost, active_at: meter.labels.active_at });
        };
        self.catalog.usage(Among::Sandboxes(&ids), Scope::default().period()?, false, visit).await?;
        Ok(tabs)
    }

    /// Prices what was measured, and compares ways of doing the same work for a month. Without `cards` it takes the
    /// server's.
    pub async fn costs(
        self: &Arc<Self>,
        caller: &Caller,
        scope: &Scope,
        mut cards: Vec<RateCard>,
        overrides: &Overrides,
    ) -> Result<Costs> {
        require(cards.len() <= MOST_CARDS, || {
            format!("at most {MOST_CARDS} rate cards are compared at once")
        })?;
        cards.extend(cards.is_empty().then(|| self.rates().0.clone()));
        let (mut survey, mut billables) = (Survey::default(), vec![Billable::default(); cards.len()]);
        let (mut idlers, mut first) = (Vec::new(), Timestamp::MAX);
        let cut = |idlers: &mut Vec<Idler>| {
            idlers.sort_by(|one, other| other.monthly_cost.total_cmp(&one.monthly_cost));
            idlers.truncate(IDLERS);
        };
        let visit = |meter: Metered, period| {
            let usage = usage_of(&meter.figures);
            survey.add(&usage, meter.labels.parent.is_some() && scope.sandbox.is_none());
            billables.iter_mut().zip(&cards).for_each(|(sum, card)| *sum += card.billable(&usage));
            first = first.min(meter.began_at);
            idlers.extend(idler(meter, &cards[0], period));
            if idlers.len() > 10 * IDLERS {
                cut(&mut idlers);
            }
        };
        let Period { since, until, .. } = self.read_meters(caller, scope, false, visit).await?;
        cut(&mut idlers);
        // Time before there was any sandbox would only water the figures down.
        let since = first.clamp(since, until);
        let workload =
            survey.workload(until.duration_since(since).as_secs_f64(), overrides).map_err(Error::invalid)?;
        let price = |(card, billable): (RateCard, _)| card.priced(&workload, Some((&billable, since, until)));
        Ok(Costs { priced: cards.into_iter().zip(billables).map(price).collect(), idlers })
    }
}
