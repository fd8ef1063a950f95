//! The helper that makes a container and starts the guest in it.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use hibernal_protocol::{HOSTNAME, LISTENER_FD};
use rustix::fs::Mode;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Pid, PidfdFlags};
use rustix::thread::{CapabilitySet, ThreadNameSpaceType, UnshareFlags};
use serde::{Deserialize, Serialize};

use super::cgroup::View;
use super::mounts::{self, Mounts};
use super::{helper, seccomp, user_namespace};
use crate::Layers;

/// Docker's default set, and BLOCK_SUSPEND, which does nothing here and which the guest keeps to itself.
pub(crate) const CAPABILITIES: [CapabilitySet; 15] = [
    CapabilitySet::AUDIT_WRITE,
    CapabilitySet::BLOCK_SUSPEND,
    CapabilitySet::CHOWN,
    CapabilitySet::DAC_OVERRIDE,
    CapabilitySet::FOWNER,
    CapabilitySet::FSETID,
    CapabilitySet::KILL,
    CapabilitySet::MKNOD,
    CapabilitySet::NET_BIND_SERVICE,
    CapabilitySet::NET_RAW,
    CapabilitySet::SETFCAP,
    CapabilitySet::SETGID,
    CapabilitySet::SETPCAP,
    CapabilitySet::SETUID,
    CapabilitySet::SYS_CHROOT,
];

/// Each of these belongs to one of the sandbox's own namespaces.
const SYSCTLS: [(&str, u32); 4] = [
    // This is what forbids new namespaces: seccomp cannot see the flags of clone3, which the guest needs.
    ("user/max_user_namespaces", 0),
    ("user/max_inotify_instances", 128),
    ("user/max_inotify_watches", 131_072),
    ("net/ipv4/ip_unprivileged_port_start", 0),
];

#[derive(Serialize, Deserialize)]
pub(super) struct Spec {
    pub(super) layers: Layers,
    pub(super) mode: crate::Mode,
    pub(super) guest: PathBuf,
    pub(super) cgroups: Vec<View>,
    pub(super) owner: u32,
}

pub(super) fn guest_address() -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(hibernal_protocol::LISTENER_NAME)?)
}

/// Blocks until the guest's program has started, which closes the last copy of the helper's stderr.
pub(super) fn launch(spec: &Spec) -> Result<Pid> {
    let output = helper::command(helper::LAUNCH, spec)?.output()?;
    let pid = helper::answer(output).context("cannot start the sandbox")?;
    Pid::from_raw(pid.trim().parse()?).context("the launcher reported no process")
}

pub(super) fn run(spec: Spec) -> Result<()> {
    // Holding the number now keeps every later descriptor off it.
    let listener_slot = reserve_listener_slot()?;
    let mounts = Mounts::prepare(&spec)?;
    let open = |path: &PathBuf| File::options().write(true).open(path);
    let doors = spec.cgroups.iter().map(|view| Ok([open(&view.join_root)?, open(&view.join_guest)?]));
    let doors = doors.collect::<io::Result<Vec<_>>>().context("cannot open the cgroups")?;

    let namespaces =
        libc::CLONE_NEWPID | libc::CLONE_NEWNS | libc::CLONE_NEWNET | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS;
    match user_namespace::fork(spec.owner, namespaces)? {
        Some(pid) => Ok(writeln!(io::stdout(), "{}", pid.as_raw_pid())?),
        None => match become_guest(mounts, &doors, listener_slot, spec.mode == crate::Mode::Docker)? {},
    }
}

