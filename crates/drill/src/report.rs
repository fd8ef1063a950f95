//! What the drill has found.

use std::collections::BTreeMap;
use std::time::Duration;

use hibernal_cost::plain;
use serde::Serialize;

use crate::trial::Outcome;
use crate::{Case, Tariff};

/// Each holds for every case, and the times for its 95th percentile.
#[derive(Debug, Clone, Copy, Default)]
pub struct Budgets {
    pub api_reply: Option<Duration>,
    pub runtime_ready: Option<Duration>,
    pub task_complete: Option<Duration>,
    /// For each successful task.
    pub cost: Option<f64>,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub passed: bool,
    pub conditions: Conditions,
    /// The rate card's.
    pub currency: Option<String>,
    pub runs: usize,
    pub cases: Vec<CaseReport>,
    /// Sandboxes that could not be removed, and why.
    pub left_behind: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Conditions {
    /// Every trial has passed.
    pub recovery: bool,
    /// No time is over its budget.
    pub speed: bool,
    /// Every case has a cost for each successful task, within any budget. Absent without a rate card.
    pub cost: Option<bool>,
}

#[derive(Debug, Serialize)]
pub struct CaseReport {
    pub case: Case,
    pub passed: usize,
    pub failed: usize,
    pub memory_kept: usize,
    pub outcome_unknown: usize,
    /// Of the trials that passed.
    pub api_reply_ms: Option<Spread>,
    pub runtime_ready_ms: Option<Spread>,
    pub task_complete_ms: Option<Spread>,
    /// That of all trials, over those that passed.
    pub cost_per_successful_task: Option<f64>,
    /// How often each failure came.
    pub failures: BTreeMap<String, usize>,
    pub over_budget: Vec<String>,
    #[serde(skip)]
    is_slow: bool,
    trials: Vec<Outcome>,
}

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Spread {
    pub median: f64,
    pub p95: f64,
    pub most: f64,
}

impl Spread {
    fn of(mut samples: Vec<f64>) -> Option<Self> {
        samples.sort_by(f64::total_cmp);
        let rank =
            |percent: usize| samples.get((samples.len() * percent).div_ceil(100).checked_sub(1)?).copied();
        Some(Self { median: rank(50)?, p95: rank(95)?, most: rank(100)? })
    }
}

impl CaseReport {
    fn new(case: Case, trials: &[Outcome], budgets: Budgets) -> Self {
        let count = |holds: fn(&Outcome) -> bool| trials.iter().filter(|trial| holds(trial)).count();
        let (mut failures, mut over_budget) = (BTreeMap::new(), Vec::new());
        trials
            .iter()
            .filter_map(|trial| trial.failure.clone())
            .for_each(|failure| *failures.entry(failure).or_default() += 1);
        let mut spread = |name: &str, budget: Option<Duration>, time: fn(&Outcome) -> Option<f64>| {
            let spread =
                Spread::of(trials.iter().filter(|trial| trial.failure.is_none()).filter_map(time).collect())?;
            let over =
                budget.map(|budget| 1000.0 * budget.as_secs_f64()).filter(|budget| spread.p95 > *budget);
            over_budget.extend(
                over.map(|budget| format!("{name} took {:.1} ms, and the budget is {budget} ms", spread.p95)),
            );
            Some(spread)
        };
        let api_reply_ms = spread("the API's reply", budgets.api_reply, |trial| trial.api_reply_ms);
        let runtime_ready_ms = spread("getting ready", budgets.runtime_ready, |trial| trial.runtime_ready_ms);
        let task_complete_ms =
            spread("completing the task", budgets.task_complete, |trial| trial.task_complete_ms);
        let (passed, is_slow) = (count(|trial| trial.failure.is_none()), !over_budget.is_empty());
        let spent: Option<f64> = trials.iter().map(|trial| trial.cost).sum();
        let cost = spent.filter(|_| passed > 0).map(|spent| spent / passed as f64);
        over_budget.extend(cost.zip(budgets.cost).filter(|(cost, budget)| cost > budget).map(
            |(cost, budget)| {
                format!("a successful task cost {}, and the budget is {}", plain(cost), plain(budget))
            },
        ));
        Self {
            case,
            passed,
            is_slow,
            cost_per_successful_task: cost,
            failed: count(|trial| trial.failure.is_some()),
            memory_kept: count(|trial| trial.memory_kept == Some(true)),
            outcome_unknown: count(|trial| trial.outcome_unknown),
            api_reply_ms,
            runtime_ready_ms,
            task_complete_ms,
            failures,
            over_budget,
            trials: trials.into(),
        }
    }
}

impl Report {
    pub(crate) fn new(
        runs: usize,
        results: &[(Case, Vec<Outcome>)],
        budgets: Budgets,
        tariff: Option<&Tariff>,
        left_behind: Vec<String>,
    ) -> Self {
        let cases: Vec<_> =
            results.iter().map(|(case, trials)| CaseReport::new(*case, trials, budgets)).collect();
        let is_cheap = |cost| budgets.cost.is_none_or(|budget| cost <= budget);
        let conditions = Conditions {
            recovery: cases.iter().all(|case| case.passed == runs),
            speed: !cases.iter().any(|case| case.is_slow),
            cost: tariff
                .map(|_| cases.iter().all(|case| case.cost_per_successful_task.is_some_and(is_cheap))),
        };
        let passed = left_behind.is_empty()
            && conditions.recovery
            && conditions.speed
            && conditions.cost != Some(false);
        let currency = tariff.map(|tariff| tariff.card.currency.clone());
        Self { passed, conditions, currency, runs, cases, left_behind }
    }
}
