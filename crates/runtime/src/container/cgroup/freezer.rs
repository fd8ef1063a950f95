//! Freezing and thawing, and ending processes that may be frozen.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::process::{Pid, Signal};

use super::control::{processes, read, wait_until, walk, write};
use super::{Cgroup, GUEST, WORK};
use crate::container::mount_table;

/// A process that waits for a bucket cannot be frozen until that answers. Nor can it run, as it freezes on its way out
/// of the kernel, so after this long it counts as frozen.
const BUCKET_PATIENCE: Duration = Duration::from_millis(250);

impl Cgroup {
    fn switch(&self, part: &str, frozen: bool) -> Result<()> {
        let state = if frozen { self.pick("FROZEN", "1") } else { self.pick("THAWED", "0") };
        write(self.file(part, "freezer.state", "cgroup.freeze"), state)
    }

    fn freeze_part(&self, part: &str) -> Result<()> {
        let began = Instant::now();
        let has_bucket =
            || self.guest().is_some_and(|guest| mount_table::of(guest).iter().any(|it| it.is_fuse));
        let frozen = wait_until("the workload to freeze", || {
            // v1 has no event for this, and can miss a process unless asked again.
            self.switch(part, true)?;
            let state = read(self.file(part, "freezer.state", "cgroup.events"))?;
            Ok(state.lines().any(|line| line == self.pick("FROZEN", "frozen 1"))
                || (part == WORK && began.elapsed() > BUCKET_PATIENCE && has_bucket()))
        });
        frozen.or_else(|error| self.switch(part, false).and(Err(error)))
    }

    pub(crate) fn freeze(&self) -> Result<()> {
        self.freeze_part(WORK)
    }

    pub(crate) fn thaw(&self) -> Result<()> {
        self.switch(WORK, false)
    }

    pub(crate) fn is_frozen(&self) -> Result<bool> {
        Ok(read(self.file(WORK, "freezer.self_freezing", "cgroup.freeze"))?.trim() != "0")
    }

    /// Freezes the guest too, and leaves the one switch at the top, which is all that CRIU can work.
    pub(crate) fn freeze_guest(&self) -> Result<()> {
        self.freeze_part("").and_then(|()| self.thaw())
    }

    /// Undoes `freeze_guest`, if it is in effect.
    pub(crate) fn thaw_guest(&self) -> Result<()> {
        match read(self.file("", "freezer.self_freezing", "cgroup.freeze"))?.trim() {
            "0" => Ok(()),
            _ => self.switch(WORK, true).and_then(|()| self.switch("", false)),
        }
    }

    /// Turns processes that a restore has left stopped into frozen ones, of which no parent sees the stop. The guest
    /// goes last, so that its being stopped shows that this has yet to be done.
    pub(crate) fn freeze_and_continue(&self, guest: Pid) -> Result<()> {
        self.freeze()?;
        let all = self.workload().into_iter().chain(self.processes(GUEST)).filter(|pid| *pid != guest);
        // It fails only for a process that has ended.
        all.for_each(|pid| _ = rustix::process::kill_process(pid, Signal::CONT));
        Ok(rustix::process::kill_process(guest, Signal::CONT)?)
    }

    pub(crate) fn freeze_if_stopped(&self, guest: Pid) -> Result<()> {
        let status = read(format!("/proc/{}/status", guest.as_raw_pid())).unwrap_or_default();
        if status.contains("\nState:\tT") { self.freeze_and_continue(guest) } else { Ok(()) }
    }

    /// Ends one child of the guest while the rest of the workload stays frozen, and waits until it is reaped.
    pub(crate) fn kill_frozen(&self, pid: Pid) -> Result<()> {
        rustix::process::kill_process(pid, Signal::KILL)?;
        // On v1 it cannot even die where it is. On v2 it may be gone already.
        drop(write(self.freezer().join(GUEST).join("cgroup.procs"), pid.as_raw_pid()));
        wait_until("a process to end", || Ok(rustix::process::test_kill_process(pid).is_err()))
    }

    /// Kills before it thaws, so that a frozen workload never runs again.
    pub(crate) fn kill(&self) -> Result<()> {
        for pid in [self.processes(GUEST), self.workload(), self.processes("")].concat() {
            // It fails only for a process that has ended.
            let _ = rustix::process::kill_process(pid, Signal::KILL);
        }
        // Those that Docker has made may be frozen by themselves.
        let end = |own: &Path| {
            processes(own).into_iter().for_each(|pid| _ = rustix::process::kill_process(pid, Signal::KILL));
            drop(write(own.join(self.pick("freezer.state", "cgroup.freeze")), self.pick("THAWED", "0")));
            Ok(())
        };
        walk(&self.freezer().join(WORK), end, |_| Ok(()))?;
        let exists = |part: &&str| self.file(part, "freezer.state", "cgroup.freeze").exists();
        ["", WORK].into_iter().filter(exists).try_for_each(|part| self.switch(part, false))
    }
}
