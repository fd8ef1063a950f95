//! What a trial costs, from the times that the drill has seen.

use std::time::Duration;

use hibernal_cost::{RateCard, Workload};

#[derive(Debug)]
pub struct Tariff {
    pub card: RateCard,
    /// Only its sizes count.
    pub sandbox: Workload,
}

impl Tariff {
    /// A sandbox counts as active unless the drill has left it paused.
    pub(crate) fn price(&self, lifetime: Duration, paused: Duration) -> f64 {
        self.card.one_run(
            &self.sandbox,
            lifetime.saturating_sub(paused).as_secs_f64(),
            lifetime.as_secs_f64(),
        )
    }
}
