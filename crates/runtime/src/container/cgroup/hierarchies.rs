//! Where the machine's cgroups are mounted, and this server's place in them.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::control::{read, remove, write};

pub(crate) const MOUNTS: &str = "/sys/fs/cgroup";
/// Nothing is set in the last, but Docker starts no container without it.
const V1_CONTROLLERS: [&str; 7] = ["freezer", "memory", "pids", "cpu", "cpuacct", "cpuset", "devices"];
const V2_CONTROLLERS: [&str; 4] = ["memory", "pids", "cpu", "cpuset"];

/// This server's directory in each hierarchy.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Hierarchies {
    owner: String,
    /// Without repeats, as controllers may be mounted together. The first can freeze.
    pub(super) mounts: Vec<PathBuf>,
    pub(super) v2: bool,
}

impl Hierarchies {
    pub(crate) fn find(owner: &str) -> Result<Self> {
        let root = Path::new(MOUNTS);
        if let Ok(offered) = fs::read_to_string(root.join("cgroup.controllers")) {
            for controller in V2_CONTROLLERS {
                let present = offered.split_whitespace().any(|name| name == controller);
                ensure!(present, "cgroup v2 lacks the {controller} controller; enable it in the kernel");
            }
            return Ok(Self { owner: owner.into(), mounts: vec![root.into()], v2: true });
        }
        let mut mounts = Vec::new();
        for controller in V1_CONTROLLERS {
            let Some(mount) =
                root.join(controller).canonicalize().ok().filter(|at| at.join("tasks").exists())
            else {
                bail!("neither cgroup v2 nor the v1 {controller} controller is mounted under {MOUNTS}");
            };
            if !mounts.contains(&mount) {
                mounts.push(mount);
            }
        }
        Ok(Self { owner: owner.into(), mounts, v2: false })
    }

    pub(crate) fn of_server(owner: &str) -> Result<Self> {
        Self::find(&format!("hibernal-{owner}"))
    }

    pub(crate) fn is_v2(&self) -> bool {
        self.v2
    }

    pub(super) fn directories(&self) -> impl Iterator<Item = PathBuf> {
        self.mounts.iter().map(|mount| mount.join(&self.owner))
    }

    pub(super) fn directory(&self, controller: &str) -> PathBuf {
        Path::new(MOUNTS).join(if self.v2 { "" } else { controller }).join(&self.owner)
    }

    pub(crate) fn prepare(&self) -> Result<()> {
        for directory in self.directories() {
            fs::create_dir_all(&directory).with_context(|| format!("cannot make {}", directory.display()))?;
        }
        let ours = self.directory("cpuset");
        if self.v2 {
            return enable_controllers(Path::new(MOUNTS)).and_then(|()| enable_controllers(&ours));
        }
        // A v1 cpuset starts with no CPUs and no memory nodes, unless its parent passes its own on.
        for file in ["cpuset.cpus", "cpuset.mems"] {
            write(ours.join(file), read(ours.join("..").join(file))?)?;
        }
        write(ours.join("cgroup.clone_children"), 1)
    }

    pub(crate) fn cpus(&self) -> Result<Vec<u32>> {
        let file = if self.v2 { "cpuset.cpus.effective" } else { "cpuset.effective_cpus" };
        crate::container::cpus::parse_list(&read(self.directory("cpuset").join(file))?)
    }

    pub(crate) fn children(&self) -> Result<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        for directory in self.directories() {
            for entry in fs::read_dir(directory)? {
                let entry = entry?;
                if entry.file_type()?.is_dir() {
                    names.insert(entry.file_name().to_string_lossy().into_owned());
                }
            }
        }
        Ok(names)
    }

    pub(crate) fn remove(&self) -> Result<()> {
        self.directories().try_for_each(|directory| remove(&directory))
    }
}

pub(super) fn enable_controllers(directory: &Path) -> Result<()> {
    write(directory.join("cgroup.subtree_control"), V2_CONTROLLERS.map(|name| format!("+{name}")).join(" "))
}
