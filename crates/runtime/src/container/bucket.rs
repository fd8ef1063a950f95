//! The rclone behind a bucket mount. It outlives the server in a cgroup by which it is found again, and its mount is
//! in a namespace of its own, which ends with it.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::mount::MountAttrFlags;
use rustix::process::Pid;
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::task::spawn_blocking;

use super::cgroup::{Cgroup, Hierarchies};
use super::{ROOT_ID, helper, mount_table, mounts};
use crate::{Source, Wiring};

/// Tells these cgroups from those of sandboxes.
pub(super) const PREFIX: &str = "bucket-";
const MEMORY: u64 = 1 << 30;
const PATIENCE: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(10);
const COMPLAINT: usize = 500;
const LONGEST_LOG: u64 = 1 << 20;
const REMOTE: &str = "bucket";
/// These are in the cache's directory.
const MOUNT_POINT: &str = "mount";
const LOG: &str = "log";
const METADATA: &str = "vfsMeta";

#[derive(Debug, Clone)]
pub struct Buckets {
    hierarchies: Arc<Hierarchies>,
    program: PathBuf,
}

pub struct BucketSpec {
    pub location: String,
    /// Those of rclone's S3 backend. They reach it as variables, which only root can read.
    pub options: Vec<(&'static str, String)>,
    pub cache: PathBuf,
    pub read_only: bool,
    /// With one, rclone gets a network namespace of its own, in which this is the name server.
    pub resolver: Option<Ipv4Addr>,
}

impl std::fmt::Debug for BucketSpec {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("BucketSpec").field("location", &self.location).finish_non_exhaustive()
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    program: PathBuf,
    cgroup: Cgroup,
    location: String,
    cache: PathBuf,
    read_only: bool,
    resolver: Option<Ipv4Addr>,
}

impl Buckets {
    pub(crate) fn new(hierarchies: &Arc<Hierarchies>, program: &Path) -> Self {
        Self { hierarchies: hierarchies.clone(), program: program.into() }
    }

    fn cgroup(&self, id: u64) -> Cgroup {
        Cgroup::new(&self.hierarchies, &format!("{PREFIX}{id:012x}"))
    }

    /// `None` unless its rclone is running, and has mounted the bucket.
    pub fn find(&self, id: u64, cache: &Path) -> Option<Source> {
        let ending = format!("{id:012x}/{MOUNT_POINT}");
        let has_mounted =
            |pid: &Pid| mount_table::of(*pid).iter().any(|mounted| mounted.at.ends_with(&ending));
        // Its children, such as `fusermount`, see the mount too, but are soon gone.
        let is_rclone = |pid: &Pid| rustix::process::getpgid(Some(*pid)) == Ok(*pid);
        let process =
            self.cgroup(id).workload().into_iter().filter(is_rclone).find(has_mounted)?.as_raw_pid();
        Some(Source { process: Some(process), base: cache.join(MOUNT_POINT), below: PathBuf::new() })
    }

    /// It takes up the uploads that an earlier one has left in the cache.
    pub async fn start(&self, id: u64, spec: BucketSpec, wiring: Wiring<'_>) -> Result<Source> {
        self.stop(id).await?;
        let started = tokio::time::timeout(PATIENCE, self.launch(id, spec, wiring)).await;
        match started.context("the bucket does not answer").flatten() {
            Err(error) => self.stop(id).await.and(Err(error)),
            started => started,
        }
    }

    async fn launch(&self, id: u64, spec: BucketSpec, wiring: Wiring<'_>) -> Result<Source> {
        let BucketSpec { location, options, cache, read_only, resolver } = spec;
        let (cgroup, program) = (self.cgroup(id), self.program.clone());
        cgroup.create().and_then(|()| cgroup.finish()).and_then(|()| cgroup.limit_memory(MEMORY))?;
        let job = Job { program, cgroup, location, cache: cache.clone(), read_only, resolver };
        let mut command = tokio::process::Command::from(helper::command(helper::BUCKET, &job)?);
        let options = options.into_iter().chain([("type", "s3".into()), ("no_check_bucket", "true".into())]);
        command.envs(
            options.map(|(name, value)| (format!("RCLONE_CONFIG_{REMOTE}_{name}").to_uppercase(), value)),
        );
        command.envs(
            ["PATH", "SSL_CERT_FILE", "SSL_CERT_DIR"]
                .map(|name| Some((name, std::env::var_os(name)?)))
                .into_iter()
                .flatten(),
        );
        let log = File::options().create(true).append(true).open(cache.join(LOG))?;
        log.set_len(0)?;
        let mut child = command.stdin(Stdio::piped()).stderr(log).process_group(0).spawn()?;
        let (mut output, mut input) =
            child.stdout.take().zip(child.stdin.take()).context("the helper has no pipes")?;
        // It closes its output once it has its namespaces, and then waits for its input.
        tokio::io::copy(&mut output, &mut tokio::io::sink()).await?;
        if let Some(Ok(namespace)) =
            child.id().filter(|_| resolver.is_some()).map(|pid| File::open(format!("/proc/{pid}/ns/net")))
        {
            wiring(OwnedFd::from(namespace)).await?;
        }
        drop(input.write_all(&[0]).await);
        while child.try_wait()?.is_none() {
            if let Some(source) = self.find(id, &cache) {
                tokio::spawn(async move { child.wait().await });
                return Ok(source);
            }
            tokio::time::sleep(POLL).await;
        }
        bail!(Self::complaint(&cache))
    }

