//! The small files of the data directory. Everything here blocks.

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::model::NodeId;
use crate::{Database, once_released};

/// Whoever can read this file in the data directory can use the server.
pub const ADMIN_KEY_FILE: &str = "admin.key";
pub(crate) const MASTER_KEY_FILE: &str = "master.key";

/// Emptied at every start.
pub(crate) const SCRATCH: &str = "run/scratch";

/// Keeps other servers out of the directory until this process ends.
#[derive(Debug)]
pub(crate) struct Lock {
    _file: File,
}

pub(crate) struct DataDirectory {
    pub(crate) path: PathBuf,
    pub(crate) lock: Lock,
    pub(crate) node: NodeId,
    /// Names this server's cgroups, link and firewall table. A copy of the directory has another.
    pub(crate) owner: String,
}

impl DataDirectory {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        fs::create_dir_all(path)?;
        let path = path.canonicalize()?;
        if !path.join("lock").exists()
            && fs::read_dir(&path)?
                .flatten()
                .any(|found| !["lost+found", MASTER_KEY_FILE].map(Into::into).contains(&found.file_name()))
        {
            bail!("it holds other files; choose a new or empty directory");
        }
        // Sandboxes leave setuid files in the pool.
        fs::set_permissions(&path, fs::Permissions::from_mode(0o700))?;
        let lock = File::options().create(true).append(true).open(path.join("lock"))?;
        let is_held = |error: &_| matches!(error, TryLockError::WouldBlock);
        match once_released("the data directory", || lock.try_lock(), is_held) {
            Err(TryLockError::WouldBlock) => bail!("another server is using it"),
            result => result?,
        }
        // An earlier server's script may still be writing there.
        drop(fs::remove_dir_all(path.join(SCRATCH)));
        fs::create_dir_all(path.join(SCRATCH))?;
        let node = read_or_create(&path.join("node"), || NodeId::random().to_string())?;
        let node: NodeId = node.parse().context("its file \"node\" is damaged")?;
        let place = path.metadata()?;
        let owner: String =
            blake3::hash(format!("{node} {} {}", place.dev(), place.ino()).as_bytes()).to_hex()[..8].into();
        // For an operator who meets the name in the kernel. A full disk must not keep the server from starting.
        drop(fs::write(path.join("run/owner"), format!("{owner}\n")));
        Ok(Self { path, lock: Lock { _file: lock }, node, owner })
    }
}

/// Takes the catalog of a server that is stopped to PostgreSQL, and returns where the old one is left.
pub async fn move_catalog(path: &Path, to: &Database, progress: impl FnMut(&str, u64)) -> Result<PathBuf> {
    ensure!(path.join("node").try_exists()?, "{} is no server's data directory", path.display());
    let directory = DataDirectory::open(path).with_context(|| format!("cannot use {}", path.display()))?;
    hibernal_catalog::move_to(to, &directory.path, &directory.node, progress).await
}

pub(crate) fn read_or_create(path: &Path, make: impl FnOnce() -> String) -> Result<String> {
    match fs::read_to_string(path) {
        Ok(text) => Ok(text.trim_start_matches('\u{feff}').trim().into()),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let text = make();
            replace(path, &text).map(|()| text)
        }
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Writes one line that only its owner can read, atomically and durably.
pub(crate) fn replace(path: &Path, line: &str) -> Result<()> {
    let write = || {
        let directory = path.parent().unwrap_or(path);
        let mut draft = tempfile::NamedTempFile::new_in(directory)?;
        writeln!(draft, "{line}")?;
        draft.as_file().sync_all()?;
        draft.persist(path)?;
        File::open(directory)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
