//! The user namespace that turns a sandbox's root into nobody in particular.

use std::fs;
use std::io::{self, Read, Write};

use anyhow::{Context, Result, ensure};
use rustix::process::{Gid, Pid, Uid};
use rustix::thread::{self, CapabilitiesSecureBits};

/// What root in a sandbox is on the host. It is the same on every machine, so that disks can move, and lies
/// above the ranges that `useradd` and systemd hand out.
pub const ROOT_ID: u32 = 0x7000_0000;
pub const ID_COUNT: u32 = 1 << 24;

/// The kernel charges inotify instances, pending signals and the like to the user who made a namespace as
/// well. If that were root, sandboxes would share root's allowance; so each has an owner of its own.
pub(crate) fn owner_for(name: &str) -> u32 {
    let [a, b, c, ..] = *blake3::hash(name.as_bytes()).as_bytes();
    ROOT_ID + ID_COUNT + u32::from_be_bytes([0, a, b, c])
}

pub fn check_user_namespaces() -> Result<()> {
    let limit = fs::read_to_string("/proc/sys/user/max_user_namespaces").context("this kernel has none")?;
    ensure!(limit.trim() != "0", "they are switched off; run \"sysctl user.max_user_namespaces=65536\"");
    let map = fs::read_to_string("/proc/self/uid_map")?;
    ensure!(map.split_whitespace().eq(["0", "0", "4294967295"]), "the server itself must not run inside one");
    Ok(())
}

/// Forks into a new user namespace, and the other new namespaces in `flags`. In the child, which is root
/// there, it returns `None`. The caller must have a single thread.
pub(crate) fn fork(owner: u32, flags: libc::c_int) -> Result<Option<Pid>> {
    let (mut mapped, mut tell_mapped) = io::pipe()?;
    thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
    thread::set_thread_res_uid(None, Uid::from_raw(owner), None)?;
    let flags = libc::c_long::from(flags | libc::CLONE_NEWUSER | libc::SIGCHLD);
    // SAFETY: with no stack and no shared memory this is a fork, and one thread holds no lock across it.
    let pid = unsafe { libc::syscall(libc::SYS_clone, flags, 0usize, 0usize, 0usize, 0usize) };
    ensure!(pid >= 0, "cannot make namespaces: {}", io::Error::last_os_error());

    if pid == 0 {
        drop(tell_mapped);
        mapped.read_exact(&mut [0]).context("the ids were never mapped")?;
        thread::set_thread_groups(&[])?;
        thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)?;
        thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
        return Ok(None);
    }
    thread::set_thread_res_uid(None, Uid::ROOT, None)?;
    for map in ["uid_map", "gid_map"] {
        fs::write(format!("/proc/{pid}/{map}"), format!("0 {ROOT_ID} {ID_COUNT}"))
            .context("cannot map the ids")?;
    }
    tell_mapped.write_all(&[0])?;
    Ok(Pid::from_raw(pid as i32))
}
