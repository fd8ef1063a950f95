//! Gets a frozen workload's processes into a shape that CRIU can restore, or says why that cannot be done.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rustix::process::Pid;

use super::cgroup::{Cgroup, MOUNTS};

/// How long a workload that was caught at a bad instant runs on, and how often.
const NUDGE: Duration = Duration::from_micros(500);
const MOST_NUDGES: u32 = 100;

struct Process {
    name: String,
    parent: i32,
    session: i32,
    is_traced: bool,
}

fn read(pid: Pid) -> Option<(i32, Process)> {
    let status = std::fs::read(format!("/proc/{}/status", pid.as_raw_pid())).ok()?;
    let status = String::from_utf8_lossy(&status);
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)?.split('\t').nth(1));
    let number = |name| field(name)?.parse().ok();
    let process = Process {
        name: field("Name:")?.into(),
        parent: number("PPid:")?,
        session: number("NSsid:")?,
        is_traced: number("TracerPid:")? != 0,
    };
    Some((pid.as_raw_pid(), process))
}

/// CRIU dumps such a process without complaint, and then cannot restore it. It can rebuild a session whose
/// leader is elsewhere only for a child of PID 1, and an orphan that a subreaper has adopted is none.
fn is_stranded(all: &HashMap<i32, Process>, pid: i32, guest: i32) -> bool {
    let process = &all[&pid];
    let mut line = std::iter::successors(Some(pid), |pid| all.get(pid).map(|process| process.parent));
    process.parent != guest
        && all.get(&process.parent).is_some_and(|parent| parent.session != process.session)
        && !line.any(|ancestor| ancestor == process.session)
}

/// As a child of `vfork` does until its `exec`. CRIU would stop it there, and wait in vain for its parent.
fn share_memory(one: i32, other: i32) -> bool {
    const KCMP_VM: libc::c_int = 1;
    // SAFETY: this comparison takes no pointer.
    unsafe { libc::syscall(libc::SYS_kcmp, one, other, KCMP_VM, 0usize, 0usize) == 0 }
}

/// CRIU would wait for ever to attach to such a process under the freezer of cgroup v1, which also hides its state.
fn is_stopped(pid: i32) -> bool {
    std::fs::read(format!("/proc/{pid}/wchan")).is_ok_and(|place| place.starts_with(b"do_signal_stop"))
}

fn program(pid: i32) -> Option<(u64, u64)> {
    std::fs::metadata(format!("/proc/{pid}/exe")).ok().map(|file| (file.dev(), file.ino()))
}

/// A fork of the guest that was frozen on its way into the workload, before it could close the cgroup's descriptors.
fn is_unsettled(pid: i32, guest: i32) -> bool {
    let descriptors = || std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let is_cgroup =
        |entry: std::fs::DirEntry| entry.path().read_link().is_ok_and(|to| to.starts_with(MOUNTS));
    pid != guest && program(pid) == program(guest) && descriptors().any(is_cgroup)
}

/// Blocks. The guest must be able to run, and goes on without any shepherd that this ends.
pub(super) fn prepare_for_dump(cgroup: &Cgroup, guest: Pid) -> Result<()> {
    let mut nudges = 0..MOST_NUDGES;
    loop {
        let (all, guest): (HashMap<_, _>, _) =
            (cgroup.workload().into_iter().filter_map(read).collect(), guest.as_raw_pid());
        // CRIU would spend its whole timeout on finding this out, and could not be interrupted meanwhile.
        if let Some(traced) = all.values().find(|process| process.is_traced) {
            bail!("{:?} is being traced, as by a debugger", traced.name);
        }
        if let Some((_, stopped)) = all.iter().find(|(pid, _)| !cgroup.is_v2() && is_stopped(**pid)) {
            bail!("{:?} is stopped, as by Ctrl-Z", stopped.name);
        }
        let sharer = all.iter().find(|(pid, it)| program(**pid).is_some() && share_memory(**pid, it.parent));
        let mut forks = cgroup.beside_guest().into_iter().map(Pid::as_raw_pid).chain(all.keys().copied());
        let hitch = sharer.map(|(_, child)| format!("{:?} shares its parent's memory", child.name));
        let hitch = hitch.or_else(|| {
            forks.any(|pid| is_unsettled(pid, guest)).then(|| "a command is still starting".into())
        });
        if let Some(hitch) = hitch {
            ensure!(nudges.next().is_some(), hitch);
            cgroup.thaw()?;
            std::thread::sleep(NUDGE);
            cgroup.freeze()?;
            continue;
        }
        let Some((_, orphan)) = all.iter().find(|(pid, _)| is_stranded(&all, **pid, guest)) else {
            return Ok(());
        };
        let is_shepherd = all[&orphan.parent].parent == guest && program(orphan.parent) == program(guest);
        match Pid::from_raw(orphan.parent).filter(|_| is_shepherd) {
            Some(shepherd) => cgroup.kill_frozen(shepherd)?,
            None => bail!(
                "{:?} is an orphan of another session under {:?}",
                orphan.name,
                all[&orphan.parent].name
            ),
        }
    }
}
