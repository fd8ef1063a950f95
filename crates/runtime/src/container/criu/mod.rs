//! Memory images of containers, through CRIU.
//!
//! An image is a directory of CRIU's files, and a [`Manifest`].

mod rpc;
pub(super) mod stage;

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use hibernal_protocol::Isolation;
use rustix::process::Pid;
use tokio::task::spawn_blocking;

use self::rpc::{Connection, Options};
use super::cgroup::Cgroup;
use super::{helper, mount_table, mounts, user_namespace};
use crate::manifest::Manifest;
use crate::{Layers, Mount};

static PLUGIN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/hibernal-criu-plugin"));
const LOG: &str = "log";
/// CRIU logs these as errors and carries on.
const HARMLESS: [&str; 3] = ["RLIMIT_NOFILE", "cgroupd", "FAILED"];

#[derive(Debug, Clone)]
pub(super) struct Criu {
    program: PathBuf,
    /// A tmpfs, since CRIU keeps its cache on no other filesystem, and takes far longer without.
    home: PathBuf,
    guests: PathBuf,
}

/// One run of CRIU. Its descriptors must stay open until CRIU has ended.
pub(super) struct Run {
    connection: Connection,
    process: tokio::process::Child,
    work: tempfile::TempDir,
    _directories: [File; 2],
}

pub(super) fn kernel() -> String {
    rustix::system::uname().release().to_string_lossy().into()
}

impl Criu {
    /// Blocks.
    pub(super) fn open(program: &Path, home: &Path, guests: &Path) -> Result<Self> {
        let plugins = stage::plugins(home);
        fs::create_dir_all(&plugins)?;
        // A CRIU that an earlier server started may have the old one mapped.
        fs::write(plugins.join("new"), PLUGIN)?;
        fs::rename(plugins.join("new"), plugins.join("hibernal.so"))?;
        Ok(Self { program: program.into(), home: home.into(), guests: guests.into() })
    }

    pub(super) fn home(&self) -> &Path {
        &self.home
    }

    pub(super) async fn version(&self) -> Result<String> {
        let program = self.program.clone();
        spawn_blocking(move || version(&program)).await?
    }

    /// All of the sandbox's processes, the guest too, must be frozen. They still are afterwards.
    pub(super) async fn dump(
        &self,
        guest: Pid,
        cgroup: &Cgroup,
        image: &Path,
        attached: &[PathBuf],
    ) -> Result<()> {
        let (directory, proc) = (image.to_owned(), PathBuf::from(format!("/proc/{}", guest.as_raw_pid())));
        let targets = attached.to_vec();
        let watch_search_paths = spawn_blocking(move || {
            let mounted = mount_table::of(guest).into_iter().filter(|mounted| targets.contains(&mounted.at));
            let (guest, attached) = (guest_of(&proc)?, mounted.map(|it| (it.at, it.read_only)).collect());
            Manifest { attached, ..Manifest::new(Isolation::Container, kernel(), guest) }
                .write(&directory)?;
            top_directories(&proc.join("root"))
        });
        let options = Options {
            pid: Some(guest.as_raw_pid()),
            leave_running: true,
            freeze_cgroup: Some(cgroup.freezer().to_string_lossy().into()),
            watch_search_paths: watch_search_paths.await??,
            external: borrowed(cgroup, Path::new(""))
                .map(|(at, _)| at)
                .chain(attached.iter().cloned())
                .map(|at| format!("mnt[{0}]:{0}", at.display()))
                .collect(),
            largest_deleted_file: u32::MAX,
            // A deleted file of the template looks linked elsewhere, and is kept only once linking has been tried.
            link_remap: true,
            skip_unaccepted_connections: true,
            ..Options::default()
        };
        let run = self.start(rpc::DUMP, options, cgroup, image, None).await?;
        let result = run.connection.next().await.map(drop);
        run.finish(result).await?;
        require_no_linked_remap(image).await
    }

