//! The process above a server. It starts the server again after a crash, reaps what that leaves, and freezes all of its
//! sandboxes once the server has stopped vouching for them. It depends on nothing that can hang.
//!
//! The server vouches on its standard output, in lines of its owner's name and a time of the boot clock, in milliseconds.

use std::ffi::OsString;
use std::fs::File;
use std::io::{PipeWriter, Write};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::mount::MountFlags;
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus};
use rustix::time::ClockId;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::signal::unix::{SignalKind, signal};

use super::cgroup::{Hierarchies, take_own_as_root};

const VARIABLE: &str = "HIBERNAL_SUPERVISED";
const TICK: Duration = Duration::from_millis(100);
/// Between two starts. It doubles while the server keeps ending early: each start renews the Lease, and a node that
/// cannot work has to lose that.
const LEAST_APART: Duration = Duration::from_secs(1);
const MOST_APART: Duration = Duration::from_mins(5);
const EARLY: Duration = Duration::from_secs(30);

/// Unlike the monotonic clock, this one goes on while the machine is suspended.
pub fn clock() -> Duration {
    rustix::time::clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

/// A server's line to its supervisor.
#[derive(Debug)]
pub struct Supervisor {
    line: File,
    owner: String,
}

impl Supervisor {
    /// Standard output goes to standard error from here on, so that no child can write to the line.
    pub fn attach(owner: &str) -> Result<Self> {
        ensure!(
            std::env::var_os(VARIABLE).is_some(),
            "a node needs a supervisor; run \"hibernal supervise serve ...\""
        );
        let line = rustix::io::fcntl_dupfd_cloexec(std::io::stdout(), 0)?.into();
        rustix::stdio::dup2_stdout(std::io::stderr())?;
        Ok(Self { line, owner: owner.into() })
    }

    /// Lets the sandboxes run until that time of [`clock`].
    pub fn vouch(&self, until: Duration) -> Result<()> {
        let line = format!("{} {}\n", self.owner, until.as_millis());
        (&self.line).write_all(line.as_bytes()).context("the supervisor has gone")
    }

    /// For sandboxes that may have gone on elsewhere, before they are vouched for again. Blocks.
    pub fn kill_sandboxes(&self) -> Result<()> {
        Hierarchies::of_server(&self.owner)?.kill_all()
    }
}

/// Runs this program with `arguments` until it has ended as it was told to, and returns its exit code. One that fails to
/// start at all is not tried again. The process must have one thread.
pub fn supervise(arguments: &[OsString]) -> Result<u8> {
    if rustix::process::getpid().is_init() {
        take_own_as_root().context("cannot set up the container's cgroups")?;
        // In a pod it is read-only even with privileges, and the kernel then lets no restore mount a sandbox's.
        rustix::mount::mount_remount("/sys", MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC, "")
            .context("cannot make /sys writable; the container must be privileged")?;
    }
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(1).build()?;
    let code = runtime.block_on(watch(arguments));
    runtime.shutdown_timeout(LEAST_APART);
    code
}

/// Writing to the log blocks when nobody reads it.
fn tell(message: String) {
    tokio::task::spawn_blocking(move || tracing::warn!("{message}"));
}

fn start(arguments: &[OsString], line: &PipeWriter) -> Result<Pid> {
    let mut command = Command::new(std::env::current_exe()?);
    let child = command.args(arguments).env(VARIABLE, "1").stdout(line.try_clone()?).spawn();
    Ok(Pid::from_child(&child.context("cannot start the server")?))
}

/// Returns how the server has ended, if it is among those that have.
fn reap(server: Option<Pid>) -> Option<WaitStatus> {
    let ended = std::iter::from_fn(|| rustix::process::wait(WaitOptions::NOHANG).ok().flatten());
    ended.filter(|(pid, _)| Some(*pid) == server).last().map(|(_, status)| status)
}

async fn watch(arguments: &[OsString]) -> Result<u8> {
    let (reader, line) = std::io::pipe()?;
    let mut lines = BufReader::new(pipe::Receiver::from_owned_fd(reader.into())?).lines();
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hibernate = signal(SignalKind::user_defined1())?;
    let (mut children, mut ticks) = (signal(SignalKind::child())?, tokio::time::interval(TICK));
    let (mut server, mut started_at) = (Some(start(arguments, &line)?), clock());
    let (mut watchdog, mut is_stopping, mut is_first) = (None::<Watchdog>, false, true);
    let mut apart = Duration::ZERO;
    // Every process of a container ends with its first, so there the server is told to hibernate its sandboxes.
    let mut stop = if rustix::process::getpid().is_init() { Signal::USR1 } else { Signal::TERM };
    loop {
        let was_stopping = is_stopping;
        tokio::select! {
            line = lines.next_line() => Watchdog::hear(&mut watchdog, &line?.unwrap_or_default())?,
            _ = terminate.recv() => is_stopping = true,
            _ = interrupt.recv() => is_stopping = true,
            _ = hibernate.recv() => (is_stopping, stop) = (true, Signal::USR1),
            _ = children.recv() => {}
            _ = ticks.tick() => {}
        }
        watchdog.iter_mut().for_each(Watchdog::enforce);
        if let Some(status) = reap(server) {
            match status.exit_status() {
                Some(code) if is_stopping || code == 0 || (is_first && watchdog.is_none()) => {
                    return Ok(code as u8);
                }
                Some(code) => tell(format!("the server has ended with code {code}")),
                None => tell(format!(
                    "the server has ended by signal {}",
                    status.terminating_signal().unwrap_or(0)
                )),
            }
            (server, is_first) = (None, false);
            apart = if clock() < started_at + EARLY {
                (2 * apart).clamp(LEAST_APART, MOST_APART)
            } else {
                Duration::ZERO
            };
        }
        match server {
            Some(pid) if is_stopping && !was_stopping => rustix::process::kill_process(pid, stop)?,
            None if is_stopping => return Ok(1),
            None if clock() >= started_at + apart => {
                (server, started_at) = (Some(start(arguments, &line)?), clock())
            }
            _ => {}
        }
    }
}

struct Watchdog {
    cgroups: Hierarchies,
    until: Duration,
    /// An earlier supervisor may have left them so.
    may_be_frozen: bool,
}

impl Watchdog {
    fn hear(place: &mut Option<Self>, line: &str) -> Result<()> {
        let Some((owner, Ok(millis))) = line.split_once(' ').map(|(owner, millis)| (owner, millis.parse()))
        else {
            return Ok(());
        };
        let may_be_frozen = place.as_ref().is_none_or(|known| known.may_be_frozen);
        *place = Some(Self {
            cgroups: Hierarchies::of_server(owner)?,
            until: Duration::from_millis(millis),
            may_be_frozen,
        });
        Ok(())
    }

    fn enforce(&mut self) {
        let is_late = clock() >= self.until;
        if is_late && !self.may_be_frozen {
            tell("freezing every sandbox, since this node's Lease has not been renewed".into());
        }
        if is_late || self.may_be_frozen {
            match self.cgroups.switch_all(is_late) {
                Ok(()) => self.may_be_frozen = is_late,
                Err(error) => tell(format!("cannot freeze or thaw the sandboxes: {error:#}")),
            }
        }
    }
}
