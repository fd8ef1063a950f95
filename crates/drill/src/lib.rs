//! The drill: break a sandbox in each of several ways, and look for evidence that the work in it has survived.
//!
//! It knows nothing of Hibernal's insides, and trusts no provider's word for what was kept.

mod e2b;
mod fixture;
mod http;
mod opensandbox;
mod provider;
mod report;
mod shell;
mod tariff;
mod trial;

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use serde::Serialize;
use tokio_util::sync::CancellationToken;

pub use self::e2b::E2b;
pub use self::fixture::Fixture;
pub use self::opensandbox::OpenSandbox;
pub use self::provider::Provider;
pub use self::report::{Budgets, CaseReport, Conditions, Report, Spread};
pub use self::shell::Commands;
pub use self::tariff::Tariff;
use self::trial::{Outcome, Trial};

const RETRY: Duration = Duration::from_millis(250);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Case {
    Pause,
    /// The sandbox's own timeout pauses it.
    Timeout,
    /// The client's connection breaks while a tool runs.
    Reconnect,
    /// The tool's process is killed after its effect.
    Killed,
    /// The tool has finished, the client never gets its receipt, and the sandbox restarts.
    Receipt,
    HostLoss,
}

#[derive(Debug)]
pub struct Drill<P> {
    pub provider: P,
    pub fixture: Fixture,
    pub cases: Vec<Case>,
    pub runs: usize,
    pub concurrency: usize,
    /// How long a sandbox stays paused.
    pub idle: Duration,
    /// The most that any one step may take.
    pub patience: Duration,
    /// Kills the server or its host, and brings it back.
    pub crash_command: Option<String>,
    pub budgets: Budgets,
    pub tariff: Option<Tariff>,
    /// Ends the drill early. It still removes what it has made.
    pub cancelled: CancellationToken,
    /// Those that have been made and not yet removed.
    pub sandboxes: Mutex<Vec<String>>,
    pub has_crashed: AtomicBool,
}

impl<P: Provider> Drill<P> {
    /// `progress` hears of each trial that ends, with its failure if it had one.
    pub async fn run(&self, progress: impl Fn(Case, Option<&str>)) -> Report {
        let mut results = Vec::new();
        for &case in &self.cases {
            let note = |outcome: &Outcome| progress(case, outcome.failure.as_deref());
            let outcomes = match case {
                Case::HostLoss => self.run_through_crashes(note).await,
                _ => {
                    let wanted = stream::iter(0..self.runs).take_until(self.cancelled.cancelled());
                    let trials = wanted.map(|_| async { self.finish(self.prepare(case).await).await });
                    trials.buffered(self.concurrency).filter_map(async |it| it).inspect(note).collect().await
                }
            };
            results.push((case, outcomes));
        }
        Report::new(self.runs, &results, self.budgets, self.tariff.as_ref(), self.remove_the_rest().await)
    }

    /// A crash hits every sandbox at once, so these go in batches.
    async fn run_through_crashes(&self, note: impl Fn(&Outcome)) -> Vec<Outcome> {
        let mut outcomes = Vec::new();
        while outcomes.len() < self.runs && !self.cancelled.is_cancelled() {
            let count = self.concurrency.min(self.runs - outcomes.len());
            let trials = join_all((0..count).map(|_| self.prepare(Case::HostLoss))).await;
            // Nobody's host is killed for nothing.
            let is_worth_it = trials.iter().any(|(_, _, trial)| matches!(trial, Some(Ok(_))))
                && !self.cancelled.is_cancelled();
            self.has_crashed.fetch_or(is_worth_it, Ordering::Relaxed);
            let crashed = match self.crash_command.as_ref().filter(|_| is_worth_it) {
                Some(command) => self
                    .patiently(shell::run_here(command, &[]))
                    .await
                    .map(drop)
                    .map_err(|error| format!("{error:#}")),
                None => Ok(()),
            };
            let finishes = trials.into_iter().map(|(began, id, trial)| {
                let crashed = crashed.clone().map_err(anyhow::Error::msg).context("the crash command failed");
                self.finish((began, id, trial.map(|trial| crashed.and(trial))))
            });
            outcomes.extend(join_all(finishes).await.into_iter().flatten().inspect(&note));
            if crashed.is_err() {
                break;
            }
        }
        outcomes
    }

    /// Cancelling does not give up a create, since its sandbox could then not be removed.
    async fn prepare(&self, case: Case) -> Prepared<'_, P> {
        let began = Instant::now();
        match self.patiently(self.provider.create()).await.context("cannot create a sandbox") {
            Err(error) => (began, None, Some(Err(error))),
            Ok(id) => {
                self.made().push(id.clone());
                (
                    began,
                    Some(id.clone()),
                    self.cancelled.run_until_cancelled(Trial::prepare(self, id, case)).await,
                )
            }
        }
    }

    async fn finish(&self, (began, id, trial): Prepared<'_, P>) -> Option<Outcome> {
        let (was_made, mut paused) = (id.is_some(), Duration::ZERO);
        let outcome = match trial {
            Some(Ok(trial)) => {
                paused = trial.paused;
                self.cancelled.run_until_cancelled(trial.recover()).await
            }
            Some(Err(error)) => Some(Outcome::failed(&error)),
            None => None,
        };
        if let Some(id) = id
            && self.patiently(self.provider.remove(&id)).await.is_ok()
        {
            self.made().retain(|other| *other != id);
        }
        let lifetime = if was_made { began.elapsed() } else { Duration::ZERO };
        let cost = self.tariff.as_ref().map(|tariff| tariff.price(lifetime, paused));
        outcome.map(|outcome| Outcome { lifetime_seconds: lifetime.as_secs_f64(), cost, ..outcome })
    }

    pub fn made(&self) -> std::sync::MutexGuard<'_, Vec<String>> {
        self.sandboxes.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    /// Returns what is wrong with each that is left.
    async fn remove_the_rest(&self) -> Vec<String> {
        let (mut ids, mut left) = (self.made().clone(), Vec::new());
        match self.persistently(|| self.provider.strays()).await {
            Ok(strays) => ids.extend(strays),
            Err(error) => left.push(format!("any whose create was not answered: {error:#}")),
        }
        ids.sort_unstable();
        ids.dedup();
        let remove = async |id: String| {
            self.persistently(|| self.provider.remove(&id))
                .await
                .err()
                .map(|error| format!("{id}: {error:#}"))
        };
        left.extend(join_all(ids.into_iter().map(remove)).await.into_iter().flatten());
        left
    }

    /// After a crash, a server may take a while to answer.
    async fn persistently<T, F: Future<Output = Result<T>>>(&self, step: impl Fn() -> F) -> Result<T> {
        let ends = Instant::now()
            + if self.has_crashed.load(Ordering::Relaxed) { self.patience } else { Duration::ZERO };
        loop {
            match self.patiently(step()).await {
                Err(_) if Instant::now() < ends => tokio::time::sleep(RETRY).await,
                result => return result,
            }
        }
    }

    async fn patiently<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        let done = tokio::time::timeout(self.patience, step).await.ok();
        done.with_context(|| format!("there was no answer in {} s", self.patience.as_secs()))?
    }
}

/// When it began, the sandbox if one was made, and its trial unless the drill was cancelled.
type Prepared<'a, P> = (Instant, Option<String>, Option<Result<Trial<'a, P>>>);
