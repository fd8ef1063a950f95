//! The helper that becomes CRIU, in a mount namespace of its own that holds what a restore needs.

use std::convert::Infallible;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use rustix::mount::MountAttrFlags;
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

use crate::container::cgroup::Cgroup;
use crate::container::mounts::{self, attach, bind};
use crate::{Layers, Mode, Mount};

/// A sandbox's root can reach this, as it cannot reach the data directory.
const STAGE: &str = "/run/stage";
pub(super) const ROOT: &str = "/run/stage/root";
const PLUGINS: &str = "/run/plugins";

#[derive(Serialize, Deserialize)]
pub(in crate::container) struct Job {
    pub(super) program: PathBuf,
    /// Becomes `/run`, where CRIU caches what it has found out about the kernel.
    pub(super) home: PathBuf,
    pub(super) owner: u32,
    pub(super) restore: Option<Restore>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Restore {
    pub(super) layers: Layers,
    pub(super) cgroup: Cgroup,
    /// Each of these and the next is staged at [`source`] of its index among them all.
    pub(super) sources: Vec<PathBuf>,
    pub(super) attached: Vec<Mount>,
}

pub(super) fn source(index: usize) -> String {
    format!("{STAGE}/{index}")
}

pub(super) fn plugins(home: &Path) -> PathBuf {
    home.join(Path::new(PLUGINS).file_name().unwrap_or_default())
}

/// Its stdin is the connection to the server.
pub(in crate::container) fn run(job: Job) -> Result<Infallible> {
    // SAFETY: only unsharing the descriptor table could invalidate anything.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
    mounts::make_private()?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let mut staged = Vec::new();
    if let Some(restore) = &job.restore {
        staged.push((ROOT.into(), true, mounts::overlay(&restore.layers, Mode::Plain)?));
        for (index, path) in restore.sources.iter().enumerate() {
            staged.push((source(index), path.is_dir(), mounts::borrow(path)?));
        }
        for (mount, index) in restore.attached.iter().zip(restore.sources.len()..) {
            staged.push((source(index), true, crate::container::attach::open(mount)?));
        }
        // The restored processes inherit CRIU's cgroups and cgroup namespace, and their memory is charged there.
        restore.cgroup.enter_for_restore().context("cannot join the cgroups")?;
    }
    attach(&bind(&job.home)?, "/run")?;
    fs::create_dir_all(STAGE)?;
    attach(&mounts::filesystem("tmpfs", &[("mode", "755")], MountAttrFlags::empty())?, STAGE)?;
    for (path, is_directory, mount) in staged {
        if is_directory { fs::create_dir(&path) } else { fs::write(&path, "") }?;
        attach(&mount, path)?;
    }
    let mut criu = Command::new(&job.program);
    criu.args(["swrk", "0"]).env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    let error = criu.env("CRIU_LIBS_DIR", PLUGINS).env("HIBERNAL_OWNER", job.owner.to_string()).exec();
    Err(error).with_context(|| format!("cannot run {}", job.program.display()))
}
