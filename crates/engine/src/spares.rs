//! Sandboxes that are booted before anyone asks, so that a create only has to write a record.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::boot::{Shape, Unclaimed};
use crate::isolation::is_sized_at_boot;
use crate::model::{DEFAULT_TAG, Resources, TeamId};
use crate::{BASE_TEMPLATE, Engine, Result};

/// Spares are kept for this many of the most recently used shapes of container, and as many others.
const SHAPES: usize = 4;
/// Booting a replacement waits this long, leaving the CPUs and the disk to the new sandbox's first command.
const COURTESY: Duration = Duration::from_millis(25);
/// With a kernel of its own that command takes longer, and a boot keeps two cores busy.
const COURTESY_WITH_KERNEL: Duration = Duration::from_millis(400);
/// Each of those that have a kernel of their own takes tens of megabytes.
const MOST_WITH_KERNELS: usize = 2;

/// What the spares on one shelf are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Label {
    shape: Shape,
    /// Absent if they can be given any.
    size: Option<Resources>,
}

impl Label {
    fn of(shape: Shape, size: Resources) -> Self {
        Self { shape, size: is_sized_at_boot(shape.isolation).then_some(size) }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Spares {
    /// The most recently used first.
    shelves: Mutex<VecDeque<(Label, Vec<Unclaimed>)>>,
    wanted: Notify,
}

impl Spares {
    pub(crate) fn count(&self) -> usize {
        self.shelves.lock().iter().map(|(_, spares)| spares.len()).sum()
    }

    /// Also notes that the shape is in demand.
    pub(crate) fn take(&self, shape: Shape, size: Resources) -> Option<Unclaimed> {
        let label = Label::of(shape, size);
        self.want(label);
        self.shelves.lock().iter_mut().find(|(kept, _)| *kept == label)?.1.pop()
    }

    /// The longer wait is only for a shelf that has a spare left, and ends if another is asked for.
    async fn give_way(&self) {
        let can_wait =
            self.shelves.lock().front().is_some_and(|(label, left)| label.size.is_some() && !left.is_empty());
        if can_wait {
            _ = tokio::time::timeout(COURTESY_WITH_KERNEL, self.wanted.notified()).await;
        }
        tokio::time::sleep(COURTESY).await;
    }

    fn want(&self, label: Label) {
        let mut shelves = self.shelves.lock();
        let shelf =
            shelves.iter().position(|(kept, _)| *kept == label).and_then(|index| shelves.remove(index));
        shelves.push_front(shelf.unwrap_or((label, Vec::new())));
        self.wanted.notify_one();
    }
}

impl Engine {
    /// Readies spares for what a create gets by default.
    pub(crate) async fn prime_spares(&self) -> Result<()> {
        let _in_use = self.template_use.read().await;
        if let Some(base) = self.catalog.template(&TeamId::default(), BASE_TEMPLATE, DEFAULT_TAG).await?
            && self.holds(base.id).await?
        {
            let shape = Shape {
                template: base.id,
                mode: hibernal_runtime::Mode::Plain,
                isolation: self.settings.default_isolation,
            };
            self.spares.want(Label::of(shape, self.seed_of_template(base).resources));
        }
        Ok(())
    }

    pub(crate) async fn discard_spares(&self, unwanted: impl Fn(&Shape) -> bool) {
        self.clear_shelves(|label| unwanted(&label.shape)).await;
    }

    async fn clear_shelves(&self, unwanted: impl Fn(&Label) -> bool) {
        let mut discarded = Vec::new();
        self.spares.shelves.lock().retain_mut(|(label, spares)| {
            if unwanted(label) {
                discarded.append(spares);
            }
            !unwanted(label)
        });
        futures_util::future::join_all(discarded.into_iter().map(|spare| self.discard(spare))).await;
    }

    /// False when every shelf is full.
    async fn add_spare(self: &Arc<Self>) -> Result<bool> {
        let _in_use = self.template_use.read().await;
        let labels: Vec<_> = self.spares.shelves.lock().iter().map(|(label, _)| *label).collect();
        let (sized, others): (Vec<_>, Vec<_>) = labels.into_iter().partition(|label| label.size.is_some());
        let stale: Vec<_> =
            [sized, others].into_iter().flat_map(|kind| kind.into_iter().skip(SHAPES)).collect();
        self.clear_shelves(|label| stale.contains(label)).await;

        let is_short = |(label, spares): &&(Label, Vec<Unclaimed>)| {
            spares.len() < self.settings.spares && (label.size.is_none() || spares.len() < MOST_WITH_KERNELS)
        };
        let Some(label) = self.spares.shelves.lock().iter().find(is_short).map(|(label, _)| *label) else {
            return Ok(false);
        };
        if label.size.is_some() && self.is_short_of_memory().await {
            return Ok(false);
        }
        self.require_room().await?;
        let spare = self.prepare(label.shape, label.size.unwrap_or(self.default_resources())).await?;
        // Only this task and the holder of `template_use` remove a shelf, so it is still there.
        let mut shelves = self.spares.shelves.lock();
        shelves
            .iter_mut()
            .filter(|(kept, _)| *kept == label)
            .zip([spare])
            .for_each(|((_, spares), spare)| spares.push(spare));
        Ok(true)
    }
}

pub(crate) async fn run(engine: Arc<Engine>) {
    if let Err(error) = engine.prime_spares().await {
        tracing::warn!("cannot look up the base template: {error}");
    }
    while engine.stopping.run_until_cancelled(engine.spares.wanted.notified()).await.is_some() {
        engine.spares.give_way().await;
        while !engine.stopping.is_cancelled() {
            let added =
                engine.add_spare().await.inspect_err(|error| tracing::warn!("cannot boot a spare: {error}"));
            if !added.unwrap_or(false) {
                break;
            }
        }
    }
}
