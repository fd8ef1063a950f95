//! Starts, freezes and stops sandboxes. What runs inside one is the guest's business.

pub mod container;
mod host;
mod manifest;
mod runtimes;
mod walled;

use std::fmt::Debug;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

pub use self::runtimes::{Programs, Runtimes};
pub use self::walled::disk::disk_image_bytes;

/// The directories of a root filesystem.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Layers {
    pub lower: PathBuf,
    pub upper: PathBuf,
    pub work: PathBuf,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub cpus: u32,
    pub memory_bytes: u64,
    pub pids: u32,
    /// The room in a disk image. Other disks have only the pool's quota.
    pub disk_bytes: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    Plain,
    /// Root has every capability in its own namespaces, can mount, and can make cgroups. A container then cannot be dumped.
    Docker,
    /// The upper layer gets no redirects, so that it can be merged into the lower one.
    Build,
}

/// A directory from outside, and where a sandbox sees it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Mount {
    pub target: PathBuf,
    pub read_only: bool,
    /// Without one it is an empty directory that cannot be written to.
    pub source: Option<Source>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Source {
    /// The process in whose mount namespace `base` is, unless that is the server.
    pub process: Option<i32>,
    pub base: PathBuf,
    /// Resolved as if `base` were the root.
    pub below: PathBuf,
}

#[derive(Debug, Clone, Copy)]
pub struct Usage {
    pub cpu_time: Duration,
    /// What the kernel cannot reclaim.
    pub memory_bytes: u64,
    pub cache_bytes: u64,
    /// In both directions, without loopback.
    pub network_bytes: u64,
    pub sent_bytes: u64,
    /// The counters start from 0 when this changes. It is the same for a server that has started again.
    pub instance: u64,
}

/// A memory image that is to be restored.
#[derive(Debug, Clone)]
pub struct Image {
    pub directory: PathBuf,
    /// Leaves the workload frozen before any of it has run, even if the server dies meanwhile.
    pub frozen: bool,
}

/// Sets up the network namespace that it is given. No process of the workload runs before it has succeeded.
pub type Wiring<'a> =
    Box<dyn FnOnce(OwnedFd) -> Pin<Box<dyn Future<Output = Result<()>> + Send + 'a>> + Send + 'a>;

fn no_network() -> Wiring<'static> {
    Box::new(|_| Box::pin(async { Ok(()) }))
}

/// One way of isolating sandboxes.
#[async_trait]
pub trait Runtime: Debug + Send + Sync {
    /// Says what is missing, if anything, before anything is tried.
    async fn require_usable(&self) -> Result<()>;

    /// Says what runs sandboxes, as found by a real boot, dump and restore, or why that does not work.
    async fn check(&self) -> Result<String>;

    /// Starts a guest that a restarted server can find again by `name`. A failure leaves nothing behind.
    async fn boot(
        &self,
        name: &str,
        layers: Layers,
        limits: Limits,
        mode: Mode,
        wiring: Wiring<'_>,
    ) -> Result<Arc<dyn Instance>>;

    /// As `boot`, but with the processes in `image`. The layers must be as they were when it was dumped.
    /// Of `mounts`, it gets those that it had then.
    async fn restore(
        &self,
        name: &str,
        layers: Layers,
        limits: Limits,
        image: &Image,
        mounts: &[Mount],
        wiring: Wiring<'_>,
    ) -> Result<Arc<dyn Instance>>;

    /// Changes whenever an image that is made now would have a different guest or kernel.
    fn revision(&self) -> String;

    /// Returns the instances that an earlier server left alive, and clears away what is left of the others.
    async fn adopt(&self) -> Result<Vec<(String, Arc<dyn Instance>)>>;
}

/// A guest and its workload. Dropping it leaves them running.
#[async_trait]
pub trait Instance: Debug + Send + Sync {
    /// Does nothing where something is mounted there already.
    async fn attach(&self, mount: &Mount) -> Result<()>;

    /// Takes the place of whatever is mounted there.
    async fn replace(&self, mount: &Mount) -> Result<()>;

    /// The files that its processes have open in buckets. Blocks.
    fn open_files(&self) -> Vec<PathBuf>;

    /// Opens a byte stream to the guest, which drops any earlier one.
    async fn connect(&self) -> Result<UnixStream>;

    /// Returns once no process of the workload can run, and all that it wrote is in the host's files. A failure leaves it
    /// thawed.
    async fn freeze(&self) -> Result<()>;

    /// As `freeze`, but for long, and without waiting for what is still to be written.
    async fn pause(&self) -> Result<()> {
        self.freeze().await
    }

    /// Returns once all that the workload has written so far is in the host's files.
    async fn flush(&self) -> Result<()> {
        Ok(())
    }

    /// How long a write can take to reach the host's files by itself.
    fn write_delay(&self) -> Duration {
        Duration::ZERO
    }

    /// Lets the guest answer during `talk`, which has to end soon, even if the workload is frozen.
    async fn visit<'a>(&'a self, talk: Pin<Box<dyn Future<Output = ()> + Send + 'a>>) {
        talk.await;
    }

    async fn thaw(&self) -> Result<()>;

    /// Writes the memory of a frozen instance to an empty directory, and leaves it frozen whatever happens.
    /// It ends the connection to the guest.
    async fn dump(&self, image: &Path, attached: &[PathBuf]) -> Result<()>;

    async fn set_limits(&self, limits: Limits) -> Result<()>;

    fn usage(&self) -> Result<Usage>;

    /// As in `usage`, at a fraction of the cost.
    fn cpu_time(&self) -> Result<Duration>;

    /// How many of its processes the kernel has killed for lack of memory.
    fn oom_kills(&self) -> Result<u64>;

    /// False from the moment the guest starts to end, which may be long before `ended` if it is frozen.
    fn is_alive(&self) -> bool;

    /// Completes when the guest has ended.
    async fn ended(&self);

    /// What is known of why it has ended.
    fn cause_of_death(&self) -> Option<String> {
        None
    }

    /// Kills everything, and returns once the root filesystem is unmounted. It may be called again.
    async fn stop(&self) -> Result<()>;
}
