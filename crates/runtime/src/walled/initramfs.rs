//! A VM's kernel, and the archive with the guest and the modules that it boots from.

use std::fs::{self, File};
use std::io::{Cursor, Read};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use cpio::NewcBuilder;

use crate::host::GUEST;

const ADVICE: &str = "install Debian's package linux-image-cloud-amd64, or name a kernel with --vm-kernel";
/// Those that a kernel has built in, or lacks, are left out. A template has no modules, so none can be loaded later.
const MODULES: &str = "virtio_mmio virtio_blk virtio_console virtio_net virtio_balloon crc32c ext4";
const FOR_DOCKER: &str = "overlay veth bridge br_netfilter nf_tables nft_compat nft_chain_nat nf_conntrack_netlink \
     xfrm_user xt_addrtype xt_conntrack xt_MASQUERADE xt_nat xt_tcpudp xt_mark xt_set ip_set_hash_net";

/// Blocks.
pub(super) fn find_kernel(wanted: Option<&Path>) -> Result<PathBuf> {
    let installed = fs::read_dir("/boot").into_iter().flatten().flatten().map(|entry| entry.path());
    let rank = |path: &PathBuf| {
        let release = release_of(path).unwrap_or_default();
        let numbers: Vec<u32> = release.split(['.', '-', '+']).map_while(|part| part.parse().ok()).collect();
        // One for clouds has little but what a VM needs.
        (release.contains("cloud"), numbers)
    };
    let newest = || installed.filter(|path| release_of(path).is_some()).max_by_key(rank);
    let path = wanted
        .map(PathBuf::from)
        .or_else(newest)
        .with_context(|| format!("/boot has no kernel; {ADVICE}"))?;
    ensure!(path.is_file(), "the kernel {} is missing; {ADVICE}", path.display());
    Ok(path.canonicalize()?)
}

fn release_of(kernel: &Path) -> Option<&str> {
    kernel.file_name()?.to_str()?.strip_prefix("vmlinuz-")
}

/// In the order of loading. Those of `ROOT/boot/vmlinuz-RELEASE` are in `ROOT/lib/modules/RELEASE`.
fn modules(kernel: &Path, names: &str) -> Result<Vec<PathBuf>> {
    let place = kernel.ancestors().nth(2).zip(release_of(kernel));
    let Some((root, release)) =
        place.filter(|(root, release)| root.join("lib/modules").join(release).is_dir())
    else {
        return Ok(Vec::new());
    };
    let mut modprobe = Command::new("modprobe");
    modprobe.args(["--config=/dev/null", "--show-depends", "--all", "--set-version", release, "--dirname"]);
    let output = modprobe.arg(root).args(names.split(' ')).output();
    let output = output.context("cannot run modprobe; install Debian's package kmod")?;
    let mut paths: Vec<PathBuf> = Vec::new();
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        let path = line.strip_prefix("insmod ").map(|path| PathBuf::from(path.trim()));
        paths.extend(path.filter(|path| !paths.contains(path)));
    }
    ensure!(
        !output.stdout.is_empty(),
        "the modules of {release} have no index; run \"depmod --basedir {} {release}\"",
        root.display()
    );
    Ok(paths)
}

/// Blocks.
pub(super) fn write(path: &Path, kernel: &Path, has_docker: bool) -> Result<()> {
    let entry = |name: &str, mode, contents| (NewcBuilder::new(name).mode(mode), Cursor::new(contents));
    let mut entries = vec![entry("init", 0o100755, GUEST.to_vec()), entry("modules", 0o40755, Vec::new())];
    let names = if has_docker { format!("{MODULES} {FOR_DOCKER}") } else { MODULES.into() };
    for (index, module) in modules(kernel, &names)?.iter().enumerate() {
        let mut contents = Vec::new();
        niffler::get_reader(Box::new(File::open(module)?))?.0.read_to_end(&mut contents)?;
        let name = format!("modules/{index:03}-{}", module.file_name().unwrap_or_default().display());
        entries.push(entry(&name, 0o100644, contents));
    }
    // A VM may be about to start from the old one.
    let draft = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
    cpio::write_cpio(entries.into_iter(), draft.as_file())?;
    draft.persist(path)?;
    Ok(())
}