    pub async fn stop(&self, id: u64) -> Result<()> {
        let cgroup = self.cgroup(id);
        spawn_blocking(move || cgroup.destroy()).await?
    }

    /// The last thing that its rclone has said.
    pub fn complaint(cache: &Path) -> String {
        let mut tail = [0; COMPLAINT];
        let read = |log: File| log.read_at(&mut tail, log.metadata()?.len().saturating_sub(COMPLAINT as u64));
        let count = File::open(cache.join(LOG)).and_then(read).unwrap_or_default();
        String::from_utf8_lossy(&tail[..count]).split_whitespace().collect::<Vec<_>>().join(" ")
    }

    /// Whether the bucket has answered, with a refusal that trying again will not change. rclone has no exit code for it.
    pub fn is_refusal(complaint: &str) -> bool {
        ["status code: 4", "StatusCode: 4", "not found"].iter().any(|sign| complaint.contains(sign))
    }

    /// The log shares the cache's quota.
    pub fn trim_log(cache: &Path) -> io::Result<()> {
        let log = File::options().append(true).open(cache.join(LOG))?;
        if log.metadata()?.len() > LONGEST_LOG { log.set_len(0) } else { Ok(()) }
    }

    /// The files whose changes are not in the bucket, each as `<bucket>/<key>`. Blocks.
    pub fn pending(cache: &Path) -> Vec<PathBuf> {
        #[derive(Deserialize)]
        struct Item {
            #[serde(rename = "Dirty")]
            is_dirty: bool,
        }
        // One that cannot be parsed is being written.
        let is_clean = |text: Vec<u8>| serde_json::from_slice(&text).is_ok_and(|item: Item| !item.is_dirty);
        let top = cache.join(METADATA);
        let files =
            walkdir::WalkDir::new(&top).into_iter().flatten().filter(|found| found.file_type().is_file());
        let dirty = files.filter(|file| fs::read(file.path()).is_ok_and(|text| !is_clean(text)));
        // The first directory is named for the remote.
        dirty.filter_map(|file| Some(file.path().strip_prefix(&top).ok()?.iter().skip(1).collect())).collect()
    }
}

pub(super) fn run(job: Job) -> Result<Infallible> {
    job.cgroup.join()?;
    let own_network = if job.resolver.is_some() { UnshareFlags::NEWNET } else { UnshareFlags::empty() };
    // SAFETY: only unsharing the descriptor table could invalidate anything.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS | own_network) }?;
    mounts::make_private()?;
    let mount_point = job.cache.join(MOUNT_POINT);
    fs::create_dir_all(&mount_point)?;
    if let Some(resolver) = job.resolver {
        let scratch = mounts::filesystem("tmpfs", &[], MountAttrFlags::empty())?;
        mounts::attach(&scratch, "/tmp")?;
        fs::write("/tmp/resolv.conf", format!("nameserver {resolver}\n"))?;
        mounts::attach(&mounts::bind("/tmp/resolv.conf")?, Path::new("/etc/resolv.conf").canonicalize()?)?;
        rustix::mount::unmount("/tmp", rustix::mount::UnmountFlags::DETACH)?;
    }
    rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?.as_fd())?;
    io::Read::read_exact(&mut io::stdin(), &mut [0]).context("the server has gone")?;
    let rclone = |verb: &str, below: &str| {
        let mut rclone = Command::new(&job.program);
        rclone
            .args([verb, "--config=", "--log-format=", "--log-level=ERROR", "--contimeout=5s"])
            .env("HOME", &job.cache);
        rclone.arg(format!("{REMOTE}:{}{below}", job.location)).stdin(Stdio::null());
        rclone
    };
    // A mount succeeds whatever the bucket would answer. This lists a prefix that has nothing, and so is quick.
    let listed = rclone("lsf", "/.hibernal-probe/").args(["--retries=1", "--low-level-retries=1"]).status();
    let missing = || format!("cannot run {}; install rclone and fuse3 on the server", job.program.display());
    if !listed.with_context(missing)?.success() {
        std::process::exit(1);
    }
    ensure!(Path::new("/dev/fuse").exists(), "the server has no /dev/fuse; run \"modprobe fuse\"");
    let mut mount = rclone("mount", "");
    mount.arg(mount_point).arg("--cache-dir").arg(&job.cache).args(job.read_only.then_some("--read-only"));
    mount.args(["--allow-other", "--umask=0", "--vfs-cache-mode=writes", "--vfs-write-back=10ms"]);
    mount.args([
        "--vfs-cache-max-age=5s",
        "--vfs-cache-poll-interval=5s",
        "--dir-cache-time=5s",
        "--buffer-size=4M",
        "--timeout=30s",
    ]);
    Err(mount.args([format!("--uid={ROOT_ID}"), format!("--gid={ROOT_ID}")]).exec()).with_context(missing)
}
