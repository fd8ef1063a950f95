//! The few btrfs ioctls that the pool needs. Common releases of btrfs-progs predate simple quotas, and
//! starting a program would cost more than the call. The layouts are those of `linux/btrfs.h`.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use rustix::ioctl::{Opcode, opcode};

const GROUP: u8 = 0x94;
const RESIZE: Opcode = opcode::write::<VolumeArgs>(GROUP, 3);
const SNAP_DESTROY: Opcode = opcode::write::<VolumeArgs>(GROUP, 15);
const TREE_SEARCH_V2: Opcode = opcode::read_write::<[u64; SEARCH_WORDS]>(GROUP, 17);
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
const GET_SUBVOL_INFO: Opcode = opcode::read::<[u64; 63]>(GROUP, 60);

const SUBVOL_RDONLY: u64 = 1 << 1;
const SUBVOL_QGROUP_INHERIT: u64 = 1 << 2;
const ENABLE_SIMPLE_QUOTA: u64 = 4;
const LIMIT_MAX_REFERENCED: u64 = 1;
/// The length of `struct btrfs_ioctl_search_args_v2` without its buffer.
const SEARCH_WORDS: usize = 14;
/// Holds the largest item that any btrfs can have.
const SEARCH_BUFFER: usize = 72 << 10;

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
    /// The parent of all shards.
    pub(crate) const POOL: Self = Self(3 << 48 | 0x6869_6265);
    pub(crate) const SHARDS: u64 = 64;

    /// What a level-1 qgroup belongs to. Whenever a group gains or loses a member, newer kernels add all its members up,
    /// which would take 14 ms with 100,000 in one.
    pub(crate) fn shard(id: u64) -> Self {
        Self(2 << 48 | 0x6869_6300 | (id % Self::SHARDS))
    }

    /// `qgroups` is their directory in sysfs.
    fn directory(self, qgroups: &Path) -> PathBuf {
        qgroups.join(format!("{}_{}", self.0 >> 48, self.0 & ((1 << 48) - 1)))
    }

    fn read(self, qgroups: &Path, name: &str) -> io::Result<u64> {
        std::fs::read_to_string(self.directory(qgroups).join(name))?.trim().parse().map_err(io::Error::other)
    }

    pub(crate) fn unwritten(self, qgroups: &Path) -> io::Result<u64> {
        self.read(qgroups, "rsv_data")
    }

    pub(crate) fn usage(self, qgroups: &Path) -> io::Result<Usage> {
        Ok(Usage { written: self.read(qgroups, "referenced")?, unwritten: self.unwritten(qgroups)? })
    }

    /// A level-1 qgroup. Space stays charged to the subvolume that wrote it even when only a snapshot holds
    /// it, so a limit belongs on a group that a disk's later subvolumes can join.
    pub(crate) fn parent(id: u64) -> Self {
        Self(1 << 48 | id)
    }

    pub(crate) fn of_subvolume(path: &Path) -> io::Result<Self> {
        Ok(Self(subvolume_info(path)?.tree))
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
    parent: Option<Qgroup>,
    read_only: bool,
) -> io::Result<()> {
    let (directory, name) = split(path)?;
    let source = source.map(File::open).transpose()?;
    // `struct btrfs_qgroup_inherit`: flags, three counts, five words of limits, then the one qgroup.
    let inherit: [u64; 10] = [0, 1, 0, 0, 0, 0, 0, 0, 0, parent.map_or(0, |parent| parent.0)];
    let mut arguments = VolumeArgsV2 {
        fd: source.as_ref().map_or(0, AsRawFd::as_raw_fd).into(),
        transaction: 0,
        flags: parent.map_or(0, |_| SUBVOL_QGROUP_INHERIT) | if read_only { SUBVOL_RDONLY } else { 0 },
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

#[derive(Debug, Clone, Copy)]
pub(crate) struct SubvolumeInfo {
    pub(crate) tree: u64,
    pub(crate) read_only: bool,
    /// The last transaction that changed an inode. Data that is only in the page cache has not yet.
    pub(crate) changed_in: u64,
}

pub(crate) fn subvolume_info(subvolume: &Path) -> io::Result<SubvolumeInfo> {
    let mut info = [0u64; 63];
    ioctl(subvolume, GET_SUBVOL_INFO, &mut info)?;
    Ok(SubvolumeInfo { tree: info[0], read_only: info[36] & 1 != 0, changed_in: info[43] })
}

/// An item of a subvolume's tree. The layouts of `data` are those of `linux/btrfs_tree.h`.
pub(crate) struct Item<'a> {
    pub(crate) inode: u64,
    pub(crate) kind: u8,
    pub(crate) offset: u64,
    pub(crate) data: &'a [u8],
}

impl<'a> Item<'a> {
    /// The first of what a search has found, unless it is shorter than its kind must be.
    pub(crate) fn take(found: &mut &'a [u8]) -> Option<Self> {
        let header = found.split_off(..32)?;
        let [inode, offset] = [8, 16].map(|at| u64::from_ne_bytes(array(header, at)));
        let [kind, length] = [24, 28].map(|at| u32::from_ne_bytes(array(header, at)));
        let data = found.split_off(..length as usize)?;
        Some(Self { inode, kind: kind.try_into().ok()?, offset, data }).filter(crate::inode::is_whole)
    }
}

/// Visits the items in a range of inodes and kinds, in order, until `visit` returns false. Blocks of the tree that no
/// transaction after `since` wrote are passed over unread.
pub(crate) fn search(
    subvolume: &File,
    range: RangeInclusive<(u64, u8)>,
    since: u64,
    visit: impl FnMut(Item<'_>) -> bool,
) -> io::Result<()> {
    search_tree(subvolume, 0, range, since, visit)
}

/// How many subvolumes have been deleted and not yet cleared away.
pub(crate) fn pending_deletions(pool: &File) -> io::Result<usize> {
    const ROOT_TREE: u64 = 1;
    const ORPHANS: (u64, u8) = (-5i64 as u64, 48);
    let mut count = 0;
    search_tree(pool, ROOT_TREE, ORPHANS..=ORPHANS, 0, |_| {
        count += 1;
        true
    })?;
    Ok(count)
}

/// Tree 0 is that of `subvolume`.
fn search_tree(
    subvolume: &File,
    tree: u64,
    range: RangeInclusive<(u64, u8)>,
    since: u64,
    mut visit: impl FnMut(Item<'_>) -> bool,
) -> io::Result<()> {
    const START: usize = 8 * SEARCH_WORDS;
    thread_local!(static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; START + SEARCH_BUFFER]));
    let (mut inode, mut kind, mut offset) = (range.start().0, u32::from(range.start().1), 0);
    BUFFER.with_borrow_mut(|buffer| {
        loop {
            let words = [tree, inode, range.end().0, offset, u64::MAX, since + 1, u64::MAX];
            buffer[..56].copy_from_slice(words.map(u64::to_ne_bytes).as_flattened());
            buffer[56..68]
                .copy_from_slice([kind, range.end().1.into(), u32::MAX].map(u32::to_ne_bytes).as_flattened());
            buffer[START - 8..START].copy_from_slice(&(SEARCH_BUFFER as u64).to_ne_bytes());
            // SAFETY: the buffer is as long as its own header says.
            if unsafe { libc::ioctl(subvolume.as_raw_fd(), TREE_SEARCH_V2 as _, buffer.as_mut_ptr()) } < 0 {
                return Err(io::Error::last_os_error());
            }
            let mut rest = &buffer[START..];
            for _ in 0..u32::from_ne_bytes(array(buffer, 64)) {
                let malformed = || io::Error::new(ErrorKind::InvalidData, "btrfs has a malformed item");
                let item = Item::take(&mut rest).ok_or_else(malformed)?;
                (inode, offset, kind) = (item.inode, item.offset, item.kind.into());
                if !visit(item) {
                    return Ok(());
                }
            }
            // With room left for any item, the search has reached its end.
            if rest.len() > 64 << 10 {
                return Ok(());
            }
            (kind, offset) = offset.checked_add(1).map_or((kind + 1, 0), |next| (kind, next));
        }
    })
}

pub(crate) fn array<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[at + index])
}

