//! One running container.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use rustix::net::{
    AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use rustix::process::Pid;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use super::cgroup::{Cgroup, Probe};
use super::init::Init;
use super::{Containers, attach, launch, mount_table, mounts, processes};
use crate::{Instance, Limits, Mount, Usage};

const CRIU_MEMORY: u64 = 256 << 20;
/// What the kernel and CRIU hold beyond the restored memory itself, when the restore is all but done.
const CRIU_REST: u64 = 16 << 20;
const SETTLE_AFTER: Duration = Duration::from_millis(50);
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Debug)]
pub(super) struct Container {
    pub(super) init: Init,
    cgroup: Cgroup,
    probe: Probe,
    runtime: Containers,
    /// Whether the guest of a restored container is still among the workload.
    unsettled: Mutex<bool>,
}

impl Container {
    pub(super) fn new(pid: Pid, cgroup: Cgroup, runtime: Containers) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            init: Init::new(pid)?,
            cgroup,
            probe: Probe::default(),
            runtime,
            unsettled: Mutex::default(),
        }))
    }

    /// During a restore the cgroup also holds CRIU, and the image in the page cache.
    pub(super) async fn begin_limits(&self, limits: Limits) -> Result<()> {
        let cpus = self.runtime.host.cpus.assign(self.cgroup.name(), limits.cpus);
        let roomy = Limits {
            memory_bytes: 2 * limits.memory_bytes + CRIU_MEMORY,
            pids: (2 * limits.pids).min(1 << 22),
            ..limits
        };
        self.with_cgroup(move |cgroup| cgroup.set_limits(roomy, &cpus)).await
    }

    /// Before anything runs. CRIU is still there, so a workload that was at its limit gets a little more.
    pub(super) async fn end_limits(&self, limits: Limits) -> Result<()> {
        let memory_bytes = limits.memory_bytes.max(self.cgroup.memory()?.0 + CRIU_REST);
        self.with_cgroup(self.limiter(Limits { memory_bytes, ..limits })?).await
    }

    /// Moving a process between cgroups takes milliseconds and holds up every new command, so the first goes
    /// ahead of it.
    pub(super) async fn settle_soon(self: &Arc<Self>) {
        *self.unsettled.lock().await = true;
        let this = self.clone();
        tokio::spawn(async move {
            tokio::time::sleep(SETTLE_AFTER).await;
            if let Err(error) = this.settle().await
                && this.is_alive()
            {
                tracing::error!("cannot move a restored guest to its cgroup: {error:#}");
            }
        });
    }

    /// For one that CRIU has left stopped.
    pub(super) async fn settle_frozen(&self) -> Result<()> {
        let pid = self.init.pid;
        self.with_cgroup(move |cgroup| cgroup.house_guest(pid).and_then(|()| cgroup.freeze_and_continue(pid)))
            .await
    }

    async fn settle(&self) -> Result<()> {
        let mut unsettled = self.unsettled.lock().await;
        if *unsettled {
            let pid = self.init.pid;
            self.with_cgroup(move |cgroup| cgroup.house_guest(pid)).await?;
            *unsettled = false;
        }
        Ok(())
    }

    /// The work, which blocks, of applying `limits`.
    pub(super) fn limiter(
        &self,
        limits: Limits,
    ) -> Result<impl FnOnce(Cgroup) -> Result<()> + Send + 'static> {
        let (root, cpus) =
            (self.init.open("root")?, self.runtime.host.cpus.assign(self.cgroup.name(), limits.cpus));
        Ok(move |cgroup: Cgroup| {
            cgroup.set_limits(limits, &cpus)?;
            mounts::limit_shared_memory(&root, limits.memory_bytes / 2).context("cannot size /dev/shm")
        })
    }

    async fn with_cgroup(&self, action: impl FnOnce(Cgroup) -> Result<()> + Send + 'static) -> Result<()> {
        let cgroup = self.cgroup.clone();
        spawn_blocking(|| action(cgroup)).await?
    }

    /// Returns once the guest has let go of every connection.
    pub(super) async fn hang_up(&self) -> Result<()> {
        // The guest drops its last connection for this one, and this one when it brings nothing.
        let mut socket = tokio::net::UnixStream::from_std(self.dial().context("cannot reach the guest")?)?;
        socket.shutdown().await?;
        tokio::time::timeout(PATIENCE, socket.read(&mut [0]))
            .await
            .context("the guest does not answer")??;
        Ok(())
    }

    /// The guest listens on an abstract name in its own network namespace, so there is no path to resolve.
    fn dial(&self) -> Result<UnixStream> {
        let enter = |namespace: OwnedFd| {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
        };
        let home = std::fs::File::open("/proc/thread-self/ns/net")?;
        enter(self.init.network_namespace()?)?;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None);
        if enter(home.into()).is_err() {
            // This thread would go on to do the server's work from inside a sandbox's network.
            std::process::abort();
        }
        let socket = socket?;
        rustix::net::connect(&socket, &launch::guest_address()?)?;
        ensure!(
            rustix::net::sockopt::socket_peercred(&socket)?.pid == self.init.pid,
            "something else answered"
        );
        Ok(socket.into())
    }
}

