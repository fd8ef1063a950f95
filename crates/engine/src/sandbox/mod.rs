//! A handle on one sandbox, through which the APIs do everything to it.

mod archive;
mod asks;
mod checkpoints;
mod commands;
mod copies;
mod ending;
mod events;
mod export;
mod files;
mod idle;
mod journal;
mod moving;
mod network;
mod operations;
mod output;
mod ports;
mod quarantine;
mod readiness;
mod receipts;
mod resize;
mod rewind;
mod saves;
mod services;
mod sleep;
mod status;
mod still;
mod takeover;
mod text;
mod tokens;
mod turn;
mod wake;

use std::collections::BTreeMap;
use std::sync::Arc;

use hibernal_protocol::Env;

pub use self::checkpoints::Checkpoint;
pub use self::commands::NewCommand;
pub(crate) use self::commands::substitute_for;
pub use self::copies::{Fork, NewSnapshot};
pub use self::files::{Download, Files, WatchOptions};
pub use self::operations::{OPERATION_VARIABLE, OperationStatus, Settlement};
pub(crate) use self::output::attachment;
pub use self::output::{Attachment, Output, Retry, Transcript};
pub use self::quarantine::Descendants;
pub(crate) use self::readiness::{READY_AFTER_BOOT, await_ready};
pub use self::rewind::Point;
pub use self::saves::Saving;
pub(crate) use self::services::revision_of;
pub use self::services::{NewService, ServiceStatus};
pub use self::status::News;
pub(crate) use self::still::Capture;
pub use self::text::Occurrences;
pub use self::tokens::Token;
pub use self::wake::Resume;
pub use crate::guest::Call as Tunnel;
use crate::guest::Guest;
use crate::model::{self, SandboxId, Size, State};
use crate::registry::{Cell, Live};
use crate::{Caller, Engine, Error, ErrorKind, Lapse, Result, Sample, admission};

#[derive(Debug, Clone)]
pub struct Sandbox {
    engine: Arc<Engine>,
    cell: Arc<Cell>,
    /// Whom events name for what is done through this handle.
    by: Option<Arc<str>>,
    /// Absent for the server's own handles, and for those of a public port.
    caller: Option<Caller>,
    lapse: Lapse,
    /// Set for a handle whose calls take this connection or fail, and so never wake the sandbox.
    through: Option<Guest>,
}

impl Sandbox {
    pub(crate) fn new(engine: &Arc<Engine>, cell: Arc<Cell>) -> Self {
        Self { engine: engine.clone(), cell, by: None, caller: None, lapse: Lapse::default(), through: None }
    }

    fn through(self, guest: Guest) -> Self {
        Self { through: Some(guest), ..self }
    }

    pub fn asked_by(self, who: &str) -> Self {
        Self { by: Some(who.into()), ..self }
    }

    pub(crate) fn live(&self) -> Option<Arc<Live>> {
        self.cell.live()
    }

    pub fn record(&self) -> Arc<model::Sandbox> {
        self.cell.record()
    }

    /// Without what is not for the caller to see.
    pub fn redacted_record(&self) -> model::Sandbox {
        let mut record = Arc::unwrap_or_clone(self.record());
        self.caller().iter().for_each(|caller| caller.redact(&mut record));
        record
    }

    pub fn id(&self) -> SandboxId {
        self.record().id.clone()
    }

    /// Fails for a sandbox that was removed.
    pub fn present(self) -> Result<Self> {
        self.present_record().map(|_| self)
    }

    pub fn require_running(&self) -> Result<()> {
        let record = self.present_record()?;
        let message =
            || format!("sandbox {} is {}; resume it first", record.id, record.state.kind().as_str());
        if record.state == State::Running { Ok(()) } else { Err(Error::new(ErrorKind::Asleep, message())) }
    }

    fn present_record(&self) -> Result<Arc<model::Sandbox>> {
        let record = self.record();
        let fate = match record.state {
            State::Removed { .. } => "it was removed, and \"hibernal undelete\" can still bring it back",
            State::Purged { .. } => "it was purged",
            _ => return Ok(record),
        };
        let error = Error::no_sandbox(&record.id);
        Err(Error { message: format!("{error}: {fate}"), ..error })
    }

