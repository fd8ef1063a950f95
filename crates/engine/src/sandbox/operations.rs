//! Commands with a key, which start at most once: the intent is durable before one starts, and a retry reads that.

use hibernal_catalog::{Change, ClusterChange, OperationChange};
use hibernal_protocol::{Attached, Exit, ExitReason, ExitStatus, Request, Selector, Until};
use jiff::Timestamp;
use serde_json::json;
use tokio::sync::OwnedMutexGuard;

use super::{Attachment, NewCommand, Retry, Sandbox, journal, output};
use crate::admission::{check_key, check_page};
use crate::guest::Call;
use crate::model::{Attempt, KeptOutput, Operation, Outcome, Receipt, Stage};
use crate::requests::{fingerprint, used_otherwise};
use crate::{Error, ErrorKind, Result, crash};

pub const OPERATION_VARIABLE: &str = "HIBERNAL_OP";
const MAX_KEYS: i64 = 100_000;

#[derive(Debug)]
pub struct OperationStatus {
    /// Without its output.
    pub operation: Operation,
    pub is_rolled_back: bool,
}

/// What a caller has found out about an operation whose outcome is unknown.
#[derive(Debug, Clone, Copy)]
pub enum Settlement {
    Ran { code: u8 },
    NotRun,
}

fn missing(key: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("the sandbox has no operation {key:?}"))
}

fn unknown(key: &str) -> Error {
    let message = format!(
        "the outcome of operation {key:?} is unknown: it may have run, wholly or in part, and nothing was run now; \
         find out, and say so with \"hibernal op settle\""
    );
    Error::new(ErrorKind::OutcomeUnknown, message)
}

impl Sandbox {
    pub(super) async fn lock_key(&self, key: &str) -> OwnedMutexGuard<()> {
        self.engine.operation_locks.lock((self.id(), key.into())).await
    }

    pub(super) async fn find_operation(&self, key: &str) -> Result<Option<Operation>> {
        Ok(self.engine.catalog.operation(&self.id(), key).await?.map(|(operation, _)| operation))
    }

    /// On this machine. The store is told by [`Self::publish`], or else with the next save.
    pub(super) async fn note(&self, operation: Operation) -> Result<()> {
        let change = OperationChange::Put(operation.into(), Some(self.engine.saver.tick()));
        // Once the sandbox has moved, the key is another node's to start.
        let own = || Change::Cluster(ClusterChange::ClaimSandbox(self.id(), self.engine.node.clone()));
        let changes =
            self.engine.cluster.iter().map(|_| own()).chain([Change::Operations(self.id(), change)]);
        self.engine
            .catalog
            .commit(changes.collect())
            .await
            .or_else(|error| self.require_own().and(Err(error.into())))
    }

    pub(super) async fn start_once(
        &self,
        key: String,
        command: NewCommand,
        until: Until,
    ) -> Result<Attachment> {
        check_key(&key)?;
        let sandbox = self.clone();
        let start = async move {
            let _alone = sandbox.lock_key(&key).await;
            sandbox.present_record()?;
            let fingerprint = fingerprint(json!([command.argv, command.env, command.cwd, command.user]));
            match sandbox.find_operation(&key).await?.filter(|earlier| earlier.stage != Stage::NotRun) {
                Some(earlier) => sandbox.retry(earlier, &fingerprint, until).await,
                None => sandbox.begin(key, fingerprint, command, until).await,
            }
        };
        self.engine.finish(start).await
    }

    async fn begin(
        &self,
        key: String,
        fingerprint: String,
        command: NewCommand,
        until: Until,
    ) -> Result<Attachment> {
        let refused =
            |error: Error| Error { message: format!("the command was not started: {error}"), ..error };
        if self.engine.catalog.count_operations(&self.id()).await? >= MAX_KEYS {
            return Err(refused(Error::new(
                ErrorKind::Exhausted,
                format!("a sandbox has at most {MAX_KEYS} keys"),
            )));
        }
        let _awake = self.guest().await?;
        self.require_recoverable().await.map_err(refused)?;
        let spec = self.specify(command)?;
        let (command, argv) =
            (spec.id.parse().map_err(anyhow::Error::from)?, journal::shorten(spec.argv.clone()));
        let attempt = Some(Attempt { fingerprint, command, argv, receipt: None });
        let intent = Operation { key, stage: Stage::Started, began_at: Timestamp::now(), attempt };
        self.note(intent.clone()).await?;
        crash::point("operation.noted");
        let prepare = async {
            self.publish().await?;
            crash::point("operation.intended");
            // In this order, since whatever abandons an operation also ends the connection.
            let (guest, noted) = (self.guest().await?, self.find_operation(&intent.key).await?);
            let is_abandoned = noted.is_none_or(|noted| noted.stage != Stage::Started);
            let abandoned = Error::new(ErrorKind::Interrupted, "the sandbox was stopped or rolled back");
            if is_abandoned { Err(abandoned) } else { Ok(guest) }
        };
        let refusal = match prepare.await {
            Err(error) => refused(error),
            Ok(guest) => match guest.begin(&Request::Start { spec, until }).await {
                // There was no call free, and so nothing was sent.
                Err(error) if error.kind == ErrorKind::Exhausted => error,
                call => {
                    let mut call = call?;
                    match call.answer().await? {
                        Ok(attached) => {
                            crash::point("operation.started");
                            return Ok(self.follow(attached, call, until));
                        }
                        Err(failure) => failure.into(),
                    }
                }
            },
        };
        self.note(Operation { stage: Stage::NotRun, ..intent }).await?;
        self.publish_later().await.and(Err(refusal))
    }

