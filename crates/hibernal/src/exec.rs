//! Running a command in a sandbox as if it ran here.

use std::convert::Infallible;
use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result, bail};
use clap::Args;
use futures_util::{Stream, TryStreamExt};
use hibernal_api::wire::{self, CommandLine, Exit, NewCommand, Problem, Seconds, Terminal};
use hibernal_engine::{OPERATION_VARIABLE, Retry};
use reqwest::{RequestBuilder, Response};
use rustix::termios::{self, OptionalActions, Termios};
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};

use crate::client::{self, Call, Client, Refused};
use crate::lifecycle::{pair, seconds};
use crate::print;

const INPUT_CHUNK: usize = 1 << 20;
const LOGIN_SHELL: &str = "if [ -x /bin/bash ]; then exec /bin/bash -l; else exec /bin/sh -l; fi";

#[derive(Debug, Args)]
pub(crate) struct Setting {
    id: String,
    /// [default: the template's]
    #[arg(long, short)]
    user: Option<String>,
    /// [default: the user's home]
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// A variable for the command
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = pair)]
    env: Vec<(String, String)>,
}

#[derive(Debug, Args)]
pub(crate) struct Exec {
    #[command(flatten)]
    setting: Setting,
    /// Start the command at most once for this key; a retry follows it, or replays its output and exit code
    #[arg(long, value_name = "KEY")]
    op: Option<String>,
    /// Count its time as set-up: work that a kept sandbox need not repeat
    #[arg(long)]
    setup: bool,
    /// Print the command's id and return
    #[arg(long, short)]
    detach: bool,
    /// Give the command a terminal
    #[arg(long, short)]
    tty: bool,
    /// Give the command an empty input instead of this one
    #[arg(long, short, conflicts_with = "tty")]
    no_stdin: bool,
    /// Kill the command and all that it started after this long
    #[arg(long, value_name = "DURATION", value_parser = seconds)]
    timeout: Option<Seconds>,
    /// The program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    argv: Vec<String>,
}

#[derive(Debug, Args)]
pub(crate) struct Shell {
    #[command(flatten)]
    setting: Setting,
}

impl Shell {
    pub(crate) async fn run(self, client: &Client) -> Result<u8> {
        let argv = ["/bin/sh", "-c", LOGIN_SHELL].map(String::from).into();
        let tty = io::stdin().is_terminal();
        Exec {
            setting: self.setting,
            op: None,
            setup: false,
            detach: false,
            tty,
            no_stdin: false,
            timeout: None,
            argv,
        }
        .run(client)
        .await
    }
}

impl Exec {
    pub(crate) async fn run(self, client: &Client) -> Result<u8> {
        let Setting { id: sandbox, user, cwd, env } = self.setting;
        let term = client::variable("TERM").filter(|_| self.tty).map(|term| ("TERM".into(), term));
        let request = NewCommand {
            argv: self.argv,
            env: term
                .into_iter()
                .chain(env)
                .chain(self.op.clone().map(|key| (OPERATION_VARIABLE.into(), key)))
                .collect(),
            cwd,
            user,
            stdin: !self.detach && !self.no_stdin,
            terminal: self.tty.then(terminal_size),
            timeout_seconds: self.timeout,
            detach: self.detach,
            setup: self.setup,
        };
        let start = || client.post(&["sandboxes", &sandbox, "commands"]).json(&request);
        let mut lines = client::lines(waking(client, &sandbox, start).await?);
        let Some(CommandLine::Started { id, retry, .. }) = lines.try_next().await? else {
            bail!("the command did not start")
        };
        if retry == Some(Retry::RolledBack) {
            eprintln!("hibernal: {}", Retry::ROLLED_BACK);
        }
        if retry == Some(Retry::Attached) && request.stdin && !self.tty && !io::stdin().is_terminal() {
            eprintln!(
                "hibernal: following command {id}, which an earlier try has started; it gets no more input"
            );
        }
        if self.detach {
            return print::line(id).map(|()| 0);
        }

        let running = Running { client, sandbox: &sandbox, id: &id };
        let raw = (self.tty && io::stdin().is_terminal()).then(RawMode::enter).transpose()?;
        let exit = tokio::select! {
            exit = relay(lines) => exit,
            // The first try has sent the input, or as much of it as there will be.
            Err(error) = running.feed(self.tty), if request.stdin && (retry.is_none() || self.tty) => Err(error),
            Err(error) = running.forward_signals(self.tty) => Err(error),
        };
        drop(raw);
        match exit {
            Ok(exit) => exit.map(report).context("the command's stream ended early"),
            Err(error) if error.is::<io::Error>() => running.signal(SignalKind::pipe()).await.and(Err(error)),
            Err(error) if self.op.is_some() => {
                bail!("{error:#}; it is safe to run this again with the same key")
            }
            Err(error) => {
                bail!("{error:#}; if the command still runs, \"hibernal logs -f {sandbox} {id}\" follows it")
            }
        }
    }
}

