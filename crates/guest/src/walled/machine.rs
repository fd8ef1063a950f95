//! The guest as the first program of a VM, started from the initramfs.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use hibernal_protocol::{DEVICE_LINKS, HOSTNAME, PROGRAM};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::mount::MountFlags;
use rustix::time::ClockId;

use super::{network, step};
use crate::worker::{Hold, Workers};

const DISK: &str = "/dev/vda";
const BLOCK: u64 = 4096;
const WORK: &str = "/sys/fs/cgroup/work";
/// Of the memory that is free after the boot, for the guest and the kernel.
const RESERVE: u64 = 16 << 20;
const PATIENCE: Duration = Duration::from_secs(20);
/// A clock that is closer than this is not set, since the order itself takes time to arrive.
const DRIFT: Duration = Duration::from_millis(100);

const SYSCTLS: [(&str, &str); 7] = [
    // The host sees a write, and so begins a save, only once it has left this kernel's cache.
    ("vm/dirty_expire_centisecs", "50"),
    ("vm/dirty_writeback_centisecs", "25"),
    // What a flush has to wait for.
    ("vm/dirty_bytes", "67108864"),
    ("fs/inotify/max_user_watches", "131072"),
    ("net/ipv4/ip_unprivileged_port_start", "0"),
    ("net/ipv4/ping_group_range", "0 2147483647"),
    // Its chatter would count as activity.
    ("net/ipv6/conf/eth0/disable_ipv6", "1"),
];

/// Returns the line.
pub(super) fn boot(has_docker: bool) -> io::Result<(File, File)> {
    mount("devtmpfs", "/dev", MountFlags::NOSUID, "")?;
    load_modules()?;
    enter_disk()?;
    let inert = MountFlags::NOSUID | MountFlags::NODEV;
    mount("proc", "/proc", inert, "")?;
    mount("sysfs", "/sys", inert, "")?;
    mount("cgroup2", "/sys/fs/cgroup", inert, "")?;
    mount("devpts", "/dev/pts", MountFlags::NOSUID, "ptmxmode=666,mode=620,gid=5")?;
    mount("tmpfs", "/dev/shm", inert, "mode=1777")?;
    if has_docker {
        // Docker takes what it finds there for signs that its containers are running.
        mount("tmpfs", "/run", inert, "mode=755")?;
    }
    for (path, target) in DEVICE_LINKS.into_iter().filter(|(path, _)| !Path::new(path).exists()) {
        symlink(target, path)?;
    }
    for (name, value) in SYSCTLS {
        match fs::write(Path::new("/proc/sys").join(name), value) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            result => step(format_args!("set {name}"), result)?,
        }
    }
    rustix::system::sethostname(HOSTNAME.as_bytes())?;
    step("set up the network", network::bring_up())?;
    step("make the workload's cgroup", make_cgroup())?;
    let port = step("open the serial port", open_port())?;
    Ok((port.try_clone()?, port))
}

fn mount(kind: &str, target: &str, flags: MountFlags, options: &str) -> io::Result<()> {
    fs::create_dir_all(target)?;
    let options = CString::new(options)?;
    step(format_args!("mount {target}"), rustix::mount::mount(kind, target, kind, flags, &*options))
}

/// They are named for the order in which they have to be loaded.
fn load_modules() -> io::Result<()> {
    let mut paths =
        fs::read_dir("/modules")?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    for path in paths {
        match rustix::system::finit_module(File::open(&path)?, c"", 0) {
            // One of several for the same job, which is for another CPU.
            Err(Errno::NODEV) => {}
            result => step(format_args!("load {}", path.display()), result)?,
        }
    }
    fs::remove_dir_all("/modules")
}

fn enter_disk() -> io::Result<()> {
    fs::create_dir_all(Path::new(PROGRAM).with_file_name(""))?;
    fs::copy("/init", PROGRAM)?;
    fs::create_dir("/disk")?;
    // The image is sparse, so its inode tables are zeros already.
    let options = c"commit=1,discard,noinit_itable,errors=panic";
    step("mount the disk", rustix::mount::mount(DISK, "/disk", "ext4", MountFlags::NOATIME, options))?;
    rustix::process::chdir("/disk")?;
    fs::create_dir_all("dev")?;
    rustix::mount::mount_move("/dev", "dev")?;
    rustix::mount::mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    Ok(rustix::process::chdir("/")?)
}

