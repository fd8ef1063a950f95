//! Going to sleep. The new state is recorded before the kernel is touched, so a restarted server completes it.

use std::path::PathBuf;

use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::turn::Turn;
use super::{Sandbox, journal};
use crate::model::{self, Depth, Event, EventKind, MemoryImage, Reason, Size, State};
use crate::registry::Live;
use crate::subvolumes::Scratch;
use crate::{Error, ErrorKind, Result, crash, docker};

impl Sandbox {
    /// Returns once that depth is reached. False if the sandbox already slept at least that deeply.
    pub async fn pause(&self, depth: Depth) -> Result<bool> {
        if self.record().resumes {
            self.transition(|turn| async move { turn.set_resumes(false).await }).await?;
        }
        if depth == Depth::Archived {
            return self.archive(Reason::Requested).await;
        }
        // Waiting for a dump in the background would make this depend on the size of memory.
        if depth == Depth::Frozen && self.record().state == State::Frozen && self.cell.is_dumping() {
            return Ok(false);
        }
        if depth == Depth::Stopped {
            self.cell.cancel_dump();
        }
        self.transition(move |turn| async move { turn.sleep(depth, Reason::Requested).await }).await
    }

    /// For a sandbox that has been frozen since `since`. Whoever needs it meanwhile cancels the dump.
    pub(crate) async fn hibernate_unless_wanted(&self, since: Timestamp, reason: Reason) -> Result<()> {
        let cancelled = self.engine.stopping.child_token();
        self.cell.set_dump(Some(cancelled.clone()));
        let result = self.transition(move |turn| async move {
            match (turn.record().state, turn.record().changed_at == since) {
                (State::Frozen, true) if !turn.record().can_keep_memory() => {
                    turn.take_leave(&*turn.require_live()?).await?;
                    turn.lose_processes(Reason::CannotHibernate).await
                }
                (State::Frozen, true) => turn
                    .hibernate(reason, &cancelled)
                    .await
                    .or_else(|error| if cancelled.is_cancelled() { Ok(()) } else { Err(error) }),
                _ => Ok(()),
            }
        });
        let result = result.await;
        self.cell.set_dump(None);
        result
    }
}