    /// Returns at the first step of the restore.
    pub(super) async fn restore(
        &self,
        layers: Layers,
        cgroup: &Cgroup,
        image: &crate::Image,
        attached: &[Mount],
    ) -> Result<Run> {
        let (this, directory, wanted) = (self.clone(), image.directory.clone(), attached.to_vec());
        let guest = spawn_blocking(move || {
            let manifest = Manifest::read_for(&directory, Isolation::Container)?;
            manifest.check_mounts(&wanted)?;
            if manifest.kernel != kernel() {
                tracing::info!("using an image that was made on Linux {}", manifest.kernel);
            }
            manifest.guest_among(&this.guests)
        })
        .await??;
        let (mount_points, sources): (Vec<_>, Vec<_>) = borrowed(cgroup, &guest).unzip();
        let external =
            |(index, at): (usize, &PathBuf)| format!("mnt[{}]:{}", at.display(), stage::source(index));
        let options = Options {
            root: Some(stage::ROOT.into()),
            notify: true,
            leave_stopped: image.frozen,
            external: mount_points
                .iter()
                .chain(attached.iter().map(|mount| &mount.target))
                .enumerate()
                .map(external)
                .collect(),
            ..Options::default()
        };
        let restore = stage::Restore { layers, cgroup: cgroup.clone(), sources, attached: attached.into() };
        self.start(rpc::RESTORE, options, cgroup, &image.directory, Some(restore)).await
    }

    async fn start(
        &self,
        kind: i32,
        options: Options,
        cgroup: &Cgroup,
        image: &Path,
        restore: Option<stage::Restore>,
    ) -> Result<Run> {
        let work = tempfile::tempdir_in(&self.home)?;
        let directories = [File::open(image)?, File::open(work.path())?];
        let (connection, theirs) = Connection::pair()?;
        let owner = user_namespace::owner_for(cgroup.name());
        let job = stage::Job { program: self.program.clone(), home: self.home.clone(), owner, restore };
        let mut command = tokio::process::Command::from(helper::command(helper::CRIU, &job)?);
        // CRIU holds the lock as its stdout, so that a restarted server can wait for it to end.
        command.stdin(theirs).stdout(cgroup.lock()?).stderr(File::create(work.path().join("stderr"))?);
        let process = command.process_group(0).spawn()?;
        let options = Options {
            image_directory: directories[0].as_raw_fd(),
            work_directory: directories[1].as_raw_fd(),
            log_file: LOG.into(),
            tcp_established: true,
            file_locks: true,
            cpu_checks: rpc::CHECK_CPU,
            cgroup_mode: Some(rpc::IGNORE_CGROUPS),
            empty_namespaces: libc::CLONE_NEWNET as u32,
            network_lock: rpc::SKIP_NETWORK_LOCK,
            ..options
        };
        connection.begin(kind, options).await?;
        Ok(Run { connection, process, work, _directories: directories })
    }
}

impl Run {
    /// Lets CRIU go on until it waits at the step, and returns the pid that it gives there.
    pub(super) async fn reach(&self, name: &str) -> Result<Option<Pid>> {
        loop {
            let step = self.connection.next().await?.with_context(|| format!("CRIU left out {name}"))?;
            if step.name == name {
                return Ok(Pid::from_raw(step.pid));
            }
            self.proceed().await?;
        }
    }

    pub(super) async fn proceed(&self) -> Result<()> {
        self.connection.proceed().await
    }

    /// Lets CRIU run to its end.
    pub(super) async fn complete(&self) -> Result<()> {
        while self.connection.next().await?.is_some() {
            self.proceed().await?;
        }
        Ok(())
    }

    /// Replaces an error by what CRIU says of it, once CRIU has undone its work.
    pub(super) async fn finish<T>(self, result: Result<T>) -> Result<T> {
        let Self { connection, mut process, work, .. } = self;
        drop(connection);
        let Err(error) = result else {
            tokio::spawn(async move { (process.wait().await, work) });
            return result;
        };
        process.wait().await?;
        let read = |name| {
            String::from_utf8_lossy(&fs::read(work.path().join(name)).unwrap_or_default()).into_owned()
        };
        let (log, stderr) = (read(LOG), read("stderr"));
        tracing::debug!("CRIU's log:\n{log}");
        let cause = first_errors(&log).or_else(|| stderr.lines().last().map(String::from));
        let is_ours = !error.to_string().starts_with("CRIU") && !error.is::<std::io::Error>();
        Err(cause.filter(|_| !is_ours).map_or(error, |cause| anyhow!("CRIU: {cause:.400}")))
    }
}

