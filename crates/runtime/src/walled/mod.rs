//! Sandboxes with a kernel of their own, which is a program on the host: runsc, or QEMU.
//!
//! That program runs in a [jail](jail), with the cgroups and the link that a container would have. All else is asked of the
//! guest, over a [line](line).

pub(crate) mod disk;
mod gvisor;
mod initramfs;
mod instance;
pub(crate) mod jail;
mod line;
mod qemu;
mod qmp;

use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use async_trait::async_trait;
use hibernal_protocol::Isolation;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

pub(crate) use self::gvisor::Gvisor;
use self::instance::Walled;
use self::jail::{Inmate, Jail};
use self::line::Line;
pub(crate) use self::qemu::Qemu;
use crate::container::cgroup::Cgroup;
use crate::container::init::Init;
use crate::host::Host;
use crate::manifest::Manifest;
use crate::{Image, Instance, Layers, Limits, Mode, Mount, Runtime, Wiring, no_network};

const FACTS: &str = "facts.json";
const PROBE: &str = "probe";
/// An emulated CPU that shares a real one with many others is slow.
const BOOT_PATIENCE: Duration = Duration::from_secs(120);
const PROBE_PATIENCE: Duration = Duration::from_secs(10);
/// How long a probe that has failed is believed.
const PROBE_RETRY: Duration = Duration::from_secs(60);

/// Whether a cgroup is a jail's.
pub(crate) fn owns(cgroup: &str) -> bool {
    cgroup.split_once('.').is_some_and(|(prefix, _)| prefix.parse::<Isolation>().is_ok())
}

/// What is to be started.
#[derive(Debug)]
struct Start {
    /// The sandbox's own, in which its line is. The jail sees only what it is shown of it.
    directory: PathBuf,
    layers: Layers,
    limits: Limits,
    mode: Mode,
    guest: PathBuf,
    image: Option<PathBuf>,
}

/// What a later server has to know of a jail.
#[derive(Debug, Serialize, Deserialize)]
struct Facts {
    pid: i32,
    guest: String,
    machine: String,
    upper: PathBuf,
    limits: Limits,
}

/// The program that gives a sandbox its kernel.
#[async_trait]
trait Kernel: Debug + Send + Sync + 'static {
    fn isolation(&self) -> Isolation;

    /// Says which programs it would use, or what to install. Blocks.
    fn find(&self) -> Result<String>;

    /// What to say if a boot fails, for one of which only a boot shows whether it works.
    fn doubt(&self) -> Option<&'static str> {
        None
    }

    /// Blocks.
    fn inmate(&self, start: &Start) -> Result<Inmate>;

    /// What the program may take of the host.
    fn allowance(&self, limits: Limits) -> Limits;

    /// What an image has to have been made on.
    fn machine(&self, limits: Limits) -> String;

    /// The versions of what `find` has found.
    fn revision(&self) -> String;

    /// Writes to an empty directory. The workload is held, and the guest stays as it is until `proceed`, or longer.
    async fn dump(&self, init: &Init, cgroup: &Cgroup, directory: &Path, image: &Path) -> Result<()>;

    /// After a dump, whether that has ended or not.
    async fn proceed(&self, _directory: &Path) -> Result<()> {
        Ok(())
    }

    /// Grows the disk, if it is a device, and returns its size.
    async fn fit_disk(&self, _directory: &Path, _upper: &Path, _limits: Limits) -> Result<Option<u64>> {
        Ok(None)
    }
}

#[derive(Debug)]
pub(crate) struct Walls {
    host: Arc<Host>,
    kernel: Arc<dyn Kernel>,
    /// The last finding of `require_usable`, and when that was.
    verdict: Mutex<Option<(Result<(), String>, Instant)>>,
}

impl Walls {
    #[expect(private_bounds)]
    pub(crate) fn new(host: &Arc<Host>, kernel: impl Kernel) -> Self {
        Self { host: host.clone(), kernel: Arc::new(kernel), verdict: Mutex::default() }
    }

    fn cgroup(&self, name: &str) -> Cgroup {
        Cgroup::new(&self.host.hierarchies, &format!("{}.{name}", self.kernel.isolation()))
    }

    async fn find(&self) -> Result<String> {
        let kernel = self.kernel.clone();
        spawn_blocking(move || kernel.find()).await?
    }