/// Opens an inode of the subvolume numbered `tree` without resolving any path.
pub(crate) fn open_inode(pool: &File, tree: u64, inode: u64, flags: OFlags) -> io::Result<File> {
    #[repr(C)]
    struct Handle {
        length: u32,
        kind: u32,
        inode: u64,
        tree: u64,
        generation: u32,
    }
    const WITHOUT_PARENT: u32 = 0x4d;
    let handle = Handle { length: 20, kind: WITHOUT_PARENT, inode, tree, generation: 0 };
    let flags = (flags | OFlags::CLOEXEC).bits();
    // SAFETY: the handle is as long as its own header says.
    match unsafe { libc::syscall(libc::SYS_open_by_handle_at, pool.as_raw_fd(), &raw const handle, flags) } {
        // SAFETY: the descriptor is new, so nothing else owns it.
        descriptor @ 0.. => Ok(unsafe { File::from_raw_fd(descriptor as _) }),
        _ => Err(io::Error::last_os_error()),
    }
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
    unless(ErrorKind::NotFound, ioctl(pool, QGROUP_ASSIGN, &mut [0, child.0, parent.0]))
}

pub(crate) fn destroy_qgroup(pool: &Path, qgroup: Qgroup) -> io::Result<()> {
    unless(ErrorKind::NotFound, ioctl(pool, QGROUP_CREATE, &mut [0, qgroup.0]))
}

pub(crate) fn unless(harmless: ErrorKind, result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == harmless { Ok(()) } else { Err(error) })
}
