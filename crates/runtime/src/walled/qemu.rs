//! MicroVMs, through QEMU.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use hibernal_protocol::{Isolation, MAC};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::jail::{Descriptor, FIRST_DESCRIPTOR, Inmate, Shown};
use super::qmp::Monitor;
use super::{Kernel, Start, disk, initramfs, line, locate};
use crate::container::cgroup::Cgroup;
use crate::container::init::Init;
use crate::host::Host;
use crate::{Limits, Mode, Programs};

const ADVICE: &str = "install Debian's package qemu-system-x86, or name the program with --qemu";
const MONITOR: &str = "monitor";
/// In a memory image.
const STATE: &str = "machine";
/// For QEMU itself, the code that it has translated, and the disk's pages on their way out.
const OVERHEAD: u64 = 384 << 20;
const THREADS: u32 = 256;
const PATIENCE: Duration = Duration::from_secs(30);
/// A freeze looks to the kernel like a CPU that has hung, and a crash has to end QEMU.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 loglevel=1 panic=-1 oops=panic reboot=t pci=off nosoftlockup \
     rcupdate.rcu_cpu_stall_suppress=1 tsc=reliable no_timer_check cryptomgr.notests i8042.nokbd i8042.noaux";

#[derive(Debug)]
pub(crate) struct Qemu {
    host: Arc<Host>,
    programs: Programs,
    cpu_model: String,
    found: OnceLock<Found>,
}

#[derive(Debug)]
struct Found {
    program: PathBuf,
    version: String,
    kernel: PathBuf,
    /// An emulated CPU has the host's counter, whose rate the kernel often fails to measure.
    counter_khz: u64,
}

impl Qemu {
    pub(crate) fn new(host: &Arc<Host>, programs: &Programs) -> Self {
        let cpus = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
        let cpu_model = model.unwrap_or_default().1.trim().into();
        Self { host: host.clone(), programs: programs.clone(), cpu_model, found: OnceLock::new() }
    }

    fn initramfs(&self, has_docker: bool) -> PathBuf {
        self.host.home.join(if has_docker { "initramfs-docker" } else { "initramfs" })
    }

    fn found(&self) -> Result<&Found> {
        if let Some(found) = self.found.get() {
            return Ok(found);
        }
        let counter_khz = counter_khz().context("QEMU has a microvm machine only for x86-64")?;
        let (program, version) = locate(&self.programs.qemu, ADVICE)?;
        ensure!(version.starts_with("QEMU "), "{} is not QEMU; {ADVICE}", program.display());
        let kernel = initramfs::find_kernel(self.programs.vm_kernel.as_deref())?;
        disk::find_maker()?;
        for has_docker in [false, true] {
            initramfs::write(&self.initramfs(has_docker), &kernel, has_docker)?;
            std::os::unix::fs::chown(self.initramfs(has_docker), Some(crate::container::ROOT_ID), None)?;
        }
        Ok(self.found.get_or_init(|| Found { program, version, kernel, counter_khz }))
    }

