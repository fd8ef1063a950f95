//! Copies the guest's account of its commands, and their last output, into the catalog, whether or not any client is listening.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use hibernal_catalog::{Change, Survives};
use hibernal_protocol::{CommandInfo, ExitReason, MAX_OPEN_COMMANDS, Request};
use jiff::Timestamp;

use super::{Sandbox, output};
use crate::guest::Guest;
use crate::model::{Command, Entry, Outcome};
use crate::registry::Live;
use crate::{ErrorKind, Result};

const KEPT_COMMANDS: u32 = 10_000;
const TRIM_EVERY: u64 = 1000;
/// The base64 of 8 MiB.
const KEPT_OUTPUT: u32 = 11 << 20;
const TRIM_OUTPUT_EVERY: u64 = 1 << 20;
const KEPT_ARGV_BYTES: usize = 4096;
/// More than a guest remembers.
const KNOWN_COMMANDS: u32 = 2000;
pub(super) const PATIENCE: Duration = Duration::from_secs(2);

/// Runs until the connection ends. While the catalog is away, the guest keeps the account.
pub(super) async fn follow(sandbox: Sandbox, live: Arc<Live>, guest: Guest) {
    drop(sandbox.engine.despite_outages(|| copy(&sandbox, &live, &guest, true)).await);
}

/// Returns once the catalog shows every start and exit so far.
pub(super) async fn catch_up(sandbox: &Sandbox) -> Result<()> {
    if let Some((live, guest)) = sandbox.cell.live().zip(sandbox.connected_guest()) {
        // If the sandbox is paused meanwhile, the records are still right for that moment.
        drop(copy(sandbox, &live, &guest, false).await);
    }
    Ok(sandbox.engine.catalog.flush().await?)
}

/// Takes all that the guest has, of running commands too, before it is stopped or dumped. It is no reason for either to fail.
pub(super) async fn drain(sandbox: &Sandbox, live: &Live) {
    let connected = live.guest.lock().clone().filter(Guest::is_connected);
    let drain = async {
        let (guest, _hang_up) = match connected {
            Some(guest) => (guest, None),
            None => {
                Guest::connect(&*live.instance).await.map(|guest| (guest.clone(), Some(HangUp(guest))))?
            }
        };
        copy(sandbox, live, &guest, false).await?;
        let running = guest.begin(&Request::Running).await?.replies().take(MAX_OPEN_COMMANDS);
        running.try_for_each(|info| keep(sandbox, live, &guest, info, 0)).await
    };
    drop(tokio::time::timeout(PATIENCE, drain).await);
}

struct HangUp(Guest);

impl Drop for HangUp {
    fn drop(&mut self) {
        self.0.disconnect();
    }
}

async fn copy(sandbox: &Sandbox, live: &Live, guest: &Guest, follow: bool) -> Result<()> {
    let (catalog, id) = (&sandbox.engine.catalog, sandbox.id());
    let since = live.recorded.load(Ordering::Acquire);
    let mut reports =
        std::pin::pin!(guest.begin(&Request::Journal { since, follow }).await?.replies::<CommandInfo>());
    // After a restore or a restart, the guest tells of all its commands again.
    let mut seen = (since > 0).then(HashMap::new);
    let mut count = 0;
    while let Some(info) = reports.try_next().await? {
        count += 1;
        // Of two readers, one may be behind.
        if info.exit.is_some() || live.recorded.load(Ordering::Acquire) < info.revision {
            sandbox.cell.activity.note_command(&info);
        }
        let (revision, command, key, exit) =
            (info.revision, info.id.clone(), info.operation.clone(), info.exit);
        if seen.is_none() && exit.is_some() {
            seen = Some(catalog.output_ends(&id, KNOWN_COMMANDS).await?.into_iter().collect());
        }
        let known = exit.and(seen.as_ref()).map(|seen| seen.get(&command).map_or(0, |end| *end as u64));
        keep(sandbox, live, guest, info, known.unwrap_or(u64::MAX)).await?;
        let ended = exit.filter(|_| live.recorded.load(Ordering::Acquire) < revision);
        if let Some((key, exit)) = key.zip(ended) {
            sandbox.conclude_in_background(key, command, exit).await?;
        }
        let before = live.recorded.fetch_max(revision, Ordering::AcqRel);
        // The count is for a guest that never raises its revision.
        if before / TRIM_EVERY < revision / TRIM_EVERY || count % TRIM_EVERY == 0 {
            catalog.defer(Change::TrimCommands { sandbox: id.clone(), keep: KEPT_COMMANDS }).await;
        }
        if before < revision && exit.is_some_and(|exit| exit.reason == ExitReason::OutOfMemory) {
            sandbox.clone().notice_oom_kills();
        }
    }
    Ok(())
}

/// Its output is fetched if there is more than `known` of it.
async fn keep(sandbox: &Sandbox, live: &Live, guest: &Guest, info: CommandInfo, known: u64) -> Result<()> {
    sandbox.engine.catalog.reachable_since()?;
    let (id, end) = (sandbox.id(), info.output_bytes);
    let Some(command) = record(info) else { return Ok(()) };
    let awaits_receipt = command.operation.is_some() && command.outcome.is_some();
    let mut changes = vec![Change::PutCommand { sandbox: id.clone(), command: command.clone() }];
    if let (true, Some(Outcome::Ended(exit))) = (command.is_setup, command.outcome) {
        let to = Timestamp::from_millisecond(exit.at_ms).unwrap_or_default();
        changes.push(Change::meter(id.clone(), vec![Entry::SetUp { from: command.started_at, to }]));
    }
    if end > known {
        let output = match output::fetch(guest, command.id.as_str(), end).await {
            Err(error) if error.kind == ErrorKind::Interrupted => return Err(error),
            fetched => fetched.unwrap_or(crate::model::KeptOutput { end, pieces: Vec::new() }),
        };
        let weight = output.pieces.iter().map(|(_, _, text)| text.len() as u64).sum();
        changes.push(Change::PutOutput { sandbox: id.clone(), command: command.id, output });
        let before = live.kept_bytes.fetch_add(weight, Ordering::Relaxed);
        if before.div_ceil(TRIM_OUTPUT_EVERY) < (before + weight).div_ceil(TRIM_OUTPUT_EVERY) {
            changes.push(Change::TrimOutput { sandbox: id, keep: KEPT_OUTPUT });
        }
    }
    match awaits_receipt {
        true => sandbox.engine.catalog.commit_to(Survives::ServerCrash, changes).await?,
        false => sandbox.engine.catalog.defer_all(changes).await,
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
        operation: info.operation.map(|key| key.chars().take(256).collect()),
        is_setup: info.is_setup,
        started_at: Timestamp::from_millisecond(info.started_at_ms).ok()?,
        outcome: info.exit.map(Outcome::Ended),
    })
}

pub(super) fn shorten(argv: Vec<String>) -> Vec<String> {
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
