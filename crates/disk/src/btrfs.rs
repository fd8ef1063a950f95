//! The few btrfs ioctls that the pool needs. Common releases of btrfs-progs predate simple quotas, and
//! starting a program would cost more than the call. The layouts are those of `linux/btrfs.h`.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::ioctl::{Opcode, opcode};

const GROUP: u8 = 0x94;
const RESIZE: Opcode = opcode::write::<VolumeArgs>(GROUP, 3);
const SNAP_DESTROY: Opcode = opcode::write::<VolumeArgs>(GROUP, 15);
const INO_LOOKUP: Opcode = opcode::read_write::<[u64; 512]>(GROUP, 18);
const WAIT_SYNC: Opcode = opcode::write::<u64>(GROUP, 22);
const SNAP_CREATE_V2: Opcode = opcode::write::<VolumeArgsV2>(GROUP, 23);
const START_SYNC: Opcode = opcode::read::<u64>(GROUP, 24);
const SUBVOL_CREATE_V2: Opcode = opcode::write::<VolumeArgsV2>(GROUP, 24);
const SUBVOL_SETFLAGS: Opcode = opcode::write::<u64>(GROUP, 26);
const FS_INFO: Opcode = opcode::read::<[u8; 1024]>(GROUP, 31);
const QUOTA_CTL: Opcode = opcode::read_write::<[u64; 2]>(GROUP, 40);
const QGROUP_ASSIGN: Opcode = opcode::write::<[u64; 3]>(GROUP, 41);
const QGROUP_CREATE: Opcode = opcode::write::<[u64; 2]>(GROUP, 42);
const QGROUP_LIMIT: Opcode = opcode::read::<[u64; 6]>(GROUP, 43);

const SUBVOL_RDONLY: u64 = 1 << 1;
const SUBVOL_QGROUP_INHERIT: u64 = 1 << 2;
const ENABLE_SIMPLE_QUOTA: u64 = 4;
const LIMIT_MAX_REFERENCED: u64 = 1;
const SUBVOLUME_ROOT_INODE: u64 = 256;

#[repr(C)]
struct VolumeArgs {
    fd: i64,
    name: [u8; 4088],
}

#[repr(C)]
struct VolumeArgsV2 {
    fd: i64,
    transaction: u64,
    flags: u64,
    inherit_size: u64,
    inherit: u64,
    unused: [u64; 2],
    name: [u8; 4040],
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Qgroup(u64);

#[derive(Debug, Clone, Copy)]
pub(crate) struct Usage {
    pub(crate) written: u64,
    pub(crate) unwritten: u64,
}

impl Qgroup {
    /// The parent of all level-1 qgroups.
    pub(crate) const POOL: Self = Self(2 << 48 | 0x6869_6265);

    /// `qgroups` is their directory in sysfs.
    pub(crate) fn directory(self, qgroups: &Path) -> PathBuf {
        qgroups.join(format!("{}_{}", self.0 >> 48, self.0 & ((1 << 48) - 1)))
    }

    pub(crate) fn usage(self, qgroups: &Path) -> io::Result<Usage> {
        let read = |name| {
            std::fs::read_to_string(self.directory(qgroups).join(name))?
                .trim()
                .parse()
                .map_err(io::Error::other)
        };
        Ok(Usage { written: read("referenced")?, unwritten: read("rsv_data")? })
    }

    /// A level-1 qgroup. Space stays charged to the subvolume that wrote it even when only a snapshot holds
    /// it, so a limit belongs on a group that a disk's later subvolumes can join.
    pub(crate) fn parent(id: u64) -> Self {
        Self(1 << 48 | id)
    }

