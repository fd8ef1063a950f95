//! A month's work, as described or as derived from the meters.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::MONTH;

const LARGEST: f64 = 1e18;

/// Fields of a [`Workload`], by name.
pub type Overrides = serde_json::Map<String, serde_json::Value>;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Workload {
    pub workspaces: f64,
    /// Those that get tasks; all by default. The others only lie there.
    pub active_workspaces: Option<f64>,
    /// In a month, for each active workspace.
    pub tasks: f64,
    /// This and the next three are for one task.
    pub active_seconds: f64,
    /// Waiting, as for a person. An ephemeral sandbox has to run throughout.
    pub idle_seconds: f64,
    /// How much of that a kept workspace runs before it sleeps.
    pub sleep_after_seconds: f64,
    /// Resetting and cleaning up a kept workspace.
    pub reset_seconds: f64,
    /// One rebuild of a workspace.
    pub setup_seconds: f64,
    /// In a month, for each active workspace that is kept.
    pub rebuilds: f64,
    pub cpus: f64,
    /// While active. This and the other amounts used are by default what is requested.
    pub cpus_used: Option<f64>,
    pub memory_bytes: f64,
    pub memory_used_bytes: Option<f64>,
    pub disk_bytes: f64,
    pub disk_used_bytes: Option<f64>,
    /// For each kept workspace.
    pub snapshot_bytes: f64,
    /// How much of the month a workspace is kept.
    pub keep_seconds: f64,
    /// Whether workspaces that are not active are in the object store alone.
    pub archives: bool,
    /// Further sandboxes for each task.
    pub workers: f64,
    /// By default as long as the task.
    pub worker_seconds: Option<f64>,
    /// For a worker that starts from a kept workspace.
    pub worker_setup_seconds: f64,
    /// Sent out for each task.
    pub export_bytes: f64,
    /// To the object store, for each task of a kept workspace.
    pub requests: f64,
    /// People's time in a month, with workspaces kept and without.
    pub effort_seconds: f64,
    pub ephemeral_effort_seconds: f64,
    pub hourly_rate: f64,
    /// From 0 to 1.
    pub success_rate: f64,
    /// By default the same.
    pub ephemeral_success_rate: Option<f64>,
}

impl Default for Workload {
    fn default() -> Self {
        Self {
            workspaces: 1.0,
            active_workspaces: None,
            tasks: 1.0,
            active_seconds: 0.0,
            idle_seconds: 0.0,
            sleep_after_seconds: 0.0,
            reset_seconds: 0.0,
            setup_seconds: 0.0,
            rebuilds: 1.0,
            cpus: 2.0,
            cpus_used: None,
            memory_bytes: crate::GIB,
            memory_used_bytes: None,
            disk_bytes: 10.0 * crate::GIB,
            disk_used_bytes: None,
            snapshot_bytes: 0.0,
            keep_seconds: MONTH,
            archives: false,
            workers: 0.0,
            worker_seconds: None,
            worker_setup_seconds: 0.0,
            export_bytes: 0.0,
            requests: 0.0,
            effort_seconds: 0.0,
            ephemeral_effort_seconds: 0.0,
            hourly_rate: 0.0,
            success_rate: 1.0,
            ephemeral_success_rate: None,
        }
    }
}

impl Workload {
    /// A null changes nothing. Refuses a result that makes no sense.
    pub fn with(&self, overrides: &Overrides) -> Result<Self, String> {
        let mut fields = serde_json::json!(self);
        for (name, value) in overrides.iter().filter(|(_, value)| !value.is_null()) {
            let is_amount = value.as_f64().is_some_and(|amount| (0.0..=LARGEST).contains(&amount));
            if !is_amount && name != "archives" {
                return Err(format!("{name:.80} is a number from 0 to {LARGEST:e}"));
            }
            fields[name] = value.clone();
        }
        let workload: Self = serde_json::from_value(fields).map_err(|error| error.to_string())?;
        let rates = [workload.success_rate, workload.ephemeral_success_rate.unwrap_or_default()];
        let faults = [
            (workload.active() > workload.workspaces, "there are more active workspaces than workspaces"),
            (workload.keep_seconds > MONTH, "a workspace cannot be kept for more than a month in a month"),
            (rates.iter().any(|rate| *rate > 1.0), "a success rate is at most 100%"),
        ];
        faults.into_iter().find(|(is_so, _)| *is_so).map_or(Ok(workload), |(_, fault)| Err(fault.into()))
    }

    pub fn active(&self) -> f64 {
        self.active_workspaces.unwrap_or(self.workspaces)
    }
}