fn become_guest(
    mounts: Mounts,
    doors: &[[File; 2]],
    listener_slot: OwnedFd,
    is_docker: bool,
) -> Result<Infallible> {
    leave_server()?;
    join_cgroups(doors).context("cannot join the cgroups")?;
    mounts.enter().context("cannot set up the root filesystem")?;
    set_sysctls()?;
    mounts::seal_proc(is_docker).context("cannot protect /proc")?;
    rustix::system::sethostname(HOSTNAME.as_bytes())?;
    let _listener = listen(listener_slot).context("cannot make the guest's socket")?;
    if !is_docker {
        keep_capabilities(&CAPABILITIES).context("cannot drop capabilities")?;
    }
    seccomp::install(is_docker).context("cannot install the seccomp filter")?;

    let null = || File::options().read(true).write(true).open("/dev/null");
    let mut stderr = File::from(rustix::io::fcntl_dupfd_cloexec(io::stderr(), 0)?);
    let error = Command::new(mounts::GUEST).stdin(null()?).stdout(null()?).stderr(null()?).exec();
    writeln!(stderr, "cannot run the guest: {error}")?;
    Err(error.into())
}

/// Drops what a process has inherited from the server, other than descriptors.
pub(crate) fn leave_server() -> io::Result<()> {
    rustix::process::setsid()?;
    // A signal that the server ignores, as under nohup, would stay ignored in every command.
    // glibc's wrappers would refuse the two that its own posix_spawn leaves ignored.
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: the kernel's `struct sigaction` fits in these zeros, which mean the default action.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &[0u64; 4], 0usize, size_of::<u64>()) };
    }
    rustix::process::umask(Mode::from_raw_mode(0o022));
    Ok(())
}

fn set_sysctls() -> Result<()> {
    for (name, value) in SYSCTLS {
        fs::write(format!("/proc/sys/{name}"), value.to_string())
            .with_context(|| format!("cannot set {name}"))?;
    }
    fs::write("/proc/sys/net/ipv4/ping_group_range", format!("0 {}", user_namespace::ID_COUNT - 1))?;
    // Loopback keeps IPv6. On the link, which is made later, its chatter would count as activity.
    match fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1") {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

/// A helper for a restored container, whose new namespaces CRIU leaves at their defaults.
pub(super) fn set_sysctls_of(pid: i32) -> Result<()> {
    let process =
        rustix::process::pidfd_open(Pid::from_raw(pid).context("no process")?, PidfdFlags::empty())?;
    let namespaces = ThreadNameSpaceType::USER | ThreadNameSpaceType::NETWORK;
    rustix::thread::move_into_thread_name_spaces(process.as_fd(), namespaces)?;
    set_sysctls()
}

fn reserve_listener_slot() -> Result<OwnedFd> {
    // Whatever the server itself inherited must not reach a sandbox.
    // SAFETY: nothing in this new process owns a descriptor above the standard three.
    let closed = unsafe { libc::syscall(libc::SYS_close_range, LISTENER_FD, u32::MAX, 0) };
    // SAFETY: the number was closed just above.
    ensure!(closed == 0 && unsafe { libc::dup2(0, LISTENER_FD) } >= 0, io::Error::last_os_error());
    // SAFETY: it was opened just above, and has no other owner.
    Ok(unsafe { OwnedFd::from_raw_fd(LISTENER_FD) })
}

/// The cgroup namespace is rooted where the process is when it is made, and has to hold the workload too.
fn join_cgroups(doors: &[[File; 2]]) -> io::Result<()> {
    let join = |level: usize| doors.iter().try_for_each(|files| (&files[level]).write_all(b"0"));
    join(0)?;
    // SAFETY: only unsharing the descriptor table could invalidate anything.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWCGROUP) }?;
    join(1)
}

/// Bound here, so that the server can connect while the guest is still starting.
fn listen(mut slot: OwnedFd) -> io::Result<OwnedFd> {
    let socket =
        rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    rustix::net::bind(&socket, &guest_address()?)?;
    rustix::net::listen(&socket, 4096)?;
    rustix::io::dup2(socket, &mut slot)?;
    Ok(slot)
}

/// Root gets exactly the bounding set at `exec`.
pub(crate) fn keep_capabilities(kept: &[CapabilitySet]) -> io::Result<()> {
    let all = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    for capability in all.filter(|capability| !kept.contains(capability)) {
        match rustix::thread::remove_capability_from_bounding_set(capability) {
            // Past the last capability that this kernel has.
            Err(rustix::io::Errno::INVAL) => break,
            result => result?,
        }
    }
    Ok(())
}
