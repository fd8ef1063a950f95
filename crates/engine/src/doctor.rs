//! Whether this machine can run sandboxes, and if not, what to do about it.

use anyhow::{Result, ensure};
use hibernal_runtime::{Programs, Runtimes, container};

use crate::model::Isolation;

/// Simple quotas and overlayfs's `lowerdir+` came with this version.
const KERNEL: (u32, u32) = (6, 7);

#[derive(Debug)]
pub struct Check {
    pub name: &'static str,
    /// What was found, or what is wrong.
    pub result: std::result::Result<String, String>,
}

/// Blocks. It changes nothing, though the kernel may load a module.
pub fn checks() -> Vec<Check> {
    let check =
        |name, result: Result<String>| Check { name, result: result.map_err(|error| format!("{error:#}")) };
    let present = |result: Result<()>| result.map(|()| "present".to_owned());
    let mut checks = vec![
        check("root", root()),
        check("kernel", kernel(&rustix::system::uname().release().to_string_lossy())),
        check("cgroups", container::check_cgroups().map(String::from)),
        check("user namespaces", present(container::check_user_namespaces())),
        check("disk programs", present(hibernal_disk::check_programs())),
    ];
    // Without root these would fail for no other reason.
    if checks[0].result.is_ok() {
        checks.extend([
            check("btrfs", present(hibernal_disk::check_btrfs())),
            check("overlayfs", present(container::check_overlayfs())),
            check("nftables", present(hibernal_net::check_nftables())),
        ]);
    }
    checks
}

/// Sandboxes run without it, but stay in RAM while paused. Only a server finds out whether it works.
pub fn check_criu(program: &std::path::Path) -> Check {
    Check { name: "CRIU", result: container::check_criu(program).map_err(|error| format!("{error:#}")) }
}

/// Boots, dumps and restores a sandbox with each isolation that has a kernel of its own. A server runs without them.
pub async fn check_isolations(programs: &Programs) -> Result<Vec<Check>> {
    let scratch = tempfile::tempdir()?;
    let (owner, path) = (format!("doctor{:08x}", rand::random::<u32>()), scratch.path());
    let (runtimes, mut checks) = (Runtimes::open(&owner, &path.join("guests"), path, programs)?, Vec::new());
    for isolation in [Isolation::Gvisor, Isolation::Microvm] {
        let result = runtimes.of(isolation).check().await.map_err(|error| format!("{error:#}"));
        checks.push(Check { name: isolation.as_str(), result });
    }
    runtimes.release().await.map(|()| checks)
}

fn root() -> Result<String> {
    ensure!(rustix::process::geteuid().is_root(), "the server makes mounts and cgroups; run it with sudo");
    let needed = rustix::thread::CapabilitySet::SYS_ADMIN | rustix::thread::CapabilitySet::NET_ADMIN;
    let held = rustix::thread::capabilities(None)?.effective;
    ensure!(
        held.contains(needed),
        "CAP_SYS_ADMIN or CAP_NET_ADMIN is missing; a container must be privileged"
    );
    Ok("yes".into())
}

fn kernel(release: &str) -> Result<String> {
    let mut numbers =
        release.split(|character: char| !character.is_ascii_digit()).map(|number| number.parse().ok());
    let version = numbers.next().flatten().zip(numbers.next().flatten());
    ensure!(
        version >= Some(KERNEL),
        "Linux {release} is older than {}.{}; install a newer kernel (Debian 12 has one in backports)",
        KERNEL.0,
        KERNEL.1
    );
    Ok(release.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernel_versions_compare_as_numbers() {
        for (release, fit) in
            [("6.12.9+bpo-amd64", true), ("6.7-rc1", true), ("7.0.0", true), ("6.1.0-28", false), ("", false)]
        {
            assert_eq!(kernel(release).is_ok(), fit, "{release}");
        }
    }
}