#[async_trait]
impl Instance for Container {
    async fn attach(&self, mount: &Mount) -> Result<()> {
        match mount_table::of(self.init.pid).iter().any(|mounted| mounted.at == mount.target) {
            true => Ok(()),
            false => attach::attach(self.init.handle()?, mount, false).await,
        }
    }

    async fn replace(&self, mount: &Mount) -> Result<()> {
        attach::attach(self.init.handle()?, mount, true).await
    }

    fn open_files(&self) -> Vec<PathBuf> {
        let mut buckets = mount_table::of(self.init.pid);
        buckets.retain(|mounted| mounted.is_fuse);
        self.cgroup.workload().into_iter().flat_map(|pid| mount_table::open_files(pid, &buckets)).collect()
    }

    async fn connect(&self) -> Result<tokio::net::UnixStream> {
        let socket = self.dial().context("cannot reach the guest")?;
        let files = self.cgroup.descriptors_for_guest()?;
        let descriptors: Vec<_> = files.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(16))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        rustix::net::sendmsg(&socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
        Ok(tokio::net::UnixStream::from_std(socket)?)
    }

    async fn freeze(&self) -> Result<()> {
        self.settle().await?;
        self.with_cgroup(|cgroup| cgroup.freeze()).await
    }

    async fn thaw(&self) -> Result<()> {
        self.with_cgroup(|cgroup| cgroup.thaw()).await
    }

    async fn dump(&self, image: &Path, attached: &[PathBuf]) -> Result<()> {
        let guest = self.init.pid;
        self.with_cgroup(move |cgroup| processes::prepare_for_dump(&cgroup, guest)).await?;
        self.hang_up().await?;
        let dumped = async {
            self.with_cgroup(|cgroup| cgroup.freeze_guest()).await?;
            self.runtime.criu.dump(self.init.pid, &self.cgroup, image, attached).await
        };
        let dumped = dumped.await;
        self.with_cgroup(|cgroup| {
            cgroup.lock().map(drop).map_err(Into::into).and(cgroup.thaw_guest()).and(cgroup.freeze())
        })
        .await
        .and(dumped)
    }

    async fn set_limits(&self, limits: Limits) -> Result<()> {
        // One that may mount could have put a folder of the host's in the place of /dev/shm.
        if self.cgroup.is_delegated() {
            let cpus = self.runtime.host.cpus.assign(self.cgroup.name(), limits.cpus);
            return self.with_cgroup(move |cgroup| cgroup.set_limits(limits, &cpus)).await;
        }
        self.with_cgroup(self.limiter(limits)?).await
    }

    fn usage(&self) -> Result<Usage> {
        self.probe.usage(&self.cgroup, &self.init)
    }

    fn cpu_time(&self) -> Result<Duration> {
        self.probe.cpu_time(&self.cgroup)
    }

    fn oom_kills(&self) -> Result<u64> {
        self.cgroup.oom_kills()
    }

    fn is_alive(&self) -> bool {
        self.init.is_alive()
    }

    async fn ended(&self) {
        self.init.ended().await;
    }

    async fn stop(&self) -> Result<()> {
        *self.unsettled.lock().await = false;
        self.init.kill();
        self.with_cgroup(|cgroup| cgroup.kill()).await?;
        // PID 1 ends last, and the root is unmounted as the last process leaves its namespace.
        self.ended().await;
        self.runtime.host.cpus.release(self.cgroup.name());
        self.with_cgroup(|cgroup| cgroup.destroy()).await
    }
}
