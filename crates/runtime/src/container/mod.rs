//! Sandboxes made of namespaces, cgroups and seccomp.

mod cgroup;
mod cpus;
mod helper;
mod instance;
mod launch;
mod mounts;
mod seccomp;
mod unpack;
mod user_namespace;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use tokio::task::spawn_blocking;

use self::cgroup::{Cgroup, Hierarchies};
use self::cpus::CpuPool;
pub use self::helper::run_if_helper;
use self::instance::Container;
pub use self::launch::HOSTNAME;
pub use self::mounts::check_overlayfs;
pub use self::unpack::{Unpacked, unpack_root};
pub use self::user_namespace::check_user_namespaces;
use crate::{Instance, Layers, Limits, Runtime};

static GUEST: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest"));

/// Says which cgroup version this machine has, or why neither can be used.
pub fn check_cgroups() -> Result<&'static str> {
    Ok(if Hierarchies::find("")?.is_v2() { "v2" } else { "v1" })
}

#[derive(Debug)]
pub struct Containers {
    hierarchies: Arc<Hierarchies>,
    cpus: Arc<CpuPool>,
    guest: PathBuf,
}

impl Containers {
    /// `owner` tells this server's cgroups from those of others on the machine. Blocks.
    pub fn open(owner: &str, guests: &Path) -> Result<Self> {
        let hierarchies = Hierarchies::find(&format!("hibernal-{owner}"))?;
        hierarchies.prepare().context("cannot set up cgroups")?;
        let cpus = CpuPool::new(hierarchies.cpus()?);
        let guest = install_guest(guests).context("cannot install the guest")?;
        Ok(Self { hierarchies: Arc::new(hierarchies), cpus: Arc::new(cpus), guest })
    }

    /// How many CPUs one sandbox can be given.
    pub fn cpu_count(&self) -> u32 {
        self.cpus.count()
    }
}

/// Guests are kept by hash, as running sandboxes go on using the one that they started with.
fn install_guest(directory: &Path) -> Result<PathBuf> {
    let path = directory.join(&blake3::hash(GUEST).to_hex()[..32]);
    if !fs::read(&path).is_ok_and(|installed| installed == GUEST) {
        let draft = path.with_extension("new");
        fs::create_dir_all(directory)?;
        fs::write(&draft, GUEST)?;
        fs::set_permissions(&draft, fs::Permissions::from_mode(0o555))?;
        fs::rename(draft, &path)?;
    }
    Ok(path)
}

#[async_trait]
impl Runtime for Containers {
    async fn boot(&self, name: &str, layers: Layers, limits: Limits) -> Result<Arc<dyn Instance>> {
        let cgroup = Cgroup::new(&self.hierarchies, name);
        let spec = launch::Spec {
            layers,
            guest: self.guest.clone(),
            cgroups: cgroup.views(),
            owner: user_namespace::owner_for(name),
        };
        let (name, cpus, leftover) = (name.to_owned(), self.cpus.clone(), cgroup.clone());
        let booted = spawn_blocking(move || {
            cgroup.create().context("cannot make the sandbox's cgroups")?;
            let pid = launch::launch(&spec)?;
            cgroup.finish().context("cannot set up the sandbox's cgroups")?;
            let container = Container::new(name, pid, cgroup.clone(), cpus)?;
            container.limiter(limits)?(cgroup)?;
            anyhow::Ok(container)
        });
        match booted.await? {
            Ok(container) => Ok(container),
            Err(error) => {
                spawn_blocking(move || leftover.destroy()).await??;
                Err(error)
            }
        }
    }

    async fn adopt(&self) -> Result<Vec<(String, Arc<dyn Instance>)>> {
        let (hierarchies, cpus) = (self.hierarchies.clone(), self.cpus.clone());
        spawn_blocking(move || {
            let mut alive: Vec<(_, Arc<dyn Instance>)> = Vec::new();
            for name in hierarchies.children()? {
                let cgroup = Cgroup::new(&hierarchies, &name);
                match cgroup
                    .guest()
                    .map(|pid| Container::new(name.clone(), pid, cgroup.clone(), cpus.clone()))
                {
                    Some(container) => alive.push((name, container?)),
                    None => cgroup.destroy()?,
                }
            }
            Ok(alive)
        })
        .await?
    }

    async fn release(&self) -> Result<()> {
        let hierarchies = self.hierarchies.clone();
        spawn_blocking(move || hierarchies.remove()).await?
    }
}
