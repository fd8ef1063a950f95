//! What the drill has found.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use crate::Case;
use crate::trial::Outcome;

/// Each is for the 95th percentile of every case.
#[derive(Debug, Clone, Copy, Default)]
pub struct Budgets {
    pub api_reply: Option<Duration>,
    pub runtime_ready: Option<Duration>,
    pub task_complete: Option<Duration>,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub passed: bool,
    pub runs: usize,
    pub cases: Vec<CaseReport>,
    /// Sandboxes that could not be removed, and why.
    pub left_behind: Vec<String>,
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
    /// How often each failure came.
    pub failures: BTreeMap<String, usize>,
    pub over_budget: Vec<String>,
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
        Self {
            case,
            passed: count(|trial| trial.failure.is_none()),
            failed: count(|trial| trial.failure.is_some()),
            memory_kept: count(|trial| trial.memory_kept == Some(true)),
            outcome_unknown: count(|trial| trial.outcome_unknown),
            api_reply_ms: spread("the API's reply", budgets.api_reply, |trial| trial.api_reply_ms),
            runtime_ready_ms: spread("getting ready", budgets.runtime_ready, |trial| trial.runtime_ready_ms),
            task_complete_ms: spread("completing the task", budgets.task_complete, |trial| {
                trial.task_complete_ms
            }),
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
        left_behind: Vec<String>,
    ) -> Self {
        let cases: Vec<_> =
            results.iter().map(|(case, trials)| CaseReport::new(*case, trials, budgets)).collect();
        let passed = left_behind.is_empty()
            && cases.iter().all(|case| case.passed == runs && case.over_budget.is_empty());
        Self { passed, runs, cases, left_behind }
    }
}