/// Whoever types a command for a sandbox wants it awake, even if it does not wake on access.
pub(crate) async fn waking(
    client: &Client,
    sandbox: &str,
    request: impl Fn() -> RequestBuilder,
) -> Result<Response> {
    match client.showing_download(sandbox, request().call()).await {
        Err(error) if Refused::has_code(&error, Problem::ASLEEP) => {
            client.showing_download(sandbox, client.post(&["sandboxes", sandbox, "resume"]).call()).await?;
            request().call().await
        }
        result => result,
    }
}

pub(crate) async fn relay(
    mut lines: impl Stream<Item = Result<CommandLine>> + Unpin,
) -> Result<Option<Exit>> {
    while let Some(line) = lines.try_next().await? {
        match line {
            CommandLine::Stdout(chunk) | CommandLine::Terminal(chunk) => {
                io::stdout().write_all(&chunk.into_bytes()?)?;
                io::stdout().flush()?;
            }
            CommandLine::Stderr(chunk) => io::stderr().write_all(&chunk.into_bytes()?)?,
            CommandLine::Lost { length, .. } => {
                eprintln!("hibernal: {length} bytes of output are no longer kept")
            }
            CommandLine::Exited(exit) => return Ok(Some(exit)),
            CommandLine::Started { .. } => {}
        }
    }
    Ok(None)
}

pub(crate) fn report(exit: Exit) -> u8 {
    match exit.reason.as_str() {
        "timed_out" => eprintln!("hibernal: the command was killed at its timeout"),
        "interrupted" => eprintln!("hibernal: the sandbox stopped before the command ended"),
        "out_of_memory" => {
            eprintln!("hibernal: the sandbox ran out of memory; \"hibernal resize\" gives it more")
        }
        _ => {}
    }
    exit.code.unwrap_or(crate::EXEC_FAILED)
}

fn terminal_size() -> Terminal {
    let size = termios::tcgetwinsize(io::stdout()).ok().filter(|size| size.ws_col > 0);
    size.map_or(Terminal { cols: 80, rows: 24 }, |size| Terminal { cols: size.ws_col, rows: size.ws_row })
}

struct Running<'a> {
    client: &'a Client,
    sandbox: &'a str,
    id: &'a str,
}

impl Running<'_> {
    fn path<'a>(&'a self, last: &'a str) -> [&'a str; 5] {
        ["sandboxes", self.sandbox, "commands", self.id, last]
    }

    /// The command may end or close its input at any moment, which its output will tell.
    async fn tell(request: RequestBuilder) -> Result<bool> {
        match request.call().await {
            Ok(_) => Ok(true),
            Err(error) if ["not_found", "invalid"].iter().any(|code| Refused::has_code(&error, code)) => {
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    async fn feed(&self, tty: bool) -> Result<()> {
        let (mut stdin, mut buffer) = (tokio::io::stdin(), vec![0; INPUT_CHUNK]);
        loop {
            let length = stdin.read(&mut buffer).await.context("cannot read the input")?;
            let request = self.client.post(&self.path("input"));
            let request = match length {
                0 if tty => request.body("\x04"),
                0 => request.query(&[("close", true)]),
                _ => request.body(buffer[..length].to_vec()),
            };
            if !Self::tell(request).await? || length == 0 {
                return Ok(());
            }
        }
    }

    async fn signal(&self, kind: SignalKind) -> Result<bool> {
        Self::tell(self.client.post(&self.path("signal")).json(&wire::Signal { signal: kind.as_raw_value() }))
            .await
    }

    async fn forward_signals(&self, tty: bool) -> Result<Infallible> {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let (mut hangup, mut resized) = (signal(SignalKind::hangup())?, signal(SignalKind::window_change())?);
        loop {
            tokio::select! {
                _ = interrupt.recv() => self.signal(SignalKind::interrupt()).await?,
                _ = terminate.recv() => self.signal(SignalKind::terminate()).await?,
                _ = hangup.recv() => self.signal(SignalKind::hangup()).await?,
                _ = resized.recv(), if tty => {
                    Self::tell(self.client.put(&self.path("terminal")).json(&terminal_size())).await?
                }
            };
        }
    }
}

/// While it lives, keys go to the sandbox's terminal as they are typed.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}