    fn start_of(&self, name: &str, layers: Layers, limits: Limits, mode: Mode) -> Start {
        let directory = self.host.home.join(self.cgroup(name).name());
        Start { directory, layers, limits, mode, guest: self.host.guest.clone(), image: None }
    }

    /// Returns once the guest answers. A restored workload is still held.
    async fn start(
        &self,
        name: &str,
        start: Start,
        wiring: Wiring<'_>,
        patience: Duration,
    ) -> Result<Arc<Walled>> {
        let (cgroup, directory) = (self.cgroup(name), start.directory.clone());
        let started = async {
            let unrun = start.image.as_ref().map(|_| self.host.note_unrun(name)).transpose()?;
            let (host, kernel, own) = (self.host.clone(), self.kernel.clone(), cgroup.clone());
            let (walled, jail) = spawn_blocking(move || build_jail(host, kernel, own, &start)).await??;
            wiring(walled.init.network_namespace()?).await?;
            unrun.map(fs::remove_file).transpose()?;
            jail.start_inmate()?;
            walled.await_guest(patience).await.map(|()| walled)
        };
        let started = self.host.or_clean_up(started.await, cgroup.clone()).await;
        started.inspect_err(|_| drop(fs::remove_dir_all(directory)))
    }

    async fn boot_within(
        &self,
        name: &str,
        start: Start,
        wiring: Wiring<'_>,
        patience: Duration,
    ) -> Result<Arc<Walled>> {
        let limits = start.limits;
        let walled = self.start(name, start, wiring, patience).await?;
        let ready = async { walled.thaw().await.and(walled.set_limits(limits).await) };
        or_stop(ready.await, walled).await
    }

    /// With `whole` it also dumps and restores.
    async fn probe(&self, whole: bool) -> Result<()> {
        let (scratch, layers) = self.host.empty_root()?;
        if self.kernel.isolation().has_disk_image() {
            disk::make(&self.host, &layers).await?;
        }
        let limits = Limits { cpus: 1, memory_bytes: 256 << 20, pids: 16, disk_bytes: 0 };
        let patience = self.kernel.doubt().map_or(BOOT_PATIENCE, |_| PROBE_PATIENCE);
        let start = self.start_of(PROBE, layers.clone(), limits, Mode::Plain);
        let booted = self.boot_within(PROBE, start, no_network(), patience).await;
        let first = booted.with_context(|| self.kernel.doubt().unwrap_or("it does not boot"))?;
        if !whole {
            return first.stop().await;
        }
        let image = Image { directory: scratch.path().join("image"), frozen: false };
        let dumped = async {
            fs::create_dir(&image.directory)?;
            first.pause().await?;
            first.dump(&image.directory, &[]).await
        };
        let dumped = dumped.await;
        first.stop().await.and(dumped).context("its memory cannot be dumped")?;
        let second = self.restore(PROBE, layers, limits, &image, &[], no_network()).await;
        second.context("its memory cannot be restored")?.stop().await
    }
}

/// Blocks.
fn build_jail(
    host: Arc<Host>,
    kernel: Arc<dyn Kernel>,
    cgroup: Cgroup,
    start: &Start,
) -> Result<(Arc<Walled>, Jail)> {
    drop(fs::remove_dir_all(&start.directory));
    fs::create_dir(&start.directory)?;
    line::make(&start.directory)?;
    let (line, inmate) = (Line::open(&start.directory)?, kernel.inmate(start)?);
    cgroup.create().and_then(|()| cgroup.finish()).context("cannot make the sandbox's cgroups")?;
    cgroup.set_limits(kernel.allowance(start.limits), &host.cpus.assign(cgroup.name(), start.limits.cpus))?;
    let jail = Jail::build(inmate, &cgroup, &start.directory)?;
    let guest = start.guest.file_name().unwrap_or_default().to_string_lossy().into();
    let facts = Facts {
        machine: kernel.machine(start.limits),
        pid: jail.pid.as_raw_pid(),
        guest,
        upper: start.layers.upper.clone(),
        limits: start.limits,
    };
    fs::write(start.directory.join(FACTS), serde_json::to_vec(&facts)?)?;
    Ok((Walled::new(host, kernel, cgroup, facts, line, false)?, jail))
}

