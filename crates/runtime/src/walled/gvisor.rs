//! gVisor, through runsc. Its root is the overlay that a container would have.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Result, anyhow, ensure};
use async_trait::async_trait;
use hibernal_protocol::{HOSTNAME, Isolation, PROGRAM};
use rustix::thread::CapabilitySet;
use serde_json::json;

use super::jail::{self, Inmate, ROOT, Shown};
use super::{Kernel, Start, locate};
use crate::Limits;
use crate::container::ROOT_ID;
use crate::container::cgroup::Cgroup;
use crate::container::init::Init;
use crate::container::launch::CAPABILITIES;

const ADVICE: &str = "install Debian's package runsc, of July 2024 or later (Debian 12 has it in backports), or name the program with --runsc";
/// Earlier ones end a sandbox when they dump it.
const OLDEST: u32 = 20240729;
/// What gVisor's kernel takes for itself.
const OVERHEAD: u64 = 64 << 20;
const FLAGS: [&str; 6] = [
    "--root=/state",
    "--ignore-cgroups",
    // An overlay of its own would keep writes from the disk, and so from snapshots and saves.
    "--overlay2=none",
    "--net-raw",
    // Or a connection to the outside would fail a dump.
    "--net-disconnect-ok",
    "--platform=systrap",
];

#[derive(Debug)]
pub(crate) struct Gvisor {
    runsc: PathBuf,
    found: OnceLock<(PathBuf, String)>,
}

impl Gvisor {
    pub(crate) fn new(runsc: &Path) -> Self {
        Self { runsc: runsc.into(), found: OnceLock::new() }
    }

    fn program(&self) -> Result<&(PathBuf, String)> {
        if let Some(found) = self.found.get() {
            return Ok(found);
        }
        let (path, version) = locate(&self.runsc, ADVICE)?;
        ensure!(version.starts_with("runsc "), "{} is not runsc; {ADVICE}", path.display());
        let date = version.split(|it: char| !it.is_ascii_digit()).find(|digits| digits.len() == 8);
        ensure!(
            date.and_then(|date| date.parse().ok()).is_none_or(|date: u32| date >= OLDEST),
            "{version} is too old; {ADVICE}"
        );
        Ok(self.found.get_or_init(|| (path, version)))
    }
}

/// The guest needs the last only to uncover `/tmp`, and then gives it up.
fn configuration(limits: Limits) -> serde_json::Value {
    let all = CAPABILITIES.iter().chain([&CapabilitySet::SYS_ADMIN]).flat_map(CapabilitySet::iter_names);
    let capabilities: Vec<_> = all.map(|(name, _)| format!("CAP_{name}")).collect();
    let shared_memory = format!("size={}", limits.memory_bytes / 2);
    json!({
        "ociVersion": "1.0.2",
        "root": { "path": ROOT },
        "hostname": HOSTNAME,
        "process": {
            "user": { "uid": 0, "gid": 0 },
            "args": [PROGRAM, Isolation::Gvisor],
            "cwd": "/",
            "capabilities": { "bounding": capabilities, "effective": capabilities, "permitted": capabilities },
        },
        "mounts": [
            { "destination": PROGRAM, "type": "bind", "source": "/guest", "options": ["bind", "ro"] },
            { "destination": "/dev/shm", "type": "tmpfs", "options": ["mode=1777", shared_memory] },
            { "destination": "/sys/fs/cgroup", "type": "cgroup" },
        ],
        "linux": {
            "namespaces": [
                { "type": "pid" },
                { "type": "mount" },
                { "type": "ipc" },
                { "type": "uts" },
                { "type": "network", "path": "/proc/self/ns/net" },
            ],
        },
    })
}

#[async_trait]
impl Kernel for Gvisor {
    fn isolation(&self) -> Isolation {
        Isolation::Gvisor
    }

    fn find(&self) -> Result<String> {
        Ok(self.program()?.1.clone())
    }

    fn inmate(&self, start: &Start) -> Result<Inmate> {
        let verb: &[&str] =
            if start.image.is_some() { &["restore", "--image-path=/image"] } else { &["run"] };
        let arguments = FLAGS.iter().chain(verb).chain(&["--bundle=/", HOSTNAME]);
        let image = start.image.iter().map(|image| Shown::read_only(image, "/image"));
        Ok(Inmate {
            program: self.program()?.0.clone(),
            arguments: arguments.map(|word| word.to_string()).collect(),
            shown: image.chain([Shown::read_only(&start.guest, "/guest")]).collect(),
            files: vec![
                ("/config.json".into(), configuration(start.limits).to_string()),
                ("/meminfo".into(), format!("MemTotal: {} kB\n", start.limits.memory_bytes >> 10)),
            ],
            root: Some((start.layers.clone(), start.mode)),
            covered: vec![
                // It passes on what it finds here as the sandbox's size.
                ("/proc/meminfo".into(), Some("/meminfo".into())),
                // It takes a file in here for a sign of the host's own network, though newer kernels show it in every one.
                ("/proc/sys/net/core".into(), None),
                // It would leave a mount point for the guest on the sandbox's disk.
                (Path::new(ROOT).join("dev"), None),
            ],
            is_root: true,
            speaks_on_stdio: true,
            ..Inmate::default()
        })
    }

    /// Each process inside takes a few threads outside.
    fn allowance(&self, limits: Limits) -> Limits {
        Limits {
            memory_bytes: limits.memory_bytes + OVERHEAD,
            pids: (4 * limits.pids + 512).min(1 << 22),
            ..limits
        }
    }

    /// runsc checks its own version, and the CPU's features.
    fn machine(&self, _: Limits) -> String {
        "gVisor".into()
    }

    fn revision(&self) -> String {
        self.found.get().map(|(_, version)| version.clone()).unwrap_or_default()
    }

    async fn dump(&self, init: &Init, cgroup: &Cgroup, _: &Path, image: &Path) -> Result<()> {
        let path = format!("--image-path={}", jail::VISITORS_DIRECTORY);
        // Past the page cache, which would count against the sandbox's memory.
        let verb = ["checkpoint", "--leave-running", "--compression=none", "--direct", &path, HOSTNAME];
        // The one that the jail was built with, whatever the server's setting is now.
        let argv = ["/proc/1/exe"].iter().chain(&FLAGS).chain(&verb).map(Into::into).collect();
        chown(image, Some(ROOT_ID), None)?;
        let dumped = jail::visit(init, cgroup, argv, image).await;
        chown(image, Some(0), Some(0))
            .and_then(|()| fs::set_permissions(image, fs::Permissions::from_mode(0o755)))?;
        dumped.map_err(|error| match error.to_string() {
            text if text.contains("deleted and invalidated") => {
                anyhow!("a process holds a file open that was deleted")
            }
            text => anyhow!("runsc: {text}"),
        })?;
        for entry in fs::read_dir(image)? {
            ensure!(entry?.file_type()?.is_file(), "runsc has left more than files in the image");
        }
        Ok(())
    }
}
