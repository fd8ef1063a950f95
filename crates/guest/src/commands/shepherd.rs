//! The worker that starts a command and stays as its parent.
//!
//! As a subreaper it inherits whatever the command orphans, so "all that descends from this command" has an
//! exact meaning. Unlike a cgroup for each command, that needs nothing from the host and survives CRIU.

use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::{io, process};

use hibernal_protocol::frame::blocking::send;
use hibernal_protocol::{
    CommandSpec, DEFAULT_PATH, End, ExitStatus, Failure, FailureKind, Input, PATH_VARIABLE, Reply,
};
use rustix::io::Errno;
use rustix::process::{Gid, Uid, WaitOptions, WaitStatus};
use serde::{Deserialize, Serialize};

use super::stdio::ChildEnds;
use crate::walled::hangs_up_on_orphans;
use crate::worker;
use hibernal_protocol::accounts::{Accounts, User};

/// A shepherd sends `Reply<Started>`, later the [`ExitStatus`], and `End` when its last descendant is gone.
#[derive(Serialize, Deserialize)]
pub(super) struct Started {
    pub(super) pid: u32,
    pub(super) user: String,
}

pub(super) fn run(guest: &UnixStream, spec: &CommandSpec, stdio: ChildEnds) -> Reply<()> {
    let accounts = Accounts::load();
    let user = accounts.user(spec.user.as_deref())?;
    let cwd = working_directory(spec, &user)?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid())).map_err(io::Error::from)?;

    if hangs_up_on_orphans() {
        lead_session(spec, &stdio)?;
    }

    let groups = accounts.groups_of(&user);
    let pid = worker::spawn_until_exec(&mut || {
        // Sent from here, since the command may kill its shepherd before that runs again.
        let started = Started { pid: process::id(), user: user.name.clone() };
        let Err(error) = send(guest, &Reply::Ok(started))
            .and_then(|()| become_command(spec, &user, &groups, &cwd, &stdio));
        eprintln!("cannot run {}: {error}", spec.argv.first().map_or("", String::as_str));
        if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
    });
    let pid = pid.map_err(worker::fork_failure)?;
    drop(stdio);
    loop {
        match rustix::process::wait(WaitOptions::empty()) {
            Ok(Some((ended, status))) if ended == pid => send(guest, &exit_status(status))?,
            Ok(_) | Err(Errno::INTR) => {}
            Err(_) => return Ok(send(guest, &End)?),
        }
    }
}

fn lead_session(spec: &CommandSpec, [input, ..]: &ChildEnds) -> io::Result<()> {
    rustix::process::setsid()?;
    let terminal = input.as_ref().filter(|_| matches!(spec.input, Input::Terminal(_)));
    Ok(terminal.into_iter().try_for_each(rustix::process::ioctl_tiocsctty)?)
}

/// In the shepherd's session, and in the foreground of its terminal.
fn lead_group(has_terminal: bool) -> io::Result<()> {
    rustix::process::setpgid(None, None)?;
    if has_terminal {
        // SAFETY: neither action runs any code. Taking the foreground would otherwise stop this process.
        let on_background_use = |action| unsafe { libc::signal(libc::SIGTTOU, action) };
        on_background_use(libc::SIG_IGN);
        rustix::termios::tcsetpgrp(rustix::stdio::stdin(), rustix::process::getpid())?;
        on_background_use(libc::SIG_DFL);
    }
    Ok(())
}

pub(super) fn exit_status(status: WaitStatus) -> ExitStatus {
    match status.terminating_signal() {
        Some(signal) => ExitStatus::Signal(signal as u8),
        None => ExitStatus::Code(status.exit_status().unwrap_or_default() as u8),
    }
}

fn working_directory(spec: &CommandSpec, user: &User) -> Reply<PathBuf> {
    let workdir = spec.workdir.as_deref().filter(|workdir| Path::new(workdir).is_dir());
    let wanted = spec.cwd.as_deref().or(workdir).unwrap_or_default();
    match user.resolve(wanted)? {
        path if path.is_dir() => Ok(path),
        // Accounts such as `nobody` have no home.
        _ if wanted.is_empty() => Ok("/".into()),
        path => Err(Failure::new(FailureKind::Invalid, format!("cwd {path:?} does not exist"))),
    }
}

fn become_command(
    spec: &CommandSpec,
    user: &User,
    groups: &[u32],
    cwd: &Path,
    stdio: &ChildEnds,
) -> io::Result<std::convert::Infallible> {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    let install = [rustix::stdio::dup2_stdin, rustix::stdio::dup2_stdout, rustix::stdio::dup2_stderr];
    for (descriptor, install) in stdio.iter().zip(install) {
        if let Some(descriptor) = descriptor {
            install(descriptor)?;
            // Opening /dev/stdout checks the owner of the pipe or terminal.
            rustix::fs::fchown(descriptor, Some(uid), None)?;
        }
    }
    let terminal = matches!(spec.input, Input::Terminal(_));
    if hangs_up_on_orphans() {
        lead_group(terminal)?;
    } else {
        lead_session(spec, stdio)?;
    }
    rustix::thread::set_thread_groups(&groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
    rustix::thread::set_thread_gid(gid)?;
    rustix::thread::set_thread_uid(uid)?;

    let (program, arguments) = spec.argv.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let program = spec.substitute.as_ref().filter(|_| !Path::new(program).exists()).unwrap_or(program);
    let given_path = spec.env.get("PATH").or(spec.sandbox_env.get("PATH"));
    Err(process::Command::new(program)
        .args(arguments)
        .current_dir(cwd)
        .env_clear()
        .envs([("PATH", DEFAULT_PATH), ("LANG", "C.UTF-8"), ("USER", &user.name), ("LOGNAME", &user.name)])
        .env("HOME", &user.home)
        .envs(terminal.then_some(("TERM", "xterm-256color")))
        .envs(&spec.sandbox_env)
        .envs(spec.env_file.iter().flat_map(|path| super::env_file::read(path, user.uid)))
        .envs(&spec.env)
        .envs(given_path.map(|path| (PATH_VARIABLE, path)))
        .exec())
}
