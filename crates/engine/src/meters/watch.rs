//! Watching one instance: the samples of its last hour, and the work that its meter has still to be told of.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use hibernal_disk::Pool;
use hibernal_runtime::Usage;
use jiff::Timestamp;

use crate::model::{Counters, Entry, Resources, Size, State, Work};
use crate::registry::{Cell, Live};

/// An hour's worth.
const KEPT_SAMPLES: usize = 720;
/// Until an instance has used this much CPU, or any while busy, its other figures are read only once a minute.
const STILL_CPU: Duration = Duration::from_millis(10);
const LONGEST_UNREAD: Duration = Duration::from_mins(1);
/// For one that has used none at all since the reading before the last.
const LONGEST_UNREAD_AT_REST: Duration = Duration::from_mins(10);
/// Less than any of these waits for more, but for no longer than an hour.
const NOTABLE_ACTIVITY: Duration = Duration::from_millis(500);
const NOTABLE_EGRESS: u64 = 64 << 10;
const NOTABLE_BYTES: u64 = 1 << 20;
const LONGEST_UNENTERED: Duration = Duration::from_hours(1);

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

#[derive(Debug, Clone, Copy)]
struct Look {
    at: Instant,
    usage: Usage,
    disk: u64,
}

/// When all figures were last read.
#[derive(Debug, Clone, Copy)]
struct Reading {
    at: Instant,
    cpu_time: Duration,
    /// Nothing had run for so long that all it wrote was on the disk.
    was_at_rest: bool,
}

impl Reading {
    fn holds(self, at: Instant, cpu_time: Duration, slack: Duration) -> bool {
        let is_at_rest = self.was_at_rest && cpu_time == self.cpu_time;
        at - self.at < if is_at_rest { LONGEST_UNREAD_AT_REST } else { LONGEST_UNREAD }
            && cpu_time <= self.cpu_time + slack
    }

    fn after(last: Option<Self>, at: Instant, cpu_time: Duration) -> Self {
        let was_at_rest =
            last.is_some_and(|last| last.cpu_time == cpu_time && at - last.at >= LONGEST_UNREAD);
        Self { at, cpu_time, was_at_rest }
    }
}

#[derive(Debug)]
pub(crate) struct Watch {
    pub(crate) samples: VecDeque<Sample>,
    began: Instant,
    /// Set for one that has outlived a server, until its first entry.
    has_gap: bool,
    last: Option<Look>,
    read: Option<Reading>,
    sampled: Option<Look>,
    entered: Option<Look>,
    active: Duration,
    was_used: bool,
    /// In byte-seconds, beyond the level that was last entered.
    more_memory: f64,
}

impl Watch {
    pub(crate) fn new(is_adopted: bool) -> Self {
        let (samples, last, read, sampled, entered, active, was_used, more_memory) = Default::default();
        Self {
            samples,
            began: Instant::now(),
            has_gap: is_adopted,
            last,
            read,
            sampled,
            entered,
            active,
            was_used,
            more_memory,
        }
    }

    /// True if it has read all figures. That fails once the instance has ended.
    pub(super) fn look(
        &mut self,
        cell: &Cell,
        live: &Live,
        pool: &Pool,
        is_thorough: bool,
    ) -> anyhow::Result<bool> {
        let (at, cpu_time, busy) = (Instant::now(), live.instance.cpu_time()?, cell.activity.take_busy());
        let first_cpu = if self.has_gap { cpu_time } else { Duration::ZERO };
        let (then, cpu_then) =
            self.last.map_or((self.began, first_cpu), |last| (last.at, last.usage.cpu_time));
        self.was_used |= !busy.is_zero();
        self.active += busy.max(cpu_time.saturating_sub(cpu_then).min(at - then));

        let slack = if busy.is_zero() { STILL_CPU } else { Duration::ZERO };
        let same =
            self.last.filter(|_| !is_thorough && self.read.is_some_and(|it| it.holds(at, cpu_time, slack)));
        let read = || {
            anyhow::Ok(Look { at, usage: live.instance.usage()?, disk: pool.usage(cell.record().disk.0)? })
        };
        let now = match same.map_or_else(read, Ok) {
            Ok(now) => Look { at, usage: Usage { cpu_time, ..now.usage }, ..now },
            // Its cgroup outlasts a guest that has died.
            Err(error) => {
                self.last.map(|it| Look { at, usage: Usage { cpu_time, ..it.usage }, ..it }).ok_or(error)?
            }
        };
        self.read = same.and(self.read).or(Some(Reading::after(self.read, at, cpu_time)));

        let level = |look: Option<Look>| look.map_or(0.0, |look| look.usage.memory_bytes as f64);
        if self.last.is_some() || !self.has_gap {
            let mean = (level(self.last.or(Some(now))) + level(Some(now))) / 2.0;
            // The meter of an adopted one has a level that is not known here.
            let entered = if self.has_gap { mean } else { level(self.entered) };
            self.more_memory += (mean - entered) * (at - then).as_secs_f64();
        }
        self.last = Some(now);
        Ok(same.is_none())
    }

