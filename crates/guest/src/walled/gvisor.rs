//! The guest under gVisor.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::mount::UnmountFlags;
use rustix::process::{Pid, Signal};
use rustix::thread::CapabilitySet;

use super::step;
use crate::commands::tree::{self, Root};
use crate::worker::{self, Hold, Workers};

const WORK: &str = "/sys/fs/cgroup/pids/work";
/// A parent that waits in `vfork` for a stopped child never stops, and cannot run either.
const BLOCK_PATIENCE: Duration = Duration::from_millis(100);
const STOP_PATIENCE: Duration = Duration::from_secs(10);
/// gVisor makes a process on the host for each, which takes 3 ms, and keeps it for the next. A command and its shepherd
/// need this many, so a spare has them made ahead.
const ADDRESS_SPACES: usize = 2;

static IS_KERNEL: AtomicBool = AtomicBool::new(false);

/// Whether a command's process group has to have a parent in its own session, so that a hold cannot get it hung up on.
pub(crate) fn hangs_up_on_orphans() -> bool {
    IS_KERNEL.load(Ordering::Relaxed)
}

/// Returns the line, which runsc passes as the standard streams.
pub(super) fn boot() -> io::Result<(File, File)> {
    IS_KERNEL.store(true, Ordering::Relaxed);
    super::epoll::drop_stale_events();
    // runsc covers an empty /tmp with memory, and what was written there would not be on the disk.
    match rustix::mount::unmount("/tmp", UnmountFlags::empty()) {
        Err(Errno::INVAL | Errno::NOENT) => {}
        result => step("uncover /tmp", result)?,
    }
    rustix::thread::remove_capability_from_bounding_set(CapabilitySet::SYS_ADMIN)?;
    let own = Path::new(hibernal_protocol::PROGRAM).with_file_name("");
    fs::set_permissions(own, fs::Permissions::from_mode(0o755))?;
    step("make the workload's cgroup", fs::create_dir(WORK))?;
    worker::rehearse(ADDRESS_SPACES);
    Ok((
        rustix::stdio::stdin().try_clone_to_owned()?.into(),
        rustix::stdio::stdout().try_clone_to_owned()?.into(),
    ))
}

/// This kernel kills nothing for lack of memory, so there is no count of that to read.
pub(super) fn cgroup() -> io::Result<[File; 2]> {
    Ok([File::open("/dev/null")?, File::options().write(true).open(Path::new(WORK).join("tasks"))?])
}

pub(super) fn fit(pids: u32) -> io::Result<()> {
    fs::write(Path::new(WORK).join("pids.max"), pids.to_string())
}

/// gVisor has no freezer. Parents are stopped first and continued last, so none finds its child stopped, and a process
/// that was stopped already stays so.
pub(super) fn hold(workers: &Workers) -> io::Result<()> {
    let mut stopped = match workers.replace_hold(None) {
        Some(Hold::Signals(earlier)) => earlier,
        _ => Vec::new(),
    };
    let (mut known, began): (HashSet<_>, _) = (stopped.iter().copied().collect(), Instant::now());
    let result = loop {
        let states = tree::descendants(Root::Shepherd(Pid::INIT)).into_iter().map(|pid| (pid, state(pid)));
        let awake: Vec<_> = states.filter(|(_, state)| !b"TtZX".contains(state)).collect();
        let is_blocked = |(pid, state): &(Pid, u8)| *state == b'D' && known.contains(pid);
        if awake.is_empty() || (began.elapsed() > BLOCK_PATIENCE && awake.iter().all(is_blocked)) {
            break Ok(());
        } else if began.elapsed() > STOP_PATIENCE {
            break Err(io::Error::other("a process does not stay stopped"));
        }
        let awake = awake.into_iter().map(|(pid, _)| pid);
        stopped.extend(awake.clone().filter(|pid| known.insert(*pid)));
        tree::send(awake, Signal::STOP);
        rustix::thread::sched_yield();
    };
    workers.replace_hold(Some(Hold::Signals(stopped)));
    result
}

/// A group goes on all at once, since gVisor hangs up on an orphaned one whenever a member is reaped while another is stopped.
pub(super) fn release(workers: &Workers) {
    let Some(Hold::Signals(stopped)) = workers.replace_hold(None) else { return };
    let group_of = |pid: Pid| rustix::process::getpgid(Some(pid)).ok().filter(|group| !group.is_init());
    let held: HashSet<_> = stopped.iter().copied().collect();
    let others = tree::descendants(Root::Shepherd(Pid::INIT)).into_iter().filter(|pid| !held.contains(pid));
    let mixed: HashSet<_> = others.filter(|pid| state(*pid) == b'T').filter_map(group_of).collect();
    let mut steps: Vec<_> =
        stopped.into_iter().map(|pid| (pid, group_of(pid).filter(|it| !mixed.contains(it)))).collect();
    let mut seen = HashSet::new();
    steps.retain(|(_, group)| group.is_none_or(|group| seen.insert(group)));
    for (pid, group) in steps.into_iter().rev() {
        // It fails only for those that have ended.
        _ = match group {
            Some(group) => rustix::process::kill_process_group(group, Signal::CONT),
            None => rustix::process::kill_process(pid, Signal::CONT),
        };
    }
}

/// Its letter, as `ps` shows it.
fn state(pid: Pid) -> u8 {
    let stat = fs::read(format!("/proc/{}/stat", pid.as_raw_pid())).unwrap_or_default();
    *stat.rsplit(|byte| *byte == b')').next().and_then(|rest| rest.get(1)).unwrap_or(&b'X')
}
