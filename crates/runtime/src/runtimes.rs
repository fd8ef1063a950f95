//! The three runtimes of one server.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use hibernal_protocol::Isolation;
use tokio::task::spawn_blocking;

use crate::container::{Buckets, Containers};
use crate::host::{Host, install_guest};
use crate::manifest::Manifest;
use crate::walled::{self, Gvisor, Qemu, Walls};
use crate::{Instance, Layers, Runtime};

/// What the runtimes are built on. A bare name is looked for in `PATH`.
#[derive(Debug, Clone)]
pub struct Programs {
    pub criu: PathBuf,
    pub runsc: PathBuf,
    pub qemu: PathBuf,
    /// Without one, the newest in `/boot`.
    pub vm_kernel: Option<PathBuf>,
    /// Whether VMs run on an emulated CPU, and not on KVM.
    pub emulates_vms: bool,
}

#[derive(Debug)]
pub struct Runtimes {
    host: Arc<Host>,
    containers: Containers,
    gvisor: Walls,
    microvm: Walls,
}

impl Runtimes {
    /// `owner` tells this server's cgroups from those of others on the machine. Blocks.
    pub fn open(owner: &str, guests: &Path, run_directory: &Path, programs: &Programs) -> Result<Self> {
        let host = Arc::new(Host::open(owner, guests, &run_directory.join("criu"))?);
        Ok(Self {
            containers: Containers::open(&host, &programs.criu).context("cannot make a place for CRIU")?,
            gvisor: Walls::new(&host, Gvisor::new(&programs.runsc)),
            microvm: Walls::new(&host, Qemu::new(&host, programs)),
            host,
        })
    }

    pub fn of(&self, isolation: Isolation) -> &dyn Runtime {
        match isolation {
            Isolation::Container => &self.containers,
            Isolation::Gvisor => &self.gvisor,
            Isolation::Microvm => &self.microvm,
        }
    }

    pub fn buckets(&self, rclone: &Path) -> Buckets {
        Buckets::new(&self.host.hierarchies, rclone)
    }

    /// How many CPUs one sandbox can be given.
    pub fn cpu_count(&self) -> u32 {
        self.host.cpus.count()
    }

    /// Puts a disk image with the lower layer's files in the upper one, which is empty.
    pub async fn make_disk_image(&self, layers: &Layers) -> Result<()> {
        walled::disk::make(&self.host, layers).await
    }

    /// The names whose last restore is known to have ended before any process ran, by this server or an earlier one.
    pub fn unrun(&self) -> Vec<String> {
        let files = fs::read_dir(self.host.unrun_directory()).into_iter().flatten().flatten();
        files.filter_map(|file| file.file_name().into_string().ok()).collect()
    }

    /// The guest's program that a memory image needs. Blocks.
    pub fn guest_of(&self, image: &Path) -> Result<Vec<u8>> {
        Ok(fs::read(Manifest::read(image)?.guest_among(&self.host.guests)?)?)
    }

    /// Makes a guest's program available to the images that need it. Blocks.
    pub fn add_guest(&self, program: &[u8]) -> Result<()> {
        install_guest(&self.host.guests, program).map(drop)
    }

    /// See [`Runtime::adopt`].
    pub async fn adopt(&self) -> Result<Vec<(String, Arc<dyn Instance>)>> {
        let mut alive = Vec::new();
        for isolation in Isolation::ALL {
            alive.extend(self.of(isolation).adopt().await?);
        }
        Ok(alive)
    }

    /// Gives back all that they hold in the kernel. No instance may be left.
    pub async fn release(&self) -> Result<()> {
        let host = self.host.clone();
        spawn_blocking(move || host.release()).await?
    }
}
