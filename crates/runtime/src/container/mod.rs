//! Sandboxes made of namespaces, cgroups and seccomp.

mod attach;
mod bucket;
pub(crate) mod cgroup;
pub(crate) mod cpus;
mod criu;
pub(crate) mod helper;
pub(crate) mod init;
mod instance;
pub(crate) mod launch;
mod mount_table;
pub(crate) mod mounts;
mod processes;
mod restore;
mod seccomp;
pub mod supervisor;
pub mod tree;
pub(crate) mod user_namespace;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use tokio::task::spawn_blocking;

pub use self::bucket::{BucketSpec, Buckets};
use self::cgroup::{Cgroup, Hierarchies};
use self::criu::Criu;
pub use self::criu::version as check_criu;
pub use self::helper::run_if_helper;
use self::instance::Container;
pub use self::mounts::check_overlayfs;
pub use self::user_namespace::{ID_COUNT, ROOT_ID, check_user_namespaces};
use crate::host::Host;
use crate::{Image, Instance, Layers, Limits, Mode, Mount, Runtime, Wiring, walled};

/// Says which cgroup version this machine has, or why neither can be used.
pub fn check_cgroups() -> Result<&'static str> {
    Ok(if Hierarchies::find("")?.is_v2() { "v2" } else { "v1" })
}

#[derive(Debug, Clone)]
pub(crate) struct Containers {
    host: Arc<Host>,
    criu: Arc<Criu>,
}

impl Containers {
    /// Blocks.
    pub(crate) fn open(host: &Arc<Host>, criu: &Path) -> Result<Self> {
        Ok(Self { host: host.clone(), criu: Criu::open(criu, &host.home, &host.guests)?.into() })
    }
}

#[async_trait]
impl Runtime for Containers {
    /// A server does not start without what they need.
    async fn require_usable(&self) -> Result<()> {
        Ok(())
    }

    async fn check(&self) -> Result<String> {
        self.probe().await
    }

    async fn boot(
        &self,
        name: &str,
        layers: Layers,
        limits: Limits,
        mode: Mode,
        wiring: Wiring<'_>,
    ) -> Result<Arc<dyn Instance>> {
        let cgroup = Cgroup::new(&self.host.hierarchies, name);
        let spec = launch::Spec {
            layers,
            mode,
            guest: self.host.guest.clone(),
            cgroups: cgroup.views(),
            owner: user_namespace::owner_for(name),
        };
        let (this, leftover) = (self.clone(), cgroup.clone());
        let launched = spawn_blocking(move || {
            cgroup.create().context("cannot make the sandbox's cgroups")?;
            let pid = launch::launch(&spec)?;
            cgroup.finish().context("cannot set up the sandbox's cgroups")?;
            if mode == Mode::Docker {
                cgroup.delegate().context("cannot give the sandbox its cgroups")?;
            }
            let container = Container::new(pid, cgroup.clone(), this)?;
            container.limiter(limits)?(cgroup)?;
            anyhow::Ok(container)
        });
        let booted = async {
            let container = launched.await??;
            wiring(container.init.network_namespace()?).await.map(|()| container)
        };
        Ok(self.host.or_clean_up(booted.await, leftover).await?)
    }

    async fn restore(
        &self,
        name: &str,
        layers: Layers,
        limits: Limits,
        image: &Image,
        mounts: &[Mount],
        wiring: Wiring<'_>,
    ) -> Result<Arc<dyn Instance>> {
        let cgroup = Cgroup::new(&self.host.hierarchies, name);
        let revived = self.revive(&cgroup, layers, limits, image, mounts, wiring).await;
        Ok(self.host.or_clean_up(revived, cgroup).await?)
    }

    fn revision(&self) -> String {
        format!("{} {}", self.host.guest.display(), criu::kernel())
    }

    async fn adopt(&self) -> Result<Vec<(String, Arc<dyn Instance>)>> {
        let this = self.clone();
        spawn_blocking(move || {
            let mut alive: Vec<(_, Arc<dyn Instance>)> = Vec::new();
            let is_own = |name: &String| !name.starts_with(bucket::PREFIX) && !walled::owns(name);
            for name in this.host.hierarchies.children()?.into_iter().filter(is_own) {
                let cgroup = Cgroup::new(&this.host.hierarchies, &name);
                // An earlier server's CRIU may still be at work. Where there is no lock, there is no guest.
                drop(cgroup.lock());
                match cgroup.guest() {
                    Some(pid) => {
                        cgroup.house_guest(pid).and_then(|()| cgroup.thaw_guest())?;
                        cgroup.freeze_if_stopped(pid)?;
                        alive.push((name, Container::new(pid, cgroup, this.clone())?));
                    }
                    None => cgroup.destroy()?,
                }
            }
            Ok(alive)
        })
        .await?
    }
}
