//! A sandbox's cgroups, on v1 and on v2.
//!
//! ```text
//! hibernal-<owner>/<name>/     the root of the sandbox's cgroup namespace; its share of the CPUs
//!                   guest/     PID 1, with memory and pids that the workload cannot take
//!                   work/      every other process: the sandbox's limits, and what a pause freezes
//! ```

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

use super::user_namespace::ROOT_ID;
use crate::{Limits, Usage};

const MOUNTS: &str = "/sys/fs/cgroup";
const V1_CONTROLLERS: [&str; 6] = ["freezer", "memory", "pids", "cpu", "cpuacct", "cpuset"];
const V2_CONTROLLERS: [&str; 4] = ["memory", "pids", "cpu", "cpuset"];
const GUEST: &str = "guest";
const WORK: &str = "work";
/// Above what the guest's bounded buffers add up to.
const GUEST_MEMORY: u64 = 512 << 20;
/// What is left for the guest when the workload is at its limit.
const GUEST_MARGIN: u64 = 64 << 20;
const GUEST_PIDS: u32 = 1024;
const PATIENCE: Duration = Duration::from_secs(20);

/// This server's directory in each hierarchy.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Hierarchies {
    owner: String,
    /// Without repeats, as controllers may be mounted together. The first can freeze.
    mounts: Vec<PathBuf>,
    v2: bool,
}

impl Hierarchies {
    pub(super) fn find(owner: &str) -> Result<Self> {
        let root = Path::new(MOUNTS);
        if let Ok(offered) = fs::read_to_string(root.join("cgroup.controllers")) {
            for controller in V2_CONTROLLERS {
                let present = offered.split_whitespace().any(|name| name == controller);
                ensure!(present, "cgroup v2 lacks the {controller} controller; enable it in the kernel");
            }
            return Ok(Self { owner: owner.into(), mounts: vec![root.into()], v2: true });
        }
        let mut mounts = Vec::new();
        for controller in V1_CONTROLLERS {
            let Some(mount) =
                root.join(controller).canonicalize().ok().filter(|at| at.join("tasks").exists())
            else {
                bail!("neither cgroup v2 nor the v1 {controller} controller is mounted under {MOUNTS}");
            };
            if !mounts.contains(&mount) {
                mounts.push(mount);
            }
        }
        Ok(Self { owner: owner.into(), mounts, v2: false })
    }

    pub(super) fn is_v2(&self) -> bool {
        self.v2
    }

    fn directories(&self) -> impl Iterator<Item = PathBuf> {
        self.mounts.iter().map(|mount| mount.join(&self.owner))
    }

    fn directory(&self, controller: &str) -> PathBuf {
        Path::new(MOUNTS).join(if self.v2 { "" } else { controller }).join(&self.owner)
    }

    pub(super) fn prepare(&self) -> Result<()> {
        for directory in self.directories() {
            fs::create_dir_all(&directory).with_context(|| format!("cannot make {}", directory.display()))?;
        }
        let ours = self.directory("cpuset");
        if self.v2 {
            return enable_controllers(Path::new(MOUNTS)).and_then(|()| enable_controllers(&ours));
        }
        // A v1 cpuset starts with no CPUs and no memory nodes, unless its parent passes its own on.
        for file in ["cpuset.cpus", "cpuset.mems"] {
            write(ours.join(file), read(ours.join("..").join(file))?)?;
        }
        write(ours.join("cgroup.clone_children"), 1)
    }

    pub(super) fn cpus(&self) -> Result<Vec<u32>> {
        let file = if self.v2 { "cpuset.cpus.effective" } else { "cpuset.effective_cpus" };
        super::cpus::parse_list(&read(self.directory("cpuset").join(file))?)
    }

    pub(super) fn children(&self) -> Result<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        for directory in self.directories() {
            for entry in fs::read_dir(directory)? {
                let entry = entry?;
                if entry.file_type()?.is_dir() {
                    names.insert(entry.file_name().to_string_lossy().into_owned());
                }
            }
        }
        Ok(names)
    }

    pub(super) fn remove(&self) -> Result<()> {
        self.directories().try_for_each(|directory| remove(&directory))
    }
}

/// How the launcher joins a sandbox's cgroup in one hierarchy, and where the sandbox sees it.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct View {
    pub(super) directory: PathBuf,
    pub(super) mount_point: PathBuf,
    pub(super) join_root: PathBuf,
    pub(super) join_guest: PathBuf,
}

/// All methods block.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Cgroup {
    hierarchies: Arc<Hierarchies>,
    name: String,
}