    /// Of the last look.
    pub(super) fn keep_sample(&mut self, cell: &Cell, save_lag: Option<Duration>) {
        let (Some(now), record) = (self.last, cell.record()) else { return };
        let before = self.sampled.replace(now).filter(|before| before.at < now.at);
        if record.state != State::Running {
            return;
        }
        let cpus = before.map_or(0.0, |before| {
            now.usage.cpu_time.saturating_sub(before.usage.cpu_time).div_duration_f32(now.at - before.at)
        });
        if self.samples.len() == KEPT_SAMPLES {
            self.samples.pop_front();
        }
        self.samples.push_back(Sample {
            at: Timestamp::now(),
            resources: record.resources,
            cpu_percent: (100.0 * cpus / record.resources.cpus as f32).min(100.0),
            memory_used: Size(now.usage.memory_bytes),
            memory_cache: Size(now.usage.cache_bytes),
            disk_used: Size(now.disk),
            save_lag,
        });
    }

    /// Since when its meter has been owed an entry, if it is. With `is_exact`, any difference will do.
    pub(super) fn owed_since(&self, is_exact: bool) -> Option<Instant> {
        let (now, Some(then)) = (self.last?, self.entered) else { return Some(self.began) };
        let differs = |now: u64, then: u64, notable| now.abs_diff(then) >= if is_exact { 1 } else { notable };
        let is_owed = self.was_used
            || differs(self.active.as_millis() as u64, 0, NOTABLE_ACTIVITY.as_millis() as u64)
            || differs(now.usage.sent_bytes, then.usage.sent_bytes, NOTABLE_EGRESS)
            || differs(now.usage.memory_bytes, then.usage.memory_bytes, NOTABLE_BYTES)
            || differs(now.disk, then.disk, NOTABLE_BYTES)
            || now.at - then.at >= LONGEST_UNENTERED;
        is_owed.then_some(then.at)
    }

    pub(super) fn take_entries(&mut self) -> Vec<Entry> {
        let Some(Look { usage, disk, .. }) = self.last else { return Vec::new() };
        self.entered = self.last;
        let cpu_ms = usage.cpu_time.as_millis() as u64;
        let work = Work {
            counters: Counters { instance: usage.instance, cpu_ms, sent_bytes: usage.sent_bytes },
            active: std::mem::take(&mut self.active),
            was_used: std::mem::take(&mut self.was_used),
            has_gap: std::mem::take(&mut self.has_gap),
            memory: Size(usage.memory_bytes),
            more_memory: (std::mem::take(&mut self.more_memory) / 1024.0) as i64,
        };
        vec![Entry::Work(work), Entry::Written(Size(disk))]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which a quarter of an hour's looks read everything, given the CPU time in ms at each.
    fn readings(cpu_ms: impl Fn(u64) -> u64) -> Vec<u64> {
        let (began, mut last) = (Instant::now(), None::<Reading>);
        let is_read = |second: &u64| {
            let (at, cpu) = (began + Duration::from_secs(*second), Duration::from_millis(cpu_ms(*second)));
            let is_due = !last.is_some_and(|it| it.holds(at, cpu, STILL_CPU));
            last = if is_due { Some(Reading::after(last, at, cpu)) } else { last };
            is_due
        };
        (0..900).step_by(5).filter(is_read).collect()
    }

    #[test]
    fn sandbox_at_rest_is_read_once_its_writes_are_out_and_then_every_ten_minutes() {
        assert_eq!(readings(|_| 3), [0, 60, 660]);
    }

    #[test]
    fn least_use_of_the_cpu_ends_the_rest() {
        assert_eq!(readings(|second| (second >= 200).into()), [0, 60, 200, 260, 860]);
        assert_eq!(readings(|second| second / 30), Vec::from_iter((0..900).step_by(60)));
        assert_eq!(readings(|second| second * 3), Vec::from_iter((0..900).step_by(5)));
    }
}
