//! Running commands in a sandbox.

use std::sync::Arc;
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
use crate::model::{Command, CommandId, State};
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

impl NewCommand {
    pub(super) fn check(&self) -> Result<()> {
        require(self.argv.first().is_some_and(|program| !program.is_empty()), || {
            "the command is empty".into()
        })?;
        admission::check_exec(&self.argv, &self.env)?;
        let longest = [&self.cwd, &self.user, &self.tag].into_iter().flatten().map(String::len).max();
        require(longest <= Some(MAX_LABEL), || format!("a cwd, user or tag has at most {MAX_LABEL} bytes"))?;
        self.timeout.map(|(duration, _)| admission::from_now(duration)).transpose().map(drop)
    }
}

impl Sandbox {
    pub async fn start(&self, command: NewCommand, until: Until) -> Result<Attachment> {
        command.check()?;
        let guest = self.guest().await?;
        self.follow(guest.begin(&Request::Start { spec: self.specify(command, None)?, until }).await?, until)
            .await
    }

    pub(super) fn specify(&self, command: NewCommand, service: Option<String>) -> Result<CommandSpec> {
        let NewCommand { argv, env, cwd, user, tag, input, timeout } = command;
        let timeout = timeout.map(|(duration, scope)| Timeout { millis: duration.as_millis() as u64, scope });
        let id = CommandId::random().to_string();
        Ok(CommandSpec { id, argv, sandbox_env: self.env()?, env, cwd, user, tag, service, input, timeout })
    }

    /// With no offset, only new output is sent.
    pub async fn attach(&self, command: Selector, offset: Option<u64>, until: Until) -> Result<Attachment> {
        if matches!(self.record().state, State::Stopped | State::Archived)
            && self.record().memory.is_none()
            && matches!(command, Selector::Id(_))
        {
            return Err(Error::new(
                ErrorKind::NotFound,
                "the sandbox is stopped, and output is kept only in its memory",
            ));
        }
        self.follow(self.guest().await?.begin(&Request::Attach { command, offset, until }).await?, until)
            .await
    }

    /// A snapshot or fork with memory hangs up on the guest for a moment, which a listener need not notice.
    async fn follow(&self, mut call: Call, until: Until) -> Result<Attachment> {
        let Attached { id, pid, offset, exit } = call.reply().await?;
        let (sandbox, command, live) = (self.clone(), Selector::Id(id.clone()), self.cell.live());
        let again = move |offset| {
            let (sandbox, command, live) = (sandbox.clone(), command.clone(), live.clone());
            async move {
                let (busy, _turn) = (sandbox.cell.activity.begin_request(), sandbox.turn().await);
                let is_same =
                    sandbox.cell.live().zip(live).is_some_and(|(now, then)| Arc::ptr_eq(&now, &then));
                let guest = sandbox.connected_guest().filter(|_| is_same)?.for_request(busy);
                let mut call =
                    guest.begin(&Request::Attach { command, offset: Some(offset), until }).await.ok()?;
                call.reply::<Attached>().await.ok().map(|_| call)
            }
        };
        Ok(Attachment { id, pid, exit, output: output(call, offset, again) })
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
        self.guest_for_polling()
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

/// It ends with the connection.
pub(super) async fn attachment(mut call: Call) -> Result<Attachment> {
    let Attached { id, pid, offset, exit } = call.reply().await?;
    Ok(Attachment { id, pid, exit, output: output(call, offset, |_| async { None }) })
}

/// Where the connection is lost, `again` may give a new call that goes on from an offset.
fn output<F: Future<Output = Option<Call>> + Send>(
    call: Call,
    offset: u64,
    again: impl Fn(u64) -> F + Send + Sync + 'static,
) -> BoxStream<'static, Result<Output>> {
    let output = stream::try_unfold(Some((call, offset, again)), |state| async move {
        let Some((mut call, offset, again)) = state else { return Ok(None) };
        let (length, output) = loop {
            match call.frame().await {
                Ok(Frame::Data(stream, data)) => {
                    break (data.len() as u64, Output::Data { stream, offset, data });
                }
                Ok(Frame::Message(Notice::Lost(length))) => break (length, Output::Lost { offset, length }),
                Ok(Frame::Message(Notice::Current)) => return Ok(None),
                Ok(Frame::Message(Notice::Exited(exit))) => return Ok(Some((Output::Exited(exit), None))),
                Err(error) if error.kind == ErrorKind::Interrupted => {
                    call = again(offset).await.ok_or(error)?
                }
                Err(error) => return Err(error),
            }
        };
        Ok(Some((output, Some((call, offset.saturating_add(length), again)))))
    });
    output.boxed()
}
