//! The btrfs pool: templates, sandbox disks and their quotas. Everything here blocks.
//!
//! ```text
//! format                       the version of this layout
//! templates/<id>/root          a template's files: the shared lower layer of its sandboxes
//! disks/<id>/{upper,work}      a sandbox's own layer, or in `upper` alone a volume
//! snapshots/<id>/{upper,work}  a read-only copy of one
//! images/<id>                  a memory image
//! caches/<id>                  what a bucket mount has yet to upload
//! captures/<id>                a disk at one instant, for as long as it is being read
//! ```
//!
//! Each `<id>` is a subvolume, and also the number of the qgroup that limits it.

mod backing;
mod btrfs;
mod caches;
mod ceiling;
mod contents;
mod diff;
mod export;
mod files;
mod image;
mod inode;
mod numbering;
mod owners;
mod sparse;
mod template;
mod view;

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use self::backing::Backing;
pub use self::backing::{PoolConfig, Space, check_btrfs, check_programs, space};
use self::btrfs::Qgroup;
pub use self::ceiling::BootRoom;
use self::ceiling::{BOOT_SLACK, Ceiling};
pub use self::contents::{Attributes, Contents, Draft, Facts};
pub use self::diff::{Diff, Difference};
pub use self::export::Export;
pub use self::files::{Files, Version};
pub use self::image::SealedImage;
pub use self::inode::{Extent, Inode};
pub use self::numbering::Numbering;
pub use self::owners::{Owners, carry_xattr};
pub use self::view::Tree;

const FORMAT: &str = "1";
/// In the data directory, once there is a pool: what it was last found on.
const MARKER: &str = "pool.location";

/// What a subvolume holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Template,
    Disk,
    Snapshot,
    Image,
    Cache,
}

impl Kind {
    const ALL: [Self; 5] = [Self::Template, Self::Disk, Self::Snapshot, Self::Image, Self::Cache];

    fn top(self) -> &'static str {
        match self {
            Self::Template => "root",
            Self::Disk | Self::Snapshot => "upper",
            Self::Image | Self::Cache => "",
        }
    }

    fn directory(self) -> &'static str {
        match self {
            Self::Template => "templates",
            Self::Disk => "disks",
            Self::Snapshot => "snapshots",
            Self::Image => "images",
            Self::Cache => "caches",
        }
    }
}

#[derive(Debug)]
pub struct Pool {
    backing: Backing,
    root: PathBuf,
    /// Where the kernel shows this filesystem's qgroups.
    qgroups: PathBuf,
    ceiling: Arc<Ceiling>,
}

/// The directories that make up a sandbox's root.
#[derive(Debug)]
pub struct Layers {
    pub lower: PathBuf,
    pub upper: PathBuf,
    pub work: PathBuf,
}

impl Pool {
    /// Makes and mounts the pool where that is still to be done.
    pub fn open(data_directory: &Path, config: &PoolConfig) -> Result<Self> {
        let root = data_directory.join("pool");
        let marker = data_directory.join(MARKER);
        let known = fs::read_to_string(&marker).ok();
        let backing =
            Backing::open(data_directory, &root, config, known.is_none()).context("cannot mount the pool");
        let backing = backing.and_then(|backing| match check_format(&root, known.is_none()) {
            Ok(()) => Ok(backing),
            Err(error) => backing.release(&root).and(Err(error)),
        });
        // A new, empty pool in its place would look like the loss of every sandbox.
        let backing = match &known {
            Some(place) => backing.with_context(|| format!("the pool was last on {}", place.trim()))?,
            None => backing?,
        };
        if known != Some(backing.to_string()) {
            fs::write(marker, backing.to_string())?;
        }
        Kind::ALL.iter().try_for_each(|kind| fs::create_dir_all(root.join(kind.directory())))?;
        files::clear_captures(&root)?;
        let qgroups = btrfs::sysfs_directory(&root)?.join("qgroups");
        if !qgroups.exists() {
            btrfs::enable_simple_quotas(&root)
                .context("cannot enable simple quotas, which need Linux 6.7")?;
        }
        Ok(Self {
            ceiling: Ceiling::open(&root, &qgroups).context("cannot set the pool's quota")?,
            backing,
            root,
            qgroups,
        })
    }

