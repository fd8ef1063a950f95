//! Forks of the guest that run inside the workload's cgroup.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use hibernal_protocol::{Failure, FailureKind, Reply, frame};
use rustix::process::{Pid, Signal, WaitOptions};
use tokio::sync::watch;

const CLONE_INTO_CGROUP: u64 = 1 << 33;
const CHILD_STACK: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Workers {
    /// Present exactly while a server is connected.
    cgroup: RefCell<Option<Cgroup>>,
    /// Present while the guest itself keeps the workload from running.
    hold: RefCell<Option<Hold>>,
    /// Whether a server is connected and there is no hold.
    is_attended: watch::Sender<bool>,
    unreaped: RefCell<HashSet<Pid>>,
}

pub(crate) enum Hold {
    Freezer,
    /// With the processes that were stopped for it, parents first.
    Signals(Vec<Pid>),
}

/// The workload's cgroup, as descriptors that the server lends for the length of a connection. They are
/// the only way into it, and CRIU cannot dump a process that holds them.
struct Cgroup {
    /// A file with an `oom_kill N` line.
    memory_events: File,
    door: Door,
}

/// Both ways in avoid the global lock that makes an ordinary move between cgroups take milliseconds.
enum Door {
    /// cgroup v1: a `tasks` file for each hierarchy, to which the worker writes `0`.
    Tasks(Vec<File>),
    /// cgroup v2: the directory, into which the worker is cloned.
    Directory(File),
}

/// Returns the cgroup's descriptors when dropped.
pub(crate) struct Loan<'a>(&'a Workers);

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.0.cgroup.take();
        self.0.note_attendance();
    }
}

pub(crate) struct Worker {
    pub(crate) pid: Pid,
    pub(crate) socket: tokio::net::UnixStream,
    pub(crate) kill_on_drop: bool,
    workers: Rc<Workers>,
}

impl Worker {
    /// False once the pid may belong to another process.
    pub(crate) fn is_unreaped(&self) -> bool {
        self.workers.unreaped.borrow().contains(&self.pid)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.kill_on_drop && self.is_unreaped() {
            let _ = rustix::process::kill_process(self.pid, Signal::KILL);
        }
    }
}

impl Workers {
    pub(crate) fn borrow_cgroup(&self, descriptors: Vec<OwnedFd>) -> io::Result<Loan<'_>> {
        let mut files = descriptors.into_iter().map(File::from);
        let (Some(memory_events), Some(first)) = (files.next(), files.next()) else {
            return Err(io::Error::other("the server sent too few descriptors"));
        };
        let door = match first.metadata()?.is_dir() {
            true => Door::Directory(first),
            false => Door::Tasks(files.chain([first]).collect()),
        };
        self.cgroup.replace(Some(Cgroup { memory_events, door }));
        self.note_attendance();
        Ok(Loan(self))
    }

    /// Returns the hold that there was.
    pub(crate) fn replace_hold(&self, hold: Option<Hold>) -> Option<Hold> {
        let before = self.hold.replace(hold);
        self.note_attendance();
        before
    }

    fn note_attendance(&self) {
        self.is_attended.send_replace(self.cgroup.borrow().is_some() && self.hold.borrow().is_none());
    }

    /// Waits until the workload may run and a server is connected, or until that is no longer so.
    pub(crate) async fn until_attended(&self, attended: bool) {
        drop(self.is_attended.subscribe().wait_for(|now| *now == attended).await);
    }

    /// How many of the workload's processes the kernel has killed for lack of memory.
    pub(crate) fn oom_kills(&self) -> Option<u64> {
        let mut text = [0; 256];
        let length = self.cgroup.borrow().as_ref()?.memory_events.read_at(&mut text, 0).ok()?;
        let mut lines = str::from_utf8(&text[..length]).ok()?.lines();
        lines.find_map(|line| line.strip_prefix("oom_kill "))?.parse().ok()
    }

    pub(crate) fn reaped(&self, pid: Pid) {
        self.unreaped.borrow_mut().remove(&pid);
    }

    /// Runs `job` in a new process that holds only its socket, the standard streams and `keep`. A failure
    /// of the job is sent as its last frame. The job may block, and must not touch the async runtime.
    pub(crate) fn spawn(
        self: &Rc<Self>,
        keep: &[RawFd],
        job: impl FnOnce(&UnixStream) -> Reply<()>,
    ) -> Reply<Worker> {
        let cgroup = self.cgroup.borrow();
        let door = &cgroup.as_ref().ok_or_else(|| io::Error::other("the server has hung up"))?.door;
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let socket = tokio::net::UnixStream::from_std(ours)?;
        let Some(pid) = fork(door).map_err(fork_failure)? else {
            if let Some(Hold::Signals(_)) = *self.hold.borrow() {
                _ = rustix::process::kill_process(rustix::process::getpid(), Signal::STOP);
            }
            let keep = [keep, &[theirs.as_raw_fd()]].concat();
            if let Err(failure) = settle(door, keep).map_err(Failure::from).and_then(|()| job(&theirs)) {
                drop(frame::blocking::send(&theirs, &Reply::<()>::Err(failure)));
            }
            exit(0)
        };
        self.unreaped.borrow_mut().insert(pid);
        if let Some(Hold::Signals(stopped)) = &mut *self.hold.borrow_mut() {
            // It stops itself, and has to have done so before it can be continued.
            _ = rustix::process::waitpid(Some(pid), WaitOptions::UNTRACED);
            stopped.push(pid);
        }
        Ok(Worker { pid, socket, kill_on_drop: true, workers: self.clone() })
    }
}

