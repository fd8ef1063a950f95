//! Rate cards, and what measured or described work costs under one. It is arithmetic alone, and reads nothing.

mod card;
mod compare;
mod machine;
mod priced;
mod sheet;
mod survey;
mod usage;
mod workload;

pub use self::card::{Basis, Price, RateCard};
pub use self::compare::{Comparison, Strategy};
pub use self::machine::Machine;
pub use self::priced::{Measured, Priced};
pub use self::sheet::{Line, Part, Parts, Sheet, plain};
pub use self::survey::Survey;
pub use self::usage::{Billable, Usage};
pub use self::workload::{Overrides, Workload};

/// In seconds: 30.4 days.
pub const MONTH: f64 = 30.4 * DAY;
pub const GIB: f64 = (1u64 << 30) as f64;
const DAY: f64 = 24.0 * HOUR;
const HOUR: f64 = 3600.0;

/// 0 where there is nothing to divide by.
fn ratio(amount: f64, by: f64) -> f64 {
    if by > 0.0 { amount / by } else { 0.0 }
}
