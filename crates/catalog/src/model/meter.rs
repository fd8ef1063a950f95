//! A sandbox's meter, which outlives it, and what moves that.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Figures, Metadata, NodeId, Quantity, Reading, Resources, Sandbox, SandboxId, Size, StateKind,
    SubvolumeId, TeamId,
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Meter {
    pub sandbox: SandboxId,
    pub team: TeamId,
    pub began_at: Timestamp,
    pub labels: Labels,
    pub metadata: Metadata,
    pub reading: Reading,
    pub gauges: Gauges,
}

/// What a report shows beside the figures.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Labels {
    pub name: Option<String>,
    pub owner: String,
    /// For a worker, its nearest forebear that is none.
    pub parent: Option<SandboxId>,
    pub state: StateKind,
    /// When it last started or was active.
    pub active_at: Timestamp,
}

/// All from which the rates follow, and the counters as they were last seen.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Gauges {
    pub node: NodeId,
    resources: Resources,
    disk: SubvolumeId,
    is_in_pool: bool,
    /// Of the disk's files, what it has from a copy and what it has written.
    shared: Size,
    written: Size,
    image: Size,
    memory: Size,
    pub snapshots: Snapshots,
    /// What snapshots hold of disks that are gone.
    orphaned: Size,
    saved: Size,
    pub stored: Size,
    counters: Counters,
    /// The running time up to which work has been entered.
    worked_until: i64,
    set_up_at: Timestamp,
}

/// All of a sandbox's together.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshots {
    pub files: Size,
    pub images: Size,
}

/// The kernel's. They outlive a server, and start from 0 with each instance.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    pub instance: u64,
    pub cpu_ms: u64,
    pub sent_bytes: u64,
}

/// What a sandbox's processes have done since the last such entry.
#[derive(Debug, Clone, Copy, Default)]
pub struct Work {
    pub counters: Counters,
    pub active: Duration,
    /// Whether any of that was for a command or a request.
    pub was_used: bool,
    /// Set if no server may have watched some of that time, when the CPU time tells how much was active.
    pub has_gap: bool,
    pub memory: Size,
    /// KiB-seconds of memory beyond what the last entry's level comes to.
    pub more_memory: i64,
}

#[derive(Debug, Clone)]
pub enum Entry {
    /// The sandbox is this from here on.
    Record(Arc<Sandbox>),
    /// Its processes are gone.
    Halted,
    /// So is the sandbox, with no record left.
    Lost,
    Work(Work),
    /// What it has written to its disk.
    Written(Size),
    /// One that has ended no later than the last is not counted again.
    SetUp {
        from: Timestamp,
        to: Timestamp,
    },
    Snapshots(Snapshots),
    Requests {
        reads: u64,
        writes: u64,
        uploaded: Size,
    },
    /// The size of its newest save.
    Saved(Size),
    /// What a collection has found it to take in the store.
    Stored(Size),
}

fn millis(span: Duration) -> i64 {
    span.as_millis().try_into().unwrap_or(i64::MAX)
}

fn kib(bytes: u64) -> i64 {
    (bytes >> 10) as i64
}

impl Meter {
    /// It shows nothing until the record is entered.
    pub(crate) fn new(record: &Sandbox, parent: Option<SandboxId>, at: Timestamp) -> Self {
        let (shared, written, image, memory, orphaned, saved, stored) = Default::default();
        Self {
            sandbox: record.id.clone(),
            team: record.team.clone(),
            began_at: at,
            labels: Labels {
                name: None,
                owner: record.owner.clone(),
                parent,
                state: StateKind::Stopped,
                active_at: at,
            },
            metadata: Metadata::new(),
            reading: Reading { at: at.as_millisecond(), ..Reading::default() },
            gauges: Gauges {
                node: record.node.clone(),
                resources: record.resources,
                disk: record.disk,
                is_in_pool: false,
                snapshots: Snapshots::default(),
                counters: Counters::default(),
                worked_until: 0,
                set_up_at: at,
                shared,
                written,
                image,
                memory,
                orphaned,
                saved,
                stored,
            },
        }
    }

    /// Whether nothing of it is left that costs.
    pub fn has_ended(&self) -> bool {
        self.labels.state == StateKind::Purged && self.gauges.snapshots == Snapshots::default()
    }

    /// A meter never goes back, whatever the clock does.
    pub(crate) fn enter(&mut self, at: Timestamp, entry: &Entry) {
        let now = at.as_millisecond().max(self.reading.at);
        (self.reading.totals, self.reading.at) = (self.reading.totals_at(now), now);
        match entry {
            Entry::Record(record) => self.follow(record, at),
            Entry::Halted if self.has_processes() => self.labels.state = StateKind::Stopped,
            Entry::Halted => {}
            Entry::Lost => self.labels.state = StateKind::Purged,
            Entry::Work(work) => self.add_work(work, at),
            Entry::Written(size) => self.gauges.written = *size,
            Entry::SetUp { from, to } if *to > self.gauges.set_up_at => {
                self.gauges.set_up_at = *to.min(&at);
                let span = self.gauges.set_up_at.duration_since(*from.max(&self.began_at));
                self.count(Quantity::Setup, millis(span.try_into().unwrap_or_default()));
            }
            Entry::SetUp { .. } => {}
            Entry::Snapshots(snapshots) => self.gauges.snapshots = *snapshots,
            Entry::Requests { reads, writes, uploaded } => {
                self.count(Quantity::StoreReads, *reads as i64);
                self.count(Quantity::StoreWrites, *writes as i64);
                self.gauges.stored.0 += uploaded.0;
            }
            Entry::Saved(size) => self.gauges.saved = *size,
            Entry::Stored(size) => self.gauges.stored = *size,
        }
        self.settle();
    }

