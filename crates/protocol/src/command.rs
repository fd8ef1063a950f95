//! Messages about commands.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub type Env = BTreeMap<String, String>;

/// Repeats a PATH that was given, for the script that puts it back after a login profile has reset it.
pub const PATH_VARIABLE: &str = "HIBERNAL_PATH";

/// For a command whose variables have none.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// How many commands may hold pipes in one sandbox at once.
pub const MAX_OPEN_COMMANDS: usize = 256;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct CommandSpec {
    pub id: String,
    pub argv: Vec<String>,
    /// The program to run where the sandbox lacks the one in `argv`.
    pub substitute: Option<String>,
    /// Without a `cwd`, this is used for as long as it exists, and then the user's home.
    pub workdir: Option<String>,
    /// The sandbox's variables. The command's own `env` wins over them.
    pub sandbox_env: Env,
    pub env: Env,
    /// The variables in this file, if there is one, come between those two.
    pub env_file: Option<String>,
    pub cwd: Option<String>,
    pub user: Option<String>,
    pub tag: Option<String>,
    /// The declared service of which this is a run.
    pub service: Option<String>,
    /// The key of the operation that this is.
    pub operation: Option<String>,
    #[serde(default)]
    pub is_setup: bool,
    pub input: Input,
    pub timeout: Option<Timeout>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    #[default]
    Null,
    Pipe,
    Terminal(TerminalSize),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    pub cols: u16,
    pub rows: u16,
}

/// Counts only while a server is connected, so that a pause does not use it up.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Timeout {
    pub millis: u64,
    pub scope: Scope,
}

/// Who receives a signal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    Process,
    /// The command and all that descends from it, even through `setsid` or a double fork.
    Tree,
}

/// When a listener is told of the exit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Until {
    /// Once it has all that was written before the process ended.
    Exit,
    /// Once background children have closed the pipes too, or the command was signalled.
    Close,
    /// As `Exit` if the process has ended. If not, the listener gets the output so far and `Notice::Current`.
    Now,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Selector {
    Id(String),
    Pid(u32),
    Tag(String),
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Control {
    Signal { signal: i32, scope: Scope },
    Resize(TerminalSize),
    CloseInput,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CommandInfo {
    pub id: String,
    pub pid: u32,
    pub argv: Vec<String>,
    pub env: Env,
    pub cwd: Option<String>,
    pub user: String,
    pub tag: Option<String>,
    /// The declared service of which this is a run.
    pub service: Option<String>,
    /// Absent again once the command is disowned.
    pub operation: Option<String>,
    #[serde(default)]
    pub is_setup: bool,
    /// Of all its streams so far.
    #[serde(default)]
    pub output_bytes: u64,
    pub started_at_ms: i64,
    pub exit: Option<Exit>,
    /// The place of this command's last change among all starts and exits since the guest booted.
    pub revision: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    pub status: ExitStatus,
    pub reason: ExitReason,
    pub at_ms: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExitStatus {
    Code(u8),
    Signal(u8),
}

impl ExitStatus {
    /// The status as a shell reports it.
    pub fn shell_code(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => signal.saturating_add(128),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExitReason {
    Exited,
    Signaled,
    TimedOut,
    OutOfMemory,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Attached {
    pub id: String,
    pub pid: u32,
    /// Where the output that follows begins, counting the bytes of all streams together.
    pub offset: u64,
    pub operation: Option<String>,
    pub exit: Option<Exit>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Notice {
    /// This many bytes of output are no longer kept.
    Lost(u64),
    Exited(Exit),
    Current,
}
