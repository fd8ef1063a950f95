//! A sandbox's cgroups, on v1 and on v2.
//!
//! ```text
//! hibernal-<owner>/<name>/     the root of the sandbox's cgroup namespace; its share of the CPUs
//!                   guest/     PID 1, with memory and pids that the workload cannot take
//!                   work/      every other process: the sandbox's limits, and what a pause freezes
//!                   work/main/ with Docker, where commands start; the sandbox makes its own cgroups beside it
//! ```

mod control;
mod freezer;
mod hierarchies;
mod probe;
mod whole;

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use rustix::process::{Pid, Signal};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

use self::control::{field, read, remove_all, walk, write};
use self::hierarchies::enable_controllers;
pub(crate) use self::hierarchies::{Hierarchies, MOUNTS};
pub(crate) use self::probe::Probe;
pub(crate) use self::whole::take_own_as_root;
use super::user_namespace::ROOT_ID;
use crate::Limits;

const GUEST: &str = "guest";
const WORK: &str = "work";
const MAIN: &str = "work/main";
/// The most that Docker can have on v2.
const MOST_DELEGATED: u32 = 1024;
/// Above what the guest's bounded buffers add up to.
const GUEST_MEMORY: u64 = 512 << 20;
/// What is left for the guest when the workload is at its limit.
const GUEST_MARGIN: u64 = 64 << 20;
const GUEST_PIDS: u32 = 1024;

/// How the launcher joins a sandbox's cgroup in one hierarchy, and where the sandbox sees it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct View {
    pub(crate) directory: PathBuf,
    pub(crate) mount_point: PathBuf,
    pub(crate) join_root: PathBuf,
    pub(crate) join_guest: PathBuf,
}

/// All methods block.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Cgroup {
    hierarchies: Arc<Hierarchies>,
    name: String,
}

