//! Messages about commands.

use std::collections::BTreeMap;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use hibernal_engine::model::{self, Outcome};
use hibernal_engine::protocol::frame::Stream;
use hibernal_engine::protocol::{self, ExitStatus, TerminalSize};
use hibernal_engine::{Output, Retry, ServiceStatus};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Seconds, word};

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewCommand {
    /// The program and its arguments. No shell reads them.
    pub argv: Vec<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// By default the template's WORKDIR, or else the user's home.
    pub cwd: Option<String>,
    /// By default the template's USER, or else `user` where it has one, and otherwise `root`.
    pub user: Option<String>,
    /// Keeps stdin open for writing. Otherwise it is empty.
    #[serde(default)]
    pub stdin: bool,
    pub terminal: Option<Terminal>,
    /// Kills the command and all that it started after this much running time.
    pub timeout_seconds: Option<Seconds>,
    /// Ends the answer after its first line. The command goes on either way if the client leaves.
    #[serde(default)]
    pub detach: bool,
    /// Counts its time as set-up, as the variable `HIBERNAL_SETUP=1` does.
    #[serde(default)]
    pub setup: bool,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Terminal {
    pub cols: u16,
    pub rows: u16,
}

impl From<Terminal> for TerminalSize {
    fn from(Terminal { cols, rows }: Terminal) -> Self {
        Self { cols, rows }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Signal {
    /// Its number on Linux. The command and all that it started receive it.
    pub signal: i32,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Command {
    pub id: String,
    /// As seen inside the sandbox.
    pub pid: u32,
    /// Cut short beyond 4 KiB.
    pub argv: Vec<String>,
    pub user: String,
    /// The service of which this is a run.
    pub service: Option<String>,
    /// The key that it was started with.
    pub operation: Option<String>,
    /// Whether it was marked as set-up.
    #[serde(default)]
    pub setup: bool,
    pub started_at: Timestamp,
    /// Null while the command runs.
    pub exit: Option<Exit>,
}

impl From<model::Command> for Command {
    fn from(command: model::Command) -> Self {
        let exit = command.outcome.map(|outcome| match outcome {
            Outcome::Ended(exit) => exit.into(),
            Outcome::Interrupted { at } => Exit::interrupted(at),
        });
        let model::Command { id, pid, argv, user, service, operation, is_setup: setup, started_at, .. } =
            command;
        Self { id: id.to_string(), pid, argv, user, service, operation, setup, started_at, exit }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Exit {
    /// As a shell reports it: 128 and the number for a signal. Null if the command was interrupted.
    pub code: Option<u8>,
    pub signal: Option<u8>,
    /// `exited`, `signaled`, `timed_out`, `out_of_memory`, or `interrupted` where the sandbox stopped first.
    pub reason: String,
    pub at: Timestamp,
}

impl Exit {
    fn interrupted(at: Timestamp) -> Self {
        Self { code: None, signal: None, reason: "interrupted".into(), at }
    }
}

impl From<protocol::Exit> for Exit {
    fn from(exit: protocol::Exit) -> Self {
        Self {
            code: Some(exit.status.shell_code()),
            signal: if let ExitStatus::Signal(signal) = exit.status { Some(signal) } else { None },
            reason: word(&exit.reason),
            at: Timestamp::from_millisecond(exit.at_ms).unwrap_or_default(),
        }
    }
}

/// A line of a command's stream. Offsets count the bytes of all its outputs together.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum CommandLine {
    Started {
        id: String,
        /// 0 where a receipt is replayed.
        pid: u32,
        /// Set if an earlier request with the same key had started the command: `attached`, `replayed`, or
        /// `rolled_back` for a replay of one whose files the sandbox no longer has.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        #[schema(value_type = Option<String>)]
        retry: Option<Retry>,
    },
    Stdout(Chunk),
    Stderr(Chunk),
    Terminal(Chunk),
    /// These bytes are no longer kept.
    Lost {
        offset: u64,
        length: u64,
    },
    Exited(Exit),
}

/// Has `text` where the bytes are UTF-8, and `base64` where they are not.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Chunk {
    pub offset: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base64: Option<String>,
}

impl Chunk {
    pub fn into_bytes(self) -> Result<Vec<u8>, base64::DecodeError> {
        match self.base64 {
            Some(encoded) => BASE64_STANDARD.decode(encoded),
            None => Ok(self.text.unwrap_or_default().into_bytes()),
        }
    }
}

impl From<Output> for CommandLine {
    fn from(output: Output) -> Self {
        match output {
            Output::Data { stream, offset, data } => {
                let text = str::from_utf8(&data).ok().map(String::from);
                let chunk =
                    Chunk { offset, base64: text.is_none().then(|| BASE64_STANDARD.encode(&data)), text };
                match stream {
                    Stream::Main => Self::Stdout(chunk),
                    Stream::Stderr => Self::Stderr(chunk),
                    Stream::Terminal => Self::Terminal(chunk),
                }
            }
            Output::Lost { offset, length } => Self::Lost { offset, length },
            Output::Exited(exit) => Self::Exited(exit.into()),
            Output::Interrupted(at) => Self::Exited(Exit::interrupted(at)),
        }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewService {
    /// It should stay in the foreground. Once it exits with 0, it is not started again until the next boot.
    pub argv: Vec<String>,
    pub cwd: Option<String>,
    pub user: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Service {
    pub name: String,
    pub argv: Vec<String>,
    pub cwd: Option<String>,
    pub user: Option<String>,
    /// The newest run. Its output is the service's log.
    pub run: Option<Command>,
}

impl From<ServiceStatus> for Service {
    fn from(ServiceStatus { name, service, run }: ServiceStatus) -> Self {
        Self { name, argv: service.argv, cwd: service.cwd, user: service.user, run: run.map(Command::from) }
    }
}
