//! Doing things inside a network namespace.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use rustix::thread::{LinkNameSpaceType, UnshareFlags};
use tokio::sync::oneshot;

#[derive(Debug, Clone)]
pub(crate) struct Namespace(Arc<OwnedFd>);

impl From<OwnedFd> for Namespace {
    fn from(descriptor: OwnedFd) -> Self {
        Self(Arc::new(descriptor))
    }
}

impl Namespace {
    /// Opens the namespace that is mounted at `path`, making one if there is none. The mount keeps it alive
    /// while no server runs.
    pub(crate) async fn pinned_at(path: &Path) -> Result<Self> {
        let path = path.to_owned();
        on_own_thread(move || {
            if !rustix::fs::statfs(&path).is_ok_and(|found| found.f_type == libc::NSFS_MAGIC) {
                File::create(&path)?;
                // SAFETY: only unsharing the descriptor table could invalidate anything.
                unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
                rustix::mount::mount_bind("/proc/thread-self/ns/net", &path)?;
            }
            Ok(OwnedFd::from(File::open(path)?).into())
        })
        .await
    }

    pub(crate) fn raw(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    /// Sockets that `action` opens and programs that it starts stay in the namespace.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        action: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let descriptor = self.0.clone();
        on_own_thread(move || {
            rustix::thread::move_into_link_name_space(descriptor.as_fd(), Some(LinkNameSpaceType::Network))?;
            action()
        })
        .await
    }

    pub(crate) async fn netlink(&self) -> Result<rtnetlink::Handle> {
        self.run(netlink).await
    }
}

/// Connects to the calling thread's namespace, until the handle is dropped.
pub(crate) fn netlink() -> Result<rtnetlink::Handle> {
    let (connection, handle, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);
    Ok(handle)
}

async fn on_own_thread<T: Send + 'static>(action: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (done, result) = oneshot::channel();
    let runtime = tokio::runtime::Handle::current();
    std::thread::Builder::new().spawn(move || {
        let _runtime = runtime.enter();
        drop(done.send(action()));
    })?;
    result.await?
}