impl Cgroup {
    pub(crate) fn new(hierarchies: &Arc<Hierarchies>, name: &str) -> Self {
        Self { hierarchies: hierarchies.clone(), name: name.into() }
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn is_v2(&self) -> bool {
        self.hierarchies.v2
    }

    /// The top directory in the hierarchy that can freeze.
    pub(crate) fn freezer(&self) -> PathBuf {
        self.hierarchies.directory("freezer").join(&self.name)
    }

    /// Waits for whoever holds it.
    pub(crate) fn lock(&self) -> io::Result<File> {
        File::open(self.freezer()).and_then(|directory| directory.lock().map(|()| directory))
    }

    fn directories(&self) -> impl Iterator<Item = PathBuf> {
        self.hierarchies.directories().map(|directory| directory.join(&self.name))
    }

    fn pick<T>(&self, v1: T, v2: T) -> T {
        if self.hierarchies.v2 { v2 } else { v1 }
    }

    /// A control file, by its names on v1 and v2. The v1 name starts with its controller.
    fn file(&self, part: &str, v1: &str, v2: &str) -> PathBuf {
        let controller = v1.split('.').next().unwrap_or(v1);
        self.hierarchies.directory(controller).join(&self.name).join(part).join(self.pick(v1, v2))
    }

    pub(crate) fn views(&self) -> Vec<View> {
        let join = self.pick("tasks", "cgroup.procs");
        let view = |(directory, mount): (PathBuf, &PathBuf)| View {
            join_root: directory.join(join),
            join_guest: directory.join(GUEST).join(join),
            mount_point: mount.clone(),
            directory,
        };
        self.directories().zip(&self.hierarchies.mounts).map(view).collect()
    }

    pub(crate) fn create(&self) -> Result<()> {
        for directory in self.directories() {
            [directory.clone(), directory.join(GUEST), directory.join(WORK)]
                .iter()
                .try_for_each(fs::create_dir)?;
        }
        Ok(())
    }

    /// The rest of the set-up. v2 allows it only once the guest has passed through the top directory.
    pub(crate) fn finish(&self) -> Result<()> {
        if self.hierarchies.v2 {
            let top = self.hierarchies.directory("").join(&self.name);
            enable_controllers(&top)?;
            // Cloning into `work` takes these two. No process can enter `guest`, whose file stays the host's.
            for directory in [top.join(WORK), top] {
                std::os::unix::fs::chown(directory.join("cgroup.procs"), Some(ROOT_ID), None)?;
            }
        }
        write(self.file(GUEST, "memory.limit_in_bytes", "memory.max"), GUEST_MEMORY)?;
        write(self.file(GUEST, "pids.max", "pids.max"), GUEST_PIDS)
    }

    /// Lets the sandbox's root make cgroups below `work`. The limits stay in files that are the host's.
    pub(crate) fn delegate(&self) -> Result<()> {
        for top in self.directories() {
            fs::create_dir(top.join(MAIN))?;
            let own = [top.join(WORK), top.join(MAIN).join("cgroup.procs")];
            own.iter().try_for_each(|path| std::os::unix::fs::chown(path, Some(ROOT_ID), Some(ROOT_ID)))?;
            if self.hierarchies.v2 {
                enable_controllers(&top.join(WORK))?;
                write(top.join(WORK).join("cgroup.max.descendants"), MOST_DELEGATED)?;
            }
        }
        Ok(())
    }

    pub(crate) fn is_delegated(&self) -> bool {
        self.freezer().join(MAIN).exists()
    }

    /// Moves this process into `work`, for a program that is no sandbox.
    pub(crate) fn join(&self) -> Result<()> {
        self.directories().try_for_each(|top| write(top.join(WORK).join("cgroup.procs"), 0))
    }

    /// Moves this process beside a jail, where it takes none of that one's memory.
    pub(crate) fn join_as_visitor(&self) -> Result<()> {
        self.directories().try_for_each(|top| write(top.join(GUEST).join("cgroup.procs"), 0))
    }

    pub(crate) fn kill_visitors(&self) {
        // It fails only for a process that has ended.
        self.processes(GUEST)
            .into_iter()
            .for_each(|pid| _ = rustix::process::kill_process(pid, Signal::KILL));
    }

    pub(crate) fn limit_memory(&self, bytes: u64) -> Result<()> {
        write(self.file(WORK, "memory.limit_in_bytes", "memory.max"), bytes)
    }

    /// Moves this process, which has one thread, into `work` and a cgroup namespace like a sandbox's.
    pub(crate) fn enter_for_restore(&self) -> Result<()> {
        let door = self.pick("tasks", "cgroup.procs");
        let join =
            |part| self.directories().try_for_each(|directory| write(directory.join(part).join(door), 0));
        // With v2's nsdelegate, the top directory cannot be set up from inside its own namespace.
        let outside = File::open("/proc/self/ns/cgroup")?;
        join("")?;
        // SAFETY: only unsharing the descriptor table could invalidate anything.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWCGROUP) }?;
        let inside = File::open("/proc/self/ns/cgroup")?;
        rustix::thread::move_into_link_name_space(outside.as_fd(), None)?;
        join(WORK).and_then(|()| self.finish())?;
        Ok(rustix::thread::move_into_link_name_space(inside.as_fd(), None)?)
    }

    /// Moves a restored guest out of `work`, if it is still there.
    pub(crate) fn house_guest(&self, pid: Pid) -> Result<()> {
        if self.processes(GUEST).contains(&pid) {
            return Ok(());
        }
        // The freezer comes last, so that a move that is cut short is seen to be incomplete.
        let directories: Vec<_> = self.directories().collect();
        directories
            .iter()
            .rev()
            .try_for_each(|top| write(top.join(GUEST).join("cgroup.procs"), pid.as_raw_pid()))
    }

    pub(crate) fn set_limits(&self, limits: Limits, cpus: &[u32]) -> Result<()> {
        let swap = self.file(WORK, "memory.memsw.limit_in_bytes", "memory.swap.max");
        let swap = swap.exists().then_some(swap);
        // v1 limits memory and swap together, and refuses any order of writes that puts that below memory.
        swap.iter().try_for_each(|file| write(file, self.pick("-1", "0")))?;
        self.limit_memory(limits.memory_bytes)?;
        swap.iter().try_for_each(|file| write(file, self.pick(limits.memory_bytes, 0)))?;
        // Older runtimes size their heaps from the top directory alone.
        write(self.file("", "memory.limit_in_bytes", "memory.max"), limits.memory_bytes + GUEST_MARGIN)?;

        write(self.file(WORK, "pids.max", "pids.max"), limits.pids)?;
        let weight = self.pick(limits.cpus.min(256) * 1024, limits.cpus.min(256) * 39);
        write(self.file("", "cpu.shares", "cpu.weight"), weight)?;
        self.set_cpus(&cpus.iter().map(u32::to_string).collect::<Vec<_>>().join(","))
    }

    fn set_cpus(&self, list: &str) -> Result<()> {
        let own = self.file(WORK, "cpuset.cpus", "cpuset.cpus");
        // On v1 no set may ever exceed its parent's, so all are widened from the top, and narrowed from the bottom.
        if !self.hierarchies.v2 && self.is_delegated() {
            let both = format!("{},{list}", read(&own)?.trim());
            write(&own, &both)?;
            let set = |directory: &Path, list: &str| write(directory.join("cpuset.cpus"), list);
            walk(&own.with_file_name(""), |below| set(below, &both), |below| set(below, list))?;
        }
        write(own, list)
    }

    /// The file that counts out-of-memory kills, and then the way into `work`.
    pub(crate) fn descriptors_for_guest(&self) -> io::Result<Vec<File>> {
        let part = if self.is_delegated() { MAIN } else { WORK };
        let doors = self.directories().map(|directory| match self.hierarchies.v2 {
            true => File::open(directory.join(part)),
            false => File::options().write(true).open(directory.join(part).join("tasks")),
        });
        [File::open(self.file(self.counting_part(), "memory.oom_control", "memory.events"))]
            .into_iter()
            .chain(doors)
            .collect()
    }

    /// What the kernel cannot reclaim, and the cache.
    pub(crate) fn memory(&self) -> Result<(u64, u64)> {
        let memory = read(self.file(WORK, "memory.stat", "memory.stat"))?;
        // Shared memory is counted as cache, but with no swap it cannot be reclaimed.
        let shared = field(&memory, self.pick("total_shmem", "shmem"))?;
        let cache = field(&memory, self.pick("total_cache", "file"))?.saturating_sub(shared);
        Ok((field(&memory, self.pick("total_rss", "anon"))? + shared, cache))
    }

    pub(crate) fn oom_kills(&self) -> Result<u64> {
        field(&read(self.file(self.counting_part(), "memory.oom_control", "memory.events"))?, "oom_kill")
    }

    /// v1 counts a kill only in the cgroup of its victim.
    fn counting_part(&self) -> &'static str {
        if !self.hierarchies.v2 && self.is_delegated() { MAIN } else { WORK }
    }

