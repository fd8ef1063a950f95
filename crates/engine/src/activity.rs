//! What keeps a sandbox awake.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hibernal_protocol::{CommandInfo, MAX_OPEN_COMMANDS};
use hibernal_runtime::Usage;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::model::State;
use crate::registry::Cell;
use crate::{Engine, Sandbox};

const PERIOD: Duration = Duration::from_millis(500);
const LONGEST_BETWEEN_SAMPLES: Duration = Duration::from_secs(5);
/// Of one CPU. Timers and garbage collectors of a server that nobody calls stay below it.
const BUSY_CPU: f64 = 0.05;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// It has done nothing since it started or woke.
    Woke,
    Request,
    Command,
    Network,
    Cpu,
    Hold,
}

/// Why a running sandbox is awake.
#[derive(Debug, Clone, Copy)]
pub struct Awake {
    /// What is going on now, or else what happened last.
    pub cause: Cause,
    /// When it goes to sleep if nothing more happens. Absent while something is going on, or if it never does.
    pub until: Option<Timestamp>,
}

#[derive(Debug, Default)]
pub(crate) struct Activity(Mutex<Ledger>);

#[derive(Debug, Default)]
struct Ledger {
    requests: usize,
    last: Option<(Timestamp, Cause)>,
    sample: Option<(Instant, Usage)>,
    is_running: bool,
    /// The pids of those that are under way, but for services.
    commands: HashSet<u32>,
    /// How long it has run with a request or a command under way, up to `counted_at`.
    busy: Duration,
    counted_at: Option<Instant>,
}

impl Ledger {
    /// Call it before anything changes that `busy` depends on.
    fn count(&mut self) -> &mut Self {
        let now = Instant::now();
        let is_busy = self.is_running && (self.requests > 0 || !self.commands.is_empty());
        self.busy +=
            self.counted_at.replace(now).filter(|_| is_busy).map_or(Duration::ZERO, |then| now - then);
        self
    }
}

/// Counts as a request in flight until it is dropped.
#[derive(Debug)]
pub(crate) struct Busy(Arc<Activity>);

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.note(Timestamp::now(), Cause::Request);
        self.0.0.lock().count().requests -= 1;
    }
}

impl Activity {
    pub(crate) fn begin_request(self: &Arc<Self>) -> Busy {
        self.0.lock().count().requests += 1;
        Busy(self.clone())
    }

    pub(crate) fn note_state(&self, state: State) {
        let mut ledger = self.0.lock();
        ledger.count().is_running = state == State::Running;
        if !state.has_processes() {
            ledger.commands = HashSet::new();
        }
    }

    pub(crate) fn note_command(&self, info: &CommandInfo) {
        let mut ledger = self.0.lock();
        let commands = &mut ledger.count().commands;
        if info.exit.is_some() {
            commands.remove(&info.pid);
        } else if info.service.is_none() && commands.len() < MAX_OPEN_COMMANDS {
            commands.insert(info.pid);
        }
    }

    /// The time spent on requests and commands since this was last asked.
    pub(crate) fn take_busy(&self) -> Duration {
        std::mem::take(&mut self.0.lock().count().busy)
    }

    pub(crate) fn note(&self, at: Timestamp, cause: Cause) {
        let last = &mut self.0.lock().last;
        if last.is_none_or(|(before, _)| before <= at) {
            *last = Some((at, cause));
        }
    }

    pub(crate) fn restart(&self) {
        let mut ledger = self.0.lock();
        (ledger.last, ledger.sample) = (Some((Timestamp::now(), Cause::Woke)), None);
    }

    /// `None` while a request is in flight.
    pub(crate) fn last(&self) -> Option<(Timestamp, Cause)> {
        let ledger = self.0.lock();
        ledger.last.filter(|_| ledger.requests == 0)
    }

    /// Runs `shut` if nothing has happened for `idle`, with no request able to begin in between.
    pub(crate) fn if_quiet_for(&self, idle: Duration, shut: impl FnOnce()) -> bool {
        let ledger = self.0.lock();
        let quiet = ledger.requests == 0 && ledger.last.is_some_and(|(at, _)| at + idle <= Timestamp::now());
        quiet.then(shut).is_some()
    }
}

/// Notes traffic and CPU use since the last sample, if that is at least `period` old.
pub(crate) fn sample(cell: &Cell, period: Duration) {
    let (activity, now) = (&cell.activity, Instant::now());
    let last = activity.0.lock().sample;
    if last.is_some_and(|(then, _)| now - then < period) {
        return;
    }
    let Some(live) = cell.live() else { return };
    // Traffic that no process has run for is not its doing.
    let same =
        last.map(|(_, it)| it).filter(|it| live.instance.cpu_time().is_ok_and(|now| now == it.cpu_time));
    let Some(usage) = same.or_else(|| live.instance.usage().ok()) else { return };
    let Some((then, before)) = activity.0.lock().sample.replace((now, usage)) else { return };
    if usage.network_bytes != before.network_bytes {
        activity.note(Timestamp::now(), Cause::Network);
    } else if usage.cpu_time.saturating_sub(before.cpu_time).div_duration_f64((now - then).max(PERIOD))
        > BUSY_CPU
    {
        activity.note(Timestamp::now(), Cause::Cpu);
    }
}

/// Puts idle sandboxes to sleep.
pub(crate) async fn run(engine: Arc<Engine>) {
    while engine.stopping.run_until_cancelled(tokio::time::sleep(PERIOD)).await.is_some() {
        let mut cells = engine.registry.cells();
        let quiet = tokio::task::spawn_blocking(move || {
            cells.retain(|cell| {
                let record = cell.record();
                let Some(idle) = record.limits.idle.filter(|_| record.state == State::Running) else {
                    return false;
                };
                sample(cell, (idle / 4).min(LONGEST_BETWEEN_SAMPLES));
                cell.activity.if_quiet_for(idle, || ())
            });
            cells
        });
        let check = |cell| async {
            let sandbox = Sandbox::new(&engine, cell);
            if let Err(error) = sandbox.sleep_if_idle().await {
                tracing::debug!(sandbox = %sandbox.id(), "cannot put an idle sandbox to sleep: {error}");
            }
        };
        futures_util::future::join_all(quiet.await.unwrap_or_default().into_iter().map(check)).await;
    }
}
