//! A VM's disk: an ext4 image in the place of an upper layer. The host makes it, and never reads it again.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, chown};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use walkdir::WalkDir;

use super::jail::{self, Inmate, ROOT, Shown};
use crate::container::ROOT_ID;
use crate::container::cgroup::Cgroup;
use crate::host::Host;
use crate::{Layers, Mode};

const IMAGE: &str = "disk.img";
const LABEL: &str = "disk.json";
const FORMAT: u32 = 1;
const BLOCK: u64 = 4096;
const GROUP: u64 = 128 << 20;
/// One for each 16 KiB. What the first groups have, all later ones get.
const INODES_PER_GROUP: u64 = 8192;
const INODE: u64 = 256;
const JOURNAL_MIB: u64 = 16;
const SLACK: u64 = 8 << 20;
const MAKER_MEMORY: u64 = 2 << 30;

#[derive(Serialize, Deserialize)]
struct Label {
    format: u32,
    /// The size of the image when it had only the template's files.
    first_bytes: u64,
}

pub(super) fn image(upper: &Path) -> PathBuf {
    upper.join(IMAGE)
}

/// With the tables that ext4 keeps for that much.
fn gross(bytes: u64) -> u64 {
    (bytes + bytes / 56).next_multiple_of(1 << 20)
}

/// The size of the image with `room` beyond its template's files. Its length does not say, since QEMU can change that. Blocks.
pub fn disk_image_bytes(upper: &Path, room: u64) -> Result<u64> {
    let label = fs::read(upper.join(LABEL)).context("the disk is not a VM's")?;
    let label: Label = serde_json::from_slice(&label).context("the disk's label is damaged")?;
    ensure!(label.format == FORMAT, "the disk has format {}, which needs a newer Hibernal", label.format);
    Ok(label.first_bytes + gross(room))
}

/// Makes the image at least that large, and returns that size. Blocks.
pub(super) fn grow(upper: &Path, room: u64) -> Result<u64> {
    let wanted = disk_image_bytes(upper, room)?;
    let file = File::options().write(true).custom_flags(libc::O_NOFOLLOW).open(image(upper))?;
    if file.metadata()?.len() < wanted {
        file.set_len(wanted)?;
    }
    Ok(wanted)
}

pub(super) fn find_maker() -> Result<PathBuf> {
    Ok(which::which("mke2fs")
        .ok()
        .context("mke2fs is missing; install Debian's package e2fsprogs")?
        .canonicalize()?)
}

/// A template is as hostile as any disk, so it is read in a jail. There its files also have the owners that a sandbox sees.
pub(crate) async fn make(host: &Arc<Host>, layers: &Layers) -> Result<()> {
    let name = format!("{}.disk-{:08x}", hibernal_protocol::Isolation::Microvm, rand::random::<u32>());
    let (cgroup, Layers { lower, upper, .. }) = (Cgroup::new(&host.hierarchies, &name), layers.clone());
    // Through an overlay, which hides its own attributes that a build has left on the template's files.
    let (scratch, empty) = host.empty_root()?;
    let make = move || {
        let _scratch = scratch;
        let (mut files, mut bytes) = (0, 0);
        for entry in WalkDir::new(&lower) {
            let facts = entry?.metadata()?;
            let own = facts.len().min(facts.blocks() * 512).next_multiple_of(BLOCK);
            // Its share of a file with several names, and its name.
            (files, bytes) =
                (files + 1, bytes + if facts.is_dir() { own + BLOCK } else { own / facts.nlink() } + 64);
        }
        // mke2fs gives the journal at most half.
        let journal = JOURNAL_MIB << 20;
        let first_bytes = gross((bytes + bytes / 50 + files * INODE).max(journal) + journal + SLACK);
        let inodes = (first_bytes.div_ceil(GROUP) * INODES_PER_GROUP).max(files + files / 8);
        File::create_new(image(&upper))?.set_len(first_bytes)?;
        fs::write(upper.join(LABEL), serde_json::to_vec(&Label { format: FORMAT, first_bytes })?)?;
        [IMAGE, LABEL].iter().try_for_each(|name| chown(upper.join(name), Some(ROOT_ID), Some(ROOT_ID)))?;
        // With meta_bg it can grow without bound while it is mounted.
        let arguments = format!(
            "-q -F -t ext4 -b {BLOCK} -I {INODE} -N {inodes} -m 0 -J size={JOURNAL_MIB} -O meta_bg,^resize_inode,metadata_csum,64bit \
             -E lazy_itable_init,lazy_journal_init,nodiscard -d {ROOT} /disk"
        );
        let inmate = Inmate {
            program: find_maker()?,
            arguments: arguments.split(' ').map(Into::into).collect(),
            shown: vec![Shown::writable(image(&upper), "/disk")],
            root: Some((Layers { lower, ..empty }, Mode::Plain)),
            is_root: true,
            ..Inmate::default()
        };
        let made =
            cgroup.create().and_then(|()| cgroup.finish()).and_then(|()| cgroup.limit_memory(MAKER_MEMORY));
        made.and_then(|()| jail::complete(inmate, &cgroup)).and(cgroup.destroy())
    };
    spawn_blocking(make).await?.context("cannot make a VM's disk from the template")
}