    fn processes(&self, part: &str) -> Vec<Pid> {
        control::processes(&self.freezer().join(part))
    }

    /// The guest, and any of its workers that is passing through.
    pub(crate) fn beside_guest(&self) -> Vec<Pid> {
        self.processes(GUEST)
    }

    pub(crate) fn workload(&self) -> Vec<Pid> {
        let mut all = self.processes(WORK);
        let add = |below: &Path| {
            all.extend(control::processes(below));
            Ok(())
        };
        // It fails only for a cgroup that has gone.
        drop(walk(&self.freezer().join(WORK), add, |_| Ok(())));
        all
    }

    /// The guest's pid on the host, if it is alive. Its workers pass through the same cgroup.
    pub(crate) fn guest(&self) -> Option<Pid> {
        [GUEST, WORK].into_iter().flat_map(|part| self.processes(part)).find(|pid| {
            let status = read(format!("/proc/{}/status", pid.as_raw_pid())).unwrap_or_default();
            // One that is ending has given up its memory, but waits for a workload that may be frozen.
            status.contains("\nVmSize:")
                && status.lines().any(|line| line.starts_with("NSpid:") && line.ends_with("\t1"))
        })
    }

    pub(crate) fn destroy(&self) -> Result<()> {
        self.kill()?;
        for directory in self.directories() {
            remove_all(&directory)?;
        }
        Ok(())
    }
}