    fn has_processes(&self) -> bool {
        matches!(self.labels.state, StateKind::Running | StateKind::Frozen)
    }

    fn count(&mut self, quantity: Quantity, more: i64) {
        self.reading.totals[quantity] = self.reading.totals[quantity].saturating_add(more).max(0);
    }

    fn follow(&mut self, record: &Sandbox, at: Timestamp) {
        let state = record.state.kind();
        if state == StateKind::Running && self.labels.state != state {
            self.count(Quantity::Starts, 1);
            self.labels.active_at = at;
        }
        let gauges = &mut self.gauges;
        if record.disk != gauges.disk || state == StateKind::Purged {
            gauges.orphaned.0 += std::mem::take(&mut gauges.written).0;
        }
        if state != StateKind::Removed {
            gauges.is_in_pool = state != StateKind::Archived;
        }
        (gauges.node, gauges.resources) = (record.node.clone(), record.resources);
        (gauges.disk, gauges.shared) = (record.disk, record.shared);
        gauges.image = record.memory.as_ref().map_or(Size(0), |image| image.size);
        (self.labels.state, self.labels.name) = (state, record.name.clone());
        self.metadata.clone_from(&record.metadata);
    }

    fn add_work(&mut self, work: &Work, at: Timestamp) {
        let Counters { instance, cpu_ms, sent_bytes } = work.counters;
        let last = Some(self.gauges.counters).filter(|last| last.instance == instance).unwrap_or_default();
        let now = Counters {
            instance,
            cpu_ms: cpu_ms.max(last.cpu_ms),
            sent_bytes: sent_bytes.max(last.sent_bytes),
        };
        self.gauges.counters = now;
        let cpu = (now.cpu_ms - last.cpu_ms) as i64;
        let running = self.reading.totals[Quantity::Running];
        let since = running - std::mem::replace(&mut self.gauges.worked_until, running);
        let active = millis(work.active).max(if work.has_gap { cpu } else { 0 }).min(since);
        self.count(Quantity::Active, active);
        self.count(Quantity::CpuUsed, cpu);
        self.count(Quantity::EgressBytes, (now.sent_bytes - last.sent_bytes) as i64);
        self.count(Quantity::MemoryUsed, work.more_memory);
        self.gauges.memory = work.memory;
        // A timer's tick is no sign that anybody uses it.
        if work.was_used || active * 20 > since.min(20_000) {
            self.labels.active_at = at;
        }
    }

    /// Derives the rates.
    fn settle(&mut self) {
        let (state, has_ended, has_processes) = (self.labels.state, self.has_ended(), self.has_processes());
        let (gauges, mut rates) = (&mut self.gauges, Figures::default());
        gauges.orphaned = gauges.orphaned.min(gauges.snapshots.files);
        gauges.memory.0 *= u64::from(has_processes);
        gauges.stored.0 *= u64::from(!has_ended);
        match state {
            StateKind::Running => {
                rates[Quantity::Running] = 1000;
                rates[Quantity::CpuRequested] = 1000 * i64::from(gauges.resources.cpus);
                rates[Quantity::MemoryRequested] = kib(gauges.resources.memory.0);
            }
            StateKind::Frozen => rates[Quantity::Frozen] = 1000,
            StateKind::Hibernated | StateKind::Stopped => rates[Quantity::Asleep] = 1000,
            StateKind::Archived => rates[Quantity::Archived] = 1000,
            StateKind::Removed => rates[Quantity::Removed] = 1000,
            StateKind::Purged => {}
        }
        if state != StateKind::Purged {
            rates[Quantity::DiskRequested] = kib(gauges.resources.disk.0);
            rates[Quantity::StoreLogical] = kib(gauges.saved.0);
        }
        if state != StateKind::Purged && gauges.is_in_pool {
            rates[Quantity::PoolPhysical] = kib(gauges.written.0 + gauges.image.0);
            rates[Quantity::PoolLogical] = kib(gauges.written.0 + gauges.image.0 + gauges.shared.0);
        }
        let Snapshots { files, images } = gauges.snapshots;
        rates[Quantity::MemoryUsed] = kib(gauges.memory.0);
        rates[Quantity::SnapshotLogical] = kib(files.0 + images.0);
        rates[Quantity::SnapshotPhysical] = kib(gauges.orphaned.0 + images.0);
        rates[Quantity::StorePhysical] = kib(gauges.stored.0);
        self.reading.rates = rates;
    }
}
