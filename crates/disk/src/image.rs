//! Where memory images are kept. Each is a subvolume outside any sandbox's quota, so a full sandbox can sleep.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::btrfs;
use crate::{Kind, Pool};

#[derive(Debug)]
pub struct SealedImage {
    pub bytes: u64,
    pub fingerprint: String,
}

impl Pool {
    /// Returns the empty directory to dump into.
    pub fn begin_image(&self, id: u64, limit: u64) -> Result<PathBuf> {
        let path = self.create(Kind::Image, id, limit)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755))?;
        Ok(path)
    }

    /// Makes every further write to the image fail, which is the one safe way to interrupt a dump.
    pub fn starve_image(&self, id: u64) -> Result<()> {
        self.set_quota(id, 1)
    }

    /// Makes the image read-only, and durable together with the disk that it belongs to.
    pub fn seal_image(&self, id: u64) -> Result<SealedImage> {
        let path = self.path(Kind::Image, id);
        self.settle()?;
        btrfs::make_read_only(&path)?;
        survey(&path)
    }

    /// Fails if a file was changed, cut or removed since the image was sealed. Against decay there are btrfs's
    /// own checksums, so the pages need not be read twice.
    pub fn open_image(&self, id: u64, fingerprint: &str) -> Result<PathBuf> {
        let path = self.path(Kind::Image, id);
        let found = survey(&path).context("cannot read the memory image")?;
        ensure!(found.fingerprint == fingerprint, "the memory image is damaged");
        Ok(path)
    }
}

fn survey(path: &Path) -> Result<SealedImage> {
    let mut files = fs::read_dir(path)?.collect::<Result<Vec<_>, _>>()?;
    files.sort_by_key(fs::DirEntry::file_name);
    let (mut hasher, mut bytes) = (blake3::Hasher::new(), 0);
    for file in files {
        let facts = file.metadata()?;
        let line = format!(
            "{} {} {} {}\n",
            file.file_name().display(),
            facts.len(),
            facts.mtime(),
            facts.mtime_nsec()
        );
        hasher.update(line.as_bytes());
        bytes += facts.len();
    }
    Ok(SealedImage { bytes, fingerprint: hasher.finalize().to_hex()[..32].into() })
}
