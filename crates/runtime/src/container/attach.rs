//! The helper that mounts a directory from outside in a running container.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::mount::{self, MountAttrFlags, MountFlags, OpenTreeFlags, UnmountFlags};
use rustix::process::{Gid, Uid};
use rustix::thread::{self, ThreadNameSpaceType, UnshareFlags};

use super::{helper, mounts};
use crate::{Mount, Source};

/// Any directory that every host has will do, since only the helper sees what covers it.
const STAGE: &str = "/dev";
const PATIENCE: Duration = Duration::from_secs(30);

pub(super) async fn attach(guest: OwnedFd, mount: &Mount, replaces: bool) -> Result<()> {
    let mut helper = tokio::process::Command::from(helper::command(helper::ATTACH, &(mount, replaces))?);
    let output = tokio::time::timeout(PATIENCE, helper.stdin(guest).kill_on_drop(true).output()).await;
    helper::answer(output.context("it took too long")??).map(drop)
}

/// Its stdin is the guest's pidfd.
pub(super) fn run((wanted, replaces): (Mount, bool)) -> Result<()> {
    let enter = |namespace| thread::move_into_thread_name_spaces(rustix::stdio::stdin(), namespace);
    // SAFETY: only unsharing the descriptor table could invalidate anything.
    let unshare = || unsafe { thread::unshare_unsafe(UnshareFlags::NEWNS) };
    unshare()?;
    mounts::make_private()?;
    mounts::attach(&open(&wanted)?, STAGE)?;
    let mut flags = MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV;
    flags.set(MountFlags::RDONLY, wanted.read_only || wanted.source.is_none());
    mount::mount_remount(STAGE, flags, "")?;
    // A copy for a less privileged user namespace has its flags locked, even against a sandbox that may mount.
    enter(ThreadNameSpaceType::USER)?;
    unshare()?;
    let locked = mounts::bind(STAGE)?;
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)?;
    thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
    enter(ThreadNameSpaceType::MOUNT)?;
    if replaces {
        // It fails only if nothing is there.
        _ = mount::unmount(&wanted.target, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
    }
    rustix::process::umask(Mode::from_raw_mode(0o022));
    fs::create_dir_all(&wanted.target).context("cannot make that directory")?;
    // A memory image knows a mount by its real path.
    let real = wanted.target.canonicalize()?;
    ensure!(real == wanted.target, "that path has a symbolic link in it; use {real:?}");
    mounts::attach(&locked, real)
}

/// Returns a detached mount. The caller must have a single thread.
pub(super) fn open(wanted: &Mount) -> Result<OwnedFd> {
    let Some(Source { process, base, below }) = &wanted.source else {
        return mounts::filesystem(
            "tmpfs",
            &[("mode", "555"), ("size", "4k")],
            MountAttrFlags::MOUNT_ATTR_RDONLY,
        );
    };
    let Some(process) = process else { return clone_below(base, below) };
    let enter = |namespace: File| thread::move_into_link_name_space(namespace.as_fd(), None);
    let home = File::open("/proc/self/ns/mnt")?;
    enter(File::open(format!("/proc/{process}/ns/mnt")).context("the program that serves it has ended")?)?;
    let tree = clone_below(base, below);
    enter(home)?;
    tree
}

fn clone_below(base: &Path, below: &Path) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let top = rustix::fs::open(base, flags, Mode::empty()).context("cannot open its source")?;
    let directory =
        rustix::fs::openat2(top, Path::new("/").join(below), flags, Mode::empty(), ResolveFlags::IN_ROOT)
            .with_context(|| format!("cannot open {below:?} in its source"))?;
    let flags =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
    Ok(mount::open_tree(directory, "", flags)?)
}
