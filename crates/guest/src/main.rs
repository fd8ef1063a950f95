//! PID 1 of every sandbox.
//!
//! The guest is one thread that only relays: it owns the pipes and terminals of commands, keeps their
//! recent output, and dials ports. Whatever touches the sandbox's files, and so might block or use memory,
//! runs in a forked [worker] inside the workload's cgroup, where it is charged, limited and frozen.

mod asks;
mod commands;
mod files;
mod hold;
mod inside;
mod session;
mod status;
mod walled;
mod worker;

use std::io;
use std::os::fd::FromRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::process::ExitCode;
use std::rc::Rc;
use std::time::SystemTime;

use hibernal_protocol::{Failure, FailureKind, LISTENER_NAME};
use rustix::process::WaitOptions;
use rustix::thread::CapabilitySet;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{LocalSet, spawn_local};

/// The exit code of a command that finds no such checkpoint.
const NOT_FOUND: u8 = 3;

/// What outlives a connection to the server.
#[derive(Default)]
struct Guest {
    workers: Rc<worker::Workers>,
    commands: commands::Table,
    watchers: files::Watchers,
    asks: Rc<asks::Asks>,
}

fn main() -> ExitCode {
    let result =
        if rustix::process::getpid().is_init() { serve().map_err(Failure::from) } else { inside::run() };
    let Err(failure) = result else { return ExitCode::SUCCESS };
    eprintln!("hibernal: {}", failure.message);
    if failure.kind == FailureKind::NotFound { NOT_FOUND.into() } else { ExitCode::FAILURE }
}

fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as i64)
}

fn serve() -> io::Result<()> {
    let walled = walled::boot()?;
    hold::prepare()?;
    // The sandbox's root shares the guest's uid, but nobody may look into a process that has a capability which
    // they lack. Being undumpable would do too, but CRIU could then not dump a restored guest again.
    rustix::thread::remove_capability_from_bounding_set(CapabilitySet::BLOCK_SUSPEND)?;
    let listener = match walled {
        Some(_) => UnixListener::bind_addr(&SocketAddr::from_abstract_name(LISTENER_NAME)?)?,
        // SAFETY: the launcher passes the listener under this number, and nothing else here owns it.
        None => unsafe { UnixListener::from_raw_fd(hibernal_protocol::LISTENER_FD) },
    };
    listener.set_nonblocking(true)?;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    LocalSet::new().block_on(&runtime, async {
        let guest = Rc::new(Guest::default());
        let mut child_ended = signal(SignalKind::child())?;
        let listener = tokio::net::UnixListener::from_std(listener)?;
        spawn_local(session::serve(guest.clone(), listener, walled.is_none()));
        if let Some(walled) = walled {
            spawn_local(walled.serve(guest.clone())?);
        }
        while child_ended.recv().await.is_some() {
            while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
                guest.workers.reaped(pid);
                guest.commands.reaped(pid, status);
            }
        }
        Ok(())
    })
}
