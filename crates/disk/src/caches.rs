//! Where bucket mounts keep what they have yet to upload. No record names these; each names its sandbox.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use crate::{Kind, Pool};

const OWNER: &str = "owner";

impl Pool {
    /// Returns its directory, having made that if need be.
    pub fn open_cache(&self, id: u64, owner: &str, limit: u64) -> Result<PathBuf> {
        let path = self.path(Kind::Cache, id);
        if !fs::read(path.join(OWNER)).is_ok_and(|found| found == owner.as_bytes()) {
            self.delete(id)?;
            fs::write(self.create(Kind::Cache, id, limit)?.join(OWNER), owner)?;
        }
        self.set_quota(id, limit).map(|()| path)
    }

    /// Each with its owner, which is empty for one that was never finished.
    pub fn caches(&self) -> Result<Vec<(u64, String)>> {
        let describe = |found: fs::DirEntry| {
            let id = u64::from_str_radix(found.file_name().to_str()?, 16).ok()?;
            Some((id, fs::read_to_string(found.path().join(OWNER)).unwrap_or_default()))
        };
        Ok(fs::read_dir(self.root.join(Kind::Cache.directory()))?.flatten().filter_map(describe).collect())
    }
}