    async fn retry(&self, earlier: Operation, fingerprint: &str, until: Until) -> Result<Attachment> {
        let key = &earlier.key;
        match &earlier.attempt {
            None => Err(Error::new(
                ErrorKind::Conflict,
                format!("the key {key:?} is from before a reset; use a new key"),
            )),
            Some(attempt) if attempt.fingerprint != fingerprint => {
                Err(used_otherwise(key, "command, or with other variables, directory or user"))
            }
            Some(Attempt { command, receipt: Some(receipt), .. }) => {
                self.publish().await?;
                let retry =
                    if self.record().has_rolled_back(receipt) { Retry::RolledBack } else { Retry::Replayed };
                let output = output::replay(receipt.output.clone(), Some(0), Outcome::Ended(receipt.exit))?;
                Ok(Attachment {
                    id: command.to_string(),
                    pid: 0,
                    exit: Some(receipt.exit),
                    retry: Some(retry),
                    output,
                })
            }
            Some(_) => {
                let (attached, call) = self.rejoin(&earlier, until).await?.ok_or_else(|| unknown(key))?;
                Ok(Attachment { retry: Some(Retry::Attached), ..self.follow(attached, call, until) })
            }
        }
    }

    /// `None` if the guest does not have the command, which leaves its outcome unknown. The caller holds the key.
    async fn rejoin(&self, operation: &Operation, until: Until) -> Result<Option<(Attached, Call)>> {
        let Some(attempt) = operation.attempt.as_ref().filter(|_| operation.stage == Stage::Started) else {
            return Ok(None);
        };
        let command = Selector::Id(attempt.command.to_string());
        let mut call =
            self.guest().await?.begin(&Request::Attach { command, offset: Some(0), until }).await?;
        match call.reply::<Attached>().await {
            Ok(attached) if attached.operation.is_some() => Ok(Some((attached, call))),
            Err(error) if error.kind != ErrorKind::NotFound => Err(error),
            _ => self.note(Operation { stage: Stage::Unknown, ..operation.clone() }).await.map(|()| None),
        }
    }

    pub async fn operation(&self, key: &str) -> Result<OperationStatus> {
        let (mut operation, unsaved) =
            self.engine.catalog.operation(&self.id(), key).await?.ok_or_else(|| missing(key))?;
        // A receipt that the store lacks could still be lost.
        let is_own = |receipt: &mut Receipt| receipt.wrote.as_ref().is_some_and(|(id, _)| *id == self.id());
        if let Some(attempt) = operation.attempt.as_mut().filter(|_| unsaved.is_some() && self.is_saved())
            && attempt.receipt.take_if(is_own).is_some()
        {
            operation.stage = Stage::Started;
        }
        let receipt = operation.attempt.as_mut().and_then(|attempt| attempt.receipt.as_mut());
        let is_rolled_back = receipt.is_some_and(|receipt| {
            receipt.output = KeptOutput::default();
            self.record().has_rolled_back(receipt)
        });
        Ok(OperationStatus { operation, is_rolled_back })
    }

    /// Newest first. Reading them wakes nothing.
    pub async fn operations(&self, stage: Option<Stage>, limit: u32) -> Result<Vec<OperationStatus>> {
        check_page(limit)?;
        let mut all = Vec::new();
        // One at a time, since each is read with its output.
        for key in self.engine.catalog.operation_keys(&self.id(), stage, limit).await? {
            all.push(self.operation(&key).await?);
        }
        Ok(all)
    }

    /// Only for an operation whose outcome is unknown. It can be repeated.
    pub async fn settle(&self, key: String, settlement: Settlement) -> Result<OperationStatus> {
        let sandbox = self.clone();
        let settle = async move {
            let _alone = sandbox.lock_key(&key).await;
            sandbox.present_record()?;
            let mut operation = sandbox.find_operation(&key).await?.ok_or_else(|| missing(&key))?;
            let refuse = |why| Err(Error::new(ErrorKind::Conflict, format!("operation {key:?} {why}")));
            if sandbox.rejoin(&operation, Until::Now).await?.is_some() {
                return refuse("is still running, or its receipt is being saved");
            }
            let receipt = operation.attempt.as_mut().map(|attempt| &mut attempt.receipt);
            match (operation.stage, settlement, receipt) {
                (Stage::NotRun, Settlement::NotRun, _) => {}
                (Stage::Done, Settlement::Ran { code }, Some(Some(Receipt { exit, wrote: None, .. })))
                    if exit.status == ExitStatus::Code(code) => {}
                (Stage::Started | Stage::Unknown, Settlement::NotRun, _) => {
                    sandbox.note(Operation { stage: Stage::NotRun, ..operation }).await?
                }
                (Stage::Started | Stage::Unknown, Settlement::Ran { code }, Some(receipt)) => {
                    let at_ms = Timestamp::now().as_millisecond();
                    let exit = Exit { status: ExitStatus::Code(code), reason: ExitReason::Exited, at_ms };
                    *receipt = Some(Receipt { exit, output: KeptOutput::default(), save: None, wrote: None });
                    sandbox.note(Operation { stage: Stage::Done, ..operation }).await?
                }
                _ => return refuse("has an outcome that is known, and so cannot be settled"),
            }
            sandbox.publish().await?;
            sandbox.operation(&key).await
        };
        self.engine.finish(settle).await
    }
}
