//! The first process of a pid namespace, which ends last.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

#[derive(Debug)]
pub(crate) struct Init {
    pub(crate) pid: Pid,
    pidfd: AsyncFd<OwnedFd>,
}

impl Init {
    pub(crate) fn new(pid: Pid) -> Result<Self> {
        let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty()).context("the guest has ended")?;
        // SAFETY: an `OwnedFd` keeps one descriptor open for as long as it lives.
        let pidfd = unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) };
        Ok(Self { pid, pidfd: pidfd.map_err(std::io::Error::from)? })
    }

    /// For a helper that enters its namespaces.
    pub(crate) fn handle(&self) -> Result<OwnedFd> {
        Ok(self.pidfd.get_ref().try_clone()?)
    }

    /// Opens something of its own in `/proc`.
    pub(crate) fn open(&self, name: &str) -> Result<OwnedFd> {
        let file = std::fs::File::open(format!("/proc/{}/{name}", self.pid.as_raw_pid()));
        // The pid named this process when the file was opened only if that is still there afterwards.
        // No signal may be used to find out, since any would derail a dump that is under way.
        let ended = poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], Some(&Timespec::default()))? > 0;
        ensure!(!ended, "the guest has ended");
        Ok(file.context("the guest has ended")?.into())
    }

    pub(crate) fn network_namespace(&self) -> Result<OwnedFd> {
        self.open("ns/net")
    }

    /// False from the moment that it starts to end.
    pub(crate) fn is_alive(&self) -> bool {
        self.network_namespace().is_ok()
    }

    /// The bytes received and sent.
    pub(crate) fn traffic(&self) -> Result<(u64, u64)> {
        let links = std::io::read_to_string(std::fs::File::from(self.open("net/dev")?))?;
        let counters =
            links.lines().find_map(|line| line.trim_start().strip_prefix("eth0:")).unwrap_or_default();
        // Eight columns for what was received, then eight for what was sent; the first of each is bytes.
        let mut bytes = counters.split_whitespace().step_by(8).filter_map(|count| count.parse().ok());
        Ok((bytes.next().unwrap_or(0), bytes.next().unwrap_or(0)))
    }

    pub(crate) fn kill(&self) {
        // It fails only for a process that has ended.
        let _ = rustix::process::pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    pub(crate) async fn ended(&self) {
        drop(self.pidfd.readable().await);
    }
}
