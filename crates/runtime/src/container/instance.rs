//! One running container.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use rustix::net::{
    AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use rustix::process::{Pid, PidfdFlags, Signal};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::spawn_blocking;

use super::cgroup::Cgroup;
use super::cpus::CpuPool;
use super::{launch, mounts};
use crate::{Instance, Limits, Usage};

#[derive(Debug)]
pub(super) struct Container {
    name: String,
    pid: Pid,
    pidfd: AsyncFd<OwnedFd>,
    cgroup: Cgroup,
    cpus: Arc<CpuPool>,
}

impl Container {
    pub(super) fn new(name: String, pid: Pid, cgroup: Cgroup, cpus: Arc<CpuPool>) -> Result<Arc<Self>> {
        let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty()).context("the guest has ended")?;
        // SAFETY: an `OwnedFd` keeps one descriptor open for as long as it lives.
        let pidfd = unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) };
        Ok(Arc::new(Self { name, pid, pidfd: pidfd.map_err(std::io::Error::from)?, cgroup, cpus }))
    }

    /// Opens something of the guest's in `/proc`.
    fn open(&self, name: &str) -> Result<OwnedFd> {
        let file = std::fs::File::open(format!("/proc/{}/{name}", self.pid.as_raw_pid()));
        // The pid named the guest when the file was opened only if the guest is still there afterwards.
        rustix::process::pidfd_send_signal(&self.pidfd, Signal::CONT).context("the guest has ended")?;
        Ok(file.context("the guest has ended")?.into())
    }

    /// The work, which blocks, of applying `limits`.
    pub(super) fn limiter(
        &self,
        limits: Limits,
    ) -> Result<impl FnOnce(Cgroup) -> Result<()> + Send + 'static> {
        let (root, cpus) = (self.open("root")?, self.cpus.assign(&self.name, limits.cpus));
        Ok(move |cgroup: Cgroup| {
            cgroup.set_limits(limits, &cpus)?;
            mounts::limit_shared_memory(&root, limits.memory_bytes / 2).context("cannot size /dev/shm")
        })
    }

    async fn with_cgroup(&self, action: impl FnOnce(Cgroup) -> Result<()> + Send + 'static) -> Result<()> {
        let cgroup = self.cgroup.clone();
        spawn_blocking(|| action(cgroup)).await?
    }

    /// The guest listens on an abstract name in its own network namespace, so there is no path to resolve.
    fn dial(&self) -> Result<UnixStream> {
        let enter = |namespace: OwnedFd| {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
        };
        let home = std::fs::File::open("/proc/thread-self/ns/net")?;
        enter(self.network_namespace()?)?;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None);
        if enter(home.into()).is_err() {
            // This thread would go on to do the server's work from inside a sandbox's network.
            std::process::abort();
        }
        let socket = socket?;
        rustix::net::connect(&socket, &launch::guest_address()?)?;
        ensure!(rustix::net::sockopt::socket_peercred(&socket)?.pid == self.pid, "something else answered");
        Ok(socket.into())
    }
}

#[async_trait]
impl Instance for Container {
    fn network_namespace(&self) -> Result<OwnedFd> {
        self.open("ns/net")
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
        self.with_cgroup(|cgroup| cgroup.freeze()).await
    }

    async fn thaw(&self) -> Result<()> {
        self.with_cgroup(|cgroup| cgroup.thaw()).await
    }

    async fn set_limits(&self, limits: Limits) -> Result<()> {
        self.with_cgroup(self.limiter(limits)?).await
    }

    fn usage(&self) -> Result<Usage> {
        self.cgroup.usage()
    }

    fn is_alive(&self) -> bool {
        self.network_namespace().is_ok()
    }

    async fn ended(&self) {
        drop(self.pidfd.readable().await);
    }

    async fn stop(&self) -> Result<()> {
        // It fails only if the guest has ended already.
        let _ = rustix::process::pidfd_send_signal(&self.pidfd, Signal::KILL);
        self.with_cgroup(|cgroup| cgroup.kill()).await?;
        // PID 1 ends last, and the root is unmounted as the last process leaves its namespace.
        self.ended().await;
        self.cpus.release(&self.name);
        self.with_cgroup(|cgroup| cgroup.destroy()).await
    }
}
