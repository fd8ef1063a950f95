//! What the pool lives on: the data directory's own btrfs, a device, or a loop file.

use std::fmt;
use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use rustix::fs::{FallocateFlags, IFlags};
use rustix::mount::UnmountFlags;

use crate::btrfs;

const MIB: u64 = 1 << 20;
/// A loop file keeps this much free for sandboxes to write into while it grows.
const HEADROOM: u64 = 4096 * MIB;
const SMALLEST_POOL: u64 = 512 * MIB;
const SMALLEST_STEP: u64 = 64 * MIB;
/// btrfs frees deleted subvolumes once in each commit interval, and until then what they hold counts against quotas.
const OPTIONS: &str = "noatime,commit=3";

#[derive(Debug, Clone)]
pub struct PoolConfig {
    /// A device that already holds btrfs.
    pub device: Option<PathBuf>,
    /// The size at which a loop file stops growing.
    pub max_bytes: Option<u64>,
    /// What a loop file leaves free on the filesystem that holds it.
    pub host_reserve: u64,
}

#[derive(Debug, Clone, Copy)]
pub struct Space {
    pub total: u64,
    pub free: u64,
}

pub fn space(path: &Path) -> Result<Space> {
    let stats = rustix::fs::statvfs(path).with_context(|| format!("cannot measure {}", path.display()))?;
    Ok(Space { total: stats.f_blocks * stats.f_frsize, free: stats.f_bavail * stats.f_frsize })
}

pub fn check_btrfs() -> Result<()> {
    // Unlike reading /proc/filesystems, this loads the module.
    match rustix::mount::fsopen("btrfs", rustix::mount::FsOpenFlags::FSOPEN_CLOEXEC) {
        Err(rustix::io::Errno::NODEV) => bail!("this kernel has no btrfs; run \"modprobe btrfs\""),
        result => result.map(drop).context("cannot use btrfs"),
    }
}

pub fn check_programs() -> Result<()> {
    for (program, package) in [("mkfs.btrfs", "btrfs-progs"), ("losetup", "mount"), ("mount", "mount")] {
        run(Command::new(program).arg("--version"))
            .with_context(|| format!("install the package {package}"))?;
    }
    Ok(())
}

#[derive(Debug)]
pub(crate) enum Backing {
    Directory,
    Device(PathBuf),
    Loop(LoopFile),
}

#[derive(Debug)]
pub(crate) struct LoopFile {
    path: PathBuf,
    config: PoolConfig,
    growing: Mutex<()>,
}

impl Backing {
    pub(crate) fn open(
        data_directory: &Path,
        root: &Path,
        config: &PoolConfig,
        may_create: bool,
    ) -> Result<Self> {
        fs::create_dir_all(root)?;
        let mounted = root.metadata()?.dev() != data_directory.metadata()?.dev();
        let image = data_directory.join("pool.img");
        if let Some(device) = &config.device {
            ensure!(!image.exists(), "a device is set, but the sandboxes are in {}", image.display());
            if !mounted {
                mount(device, root, OPTIONS).context("if the device is new, run mkfs.btrfs on it first")?;
            }
            return Ok(Self::Device(device.clone()));
        }
        if !image.try_exists()? && rustix::fs::statfs(root)?.f_type == libc::BTRFS_SUPER_MAGIC {
            return Ok(Self::Directory);
        }
        let file = LoopFile { path: image, config: config.clone(), growing: Mutex::default() };
        if !file.path.try_exists()? {
            ensure!(may_create, "{} is missing, and no device is set", file.path.display());
            file.create()?;
        }
        if !mounted {
            show_free_loop_device().context("cannot find a loop device")?;
            // mount(8) reuses a loop device that sandboxes still hold, and frees it with the last unmount.
            // Discarding would give the file's blocks back to the host, where a later write could not get them.
            mount(&file.path, root, &format!("loop,nodiscard,{OPTIONS}"))?;
        }
        // Without direct I/O everything is cached twice, which is slower but correct.
        if let Err(error) = run(Command::new("losetup").arg("--direct-io=on").arg(file.device()?)) {
            tracing::warn!("the pool's loop device works without direct I/O: {error:#}");
        }
        Ok(Self::Loop(file))
    }

    pub(crate) fn release(&self, root: &Path) -> Result<()> {
        match self {
            Self::Directory => Ok(()),
            Self::Device(_) | Self::Loop(_) => Ok(rustix::mount::unmount(root, UnmountFlags::empty())?),
        }
    }

