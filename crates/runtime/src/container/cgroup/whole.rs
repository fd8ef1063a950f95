//! All of one server's cgroups at once. A sandbox's own switch keeps its position meanwhile.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::process::Signal;
use rustix::thread::UnshareFlags;

use super::Hierarchies;
use super::control::{processes, walk, write};
use super::hierarchies::MOUNTS;

impl Hierarchies {
    /// It does not wait, and on v1 can miss a process unless it is called again.
    pub(crate) fn switch_all(&self, frozen: bool) -> Result<()> {
        let (file, state) = match (self.v2, frozen) {
            (true, _) => ("cgroup.freeze", if frozen { "1" } else { "0" }),
            (false, _) => ("freezer.state", if frozen { "FROZEN" } else { "THAWED" }),
        };
        let top = self.directory("freezer");
        if top.exists() { write(top.join(file), state) } else { Ok(()) }
    }

    /// On v1 a frozen process ends only once it is thawed, but it runs no more.
    pub(crate) fn kill_all(&self) -> Result<()> {
        let end = |cgroup: &Path| {
            // It fails only for a process that has ended.
            processes(cgroup)
                .into_iter()
                .for_each(|pid| _ = rustix::process::kill_process(pid, Signal::KILL));
            Ok(())
        };
        walk(&self.directory("freezer"), end, |_| Ok(()))
    }
}

/// For the first process of a container, while it has one thread. On v2 a privileged container sees all of the machine's
/// cgroups, and its sandboxes would be made outside its own. That one may hold no process, so this moves below it.
pub(crate) fn take_own_as_root() -> Result<()> {
    if !Hierarchies::find("")?.v2 {
        return Ok(());
    }
    // SAFETY: only unsharing the descriptor table could invalidate anything.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWCGROUP) }
        .context("the container must be privileged")?;
    rustix::mount::unmount(MOUNTS, UnmountFlags::DETACH)?;
    rustix::mount::mount(
        "cgroup2",
        MOUNTS,
        "cgroup2",
        MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC,
        None,
    )?;
    // Kubernetes has the kernel end all of a container's processes with any one, and that would be every sandbox.
    let together = Path::new(MOUNTS).join("memory.oom.group");
    if together.exists() {
        write(together, 0)?;
    }
    let below = Path::new(MOUNTS).join("server");
    fs::create_dir_all(&below)?;
    write(below.join("cgroup.procs"), 0)
}
