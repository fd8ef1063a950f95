//! What all runtimes of one server share.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, UnmountFlags};
use tempfile::TempDir;
use tokio::task::spawn_blocking;

use crate::Layers;
use crate::container::ROOT_ID;
use crate::container::cgroup::{Cgroup, Hierarchies};
use crate::container::cpus::CpuPool;
use crate::container::mounts::is_mount_point;

pub(crate) static GUEST: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/hibernal-guest"));

#[derive(Debug)]
pub(crate) struct Host {
    pub(crate) hierarchies: Arc<Hierarchies>,
    pub(crate) cpus: CpuPool,
    pub(crate) guests: PathBuf,
    /// The one that a boot gets.
    pub(crate) guest: PathBuf,
    /// A tmpfs, for what must outlast the server and not the kernel.
    pub(crate) home: PathBuf,
}

impl Host {
    /// Blocks.
    pub(crate) fn open(owner: &str, guests: &Path, home: &Path) -> Result<Self> {
        let hierarchies = Hierarchies::of_server(owner)?;
        hierarchies.prepare().context("cannot set up cgroups")?;
        let cpus = CpuPool::new(hierarchies.cpus()?);
        let guest = install_guest(guests, GUEST).context("cannot install the guest")?;
        fs::create_dir_all(home)?;
        if !is_mount_point(home)? {
            rustix::mount::mount(
                "tmpfs",
                home,
                "tmpfs",
                MountFlags::NOSUID | MountFlags::NODEV,
                c"mode=755",
            )?;
        }
        Ok(Self { hierarchies: hierarchies.into(), cpus, guests: guests.into(), guest, home: home.into() })
    }

    /// Blocks.
    pub(crate) fn release(&self) -> Result<()> {
        let removed = self.hierarchies.remove();
        removed.and(rustix::mount::unmount(&self.home, UnmountFlags::DETACH).map_err(Into::into))
    }

    /// Holds a file for each restore that has not yet let a process run.
    pub(crate) fn unrun_directory(&self) -> PathBuf {
        self.home.join("unrun")
    }

    /// Returns the file, to be removed before any process runs.
    pub(crate) fn note_unrun(&self, name: &str) -> Result<PathBuf> {
        let file = self.unrun_directory().join(name);
        fs::create_dir_all(self.unrun_directory()).and_then(|()| fs::write(&file, ""))?;
        Ok(file)
    }

    /// For a sandbox that has only its guest.
    pub(crate) fn empty_root(&self) -> Result<(TempDir, Layers)> {
        let scratch = tempfile::tempdir_in(&self.home)?;
        let path = |name: &str| scratch.path().join(name);
        for name in ["lower", "lower/dev", "lower/proc", "lower/sys", "upper", "work"] {
            fs::create_dir(path(name))?;
            std::os::unix::fs::chown(path(name), Some(ROOT_ID), Some(ROOT_ID))?;
        }
        let layers = Layers { lower: path("lower"), upper: path("upper"), work: path("work") };
        Ok((scratch, layers))
    }

    /// Ends all that a start has left, if it has failed.
    pub(crate) async fn or_clean_up<T>(&self, started: Result<T>, cgroup: Cgroup) -> Result<T> {
        if started.is_err() {
            self.cpus.release(cgroup.name());
            spawn_blocking(move || cgroup.destroy()).await??;
        }
        started
    }
}

/// Guests are kept by hash, as running sandboxes and memory images go on using the one that they started with.
pub(crate) fn install_guest(directory: &Path, program: &[u8]) -> Result<PathBuf> {
    let path = directory.join(&blake3::hash(program).to_hex()[..32]);
    if !fs::read(&path).is_ok_and(|installed| installed == program) {
        fs::create_dir_all(directory)?;
        let mut draft = tempfile::NamedTempFile::new_in(directory)?;
        draft.write_all(program)?;
        draft.as_file().set_permissions(fs::Permissions::from_mode(0o555))?;
        draft.as_file().sync_all()?;
        // A file that is open for writing cannot be run.
        draft.into_temp_path().persist(&path)?;
        fs::File::open(directory)?.sync_all()?;
    }
    Ok(path)
}
