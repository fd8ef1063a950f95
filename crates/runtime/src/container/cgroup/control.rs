//! A cgroup's control files, and waiting for the kernel to act on them.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

const PATIENCE: Duration = Duration::from_secs(20);

/// A cgroup stays busy for a moment after its last process has ended.
pub(super) fn remove(directory: &Path) -> Result<()> {
    wait_until(format_args!("{} to empty", directory.display()), || match fs::remove_dir(directory) {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => Ok(false),
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(true),
    })
}

/// Each comes before those below it.
pub(super) fn with_descendants(directory: &Path) -> Vec<PathBuf> {
    let found = walkdir::WalkDir::new(directory).into_iter().filter_entry(|entry| entry.file_type().is_dir());
    found.flatten().map(walkdir::DirEntry::into_path).collect()
}

pub(super) fn remove_all(directory: &Path) -> Result<()> {
    with_descendants(directory).iter().rev().try_for_each(|directory| remove(directory))
}

pub(super) fn wait_until(what: impl Display, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    while !done()? {
        ensure!(began.elapsed() < PATIENCE, "waited {} s in vain for {what}", PATIENCE.as_secs());
        std::thread::sleep((began.elapsed() / 4).min(Duration::from_millis(20)));
    }
    Ok(())
}

pub(super) fn field(table: &str, name: &str) -> Result<u64> {
    let value = table.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    Ok(value.with_context(|| format!("the cgroup reports no {name}"))?.parse()?)
}

pub(super) fn read(path: impl AsRef<Path>) -> Result<String> {
    fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.as_ref().display()))
}

pub(super) fn write(path: impl AsRef<Path>, value: impl Display) -> Result<()> {
    let (path, value) = (path.as_ref(), value.to_string());
    let written =
        File::options().write(true).open(path).and_then(|mut file| file.write_all(value.as_bytes()));
    written.with_context(|| format!("cannot write {value:?} to {}", path.display()))
}
