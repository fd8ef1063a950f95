//! The one task that writes, so that changes keep their order and those that arrive together share an fsync.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::anyhow;
use sqlx::AnyConnection;
use tokio::sync::{broadcast, mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use crate::model::SandboxId;
use crate::{Change, Error, Result};

const QUEUE: usize = 256;
/// How long a deferred change waits for company.
const LINGER: Duration = Duration::from_millis(100);
/// Space that is given up when the disk fills, so that sandboxes can still be paused and removed.
const BALLAST: u64 = 16 << 20;

#[derive(Debug)]
pub(crate) struct Writer {
    jobs: mpsc::Sender<Job>,
    pub(crate) events: broadcast::Sender<SandboxId>,
}

/// What a commit survives once it has returned.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Survives {
    /// A power cut may take it, but never without all later commits.
    ServerCrash,
    PowerCut,
}

struct Job {
    changes: Vec<Change>,
    survives: Survives,
    done: Option<oneshot::Sender<Result<()>>>,
}

impl Writer {
    pub(crate) fn start(connection: AnyConnection, ballast: PathBuf) -> Self {
        let (jobs, queue) = mpsc::channel(QUEUE);
        let events = broadcast::Sender::new(QUEUE);
        tokio::spawn(run(connection, queue, events.clone(), ballast));
        Self { jobs, events }
    }

    pub(crate) async fn commit(&self, changes: Vec<Change>, survives: Survives) -> Result<()> {
        let (done, result) = oneshot::channel();
        drop(self.jobs.send(Job { changes, survives, done: Some(done) }).await);
        result.await.map_err(|_| Error::Other(anyhow!("its writer has stopped")))?
    }

    pub(crate) async fn defer(&self, changes: Vec<Change>) {
        drop(self.jobs.send(Job { changes, survives: Survives::ServerCrash, done: None }).await);
    }
}

struct Session {
    connection: AnyConnection,
    /// What the connection is set to.
    survives: Option<Survives>,
}

async fn run(
    connection: AnyConnection,
    mut queue: mpsc::Receiver<Job>,
    events: broadcast::Sender<SandboxId>,
    ballast: PathBuf,
) {
    let mut has_ballast = take_ballast(&ballast).await;
    let (mut session, mut jobs) = (Session { connection, survives: None }, Vec::new());
    while queue.recv_many(&mut jobs, QUEUE).await > 0 {
        let due = Instant::now() + LINGER;
        while jobs.len() < QUEUE && jobs.iter().all(|job| job.done.is_none()) {
            if !matches!(timeout_at(due, queue.recv_many(&mut jobs, QUEUE)).await, Ok(1..)) {
                break;
            }
        }
        let together = apply(&mut session, &jobs).await;
        if matches!(together, Err(Error::DiskFull)) {
            drop_ballast(&ballast).await;
            has_ballast = false;
        }
        for job in jobs.drain(..) {
            // One job's failure must not take the others with it.
            let result = match together {
                Ok(()) => Ok(()),
                Err(_) => apply(&mut session, std::slice::from_ref(&job)).await,
            };
            for change in &job.changes {
                if let Change::AddEvent { sandbox, .. } | Change::PutEvent { sandbox, .. } = change {
                    drop(events.send(sandbox.clone()));
                }
            }
            match (job.done, result) {
                (Some(done), result) => drop(done.send(result)),
                (None, Err(error)) => tracing::warn!("cannot keep a record: {error}"),
                (None, Ok(())) => {}
            }
        }
        has_ballast = has_ballast || take_ballast(&ballast).await;
    }
}

async fn apply(Session { connection, survives }: &mut Session, jobs: &[Job]) -> Result<()> {
    let changes: Vec<_> = jobs.iter().flat_map(|job| &job.changes).collect();
    if changes.is_empty() {
        return Ok(());
    }
    let needed = jobs.iter().map(|job| job.survives).max();
    if needed != *survives {
        let level = if needed == Some(Survives::PowerCut) {
            "PRAGMA synchronous = FULL"
        } else {
            "PRAGMA synchronous = NORMAL"
        };
        // This takes effect as it is parsed, so it must not be served from the cache of statements.
        sqlx::query(level).persistent(false).execute(&mut *connection).await?;
        *survives = needed;
    }
    let result = async {
        execute(connection, "BEGIN").await?;
        for change in changes {
            change.apply(connection).await?;
        }
        execute(connection, "COMMIT").await
    }
    .await;
    if result.is_err() {
        // SQLite has rolled back by itself after some errors, which sqlx's own transactions lose track of.
        drop(execute(connection, "ROLLBACK").await);
    }
    result
}

async fn execute(connection: &mut AnyConnection, sql: &'static str) -> Result<()> {
    Ok(sqlx::query(sql).execute(connection).await.map(drop)?)
}

/// False where the disk has too little room to spare.
async fn take_ballast(path: &Path) -> bool {
    let path = path.to_owned();
    let take = move || {
        let file = std::fs::File::create(path)?;
        let space = rustix::fs::fstatvfs(&file)?;
        if space.f_bavail * space.f_frsize < 2 * BALLAST {
            return Ok(false);
        }
        rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, BALLAST)?;
        std::io::Result::Ok(true)
    };
    matches!(tokio::task::spawn_blocking(take).await, Ok(Ok(true)))
}

pub(crate) async fn drop_ballast(path: &Path) {
    drop(tokio::fs::remove_file(path).await);
}
