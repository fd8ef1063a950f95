//! The file in a memory image that says what the image needs.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hibernal_protocol::Isolation;
use serde::{Deserialize, Serialize};

use crate::Mount;

const FILE: &str = "hibernal.json";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(crate) format: u32,
    pub(crate) runtime: String,
    /// What the processes ran on. CRIU decides for itself whether another kernel will do.
    pub(crate) kernel: String,
    /// The hash of the guest's program, which the image maps.
    pub(crate) guest: String,
    /// Each mount from outside, with whether it is read-only. CRIU brings it back so, whatever its source is then.
    pub(crate) attached: BTreeMap<PathBuf, bool>,
}

impl Manifest {
    pub(crate) fn new(isolation: Isolation, kernel: String, guest: String) -> Self {
        Self { format: FORMAT, runtime: isolation.to_string(), kernel, guest, attached: BTreeMap::new() }
    }

    pub(crate) fn write(&self, image: &Path) -> Result<()> {
        Ok(std::io::Write::write_all(&mut File::create_new(image.join(FILE))?, &serde_json::to_vec(self)?)?)
    }

    pub(crate) fn read(image: &Path) -> Result<Self> {
        let manifest = fs::read(image.join(FILE)).context("the image has no manifest")?;
        let manifest: Manifest =
            serde_json::from_slice(&manifest).context("the image's manifest is damaged")?;
        ensure!(
            manifest.format == FORMAT,
            "the image has format {}, which needs a newer Hibernal",
            manifest.format
        );
        ensure!(
            manifest.guest.bytes().all(|byte| byte.is_ascii_hexdigit()),
            "the image's manifest is damaged"
        );
        Ok(manifest)
    }

    pub(crate) fn read_for(image: &Path, isolation: Isolation) -> Result<Self> {
        let manifest = Self::read(image)?;
        ensure!(manifest.runtime == isolation.as_str(), "the image is of the runtime {:?}", manifest.runtime);
        Ok(manifest)
    }

    pub(crate) fn guest_among(&self, guests: &Path) -> Result<PathBuf> {
        let guest = guests.join(&self.guest);
        ensure!(guest.is_file(), "the image needs {}, which is missing", guest.display());
        Ok(guest)
    }

    pub(crate) fn check_mounts(&self, attached: &[Mount]) -> Result<()> {
        for (at, read_only) in &self.attached {
            let manner = if *read_only { "read-only" } else { "writable" };
            let fits = attached.iter().any(|mount| mount.target == *at && mount.read_only == *read_only);
            ensure!(fits, "the image needs a {manner} mount at {at:?}");
        }
        Ok(())
    }
}