pub(crate) fn fork_failure(error: io::Error) -> Failure {
    let message = format!("cannot start a process, as the sandbox has reached a limit: {error}");
    Failure::new(FailureKind::Exhausted, message)
}

/// Ends a forked process without running anything that belongs to the guest.
fn exit(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}

/// Runs `child`, which ends in `exec` or returns an exit code, in a process that borrows this one's memory
/// until then. That spares each command a copy of the page tables, and their teardown.
pub(crate) fn spawn_until_exec(mut child: &mut dyn FnMut() -> i32) -> io::Result<Pid> {
    extern "C" fn enter(child: *mut libc::c_void) -> libc::c_int {
        // SAFETY: this is the pointer passed below, whose owner is suspended.
        exit(unsafe { (*child.cast::<&mut dyn FnMut() -> i32>())() })
    }
    let mut stack = Vec::<u128>::with_capacity(CHILD_STACK / size_of::<u128>());
    let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    // SAFETY: the child has a stack of its own, and this process's one thread waits while they share memory.
    let pid = unsafe { libc::clone(enter, top.cast(), flags, std::ptr::from_mut(&mut child).cast()) };
    forked(pid.into())?.ok_or_else(io::Error::last_os_error)
}

/// Has that many processes exist at once, as far as it can, and waits for their end.
pub(crate) fn rehearse(count: usize) {
    match (count > 0).then(plain_fork) {
        Some(Ok(None)) => {
            rehearse(count - 1);
            exit(0)
        }
        Some(Ok(child)) => _ = rustix::process::waitpid(child, WaitOptions::empty()),
        Some(Err(_)) | None => {}
    }
}

fn plain_fork() -> io::Result<Option<Pid>> {
    // SAFETY: the guest has one thread, so the child inherits no held lock.
    forked(unsafe { libc::fork() }.into())
}

/// Returns `None` in the child.
fn fork(door: &Door) -> io::Result<Option<Pid>> {
    let Door::Directory(directory) = door else { return plain_fork() };
    // `struct clone_args`: the flags come first, the exit signal fifth and the cgroup last.
    let arguments =
        [CLONE_INTO_CGROUP, 0, 0, 0, libc::SIGCHLD as u64, 0, 0, 0, 0, 0, directory.as_raw_fd() as u64];
    // SAFETY: with no stack and no shared memory this is a fork, safe for the same reason.
    forked(unsafe { libc::syscall(libc::SYS_clone3, arguments.as_ptr(), size_of_val(&arguments)) })
}

fn forked(result: libc::c_long) -> io::Result<Option<Pid>> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(Pid::from_raw(result as i32)) }
}

/// Turns a fresh fork into a worker.
fn settle(door: &Door, mut keep: Vec<RawFd>) -> io::Result<()> {
    if let Door::Tasks(files) = door {
        files.iter().try_for_each(|mut file| file.write_all(b"0"))?;
    }
    // SAFETY: this removes the guest's handler, which would write to a descriptor that is closed below.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    keep.sort_unstable();
    let mut first = 3;
    for kept in keep.into_iter().chain([RawFd::MAX]) {
        // SAFETY: the owners of these descriptors are never used or dropped, as a worker ends in `exit`.
        if first < kept && unsafe { libc::syscall(libc::SYS_close_range, first, kept - 1, 0) } < 0 {
            return Err(io::Error::last_os_error());
        }
        first = kept.saturating_add(1);
    }
    Ok(())
}
