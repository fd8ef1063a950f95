//! A workload, as flags describe it.

use anyhow::Result;
use clap::{Arg, Args};
use hibernal_cost::Overrides;
use hibernal_engine::model::Size;
use hibernal_engine::parse_duration;
use serde::Serialize;

const WORK: &str = "Tasks";
const SPACES: &str = "Workspaces";
const WORKERS: &str = "Workers";
const PEOPLE: &str = "Effort and success";
const LARGEST: f64 = 1e12;

/// Its fields have the names of a workload's.
#[derive(Debug, Args, Serialize)]
pub(super) struct Described {
    /// A month's tasks in each active workspace [default: 1]
    #[arg(long, value_name = "COUNT", value_parser = amount, help_heading = WORK)]
    tasks: Option<f64>,
    /// How long a task keeps its sandbox at work
    #[arg(long = "active", value_name = "DURATION", value_parser = seconds, help_heading = WORK, conflicts_with = "measured")]
    active_seconds: Option<f64>,
    /// How long it waits, as for a person; an ephemeral sandbox has to run throughout
    #[arg(long = "idle", value_name = "DURATION", value_parser = seconds, help_heading = WORK)]
    idle_seconds: Option<f64>,
    /// How much of that a kept workspace runs before it sleeps [default: 0s]
    #[arg(long = "sleep-after", value_name = "DURATION", value_parser = seconds, help_heading = WORK)]
    sleep_after_seconds: Option<f64>,
    /// How long it takes to build a workspace
    #[arg(long = "setup", value_name = "DURATION", value_parser = seconds, help_heading = WORK)]
    setup_seconds: Option<f64>,
    /// How often in a month a kept workspace is built anyway [default: 1]
    #[arg(long, value_name = "COUNT", value_parser = amount, help_heading = WORK)]
    rebuilds: Option<f64>,
    /// How long a kept workspace takes to reset and clean up after a task
    #[arg(long = "reset", value_name = "DURATION", value_parser = seconds, help_heading = WORK)]
    reset_seconds: Option<f64>,
    /// What a task sends out
    #[arg(long = "export", value_name = "SIZE", value_parser = bytes, help_heading = WORK)]
    export_bytes: Option<f64>,
    /// A task's requests to the object store, in a kept workspace
    #[arg(long, value_name = "COUNT", value_parser = amount, help_heading = WORK)]
    requests: Option<f64>,
    /// How many there are [default: 1]
    #[arg(long, value_name = "COUNT", value_parser = amount, help_heading = SPACES)]
    workspaces: Option<f64>,
    /// How many of them get tasks [default: all]
    #[arg(long, value_name = "COUNT", value_parser = amount, help_heading = SPACES)]
    active_workspaces: Option<f64>,
    /// vCPUs [default: 2]
    #[arg(long, value_name = "COUNT", value_parser = amount, help_heading = SPACES)]
    cpus: Option<f64>,
    /// [default: 1GiB]
    #[arg(long = "memory", value_name = "SIZE", value_parser = bytes, help_heading = SPACES)]
    memory_bytes: Option<f64>,
    /// [default: 10GiB]
    #[arg(long = "disk", value_name = "SIZE", value_parser = bytes, help_heading = SPACES)]
    disk_bytes: Option<f64>,
    /// For a card that bills actual use [default: --cpus]
    #[arg(long, value_name = "COUNT", value_parser = amount, help_heading = SPACES)]
    cpus_used: Option<f64>,
    /// The same [default: --memory]
    #[arg(long = "memory-used", value_name = "SIZE", value_parser = bytes, help_heading = SPACES)]
    memory_used_bytes: Option<f64>,
    /// The same [default: --disk]
    #[arg(long = "disk-used", value_name = "SIZE", value_parser = bytes, help_heading = SPACES)]
    disk_used_bytes: Option<f64>,
    /// The snapshots of each kept workspace
    #[arg(long = "snapshots", value_name = "SIZE", value_parser = bytes, help_heading = SPACES)]
    snapshot_bytes: Option<f64>,
    /// How much of the month a workspace is kept [default: all of it]
    #[arg(long = "keep", value_name = "DURATION", value_parser = seconds, help_heading = SPACES)]
    keep_seconds: Option<f64>,
    /// Workspaces that get no tasks are in the object store alone
    #[arg(long = "archive", help_heading = SPACES)]
    archives: bool,
    /// Further sandboxes for each task, which a hybrid throws away
    #[arg(long, value_name = "COUNT", value_parser = amount, help_heading = WORKERS)]
    workers: Option<f64>,
    /// How long each works [default: --active]
    #[arg(long = "worker-active", value_name = "DURATION", value_parser = seconds, help_heading = WORKERS)]
    worker_seconds: Option<f64>,
    /// How long one takes to start from a kept workspace
    #[arg(long = "worker-setup", value_name = "DURATION", value_parser = seconds, help_heading = WORKERS)]
    worker_setup_seconds: Option<f64>,
    /// A month's work on running kept workspaces
    #[arg(long = "effort", value_name = "DURATION", value_parser = seconds, help_heading = PEOPLE, requires = "hourly_rate")]
    effort_seconds: Option<f64>,
    /// The same for ephemeral ones
    #[arg(long = "ephemeral-effort", value_name = "DURATION", value_parser = seconds, help_heading = PEOPLE, requires = "hourly_rate")]
    ephemeral_effort_seconds: Option<f64>,
    /// What an hour of that costs
    #[arg(long, value_name = "PRICE", value_parser = amount, help_heading = PEOPLE)]
    hourly_rate: Option<f64>,
    /// How many tasks succeed [default: 100%]
    #[arg(long, value_name = "PERCENT", value_parser = share, help_heading = PEOPLE)]
    success_rate: Option<f64>,
    /// The same in ephemeral sandboxes [default: --success-rate]
    #[arg(long, value_name = "PERCENT", value_parser = share, help_heading = PEOPLE)]
    ephemeral_success_rate: Option<f64>,
}

impl Described {
    pub(super) fn is_whole(&self) -> bool {
        self.active_seconds.is_some()
    }

    pub(super) fn overrides(&self) -> Result<Overrides> {
        Ok(serde_json::from_value(serde_json::to_value(self)?)?)
    }
}

/// So that `--setup -5s` is refused as that flag's value, and not as a flag of its own.
pub(crate) fn taking_negatives(flag: Arg) -> Arg {
    let has_value = flag.get_action().takes_values();
    flag.allow_hyphen_values(has_value)
}

pub(crate) fn amount(text: &str) -> Result<f64, &'static str> {
    match text.trim().parse::<f64>() {
        Ok(..0.0) => Err("it cannot be negative"),
        Ok(amount @ 0.0..=LARGEST) => Ok(amount.abs()),
        _ => Err("it is a bare number of up to 12 digits, such as 20 or 0.5"),
    }
}

pub(crate) fn bytes(text: &str) -> Result<f64, String> {
    text.parse().map(|Size(bytes)| bytes as f64)
}

fn seconds(text: &str) -> Result<f64, String> {
    parse_duration(text).map(|span| span.as_secs_f64())
}

pub(super) fn share(text: &str) -> Result<f64, &'static str> {
    let share = match text.trim().strip_suffix('%') {
        Some(percent) => amount(percent).map(|percent| percent / 100.0),
        None => amount(text),
    };
    share.ok().filter(|share| *share <= 1.0).ok_or("it is from 0% to 100%, such as 80% or 0.8")
}