    fn accelerator(&self) -> &'static str {
        if self.programs.emulates_vms { "an emulated CPU" } else { "KVM" }
    }

    /// Every device is part of a memory image's format.
    fn arguments(&self, start: &Start) -> Result<Vec<String>> {
        let (Limits { cpus, memory_bytes, .. }, mac) =
            (start.limits, MAC.map(|byte| format!("{byte:02x}")).join(":"));
        let [monitor, tap, state] = [0, 1, 2].map(|index| FIRST_DESCRIPTOR + index);
        let (cpu, counter) = match self.programs.emulates_vms {
            true => (
                "tcg,tb-size=64 -cpu max,la57=off",
                format!("tsc_early_khz={} mitigations=off", self.found()?.counter_khz),
            ),
            false => ("kvm -cpu host", String::new()),
        };
        let words = format!(
            "-machine microvm,rtc=on -accel {cpu} -smp {cpus} -m {mebibytes} -nodefaults -no-user-config -display none -no-reboot
             -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny
             -chardev socket,id=monitor,fd={monitor},server=on,wait=off -mon monitor,mode=control
             -chardev stdio,id=console,signal=off -serial chardev:console
             -drive id=disk,file=/disk,format=raw,if=none,discard=unmap,werror=report,file.locking=off
             -device virtio-blk-device,drive=disk
             -chardev pipe,id=line,path=/line -device virtio-serial-device,max_ports=2 -device virtserialport,chardev=line
             -netdev tap,id=link,fd={tap} -device virtio-net-device,netdev=link,mac={mac}
             -device virtio-balloon-device,free-page-reporting=on
             -global migration.store-global-state=off -global migration.announce-rounds=0
             -kernel /kernel -initrd /initramfs",
            mebibytes = memory_bytes >> 20
        );
        let docker = if start.mode == Mode::Docker { "docker" } else { "" };
        let append =
            ["-append".into(), format!("{KERNEL_ARGUMENTS} {counter} -- {} {docker}", Isolation::Microvm)];
        let incoming = start.image.iter().flat_map(|_| ["-incoming".into(), format!("fd:{state}")]);
        Ok(words.split_whitespace().map(Into::into).chain(append).chain(incoming).collect())
    }
}

#[cfg(target_arch = "x86_64")]
fn counter_khz() -> Option<u64> {
    // SAFETY: every such CPU has this instruction.
    let count = || unsafe { std::arch::x86_64::_rdtsc() };
    // Of several readings, the one that was least disturbed.
    let read = || {
        (0..16)
            .map(|_| (count(), std::time::Instant::now(), count()))
            .min_by_key(|(before, _, after)| after - before)
    };
    let (first, began, _) = read()?;
    std::thread::sleep(Duration::from_millis(20));
    let (last, ended, _) = read()?;
    Some(((last - first) as f64 / (ended - began).as_secs_f64() / 1e3).round() as u64)
}

#[cfg(not(target_arch = "x86_64"))]
fn counter_khz() -> Option<u64> {
    None
}

#[async_trait]
impl Kernel for Qemu {
    fn isolation(&self) -> Isolation {
        Isolation::Microvm
    }

    fn find(&self) -> Result<String> {
        let Found { version, kernel, .. } = self.found()?;
        Ok(format!("{version}, on {}, with {}", self.accelerator(), kernel.display()))
    }

