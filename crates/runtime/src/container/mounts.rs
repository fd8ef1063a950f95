//! A container's filesystem.
//!
//! What needs the host's privileges is mounted detached and attached inside, so the host's mount table
//! never holds anything of a sandbox, and the root is unmounted when its last process ends. No path on the
//! sandbox's disk is resolved until the host's root is out of reach.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hibernal_protocol::DEVICE_LINKS;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, FsPickFlags, MountAttrFlags, MountFlags, MountPropagationFlags,
    MoveMountFlags, OpenTreeFlags, UnmountFlags,
};

use super::launch::Spec;
use crate::Layers;

pub(crate) const GUEST: &str = hibernal_protocol::PROGRAM;
const BOOT_ID: &str = "/dev/.hibernal/boot_id";
const SHM: &str = "/dev/shm";
const CGROUPS: &str = "/sys/fs/cgroup";
pub(crate) const DEVICES: [&str; 6] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];

pub(crate) const INERT: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOSUID
    .union(MountAttrFlags::MOUNT_ATTR_NODEV)
    .union(MountAttrFlags::MOUNT_ATTR_NOEXEC);

pub(crate) struct Mounts {
    is_docker: bool,
    root: OwnedFd,
    devices: Vec<OwnedFd>,
    guest: OwnedFd,
    cgroups: Vec<(PathBuf, OwnedFd)>,
}

impl Mounts {
    /// Runs as the host's root.
    pub(super) fn prepare(spec: &Spec) -> Result<Self> {
        let cgroups =
            spec.cgroups.iter().map(|view| Ok((view.mount_point.clone(), borrow(&view.directory)?)));
        Ok(Self {
            is_docker: spec.mode == crate::Mode::Docker,
            root: overlay(&spec.layers, spec.mode)?,
            devices: DEVICES.into_iter().map(borrow).collect::<Result<_>>()?,
            guest: borrow(&spec.guest)?,
            cgroups: cgroups.collect::<Result<_>>()?,
        })
    }

    /// Runs in the new namespaces.
    pub(crate) fn enter(self) -> Result<()> {
        // The kernel grants these two only while the host's own are in view.
        let proc = filesystem("proc", &[], INERT)?;
        let sys = filesystem(
            "sysfs",
            &[],
            if self.is_docker { INERT } else { INERT | MountAttrFlags::MOUNT_ATTR_RDONLY },
        )?;

        pivot_into(&self.root)?;
        attach(&proc, "/proc")?;
        attach(&sys, "/sys")?;
        self.populate_dev()?;
        self.show_cgroups()?;
        if self.is_docker {
            // Docker takes what it finds there for signs that its containers are running.
            fs::create_dir_all("/run")?;
            attach(&filesystem("tmpfs", &[("mode", "755")], MountAttrFlags::MOUNT_ATTR_NODEV)?, "/run")?;
        }
        // A bind mount starts in the same peer group as its source on the host.
        make_private()
    }

    fn populate_dev(&self) -> Result<()> {
        let nosuid = MountAttrFlags::MOUNT_ATTR_NOSUID;
        attach(&filesystem("tmpfs", &[("mode", "755"), ("size", "1m")], nosuid)?, "/dev")?;
        ["/dev/pts", SHM, "/dev/.hibernal"].into_iter().try_for_each(fs::create_dir)?;
        let terminals = [("ptmxmode", "666"), ("mode", "620"), ("gid", "5"), ("max", "256")];
        attach(&filesystem("devpts", &terminals, nosuid)?, "/dev/pts")?;
        attach(&filesystem("tmpfs", &[("mode", "1777")], nosuid | MountAttrFlags::MOUNT_ATTR_NODEV)?, SHM)?;
        for (path, source) in DEVICES.into_iter().zip(&self.devices).chain([(GUEST, &self.guest)]) {
            fs::write(path, "")?;
            attach(source, path)?;
        }
        make_read_only(GUEST)?;
        Ok(DEVICE_LINKS.into_iter().try_for_each(|(path, target)| symlink(target, path))?)
    }

    /// Runtimes such as the JVM and Node size their heaps from these files.
    fn show_cgroups(&self) -> Result<()> {
        if self.cgroups.iter().all(|(path, _)| path != Path::new(CGROUPS)) {
            attach(&filesystem("tmpfs", &[("mode", "755"), ("size", "4k")], INERT)?, CGROUPS)?;
        }
        self.cgroups.iter().try_for_each(|(path, source)| {
            fs::create_dir_all(path)?;
            attach(source, path)?;
            if self.is_docker { Ok(()) } else { make_read_only(path) }
        })
    }
}

/// Puts the host's root out of reach.
pub(crate) fn pivot_into(root: &OwnedFd) -> Result<()> {
    make_private()?;
    attach(root, "/")?;
    rustix::process::fchdir(root)?;
    rustix::process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    Ok(rustix::process::chdir("/")?)
}

