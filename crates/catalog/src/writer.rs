//! The one task that writes, so that changes keep their order and those that arrive together share an fsync.

use std::time::Duration;

use anyhow::anyhow;
use jiff::Timestamp;
use tokio::sync::{broadcast, mpsc, oneshot, watch};
use tokio::time::{Instant, timeout, timeout_at};

use crate::model::SandboxId;
use crate::outage::Reach;
use crate::{Change, Error, Result};

const QUEUE: usize = 256;
/// How long a deferred change waits for company.
const LINGER: Duration = Duration::from_millis(100);
/// Deferred jobs that wait for a database that is away.
const MOST_HELD: usize = 4096;

#[derive(Debug)]
pub(crate) struct Writer {
    jobs: mpsc::Sender<Job>,
    pub(crate) events: broadcast::Sender<SandboxId>,
    pub(crate) reach: Reach,
}

/// What a commit survives once it has returned.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Survives {
    /// A power cut may take it, but never without all later commits.
    ServerCrash,
    PowerCut,
}

pub(crate) enum Applied {
    Yes,
    /// The database went away as it was told to commit.
    Perhaps,
}

/// The writer's connection to one kind of database.
pub(crate) trait Session: Send + 'static {
    /// How long it may go untended.
    const PULSE: Duration = Duration::MAX;

    /// In one transaction.
    fn apply(
        &mut self,
        changes: &[&Change],
        survives: Survives,
    ) -> impl Future<Output = Result<Applied>> + Send;

    /// Gets ready for the next transaction, and fails while the database is away. Returns true, once, if a
    /// transaction that was [`Applied::Perhaps`] has been committed.
    fn tend(&mut self) -> impl Future<Output = Result<bool>> + Send;
}

struct Job {
    changes: Vec<Change>,
    survives: Survives,
    /// For a database that is away.
    waits: bool,
    done: Option<oneshot::Sender<Result<()>>>,
}

impl Writer {
    pub(crate) fn start(session: impl Session) -> Self {
        let ((jobs, queue), (tell, reach)) = (mpsc::channel(QUEUE), watch::channel(Ok(Timestamp::now())));
        let events = broadcast::Sender::new(QUEUE);
        let books = Books { events: events.clone(), reach: tell, held: Vec::new(), in_doubt: Vec::new() };
        tokio::spawn(run(session, queue, books));
        Self { jobs, events, reach }
    }

    pub(crate) async fn commit(&self, changes: Vec<Change>, survives: Survives, waits: bool) -> Result<()> {
        let (done, result) = oneshot::channel();
        drop(self.jobs.send(Job { changes, survives, waits, done: Some(done) }).await);
        result.await.map_err(|_| Error::Other(anyhow!("its writer has stopped")))?
    }

    pub(crate) async fn defer(&self, changes: Vec<Change>) {
        drop(self.jobs.send(Job { changes, survives: Survives::ServerCrash, waits: true, done: None }).await);
    }
}

/// What has become of the jobs.
struct Books {
    events: broadcast::Sender<SandboxId>,
    reach: watch::Sender<std::result::Result<Timestamp, String>>,
    /// They go first when the database is back.
    held: Vec<Job>,
    /// Their callers wait. One that was told of a failure would delete what the catalog may now refer to.
    in_doubt: Vec<Job>,
}

impl Books {
    fn close(&mut self, job: Job, result: Result<()>) {
        for change in &job.changes {
            if let Change::AddEvent { sandbox, .. } | Change::PutEvent { sandbox, .. } = change {
                drop(self.events.send(sandbox.clone()));
            }
        }
        if let Err(Error::Away(cause)) = &result {
            self.note_away(cause.clone());
            if job.waits && (job.done.is_some() || self.held.len() < MOST_HELD) {
                return self.held.push(job);
            }
        }
        match (job.done, result) {
            (Some(done), result) => drop(done.send(result)),
            (None, Err(error)) => tracing::warn!("cannot keep a record: {error}"),
            (None, Ok(())) => {}
        }
    }

    fn note_away(&self, cause: String) {
        if self.reach.send_replace(Err(cause.clone())).is_ok() {
            tracing::warn!("{}", Error::Away(cause));
        }
    }

    /// Returns the jobs if they have failed together, and may do better alone.
    async fn apply(&mut self, session: &mut impl Session, mut jobs: Vec<Job>) -> Vec<Job> {
        let changes: Vec<_> = jobs.iter().flat_map(|job| &job.changes).collect();
        let Some(survives) = jobs.iter().map(|job| job.survives).max() else { return jobs };
        match session.apply(&changes, survives).await {
            Ok(Applied::Yes) => jobs.drain(..).for_each(|job| self.close(job, Ok(()))),
            Ok(Applied::Perhaps) => self.in_doubt.append(&mut jobs),
            Err(error) if jobs.len() == 1 => self.close(jobs.remove(0), Err(error)),
            Err(_) => {}
        }
        jobs
    }

    async fn tend(&mut self, session: &mut impl Session) {
        let was_committed = match session.tend().await {
            Ok(was_committed) => was_committed,
            Err(Error::Away(cause)) => return self.note_away(cause),
            Err(error) => return self.note_away(error.to_string()),
        };
        let decided = std::mem::take(&mut self.in_doubt);
        if was_committed {
            decided.into_iter().for_each(|job| self.close(job, Ok(())));
        } else {
            self.held.splice(..0, decided);
        }
        if self.reach.borrow().is_err() {
            self.reach.send_modify(|reach| *reach = Ok(Timestamp::now()));
            tracing::info!("the catalog's database is back");
        }
    }
}

async fn run<S: Session>(mut session: S, mut queue: mpsc::Receiver<Job>, mut books: Books) {
    loop {
        books.tend(&mut session).await;
        let is_away = books.reach.borrow().is_err();
        let mut jobs = if is_away { Vec::new() } else { std::mem::take(&mut books.held) };
        if jobs.is_empty() && timeout(S::PULSE, queue.recv_many(&mut jobs, QUEUE)).await == Ok(0) {
            return;
        }
        let due = Instant::now() + LINGER;
        while (1..QUEUE).contains(&jobs.len()) && jobs.iter().all(|job| job.done.is_none()) {
            if !matches!(timeout_at(due, queue.recv_many(&mut jobs, QUEUE)).await, Ok(1..)) {
                break;
            }
        }
        // One job's failure must not take the others with it.
        for job in books.apply(&mut session, jobs).await {
            books.apply(&mut session, vec![job]).await;
        }
    }
}
