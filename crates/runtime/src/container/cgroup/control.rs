//! A cgroup's control files, and waiting for the kernel to act on them.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::Pid;

const PATIENCE: Duration = Duration::from_secs(20);

/// A cgroup stays busy for a moment after its last process has ended.
pub(super) fn remove(directory: &Path) -> Result<()> {
    wait_until(format_args!("{} to empty", directory.display()), || match fs::remove_dir(directory) {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => Ok(false),
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(true),
    })
}

/// Calls `down` for each cgroup below `top` before those below it, and `up` after them. It goes by descriptor, since a
/// sandbox can nest its own beyond the length of any path.
pub(super) fn walk(
    top: &Path,
    mut down: impl FnMut(&Path) -> Result<()>,
    mut up: impl FnMut(&Path) -> Result<()>,
) -> Result<()> {
    let at = |directory: &File| PathBuf::from(format!("/proc/self/fd/{}", directory.as_raw_fd()));
    let children = |directory: &File| -> Vec<_> {
        let entries = fs::read_dir(at(directory)).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .map(|entry| entry.file_name())
            .collect()
    };
    let Ok(mut here) = File::open(top) else { return Ok(()) };
    let (mut pending, mut above) = (children(&here), Vec::new());
    loop {
        if let Some(name) = pending.pop() {
            let Ok(below) = File::open(at(&here).join(&name)) else { continue };
            here = below;
            down(&at(&here))?;
            above.push((name, std::mem::replace(&mut pending, children(&here))));
        } else if let Some((name, siblings)) = above.pop() {
            (here, pending) = (File::open(at(&here).join(".."))?, siblings);
            up(&at(&here).join(name))?;
        } else {
            return Ok(());
        }
    }
}

pub(super) fn remove_all(directory: &Path) -> Result<()> {
    walk(directory, |_| Ok(()), remove).and_then(|()| remove(directory))
}

pub(super) fn processes(directory: &Path) -> Vec<Pid> {
    let list = read(directory.join("cgroup.procs")).unwrap_or_default();
    list.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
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