/// Makes the kernel's settings read-only, except for Docker, and gives the sandbox a boot id of its own, by which programs tell
/// a resume from a reboot.
pub(crate) fn seal_proc(is_docker: bool) -> Result<()> {
    fs::write(BOOT_ID, fs::read("/proc/sys/kernel/random/uuid")?)?;
    let settings = (!is_docker).then_some(("/proc/sys", "/proc/sys"));
    for (source, target) in settings.into_iter().chain([(BOOT_ID, "/proc/sys/kernel/random/boot_id")]) {
        attach(&bind(source)?, target)?;
        make_read_only(target)?;
    }
    Ok(())
}

/// Shared memory belongs to no process, so if it could fill the limit, nothing could run to free it.
/// The sandbox can replace neither part of this path, as both are mount points.
pub(crate) fn limit_shared_memory(root: &OwnedFd, bytes: u64) -> Result<()> {
    let confined = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
    let shm = rustix::fs::openat2(root, SHM, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), confined)?;
    let space = rustix::fs::fstatvfs(&shm)?;
    let used = (space.f_blocks - space.f_bfree) * space.f_frsize;
    let context = mount::fspick(&shm, "", FsPickFlags::FSPICK_EMPTY_PATH | FsPickFlags::FSPICK_CLOEXEC)?;
    mount::fsconfig_set_string(&context, "size", bytes.max(used).to_string())?;
    // Empty files take memory too.
    let files = (bytes / 4096).max(space.f_files - space.f_ffree);
    mount::fsconfig_set_string(&context, "nr_inodes", files.to_string())?;
    Ok(mount::fsconfig_reconfigure(&context)?)
}

pub(crate) fn overlay(layers: &Layers, mode: crate::Mode) -> Result<OwnedFd> {
    let escape = |path: &Path| path.to_string_lossy().replace('\\', "\\\\");
    let options = [
        ("lowerdir+", &*layers.lower.to_string_lossy()),
        ("upperdir", &escape(&layers.upper)),
        ("workdir", &escape(&layers.work)),
        // With an index, a snapshot of the upper directory would silently split hard links.
        ("index", "off"),
        // Either of these would tie the upper directory to the inodes of this one pool.
        ("metacopy", "off"),
        ("xino", "off"),
        // Without it, a directory of the template could not be renamed, only copied as `mv` then does.
        ("redirect_dir", if mode == crate::Mode::Build { "off" } else { "on" }),
    ];
    let attributes = MountAttrFlags::MOUNT_ATTR_NODEV | MountAttrFlags::MOUNT_ATTR_NOATIME;
    filesystem("overlay", &options, attributes)
}

pub(crate) fn is_mount_point(path: &Path) -> Result<bool> {
    Ok(path.metadata()?.dev() != path.join("..").metadata()?.dev())
}

pub(crate) fn filesystem(
    kind: &str,
    options: &[(&str, &str)],
    attributes: MountAttrFlags,
) -> Result<OwnedFd> {
    let create = || {
        let context = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
        for &(name, value) in [("source", kind)].iter().chain(options) {
            mount::fsconfig_set_string(&context, name, value)?;
        }
        mount::fsconfig_create(&context)?;
        mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)
    };
    create().with_context(|| format!("cannot mount {kind}"))
}

pub(crate) fn bind(source: impl AsRef<Path>) -> Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    mount::open_tree(CWD, source.as_ref(), flags)
        .with_context(|| format!("cannot bind {}", source.as_ref().display()))
}

/// A part of the host, with the same flags on every host. A restore cannot drop one that its source has.
pub(crate) fn borrow(source: impl AsRef<Path>) -> Result<OwnedFd> {
    let tree = bind(&source)?;
    let flags = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_NOSUID,
        attr_clr: libc::MOUNT_ATTR_NODEV
            | libc::MOUNT_ATTR_NOEXEC
            | libc::MOUNT_ATTR__ATIME
            | libc::MOUNT_ATTR_NODIRATIME,
        propagation: 0,
        userns_fd: 0,
    };
    let (fd, path, size) = (tree.as_raw_fd(), c"".as_ptr(), size_of_val(&flags));
    // SAFETY: both pointers are to values that outlive the call, which only reads them.
    let status = unsafe {
        libc::syscall(libc::SYS_mount_setattr, fd, path, libc::AT_EMPTY_PATH, &raw const flags, size)
    };
    ensure!(
        status == 0,
        "cannot set the flags of {}: {}",
        source.as_ref().display(),
        std::io::Error::last_os_error()
    );
    Ok(tree)
}

pub(crate) fn attach(source: &OwnedFd, target: impl AsRef<Path>) -> Result<()> {
    mount::move_mount(source, "", CWD, target.as_ref(), MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
        .with_context(|| format!("cannot mount on {}", target.as_ref().display()))
}

pub(crate) fn make_read_only(target: impl AsRef<Path>) -> Result<()> {
    let flags = MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV;
    Ok(mount::mount_remount(target.as_ref(), flags, "")?)
}

pub(crate) fn make_private() -> Result<()> {
    Ok(mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?)
}

pub fn check_overlayfs() -> Result<()> {
    let found = mount::fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC);
    found.map(drop).context("this kernel has no overlayfs; run \"modprobe overlay\"")
}
