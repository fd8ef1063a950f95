//! What a server and a guest say to each other.
//!
//! They share one reconnectable byte stream and speak HTTP/2 on it, only for its multiplexing and flow
//! control. Each call is one [`Channel`] of [frames](frame): a [`Request`], then whatever that request
//! describes. A guest outlives the server that started it, so messages are JSON and may only gain
//! optional fields and new variants; anything else needs a new [`VERSION`].

pub mod accounts;
pub mod channel;
mod command;
mod failure;
mod file;
pub mod frame;
mod isolation;
pub mod line;

use std::net::{IpAddr, Ipv4Addr};

pub use channel::Channel;
pub use command::*;
pub use failure::{Failure, FailureKind, Reply};
pub use file::*;
pub use isolation::Isolation;
use serde::{Deserialize, Serialize};

/// The version of this protocol, which a guest reports in its [`Hello`].
pub const VERSION: u32 = 1;

/// A container's guest inherits its listening socket as this descriptor.
pub const LISTENER_FD: i32 = 3;

/// The abstract name of that socket.
pub const LISTENER_NAME: &[u8] = b"hibernal-guest";

/// The same in every sandbox, so that one can be booted before anybody has asked for it.
pub const HOSTNAME: &str = "sandbox";

/// What every sandbox sees as its own address and as its gateway and resolver. RFC 7335 sets this range
/// aside for translation inside one host, so it collides with no real network.
pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);
pub const PREFIX: u8 = 29;
/// Both ends of every link have this address and do no ARP, so a sandbox sees the same wherever it runs, and
/// no link fills the neighbour table that all namespaces share.
pub const MAC: [u8; 6] = [0x02, 0x68, 0x69, 0x62, 0x00, 0x01];
/// The host's end of a VM's network device.
pub const TAP: &str = "tap0";

/// Where a sandbox sees the guest's program.
pub const PROGRAM: &str = "/dev/.hibernal/guest";

/// The links that every sandbox has in `/dev`, and their targets.
pub const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];

/// The first frame of every call. `->` is what follows it from the server, `<-` what the guest answers.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// `<- Reply<Hello>`
    Hello,
    /// `<- Reply<Attached>`, then output frames and [`Notice`]s.
    Start { spec: CommandSpec, until: Until },
    /// As `Start`, for a command that exists. With no offset, only new output is sent.
    Attach { command: Selector, offset: Option<u64>, until: Until },
    /// `->` data frames, then [`End`]. `<- Reply<()>`. With `terminal` set, the command must match it.
    Input { command: Selector, terminal: Option<bool> },
    /// `<- Reply<()>`
    Control { command: Selector, action: Control },
    /// `<- Reply<Option<CommandInfo>>` for each command that has not ended, then `None`.
    Running,
    /// `<- Reply<Option<CommandInfo>>` for each command whose revision is above `since`, in that order. Then
    /// `None`, or with `follow` every later start and exit.
    Journal { since: u64, follow: bool },
    /// `<- Reply<Activity>`
    Activity,
    /// `<- Reply<Ask>` once something in the sandbox asks. `-> Reply<String>`, which is passed on. `<- Reply<()>`
    AwaitAsk,
    /// Kills every command that is an operation and still runs, and makes none count as one. `<- Reply<()>`
    Disown,
    /// Replaces the status file with this text. `<- Reply<()>`
    Status(String),
    /// See [`FileOp`].
    File(FileRequest),
    /// Starts a watch that stays in the guest under `id`. `<- Reply<()>`
    CreateWatcher { id: String, watch: FileRequest },
    /// `<- Reply<Vec<FileEvent>>`: what happened since the last call.
    DrainWatcher { id: String },
    /// `<- Reply<()>`
    RemoveWatcher { id: String },
    /// Connects to the first address that accepts. `<- Reply<()>`, then raw bytes flow both ways.
    Dial { addresses: Vec<IpAddr>, port: u16 },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub version: u32,
}

/// What a program inside a sandbox can ask of the server.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ask {
    Save,
    PutCheckpoint { name: String, version: u32, document: String },
    GetCheckpoint { name: String, accept: Vec<u32> },
    ListCheckpoints,
    Flush,
    Env,
}

/// The most that a checkpoint's document holds.
pub const MAX_CHECKPOINT: usize = 256 << 10;

/// The rule for documents, which a guest has to apply before it can send one.
pub fn checkpoint_text(bytes: Vec<u8>) -> Reply<String> {
    let unfit = |message| Failure::new(FailureKind::Invalid, message);
    if bytes.len() > MAX_CHECKPOINT {
        return Err(unfit(format!(
            "a checkpoint has at most {} KiB; keep the rest in files",
            MAX_CHECKPOINT >> 10
        )));
    }
    String::from_utf8(bytes).map_err(|_| unfit("a checkpoint is text in UTF-8".into()))
}

/// What keeps a sandbox awake, of the things that only its guest can see. Services do not count.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Activity {
    pub running_commands: usize,
    pub last_exit_ms: Option<i64>,
    pub held_until_ms: Option<i64>,
}

/// Ends a run of data frames. A run that stops without it was cut.
#[derive(Debug, Serialize, Deserialize)]
pub struct End;
