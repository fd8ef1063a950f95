//! One workload, done in three ways.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::sheet::{Adder, tidy};
use crate::{GIB, HOUR, MONTH, Part, Parts, RateCard, Sheet, Workload};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Way {
    Ephemeral,
    Persistent,
    Hybrid,
}

/// A month of one way of working.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Strategy {
    #[serde(flatten)]
    pub sheet: Sheet,
    /// Null without a task.
    pub per_task: Option<f64>,
    pub per_successful_task: Option<f64>,
    /// The total is this, and `slope` for each of an active workspace's tasks.
    pub base: f64,
    pub slope: f64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Comparison {
    pub workload: Workload,
    /// For a second of one sandbox that is active.
    pub compute_rate: f64,
    /// Every sandbox is built for its task, and thrown away.
    pub ephemeral: Strategy,
    /// Every sandbox is kept, workers too.
    pub persistent: Strategy,
    /// The workspace is kept, and its workers are disposable copies of it.
    pub hybrid: Strategy,
    /// By persistence, in the month.
    pub setup_seconds_saved: f64,
    pub setup_cost_saved: f64,
    /// The fewest tasks a month, for each active workspace, at which persistent costs less than ephemeral. Null if none.
    pub break_even_tasks: Option<u64>,
    pub hybrid_break_even_tasks: Option<u64>,
    /// The most tasks at which it does, where each task costs a kept workspace more than it saves.
    pub pays_up_to_tasks: Option<u64>,
    pub hybrid_pays_up_to_tasks: Option<u64>,
}

struct Model<'a> {
    card: &'a RateCard,
    work: &'a Workload,
}

impl RateCard {
    pub fn compare(&self, work: &Workload) -> Comparison {
        let model = Model { card: self, work };
        let [ephemeral, persistent, hybrid] =
            [Way::Ephemeral, Way::Persistent, Way::Hybrid].map(|way| model.strategy(way));
        let saved =
            work.active() * (1.0 + work.workers) * (work.tasks - work.rebuilds).max(0.0) * work.setup_seconds;
        Comparison {
            workload: work.clone(),
            compute_rate: tidy(model.active_rate()),
            setup_seconds_saved: saved,
            setup_cost_saved: tidy(saved * model.active_rate()),
            break_even_tasks: break_even(&ephemeral, &persistent),
            hybrid_break_even_tasks: break_even(&ephemeral, &hybrid),
            pays_up_to_tasks: last_that_pays(&ephemeral, &persistent),
            hybrid_pays_up_to_tasks: last_that_pays(&ephemeral, &hybrid),
            ephemeral,
            persistent,
            hybrid,
        }
    }

    /// One sandbox of the workload's size, which runs once and is otherwise kept.
    pub fn one_run(&self, work: &Workload, running_seconds: f64, kept_seconds: f64) -> f64 {
        let model = Model { card: self, work };
        (running_seconds + self.rounding(running_seconds)) * model.active_rate()
            + model.billed_disk() * kept_seconds / MONTH * self.storage_gib_month.0
    }
}

fn break_even(ephemeral: &Strategy, kept: &Strategy) -> Option<u64> {
    let (added, saved_by_each) = (kept.base - ephemeral.base, tidy(ephemeral.slope - kept.slope));
    if tidy(saved_by_each - added) > 0.0 {
        return Some(1);
    }
    // At a tie it does not pay yet.
    (saved_by_each > 0.0).then(|| (added / saved_by_each + 1e-6 + 1.0) as u64)
}

fn last_that_pays(ephemeral: &Strategy, kept: &Strategy) -> Option<u64> {
    let (head_start, added_by_each) = (ephemeral.base - kept.base, tidy(kept.slope - ephemeral.slope));
    break_even(ephemeral, kept)
        .filter(|_| added_by_each > 0.0)
        .map(|_| (head_start / added_by_each - 1e-6) as u64)
}

