//! All that one card says about one workload.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Billable, Comparison, RateCard, Sheet, Workload};

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Priced {
    pub rates: RateCard,
    /// Null for a workload that was only described.
    pub measured: Option<Measured>,
    #[serde(flatten)]
    pub comparison: Comparison,
}

/// The bill for what the meters have counted.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Measured {
    pub since: Timestamp,
    pub until: Timestamp,
    #[serde(flatten)]
    pub sheet: Sheet,
}

impl RateCard {
    /// `measured` comes with the start and end of its period.
    pub fn priced(self, workload: &Workload, measured: Option<(&Billable, Timestamp, Timestamp)>) -> Priced {
        let bill = |(billable, since, until): (_, _, Timestamp)| Measured {
            since,
            until,
            sheet: self.bill(billable, until.duration_since(since).as_secs_f64()),
        };
        Priced { measured: measured.map(bill), comparison: self.compare(workload), rates: self }
    }
}
