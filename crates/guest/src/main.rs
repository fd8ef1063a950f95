//! PID 1 of every sandbox.
//!
//! The guest is one thread that only relays: it owns the pipes and terminals of commands, keeps their
//! recent output, and dials ports. Whatever touches the sandbox's files, and so might block or use memory,
//! runs in a forked [worker] inside the workload's cgroup, where it is charged, limited and frozen.

mod commands;
mod files;
mod hold;
mod save;
mod session;
mod users;
mod worker;

use std::io;
use std::os::fd::FromRawFd;
use std::os::unix::net::UnixListener;
use std::process::ExitCode;
use std::rc::Rc;
use std::time::SystemTime;

use rustix::process::WaitOptions;
use rustix::thread::CapabilitySet;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{LocalSet, spawn_local};

const USAGE: &str = "usage: hibernal keep-awake DURATION    (such as 10min; at most 24h; 0s ends the hold)
       hibernal save                   (returns when all that was written is in the store)";

/// What outlives a connection to the server.
#[derive(Default)]
struct Guest {
    workers: Rc<worker::Workers>,
    commands: commands::Table,
    watchers: files::Watchers,
    save_requests: save::Requests,
}

fn main() -> ExitCode {
    let result = match rustix::process::getpid().is_init() {
        true => serve().map_err(|error| error.to_string()),
        false => command(),
    };
    result.inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// What this program does when it is run inside the sandbox.
fn command() -> Result<(), String> {
    let arguments: Vec<_> =
        std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["keep-awake", duration] => hold::command(duration),
        ["save"] => save::command(),
        _ => Err(USAGE.into()),
    }
}

fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as i64)
}

fn serve() -> io::Result<()> {
    hold::prepare()?;
    // The sandbox's root shares the guest's uid, but nobody may look into a process that has a capability which
    // they lack. Being undumpable would do too, but CRIU could then not dump a restored guest again.
    rustix::thread::remove_capability_from_bounding_set(CapabilitySet::BLOCK_SUSPEND)?;
    // SAFETY: the launcher passes the listener under this number, and nothing else here owns it.
    let listener = unsafe { UnixListener::from_raw_fd(hibernal_protocol::LISTENER_FD) };
    listener.set_nonblocking(true)?;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    LocalSet::new().block_on(&runtime, async {
        let guest = Rc::new(Guest::default());
        let mut child_ended = signal(SignalKind::child())?;
        spawn_local(session::serve(guest.clone(), tokio::net::UnixListener::from_std(listener)?));
        while child_ended.recv().await.is_some() {
            while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
                guest.workers.reaped(pid);
                guest.commands.reaped(pid, status);
            }
        }
        Ok(())
    })
}
