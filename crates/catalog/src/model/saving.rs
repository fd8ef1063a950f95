//! The parts of a sandbox's record that concern the store.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Command;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SaveSettings {
    /// The server's if absent.
    pub interval: Option<Duration>,
    /// The sandbox is held while its oldest unsaved write is older. The server's if absent; zero is off.
    pub max_lag: Option<Duration>,
    /// Absolute paths that never reach the store.
    pub leave_out: BTreeSet<PathBuf>,
}

/// The save from which a sandbox came back after its host was lost.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecoveredSave {
    pub id: String,
    pub at: Timestamp,
    pub memory: bool,
    /// Those that were running. Without memory they are gone, and none is started again.
    pub commands: Vec<Command>,
}
