//! Running commands in a sandbox.

use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use hibernal_protocol::frame::{self, Frame};
use hibernal_protocol::{
    Attached, CommandInfo, CommandSpec, Control, Env, Exit, Input, MAX_OPEN_COMMANDS, Notice, Request, Scope,
    Selector, Timeout, Until,
};

use super::{Sandbox, journal};
use crate::admission::{self, require};
use crate::guest::Call;
use crate::model::{Command, CommandId};
use crate::{Error, ErrorKind, Result};

const MAX_LABEL: usize = 4096;

#[derive(Debug)]
pub struct NewCommand {
    pub argv: Vec<String>,
    pub env: Env,
    pub cwd: Option<String>,
    pub user: Option<String>,
    pub tag: Option<String>,
    pub input: Input,
    /// When it runs out, the processes in the scope are killed.
    pub timeout: Option<(Duration, Scope)>,
}

/// A view of a command's output. The command goes on if this is dropped, and waits if it is not read.
pub struct Attachment {
    pub id: String,
    pub pid: u32,
    /// Set if the command had already ended.
    pub exit: Option<Exit>,
    /// Ends with `Output::Exited` or an error, unless only the output so far was asked for.
    pub output: BoxStream<'static, Result<Output>>,
}

impl std::fmt::Debug for Attachment {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Attachment").field("id", &self.id).finish_non_exhaustive()
    }
}

#[derive(Debug)]
pub enum Output {
    /// Offsets count the bytes of all streams together.
    Data {
        stream: frame::Stream,
        offset: u64,
        data: Bytes,
    },
    Lost {
        offset: u64,
        length: u64,
    },
    Exited(Exit),
}

impl Sandbox {
    pub async fn start(&self, command: NewCommand, until: Until) -> Result<Attachment> {
        let NewCommand { argv, env, cwd, user, tag, input, timeout } = command;
        require(argv.first().is_some_and(|program| !program.is_empty()), || "the command is empty".into())?;
        admission::check_exec(&argv, &env)?;
        let longest = [&cwd, &user, &tag].into_iter().flatten().map(String::len).max();
        require(longest <= Some(MAX_LABEL), || format!("a cwd, user or tag has at most {MAX_LABEL} bytes"))?;
        timeout.map(|(duration, _)| admission::from_now(duration)).transpose()?;
        let timeout = timeout.map(|(duration, scope)| Timeout { millis: duration.as_millis() as u64, scope });

        let guest = self.guest().await?;
        let id = CommandId::random().to_string();
        let spec = CommandSpec { id, argv, sandbox_env: self.env()?, env, cwd, user, tag, input, timeout };
        attachment(guest.begin(&Request::Start { spec, until }).await?).await
    }

    /// With no offset, only new output is sent.
    pub async fn attach(&self, command: Selector, offset: Option<u64>, until: Until) -> Result<Attachment> {
        attachment(self.guest().await?.begin(&Request::Attach { command, offset, until }).await?).await
    }

    /// Passes `data` on as it arrives. With `terminal` set, the command's kind of input must match.
    pub async fn feed(
        &self,
        command: Selector,
        terminal: Option<bool>,
        data: impl Stream<Item = Result<Bytes>>,
    ) -> Result<()> {
        self.guest().await?.begin(&Request::Input { command, terminal }).await?.upload(data).await
    }

    pub async fn control(&self, command: Selector, action: Control) -> Result<()> {
        self.guest().await?.call(&Request::Control { command, action }).await
    }

    /// As the guest knows them, with their variables.
    pub async fn running_commands(&self) -> Result<Vec<CommandInfo>> {
        self.guest()
            .await?
            .begin(&Request::Running)
            .await?
            .replies()
            .take(MAX_OPEN_COMMANDS)
            .try_collect()
            .await
    }

    /// The records of commands, newest first. Reading them wakes nothing.
    pub async fn commands(&self, running_only: bool, limit: u32) -> Result<Vec<Command>> {
        admission::check_page(limit)?;
        journal::catch_up(self).await?;
        Ok(self.engine.catalog.commands(&self.id(), running_only, limit).await?)
    }

    pub async fn command(&self, id: &str) -> Result<Command> {
        let missing = || Error::new(ErrorKind::NotFound, format!("command {id:?} was not found"));
        let id = id.parse().map_err(|_| missing())?;
        journal::catch_up(self).await?;
        self.engine.catalog.command(&self.id(), &id).await?.ok_or_else(missing)
    }
}

async fn attachment(mut call: Call) -> Result<Attachment> {
    let Attached { id, pid, offset, exit } = call.reply().await?;
    let output = stream::try_unfold(Some((call, offset)), |state| async move {
        let Some((mut call, offset)) = state else { return Ok(None) };
        let (length, output) = match call.frame().await? {
            Frame::Data(stream, data) => (data.len() as u64, Output::Data { stream, offset, data }),
            Frame::Message(Notice::Lost(length)) => (length, Output::Lost { offset, length }),
            Frame::Message(Notice::Current) => return Ok(None),
            Frame::Message(Notice::Exited(exit)) => return Ok(Some((Output::Exited(exit), None))),
        };
        Ok(Some((output, Some((call, offset.saturating_add(length))))))
    });
    Ok(Attachment { id, pid, exit, output: output.boxed() })
}
