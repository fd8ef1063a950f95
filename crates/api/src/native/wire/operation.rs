//! Messages about operations and checkpoints.

use hibernal_engine::OperationStatus;
use hibernal_engine::model::Stage;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Exit, Save};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Operation {
    pub key: String,
    /// `started`; `done`; `unknown` if it may have run and nothing tells; `not_run` if the key is free again; or
    /// `void` if it is from before a reset.
    #[schema(value_type = String)]
    pub state: Stage,
    pub began_at: Timestamp,
    /// The command's id.
    pub command: Option<String>,
    pub argv: Vec<String>,
    pub exit: Option<Exit>,
    /// The save that has the files which it wrote.
    pub save: Option<String>,
    /// Whether a caller has said that it ran.
    pub settled: bool,
    /// Whether the sandbox has since gone back to a time before it ended.
    pub rolled_back: bool,
}

impl From<OperationStatus> for Operation {
    fn from(OperationStatus { operation, is_rolled_back }: OperationStatus) -> Self {
        let (command, argv, receipt) = match operation.attempt {
            Some(attempt) => (Some(attempt.command.to_string()), attempt.argv, attempt.receipt),
            None => Default::default(),
        };
        Self {
            key: operation.key,
            state: operation.stage,
            began_at: operation.began_at,
            command,
            argv,
            exit: receipt.as_ref().map(|receipt| receipt.exit.into()),
            settled: receipt.as_ref().is_some_and(|receipt| receipt.wrote.is_none()),
            save: receipt.and_then(|receipt| receipt.save),
            rolled_back: is_rolled_back,
        }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Settle {
    /// If it did, a retry gets `code` and no output. If not, a retry runs it.
    pub ran: bool,
    /// 0 by default.
    pub code: Option<u8>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Checkpoint {
    pub name: String,
    pub version: u32,
    pub written_at: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub document: Option<String>,
}

impl From<hibernal_engine::Checkpoint> for Checkpoint {
    fn from(
        hibernal_engine::Checkpoint { name, version, written_at, document }: hibernal_engine::Checkpoint,
    ) -> Self {
        Self { name, version, written_at, document: Some(document) }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct CheckpointSaved {
    /// Null for a sandbox that is not saved, whose checkpoint is on the server's disk.
    pub save: Option<Save>,
}