impl Turn {
    pub(super) async fn sleep(&self, depth: Depth, reason: Reason) -> Result<bool> {
        if let Some(live) = self.cell.live().filter(|_| depth == Depth::Stopped) {
            self.take_leave(&live).await?;
        }
        let record = self.draft()?;
        match (record.state, depth) {
            (State::Running, Depth::Frozen) => self.freeze(record, reason).await?,
            (State::Running | State::Frozen, Depth::Hibernated) if !record.can_keep_memory() => {
                return Err(docker::cannot_hibernate());
            }
            (State::Running | State::Frozen, Depth::Hibernated) => {
                if record.state == State::Running {
                    self.freeze(record, reason).await?;
                }
                self.hibernate(reason, &CancellationToken::new()).await?;
            }
            (State::Running | State::Frozen | State::Hibernated, Depth::Stopped) => {
                let stopped = model::Sandbox { state: State::Stopped, ..record };
                self.before_stop(|detail| {
                    self.announce(stopped, Event { detail, ..Event::now(EventKind::Stopped, reason) })
                })
                .await?;
                crash::point("pause.recorded");
                self.halt().await?;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Records what would be lost with the instance.
    pub(super) async fn take_leave(&self, live: &Live) -> Result<()> {
        live.instance.visit(Box::pin(journal::drain(self, live))).await;
        self.tell_of_oom_kills().await
    }

    async fn freeze(&self, record: model::Sandbox, reason: Reason) -> Result<()> {
        let live = self.require_live()?;
        let frozen =
            model::Sandbox { state: State::Frozen, resumes: reason == Reason::Drain, ..record.clone() };
        self.announce(frozen, Event::now(EventKind::Frozen, reason)).await?;
        crash::point("pause.recorded");
        if let Err(error) = live.gate.pause().await {
            self.announce(record, Event::now(EventKind::Thawed, Reason::Reverted)).await?;
            return Err(Error::new(ErrorKind::Unavailable, format!("cannot pause the sandbox: {error:#}")));
        }
        self.disconnect(&live);
        Ok(())
    }

    /// The processes are ended only once their image is durable and recorded.
    async fn hibernate(&self, reason: Reason, cancelled: &CancellationToken) -> Result<()> {
        let dumped = async {
            let live = self.require_live()?;
            self.take_leave(&live).await?;
            let (scratch, _) = self.dump(&live, cancelled).await?;
            let sealed = cancelled.run_until_cancelled(self.seal(&scratch)).await;
            sealed.unwrap_or_else(|| Err(abandoned())).map(|image| (scratch, image))
        };
        let (scratch, image) = match dumped.await {
            Ok(dumped) => dumped,
            Err(error) if cancelled.is_cancelled() => return Err(error),
            Err(error) => {
                let record = model::Sandbox { dump_failure: Some(error.message.clone()), ..self.draft()? };
                self.announce(record, Event::now(EventKind::DumpFailed, reason).about(&error)).await?;
                return Err(Error { message: format!("the sandbox stays frozen: {error}"), ..error });
            }
        };
        crash::point("hibernate.dumped");
        let record = model::Sandbox { state: State::Hibernated, memory: Some(image), ..self.draft()? };
        self.announce(record, Event::now(EventKind::Hibernated, reason)).await?;
        scratch.keep();
        crash::point("hibernate.recorded");
        self.halt().await
    }

    /// The workload must be frozen, and stays so. Returns the image's subvolume and directory.
    pub(super) async fn dump(
        &self,
        live: &Live,
        cancelled: &CancellationToken,
    ) -> Result<(Scratch, PathBuf)> {
        if !self.record().can_keep_memory() {
            return Err(docker::cannot_hibernate());
        }
        self.engine.require_dumps(self.record().isolation).await?;
        self.disconnect(live);
        let attached: Vec<_> = self.record().mounts.iter().map(|mount| mount.path.clone()).collect();
        let attempt = async || {
            self.engine.require_room().await?;
            let scratch = self.engine.reserve().await?;
            let id = scratch.id;
            let directory =
                self.engine.begin_image(id, self.record().isolation, self.record().resources).await?;
            let starve = async {
                cancelled.cancelled().await;
                drop(self.engine.with_pool(move |pool| pool.starve_image(id.0)).await);
                std::future::pending().await
            };
            let dumped = tokio::select! {
                dumped = live.instance.dump(&directory, &attached) => dumped,
                never = starve => never,
            };
            match dumped.map_err(|error| format!("{error:#}")) {
                _ if cancelled.is_cancelled() => Err(abandoned()),
                Err(cause) if cause.contains("quota exceeded") || cause.contains("No space left") => {
                    Err(Error::new(ErrorKind::DiskFull, "the pool has no room for the sandbox's memory"))
                }
                Err(cause) => {
                    Err(Error::new(ErrorKind::CannotDump, format!("its memory cannot be dumped: {cause}")))
                }
                Ok(()) => Ok((scratch, directory)),
            }
        };
        // A process that was killed while frozen dies under CRIU's hands, which fails one attempt.
        match attempt().await {
            Err(error) if error.kind == ErrorKind::CannotDump => attempt().await,
            result => result,
        }
    }

    pub(super) async fn seal(&self, dumped: &Scratch) -> Result<MemoryImage> {
        let id = dumped.id;
        let sealed = self.engine.with_pool(move |pool| pool.seal_image(id.0)).await?;
        let has_operations = self.engine.catalog.has_started_operations(&self.id()).await?;
        let (size, fingerprint) = (Size(sealed.bytes), sealed.fingerprint);
        Ok(MemoryImage { id, size, fingerprint, opened: false, has_operations, is_copy: false })
    }
}

fn abandoned() -> Error {
    Error::new(ErrorKind::Interrupted, "the dump was given up, since the sandbox is needed")
}
