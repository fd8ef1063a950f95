//! Running commands in a sandbox.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::OptionFuture;
use futures_util::{Stream, StreamExt, TryStreamExt};
use hibernal_protocol::{
    Attached, CommandInfo, CommandSpec, Control, Env, Input, MAX_OPEN_COMMANDS, Request, Scope, Selector,
    Timeout, Until,
};
use jiff::Timestamp;

use super::{Attachment, OPERATION_VARIABLE, Output, Sandbox, Transcript, journal, output};
use crate::admission::{self, require};
use crate::guest::Call;
use crate::model::{Command, CommandId, Operation, Outcome, Stage};
use crate::{Error, ErrorKind, Result, SETUP_VARIABLE};

const MAX_LABEL: usize = 4096;
pub(super) const SIGKILL: i32 = 9;
pub(super) const SIGTERM: i32 = 15;
const SHELL: &str = "/bin/sh";

#[derive(Debug, Default)]
pub struct NewCommand {
    pub argv: Vec<String>,
    /// Runs `/bin/sh` where the sandbox lacks the program.
    pub takes_any_shell: bool,
    /// A file in the sandbox with further variables, over which `env` wins.
    pub env_file: Option<String>,
    /// With [`OPERATION_VARIABLE`], the command starts at most once for that key.
    pub env: Env,
    pub cwd: Option<String>,
    pub user: Option<String>,
    pub tag: Option<String>,
    pub input: Input,
    /// When it runs out, the processes in the scope are killed.
    pub timeout: Option<(Duration, Scope)>,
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

/// E2B's SDKs take it for granted that there is a login shell of this name, which an image such as Alpine lacks.
pub(crate) fn substitute_for(argv: &[String]) -> Option<String> {
    let is_login_shell =
        argv.first()? == "/bin/bash" && argv[1..].iter().take(2).any(|option| option == "-l");
    is_login_shell.then(|| SHELL.into())
}

impl Sandbox {
    pub async fn start(&self, command: NewCommand, until: Until) -> Result<Attachment> {
        command.check()?;
        if let Some(key) = command.env.get(OPERATION_VARIABLE).cloned() {
            return self.start_once(key, command, until).await;
        }
        let guest = self.guest().await?;
        let mut call = guest.begin(&Request::Start { spec: self.specify(command)?, until }).await?;
        Ok(self.follow(call.reply().await?, call, until))
    }

    pub(super) fn specify(&self, command: NewCommand) -> Result<CommandSpec> {
        let NewCommand { argv, takes_any_shell, env_file, env, cwd, user, tag, input, timeout } = command;
        let timeout = timeout.map(|(duration, scope)| Timeout { millis: duration.as_millis() as u64, scope });
        let id = CommandId::random().to_string();
        let operation = env.get(OPERATION_VARIABLE).cloned();
        let is_setup =
            env.get(SETUP_VARIABLE).is_some_and(|value| !matches!(value.trim(), "" | "0" | "false"));
        let profile = &self.record().profile;
        Ok(CommandSpec {
            id,
            substitute: substitute_for(&argv).or(takes_any_shell.then(|| SHELL.into())),
            env_file,
            argv,
            workdir: profile.workdir.clone(),
            sandbox_env: self.env()?,
            env,
            cwd,
            user: user.or(profile.user.clone()),
            tag,
            service: None,
            operation,
            is_setup,
            input,
            timeout,
        })
    }

    /// With no offset, only new output is sent. Reading a command that has ended wakes nothing.
    pub async fn attach(&self, command: Selector, offset: Option<u64>, until: Until) -> Result<Attachment> {
        if let (Selector::Id(id), None) = (&command, self.connected_guest())
            && let Some(ended) = self.replay(id, offset).await?
        {
            return Ok(ended);
        }
        let mut call =
            self.guest().await?.begin(&Request::Attach { command: command.clone(), offset, until }).await?;
        match (call.reply().await, command) {
            (Err(error), Selector::Id(id)) if error.kind == ErrorKind::NotFound => {
                self.replay(&id, offset).await?.ok_or(error)
            }
            (attached, _) => Ok(self.follow(attached?, call, until)),
        }
    }

    /// From the catalog, if that has the command's outcome.
    async fn replay(&self, id: &str, offset: Option<u64>) -> Result<Option<Attachment>> {
        self.present_record()?;
        let (id, pid, operation, outcome) = match self.command(id).await {
            Ok(Command { id, pid, operation, outcome: Some(outcome), .. }) => (id, pid, operation, outcome),
            Err(error) if error.kind != ErrorKind::NotFound => return Err(error),
            _ => return Ok(None),
        };
        let found =
            OptionFuture::from(operation.as_deref().map(|key| self.find_operation(key))).await.transpose()?;
        let is_this = |it: &Operation| it.attempt.as_ref().is_some_and(|attempt| attempt.command == id);
        // The end of a keyed command counts only with a receipt. One that was disowned, for instance, has none.
        let outcome = match (outcome, found.map(|found| found.filter(is_this).map(|it| it.stage))) {
            (Outcome::Ended(exit), Some(None | Some(Stage::Unknown | Stage::NotRun))) => {
                Outcome::Interrupted { at: Timestamp::from_millisecond(exit.at_ms).unwrap_or_default() }
            }
            _ => outcome,
        };
        let output = output::replay(self.engine.catalog.output(&self.id(), &id).await?, offset, outcome)?;
        let exit = if let Outcome::Ended(exit) = outcome { Some(exit) } else { None };
        Ok(Some(
            self.with_receipt(operation, Attachment { id: id.to_string(), pid, exit, retry: None, output }),
        ))
    }

    /// The end of a command with a key is passed on only once its receipt is saved.
    fn with_receipt(&self, key: Option<String>, attachment: Attachment) -> Attachment {
        let (Some(key), sandbox, id) = (key, self.clone(), attachment.id.clone()) else { return attachment };
        let output = attachment.output.and_then(move |output| {
            let (sandbox, key, id) = (sandbox.clone(), key.clone(), id.clone());
            async move {
                match output {
                    Output::Exited(exit) => sandbox.conclude(key, id, exit).await.map(|()| output),
                    _ => Ok(output),
                }
            }
        });
        Attachment { output: output.boxed(), ..attachment }
    }

    /// A snapshot or fork with memory hangs up on the guest for a moment, which a listener need not notice.
    pub(super) fn follow(&self, attached: Attached, call: Call, until: Until) -> Attachment {
        let Attached { id, pid, offset, operation, exit } = attached;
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
        self.with_receipt(
            operation,
            Attachment { id, pid, exit, retry: None, output: output::relay(call, offset, again) },
        )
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

    /// Asks all that a command has started to end, and kills what has not after `grace`. It does not wait for that.
    pub async fn terminate(&self, command: Selector, grace: Duration) -> Result<()> {
        let guest = self.guest().await?;
        let signal = |signal| Request::Control {
            command: command.clone(),
            action: Control::Signal { signal, scope: Scope::Tree },
        };
        let (kill, ()) = (signal(SIGKILL), guest.call(&signal(SIGTERM)).await?);
        tokio::spawn(async move {
            tokio::time::sleep(grace).await;
            // It fails only if nothing is left.
            drop(guest.call::<()>(&kill).await);
        });
        Ok(())
    }

    /// What is kept of a command's output from `offset` on, with its streams merged. It waits for nothing.
    pub async fn transcript(&self, id: &str, offset: u64) -> Result<Transcript> {
        let attachment = self.attach(Selector::Id(id.into()), Some(offset), Until::Now).await?;
        Transcript::of(attachment.output, offset).await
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