/// Blocks.
pub fn version(program: &Path) -> Result<String> {
    let output = std::process::Command::new(program).arg("--version").output();
    let output = output.with_context(|| {
        format!("cannot run {}; install CRIU 4.2.1, or name it with --criu", program.display())
    })?;
    let version = String::from_utf8_lossy(&output.stdout).split_whitespace().nth(1).map(String::from);
    version
        .map(|version| format!("CRIU {version}"))
        .with_context(|| format!("{} is not CRIU", program.display()))
}

/// For an open file that was deleted but has another name, CRIU makes a link on which the image depends, and
/// removes it again when it leaves the processes alive.
async fn require_no_linked_remap(image: &Path) -> Result<()> {
    #[derive(prost::Message)]
    struct Remap {
        #[prost(int32, tag = "3")]
        kind: i32,
    }
    const LINKED: i32 = 0;
    let contents = match tokio::fs::read(image.join("remap-fpath.img")).await {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(()),
        result => result?,
    };
    // Two magic numbers, and then each entry after its length.
    let mut rest = contents.get(8..).unwrap_or_default();
    while let Some((length, after)) = rest.split_first_chunk() {
        let entry;
        (entry, rest) = after
            .split_at_checked(u32::from_ne_bytes(*length) as usize)
            .context("CRIU's image is cut short")?;
        ensure!(
            <Remap as prost::Message>::decode(entry)?.kind != LINKED,
            "a process holds a file open that was deleted, but has another name"
        );
    }
    Ok(())
}

fn first_errors(log: &str) -> Option<String> {
    let errors = log.lines().filter_map(|line| Some(line.split_once("Error (")?.1.split_once("): ")?.1));
    let errors: Vec<_> =
        errors.filter(|error| !HARMLESS.iter().any(|word| error.contains(word))).take(2).collect();
    (!errors.is_empty()).then(|| errors.join("; "))
}

/// The mounts that come from the host: where each is in the sandbox, and its source.
fn borrowed(cgroup: &Cgroup, guest: &Path) -> impl Iterator<Item = (PathBuf, PathBuf)> {
    let devices = mounts::DEVICES.into_iter().map(|device| (device.into(), device.into()));
    let cgroups = cgroup.views().into_iter().map(|view| (view.mount_point, view.directory));
    devices.chain(cgroups).chain([(mounts::GUEST.into(), guest.into())])
}

/// The name of the file that is mounted as the guest's program. It may be an earlier server's.
fn guest_of(proc: &Path) -> Result<String> {
    let table = fs::read(proc.join("mountinfo"))?;
    let source = String::from_utf8_lossy(&table).lines().find_map(|line| {
        let mut fields = line.split(' ').skip(3);
        let source = fields.next()?.rsplit('/').next()?;
        (fields.next()? == mounts::GUEST).then(|| source.to_owned())
    });
    source.context("the guest's program is not mounted")
}

/// An overlay without an index has no file handles, so CRIU finds a watched file by searching for its inode.
fn top_directories(root: &Path) -> Result<Vec<String>> {
    const MOST: usize = 256;
    let directories =
        fs::read_dir(root)?.flatten().filter(|found| found.file_type().is_ok_and(|kind| kind.is_dir()));
    let names = directories.filter_map(|found| found.file_name().into_string().ok());
    let mut names: Vec<_> = names.filter(|name| name != "proc" && name != "sys").take(MOST).collect();
    names.sort_by_key(|name| !["workspace", "home"].contains(&name.as_str()));
    Ok(names.into_iter().map(|name| format!("/{name}")).collect())
}