    /// In a VM, `/dev/kvm` often exists and cannot run a stock kernel.
    fn doubt(&self) -> Option<&'static str> {
        let advice = "KVM does not boot a VM here; enable virtualisation, or accept a far slower one with --emulate-vms";
        (!self.programs.emulates_vms).then_some(advice)
    }

    fn inmate(&self, start: &Start) -> Result<Inmate> {
        let found = self.found()?;
        disk::grow(&start.layers.upper, if start.image.is_some() { 0 } else { start.limits.disk_bytes })?;
        let pipes = [line::INPUT, line::OUTPUT]
            .map(|name| Shown::writable(start.directory.join(name), Path::new("/").join(name)));
        let files = [
            Shown::writable(disk::image(&start.layers.upper), "/disk"),
            Shown::read_only(&found.kernel, "/kernel"),
            Shown::read_only(self.initramfs(start.mode == Mode::Docker), "/initramfs"),
        ];
        let state = start.image.iter().map(|image| Descriptor::Reader(image.join(STATE)));
        Ok(Inmate {
            program: found.program.clone(),
            arguments: self.arguments(start)?,
            devices: ["net/tun"]
                .into_iter()
                .chain((!self.programs.emulates_vms).then_some("kvm"))
                .map(Into::into)
                .collect(),
            shown: files.into_iter().chain(pipes).collect(),
            descriptors: [Descriptor::Listener(start.directory.join(MONITOR)), Descriptor::Tap]
                .into_iter()
                .chain(state)
                .collect(),
            ..Inmate::default()
        })
    }

    fn allowance(&self, limits: Limits) -> Limits {
        Limits { memory_bytes: limits.memory_bytes + OVERHEAD, pids: THREADS + limits.cpus, ..limits }
    }

    fn machine(&self, limits: Limits) -> String {
        let (Limits { cpus, memory_bytes, .. }, accelerator) = (limits, self.accelerator());
        // QEMU would restore onto a CPU that lacks features, or whose counter runs at another rate.
        format!(
            "a VM with {cpus} CPUs and {} MiB, on {accelerator} of {}",
            memory_bytes >> 20,
            self.cpu_model
        )
    }

    fn revision(&self) -> String {
        self.found
            .get()
            .map(|found| format!("{} {}", found.version, found.kernel.display()))
            .unwrap_or_default()
    }

    /// The state comes through a pipe, so that the jail holds no file of the pool, and is not charged for its pages.
    async fn dump(&self, _: &Init, _: &Cgroup, directory: &Path, image: &Path) -> Result<()> {
        let (from, to) = std::io::pipe()?;
        let begin = async move {
            let mut monitor = Monitor::connect(&directory.join(MONITOR)).await?;
            monitor.call("stop", json!({})).await?;
            monitor.call("migrate-set-parameters", json!({ "max-bandwidth": 1_u64 << 40 })).await?;
            monitor.call_with("getfd", json!({ "fdname": STATE }), &[to.as_fd()]).await?;
            monitor.call("migrate", json!({ "uri": format!("fd:{STATE}") })).await.map(|_| monitor)
        };
        let mut monitor = timeout(PATIENCE, begin).await.context("QEMU does not answer")??;
        let from = tokio::net::unix::pipe::Receiver::from_owned_fd(from.into())?;
        let mut file = tokio::io::BufWriter::with_capacity(
            1 << 20,
            tokio::fs::File::from(File::create_new(image.join(STATE))?),
        );
        let mut from = BufReader::with_capacity(1 << 20, from);
        loop {
            let data = timeout(PATIENCE, from.fill_buf()).await.context("QEMU has stalled")??;
            if data.is_empty() {
                break;
            }
            let length = file.write(data).await?;
            from.consume(length);
        }
        file.flush().await?;
        let outcome = timeout(PATIENCE, monitor.call("query-migrate", json!({})))
            .await
            .context("QEMU does not answer")??;
        ensure!(
            outcome["status"] == "completed",
            "QEMU: {:.400}",
            outcome["error-desc"].as_str().unwrap_or("the dump has failed")
        );
        Ok(())
    }

    async fn proceed(&self, directory: &Path) -> Result<()> {
        let mut monitor = Monitor::connect(&directory.join(MONITOR)).await?;
        // One whose pipe was closed takes a moment to find that out, and would stop the VM again if it went on.
        while monitor.call("query-migrate", json!({})).await?["status"]
            .as_str()
            .is_some_and(|status| ["setup", "active"].contains(&status))
        {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        monitor.call("cont", json!({})).await.map(drop)
    }

    async fn fit_disk(&self, directory: &Path, upper: &Path, limits: Limits) -> Result<Option<u64>> {
        let upper = upper.to_owned();
        // It is never cut, though a resize that was taken back may have left it larger.
        let grow = move || {
            disk::grow(&upper, limits.disk_bytes).and_then(|_| Ok(disk::image(&upper).metadata()?.len()))
        };
        let size = spawn_blocking(grow).await??;
        let resize = async {
            let mut monitor = Monitor::connect(&directory.join(MONITOR)).await?;
            monitor.call("block_resize", json!({ "device": "disk", "size": size })).await
        };
        timeout(PATIENCE, resize).await.context("QEMU does not answer")?.map(|_| Some(size))
    }
}