    pub(crate) fn of_subvolume(path: &Path) -> io::Result<Self> {
        let mut lookup = [0; 512];
        lookup[1] = SUBVOLUME_ROOT_INODE;
        ioctl(path, INO_LOOKUP, &mut lookup)?;
        Ok(Self(lookup[0]))
    }
}

fn ioctl<T>(path: &Path, opcode: Opcode, argument: &mut T) -> io::Result<()> {
    assert_eq!(opcode as usize >> 16 & 0x1fff, size_of::<T>(), "an opcode holds the size of its argument");
    let file = File::open(path)?;
    // SAFETY: the argument has the size that the opcode states, and every type used here is plain integers.
    match unsafe { libc::ioctl(file.as_raw_fd(), opcode as _, std::ptr::from_mut(argument)) } {
        0.. => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn padded<const N: usize>(text: &[u8]) -> [u8; N] {
    let mut buffer = [0; N];
    buffer[..text.len()].copy_from_slice(text);
    buffer
}

fn split(path: &Path) -> io::Result<(&Path, &[u8])> {
    Ok(path.parent().zip(path.file_name().map(OsStrExt::as_bytes)).ok_or(ErrorKind::InvalidInput)?)
}

/// Makes a snapshot of `source`, or without one an empty subvolume, that counts toward `parent`.
pub(crate) fn create_subvolume(
    path: &Path,
    source: Option<&Path>,
    parent: Qgroup,
    read_only: bool,
) -> io::Result<()> {
    let (directory, name) = split(path)?;
    let source = source.map(File::open).transpose()?;
    // `struct btrfs_qgroup_inherit`: flags, three counts, five words of limits, then the one qgroup.
    let inherit: [u64; 10] = [0, 1, 0, 0, 0, 0, 0, 0, 0, parent.0];
    let mut arguments = VolumeArgsV2 {
        fd: source.as_ref().map_or(0, AsRawFd::as_raw_fd).into(),
        transaction: 0,
        flags: SUBVOL_QGROUP_INHERIT | if read_only { SUBVOL_RDONLY } else { 0 },
        inherit_size: size_of_val(&inherit) as u64,
        inherit: inherit.as_ptr().expose_provenance() as u64,
        unused: [0; 2],
        name: padded(name),
    };
    ioctl(directory, if source.is_some() { SNAP_CREATE_V2 } else { SUBVOL_CREATE_V2 }, &mut arguments)
}

pub(crate) fn delete_subvolume(path: &Path) -> io::Result<()> {
    let (directory, name) = split(path)?;
    ioctl(directory, SNAP_DESTROY, &mut VolumeArgs { fd: 0, name: padded(name) })
}

pub(crate) fn make_read_only(subvolume: &Path) -> io::Result<()> {
    ioctl(subvolume, SUBVOL_SETFLAGS, &mut { SUBVOL_RDONLY })
}

/// Commits the running transaction. Unlike `syncfs`, it does not write out everyone's dirty data first.
pub(crate) fn commit(pool: &Path) -> io::Result<()> {
    let mut transaction = 0u64;
    ioctl(pool, START_SYNC, &mut transaction)?;
    ioctl(pool, WAIT_SYNC, &mut transaction)
}

pub(crate) fn grow_to_fill_device(pool: &Path) -> io::Result<()> {
    ioctl(pool, RESIZE, &mut VolumeArgs { fd: 0, name: padded(b"max") })
}

pub(crate) fn sysfs_directory(pool: &Path) -> io::Result<PathBuf> {
    let mut info = [0u8; 1024];
    ioctl(pool, FS_INFO, &mut info)?;
    let uuid = [16..20, 20..22, 22..24, 24..26, 26..32].map(|part| hex::encode(&info[part])).join("-");
    Ok(Path::new("/sys/fs/btrfs").join(uuid))
}

pub(crate) fn enable_simple_quotas(pool: &Path) -> io::Result<()> {
    ioctl(pool, QUOTA_CTL, &mut [ENABLE_SIMPLE_QUOTA, 0])
}

pub(crate) fn create_qgroup(pool: &Path, qgroup: Qgroup) -> io::Result<()> {
    ioctl(pool, QGROUP_CREATE, &mut [1, qgroup.0])
}

pub(crate) fn limit_qgroup(pool: &Path, qgroup: Qgroup, bytes: u64) -> io::Result<()> {
    ioctl(pool, QGROUP_LIMIT, &mut [qgroup.0, LIMIT_MAX_REFERENCED, bytes, 0, 0, 0])
}

pub(crate) fn attach_qgroup(pool: &Path, child: Qgroup, parent: Qgroup) -> io::Result<()> {
    ioctl(pool, QGROUP_ASSIGN, &mut [1, child.0, parent.0])
}

pub(crate) fn detach_qgroup(pool: &Path, child: Qgroup, parent: Qgroup) -> io::Result<()> {
    unless_missing(ioctl(pool, QGROUP_ASSIGN, &mut [0, child.0, parent.0]))
}

pub(crate) fn destroy_qgroup(pool: &Path, qgroup: Qgroup) -> io::Result<()> {
    unless_missing(ioctl(pool, QGROUP_CREATE, &mut [0, qgroup.0]))
}

fn unless_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
