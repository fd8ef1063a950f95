//! What the meters have counted, and the bill for it.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::sheet::Adder;
use crate::{GIB, MONTH, Part, Parts, RateCard, Sheet, ratio};

macro_rules! usage {
    ($($(#[$doc:meta])* $name:ident: $kind:ty,)*) => {
        /// Of one sandbox or of many, over a period.
        #[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
        pub struct Usage {
            $($(#[$doc])* pub $name: $kind,)*
        }

        impl Usage {
            pub const COLUMNS: &[&str] = &[$(stringify!($name)),*];
        }

        impl AddAssign for Usage {
            fn add_assign(&mut self, other: Self) {
                $(self.$name += other.$name;)*
            }
        }
    };
}

usage! {
    sandboxes: u64,
    /// Creates and wakes.
    starts: u64,
    /// Running, with a command, a request or the CPU at work.
    active_seconds: f64,
    /// Running, but idle.
    waiting_seconds: f64,
    frozen_seconds: f64,
    /// Hibernated or stopped.
    asleep_seconds: f64,
    archived_seconds: f64,
    /// While its disk was kept after its removal.
    removed_seconds: f64,
    /// In commands that were marked as set-up.
    setup_seconds: f64,
    /// vCPUs times the time running.
    cpu_requested_seconds: f64,
    cpu_used_seconds: f64,
    /// While running.
    memory_requested_gib_seconds: f64,
    /// While running or frozen, without the page cache.
    memory_used_gib_seconds: f64,
    disk_requested_gib_seconds: f64,
    /// Its files and memory image, also those that it shares with its source.
    pool_logical_gib_seconds: f64,
    /// The blocks that it has written itself.
    pool_physical_gib_seconds: f64,
    snapshot_logical_gib_seconds: f64,
    snapshot_physical_gib_seconds: f64,
    /// Its newest save, unpacked.
    store_logical_gib_seconds: f64,
    /// All of its saves and snapshots, compressed and deduplicated.
    store_physical_gib_seconds: f64,
    /// GET and HEAD.
    store_reads: u64,
    /// PUT and LIST.
    store_writes: u64,
    egress_bytes: u64,
}

impl Usage {
    pub(crate) fn running_seconds(&self) -> f64 {
        self.active_seconds + self.waiting_seconds
    }

    pub(crate) fn resident_seconds(&self) -> f64 {
        self.running_seconds() + self.frozen_seconds
    }

    pub(crate) fn lifetime_seconds(&self) -> f64 {
        self.resident_seconds() + self.asleep_seconds + self.archived_seconds + self.removed_seconds
    }

    /// One copy of its disk, wherever that is.
    pub(crate) fn kept_gib_seconds(&self) -> f64 {
        self.pool_logical_gib_seconds.max(self.store_logical_gib_seconds)
    }

    /// Commands that overlap can add up to more.
    pub(crate) fn rebuilding_seconds(&self) -> f64 {
        self.setup_seconds.min(self.active_seconds)
    }
}

/// The amounts that a card charges for. Unlike usage, these can be added up before they are priced.
#[derive(Debug, Clone, Copy, Default)]
pub struct Billable {
    /// This and `memory` are for rebuilds, active compute and idle time.
    cpu: [f64; 3],
    memory: [f64; 3],
    /// GiB-seconds of disks, of snapshots, and in the store.
    storage: [f64; 3],
    /// Requests, and GiB of egress.
    traffic: [f64; 2],
}

impl AddAssign for Billable {
    fn add_assign(&mut self, other: Self) {
        let add = |sums: &mut [f64], more: &[f64]| sums.iter_mut().zip(more).for_each(|(sum, it)| *sum += it);
        add(&mut self.cpu, &other.cpu);
        add(&mut self.memory, &other.memory);
        add(&mut self.storage, &other.storage);
        add(&mut self.traffic, &other.traffic);
    }
}

impl RateCard {
    /// `usage` is one sandbox's. Its CPU and memory are divided among the parts as its time is.
    pub fn billable(&self, usage: &Usage) -> Billable {
        let (running, setup, runs) =
            (usage.running_seconds(), usage.rebuilding_seconds(), usage.starts as f64);
        let (working, rounding) = (usage.active_seconds - setup, runs * self.rounding(ratio(running, runs)));
        let spread = |amount, over, times: [f64; 3]| times.map(|time| ratio(amount, over) * time);
        let requested = |amount| spread(amount, running, [setup, working + rounding, usage.waiting_seconds]);
        let cpu = spread(usage.cpu_used_seconds, usage.active_seconds, [setup, working + rounding, 0.0]);
        let at_rest = usage.waiting_seconds + usage.frozen_seconds;
        let memory = spread(
            usage.memory_used_gib_seconds,
            usage.resident_seconds(),
            [setup, working + rounding, at_rest],
        );
        let pick = |basis: crate::Basis, requested: [f64; 3], actual: [f64; 3]| {
            std::array::from_fn(|part| basis.pick(requested[part], actual[part]))
        };
        let (quota, disk) = match self.archive_gib_month {
            Some(_) => {
                let archived = ratio(usage.archived_seconds, usage.lifetime_seconds());
                (usage.disk_requested_gib_seconds * (1.0 - archived), usage.pool_logical_gib_seconds)
            }
            None => (usage.disk_requested_gib_seconds, usage.kept_gib_seconds()),
        };
        let disk = self.storage_basis.pick(quota, disk);
        Billable {
            cpu: pick(self.cpu_basis, requested(usage.cpu_requested_seconds), cpu),
            memory: pick(self.memory_basis, requested(usage.memory_requested_gib_seconds), memory),
            storage: [disk, usage.snapshot_logical_gib_seconds, usage.store_physical_gib_seconds],
            traffic: [(usage.store_reads + usage.store_writes) as f64, usage.egress_bytes as f64 / GIB],
        }
    }

    pub fn price(&self, billable: &Billable) -> Parts {
        self.add_up(billable)
    }

    /// With its arithmetic, and the fixed cost for a period of that many seconds.
    pub(crate) fn bill(&self, billable: &Billable, seconds: f64) -> Sheet {
        let mut sheet: Sheet = self.add_up(billable);
        sheet.add(Part::Platform, &[(seconds / MONTH, "months"), (self.fixed_month.0, "a month")]);
        sheet
    }

    fn add_up<A: Adder + Default>(&self, Billable { cpu, memory, storage, traffic }: &Billable) -> A {
        let mut sum = A::default();
        for (index, part) in [Part::Rebuilds, Part::ActiveCompute, Part::IdleTime].into_iter().enumerate() {
            sum.add(part, &[(cpu[index], "vCPU-seconds"), (self.vcpu_second(), "each")]);
            sum.add(part, &[(memory[index], "GiB-seconds"), (self.memory_gib_second.0, "each")]);
        }
        let prices = [
            ("GiB-months", self.storage_gib_month.0),
            ("GiB-months of snapshots", self.snapshot_price()),
            ("GiB-months in the store", self.archive_gib_month.unwrap_or_default().0),
        ];
        for (amount, (unit, price)) in storage.iter().zip(prices) {
            sum.add(Part::RetainedStorage, &[(amount / MONTH, unit), (price, "each")]);
        }
        sum.add(Part::Lifecycle, &[(traffic[0], "requests"), (self.request.0, "each")]);
        sum.add(Part::Lifecycle, &[(traffic[1], "GiB sent"), (self.egress_gib.0, "each")]);
        sum
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_basis_and_price_bills_its_own_amount() {
        // 2 vCPUs and 4 GiB, run twice for 50 s, of which 10 s are set-up and 60 s waiting.
        let usage = Usage {
            starts: 2,
            setup_seconds: 10.0,
            active_seconds: 40.0,
            waiting_seconds: 60.0,
            cpu_requested_seconds: 200.0,
            cpu_used_seconds: 20.0,
            memory_requested_gib_seconds: 400.0,
            memory_used_gib_seconds: 100.0,
            disk_requested_gib_seconds: 10.0 * MONTH,
            pool_logical_gib_seconds: 2.0 * MONTH,
            store_logical_gib_seconds: 3.0 * MONTH,
            store_physical_gib_seconds: MONTH,
            snapshot_logical_gib_seconds: 5.0 * MONTH,
            store_writes: 7,
            egress_bytes: 1 << 31,
            ..Usage::default()
        };
        let price = |more: &str| {
            let text =
                format!("cpu_core_second = 1\nmemory_gib_second = 10\nstorage_gib_month = 100\n{more}");
            let card = RateCard::from_toml(&text).unwrap();
            let it = card.price(&card.billable(&usage));
            [it.rebuilds, it.active_compute, it.idle_time, it.retained_storage, it.lifecycle]
        };
        assert_eq!(price(""), [420.0, 1260.0, 2520.0, 800.0, 0.0]);
        assert_eq!(price("cpu_basis = 'actual'\nmemory_basis = 'actual'"), [105.0, 315.0, 600.0, 800.0, 0.0]);
        assert_eq!(
            price("cpu_basis = 'greater'\nstorage_basis = 'greater'"),
            [420.0, 1260.0, 2520.0, 1500.0, 0.0]
        );
        assert_eq!(price("minimum_increment = '1min'")[1], 1260.0 + 20.0 * 42.0);
        let others = "snapshot_gib_month = 1\narchive_gib_month = 20\nrequest = 1\negress_gib = 30";
        assert_eq!(price(others)[3..], [200.0 + 5.0 + 20.0, 7.0 + 60.0]);
    }
}
