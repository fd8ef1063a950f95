//! The workload that measured usage amounts to.

use crate::{DAY, GIB, MONTH, Overrides, Usage, Workload, ratio};

#[derive(Debug, Default)]
pub struct Survey {
    workspaces: Usage,
    workers: Usage,
    /// How many of the workspaces have been active, and how many set up.
    active: f64,
    rebuilt: f64,
}

impl Survey {
    /// `usage` is one sandbox's.
    pub fn add(&mut self, usage: &Usage, is_worker: bool) {
        if is_worker {
            return self.workers += *usage;
        }
        self.workspaces += *usage;
        self.active += f64::from(usage.active_seconds > 0.0);
        self.rebuilt += f64::from(usage.setup_seconds > 0.0);
    }

    /// Carries a period of that many seconds on for a month. Each start is taken for a task.
    pub fn workload(&self, seconds: f64, overrides: &Overrides) -> Result<Workload, String> {
        let mut workload = self.as_measured(seconds);
        if let Some(count) = overrides.get("workspaces").and_then(serde_json::Value::as_f64) {
            workload.active_workspaces = Some(count * ratio(workload.active(), workload.workspaces));
        }
        // What is used is by default what is requested, and no longer what was measured.
        let is_given = |name: &str| overrides.get(name).is_some_and(|value| !value.is_null());
        workload.cpus_used.take_if(|_| is_given("cpus"));
        workload.memory_used_bytes.take_if(|_| is_given("memory_bytes"));
        workload.disk_used_bytes.take_if(|_| is_given("disk_bytes"));
        workload.with(overrides)
    }

    fn as_measured(&self, seconds: f64) -> Workload {
        let Self { workspaces: own, workers, active, rebuilt } = self;
        if own.sandboxes == 0 {
            return Workload { workspaces: 0.0, tasks: 0.0, ..Workload::default() };
        }
        // A few minutes' work would otherwise be taken to go on day and night.
        let periods = MONTH / seconds.max(DAY);
        let tasks = ratio((own.starts as f64).max(*active) * periods, *active);
        let each = |amount: f64| ratio(amount * periods, tasks * active);
        let (running, lifetime, count) =
            (own.running_seconds(), own.lifetime_seconds(), own.sandboxes as f64);
        let per_worker = |amount: f64| ratio(amount, workers.sandboxes as f64);
        Workload {
            workspaces: count,
            active_workspaces: Some(*active),
            tasks,
            active_seconds: each(own.active_seconds - own.rebuilding_seconds()),
            idle_seconds: each(own.waiting_seconds),
            sleep_after_seconds: each(own.waiting_seconds),
            setup_seconds: ratio(own.rebuilding_seconds(), *rebuilt),
            cpus: ratio(own.cpu_requested_seconds, running),
            cpus_used: Some(ratio(own.cpu_used_seconds, own.active_seconds)),
            memory_bytes: GIB * ratio(own.memory_requested_gib_seconds, running),
            memory_used_bytes: Some(GIB * ratio(own.memory_used_gib_seconds, own.resident_seconds())),
            disk_bytes: GIB * ratio(own.disk_requested_gib_seconds, lifetime),
            disk_used_bytes: Some(GIB * ratio(own.kept_gib_seconds(), lifetime)),
            snapshot_bytes: GIB * ratio(own.snapshot_logical_gib_seconds, lifetime),
            keep_seconds: MONTH * ratio(lifetime, count * seconds).min(1.0),
            workers: each(workers.sandboxes as f64),
            worker_seconds: (workers.sandboxes > 0)
                .then(|| per_worker(workers.running_seconds() - workers.rebuilding_seconds())),
            worker_setup_seconds: per_worker(workers.rebuilding_seconds()),
            export_bytes: each((own.egress_bytes + workers.egress_bytes) as f64),
            requests: each((own.store_reads + own.store_writes) as f64),
            ..Workload::default()
        }
    }
}
