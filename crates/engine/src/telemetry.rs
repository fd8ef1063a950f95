//! The server's metrics, for Prometheus. No label names a team or a sandbox, so the number of series is fixed.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use hibernal_disk::Pool;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::model::{EventKind, Member, MemberState, Reason, StateKind, word};
use crate::{Caller, Engine, Result, Right, capacity};

type Labels<const N: usize> = [(&'static str, String); N];

/// What has happened since the start.
#[derive(Debug)]
pub(crate) struct Telemetry {
    creates: Histogram,
    wakes: Family<Labels<1>, Histogram>,
    events: Family<Labels<2>, Counter>,
    refusals: Counter,
}

/// From 2 ms to over a minute.
fn durations() -> Histogram {
    Histogram::new(exponential_buckets(0.002, 2.0, 16))
}

fn labels(kind: EventKind, reason: Reason) -> Labels<2> {
    [("kind", word(&kind)), ("reason", word(&reason))]
}

impl Default for Telemetry {
    fn default() -> Self {
        let wakes = Family::new_with_constructor(durations as fn() -> _);
        let events = Family::default();
        // Prometheus sees no rise in a series that begins at 1.
        for (kind, reason) in
            [(EventKind::Booted, Reason::RestoreFailed), (EventKind::Stopped, Reason::GuestDied)]
        {
            drop(events.get_or_create(&labels(kind, reason)));
        }
        Self { creates: durations(), wakes, events, refusals: Counter::default() }
    }
}

impl Telemetry {
    pub(crate) fn note_create(&self, began: Instant) {
        self.creates.observe(began.elapsed().as_secs_f64());
    }

    pub(crate) fn note_wake(&self, from: StateKind, began: Instant) {
        self.wakes.get_or_create(&[("from", from.as_str().into())]).observe(began.elapsed().as_secs_f64());
    }

    pub(crate) fn count(&self, kind: EventKind, reason: Reason) {
        self.events.get_or_create(&labels(kind, reason)).inc();
    }

    pub(crate) fn note_refusal(&self) {
        self.refusals.inc();
    }

    fn report(&self, registry: &mut Registry) {
        registry.register("create_seconds", "From a request to a running sandbox", self.creates.clone());
        registry.register("wake_seconds", "From a sleeping sandbox to a running one", self.wakes.clone());
        registry.register("changes", "Changes of sandboxes, as their events name them", self.events.clone());
        registry.register(
            "refusals",
            "Creates and wakes for which the host had no room",
            self.refusals.clone(),
        );
    }
}

impl Engine {
    /// As OpenMetrics text. It asks nothing of the store, and leaves out what cannot be found out just now.
    pub async fn metrics(self: &Arc<Self>, caller: &Caller) -> Result<String> {
        caller.require(Right::Operate)?;
        let mut registry = Registry::with_prefix("hibernal");
        self.telemetry.report(&mut registry);
        let counts = self.catalog.count_on_node(&self.node).await.ok();
        let sandboxes = Family::<Labels<1>, Gauge<u64, AtomicU64>>::default();
        if let Some(counts) = &counts {
            for state in StateKind::ALL.map(StateKind::as_str) {
                let count = counts.iter().find(|(name, _)| name == state).map_or(0, |(_, count)| *count);
                sandboxes.get_or_create(&[("state", state.into())]).set(count as u64);
            }
        }
        registry.register("sandboxes", "Those of this server", sandboxes);
        let catalog = ("catalog_up", "Whether the catalog answers", Some(f64::from(counts.is_some())));
        for (name, help, value) in
            [vec![catalog], self.capacity_gauges().await, self.store_gauges(), self.cluster_gauges()].concat()
        {
            value.into_iter().for_each(|value| registry.register(name, help, ConstGauge::new(value)));
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).map_err(anyhow::Error::from)?;
        Ok(text)
    }

    async fn capacity_gauges(&self) -> Vec<Reading> {
        let (usage, space) = (self.usage_in_memory(None), self.with_pool(Pool::space).await.ok());
        let room = self.with_pool(Pool::room).await.ok();
        [
            ("cpus", "The host's", Some(self.host.cpus.into())),
            ("granted_cpus", "Those of running sandboxes", Some(usage.cpus)),
            ("memory_bytes", "The host's", Some(self.host.memory.0)),
            ("granted_memory_bytes", "The limits of running and frozen sandboxes", Some(usage.memory.0)),
            (
                "available_memory_bytes",
                "What the host can give without swapping",
                capacity::available_memory().await.map(|size| size.0),
            ),
            ("max_running", "The operator's limit", self.settings.max_running.map(|most| most as u64)),
            ("pool_used_bytes", "What the pool holds", space.map(|it| it.total.saturating_sub(it.free))),
            ("pool_room_bytes", "What it can still take, by growing too", room),
        ]
        .map(|(name, help, value)| (name, help, value.map(|value| value as f64)))
        .into()
    }

    fn cluster_gauges(&self) -> Vec<Reading> {
        let Some(cluster) = &self.cluster else { return Vec::new() };
        let members = cluster.members();
        let count = |which: fn(&Member) -> bool| Some(members.iter().filter(|it| which(it)).count() as f64);
        let has_room =
            |it: &Member| it.state == MemberState::Up && it.facts.as_ref().is_some_and(|it| it.has_room);
        let own = cluster.member(&self.node).and_then(|own| own.facts);
        vec![
            (
                "lease_seconds",
                "How long sandboxes may still run without a renewal",
                Some(cluster.time_left().as_secs_f64()),
            ),
            ("load_ratio", "What new sandboxes are placed by", own.map(|own| f64::from(own.load) / 100.0)),
            ("nodes_up", "The cluster's", count(|it| it.state == MemberState::Up)),
            ("nodes_with_room", "Those that can start one more sandbox", count(has_room)),
            (
                "nodes_lost",
                "Those whose sandboxes are still being taken over",
                count(|it| it.state == MemberState::Lost),
            ),
        ]
    }

    fn store_gauges(&self) -> Vec<Reading> {
        let Some(store) = self.store_as_last_seen() else { return Vec::new() };
        let is_well = store.standing.problem().is_none() && store.failure.is_none();
        vec![
            ("store_up", "Whether the store is this server's, and nothing fails there", Some(is_well.into())),
            (
                "save_lag_seconds",
                "The age of the oldest unsaved write",
                Some(store.greatest_lag.as_secs_f64()),
            ),
            ("unsaved", "Sandboxes, snapshots, volumes and teams with changes", Some(store.unsaved as f64)),
        ]
    }
}

/// A name, a description, and the value if it is known.
type Reading = (&'static str, &'static str, Option<f64>);
