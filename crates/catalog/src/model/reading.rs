//! What a meter shows at one instant. Between two readings every total grows at a constant rate, so a sandbox that does
//! nothing costs nothing to meter.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

const HOUR_MS: i64 = 3_600_000;

/// Their order is a stored format.
#[derive(Debug, Clone, Copy)]
pub enum Quantity {
    /// This and the next eight are in milliseconds.
    Running,
    Active,
    Frozen,
    Asleep,
    Archived,
    Removed,
    Setup,
    CpuRequested,
    CpuUsed,
    /// This and the next eight are in KiB-seconds.
    MemoryRequested,
    MemoryUsed,
    DiskRequested,
    PoolLogical,
    PoolPhysical,
    SnapshotLogical,
    SnapshotPhysical,
    StoreLogical,
    StorePhysical,
    Starts,
    StoreReads,
    StoreWrites,
    EgressBytes,
}

/// A number for each [`Quantity`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Figures([i64; Quantity::EgressBytes as usize + 1]);

impl Index<Quantity> for Figures {
    type Output = i64;

    fn index(&self, quantity: Quantity) -> &i64 {
        &self.0[quantity as usize]
    }
}

impl IndexMut<Quantity> for Figures {
    fn index_mut(&mut self, quantity: Quantity) -> &mut i64 {
        &mut self.0[quantity as usize]
    }
}

impl Figures {
    /// Never below 0.
    pub fn since(self, earlier: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].saturating_sub(earlier.0[index]).max(0)))
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    /// In milliseconds since 1970.
    pub at: i64,
    pub totals: Figures,
    /// What each second adds from then on.
    pub rates: Figures,
}

impl Reading {
    /// If nothing has changed until then.
    pub fn totals_at(&self, at: i64) -> Figures {
        let elapsed = at.saturating_sub(self.at).max(0);
        let gain = |rate: i64| {
            rate.saturating_mul(elapsed / 1000).saturating_add(rate.saturating_mul(elapsed % 1000) / 1000)
        };
        Figures(std::array::from_fn(|index| self.totals.0[index].saturating_add(gain(self.rates.0[index]))))
    }

    /// The last reading of each hour is kept, which gives the totals at the start of any.
    pub fn hour(&self) -> i64 {
        Self::hour_of(self.at)
    }

    pub fn hour_of(at: i64) -> i64 {
        at - at.rem_euclid(HOUR_MS)
    }

    pub fn hour_from(at: i64) -> i64 {
        Self::hour_of(at.saturating_add(HOUR_MS - 1))
    }
}