/// Commands start in `main`, so that Docker can make its own cgroups beside it.
fn make_cgroup() -> io::Result<()> {
    let work = Path::new(WORK);
    fs::create_dir_all(work.join("main"))?;
    fs::write(work.with_file_name("cgroup.subtree_control"), "+memory +pids")?;
    let system = rustix::system::sysinfo();
    let free = system.freeram * u64::from(system.mem_unit);
    fs::write(work.join("memory.max"), free.saturating_sub(RESERVE).max(free / 2).to_string())
}

/// The port appears, and is then connected, a moment after its driver was loaded.
fn open_port() -> io::Result<File> {
    let began = Instant::now();
    let again = || {
        std::thread::sleep(Duration::from_millis(1));
        if began.elapsed() < PATIENCE { Ok(()) } else { Err(io::Error::from(io::ErrorKind::TimedOut)) }
    };
    let is_port = |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b"vport");
    let port = loop {
        match fs::read_dir("/dev")?.flatten().find(is_port) {
            Some(entry) => break File::options().read(true).write(true).open(entry.path())?,
            None => again()?,
        }
    };
    loop {
        let mut state = [PollFd::new(&port, PollFlags::OUT)];
        rustix::event::poll(&mut state, Some(&Timespec::default()))?;
        if state[0].revents() == PollFlags::OUT {
            return Ok(port);
        }
        again()?;
    }
}

pub(super) fn cgroup() -> io::Result<[File; 2]> {
    let work = Path::new(WORK);
    Ok([File::open(work.join("memory.events"))?, File::open(work.join("main"))?])
}

async fn until(mut is_so: impl FnMut() -> io::Result<bool>) -> io::Result<()> {
    let began = Instant::now();
    while !is_so()? {
        match began.elapsed() {
            waited if waited > PATIENCE => return Err(io::ErrorKind::TimedOut.into()),
            waited if waited > Duration::from_millis(5) => tokio::time::sleep(waited / 4).await,
            _ => rustix::thread::sched_yield(),
        }
    }
    Ok(())
}

pub(super) async fn hold(workers: &Workers) -> io::Result<()> {
    workers.replace_hold(Some(Hold::Freezer));
    fs::write(Path::new(WORK).join("cgroup.freeze"), "1")?;
    until(|| Ok(fs::read_to_string(Path::new(WORK).join("cgroup.events"))?.contains("frozen 1"))).await
}

pub(super) fn release(workers: &Workers, now_us: u64, seed: [u8; 32]) -> io::Result<()> {
    let (right, own) = (Duration::from_micros(now_us), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
    if right.abs_diff(own) > DRIFT {
        rustix::time::clock_settime(ClockId::Realtime, right.try_into().map_err(io::Error::other)?)?;
    }
    reseed(seed)?;
    workers.replace_hold(None);
    fs::write(Path::new(WORK).join("cgroup.freeze"), "0")
}

/// Without the second step, copies of one image would share their random numbers for up to a minute.
fn reseed(seed: [u8; 32]) -> io::Result<()> {
    const ADD_ENTROPY: libc::Ioctl = 0x4008_5203;
    const RESEED: libc::Ioctl = 0x5207;
    let random = File::open("/dev/urandom")?;
    // `struct rand_pool_info`: the bits, the bytes, and the data.
    let entropy = [&256_i32.to_ne_bytes()[..], &32_i32.to_ne_bytes(), &seed].concat();
    ioctl(&random, ADD_ENTROPY, &entropy).and_then(|()| ioctl(&random, RESEED, &[]))
}

pub(super) fn flush() -> io::Result<()> {
    Ok(rustix::fs::syncfs(File::open("/")?)?)
}

pub(super) async fn fit(pids: u32, device_bytes: Option<u64>) -> io::Result<()> {
    const RESIZE: libc::Ioctl = 0x4008_6610;
    fs::write(Path::new(WORK).join("pids.max"), pids.to_string())?;
    let Some(bytes) = device_bytes else { return Ok(()) };
    until(|| Ok(File::open(DISK)?.seek(SeekFrom::End(0))? >= bytes)).await?;
    step("grow the filesystem", ioctl(&File::open("/")?, RESIZE, &(bytes / BLOCK).to_ne_bytes()))
}

/// Only for a request that reads `argument`, and no further.
fn ioctl(file: &File, request: libc::Ioctl, argument: &[u8]) -> io::Result<()> {
    // SAFETY: each caller passes all that its request reads, and none writes.
    let status = unsafe { libc::ioctl(file.as_raw_fd(), request, argument.as_ptr()) };
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
