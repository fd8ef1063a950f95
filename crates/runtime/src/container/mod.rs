//! Sandboxes made of namespaces, cgroups and seccomp.

mod attach;
mod bucket;
mod cgroup;
mod cpus;
mod criu;

mod helper;
mod instance;
mod launch;

mod mount_table;
mod mounts;
mod processes;
mod restore;
mod seccomp;
pub mod supervisor;
pub mod tree;
mod user_namespace;

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use tokio::task::spawn_blocking;

pub use self::bucket::{BucketSpec, Buckets};
use self::cgroup::{Cgroup, Hierarchies};
use self::cpus::CpuPool;
use self::criu::Criu;
pub use self::criu::version as check_criu;
pub use self::helper::run_if_helper;
use self::instance::Container;
pub use self::launch::HOSTNAME;
pub use self::mounts::check_overlayfs;
pub use self::user_namespace::{ID_COUNT, ROOT_ID, check_user_namespaces};
use crate::{Image, Instance, Layers, Limits, Mode, Mount, Runtime, Wiring};

static GUEST: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/hibernal-guest"));

/// Says which cgroup version this machine has, or why neither can be used.
pub fn check_cgroups() -> Result<&'static str> {
    Ok(if Hierarchies::find("")?.is_v2() { "v2" } else { "v1" })
}

#[derive(Debug)]
pub struct Containers {
    hierarchies: Arc<Hierarchies>,
    shared: Arc<Shared>,
    guest: PathBuf,
}

/// What every container uses.
#[derive(Debug)]
struct Shared {
    cpus: CpuPool,
    criu: Criu,
}

impl Containers {
    /// `owner` tells this server's cgroups from those of others on the machine. Blocks.
    pub fn open(owner: &str, guests: &Path, run_directory: &Path, criu: &Path) -> Result<Self> {
        let hierarchies = Hierarchies::of_server(owner)?;
        hierarchies.prepare().context("cannot set up cgroups")?;
        let cpus = CpuPool::new(hierarchies.cpus()?);
        let guest = install_guest(guests, GUEST).context("cannot install the guest")?;
        let criu =
            Criu::open(criu, &run_directory.join("criu"), guests).context("cannot make a place for CRIU")?;
        Ok(Self { hierarchies: Arc::new(hierarchies), shared: Arc::new(Shared { cpus, criu }), guest })
    }

    pub fn buckets(&self, rclone: &Path) -> Buckets {
        Buckets::new(&self.hierarchies, rclone)
    }

    /// How many CPUs one sandbox can be given.
    pub fn cpu_count(&self) -> u32 {
        self.shared.cpus.count()
    }

    async fn or_clean_up(
        &self,
        started: Result<Arc<Container>>,
        cgroup: Cgroup,
    ) -> Result<Arc<dyn Instance>> {
        if started.is_err() {
            self.shared.cpus.release(cgroup.name());
            spawn_blocking(move || cgroup.destroy()).await??;
        }
        Ok(started?)
    }
}

/// Guests are kept by hash, as running sandboxes and memory images go on using the one that they started with.
fn install_guest(directory: &Path, program: &[u8]) -> Result<PathBuf> {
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

#[async_trait]
impl Runtime for Containers {
    async fn boot(
        &self,
        name: &str,
        layers: Layers,
        limits: Limits,
        mode: Mode,
    ) -> Result<Arc<dyn Instance>> {
        let cgroup = Cgroup::new(&self.hierarchies, name);
        let spec = launch::Spec {
            layers,
            mode,
            guest: self.guest.clone(),
            cgroups: cgroup.views(),
            owner: user_namespace::owner_for(name),
        };
        let (shared, leftover) = (self.shared.clone(), cgroup.clone());
        let booted = spawn_blocking(move || {
            cgroup.create().context("cannot make the sandbox's cgroups")?;
            let pid = launch::launch(&spec)?;
            cgroup.finish().context("cannot set up the sandbox's cgroups")?;
            if mode == Mode::Docker {
                cgroup.delegate().context("cannot give the sandbox its cgroups")?;
            }
            let container = Container::new(pid, cgroup.clone(), shared)?;
            container.limiter(limits)?(cgroup)?;
            Ok(container)
        });
        self.or_clean_up(booted.await?, leftover).await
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
        let cgroup = Cgroup::new(&self.hierarchies, name);
        self.or_clean_up(self.revive(&cgroup, layers, limits, image, mounts, wiring).await, cgroup).await
    }

    fn revision(&self) -> String {
        format!("{} {}", self.guest.display(), criu::kernel())
    }

    fn unrun(&self) -> Vec<String> {
        let files = fs::read_dir(self.unrun_directory()).into_iter().flatten().flatten();
        files.filter_map(|file| file.file_name().into_string().ok()).collect()
    }

    fn guest_of(&self, image: &Path) -> Result<Vec<u8>> {
        Ok(fs::read(self.shared.criu.guest_for(image)?)?)
    }

    fn add_guest(&self, program: &[u8]) -> Result<()> {
        install_guest(&self.guest.with_file_name(""), program).map(drop)
    }

    async fn check_hibernation(&self) -> Result<String> {
        self.probe().await
    }

    async fn adopt(&self) -> Result<Vec<(String, Arc<dyn Instance>)>> {
        let (hierarchies, shared) = (self.hierarchies.clone(), self.shared.clone());
        spawn_blocking(move || {
            let mut alive: Vec<(_, Arc<dyn Instance>)> = Vec::new();
            for name in hierarchies.children()?.into_iter().filter(|name| !name.starts_with(bucket::PREFIX)) {
                let cgroup = Cgroup::new(&hierarchies, &name);
                // An earlier server's CRIU may still be at work. Where there is no lock, there is no guest.
                drop(cgroup.lock());
                match cgroup.guest() {
                    Some(pid) => {
                        cgroup.house_guest(pid).and_then(|()| cgroup.thaw_guest())?;
                        cgroup.freeze_if_stopped(pid)?;
                        alive.push((name, Container::new(pid, cgroup, shared.clone())?));
                    }
                    None => cgroup.destroy()?,
                }
            }
            Ok(alive)
        })
        .await?
    }

    async fn release(&self) -> Result<()> {
        let (hierarchies, shared) = (self.hierarchies.clone(), self.shared.clone());
        spawn_blocking(move || hierarchies.remove().and(shared.criu.release())).await?
    }
}