    /// Unmounts what `open` mounted. No sandbox may be running.
    pub fn release(&self) -> Result<()> {
        self.backing.release(&self.root).context("cannot unmount the pool")
    }

    /// Grows a loop file that is running short, and returns the space in the pool.
    pub fn maintain(&self) -> Result<Space> {
        let unwritten = Qgroup::POOL.unwritten(&self.qgroups)?;
        self.backing.maintain(&self.root, unwritten).context("cannot grow the pool")?;
        self.ceiling.fit()?;
        self.space()
    }

    pub fn space(&self) -> Result<Space> {
        self.ceiling.space()
    }

    /// The most that the pool could ever hold.
    pub fn capacity(&self) -> Result<u64> {
        Ok(self.space()?.total + self.backing.room_to_grow()?)
    }

    /// What could still be put in it.
    pub fn room(&self) -> Result<u64> {
        Ok(self.space()?.free + self.backing.room_to_grow()?)
    }

    pub fn description(&self) -> String {
        self.backing.to_string()
    }

    fn path(&self, kind: Kind, id: u64) -> PathBuf {
        self.root.join(kind.directory()).join(format!("{id:012x}"))
    }

    pub fn kind(&self, id: u64) -> Result<Kind> {
        let found = Kind::ALL.into_iter().find(|kind| self.path(*kind, id).exists());
        found.with_context(|| format!("subvolume {id:012x} is not in the pool"))
    }

    fn find(&self, id: u64) -> Result<PathBuf> {
        Ok(self.path(self.kind(id)?, id))
    }

    /// Anything but a disk is whole only once it is read-only.
    pub fn holds(&self, id: u64) -> Result<bool> {
        Ok(match self.kind(id) {
            Ok(Kind::Disk) => true,
            Ok(kind) => btrfs::subvolume_info(&self.path(kind, id))?.read_only,
            Err(_) => false,
        })
    }

    fn create_qgroup(&self, id: u64) -> Result<()> {
        btrfs::create_qgroup(&self.root, Qgroup::parent(id))?;
        Ok(btrfs::attach_qgroup(&self.root, Qgroup::parent(id), Qgroup::shard(id))?)
    }

    /// Makes an empty subvolume that can hold `limit` bytes.
    fn create(&self, kind: Kind, id: u64, limit: u64) -> Result<PathBuf> {
        let path = self.path(kind, id);
        self.create_qgroup(id)?;
        btrfs::create_subvolume(&path, None, Some(Qgroup::parent(id)), false)
            .context("cannot make a subvolume")?;
        self.set_quota(id, limit).map(|()| path)
    }

    /// Makes a disk that lies over no template, and that every user of a sandbox can write to.
    pub fn begin_volume(&self, id: u64, owners: Owners) -> Result<()> {
        let top = self.create(Kind::Disk, id, u64::MAX)?.join("upper");
        fs::create_dir(&top)?;
        std::os::unix::fs::chown(&top, Some(owners.first), Some(owners.first))?;
        Ok(fs::set_permissions(top, fs::Permissions::from_mode(0o777))?)
    }

    /// The directory that holds the files of a template, a disk or a volume.
    pub fn top(&self, kind: Kind, id: u64) -> PathBuf {
        self.path(kind, id).join(kind.top())
    }

    /// Makes `id` a copy of `source` that shares its blocks. Only a disk is writable.
    ///
    /// Even a new disk is a copy, of its template, although it uses none of those files. Subvolumes number
    /// their inodes independently and overlayfs shows both layers as one device, so in a fresh subvolume new
    /// files would get the numbers of template files, and `cp` would take two unrelated files for the same.
    pub fn copy(&self, source: u64, id: u64, kind: Kind) -> Result<()> {
        self.copy_as(source, id, kind, kind != Kind::Disk)
    }

