//! Copies the guest's account of its commands into the catalog, whether or not any client is listening.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::TryStreamExt;
use hibernal_catalog::Change;
use hibernal_protocol::{CommandInfo, Request};
use jiff::Timestamp;

use super::Sandbox;
use crate::Result;
use crate::guest::Guest;
use crate::model::{Command, Outcome};
use crate::registry::Live;

const KEPT_COMMANDS: u32 = 10_000;
const TRIM_EVERY: u64 = 1000;
const KEPT_ARGV_BYTES: usize = 4096;

/// Runs until the connection ends.
pub(super) async fn follow(sandbox: Sandbox, live: Arc<Live>, guest: Guest) {
    drop(copy(&sandbox, &live, &guest, true).await);
}

/// Returns once the catalog shows every start and exit so far.
pub(super) async fn catch_up(sandbox: &Sandbox) -> Result<()> {
    if let Some((live, guest)) = sandbox.cell.live().zip(sandbox.connected_guest()) {
        // If the sandbox is paused meanwhile, the records are still right for that moment.
        drop(copy(sandbox, &live, &guest, false).await);
    }
    Ok(sandbox.engine.catalog.flush().await?)
}

async fn copy(sandbox: &Sandbox, live: &Live, guest: &Guest, follow: bool) -> Result<()> {
    let (catalog, id) = (&sandbox.engine.catalog, sandbox.id());
    let since = live.recorded.load(Ordering::Acquire);
    let mut reports =
        std::pin::pin!(guest.begin(&Request::Journal { since, follow }).await?.replies::<CommandInfo>());
    while let Some(info) = reports.try_next().await? {
        let revision = info.revision;
        if let Some(command) = record(info) {
            catalog.defer(Change::PutCommand { sandbox: id.clone(), command }).await;
        }
        if live.recorded.fetch_max(revision, Ordering::AcqRel) / TRIM_EVERY < revision / TRIM_EVERY {
            catalog.defer(Change::TrimCommands { sandbox: id.clone(), keep: KEPT_COMMANDS }).await;
        }
    }
    Ok(())
}

fn record(info: CommandInfo) -> Option<Command> {
    Some(Command {
        id: info.id.parse().ok()?,
        pid: info.pid,
        argv: shorten(info.argv),
        user: info.user.chars().take(256).collect(),
        service: info.service.map(|name| name.chars().take(256).collect()),
        started_at: Timestamp::from_millisecond(info.started_at_ms).ok()?,
        outcome: info.exit.map(Outcome::Ended),
    })
}

fn shorten(argv: Vec<String>) -> Vec<String> {
    let (mut kept, mut room) = (Vec::new(), KEPT_ARGV_BYTES);
    for argument in argv {
        if argument.len() >= room {
            kept.push(format!("{}…", &argument[..argument.floor_char_boundary(room)]));
            break;
        }
        room -= argument.len() + 1;
        kept.push(argument);
    }
    kept
}
