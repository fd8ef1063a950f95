//! What a process has mounted, and what it has open there. Everything here blocks.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::Pid;

/// Paths keep the kernel's escapes, which none of Hibernal's own mount points has.
pub(super) struct Mounted {
    id: String,
    device: String,
    /// The directory of the filesystem that is mounted.
    root: PathBuf,
    pub(super) at: PathBuf,
    pub(super) read_only: bool,
    pub(super) is_fuse: bool,
}

fn proc(pid: Pid) -> PathBuf {
    format!("/proc/{}", pid.as_raw_pid()).into()
}

/// Empty for a process that has ended.
pub(super) fn of(pid: Pid) -> Vec<Mounted> {
    let parse = |line: &str| {
        let [id, _, device, root, at, options] = *line.split(' ').collect::<Vec<_>>().first_chunk()?;
        let (read_only, is_fuse) = (options.starts_with("ro"), line.contains(" - fuse"));
        Some(Mounted {
            id: id.into(),
            device: device.into(),
            root: root.into(),
            at: at.into(),
            read_only,
            is_fuse,
        })
    };
    let table = fs::read(proc(pid).join("mountinfo")).unwrap_or_default();
    String::from_utf8_lossy(&table).lines().filter_map(parse).collect()
}

/// The files that the process has open on any of `mounts`, by their paths there. It may know them by others, as in a
/// container of Docker's.
pub(super) fn open_files(pid: Pid, mounts: &[Mounted]) -> Vec<PathBuf> {
    let own = of(pid);
    let find = |descriptor: fs::DirEntry| {
        let facts = fs::read_to_string(proc(pid).join("fdinfo").join(descriptor.file_name())).ok()?;
        let id = facts.lines().find_map(|line| line.strip_prefix("mnt_id:"))?.trim();
        let own = own.iter().find(|own| own.id == id)?;
        let known = mounts.iter().find(|known| known.device == own.device && known.root == Path::new("/"))?;
        let path = descriptor.path().read_link().ok()?;
        Some(known.at.join(own.root.strip_prefix("/").ok()?).join(path.strip_prefix(&own.at).ok()?))
    };
    fs::read_dir(proc(pid).join("fd")).into_iter().flatten().flatten().filter_map(find).collect()
}
