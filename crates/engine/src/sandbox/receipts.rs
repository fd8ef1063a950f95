//! Making an operation durable: its intent before it starts, and its receipt once its files are saved.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hibernal_protocol::Exit;
use jiff::Timestamp;

use super::{Sandbox, journal, output};
use crate::model::{Command, Operation, Outcome, Receipt, Stage};
use crate::store::{self, Stored};
use crate::{Error, ErrorKind, Result, crash};

/// For a store that neither answers nor fails.
const PATIENCE: Duration = Duration::from_secs(10);
/// Once the records of a sandbox's operations take this much, further receipts keep little of their output.
const MOST_KEPT: i64 = 64 << 20;
const LITTLE_OUTPUT: u64 = 1 << 10;
const RETRY: Duration = Duration::from_secs(2);

async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let silent = |_| Err(hibernal_store::Error::Unavailable("it does not answer in time".into()).into());
    tokio::time::timeout(PATIENCE, work).await.unwrap_or_else(silent)
}

impl Sandbox {
    /// An intent is worth nothing unless a recovery finds its sandbox. The first save after a start also shows that
    /// the catalog, with its keys, is no older than the store.
    pub(super) async fn require_recoverable(&self) -> Result<()> {
        if !self.is_saved() {
            return Ok(());
        }
        let (subject, generation) = (self.subject()?, self.engine.saver.generation().await?);
        let is_recent =
            |Stored { address, .. }| address.subject == subject && address.save.generation == generation;
        if self.engine.stored(self.record().disk).await?.is_some_and(is_recent) {
            return Ok(());
        }
        // The save may have a template to upload, and so has no limit of its own.
        in_time(self.engine.check_standing()).await?;
        self.save_now().await.map(drop)
    }

    /// Returns once the store has all that is noted of the sandbox's operations.
    pub(super) async fn publish(&self) -> Result<()> {
        if self.is_saved() { in_time(self.engine.publish_operations(&self.subject()?)).await } else { Ok(()) }
    }

    pub(super) async fn publish_later(&self) -> Result<()> {
        self.engine.commit_about(store::of_sandbox(&self.record()), Vec::new()).await
    }

    /// For a command with that key which has ended. It can be repeated.
    pub(super) fn conclude(
        &self,
        key: String,
        command: String,
        exit: Exit,
    ) -> BoxFuture<'static, Result<()>> {
        let sandbox = self.clone();
        let conclude = async move {
            let _alone = sandbox.lock_key(&key).await;
            let unsaved = |error: Error| {
                let advice = "a retry with the same key waits for that, and runs nothing";
                Error {
                    message: format!(
                        "the command has ended, but its receipt is not saved yet ({error}); {advice}"
                    ),
                    ..error
                }
            };
            sandbox.write_receipt(&key, &command, exit).await.map_err(unsaved)?;
            sandbox.publish().await.map_err(unsaved)?;
            crash::point("operation.published");
            Ok(())
        };
        let engine = self.engine.clone();
        async move { engine.finish(conclude).await }.boxed()
    }

    /// Whether or not a client is listening. Whatever a guest reports, there is at most one task for each open key.
    pub(super) async fn conclude_in_background(
        &self,
        key: String,
        command: String,
        exit: Exit,
    ) -> Result<()> {
        let is_open = |(operation, unsaved): (Operation, Option<Timestamp>)| {
            (operation.stage != Stage::Done || unsaved.is_some() && self.is_saved())
                && operation.attempt.is_some_and(|attempt| attempt.command.as_str() == command)
        };
        let found = self.engine.catalog.operation(&self.id(), &key).await?;
        if !found.is_some_and(is_open) || !self.cell.concluding.lock().insert(key.clone()) {
            return Ok(());
        }
        let sandbox = self.clone();
        tokio::spawn(self.engine.stopping.clone().run_until_cancelled_owned(async move {
            let may_pass = |error: Error| matches!(error.kind, ErrorKind::Unavailable | ErrorKind::DiskFull);
            while sandbox.conclude(key.clone(), command.clone(), exit).await.is_err_and(may_pass) {
                tokio::time::sleep(RETRY).await;
            }
            sandbox.cell.concluding.lock().remove(&key);
        }));
        Ok(())
    }

    async fn write_receipt(&self, key: &str, command: &str, exit: Exit) -> Result<()> {
        let open =
            self.find_operation(key).await?.filter(|it| matches!(it.stage, Stage::Started | Stage::Unknown));
        let Some(mut operation) = open else { return Ok(()) };
        let Some(attempt) = operation.attempt.as_mut().filter(|attempt| attempt.command.as_str() == command)
        else {
            return Ok(());
        };
        let (catalog, id) = (&self.engine.catalog, self.id());
        drop(tokio::time::timeout(PATIENCE, journal::catch_up(self)).await);
        // Its output goes into the catalog together with its end.
        match catalog.command(&id, &attempt.command).await? {
            Some(Command { outcome: Some(Outcome::Ended(recorded)), .. }) if recorded == exit => {}
            _ => return Err(Error::new(ErrorKind::Interrupted, "the sandbox was paused or stopped")),
        }
        let mut output = catalog.output(&id, &attempt.command).await?;
        if output.end > LITTLE_OUTPUT && catalog.size_of_operations(&id).await? > MOST_KEPT {
            output = output::tail(output, LITTLE_OUTPUT)?;
        }
        crash::point("operation.ended");
        let save = self.flush().await?;
        crash::point("operation.saved");
        // A save is older than the command's end if nothing was written after it.
        let ended_at = Timestamp::from_millisecond(exit.at_ms).unwrap_or_default();
        let wrote = Some((id, save.map_or(ended_at, |save| save.at.min(ended_at))));
        attempt.receipt = Some(Receipt { exit, output, save: save.map(String::from), wrote });
        operation.stage = Stage::Done;
        self.note(operation).await?;
        crash::point("operation.recorded");
        Ok(())
    }
}