    fn copy_as(&self, source: u64, id: u64, kind: Kind, read_only: bool) -> Result<()> {
        self.create_qgroup(id)?;
        btrfs::create_subvolume(
            &self.path(kind, id),
            Some(&self.find(source)?),
            Some(Qgroup::parent(id)),
            read_only,
        )
        .context("cannot copy the disk")
    }

    /// Makes a disk or snapshot with an empty upper directory, to be filled and then sealed.
    pub fn begin_layer(&self, template: u64, id: u64, kind: Kind) -> Result<()> {
        self.copy_as(template, id, kind, false)
    }

    /// Makes what was filled durable, and unless it is a disk read-only.
    pub fn seal_layer(&self, id: u64) -> Result<()> {
        self.settle()?;
        match self.kind(id)? {
            Kind::Disk => Ok(()),
            kind => Ok(btrfs::make_read_only(&self.path(kind, id))?),
        }
    }

    /// What a copy would first have to write out.
    pub fn unwritten(&self, id: u64) -> Result<u64> {
        Ok(Qgroup::parent(id).unwritten(&self.qgroups)?)
    }

    pub fn layers(&self, id: u64, template: u64) -> Layers {
        let disk = self.path(Kind::Disk, id);
        Layers {
            lower: self.path(Kind::Template, template).join("root"),
            upper: disk.join("upper"),
            work: disk.join("work"),
        }
    }

    pub fn set_quota(&self, id: u64, bytes: u64) -> Result<()> {
        btrfs::limit_qgroup(&self.root, Qgroup::parent(id), bytes).context("cannot set the disk's quota")
    }

    /// Counts data that is not yet written out too.
    pub fn usage(&self, id: u64) -> Result<u64> {
        let usage = Qgroup::parent(id).usage(&self.qgroups).context("cannot read the disk's usage")?;
        Ok(usage.written + usage.unwritten)
    }

    /// Lets a disk be mounted however full it or the pool is. Set its quota again afterwards.
    pub fn make_room_to_boot(&self, id: u64, quota: u64) -> Result<BootRoom> {
        self.set_quota(id, self.usage(id)?.max(quota) + BOOT_SLACK)?;
        self.ceiling.boot_room()
    }

    /// Brings `usage` up to date with deletions. It waits for a commit of the whole pool.
    pub fn settle(&self) -> Result<()> {
        Ok(rustix::fs::syncfs(File::open(&self.root)?)?)
    }

    /// Deletes a subvolume and its qgroup, or as much of one as exists. Its space comes back in the background.
    pub fn delete(&self, id: u64) -> Result<()> {
        for path in Kind::ALL.map(|kind| self.path(kind, id)) {
            if path.try_exists()? {
                let own = Qgroup::of_subvolume(&path)?;
                btrfs::detach_qgroup(&self.root, own, Qgroup::parent(id))?;
                // Its data has left the pool's quota, long before it leaves the pool.
                self.ceiling.fit()?;
                btrfs::delete_subvolume(&path).context("cannot delete a subvolume")?;
            }
        }
        btrfs::destroy_qgroup(&self.root, Qgroup::parent(id)).context("cannot delete a qgroup")
    }

    /// Returns once every deletion so far would survive a power cut.
    pub fn commit(&self) -> Result<()> {
        Ok(btrfs::commit(&self.root)?)
    }
}

fn check_format(root: &Path, may_create: bool) -> Result<()> {
    let path = root.join("format");
    if !path.try_exists()? {
        ensure!(may_create, "this is another filesystem, with no pool on it");
        let draft = path.with_extension("new");
        let mut file = File::create(&draft)?;
        writeln!(file, "{FORMAT}").and_then(|()| file.sync_all())?;
        fs::rename(draft, &path)?;
    }
    let found = fs::read_to_string(path)?;
    ensure!(found.trim() == FORMAT, "the pool has format {}, which needs a newer Hibernal", found.trim());
    Ok(())
}
