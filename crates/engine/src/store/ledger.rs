//! How one subject's saves stand.

use std::time::{Duration, Instant};

use hibernal_disk::{Pool, Version};
use hibernal_store::{Address, Commit};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::model::SubvolumeId;

const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(4);

#[derive(Debug, Default)]
pub(super) struct Ledger {
    /// The last commit, which is the subject's newest. It is locked for the whole of a pass.
    pub(super) last: tokio::sync::Mutex<Option<(Address, Commit)>>,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    /// The latest mark that no pass has cleared.
    marked: Option<Timestamp>,
    /// The disk, and its version in the store.
    saved: Option<(SubvolumeId, Option<Version>)>,
    /// Every write before this is in the store. Unknown after a restart, until the disk is looked at.
    clean_at: Option<Timestamp>,
    is_dirty: bool,
    /// The revision of the guest's journal at the last pass.
    journal: u64,
    /// When the last pass began.
    began: Option<Instant>,
    is_queued: bool,
    failure: Option<Failure>,
    /// The subvolume that is being read, and how to give that up.
    reading: Option<(SubvolumeId, CancellationToken)>,
    /// When the sandbox was last seen to be behind, if an event has said so and none has taken that back.
    behind_at: Option<Instant>,
}

#[derive(Debug)]
struct Failure {
    message: String,
    pause: Duration,
    at: Instant,
}

impl Default for State {
    fn default() -> Self {
        Self {
            marked: None,
            saved: None,
            clean_at: Some(Timestamp::now()),
            is_dirty: false,
            journal: 0,
            began: None,
            is_queued: false,
            failure: None,
            reading: None,
            behind_at: None,
        }
    }
}

/// How long after the start of a pass the next may start, for each reason that there can be for one.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Pace {
    pub(super) for_marks: Duration,
    pub(super) for_writes: Duration,
    pub(super) journal: Option<u64>,
}

impl Ledger {
    pub(super) fn mark(&self, at: Timestamp) {
        let marked = &mut self.state.lock().marked;
        *marked = (*marked).max(Some(at));
    }

    /// Does nothing once a disk is watched.
    pub(super) fn forget_when_clean(&self) {
        let mut state = self.state.lock();
        if state.saved.is_none() {
            state.clean_at = None;
        }
    }

    pub(super) fn watches(&self, disk: SubvolumeId) -> bool {
        self.state.lock().saved.is_some_and(|(known, _)| known == disk)
    }

    /// `at_least` is a time at which the disk is known to have been clean.
    pub(super) fn watch(&self, disk: SubvolumeId, version: Option<Version>, at_least: Timestamp) {
        let mut state = self.state.lock();
        state.saved.take_if(|(known, _)| *known != disk);
        state.saved.get_or_insert((disk, version));
        state.clean_at.get_or_insert(at_least);
    }

    /// For writes that only a pass will bring into the pool.
    pub(super) fn assume_dirty(&self) {
        self.state.lock().is_dirty = true;
    }

    /// Asks the pool whether anything has been written, which may take `delay` to get there. Blocks.
    pub(super) fn poll(&self, pool: &Pool, delay: Duration) {
        let (mut state, now) = (self.state.lock(), Timestamp::now());
        let Some((disk, version)) = state.saved.filter(|_| !state.is_dirty) else { return };
        // A disk that is archived, or has just been replaced, is not in the pool. Any other failure is a pass's to report.
        match version.map(|version| pool.has_changed(disk.0, version).or_else(|_| pool.holds(disk.0))) {
            Some(Ok(false)) => state.clean_at = state.clean_at.max(Some(now - delay)),
            _ => state.is_dirty = true,
        }
    }

    pub(super) fn lag(&self) -> Duration {
        let state = self.state.lock();
        let since = state.clean_at.filter(|_| state.is_dirty);
        since.and_then(|since| Timestamp::now().duration_since(since).try_into().ok()).unwrap_or_default()
    }

    pub(super) fn failure(&self) -> Option<String> {
        self.state.lock().failure.as_ref().map(|failure| failure.message.clone())
    }

    pub(super) fn is_unsaved(&self) -> bool {
        let state = self.state.lock();
        state.marked.is_some() || state.is_dirty
    }

    /// Whether there is nothing that it needs to be remembered for.
    pub(super) fn is_settled(&self) -> bool {
        !self.is_unsaved() && self.state.lock().behind_at.is_none()
    }

    /// How long until a pass is due, if one will be. Zero means that the caller now has to run it.
    pub(super) fn queue_if_due(&self, pace: Pace) -> Option<Duration> {
        let mut state = self.state.lock();
        let has_written = state.is_dirty || pace.journal.is_some_and(|revision| revision != state.journal);
        let gap = [state.marked.map(|_| pace.for_marks), has_written.then_some(pace.for_writes)]
            .into_iter()
            .flatten()
            .min();
        let gap = gap.filter(|_| !state.is_queued)?;
        let wait = match &state.failure {
            Some(failure) => failure.pause.saturating_sub(failure.at.elapsed()),
            None => state.began.map_or(Duration::ZERO, |began| gap.saturating_sub(began.elapsed())),
        };
        state.is_queued = wait.is_zero();
        Some(wait)
    }

    pub(super) fn dequeue(&self) {
        self.state.lock().is_queued = false;
    }

    /// Returns the mark that the pass will clear.
    pub(super) fn begin(&self, journal: Option<u64>) -> Option<Timestamp> {
        let mut state = self.state.lock();
        (state.began, state.journal) = (Some(Instant::now()), journal.unwrap_or(state.journal));
        state.marked
    }

    pub(super) fn begin_reading(&self, id: SubvolumeId, cancelled: CancellationToken) {
        self.state.lock().reading = Some((id, cancelled));
    }

    pub(super) fn interrupt_unless_in(&self, wanted: &[SubvolumeId]) {
        self.state
            .lock()
            .reading
            .take_if(|(id, _)| !wanted.contains(id))
            .inspect(|(_, cancelled)| cancelled.cancel());
    }

    /// The disk as it was at that time is in the store.
    pub(super) fn note_saved(&self, disk: SubvolumeId, version: Version, at: Timestamp) {
        let mut state = self.state.lock();
        (state.saved, state.clean_at, state.is_dirty) = (Some((disk, Some(version))), Some(at), false);
    }

    /// The subject has nothing left to save.
    pub(super) fn note_gone(&self) {
        let mut state = self.state.lock();
        (state.saved, state.is_dirty, state.behind_at) = (None, false, None);
    }

    pub(super) fn succeed(&self, cleared: Option<Timestamp>) {
        let mut state = self.state.lock();
        state.marked.take_if(|marked| Some(*marked) <= cleared);
        (state.failure, state.reading) = (None, None);
    }

    /// True if the last pass had not failed too.
    pub(super) fn fail(&self, message: String) -> bool {
        let mut state = self.state.lock();
        let pause = state.failure.as_ref().map_or(FIRST_RETRY, |last| (2 * last.pause).min(LONGEST_RETRY));
        // The pass may have been for the list of commands alone.
        state.journal = u64::MAX;
        state.failure.replace(Failure { message, pause, at: Instant::now() }).is_none()
    }

    /// Returns what an event has to say, if anything. Having caught up counts only once it has lasted for `calm`.
    pub(super) fn note_behind(&self, is_behind: bool, calm: Duration) -> Option<bool> {
        let behind_at = &mut self.state.lock().behind_at;
        match is_behind {
            true => behind_at.replace(Instant::now()).is_none().then_some(true),
            false => behind_at.take_if(|at| at.elapsed() >= calm).map(|_| false),
        }
    }
}