impl Model<'_> {
    fn rate(&self, cpus_used: f64) -> f64 {
        let Self { card, work } = self;
        let memory =
            card.memory_basis.pick(work.memory_bytes, work.memory_used_bytes.unwrap_or(work.memory_bytes));
        card.cpu_basis.pick(work.cpus, cpus_used) * card.vcpu_second()
            + memory / GIB * card.memory_gib_second.0
    }

    fn active_rate(&self) -> f64 {
        self.rate(self.work.cpus_used.unwrap_or(self.work.cpus))
    }

    fn used_disk(&self) -> f64 {
        self.work.disk_used_bytes.unwrap_or(self.work.disk_bytes) / GIB
    }

    fn billed_disk(&self) -> f64 {
        self.card.storage_basis.pick(self.work.disk_bytes / GIB, self.used_disk())
    }

    fn strategy(&self, way: Way) -> Strategy {
        let total = |tasks| self.sum::<Parts>(way, tasks).total;
        let (sheet, all) = (self.sum::<Sheet>(way, self.work.tasks), self.work.tasks * self.work.active());
        let own_rate = self.work.ephemeral_success_rate.filter(|_| way == Way::Ephemeral);
        let share = |among: f64| (among > 0.0).then(|| tidy(sheet.parts.total / among));
        Strategy {
            per_task: share(all),
            per_successful_task: share(all * own_rate.unwrap_or(self.work.success_rate)),
            base: total(0.0),
            slope: tidy(total(1.0) - total(0.0)),
            sheet,
        }
    }

    fn sum<A: Adder + Default>(&self, way: Way, tasks: f64) -> A {
        let (Self { card, work }, mut sum) = (self, A::default());
        let tasks = (tasks * work.active(), "tasks");
        let effort = match way {
            Way::Ephemeral => {
                self.add_disposable(
                    &mut sum,
                    tasks,
                    work.setup_seconds,
                    work.active_seconds,
                    work.idle_seconds,
                );
                work.ephemeral_effort_seconds
            }
            Way::Persistent | Way::Hybrid => {
                self.add_kept(&mut sum, tasks, 1.0, work.active_seconds, work.idle_seconds);
                work.effort_seconds
            }
        };
        let (jobs, each) =
            ((tasks.0 * work.workers, "workers' jobs"), work.worker_seconds.unwrap_or(work.active_seconds));
        match way {
            Way::Ephemeral => self.add_disposable(&mut sum, jobs, work.setup_seconds, each, 0.0),
            Way::Persistent => self.add_kept(&mut sum, jobs, work.workers, each, 0.0),
            Way::Hybrid => self.add_disposable(&mut sum, jobs, work.worker_setup_seconds, each, 0.0),
        }
        sum.add(
            Part::Lifecycle,
            &[tasks, (work.export_bytes / GIB, "GiB exported"), (card.egress_gib.0, "a GiB")],
        );
        sum.add(Part::Platform, &[(card.fixed_month.0, "a month")]);
        sum.add(Part::Operations, &[(effort / HOUR, "h"), (work.hourly_rate, "an hour")]);
        sum
    }

    /// `others` is the rest of each run, which counts toward its rounding.
    fn add_runs(&self, sum: &mut impl Adder, runs: (f64, &str), active: f64, idle: f64, others: f64) {
        let (rate, rounding) = ((self.active_rate(), "a second"), self.card.rounding(active + idle + others));
        sum.add(Part::ActiveCompute, &[runs, (active, "s"), rate]);
        sum.add(Part::ActiveCompute, &[runs, (rounding, "s of rounding"), rate]);
        sum.add(Part::IdleTime, &[runs, (idle, "s"), (self.rate(0.0), "a second")]);
    }

    fn add_disposable(&self, sum: &mut impl Adder, runs: (f64, &str), setup: f64, active: f64, idle: f64) {
        sum.add(Part::Rebuilds, &[runs, (setup, "s"), (self.active_rate(), "a second")]);
        self.add_runs(sum, runs, active, idle, setup);
    }

    /// Each workspace has this many such `sandboxes`.
    fn add_kept(&self, sum: &mut impl Adder, runs: (f64, &str), sandboxes: f64, active: f64, idle: f64) {
        let (Self { card, work }, rate) = (self, (self.active_rate(), "a second"));
        let setup = work.setup_seconds + card.rounding(work.setup_seconds);
        sum.add(
            Part::Rebuilds,
            &[(work.active() * sandboxes * work.rebuilds, "rebuilds"), (setup, "s"), rate],
        );
        self.add_runs(sum, runs, active, idle.min(work.sleep_after_seconds), work.reset_seconds);

        let (all, months) = (work.workspaces * sandboxes, (work.keep_seconds / MONTH, "months"));
        let is_archived = work.archives && card.archive_gib_month.is_some();
        let on_disk = if is_archived { work.active() * sandboxes } else { all };
        let mut keep = |count: f64, amount: (f64, &str), price: f64| {
            sum.add(Part::RetainedStorage, &[(count, "kept"), amount, months, (price, "a GiB-month")]);
        };
        keep(on_disk, (self.billed_disk(), "GiB"), card.storage_gib_month.0);
        keep(all, (self.used_disk(), "GiB in the store"), card.archive_gib_month.unwrap_or_default().0);
        keep(all, (work.snapshot_bytes / GIB, "GiB of snapshots"), card.snapshot_price());

        sum.add(Part::Lifecycle, &[runs, (work.reset_seconds, "s of resetting"), rate]);
        sum.add(Part::Lifecycle, &[runs, (work.requests, "requests"), (card.request.0, "each")]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For many workloads, against a search that knows nothing of slopes.
    #[test]
    fn break_even_is_the_first_count_at_which_persistence_is_cheaper() {
        let card = format!("{}minimum_increment = \"1min\"\nrequest = 0.000005", RateCard::EXAMPLE);
        let (card, mut found) = (RateCard::from_toml(&card).unwrap(), 0);
        for case in 0..144 {
            let pick = |values: &[f64], period: usize| values[case / period % values.len()];
            let work = Workload {
                setup_seconds: pick(&[0.0, 45.0, 900.0], 1),
                idle_seconds: pick(&[0.0, 7200.0], 3),
                reset_seconds: pick(&[0.0, 70.0], 6),
                workers: pick(&[0.0, 3.0], 12),
                workspaces: pick(&[1.0, 4.0], 24),
                requests: pick(&[0.0, 10.0, 9000.0], 48),
                active_workspaces: Some(1.0),
                active_seconds: 610.0,
                disk_bytes: GIB,
                ..Workload::default()
            };
            let model = Model { card: &card, work: &work };
            let total = |way, tasks: u64| model.sum::<Parts>(way, tasks as f64).total;
            let first =
                (1..2000).find(|tasks| total(Way::Persistent, *tasks) < total(Way::Ephemeral, *tasks));
            assert_eq!(card.compare(&work).break_even_tasks.filter(|it| *it < 2000), first, "{work:?}");
            found += usize::from(first > Some(1));
        }
        assert!(found > 20, "{found}");
    }
}