impl Cgroup {
    pub(super) fn new(hierarchies: &Arc<Hierarchies>, name: &str) -> Self {
        Self { hierarchies: hierarchies.clone(), name: name.into() }
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    /// The top directory in the hierarchy that can freeze.
    pub(super) fn freezer(&self) -> PathBuf {
        self.hierarchies.directory("freezer").join(&self.name)
    }

    /// Waits for whoever holds it.
    pub(super) fn lock(&self) -> io::Result<File> {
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

    pub(super) fn views(&self) -> Vec<View> {
        let join = self.pick("tasks", "cgroup.procs");
        let view = |(directory, mount): (PathBuf, &PathBuf)| View {
            join_root: directory.join(join),
            join_guest: directory.join(GUEST).join(join),
            mount_point: mount.clone(),
            directory,
        };
        self.directories().zip(&self.hierarchies.mounts).map(view).collect()
    }

    pub(super) fn create(&self) -> Result<()> {
        for directory in self.directories() {
            [directory.clone(), directory.join(GUEST), directory.join(WORK)]
                .iter()
                .try_for_each(fs::create_dir)?;
        }
        Ok(())
    }

    /// The rest of the set-up. v2 allows it only once the guest has passed through the top directory.
    pub(super) fn finish(&self) -> Result<()> {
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

    /// Moves this process, which has one thread, into `work` and a cgroup namespace like a sandbox's.
    pub(super) fn enter_for_restore(&self) -> Result<()> {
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
    pub(super) fn house_guest(&self, pid: Pid) -> Result<()> {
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

    pub(super) fn set_limits(&self, limits: Limits, cpus: &[u32]) -> Result<()> {
        let memory = self.file(WORK, "memory.limit_in_bytes", "memory.max");
        let swap = self.file(WORK, "memory.memsw.limit_in_bytes", "memory.swap.max");
        let swap = swap.exists().then_some(swap);
        // v1 limits memory and swap together, and refuses any order of writes that puts that below memory.
        swap.iter().try_for_each(|file| write(file, self.pick("-1", "0")))?;
        write(memory, limits.memory_bytes)?;
        swap.iter().try_for_each(|file| write(file, self.pick(limits.memory_bytes, 0)))?;
        // Older runtimes size their heaps from the top directory alone.
        write(self.file("", "memory.limit_in_bytes", "memory.max"), limits.memory_bytes + GUEST_MARGIN)?;

        write(self.file(WORK, "pids.max", "pids.max"), limits.pids)?;
        let weight = self.pick(limits.cpus.min(256) * 1024, limits.cpus.min(256) * 39);
        write(self.file("", "cpu.shares", "cpu.weight"), weight)?;
        let cpus: Vec<_> = cpus.iter().map(u32::to_string).collect();
        write(self.file(WORK, "cpuset.cpus", "cpuset.cpus"), cpus.join(","))
    }

    /// The file that counts out-of-memory kills, and then the way into `work`.
    pub(super) fn descriptors_for_guest(&self) -> io::Result<Vec<File>> {
        let doors = self.directories().map(|directory| match self.hierarchies.v2 {
            true => File::open(directory.join(WORK)),
            false => File::options().write(true).open(directory.join(WORK).join("tasks")),
        });
        [File::open(self.file(WORK, "memory.oom_control", "memory.events"))]
            .into_iter()
            .chain(doors)
            .collect()
    }

    fn switch(&self, part: &str, frozen: bool) -> Result<()> {
        let state = if frozen { self.pick("FROZEN", "1") } else { self.pick("THAWED", "0") };
        write(self.file(part, "freezer.state", "cgroup.freeze"), state)
    }

    fn freeze_part(&self, part: &str) -> Result<()> {
        let frozen = wait_until("the workload to freeze", || {
            // v1 has no event for this, and can miss a process unless asked again.
            self.switch(part, true)?;
            let state = read(self.file(part, "freezer.state", "cgroup.events"))?;
            Ok(state.lines().any(|line| line == self.pick("FROZEN", "frozen 1")))
        });
        frozen.or_else(|error| self.switch(part, false).and(Err(error)))
    }

    pub(super) fn freeze(&self) -> Result<()> {
        self.freeze_part(WORK)
    }

    pub(super) fn thaw(&self) -> Result<()> {
        self.switch(WORK, false)
    }

    /// Freezes the guest too, and leaves the one switch at the top, which is all that CRIU can work.
    pub(super) fn freeze_guest(&self) -> Result<()> {
        self.freeze_part("").and_then(|()| self.thaw())
    }

    /// Undoes `freeze_guest`, if it is in effect.
    pub(super) fn thaw_guest(&self) -> Result<()> {
        match read(self.file("", "freezer.self_freezing", "cgroup.freeze"))?.trim() {
            "0" => Ok(()),
            _ => self.switch(WORK, true).and_then(|()| self.switch("", false)),
        }
    }

    pub(super) fn usage(&self) -> Result<Usage> {
        let cpu = read(self.file(WORK, "cpuacct.usage", "cpu.stat"))?;
        let memory = read(self.file(WORK, "memory.stat", "memory.stat"))?;
        let cpu_time = match self.hierarchies.v2 {
            true => Duration::from_micros(field(&cpu, "usage_usec")?),
            false => Duration::from_nanos(cpu.trim().parse()?),
        };
        // Shared memory is counted as cache, but with no swap it cannot be reclaimed.
        let shared = field(&memory, "shmem")?;
        Ok(Usage {
            cpu_time,
            memory_bytes: field(&memory, self.pick("rss", "anon"))? + shared,
            cache_bytes: field(&memory, self.pick("cache", "file"))?.saturating_sub(shared),
            network_bytes: 0,
        })
    }

    fn processes(&self, part: &str) -> Vec<Pid> {
        let list = self.directories().next().and_then(|top| read(top.join(part).join("cgroup.procs")).ok());
        list.unwrap_or_default().lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
    }

    pub(super) fn workload(&self) -> Vec<Pid> {
        self.processes(WORK)
    }

    /// Ends one child of the guest while the rest of the workload stays frozen, and waits until it is reaped.
    pub(super) fn kill_frozen(&self, pid: Pid) -> Result<()> {
        rustix::process::kill_process(pid, Signal::KILL)?;
        // On v1 it cannot even die where it is. On v2 it may be gone already.
        drop(write(self.freezer().join(GUEST).join("cgroup.procs"), pid.as_raw_pid()));
        wait_until("a process to end", || Ok(rustix::process::test_kill_process(pid).is_err()))
    }

    /// The guest's pid on the host, if it is alive. Its workers pass through the same cgroup.
    pub(super) fn guest(&self) -> Option<Pid> {
        [GUEST, WORK].into_iter().flat_map(|part| self.processes(part)).find(|pid| {
            let status = read(format!("/proc/{}/status", pid.as_raw_pid())).unwrap_or_default();
            // One that is ending has given up its memory, but waits for a workload that may be frozen.
            status.contains("\nVmSize:")
                && status.lines().any(|line| line.starts_with("NSpid:") && line.ends_with("\t1"))
        })
    }

    /// Kills before it thaws, so that a frozen workload never runs again.
    pub(super) fn kill(&self) -> Result<()> {
        for pid in [GUEST, WORK, ""].into_iter().flat_map(|part| self.processes(part)) {
            // It fails only for a process that has ended.
            let _ = rustix::process::kill_process(pid, Signal::KILL);
        }
        let exists = |part: &&str| self.file(part, "freezer.state", "cgroup.freeze").exists();
        ["", WORK].into_iter().filter(exists).try_for_each(|part| self.switch(part, false))
    }

    pub(super) fn destroy(&self) -> Result<()> {
        self.kill()?;
        for directory in self.directories() {
            [directory.join(WORK), directory.join(GUEST), directory]
                .iter()
                .try_for_each(|part| remove(part))?;
        }
        Ok(())
    }
}

fn enable_controllers(directory: &Path) -> Result<()> {
    write(directory.join("cgroup.subtree_control"), V2_CONTROLLERS.map(|name| format!("+{name}")).join(" "))
}

/// A cgroup stays busy for a moment after its last process has ended.
fn remove(directory: &Path) -> Result<()> {
    wait_until(format_args!("{} to empty", directory.display()), || match fs::remove_dir(directory) {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => Ok(false),
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(true),
    })
}

fn wait_until(what: impl Display, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    while !done()? {
        ensure!(began.elapsed() < PATIENCE, "waited {} s in vain for {what}", PATIENCE.as_secs());
        std::thread::sleep((began.elapsed() / 4).min(Duration::from_millis(20)));
    }
    Ok(())
}

fn field(table: &str, name: &str) -> Result<u64> {
    let value = table.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    Ok(value.with_context(|| format!("the cgroup reports no {name}"))?.parse()?)
}

fn read(path: impl AsRef<Path>) -> Result<String> {
    fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.as_ref().display()))
}

fn write(path: impl AsRef<Path>, value: impl Display) -> Result<()> {
    let (path, value) = (path.as_ref(), value.to_string());
    let written =
        File::options().write(true).open(path).and_then(|mut file| file.write_all(value.as_bytes()));
    written.with_context(|| format!("cannot write {value:?} to {}", path.display()))
}