    /// `unwritten` is the data that sandboxes have written, and that btrfs still counts as free space.
    pub(crate) fn maintain(&self, root: &Path, unwritten: u64) -> Result<()> {
        match self {
            Self::Loop(file) => file.grow_if_short(root, unwritten),
            Self::Directory | Self::Device(_) => Ok(()),
        }
    }

    pub(crate) fn room_to_grow(&self) -> Result<u64> {
        match self {
            Self::Loop(file) => file.room_to_grow(file.path.metadata()?.len()),
            Self::Directory | Self::Device(_) => Ok(0),
        }
    }
}

impl fmt::Display for Backing {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Directory => write!(formatter, "the data directory's own btrfs"),
            Self::Device(device) => write!(formatter, "device {}", device.display()),
            Self::Loop(file) => write!(formatter, "loop file {}", file.path.display()),
        }
    }
}

/// Every byte of the file is allocated on the host. A sparse one would turn a full host disk into failed
/// writes below btrfs, which then goes read-only for every sandbox.
impl LoopFile {
    fn room_to_grow(&self, size: u64) -> Result<u64> {
        let host =
            space(self.path.parent().unwrap_or(&self.path))?.free.saturating_sub(self.config.host_reserve);
        let allowed = self.config.max_bytes.map_or(u64::MAX, |max| max.saturating_sub(size));
        Ok(host.min(allowed) / MIB * MIB)
    }

    fn create(&self) -> Result<()> {
        let draft = self.path.with_extension("new");
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        let size = self.room_to_grow(0)?.min(2 * HEADROOM);
        let (least, reserve) = (ByteSize(SMALLEST_POOL), ByteSize(self.config.host_reserve));
        ensure!(
            size >= SMALLEST_POOL,
            "the pool needs {least}, and the host's disk must keep {reserve} free"
        );
        // Only some filesystems copy on write, and the others refuse the flag.
        let _ = rustix::fs::ioctl_setflags(&file, IFlags::NOCOW);
        rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, size).context("cannot allocate the file")?;
        // A second copy of the metadata in the same file would double the cost of a commit for little.
        run(Command::new("mkfs.btrfs").args(["--quiet", "--nodiscard", "--metadata=single"]).arg(&draft))?;
        file.sync_all()?;
        fs::rename(&draft, &self.path)?;
        Ok(File::open(self.path.parent().unwrap_or(&self.path))?.sync_all()?)
    }

    fn device(&self) -> Result<String> {
        let devices = run(Command::new("losetup")
            .args(["--noheadings", "--output=NAME", "--associated"])
            .arg(&self.path))?;
        Ok(devices.lines().next().context("the pool's file has no loop device")?.trim().into())
    }

    fn grow_if_short(&self, root: &Path, unwritten: u64) -> Result<()> {
        let _alone = self.growing.lock().unwrap_or_else(PoisonError::into_inner);
        let pool = space(root)?;
        if pool.free >= HEADROOM + unwritten {
            return Ok(());
        }
        let size = self.path.metadata()?.len();
        let step = self.room_to_grow(size)?.min(HEADROOM);
        if step >= SMALLEST_STEP {
            let file = File::options().write(true).open(&self.path)?;
            rustix::fs::fallocate(&file, FallocateFlags::empty(), size, step)?;
            // btrfs must never record a size that a power cut could take from the file.
            file.sync_all()?;
        } else if size < pool.total + SMALLEST_STEP {
            return Ok(());
        }
        run(Command::new("losetup").arg("--set-capacity").arg(self.device()?))?;
        btrfs::grow_to_fill_device(root)?;
        tracing::info!("the pool has grown to {}", ByteSize(space(root)?.total));
        Ok(())
    }
}

/// A container's `/dev` has only the devices that there were when it started.
fn show_free_loop_device() -> Result<()> {
    // Newer versions add a remark to the name of one that is missing.
    let answer = run(Command::new("losetup").arg("--find"))?;
    let path = Path::new(answer.split_whitespace().next().unwrap_or_default());
    if !path.try_exists()? {
        let numbers =
            fs::read_to_string(Path::new("/sys/block").join(path.strip_prefix("/dev")?).join("dev"))?;
        let (major, minor) = numbers.trim().split_once(':').context("its numbers are malformed")?;
        let device = rustix::fs::makedev(major.parse()?, minor.parse()?);
        rustix::fs::mknodat(rustix::fs::CWD, path, rustix::fs::FileType::BlockDevice, 0o600.into(), device)?;
    }
    Ok(())
}

fn mount(source: &Path, target: &Path, options: &str) -> Result<()> {
    run(Command::new("mount").args(["--types=btrfs", "--options", options]).arg(source).arg(target)).map(drop)
}

pub(crate) fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
