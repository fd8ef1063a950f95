//! The records that keep a retried request from being carried out twice.

use hibernal_protocol::Exit;
use hibernal_protocol::frame::Stream;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{CommandId, SandboxId};

/// A command with a key.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Operation {
    pub key: String,
    pub stage: Stage,
    pub began_at: Timestamp,
    /// Gone after a reset.
    pub attempt: Option<Attempt>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// The intent is noted, and the command may be running.
    Started,
    /// It may have run, wholly or in part, and no longer does.
    Unknown,
    Done,
    /// It did not run, so the key can be used again.
    NotRun,
    /// It is from before a reset.
    Void,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Attempt {
    /// Of all that makes it this command and no other.
    pub fingerprint: String,
    pub command: CommandId,
    /// Cut short where it is very long.
    pub argv: Vec<String>,
    pub receipt: Option<Receipt>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Receipt {
    pub exit: Exit,
    pub output: KeptOutput,
    /// The save that has its files.
    pub save: Option<String>,
    /// The sandbox that it ran in, and a time at which that had its files. Absent if a caller has settled it.
    pub wrote: Option<(SandboxId, Timestamp)>,
}

/// What no piece covers is lost.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct KeptOutput {
    pub end: u64,
    /// Each with its offset, and in base64.
    pub pieces: Vec<(u64, Stream, String)>,
}

/// Whose writes a disk has: the sandbox's own from `since` on, and those of the earlier spans.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Lineage {
    pub since: Timestamp,
    pub earlier: Vec<Span>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Span {
    pub sandbox: SandboxId,
    pub from: Timestamp,
    pub to: Timestamp,
}

impl Lineage {
    /// For a disk that is a copy of one with these spans, from now on.
    pub fn after(earlier: Vec<Span>) -> Self {
        // A command's end is known to the millisecond.
        Self {
            since: Timestamp::from_millisecond(Timestamp::now().as_millisecond()).unwrap_or_default(),
            earlier,
        }
    }
}

impl super::Sandbox {
    /// What a copy of the disk from that time has.
    pub fn spans_up_to(&self, to: Timestamp) -> Vec<Span> {
        let own = Span { sandbox: self.id.clone(), from: self.lineage.since, to };
        self.lineage.earlier.iter().cloned().chain([own]).collect()
    }

    /// Whether the disk no longer descends from the one that the command wrote to.
    pub fn has_rolled_back(&self, receipt: &Receipt) -> bool {
        receipt.wrote.as_ref().is_some_and(|(sandbox, at)| {
            let covers = |span: &Span| span.sandbox == *sandbox && (span.from..=span.to).contains(at);
            !self.spans_up_to(Timestamp::MAX).iter().any(covers)
        })
    }
}

/// The request that made a sandbox or a snapshot, if it had a key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestKey {
    pub key: String,
    pub fingerprint: String,
}
