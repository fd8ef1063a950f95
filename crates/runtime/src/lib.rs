//! Starts, freezes and stops sandboxes. What runs inside one is the guest's business.

pub mod container;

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

/// The directories of a root filesystem.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Layers {
    pub lower: PathBuf,
    pub upper: PathBuf,
    pub work: PathBuf,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    pub cpus: u32,
    pub memory_bytes: u64,
    pub pids: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    Plain,
    /// Root has every capability in its own namespaces, can mount, and can make cgroups. It cannot be dumped.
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
}

/// A memory image that is to be restored.
#[derive(Debug, Clone)]
pub struct Image {
    pub directory: PathBuf,
    /// Leaves the workload frozen before any of it has run, even if the server dies meanwhile.
    pub frozen: bool,
}

/// Sets up the network namespace that it is given. No restored process runs before it has succeeded.
pub type Wiring<'a> =
    Box<dyn FnOnce(OwnedFd) -> Pin<Box<dyn Future<Output = Result<()>> + Send + 'a>> + Send + 'a>;

/// One way of isolating sandboxes.
#[async_trait]
pub trait Runtime: Debug + Send + Sync {
    /// Starts a guest that a restarted server can find again by `name`. A failure leaves nothing behind.
    async fn boot(&self, name: &str, layers: Layers, limits: Limits, mode: Mode)
    -> Result<Arc<dyn Instance>>;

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

    /// The names whose last restore is known to have ended before any process ran, by this server or an earlier one.
    fn unrun(&self) -> Vec<String>;

    /// Changes whenever an image that is made now would have a different guest or kernel.
    fn revision(&self) -> String;

    /// The guest's program that a memory image needs. Blocks.
    fn guest_of(&self, image: &Path) -> Result<Vec<u8>>;

    /// Makes a guest's program available to the images that need it. Blocks.
    fn add_guest(&self, program: &[u8]) -> Result<()>;

    /// Says what dumps and restores memory, or why nothing can.
    async fn check_hibernation(&self) -> Result<String>;

    /// Returns the instances that an earlier server left alive, and clears away what is left of the others.
    async fn adopt(&self) -> Result<Vec<(String, Arc<dyn Instance>)>>;

    /// Gives back all that the runtime holds in the kernel. No instance may be left.
    async fn release(&self) -> Result<()>;
}

/// A guest and its workload. Dropping it leaves them running.
#[async_trait]
pub trait Instance: Debug + Send + Sync {
    fn network_namespace(&self) -> Result<OwnedFd>;

    /// Does nothing where something is mounted there already.
    async fn attach(&self, mount: &Mount) -> Result<()>;

    /// Takes the place of whatever is mounted there.
    async fn replace(&self, mount: &Mount) -> Result<()>;

    /// The files that its processes have open in buckets. Blocks.
    fn open_files(&self) -> Vec<PathBuf>;

    /// Opens a byte stream to the guest, which drops any earlier one.
    async fn connect(&self) -> Result<UnixStream>;

    /// Returns once no process of the workload can run. A failure leaves it thawed.
    async fn freeze(&self) -> Result<()>;

    async fn thaw(&self) -> Result<()>;

    /// Returns once the guest has let go of every connection.
    async fn hang_up(&self) -> Result<()>;

    /// Writes the memory of a frozen instance to an empty directory, and leaves it frozen whatever happens.
    /// It ends the connection to the guest.
    async fn dump(&self, image: &Path, attached: &[PathBuf]) -> Result<()>;

    async fn set_limits(&self, limits: Limits) -> Result<()>;

    fn usage(&self) -> Result<Usage>;

    /// How many of its processes the kernel has killed for lack of memory.
    fn oom_kills(&self) -> Result<u64>;

    /// False from the moment the guest starts to end, which may be long before `ended` if it is frozen.
    fn is_alive(&self) -> bool;

    /// Completes when the guest has ended.
    async fn ended(&self);

    /// Kills everything, and returns once the root filesystem is unmounted. It may be called again.
    async fn stop(&self) -> Result<()>;
}
