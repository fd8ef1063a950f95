//! Samples of what running sandboxes use. They are kept in memory only.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hibernal_disk::Pool;
use jiff::Timestamp;

use crate::model::{Resources, Size, State};
use crate::registry::Cell;
use crate::{Engine, Sandbox};

const PERIOD: Duration = Duration::from_secs(5);
/// An hour's worth.
const KEPT: usize = 720;

#[derive(Debug, Clone, Copy)]
pub struct Sample {
    pub at: Timestamp,
    pub resources: Resources,
    /// Of all the sandbox's CPUs together.
    pub cpu_percent: f32,
    pub memory_used: Size,
    pub memory_cache: Size,
    pub disk_used: Size,
    /// Absent for a sandbox that is not saved.
    pub save_lag: Option<Duration>,
}

#[derive(Debug, Default)]
pub(crate) struct History {
    pub(crate) samples: VecDeque<Sample>,
    /// The CPU time used by then.
    last: Option<(Instant, Duration)>,
}

pub(crate) async fn run(engine: Arc<Engine>) {
    while engine.stopping.run_until_cancelled(tokio::time::sleep(PERIOD)).await.is_some() {
        let with_lag = |cell: Arc<Cell>| (engine.saver.lag_of(&cell.record()), cell);
        let cells: Vec<_> = engine.registry.cells().into_iter().map(with_lag).collect();
        let sampled = engine.with_pool(move |pool| {
            // A sandbox that stops meanwhile has no sample.
            cells.iter().for_each(|(lag, cell)| drop(sample(cell, pool, *lag)));
            Ok(())
        });
        drop(sampled.await);
        for cell in engine.registry.cells() {
            Sandbox::new(&engine, cell).notice_oom_kills();
        }
    }
}

fn sample(cell: &Cell, pool: &Pool, save_lag: Option<Duration>) -> anyhow::Result<()> {
    let record = cell.record();
    let Some(live) = cell.live().filter(|_| record.state == State::Running) else { return Ok(()) };
    let (usage, disk_used, now) = (live.instance.usage()?, pool.usage(record.disk.0)?, Instant::now());
    let mut history = live.history.lock();
    let busy = history.last.replace((now, usage.cpu_time)).map_or(0.0, |(then, cpu_time)| {
        usage.cpu_time.saturating_sub(cpu_time).div_duration_f32(now - then) / record.resources.cpus as f32
    });
    if history.samples.len() == KEPT {
        history.samples.pop_front();
    }
    history.samples.push_back(Sample {
        at: Timestamp::now(),
        resources: record.resources,
        cpu_percent: (100.0 * busy).min(100.0),
        memory_used: Size(usage.memory_bytes),
        memory_cache: Size(usage.cache_bytes),
        disk_used: Size(disk_used),
        save_lag,
    });
    Ok(())
}