    /// Whom Docker would run its commands as.
    pub fn image_user(&self) -> String {
        self.record().profile.user.clone().unwrap_or_else(|| "0".into())
    }

    /// The variables that every command gets.
    pub fn env(&self) -> Result<Env> {
        let record = self.record();
        // Programs written for E2B look for its names, whichever API made the sandbox.
        let own = [
            ("HIBERNAL_SANDBOX_ID", record.id.as_str()),
            ("E2B_SANDBOX", "true"),
            ("E2B_SANDBOX_ID", record.id.as_str()),
            ("E2B_TEMPLATE_ID", &record.template_name),
        ];
        let own = own.into_iter().map(|(name, value)| (name.into(), value.into()));
        let usual = self.trust_variables(&record).into_iter().chain(record.profile.env.clone()).chain(own);
        Ok(usual.chain(self.given_env()?).chain(self.engine.placeholders(&record)).collect())
    }

    pub(crate) fn given_env(&self) -> Result<Env> {
        let record = self.present_record()?;
        self.engine.keys.unseal(&record.id, &record.sealed_env)
    }

    pub fn metrics(&self) -> Vec<Sample> {
        self.cell.live().map(|live| live.watch.lock().samples.iter().copied().collect()).unwrap_or_default()
    }

    /// The memory that it uses now, and its share of its CPUs as last sampled. Both are 0 while it has no processes.
    pub fn load(&self) -> Result<(Size, f32)> {
        let Some(live) = self.cell.live() else { return Ok((Size(0), 0.0)) };
        let last =
            live.watch.lock().samples.back().filter(|_| self.record().state == State::Running).copied();
        Ok((Size(live.instance.usage()?.memory_bytes), last.map_or(0.0, |sample| sample.cpu_percent)))
    }

    /// A key without a value is removed.
    pub async fn change_metadata(&self, change: BTreeMap<String, Option<String>>) -> Result<()> {
        self.transition(move |turn| async move {
            let mut record = turn.draft()?;
            for (key, value) in change {
                admission::require(!key.starts_with("hibernal."), || {
                    format!("metadata {key:?} counts only at the create")
                })?;
                match value {
                    Some(value) => record.metadata.insert(key, value),
                    None => record.metadata.remove(&key),
                };
            }
            admission::check_metadata(record.metadata.iter())?;
            let index = hibernal_catalog::Change::IndexMetadata(turn.id(), record.metadata.clone());
            turn.save(record, vec![index]).await
        })
        .await
    }

    /// For a disk that is only in the store, what it would take.
    pub async fn disk_used(&self) -> Result<Size> {
        let record = self.record();
        match record.state {
            State::Purged { .. } => Ok(Size(0)),
            _ if !self.engine.holds(record.disk).await? => {
                Ok(Size(self.engine.stored(record.disk).await?.map_or(0, |stored| stored.saved.tree.bytes)))
            }
            _ => self.engine.with_pool(move |pool| pool.usage(record.disk.0)).await.map(Size),
        }
    }

    fn connected_guest(&self) -> Option<Guest> {
        let guest = self.cell.live()?.guest.lock().clone()?;
        (self.record().state == State::Running && guest.is_connected()).then_some(guest)
    }

    /// Waits out a change of state, wakes the sandbox if its settings say so, and waits for its services.
    async fn guest(&self) -> Result<Guest> {
        // Counted first, so that the sandbox cannot be found idle between here and the call.
        let busy = self.cell.activity.begin_request();
        let guest = self.guest_for_polling().await?.for_request(busy);
        // A service that is starting may itself be asking.
        if let Some(live) = self.cell.live().filter(|_| self.through.is_none()) {
            live.ready.cancelled().await;
        }
        Ok(guest)
    }

    /// For calls that only ask how things stand, and so do not keep the sandbox awake.
    async fn guest_for_polling(&self) -> Result<Guest> {
        self.require_not_quarantined().and(self.engine.require_tenure())?;
        if let Some(guest) = self.through.clone().or_else(|| self.connected_guest()) {
            return Ok(guest);
        }
        match self.wakes_on_access() {
            true => self.cell.cancel_dump(),
            false if self.cell.is_dumping() => self.require_running()?,
            false => {}
        }
        self.here_or_elsewhere(self.transition(|turn| async move { turn.wake_for_access().await })).await
    }
}