async fn or_stop(ready: Result<()>, walled: Arc<Walled>) -> Result<Arc<Walled>> {
    match ready {
        Ok(()) => Ok(walled),
        Err(error) => walled.stop().await.and(Err(error)),
    }
}

#[async_trait]
impl Runtime for Walls {
    async fn require_usable(&self) -> Result<()> {
        let mut verdict = self.verdict.lock().await;
        match &*verdict {
            Some((Ok(()), _)) => return Ok(()),
            Some((Err(problem), at)) if at.elapsed() < PROBE_RETRY => return Err(anyhow!("{problem}")),
            _ => self.find().await?,
        };
        let found = if self.kernel.doubt().is_some() { self.probe(false).await } else { Ok(()) };
        *verdict = Some((found.as_ref().copied().map_err(|error| format!("{error:#}")), Instant::now()));
        found
    }

    async fn check(&self) -> Result<String> {
        let (_alone, programs) = (self.verdict.lock().await, self.find().await?);
        self.probe(true).await.map(|()| programs)
    }

    async fn boot(
        &self,
        name: &str,
        layers: Layers,
        limits: Limits,
        mode: Mode,
        wiring: Wiring<'_>,
    ) -> Result<Arc<dyn Instance>> {
        Ok(self.boot_within(name, self.start_of(name, layers, limits, mode), wiring, BOOT_PATIENCE).await?)
    }

    async fn restore(
        &self,
        name: &str,
        layers: Layers,
        limits: Limits,
        image: &Image,
        _mounts: &[Mount],
        wiring: Wiring<'_>,
    ) -> Result<Arc<dyn Instance>> {
        let (manifest, machine) =
            (Manifest::read_for(&image.directory, self.kernel.isolation())?, self.kernel.machine(limits));
        ensure!(
            manifest.kernel == machine,
            "the image was made on {}, and this is {machine}",
            manifest.kernel
        );
        let start = Start {
            guest: manifest.guest_among(&self.host.guests)?,
            image: Some(image.directory.clone()),
            ..self.start_of(name, layers, limits, Mode::Plain)
        };
        let walled = self.start(name, start, wiring, BOOT_PATIENCE).await?;
        let ready = async {
            walled.set_limits(limits).await?;
            if image.frozen { Ok(()) } else { walled.thaw().await }
        };
        Ok(or_stop(ready.await, walled).await?)
    }

    fn revision(&self) -> String {
        format!("{} {} {}", self.host.guest.display(), self.kernel.isolation(), self.kernel.revision())
    }

    async fn adopt(&self) -> Result<Vec<(String, Arc<dyn Instance>)>> {
        let (host, kernel, prefix) =
            (self.host.clone(), self.kernel.clone(), self.cgroup("").name().to_owned());
        spawn_blocking(move || {
            let mut alive: Vec<(_, Arc<dyn Instance>)> = Vec::new();
            for child in host.hierarchies.children()? {
                let Some(name) = child.strip_prefix(&prefix) else { continue };
                let (cgroup, directory) = (Cgroup::new(&host.hierarchies, &child), host.home.join(&child));
                let take_over = || {
                    let facts: Facts = serde_json::from_slice(&fs::read(directory.join(FACTS))?)?;
                    ensure!(Pid::from_raw(facts.pid).is_some_and(|pid| cgroup.workload().contains(&pid)));
                    Walled::new(
                        host.clone(),
                        kernel.clone(),
                        cgroup.clone(),
                        facts,
                        Line::open(&directory)?,
                        true,
                    )
                };
                match take_over() {
                    Ok(walled) => alive.push((name.into(), walled)),
                    Err(_) => cgroup.destroy().map(|()| drop(fs::remove_dir_all(&directory)))?,
                }
            }
            Ok(alive)
        })
        .await?
    }
}

/// The file that `program` names, and the first line of what it prints for `--version`. Blocks.
fn locate(program: &Path, advice: &str) -> Result<(PathBuf, String)> {
    let missing = || format!("{} is missing; {advice}", program.display());
    let path = which::which(program).ok().with_context(missing)?.canonicalize()?;
    let output = std::process::Command::new(&path).arg("--version").output();
    let output = output.with_context(|| format!("cannot run {}; {advice}", path.display()))?;
    Ok((path, String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or_default().into()))
}
