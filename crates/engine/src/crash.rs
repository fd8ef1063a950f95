//! Named places at which tests make the server die.

use std::sync::LazyLock;

use rustix::process::{Signal, getpid, kill_process};

static CHOSEN: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("HIBERNAL_CRASH_AT").ok());

/// Kills the server, as `kill -9` would, if `HIBERNAL_CRASH_AT` names this place.
pub(crate) fn point(name: &str) {
    if CHOSEN.as_deref() == Some(name) {
        let _ = kill_process(getpid(), Signal::KILL);
    }
}
